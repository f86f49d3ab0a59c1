//! The Rust that the manual of 0.1.0 shows, in its examples and its sentences. It must go on compiling.
//!
//! Change a line only together with an upgrade step in docs/changelog.md. At a release, add what its manual adds.

#![allow(unused, reason = "the code is compiled, never run")]

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ferroce::transport::{
    Ack, CongestionControl, Controller, Dcqcn, Feedback, GoBackN, Hpcc, Irn, Loss, LossRecovery, Recovery, Time,
    Timely, Transport,
};
use ferroce::{
    Access, Buf, Connection, ConnectionOptions, Cq, CqOptions, Destination, Device, Endpoint, Exposed, Frozen, Link,
    Listener, Pd, Pool, QpOptions, RcQp, RemoteRegion, Request, Window,
};
use ferroce_lab::Scenario;
use ferroce_sim::{Cluster, Deadlock, Ecn, FlowOptions, LinkSpec, Network, NicSpec, Simulation, SwitchSpec, Topology};

use crate::given;

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn devices(provider: Arc<dyn ferroce::raw::Provider>, timeout: Duration) -> Result {
    let device = Device::open_default()?;
    let _ = (Device::open("mlx5_0:2")?, Device::list()?, Device::from_provider(provider)?);
    let _ = (device.kind(), device.reason(), device.attr().capabilities, device.attr().numa_node);
    let _: ferroce::Counters = device.counters()?;
    let _: ferroce::raw::Counters = device.counters()?;
    device.wait_event(timeout)?;
    device.as_raw().virtual_time();

    Device::builder().device("soft").fault("port-down=200ms@1s").pcap("run.pcap").open()?;
    Device::builder().strict(true).like("connectx-3").memlock("64MiB").open()?;
    Device::builder().cc("dcqcn").recovery("irn").line_rate("25Gbps").open()?;
    Device::builder().net("eth0").port(4791).name("mlx5_0").offload(false).seed(7).open()?;
    ferroce::take_findings(|_| true);
    Ok(())
}

fn connections(qp: &mut RcQp, timeout: Duration, error: ferroce::Error) -> Result {
    let mut listener = Listener::bind("0.0.0.0:7471")?;
    let mut connection = listener.accept()?;
    while let Some(message) = connection.recv()? {
        connection.send(message.data())?;
    }
    let mut connection: Connection = ferroce::connect("10.0.0.2:7471")?;
    connection.send(b"ping")?;
    connection.execute(given())?;
    connection.close()?;

    listener.request(timeout)?.reject(b"")?;
    error.rejection();
    let _: Link = listener.request(timeout)?.accept_qp(qp, b"")?;
    let _: Link = ConnectionOptions::new().connect_qp(qp, "10.0.0.2:7471")?;
    Ok(())
}

fn queue_pairs(device: Device, from_peer: Vec<u8>, buf: Buf, remote: RemoteRegion, timeout: Duration) -> Result {
    let pd = device.alloc_pd()?;
    let mut cq = device.create_cq(256)?;
    let mut qp = pd.rc_qp(&cq, &QpOptions::new().send_depth(64))?;
    qp.recv(pd.alloc(4096)?, 1)?;
    qp.connect(&Endpoint::from_bytes(&from_peer)?)?;
    qp.endpoint().to_bytes();
    qp.post(Request::write(buf, remote).imm(7).id(2))?;
    let buf = cq.wait(timeout)?.into_buf()?;

    qp.write(pd.alloc_from(b"hello")?, remote.slice(0x40..0x44)?, 1)?;
    cq.wait(timeout)?.result()?;
    qp.post_batch(&mut Vec::new())?;
    qp.fail()?;
    let _ = (qp.failure(), qp.counters()?, qp.as_raw(), cq.as_raw(), pd.as_raw());

    let options = QpOptions::new().allow(Access::REMOTE_WRITE).address(given()).traffic_class(106);
    pd.uc_qp(&cq, &options)?;
    let _: Destination = pd.ud_qp(&cq, &options)?.reply_to(&cq.wait(None)?)?;
    Ok(())
}

fn memory(pd: Pd, file: File, window: Window) -> Result {
    let pool: Pool = pd.pool(16, 4096)?;
    let _: Frozen = pd.alloc(4096)?.split_off(64).freeze();
    let exposed: Exposed = pd.expose(4096, Access::REMOTE_WRITE)?;
    let _ = (exposed.remote(), exposed.span(0..8)?);
    let _: Buf = exposed.revoke()?;
    pd.memory().huge_pages().relaxed_ordering().expose_file(&file, 0, 4096, Access::REMOTE_WRITE)?;
    pd.memory().expose_dmabuf(file.as_fd(), 0, 4096, Access::REMOTE_WRITE)?;
    window.close()?;
    Ok(())
}

