//! Connections that are shared, held back or misused, and the sessions and streams on top of them.

use std::io::{ErrorKind, Read, Write};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use ferroce::{Access, Connection, ConnectionOptions, Errno, QpOptions, Request, Session, Stream, WcStatus};

use crate::connections::{connected, connected_with};
use crate::{PATIENCE, any_port, device, fails};

const MOMENT: Duration = Duration::from_millis(50);

fn sessions(change: impl Fn(ConnectionOptions) -> ConnectionOptions) -> [Session; 2] {
    connected_with(change).map(|end| Session::new(end).unwrap())
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE);
        sleep(Duration::from_millis(1));
    }
}

#[test]
fn threads_share_both_ends() {
    for busy_poll in [Duration::ZERO, Duration::from_micros(200)] {
        let [client, server] = connected_with(|options| options.busy_poll(busy_poll));
        let mut received: Vec<_> = scope(|scope| {
            for thread in 0..4 {
                let client = client.clone();
                scope.spawn(move || (0..50).for_each(|number| client.send(&[thread, number]).unwrap()));
            }
            drop(client);
            let read =
                || std::iter::from_fn(|| server.recv().unwrap()).map(|it| it.data().to_vec()).collect::<Vec<_>>();
            [scope.spawn(read), scope.spawn(read), scope.spawn(read)].map(|reader| reader.join().unwrap()).concat()
        });
        received.sort();
        assert!(received.into_iter().eq((0..4).flat_map(|thread| (0..50).map(move |number| [thread, number]))));
    }
}

#[test]
fn closing_lets_requests_finish_and_disconnecting_fails_them() {
    let shallow = |options: ConnectionOptions| options.qp(QpOptions::new().send_depth(2).recv_depth(2));
    let [client, server] = connected_with(shallow);
    (0..20).for_each(|number| drop(client.submit(Request::send_inline(&[number])).unwrap()));
    client.close().unwrap();
    assert!(std::iter::from_fn(|| server.recv().unwrap()).map(|message| message.data()[0]).eq(0..20));

    let [client, _server] = connected_with(|options| shallow(options).max_unread(1));
    let requests: Vec<_> = (0..20).map(|_| client.submit(Request::send(())).unwrap()).collect();
    client.disconnect().unwrap();
    fails(requests.into_iter().last().unwrap().wait(), Errno::ECONNRESET, "has ended");
    fails(client.submit(Request::send(())), Errno::ECONNRESET, "has ended");
}

#[test]
fn a_peer_that_outruns_the_reader_is_held_back() {
    let [mut client, mut server] = connected_with(|options| options.max_unread(10_000));
    client.set_timeout(4 * MOMENT);
    let sent = (0..100).take_while(|&number| client.send(&[number; 1000]).is_ok()).count();
    assert!(sent <= 9 + 16, "{sent}");
    // The one that timed out still arrives.
    assert!((0..=sent).all(|number| server.recv().unwrap().unwrap().data() == [number as u8; 1000]));
    server.set_timeout(MOMENT);
    fails(server.recv(), Errno::ETIMEDOUT, "in time");
}

#[test]
fn a_refused_request_harms_no_other() {
    let [client, server] = connected_with(|options| options.max_transfer(100));
    let (pd, target) = (client.pd(), server.pd().expose(1000, Access::REMOTE_WRITE).unwrap());
    let other_domain = pd.device().alloc_pd().unwrap().alloc(8).unwrap();
    fails(client.execute(Request::send(other_domain)), Errno::EINVAL, "another protection domain");
    fails(client.execute(Request::write(pd.alloc(1001).unwrap(), target.remote())), Errno::EINVAL, "has 1000");
    fails(client.execute(Request::read(pd.alloc(500).unwrap().freeze(), target.remote())), Errno::EINVAL, "frozen");
    fails(client.execute(Request::fetch_add((), target.remote(), 1)), Errno::EINVAL, "8 bytes");
    let list = [pd.alloc_from(&[1; 150]).unwrap(), pd.alloc_from(&[2; 10]).unwrap()];
    client.execute(Request::write(list, target.remote())).unwrap().result().unwrap();
    assert_eq!(target.to_vec(149..161).unwrap(), [1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 0]);

    // A part that fails is the transfer's outcome.
    let read = client.execute(Request::read(pd.alloc(1000).unwrap(), target.remote())).unwrap();
    assert_eq!((read.status(), read.byte_len()), (WcStatus::RemoteAccess, 0));
    assert_eq!(read.into_local().into_buf().unwrap().len(), 1000);
}

