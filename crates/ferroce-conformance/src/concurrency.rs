//! Connections with many requests in flight, and the sessions and streams on top of them.

use std::io::{Read, Write};

use anyhow::Result;
use ferroce::{Access, Connection, ConnectionOptions, Errno, QpOptions, Request, Session, Stream};

use crate::connections::{accept, next, options};
use crate::rig::{self, together};
use crate::side::{MOMENT, PATIENCE, REMOTE, Side, pattern, refused};

cases! {
    requests_wait_for_room_and_take_effect_in_order,
    long_transfers_go_in_parts,
    an_echo_is_written_before_it_is_read,
    an_idle_peer_answers_probes,
    a_call_that_timed_out_keeps_its_memory_lent,
    a_stream_carries_bytes_both_ways,
}

/// A client on `a` and its server on `b`.
fn connected(a: &Side, b: &Side, change: impl Fn(ConnectionOptions) -> ConnectionOptions) -> Result<[Connection; 2]> {
    let mut listener = change(options(b)).listen((b.ipv4()?, 0))?;
    let address = listener.local_addr();
    let (server, mut client) = together(|| accept(&mut listener), || Ok(change(options(a)).connect(address)?))?;
    client.set_timeout(PATIENCE);
    Ok([client, server])
}

fn requests_wait_for_room_and_take_effect_in_order(a: &mut Side, b: &mut Side) -> Result<()> {
    let [client, _server] = connected(a, b, |options| options.qp(QpOptions::new().send_depth(4)))?;
    let (counter, pool) = (b.pd.expose(8, REMOTE)?, a.pd.pool(100, 8)?);
    let add = |buf| client.submit(Request::fetch_add(buf, counter.remote(), 1));
    let requests = std::iter::from_fn(|| pool.get()).take(100).map(add).collect::<Result<Vec<_>, _>>()?;
    for (before, request) in requests.into_iter().enumerate().rev() {
        assert_eq!(request.wait()?.old_value(), Some(before as u64));
    }
    Ok(())
}

fn long_transfers_go_in_parts(a: &mut Side, b: &mut Side) -> Result<()> {
    let [client, server] = connected(a, b, |options| options.max_transfer(1000))?;
    let target = b.pd.expose(100_001, REMOTE)?;
    let written = client.execute(Request::write(a.data(100_001)?, target.remote()).imm(7).id(5))?;
    assert_eq!((written.id(), written.byte_len()), (5, 100_001));
    assert_eq!(server.recv()?.and_then(|message| message.imm()), Some(7));
    assert!(target.to_vec(..)? == pattern(100_001));

    let mut buf = written.into_buf()?;
    buf.fill(0);
    assert!(*client.execute(Request::read(buf, target.remote()))?.into_buf()? == pattern(100_001));
    client.close()?;
    assert!(server.recv()?.is_none(), "only the last part has the immediate");
    Ok(())
}

fn an_echo_is_written_before_it_is_read(a: &mut Side, b: &mut Side) -> Result<()> {
    let [mut client, server] = connected(a, b, |options| options)?;
    let echo = || (0..100).try_for_each(|_| Ok(server.send(server.recv()?.expect("a message").data())?));
    together(echo, || (0..100).try_for_each(|len| Ok(client.send(&pattern(len * 40))?)))?;
    for len in 0..100 {
        assert_eq!(next(&mut client)?, Some(pattern(len * 40)));
    }
    Ok(())
}

fn an_idle_peer_answers_probes(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut listener = options(b).listen((b.ipv4()?, 0))?;
    let (address, probing) = (listener.local_addr(), options(a).peer_timeout(40 * MOMENT));
    let (mut server, client) = together(|| accept(&mut listener), || Ok(probing.connect(address)?))?;
    // The first probe goes after a quarter of that time.
    rig::sleep(12 * MOMENT);
    client.send(b"still here")?;
    assert_eq!(next(&mut server)?, Some(b"still here".to_vec()));
    Ok(())
}

fn a_call_that_timed_out_keeps_its_memory_lent(a: &mut Side, b: &mut Side) -> Result<()> {
    let [mut client, server] = connected(a, b, |options| options)?;
    client.set_timeout(MOMENT);
    let (client, server) = (Session::new(client)?, Session::new(server)?);
    // A call that times out before the server's greeting has come is never sent.
    while client.send(b"first").is_err() {}
    refused(
        client.call_with(b"read", &a.pd.expose_owned(pattern(5000), Access::REMOTE_READ)?),
        Errno::ETIMEDOUT,
        "reply",
    );

    let (_, call) = (server.recv()?, server.recv()?.expect("a call"));
    let read = Request::read(b.pd.alloc(5000)?, call.remote().expect("it lends memory"));
    assert!(*server.connection().execute(read)?.into_buf()? == pattern(5000));
    call.reply(b"late")?;
    server.flush()?;
    assert!(!client.connection().is_closed());
    Ok(())
}

fn a_stream_carries_bytes_both_ways(a: &mut Side, b: &mut Side) -> Result<()> {
    let [client, server] = connected(a, b, |options| options)?;
    let (mut client, server, mut echoed) = (Stream::new(client)?, Stream::new(server)?, Vec::new());
    let talk = || {
        pattern(300_000).chunks(7001).try_for_each(|chunk| client.write_all(chunk))?;
        client.finish()?;
        Ok(client.read_to_end(&mut echoed)?)
    };
    together(move || Ok(std::io::copy(&mut &server, &mut &server)?), talk)?;
    assert!(echoed == pattern(300_000));
    Ok(())
}
