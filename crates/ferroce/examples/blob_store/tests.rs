//! The same store under strict checks, under loss and on the simulator.

use std::hash::{DefaultHasher, Hash, Hasher};

use ferroce::{Device, Severity};
use ferroce_sim::{Cluster, LinkSpec, NicSpec, SwitchSpec, Topology};

use super::*;

fn blob(len: usize) -> Bytes {
    (0..len).map(|at| (at * 7 + len) as u8).collect()
}

fn on(device: &Device) -> Result<ConnectionOptions> {
    Ok(ConnectionOptions::new().pd(&device.alloc_pd()?))
}

/// Has three clients store and fetch blobs at once, and then stops the server.
async fn exercise(listener: Listener, options: ConnectionOptions, address: String, pause: Duration) -> Result {
    let client = || Client { options: options.clone(), addresses: vec![address.clone()], session: None };
    let (server, mut clients) = (tokio::spawn(serve(listener)), JoinSet::<Result>::new());
    for number in 0..3 {
        let mut client = client();
        clients.spawn(async move {
            for len in [0, 1, 5000, 200_000].map(|len| len * (number + 1)) {
                let key = format!("{number} {len}");
                assert_eq!(client.get(&key).await?, None);
                client.put(&key, blob(len)).await?;
                sleep(pause).await;
                assert!(client.get(&key).await?.is_some_and(|found| found == blob(len)), "{key}");
            }
            Ok(())
        });
    }
    clients.join_all().await.into_iter().collect::<Result>()?;
    client().call("S", &|pd| Ok(pd.expose_shared([])?)).await?;
    server.await?
}

async fn on_loopback(options: ConnectionOptions) -> Result {
    let listener = options.listen("127.0.0.1:0")?;
    let address = listener.local_addr().to_string();
    exercise(listener, options, address, Duration::ZERO).await
}

#[tokio::test]
async fn under_strict_checks() -> Result {
    on_loopback(on(&Device::builder().device("soft").free_port().strict(true).open()?)?).await?;
    let violations = ferroce::take_findings(|finding| finding.severity == Severity::Violation);
    assert!(violations.is_empty(), "{violations:?}");
    Ok(())
}

#[tokio::test]
async fn under_loss() -> Result {
    let device = Device::builder().device("soft").free_port().fault("loss=2%").seed(1).open()?;
    // The connection manager's own timeout would make each lost last packet cost half a second.
    on_loopback(on(&device)?.qp(ferroce::QpOptions::new().timeout(14))).await?;
    assert!(device.counters()?.packet_seq_err > 0);
    Ok(())
}

/// Runs with 2% loss, and cuts the server off for 15 s. Returns a digest of the clients' packets, and the time taken.
fn simulate(seed: u64) -> Result<(u64, Duration)> {
    let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1)).loss(0.02);
    let cluster = Cluster::new(&Topology::star(2, link)?, &SwitchSpec::default(), &NicSpec::default(), seed)?;
    let digest = Arc::new(Mutex::new(DefaultHasher::new()));
    let (tapped, port) = (digest.clone(), cluster.with_network(|network| network.host_port(0))?);
    cluster.with_network(|network| {
        // Packets name memory by its address, which differs from run to run.
        network.tap(port, move |time, frame| (time, frame.len()).hash(&mut *tapped.lock().unwrap()));
    });
    let (listener, options) = (on(&cluster.device(1)?)?.listen("0.0.0.0:7471")?, on(&cluster.device(0)?)?);
    cluster.block_on(async {
        let fabric = cluster.clone();
        tokio::spawn(async move {
            sleep(Duration::from_secs(30)).await;
            fabric.with_network(|network| network.partition(&[1])).unwrap();
            sleep(Duration::from_secs(15)).await;
            fabric.with_network(|network| network.heal());
        });
        exercise(listener, options, format!("{}:7471", cluster.address(1)), Duration::from_secs(20)).await
    })??;
    Ok((digest.lock().unwrap().finish(), cluster.now()))
}

#[test]
fn on_the_simulator_by_seed() -> Result {
    let runs = [simulate(1)?, simulate(2)?, simulate(3)?];
    assert_eq!(runs, [simulate(1)?, simulate(2)?, simulate(3)?]);
    assert!(runs[0] != runs[1] && runs.iter().all(|&(_, time)| time > Duration::from_secs(80)), "{runs:?}");
    Ok(())
}
