//! Programs on the fabric, through the ordinary API. The conformance suite covers the verbs themselves.

mod flow_labels;
#[cfg(feature = "tokio")]
mod futures;
mod replication;
mod tasks;

use std::time::Duration;

use ferroce::{Access, ConnectionOptions, Cq, Errno, Pd, QpOptions, RcQp, Result, WcStatus};
use ferroce_sim::{Cluster, LinkSpec, NicSpec, Pfc, SwitchSpec, Threshold, Topology};

const LINK: LinkSpec = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
const HOUR: Duration = Duration::from_secs(3600);
const DEADLOCK: Errno = Errno(35);

fn star(hosts: usize, link: LinkSpec, seed: u64) -> Cluster {
    Cluster::new(&Topology::star(hosts, link).unwrap(), &SwitchSpec::default(), &NicSpec::default(), seed).unwrap()
}

fn on(cluster: &Cluster, host: usize) -> Result<ConnectionOptions> {
    Ok(ConnectionOptions::new().pd(&cluster.device(host)?.alloc_pd()?))
}

struct End {
    pd: Pd,
    cq: Cq,
    qp: RcQp,
}

fn pair<Clock>(cluster: &Cluster<Clock>, hosts: [usize; 2]) -> Result<(End, End)> {
    pair_with(cluster, hosts, QpOptions::new())
}

fn pair_with<Clock>(cluster: &Cluster<Clock>, hosts: [usize; 2], options: QpOptions) -> Result<(End, End)> {
    let options = options.send_depth(8).recv_depth(8);
    let end = |host| {
        let device = cluster.device(host)?;
        let (pd, cq) = (device.alloc_pd()?, device.create_cq(16)?);
        Result::<_>::Ok(End { qp: pd.rc_qp(&cq, &options)?, pd, cq })
    };
    let (mut first, mut second) = (end(hosts[0])?, end(hosts[1])?);
    first.qp.connect(&second.qp.endpoint())?;
    second.qp.connect(&first.qp.endpoint())?;
    Ok((first, second))
}

#[test]
fn a_request_takes_the_links_time_whether_the_program_sleeps_or_spins() -> Result<()> {
    for wait in [|cq: &mut Cq| cq.wait(None), |cq: &mut Cq| cq.spin(None)] {
        let cluster = star(2, LINK, 1);
        let (mut near, far) = pair(&cluster, [0, 1])?;
        let target = far.pd.expose(8, Access::REMOTE_WRITE)?;
        near.qp.write(near.pd.alloc_from(&7u64.to_le_bytes())?, target.remote(), 1)?;
        cluster.sleep(Duration::from_nanos(2017))?;
        assert_eq!(target.load_u64_le(0)?, 0);
        cluster.sleep(Duration::from_nanos(1))?;
        assert_eq!(target.load_u64_le(0)?, 7);
        wait(&mut near.cq)?.result()?;
        // On each of two links, 106 bytes take 9 ns and the ACK's 86 take 7.
        assert_eq!(cluster.now(), Duration::from_nanos(4032));
    }
    Ok(())
}

#[test]
fn timeouts_count_in_virtual_time() -> Result<()> {
    let cluster = star(2, LINK, 1);
    let (mut near, _far) = pair(&cluster, [0, 1])?;
    assert_eq!((near.cq.wait(HOUR).unwrap_err().errno(), cluster.now()), (Errno::ETIMEDOUT, HOUR));
    assert_eq!(near.cq.spin(HOUR).unwrap_err().errno(), Errno::ETIMEDOUT);
    assert!((2 * HOUR..2 * HOUR + HOUR / 5).contains(&cluster.now()), "{:?}", cluster.now());

    let start = cluster.now();
    let nobody = on(&cluster, 0)?.timeout(Duration::from_secs(2)).connect((cluster.address(2), 7471)).unwrap_err();
    assert_eq!((nobody.errno(), cluster.now() - start), (Errno::ETIMEDOUT, Duration::from_secs(2)));
    Ok(())
}

