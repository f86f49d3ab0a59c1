//! Async programs in virtual time.

use ferroce::{Connection, ErrorKind, Request, Session};
use tokio::time::{Instant, sleep, timeout};

use super::*;

async fn connected(
    cluster: &Cluster,
    change: impl Fn(ConnectionOptions) -> ConnectionOptions,
) -> Result<[Connection; 2]> {
    let mut listener = change(on(cluster, 1)?).listen("0.0.0.0:7471")?;
    let server = tokio::spawn(async move { listener.accept_async().await });
    Ok([change(on(cluster, 0)?).connect_async((cluster.address(1), 7471)).await?, server.await.unwrap()?])
}

#[test]
fn tokios_clock_is_the_clusters_to_the_nanosecond() -> Result<()> {
    let cluster = star(2, LINK, 1);
    let (mut near, far) = pair(&cluster, [0, 1])?;
    let target = far.pd.expose(8, Access::REMOTE_WRITE)?;
    cluster.block_on(async {
        let start = Instant::now();
        near.qp.write(near.pd.alloc(8)?, target.remote(), 1)?;
        near.cq.wait_async().await?.result()?;
        assert_eq!([start.elapsed(), cluster.now()], [Duration::from_nanos(4032); 2]);
        // Its timers round up to a millisecond.
        assert!(timeout(24 * HOUR, near.cq.wait_async()).await.is_err());
        assert_eq!([start.elapsed(), cluster.now()], [24 * HOUR + Duration::from_millis(1); 2]);
        cluster.sleep(HOUR)?;
        sleep(Duration::from_millis(1)).await;
        assert_eq!(start.elapsed(), cluster.now());
        Ok(())
    })?
}

#[test]
fn a_future_that_nothing_can_end_is_a_deadlock() {
    let cluster = star(1, LINK, 1);
    assert_eq!(cluster.block_on(std::future::pending::<()>()).unwrap_err().errno(), DEADLOCK);
}

#[test]
fn a_blocking_server_and_an_async_client_share_the_clock() -> Result<()> {
    let cluster = star(2, LINK, 1);
    let mut listener = on(&cluster, 1)?.listen("0.0.0.0:7471")?;
    cluster.scope(|scope| {
        let server = scope.spawn(|| {
            let connection = listener.accept()?;
            cluster.sleep(HOUR)?;
            connection.send(b"late")
        });
        cluster.block_on(async {
            let client = on(&cluster, 0)?.connect_async((cluster.address(1), 7471)).await?;
            assert!(timeout(HOUR / 2, client.recv_async()).await.is_err());
            assert_eq!(client.recv_async().await?.expect("a message").data(), b"late");
            assert!(cluster.now() < HOUR + Duration::from_micros(20));
            Result::<_>::Ok(())
        })??;
        server.join()
    })
}

#[test]
fn a_dead_peer_is_noticed_in_the_set_time_and_an_idle_one_is_kept() -> Result<()> {
    let limit = Duration::from_millis(200);
    for (idle, is_sending) in [(1000, false), (1030, false), (1070, false), (1099, false), (1000, true)] {
        let cluster = star(2, LINK, 1);
        cluster.block_on(async {
            let [client, server] = connected(&cluster, |options| options.peer_timeout(limit)).await?;
            sleep(Duration::from_millis(idle)).await;
            assert!(!client.is_closed() && !server.is_closed());
            cluster.with_network(|network| network.partition(&[1])).unwrap();
            let (start, _sent) = (Instant::now(), is_sending.then(|| client.submit(Request::send(()))));
            for end in [client, server] {
                assert_eq!(end.recv_async().await.unwrap_err().kind(), ErrorKind::Unreachable);
            }
            assert!(start.elapsed() <= limit, "{:?}", start.elapsed());
            Result::<_>::Ok(())
        })??;
    }
    Ok(())
}

#[test]
fn a_session_probes_by_default_unless_its_peer_takes_no_writes() -> Result<()> {
    for allow in [Access::REMOTE_WRITE, Access::REMOTE_READ] {
        let cluster = star(2, LINK, 1);
        cluster.block_on(async {
            let [client, server] = connected(&cluster, |options| options.qp(QpOptions::new().allow(allow))).await?;
            let (client, _server) = (Session::new(client)?, Session::new(server)?);
            assert!(timeout(HOUR, client.recv_async()).await.is_err());
            cluster.with_network(|network| network.partition(&[1])).unwrap();
            let noticed = timeout(Duration::from_secs(10), client.recv_async()).await;
            assert_eq!(noticed.is_ok_and(|it| it.is_err()), allow == Access::REMOTE_WRITE);
            Result::<_>::Ok(())
        })??;
    }
    Ok(())
}

#[test]
fn a_dropped_session_sends_what_it_has_queued_or_gives_up() -> Result<()> {
    for (delay, delivered) in [(10, 3), (40, 1)] {
        let cluster = star(2, LINK, 1);
        cluster.block_on(async {
            let [client, server] = connected(&cluster, |options| options.max_unread(1)).await?;
            let (client, server) = (Session::new(client)?, Session::new(server)?);
            for _ in 0..3 {
                client.send_async(b"queued").await?;
            }
            drop(client);
            sleep(Duration::from_secs(delay)).await;
            for _ in 0..delivered {
                assert!(server.recv_async().await?.is_some());
            }
            assert_eq!(server.recv_async().await.map(|it| it.is_none()).ok(), (delivered == 3).then_some(true));
            Result::<_>::Ok(())
        })??;
    }
    Ok(())
}
