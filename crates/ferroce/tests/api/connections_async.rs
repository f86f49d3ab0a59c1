//! Connections, pools and waits among tokio's tasks and timers.

#![cfg(feature = "tokio")]

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferroce::{Access, ConnectionOptions, QpOptions, Request, Session, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::connections::{connected, connected_with};
use crate::waiting::{abandon, run};
use crate::{PATIENCE, any_port, device, rig};

/// Whether another task gets to run while `step`, which is always ready, is repeated 300 times.
async fn yields(mut step: impl AsyncFnMut()) -> bool {
    let ran = Arc::new(AtomicBool::new(false));
    let theirs = ran.clone();
    tokio::spawn(async move { theirs.store(true, Ordering::Relaxed) });
    for _ in 0..300 {
        step().await;
    }
    ran.load(Ordering::Relaxed)
}

#[test]
fn futures_that_are_always_ready_let_other_tasks_run() {
    let ([client, server], (pd, mut cq, mut qp)) = (connected(), rig(&device(), &QpOptions::new().recv_depth(300)));
    (0..300).for_each(|_| client.send(b"").unwrap());
    (0..300).for_each(|id| qp.recv((), id).unwrap());
    qp.fail().unwrap();
    let pool = pd.pool(1, 1).unwrap();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        assert!(yields(async || drop(server.recv_async().await.unwrap())).await);
        assert!(yields(async || drop(cq.wait_async().await.unwrap())).await);
        assert!(yields(async || drop(pool.wait_async().await)).await);
    });
}

#[test]
fn tasks_on_several_threads_share_a_session() {
    let [client, server] = connected().map(|end| Session::new(end).unwrap());
    let serve = async move {
        while let Some(call) = server.recv_async().await.unwrap() {
            let connection = server.connection().clone();
            tokio::spawn(async move {
                let doubled = connection.pd().alloc_from(&call.repeat(2)).unwrap();
                let write = Request::write(doubled, call.remote().unwrap());
                connection.execute_async(write).await.unwrap().result().unwrap();
                call.reply(&[]).unwrap();
            });
        }
    };
    let calls = async |client: Session, task: u8| {
        let memory = client.connection().pd().expose(4, Access::REMOTE_WRITE).unwrap();
        for number in 0..5 {
            client.call_with_async(&[task, number], &memory).await.unwrap();
            assert_eq!(memory.to_vec(..).unwrap(), [task, number, task, number]);
        }
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_time().build().unwrap();
    runtime.block_on(async {
        let server = tokio::spawn(serve);
        JoinSet::from_iter((0..100).map(|task| calls(client.clone(), task))).join_all().await;
        client.close_async().await.unwrap();
        server.await.unwrap();
    });
}

#[test]
fn a_cancelled_call_keeps_its_memory_until_the_answer() {
    let [client, server] = connected().map(|end| Session::new(end).unwrap());
    let blob = Arc::<[u8]>::from([7; 100_000]);
    run(async {
        client.send_async(b"first").await.unwrap();
        abandon(async {
            let memory = client.connection().pd().expose_shared(blob.clone()).unwrap();
            client.call_with_async(b"put", &memory).await
        })
        .await;
        let (_, call) = (server.recv_async().await, server.recv_async().await.unwrap().unwrap());
        let read = Request::read(server.connection().pd().alloc(100_000).unwrap(), call.remote().unwrap());
        assert!(*server.connection().execute_async(read).await.unwrap().data() == *blob);
        assert_eq!(Arc::strong_count(&blob), 2);
        call.reply(b"done").unwrap();
        server.send_async(b"after").await.unwrap();
        assert_eq!(client.recv_async().await.unwrap().unwrap().data(), b"after");
        assert_eq!(Arc::strong_count(&blob), 1);
    });
}

#[test]
fn a_future_that_is_set_aside_holds_up_no_other() {
    let [client, server] = connected_with(|options| options.busy_poll(PATIENCE));
    run(async {
        client.send_async(b"busy").await.unwrap();
        let mut aside = [Box::pin(client.recv_async()), Box::pin(client.recv_async())];
        for future in &mut aside {
            assert!(future.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())).is_pending());
        }
        client.send_async(b"more").await.unwrap();
        assert_eq!(server.recv_async().await.unwrap().unwrap().data(), b"busy");
    });
}