#[test]
fn reads_and_writes_cross_a_lossy_fabric_unchanged() -> Result<()> {
    let cluster = star(2, LINK.loss(0.02), 3);
    let ((mut near, far), data) = (pair(&cluster, [0, 1])?, (0..251).cycle().take(2_000_000).collect::<Vec<u8>>());
    let target = far.pd.expose(data.len(), Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    near.qp.write(near.pd.alloc_from(&data)?, target.remote(), 1)?;
    near.cq.wait(None)?.result()?;
    near.qp.read(near.pd.alloc(data.len())?, target.remote(), 2)?;
    assert!(*near.cq.wait(None)?.into_buf()? == data && near.qp.counters()?.retransmitted_pkts > 0);
    Ok(())
}

#[test]
fn a_partition_fails_requests_to_others_but_not_to_the_host_itself() -> Result<()> {
    let cluster = star(2, LINK, 1);
    cluster.with_network(|network| network.partition(&[0])).unwrap();
    for (peer, status) in [(0, WcStatus::Success), (1, WcStatus::RetryExceeded)] {
        let (mut near, mut far) = pair(&cluster, [0, peer])?;
        far.qp.recv((), 1)?;
        near.qp.send((), 2)?;
        assert_eq!(near.cq.wait(None)?.status(), status);
    }
    Ok(())
}

#[test]
fn closing_fails_if_the_peer_never_answers() -> Result<()> {
    let cluster = star(2, LINK, 1);
    let (options, mut listener) = (on(&cluster, 0)?, on(&cluster, 1)?.listen((cluster.address(1), 1))?);
    let address = listener.local_addr();
    let (client, _server) = cluster.scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        (options.connect(address).unwrap(), server.join())
    });
    cluster.with_network(|network| network.partition(&[0])).unwrap();
    let error = client.close().unwrap_err();
    assert!(error.errno() == Errno::ETIMEDOUT && error.reason().contains("never answered"), "{error}");
    Ok(())
}

#[test]
fn a_wait_that_nothing_can_end_fails() -> Result<()> {
    let cluster = star(2, LINK, 1);
    let ((mut near, _far), mut listener) = (pair(&cluster, [0, 1])?, on(&cluster, 1)?.listen("0.0.0.0:1")?);
    let errors = cluster.scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap_err());
        [near.cq.wait(None).unwrap_err(), server.join(), near.cq.spin(None).unwrap_err()]
    });
    assert!(errors.iter().all(|error| error.errno() == DEADLOCK && error.reason().contains("never end")), "{errors:?}");
    Ok(())
}

#[test]
fn a_pfc_deadlock_ends_the_wait_with_its_cycle() -> Result<()> {
    let (mut ring, mut switches) = (Topology::new(), SwitchSpec::default());
    (0..5).for_each(|switch| _ = ring.add_switch().and_then(|_| ring.add_host(switch, LINK)).unwrap());
    (0..5).for_each(|switch| ring.connect(switch, (switch + 1) % 5, LINK).unwrap());
    switches.pfc = Some(Pfc::new(Threshold::Static(10_000)));
    let cluster = Cluster::new(&ring, &switches, &NicSpec::default(), 1).unwrap();
    let mut pairs = (0..5).map(|host| pair(&cluster, [host, (host + 2) % 5])).collect::<Result<Vec<_>>>()?;
    for (near, far) in &mut pairs {
        far.qp.recv(far.pd.alloc(5_000_000)?, 1)?;
        near.qp.send(near.pd.alloc(5_000_000)?, 2)?;
    }
    let error = pairs[0].0.cq.wait(HOUR).unwrap_err();
    assert!(error.errno() == DEADLOCK && error.reason().contains("s0 is paused by s1"), "{error}");
    Ok(())
}

/// Has a tap panic when a packet that is sent now has crossed its first link.
fn doom<Clock>(cluster: &Cluster<Clock>) -> Result<(End, End)> {
    let (mut near, far) = pair(cluster, [0, 1])?;
    cluster.with_network(|network| network.tap(network.host_port(1).unwrap().reverse(), |_, _| panic!("on purpose")));
    near.qp.send((), 1)?;
    Ok((near, far))
}

#[test]
fn a_panic_inside_the_fabric_fails_every_wait() -> Result<()> {
    let mut errors = Vec::new();
    // Time passes on the thread of a task that ends, and then of one that sleeps.
    for sleeps in [false, true] {
        let cluster = star(2, LINK, 1);
        let (mut near, _far) = doom(&cluster)?;
        cluster.scope(|scope| {
            scope.spawn(|| sleeps.then(|| cluster.sleep(HOUR)));
            errors.push(near.cq.wait(None).unwrap_err());
        });
        errors.push(cluster.sleep(HOUR).unwrap_err());
    }
    let slow = Topology::star(2, LinkSpec::new(LINK.rate, Duration::from_millis(50))).unwrap();
    let cluster = Cluster::in_real_time(&slow, &SwitchSpec::default(), &NicSpec::default(), 1).unwrap();
    let (_near, mut far) = doom(&cluster)?;
    errors.push(far.cq.wait(None).unwrap_err());
    assert!(
        errors.iter().all(|error| error.errno() == Errno::EIO && error.reason().contains("on purpose")),
        "{errors:?}"
    );
    Ok(())
}

#[test]
fn a_missing_host_and_a_strange_thread_are_refused() -> Result<()> {
    let cluster = star(2, LINK, 1);
    let error = cluster.device(2).unwrap_err();
    assert!(error.errno() == Errno::ENODEV && error.reason().contains("no host 2"), "{error}");
    let mut cq = cluster.device(0)?.create_cq(1)?;
    let error = std::thread::spawn(move || cq.wait(HOUR).unwrap_err()).join().unwrap();
    assert!(error.errno() == Errno::EPERM && error.reason().contains("Cluster::scope"), "{error}");
    Ok(())
}