#[test]
fn memory_of_another_device_is_registered_at_its_first_use() {
    let ([client, server], elsewhere) = (connected(), device().alloc_pd().unwrap());
    let sent = client.execute(Request::send(elsewhere.register(b"hello".to_vec()).unwrap())).unwrap();
    assert_eq!(server.recv().unwrap().unwrap().data(), b"hello");
    assert_eq!(sent.into_buf().unwrap().into_inner::<Vec<u8>>().unwrap(), b"hello");

    let exposed = elsewhere.expose_shared("shared").unwrap();
    fails(client.execute(Request::send(exposed.span(..).unwrap())), Errno::EINVAL, "register_in");
    let read = Request::read(client.pd().alloc(6).unwrap(), exposed.register_in(server.pd()).unwrap());
    assert_eq!(client.execute(read).unwrap().data(), b"shared");
}

#[test]
fn a_dropped_loan_stays_for_the_linger_time_and_an_ended_one_does_not() {
    for (linger, is_kept) in [(PATIENCE, true), (MOMENT, false)] {
        let [client, server] = connected_with(|options| options.linger(linger));
        let owner = std::sync::Arc::<[u8]>::from(*b"lent");
        let memory = client.pd().expose_shared(owner.clone()).unwrap();
        client.lend(&memory).unwrap().end();
        let memory = client.pd().expose_shared(memory.into_inner::<std::sync::Arc<[u8]>>().unwrap()).unwrap();
        let remote = client.lend(&memory).unwrap().remote();
        drop(memory);
        if is_kept {
            assert_eq!(server.execute(Request::read(server.pd().alloc(4).unwrap(), remote)).unwrap().data(), b"lent");
        } else {
            eventually(|| std::sync::Arc::strong_count(&owner) == 1);
        }
    }
}

#[test]
fn own_domains_keep_connections_apart() {
    let [client, server] = connected_with(ConnectionOptions::own_pd);
    assert_ne!(client.pd().as_raw(), server.pd().as_raw());
    fails(client.execute(Request::send(server.pd().alloc(1).unwrap())), Errno::EINVAL, "another protection domain");
}

#[test]
fn loopback_leads_to_this_host_on_any_device() {
    let options = ConnectionOptions::new().pd(&device().alloc_pd().unwrap());
    for bound in ["127.0.0.1:0", "0.0.0.0:0"] {
        let mut listener = options.listen(bound).unwrap();
        let address = ([127, 0, 0, 1], listener.local_addr().port()).into();
        let address: std::net::SocketAddr = address;
        scope(|scope| {
            scope.spawn(|| listener.accept().unwrap().close().unwrap());
            let client = options.connect(address).unwrap();
            assert!(client.peer_addr() == address && client.recv().unwrap().is_none());
        });
    }
}

#[test]
fn bad_options_are_named() {
    let device = device();
    let options = ConnectionOptions::new().pd(&device.alloc_pd().unwrap());
    let address = options.listen(any_port(&device)).unwrap().local_addr();
    fails(options.clone().max_transfer(0).connect(address), Errno::EINVAL, "max_transfer");
    fails(options.clone().max_unread(0).connect(address), Errno::EINVAL, "max_unread");
    fails(options.peer_timeout(Duration::ZERO).connect(address), Errno::EINVAL, "peer_timeout");
    let [client, _server] = connected_with(|options| options.qp(QpOptions::new().recv_depth(3)));
    fails(Session::new(client), Errno::EINVAL, "recv_depth of at least 4");
}

#[test]
fn credits_hold_a_sender_back_with_no_retry_on_the_wire() {
    // With no retries allowed, one message that found no receive would end the connection.
    let [client, server] = sessions(|options| options.max_unread(2000).qp(QpOptions::new().recv_depth(4).rnr_retry(0)));
    let sent = std::sync::atomic::AtomicUsize::new(0);
    scope(|scope| {
        scope.spawn(|| {
            for number in 0..200 {
                client.send(&[number; 500]).unwrap();
                sent.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            }
            client.close().unwrap();
        });
        sleep(MOMENT);
        assert!(sent.load(std::sync::atomic::Ordering::Relaxed) <= 4 + 2);
        assert!(std::iter::from_fn(|| server.recv().unwrap()).map(|it| it.to_vec()).eq((0..200).map(|n| [n; 500])));
    });
}

