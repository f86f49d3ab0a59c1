//! Connections beside the raw layer, and streams beside tokio's `TcpStream`:
//! `cargo bench -p ferroce --features tokio --bench connections [-- writes|streams]`.
//!
//! The peer is a second process, on the soft device or on loopback. The contenders of a row run in alternating rounds,
//! and their medians are compared.

use std::collections::VecDeque;
use std::io::BufRead;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Instant;

use ferroce::raw::{self, SendFlags, SendOp, SendWr, Sge, WorkCompletion};
use ferroce::{Access, Buf, Connection, ConnectionOptions, Cq, Device, QpOptions, RcQp, RemoteRegion, Request};
use ferroce::{Stream, WcStatus};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUNDS: usize = 7;
const MIB: usize = 1 << 20;

fn main() -> Result {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let options = |port| {
        Result::Ok(ConnectionOptions::new().pd(&Device::builder().device("soft").port(port).open()?.alloc_pd()?))
    };
    if let ["peer", port] = arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        return runtime.block_on(peer(options(port.parse()?)?));
    }
    let port = ferroce_soft::free_port()?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut peer = command.args(["peer", &port.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut lines = std::io::BufReader::new(peer.stdout.take().expect("it is piped")).lines();
    let mut address = || Result::<SocketAddr>::Ok(lines.next().ok_or("the peer did not start")??.parse()?);
    let (rdma, tcp, options) = (address()?, address()?, options(port)?);
    let wanted = |part: &str| arguments.is_empty() || arguments.iter().any(|argument| argument == part);
    if wanted("writes") {
        writes(&runtime, &options, rdma)?;
    }
    if wanted("streams") {
        streams(&runtime, &options, rdma, tcp)?;
    }
    peer.wait()?;
    Ok(())
}

/// Serves until its standard input closes.
async fn peer(options: ConnectionOptions) -> Result {
    std::thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
    let (mut rdma, tcp) = (options.listen("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0").await?);
    println!("{}\n{}", rdma.local_addr(), tcp.local_addr()?);
    tokio::spawn(async move {
        let (stream, _) = tcp.accept().await?;
        stream.set_nodelay(true)?;
        serve(stream).await
    });
    let mut targets = Vec::new();
    loop {
        let incoming = rdma.request_async().await?;
        if incoming.private_data().starts_with(b"stream") {
            tokio::spawn(serve(Stream::new(incoming.accept(&[])?)?));
        } else {
            let target = incoming.pd().expose(MIB, Access::REMOTE_WRITE)?;
            targets.push((incoming.accept(&target.remote().to_bytes())?, target));
        }
    }
}

/// Reads requests that start with their length, and answers each with 64 bytes.
async fn serve(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result {
    let mut buf = vec![0; 128 << 10];
    loop {
        stream.read_exact(&mut buf[..64]).await?;
        let mut left = usize::from_le_bytes(*buf.first_chunk().expect("it is long enough")) - 64;
        while left > 0 {
            left -= stream.read_exact(&mut buf[..left.min(128 << 10)]).await?;
        }
        stream.write_all(&buf[..64]).await?;
    }
}

/// Runs each contender `ROUNDS` times, and prints the medians of its `figure`, which is made from seconds.
fn compare(title: &str, figure: impl Fn(f64) -> f64, contenders: &mut [(&str, &mut dyn FnMut() -> Result)]) -> Result {
    let mut times = vec![Vec::new(); contenders.len()];
    for _ in 0..ROUNDS {
        for ((_, run), times) in contenders.iter_mut().zip(&mut times) {
            let start = Instant::now();
            run()?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    let median = |times: &mut Vec<f64>| figure(*times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    let figures: Vec<_> = times.iter_mut().map(median).collect();
    println!("{title}");
    for ((name, _), figure) in contenders.iter().zip(&figures) {
        println!("  {name:<36}{figure:>8.2}{:>8.2}", figure / figures[0]);
    }
    Ok(())
}

fn writes(runtime: &Runtime, options: &ConnectionOptions, address: SocketAddr) -> Result {
    let connection = options.connect(address)?;
    let (pd, remote) = (connection.pd(), RemoteRegion::from_bytes(connection.private_data())?);
    let cq = pd.device().create_cq(256)?;
    let mut qp = pd.rc_qp(&cq, &QpOptions::new())?;
    let link = options.connect_qp(&mut qp, address)?;
    let raw_remote = RemoteRegion::from_bytes(link.private_data())?;
    // An idle connection arms its CQ, after which the soft device is slower for 20 ms. A round has to outlast that.
    let rows = [
        ("64-byte WRITEs, 64 in flight, millions a second", 64, 64, 1_280_000, 1e-6),
        ("1 MiB WRITEs, 4 in flight, GB/s", MIB, 4, 1000, MIB as f64 * 1e-9),
    ];
    for (title, len, depth, count, scale) in rows {
        let pool = pd.pool(depth, len)?;
        let bufs = || std::iter::from_fn(|| pool.get()).collect::<Vec<_>>();
        // Pages that were never written are all one page.
        bufs().iter_mut().for_each(|buf| buf.fill(1));
        let task = |connection: Connection, mut buf| async move {
            for _ in 0..count / depth {
                buf = connection.execute_async(Request::write(buf, remote)).await?.into_buf()?;
            }
            Result::Ok(())
        };
        compare(
            title,
            |seconds| count as f64 * scale / seconds,
            &mut [
                ("raw layer", &mut || raw_writes(&qp, &cq, &bufs(), raw_remote, count)),
                ("Connection, one thread", &mut || {
                    runtime.block_on(pipeline(&connection, bufs(), remote, count, async |it| it.wait()))
                }),
                ("Connection, one task", &mut || {
                    runtime.block_on(pipeline(&connection, bufs(), remote, count, async |it| it.await))
                }),
                ("Connection, a task for each", &mut || {
                    let tasks = async {
                        tokio::task::JoinSet::from_iter(bufs().into_iter().map(|buf| task(connection.clone(), buf)))
                            .join_all()
                            .await
                    };
                    runtime.block_on(tasks).into_iter().collect()
                }),
            ],
        )?;
    }
    Ok(())
}

/// Posts a signaled request for each completion, as perftest does.
fn raw_writes(qp: &RcQp, cq: &Cq, bufs: &[Buf], remote: RemoteRegion, count: usize) -> Result {
    let (provider, op) =
        (qp.pd().device().as_raw(), SendOp::Write(raw::Remote { addr: remote.addr, rkey: remote.rkey }));
    let (mut completions, mut posted, mut completed) = ([WorkCompletion::default(); 32], 0, 0);
    while completed < count {
        while posted < count.min(completed + bufs.len()) {
            let buf = &bufs[posted % bufs.len()];
            let pieces = [Sge { addr: buf.as_ptr() as u64, length: buf.len() as u32, lkey: buf.lkey() }];
            // SAFETY: the QP is live, and the buffers are only read until the requests complete below.
            let result =
                unsafe { provider.post_send(qp.as_raw(), &[SendWr::new(0, op, &pieces, SendFlags::SIGNALED)]) };
            result.map_err(|refused| refused.error)?;
            posted += 1;
        }
        // SAFETY: the CQ is live.
        let polled = unsafe { provider.poll_cq(cq.as_raw(), &mut completions) }?;
        assert!(completions[..polled].iter().all(|wc| wc.status == WcStatus::Success));
        completed += polled;
    }
    Ok(())
}

/// Waits for the oldest request, and submits its buffer again.
async fn pipeline(
    connection: &Connection,
    bufs: Vec<Buf>,
    remote: RemoteRegion,
    count: usize,
    wait: impl AsyncFn(ferroce::Pending) -> ferroce::Result<ferroce::Completion>,
) -> Result {
    let submit = |buf| connection.submit(Request::write(buf, remote));
    let mut in_flight = bufs.into_iter().map(submit).collect::<ferroce::Result<VecDeque<_>>>()?;
    let mut left = count - in_flight.len();
    while let Some(oldest) = in_flight.pop_front() {
        let buf = wait(oldest).await?.into_buf()?;
        if left > 0 {
            in_flight.push_back(submit(buf)?);
            left -= 1;
        }
    }
    Ok(())
}

fn streams(runtime: &Runtime, options: &ConnectionOptions, rdma: SocketAddr, tcp: SocketAddr) -> Result {
    let mut ours = Stream::new(options.clone().private_data(b"stream").connect(rdma)?)?;
    let mut theirs = runtime.block_on(TcpStream::connect(tcp))?;
    theirs.set_nodelay(true)?;
    let latency: fn(f64) -> f64 = |seconds| seconds * 1e6 / 2000.0;
    let bandwidth = |seconds| (128 * MIB) as f64 * 1e-9 / seconds;
    let rows = [("64-byte round trip, µs", 64, 2000, latency), ("128 KiB writes, GB/s", 128 * MIB, 1, bandwidth)];
    for (title, len, count, figure) in rows {
        compare(
            title,
            figure,
            &mut [
                ("TcpStream", &mut || runtime.block_on(request(&mut theirs, len, count))),
                ("Stream", &mut || runtime.block_on(request(&mut ours, len, count))),
            ],
        )?;
    }
    Ok(())
}

async fn request(mut stream: impl AsyncRead + AsyncWrite + Unpin, len: usize, count: usize) -> Result {
    let mut chunk = vec![1; len.min(128 << 10)];
    chunk[..size_of::<usize>()].copy_from_slice(&len.to_le_bytes());
    for _ in 0..count {
        for _ in 0..len / chunk.len() {
            stream.write_all(&chunk).await?;
        }
        stream.read_exact(&mut [0; 64]).await?;
    }
    Ok(())
}