#[test]
fn a_split_stream_echoes_and_a_dropped_one_goes_on_sending() {
    let [client, server] = connected_with(|options| options.max_unread(50_000)).map(|end| Stream::new(end).unwrap());
    let data: Vec<u8> = (0..500_009u32).map(|at| (at % 241) as u8).collect();
    run(async {
        tokio::spawn(async move {
            let (mut reader, mut writer) = tokio::io::split(server);
            let mut chunk = [0; 5000];
            while let len @ 1.. = reader.read(&mut chunk).await.unwrap() {
                writer.write_all(&chunk[..len]).await.unwrap();
            }
        });
        let ((mut reader, mut writer), mut echoed) = (tokio::io::split(client), Vec::new());
        let write = async { writer.write_all(&data).await.and(writer.shutdown().await) };
        tokio::try_join!(write, reader.read_to_end(&mut echoed)).unwrap();
        assert!(echoed == data);
    });
}

#[test]
fn a_pool_serves_its_waiters_in_turn_whoever_gives_up() {
    let pool = device().alloc_pd().unwrap().pool(1, 8).unwrap();
    run(async {
        let only = pool.wait_async().await;
        let wait = |pool: ferroce::Pool, name| async move {
            let mut buf = pool.wait_async().await;
            let at = usize::from(buf[0]) + 1;
            (buf[0], buf[at]) = (at as u8, name);
        };
        let [first, second, third] = [b'a', b'b', b'c'].map(|name| tokio::spawn(wait(pool.clone(), name)));
        tokio::task::yield_now().await;
        // It is woken for the buffer, and never takes it.
        drop(only);
        first.abort();
        tokio::try_join!(second, third).unwrap();
        assert_eq!(pool.get().unwrap()[..3], *b"\x02bc");
    });
}

#[test]
fn a_descriptor_stays_registered_between_waits_and_follows_its_runtime() {
    let device = device();
    let mut listener = ConnectionOptions::new().pd(&device.alloc_pd().unwrap()).listen(any_port(&device)).unwrap();
    for _ in 0..2 {
        run(async {
            abandon(listener.request_async()).await;
            abandon(listener.request_async()).await;
            #[allow(deprecated, reason = "the descriptor is borrowed")]
            let again = tokio::io::unix::AsyncFd::new(listener.as_fd());
            assert_eq!(again.unwrap_err().kind(), std::io::ErrorKind::AlreadyExists);
        });
    }
}

/// Runs in a process of its own, since it sets the environment and the limit on descriptors.
#[test]
fn a_thousand_default_connections_share_memory_and_fit_in_1024_descriptors() {
    const NAME: &str = "connections_async::a_thousand_default_connections_share_memory_and_fit_in_1024_descriptors";
    if std::env::var_os("FERROCE_TEST_IS_CHILD").is_none() {
        let mut child = std::process::Command::new("sh");
        child
            .args(["-c", r#"ulimit -n 1024 && exec "$0" --exact "$1""#])
            .arg(std::env::current_exe().unwrap())
            .arg(NAME);
        child.env("FERROCE_TEST_IS_CHILD", "1").env("FERROCE_PORT", ferroce_soft::free_port().unwrap().to_string());
        let output = child.env("FERROCE_DEVICE", device().name()).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(text.contains(" 1 passed"), "{text}{}", String::from_utf8_lossy(&output.stderr));
    }
    let mut listener = ConnectionOptions::new().backlog(1000).listen("127.0.0.1:0").unwrap();
    let address = listener.local_addr();
    // An emulated kernel takes too long over the full number.
    let count = if std::env::var_os("FERROCE_TEST_DEVICE").is_some() { 30 } else { 1000 };
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (before, patient) = (descriptors(), ConnectionOptions::new().timeout(4 * PATIENCE));
        let connect = |options: ConnectionOptions| async move { options.connect_async(address).await.unwrap() };
        let (clients, mut servers) = (JoinSet::from_iter((0..count).map(|_| connect(patient.clone()))), Vec::new());
        while servers.len() < count {
            servers.push(listener.accept_async().await.unwrap());
        }
        let (clients, news) = (clients.join_all().await, servers[0].pd().alloc_from(b"news").unwrap().freeze());
        assert!(descriptors() < before + 20);
        for server in &servers {
            server.execute_async(Request::send(news.clone())).await.unwrap().result().unwrap();
        }
        for client in &clients {
            let message = tokio::time::timeout(Duration::from_secs(60), client.recv_async()).await;
            assert_eq!(message.unwrap().unwrap().unwrap().data(), b"news");
        }
    });
}