#[test]
fn replies_pass_unread_messages_and_come_in_any_order() {
    let [client, server] = sessions(|options| options.max_unread(1000));
    // The third is beyond the client's window, and waits at the server.
    (0..3).for_each(|_| server.send(&[0; 500]).unwrap());
    scope(|scope| {
        let client = &client;
        let callers = [b"a", b"b", b"c"].map(|name| scope.spawn(move || client.call(name).map(|it| it.to_vec())));
        let mut calls = [(); 3].map(|()| server.recv().unwrap().unwrap());
        calls.sort_by_key(|call| call[0]);
        let [a, b, c] = calls;
        c.reply(b"C").unwrap();
        drop(b);
        a.reply(b"A").unwrap();
        let [a, b, c] = callers.map(|caller| caller.join().unwrap());
        assert_eq!((a.unwrap(), c.unwrap()), (b"A".to_vec(), b"C".to_vec()));
        fails(b, Errno::ECANCELED, "without a reply");
    });
    fails(client.recv().unwrap().unwrap().reply(b""), Errno::EINVAL, "only a call");
    (0..2).for_each(|_| drop(client.recv().unwrap()));
}

#[test]
fn a_session_refuses_what_would_break_it() {
    let [client, server] = sessions(|options| options);
    fails(client.send(&[0; 4081]), Errno::EINVAL, "exceed the 4080");
    fails(client.connection().send(b"x"), Errno::EINVAL, "taken over");
    fails(client.connection().recv(), Errno::EINVAL, "taken over");
    fails(client.connection().execute(Request::send(())), Errno::EINVAL, "taken over");
    fails(Stream::new(client.connection().clone()), Errno::EINVAL, "taken over");
    client.send(&[7; 4080]).unwrap();
    assert_eq!(*server.recv().unwrap().unwrap(), [7; 4080]);
}

#[test]
fn a_peer_that_breaks_the_protocol_is_named_and_disconnected() {
    let header = |kind: u8, call: u8| [kind, 0, 0, 0, 0, 0, 0, 9, 0, 0, 9, 0, 0, 0, 0, call].to_vec();
    let hello =
        |flag: u8, len: u8| [&header(1, 0), &b"FSE\x01"[..], &[flag, 1, 0, 0, 0, 0, len, 0, 0, 0, len, 0]].concat();
    let cases: [(&[Vec<u8>], &str); 9] = [
        (&[b"ping".to_vec()], "both ends need one"),
        (&[header(3, 0)], "both ends need one"),
        (&[header(1, 0)], "cannot be understood"),
        (&[hello(1, 1)], "Session and Stream"),
        (&[hello(0, 0)], "too short"),
        (&[hello(0, 1), header(6, 5)], "did not make"),
        (&[hello(0, 1), header(5, 0)], "without saying which"),
        (&[hello(0, 1), header(99, 0)], "no part of a Session"),
        (&[hello(0, 1), header(3, 0), header(3, 0)], "credits"),
    ];
    for (messages, cause) in cases {
        let [plain, server] = connected_with(|options| options.max_unread(1));
        let server = Session::new(server).unwrap();
        messages.iter().for_each(|message| _ = plain.send(message));
        eventually(|| server.connection().is_closed());
        fails(std::iter::repeat_with(|| server.recv()).find(Result::is_err).unwrap(), Errno::EPROTO, cause);
    }
}

fn streams() -> [Stream; 2] {
    connected_with(|options| options.max_unread(100_000)).map(|end: Connection| Stream::new(end).unwrap())
}

#[test]
fn a_dropped_stream_delivers_all_and_a_cut_one_is_an_error() {
    let data: Vec<u8> = (0..1_000_003u32).map(|at| (at % 251) as u8).collect();
    let ([mut client, mut server], mut received) = (streams(), Vec::new());
    scope(|scope| {
        let data = &data;
        scope.spawn(move || data.chunks(40_001).for_each(|chunk| client.write_all(chunk).unwrap()));
        server.read_to_end(&mut received).unwrap();
    });
    assert!(received == data);

    let [mut client, mut server] = streams();
    client.write_all(b"half").unwrap();
    client.flush().unwrap();
    client.connection().disconnect().unwrap();
    received.clear();
    assert_eq!(server.read_to_end(&mut received).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(received, b"half");
}

#[test]
fn a_finished_stream_still_reads_and_a_full_one_times_out() {
    let [mut client, mut server] = streams();
    client.finish().unwrap();
    assert_eq!(client.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(server.read(&mut [0; 8]).unwrap(), 0);
    server.set_timeout(4 * MOMENT);
    let mut written = 0;
    let error = std::iter::repeat_with(|| server.write(&[1; 999]).map(|len| written += len)).find_map(Result::err);
    assert!(error.unwrap().kind() == ErrorKind::TimedOut && written < 250_000, "{written}");
    client.read_exact(&mut vec![0; written]).unwrap();
}
