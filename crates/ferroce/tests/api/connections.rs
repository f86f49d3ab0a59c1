//! Listeners and connections. The interoperability tests run these on the kernel's connection manager too.

use std::thread::scope;
use std::time::Duration;

use ferroce::{Access, Connection, ConnectionOptions, Errno, GRH_LEN, Listener, Pd, QpOptions, Rejection, Request};

use crate::{PATIENCE, any_port, device, fails};

fn listening() -> (Pd, ConnectionOptions, Listener) {
    let pd = device().alloc_pd().unwrap();
    let options = ConnectionOptions::new().pd(&pd);
    let listener = options.listen(any_port(pd.device())).unwrap();
    (pd, options, listener)
}

/// A client and its server.
pub(crate) fn connected() -> [Connection; 2] {
    connected_with(|options| options)
}

pub(crate) fn connected_with(change: impl Fn(ConnectionOptions) -> ConnectionOptions) -> [Connection; 2] {
    let device = device();
    let options = change(ConnectionOptions::new().pd(&device.alloc_pd().unwrap()));
    let mut listener = options.listen(any_port(&device)).unwrap();
    let address = listener.local_addr();
    let mut ends = scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        [options.connect(address).unwrap(), server.join().unwrap()]
    });
    ends.iter_mut().for_each(|end| end.set_timeout(PATIENCE));
    ends
}

#[test]
fn private_data_goes_both_ways_and_the_server_may_speak_first() {
    let (_, options, mut listener) = listening();
    let address = listener.local_addr();
    scope(|scope| {
        scope.spawn(|| {
            let incoming = listener.request(PATIENCE).unwrap();
            assert_eq!(incoming.private_data()[..6], *b"hello\0");
            let exposed = incoming.pd().expose(8, Access::REMOTE_WRITE).unwrap();
            let server = incoming.accept(&exposed.remote().to_bytes()).unwrap();
            server.send(b"go").unwrap();
            assert_eq!(server.recv().unwrap().unwrap().imm(), Some(9));
            assert_eq!(exposed.to_vec(..4).unwrap(), b"data");
            assert!(server.recv().unwrap().is_none());
        });
        let client = options.private_data(b"hello").connect(address).unwrap();
        assert_eq!(client.peer_addr(), address);
        let remote = ferroce::RemoteRegion::from_bytes(client.private_data()).unwrap();
        assert_eq!(client.recv().unwrap().unwrap().data(), b"go");
        client.execute(Request::write_inline(b"data", remote).imm(9).unsignaled()).unwrap().result().unwrap();
    });
}

#[test]
fn a_refusal_has_its_reason_and_data() {
    let (_, options, mut listener) = listening();
    let address = listener.local_addr();
    let error = scope(|scope| {
        scope.spawn(|| listener.request(PATIENCE).unwrap().reject(b"busy").unwrap());
        options.connect(address).unwrap_err()
    });
    let rejection = error.rejection().unwrap();
    assert_eq!((rejection.reason, &rejection.private_data[..4]), (Rejection::BY_PROGRAM, &b"busy"[..]));

    fails(options.listen(address), Errno::EADDRINUSE, "");
    fails(listener.request(Duration::ZERO), Errno::ETIMEDOUT, "no client");
    drop(listener);
    fails(options.connect(address), Errno::ECONNREFUSED, "nothing listens");
    fails(options.connect("127.0.0.1"), Errno::EINVAL, "host:7471");
    fails(options.private_data(&[0; 57]).connect(address), Errno::EINVAL, "57 bytes of private data exceed the 56");
}

#[test]
fn a_server_that_accepts_and_leaves_at_once_has_connected_or_refused() {
    let (_, options, mut listener) = listening();
    let address = listener.local_addr();
    for _ in 0..50 {
        let outcome = scope(|scope| {
            scope.spawn(|| drop(listener.accept().unwrap()));
            options.connect(address)
        });
        if let Err(error) = outcome {
            assert_eq!(error.rejection().map(|rejection| rejection.reason), Some(Rejection::BY_PROGRAM), "{error}");
        }
    }
}