async fn waiting(mut cq: Cq, timeout: Duration) -> Result {
    let _ = (cq.poll()?, cq.spin(timeout)?, cq.poll_or_arm()?.is_none(), cq.wait_async().await?);
    CqOptions::new(16).polled_only();
    let _: [&dyn mio::event::Source; 4] = [&cq, &given::<Device>(), &given::<Listener>(), &given::<Link>()];
    Ok(())
}

struct Aimd {
    window: u64,
}

impl Aimd {
    fn new(connection: &ferroce::transport::Connection) -> Self {
        Self { window: connection.mtu.into() }
    }
}

impl Controller for Aimd {
    fn window(&self) -> u64 {
        self.window
    }

    fn on_ack(&mut self, _now: Time, ack: &Ack<'_>) {
        self.window = ack.delivered + ack.in_flight;
        let _ = (ack.marked, self.rate(), self.deadline(), Self::on_sent, Self::on_deadline);
    }

    fn on_cnp(&mut self, _now: Time) {}

    fn on_loss(&mut self, _now: Time, _loss: Loss) {}
}

struct WithMarks;

impl CongestionControl for WithMarks {
    fn start(&self, connection: &ferroce::transport::Connection) -> Box<dyn Controller> {
        Box::new(Aimd::new(connection))
    }

    fn feedback(&self) -> Feedback {
        let mut feedback = Feedback::default();
        feedback.marks = true;
        feedback
    }
}

fn transports(recovery: impl LossRecovery, _: &dyn Recovery) -> Result {
    let mut dcqcn = Dcqcn::default();
    dcqcn.g = 1.0 / 16.0;
    let _ = (Timely::default(), Hpcc::default(), Irn::default(), given::<GoBackN>());
    Device::builder().device("soft").link("udp").congestion_control(Aimd::new).loss_recovery(recovery).open()?;
    Ok(())
}

fn scenarios() -> Result {
    let report = Scenario::builtin("incast")?.with_controller("aimd", Aimd::new).run()?;
    println!("{report}");
    report.write_to("results")?;
    Scenario::load("incast.toml")?;
    Ok(())
}

fn simulated_hosts(seed: u64) -> Result {
    let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1)).loss(0.01);
    let cluster = Cluster::new(&Topology::star(2, link)?, &SwitchSpec::default(), &NicSpec::default(), seed)?;
    let server = ConnectionOptions::new().pd(&cluster.device(1)?.alloc_pd()?);
    let client = ConnectionOptions::new().pd(&cluster.device(0)?.alloc_pd()?);
    let mut listener = server.listen("0.0.0.0:7471")?;

    cluster.scope(|scope| {
        let greeter = scope.spawn(|| listener.accept()?.send(b"hello"));
        let mut connection = client.connect((cluster.address(1), 7471))?;
        assert_eq!(connection.recv()?.expect("a message").data(), b"hello");
        greeter.join()
    })?;

    let _ = (cluster.now(), cluster.sleep(Duration::ZERO), Cluster::in_real_time);
    cluster.with_network(|network: &mut Network| network.heal());
    Ok(())
}

fn simulated_flows(link: LinkSpec, seed: u64, _: Deadlock) -> Result {
    let mut nics = NicSpec::default();
    nics.transport = Transport::default().with_congestion_control(Dcqcn::default());
    let mut switches = SwitchSpec::default();
    switches.ecn = Some(Ecn::new(5_000, 200_000, 0.01));

    let mut sim = Simulation::new(&Topology::fat_tree(8, link, link)?, &switches, &nics, seed)?;
    let flow = sim.open_flow(0, 127, &FlowOptions::default())?;
    sim.post(flow, 10_000_000, 1)?;
    while let Some(notice) = sim.run_until(Duration::from_millis(10))? {
        println!("{:?}: {notice:?}", sim.now());
    }

    let _ = (Simulation::delivered, Simulation::flow_counters, Simulation::path, Simulation::ideal_time);
    let _ = (Simulation::record_round_trips, Simulation::take_round_trips, Topology::dumbbell);
    let _ = (sim.network().port_stats(given()), sim.network().switch_stats(given()));
    let _ = (sim.network_mut().set_loss(given(), 0.01), sim.network_mut().set_link_up(given(), false));
    let _ = sim.network_mut().partition(&[0]);
    Ok(())
}
