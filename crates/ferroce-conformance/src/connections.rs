//! Connecting as easily as TCP: the listener and `connect`.

use std::net::IpAddr;

use anyhow::Result;
use ferroce::{Connection, ConnectionOptions, Errno, Listener, Rejection, RemoteRegion, Request};

use crate::rig::together;
use crate::side::{MOMENT, PATIENCE, Side, exchange, pattern, refused};
use crate::{gaps, ud};

cases! {
    messages_flow_until_a_disconnect,
    messages_flow_over_ipv6,
    a_server_closes_as_soon_as_it_has_accepted,
    private_data_opens_memory_to_the_client,
    a_refusal_has_its_reason_and_private_data,
    nobody_listening_is_a_refusal,
    a_programs_own_qps_are_linked,
    futures_connect_and_survive_cancellation,
    a_datagram_service_is_found_and_used,
}

/// Connections in the side's domain.
pub fn options(side: &Side) -> ConnectionOptions {
    ConnectionOptions::new().pd(&side.pd).timeout(PATIENCE)
}

/// The next client's connection.
pub fn accept(listener: &mut Listener) -> Result<Connection> {
    let mut connection = listener.request(PATIENCE)?.accept(&[])?;
    connection.set_timeout(PATIENCE);
    Ok(connection)
}

/// The bytes of the next message, or `None` at the end.
pub fn next(connection: &mut Connection) -> Result<Option<Vec<u8>>> {
    connection.set_timeout(PATIENCE);
    Ok(connection.recv()?.map(|message| message.data().to_vec()))
}

fn messages_flow(a: &Side, b: &Side, ip: IpAddr) -> Result<()> {
    let mut listener = options(b).listen((ip, 0))?;
    let address = listener.local_addr();
    let (mut server, mut client) = together(|| accept(&mut listener), || Ok(options(a).connect(address)?))?;
    assert_eq!((client.peer_addr(), server.peer_addr()), (address, client.local_addr()));
    // More messages than either queue holds.
    for len in (0..=4096).step_by(128) {
        client.send(&pattern(len))?;
        assert_eq!(next(&mut server)?, Some(pattern(len)));
    }
    server.send(b"goodbye")?;
    drop(server);
    assert_eq!((next(&mut client)?, next(&mut client)?), (Some(b"goodbye".to_vec()), None));
    assert_eq!(client.send(b"late").map_err(|error| error.errno()), Err(Errno::ECONNRESET));
    Ok(())
}

fn messages_flow_until_a_disconnect(a: &mut Side, b: &mut Side) -> Result<()> {
    messages_flow(a, b, b.ipv4()?)
}

fn messages_flow_over_ipv6(a: &mut Side, b: &mut Side) -> Result<()> {
    messages_flow(a, b, b.ipv6()?)
}

fn private_data_opens_memory_to_the_client(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut listener, source) = (options(b).listen((b.ipv4()?, 0))?, b.source(100)?);
    let address = listener.local_addr();
    let serve = || Ok(listener.request(PATIENCE)?.accept(&source.remote().to_bytes())?);
    let (server, client) = together(serve, || Ok(options(a).private_data(b"hello").connect(address)?))?;
    assert!(server.private_data().starts_with(b"hello\0"));
    let remote = RemoteRegion::from_bytes(client.private_data())?;
    assert_eq!(*client.execute(Request::read(a.pd.alloc(100)?, remote))?.into_buf()?, pattern(100));
    Ok(())
}

fn a_refusal_has_its_reason_and_private_data(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut listener = options(b).listen((b.ipv4()?, 0))?;
    let address = listener.local_addr();
    let refuse = || Ok(listener.request(PATIENCE)?.reject(b"full")?);
    let ((), outcome) = together(refuse, || Ok(options(a).connect(address)))?;
    let rejection = outcome.as_ref().err().and_then(ferroce::Error::rejection).expect("a rejection");
    assert_eq!((rejection.reason, &rejection.private_data[..5]), (Rejection::BY_PROGRAM, &b"full\0"[..]));
    Ok(())
}

fn a_server_closes_as_soon_as_it_has_accepted(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut listener = options(b).listen((b.ipv4()?, 0))?;
    let (address, client) = (listener.local_addr(), options(a));
    let (_, message) = together(|| Ok(accept(&mut listener)?.close()?), || next(&mut client.connect(address)?))?;
    assert_eq!(message, None);
    Ok(())
}

fn nobody_listening_is_a_refusal(a: &mut Side, b: &mut Side) -> Result<()> {
    let address = options(b).listen((b.ipv4()?, 0))?.local_addr();
    refused(options(a).connect(address), Errno::ECONNREFUSED, "nothing listens");
    Ok(())
}

fn a_programs_own_qps_are_linked(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut listener = options(b).listen((b.ipv4()?, 0))?;
    let (mut qp, mut peer) = (a.pd.rc_qp(&a.cq, &a.options())?, b.pd.rc_qp(&b.cq, &b.options())?);
    let (address, client) = (listener.local_addr(), options(a));
    let serve = || Ok(listener.request(PATIENCE)?.accept_qp(&mut peer, &[])?);
    let (mut theirs, mut ours) = together(serve, || Ok(client.connect_qp(&mut qp, address)?))?;
    theirs.wait_established(PATIENCE)?;
    exchange((b, &mut peer), (a, &mut qp), 10_000)?;
    assert!(!theirs.is_closed()?);
    ours.disconnect();
    Ok(theirs.wait_closed(PATIENCE)?)
}

fn futures_connect_and_survive_cancellation(a: &mut Side, b: &mut Side) -> Result<()> {
    use tokio::time::timeout;
    gaps::event_loop(b)?;
    let (mut listener, client) = (options(b).listen((b.ipv4()?, 0))?, options(a));
    let address = listener.local_addr();
    let talk = async {
        assert!(timeout(MOMENT, listener.accept_async()).await.is_err());
        let connecting = tokio::spawn(async move { client.connect_async(address).await });
        let (server, client) = (listener.accept_async().await?, connecting.await??);
        assert!(timeout(MOMENT, server.recv_async()).await.is_err());
        client.send_async(b"ping").await?;
        assert_eq!(server.recv_async().await?.expect("a message").data(), b"ping");
        drop(client);
        assert!(server.recv_async().await?.is_none());
        Ok(())
    };
    crate::cq::runtime()?.block_on(async { timeout(PATIENCE, talk).await })?
}

fn a_datagram_service_is_found_and_used(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut listener = options(b).listen_datagram((b.ipv4()?, 0))?;
    let (mut qp, mut service) = (a.pd.ud_qp(&a.cq, &a.options())?, b.pd.ud_qp(&b.cq, &b.options())?);
    let (address, client) = (listener.local_addr(), options(a));
    let answer = || Ok(listener.request(PATIENCE)?.accept_datagram(&service, b"here")?);
    let ((), (destination, said)) = together(answer, || Ok(client.look_up(&qp, address)?))?;
    assert!(said.starts_with(b"here\0"));
    ud::deliver((a, &mut qp), (b, &mut service), &destination, 100).map(drop)
}