#[test]
fn a_qp_that_has_moved_tries_no_further_address() {
    // Each QP is made with one call and connected with three, so the eighth takes the client's to RTS.
    let device = ferroce::Device::builder().device("soft").free_port().fault("fail@modify_qp:8").open().unwrap();
    let (pd, cq) = (device.alloc_pd().unwrap(), device.create_cq(8).unwrap());
    let [mut ours, mut theirs] = [(); 2].map(|()| pd.rc_qp(&cq, &QpOptions::new()).unwrap());
    let options = ConnectionOptions::new().pd(&pd);
    let mut listener = options.listen("127.0.0.1:0").unwrap();
    let addresses = [listener.local_addr(); 2];
    scope(|scope| {
        let server = scope.spawn(|| listener.request(PATIENCE).unwrap().accept_qp(&mut theirs, &[]).unwrap());
        fails(options.connect_qp(&mut ours, &addresses[..]), Errno::ENOMEM, "");
        server.join().unwrap();
    });
}

#[test]
fn all_that_was_sent_is_read_before_the_end() {
    let [client, server] = connected();
    fails(client.send(&[0; 4097]), Errno::EINVAL, "max_message");
    scope(|scope| {
        scope.spawn(move || (0..50).for_each(|n| client.send(&[n; 300]).unwrap()));
        // Keeping every message outlasts the pool.
        let kept: Vec<_> = std::iter::from_fn(|| server.recv().unwrap()).collect();
        assert!(kept.iter().map(|message| message.data()).eq((0..50).map(|n| [n; 300])));
    });
    fails(server.send(b"x"), Errno::ECONNRESET, "has ended");
}

#[test]
fn a_peer_that_reads_and_leaves_at_once_has_still_acknowledged() {
    for _ in 0..20 {
        let [client, server] = connected();
        scope(|scope| {
            scope.spawn(move || client.recv().unwrap().unwrap());
            server.send(b"bye").unwrap();
        });
    }
}

#[test]
fn a_client_that_gave_up_does_not_disturb_the_next() {
    let (_, options, mut listener) = listening();
    let address = listener.local_addr();
    fails(options.clone().timeout(Duration::from_millis(50)).connect(address), Errno::ETIMEDOUT, "in time");
    scope(|scope| {
        scope.spawn(|| options.connect(address).unwrap().send(b"second").unwrap());
        let message = std::iter::repeat_with(|| listener.accept().unwrap().recv().unwrap()).flatten().next();
        assert_eq!(message.unwrap().data(), b"second");
    });
}

#[test]
fn closing_waits_for_the_peers_answer() {
    // A link answers only when its program looks at it.
    let (pd, options, mut listener) = listening();
    let (address, cq) = (listener.local_addr(), pd.device().create_cq(8).unwrap());
    let mut qp = pd.rc_qp(&cq, &QpOptions::new()).unwrap();
    let (mut client, _deaf) = scope(|scope| {
        let server = scope.spawn(|| listener.request(PATIENCE).unwrap().accept_qp(&mut qp, &[]).unwrap());
        (options.connect(address).unwrap(), server.join().unwrap())
    });
    client.set_timeout(Duration::from_millis(10));
    fails(client.close(), Errno::ETIMEDOUT, "did not disconnect");
    let [client, server] = connected();
    client.close().unwrap();
    server.close().unwrap();
}

#[test]
fn a_failed_request_disconnects() {
    let (pd, options, _) = listening();
    // The client's QP gets the server's `rnr_retry`, and the server's QP survives the client's giving up.
    let impatient = options.clone().max_unread(1).qp(QpOptions::new().recv_depth(1).rnr_retry(0));
    let mut listener = impatient.listen(any_port(pd.device())).unwrap();
    let address = listener.local_addr();
    let (mut client, mut server) = scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        (options.connect(address).unwrap(), server.join().unwrap())
    });
    client.set_timeout(PATIENCE);
    server.set_timeout(PATIENCE);
    let sent = (0..100).take_while(|_| client.send(b"x").is_ok()).count();
    assert!(sent < 100);
    assert_eq!(std::iter::from_fn(|| server.recv().unwrap()).count(), sent);
    client.close().unwrap();
}

#[test]
fn a_timeout_leaves_the_connection_usable() {
    let [client, mut server] = connected();
    server.set_timeout(Duration::from_millis(10));
    fails(server.recv(), Errno::ETIMEDOUT, "in time");
    server.set_timeout(PATIENCE);
    client.send(b"late").unwrap();
    assert_eq!(server.recv().unwrap().unwrap().data(), b"late");
}

#[test]
fn qps_of_the_program_are_linked_and_share_a_cq() {
    let (pd, options, mut listener) = listening();
    let (address, mut cq) = (listener.local_addr(), pd.device().create_cq(8).unwrap());
    let mut ours = pd.rc_qp(&cq, &QpOptions::new().responder_resources(1)).unwrap();
    let mut theirs = pd.rc_qp(&cq, &QpOptions::new().responder_resources(4)).unwrap();
    theirs.recv(pd.alloc(8).unwrap(), 0).unwrap();
    let (client, mut server) = scope(|scope| {
        let server = scope.spawn(|| listener.request(PATIENCE).unwrap().accept_qp(&mut theirs, &[]).unwrap());
        (options.connect_qp(&mut ours, address).unwrap(), server.join().unwrap())
    });
    server.wait_established(PATIENCE).unwrap();
    assert_eq!(server.peer_addr(), client.local_addr());
    assert_eq!([&ours, &theirs].map(|qp| qp.query().unwrap().max_rd_atomic), [Some(4), Some(1)]);
    ours.post(Request::send_inline(b"linked").unsignaled()).unwrap();
    assert_eq!(cq.wait(PATIENCE).unwrap().data(), b"linked");
    assert!(!server.is_closed().unwrap());
    drop(client);
    server.wait_closed(PATIENCE).unwrap();
}

#[test]
fn a_datagram_service_is_looked_up() {
    let (pd, options, _) = listening();
    let mut listener = options.listen_datagram(any_port(pd.device())).unwrap();
    let (address, mut cq) = (listener.local_addr(), pd.device().create_cq(8).unwrap());
    let [mut client, mut server] = [(); 2].map(|()| pd.ud_qp(&cq, &QpOptions::new()).unwrap());
    let (destination, reply) = scope(|scope| {
        scope.spawn(|| listener.request(PATIENCE).unwrap().accept_datagram(&server, b"here").unwrap());
        options.look_up(&client, address).unwrap()
    });
    assert_eq!(reply[..4], *b"here");
    server.recv(pd.alloc(GRH_LEN + 8).unwrap(), 0).unwrap();
    client.post(Request::send_inline(b"found").to(&destination).unsignaled()).unwrap();
    assert_eq!(cq.wait(PATIENCE).unwrap().data(), b"found");
    drop(listener);
    fails(options.look_up(&client, address), Errno::ECONNREFUSED, "nothing listens");
}

#[cfg(feature = "tokio")]
#[test]
fn connections_survive_dropped_futures() {
    use crate::waiting::{abandon, run};
    let (pd, options, _) = listening();
    let options = options.max_unread(1).qp(QpOptions::new().recv_depth(8));
    let mut listener = options.listen(any_port(pd.device())).unwrap();
    let address = listener.local_addr();
    run(async move {
        abandon(listener.accept_async()).await;
        let server = tokio::spawn(async move { listener.accept_async().await.unwrap() });
        let client = options.connect_async(address).await.unwrap();
        let server = server.await.unwrap();
        abandon(server.recv_async()).await;

        // The server's eight receives fill, so the ninth message waits, and is abandoned in flight.
        for n in 0..8 {
            client.send_async(&[n; 300]).await.unwrap();
        }
        abandon(client.send_async(&[8; 300])).await;
        let sender = tokio::spawn(async move { client.send_async(&[9; 300]).await.unwrap() });
        for n in 0..10 {
            assert_eq!(server.recv_async().await.unwrap().unwrap().data(), [n; 300]);
        }
        sender.await.unwrap();
        assert!(server.recv_async().await.unwrap().is_none());
    });
}
