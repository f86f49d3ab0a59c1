//! Posting and completing.

use ferroce::WcStatus::{Flushed, RemoteAccess, Success};
use ferroce::{Access, Errno, ErrorKind, GRH_LEN, Local, MwType, QpOptions, RemoteRegion, Request, WcOpcode};

use crate::mock::Mock;
use crate::{PATIENCE, fails, ids, rig, soft};

#[test]
fn a_message_is_gathered_and_scattered_and_buffers_take_its_length() {
    let (pd, mut cq, mut qp) = rig(&soft(), &QpOptions::new().send_sge(3).recv_sge(3));
    let (exposed, mut first) = (pd.expose(16, Access::LOCAL_WRITE).unwrap(), pd.alloc(4).unwrap());
    exposed.write(0, b"ghi").unwrap();
    first.set_len(1);
    qp.recv(vec![Local::from(first), exposed.span(8..10).unwrap().into(), pd.alloc(64).unwrap().into()], 1).unwrap();
    let frozen = pd.alloc_from(b"-def-").unwrap().freeze().slice(1..4).unwrap();
    let (head, empty) = (pd.alloc_from(b"abc").unwrap(), pd.alloc(0).unwrap());
    let pieces = vec![Local::from(head), empty.into(), frozen.into(), exposed.span(..3).unwrap().into()];
    qp.post(Request::send(pieces).imm(7).id(2)).unwrap();

    let mut completions = [(); 2].map(|()| cq.wait(PATIENCE).unwrap());
    completions.sort_by_key(|completion| completion.id());
    let [received, sent] = completions;
    assert_eq!((sent.opcode(), sent.byte_len(), sent.local().pieces().len()), (WcOpcode::Send, 9, 4));
    assert_eq!((received.opcode(), received.byte_len(), received.imm()), (WcOpcode::Recv, 9, Some(7)));
    let pieces: Vec<_> = received.local().pieces().iter().map(Local::bytes).collect();
    assert_eq!(pieces, [Some(&b"abcd"[..]), None, Some(b"ghi")]);
    assert_eq!(exposed.to_vec(8..11).unwrap(), b"ef\0");
}

#[test]
fn one_sided_requests_act_on_exposed_memory() {
    let (pd, mut cq, mut qp) = rig(&soft(), &QpOptions::new());
    let rights = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
    let exposed = pd.memory().iova(0x7000).expose(16, rights).unwrap();
    let (remote, word) = (exposed.remote(), || pd.alloc(8).unwrap());
    assert_eq!(remote.addr, 0x7000);
    let mut run = |request| {
        qp.post(request).unwrap();
        cq.wait(PATIENCE).unwrap()
    };
    run(Request::atomic_write(5u64.to_ne_bytes(), remote)).result().unwrap();
    assert_eq!(run(Request::fetch_add(word(), remote, 2)).old_value(), Some(5));
    assert_eq!(run(Request::compare_swap(word(), remote, 7, 9)).old_value(), Some(7));
    run(Request::write_inline(b"abcd", remote.slice(8..).unwrap())).result().unwrap();
    let read = run(Request::read(pd.alloc(12).unwrap(), remote).fenced()).into_buf().unwrap();
    assert_eq!(*read, [&9u64.to_ne_bytes()[..], b"abcd"].concat());
}

#[test]
fn a_window_is_invalidated_by_either_side() {
    let (pd, mut cq, mut qp) = rig(&soft(), &QpOptions::new());
    let (exposed, mut window) = (pd.expose(8, Access::MW_BIND).unwrap(), pd.window(MwType::Type2).unwrap());
    let first = qp.bind(&mut window, exposed.span(..).unwrap(), Access::REMOTE_READ, 0).unwrap();
    qp.post(Request::local_invalidate(first.rkey)).unwrap();
    let second = qp.bind(&mut window, exposed.span(..).unwrap(), Access::REMOTE_READ, 0).unwrap();
    assert_ne!(first.rkey, second.rkey);
    for opcode in [WcOpcode::BindWindow, WcOpcode::LocalInvalidate, WcOpcode::BindWindow] {
        let completion = cq.wait(PATIENCE).unwrap();
        assert_eq!((completion.status(), completion.opcode()), (Success, opcode));
    }
    qp.recv((), 0).unwrap();
    qp.post(Request::send(()).invalidate(second.rkey).unsignaled()).unwrap();
    assert_eq!(cq.wait(PATIENCE).unwrap().invalidated_rkey(), Some(second.rkey));
}

#[test]
fn a_flush_names_the_failure_behind_it() {
    let (pd, mut cq, mut qp) = rig(&soft(), &QpOptions::new());
    let (mut peer, mut other) = (pd.rc_qp(&cq, &QpOptions::new()).unwrap(), pd.rc_qp(&cq, &QpOptions::new()).unwrap());
    peer.connect(&other.endpoint()).unwrap();
    other.connect(&peer.endpoint()).unwrap();
    let stale = pd.expose(8, Access::REMOTE_WRITE).unwrap().remote();
    let mut batch = vec![Request::write((), stale).id(1), Request::write_inline(b"x", stale).id(2)];
    batch.push(Request::send(pd.alloc_from(b"kept").unwrap()).id(3).unsignaled());
    other.post_batch(&mut batch).unwrap();

    let [empty, failed, flushed] = [(); 3].map(|()| cq.wait(PATIENCE).unwrap());
    assert_eq!([empty.status(), failed.status(), flushed.status()], [Success, RemoteAccess, Flushed]);
    assert_eq!(failed.result().unwrap_err().status(), Some(RemoteAccess));
    fails(flushed.result(), Errno::EIO, "the RDMA_WRITE with id 2 (1 byte at");
    assert_eq!((flushed.opcode(), flushed.data()), (WcOpcode::Send, &b"kept"[..]));

    qp.recv((), 4).unwrap();
    qp.fail().unwrap();
    fails(cq.wait(PATIENCE).unwrap().result(), Errno::EIO, "the program moved the QP");
}

#[test]
fn unsignaled_requests_return_only_owned_buffers_and_never_stall() {
    let (mock, device) = Mock::open(false);
    let (pd, mut cq, mut qp) = rig(&device, &QpOptions::new().send_depth(8));
    let frozen = pd.alloc(8).unwrap().freeze();
    qp.post(Request::send(frozen.clone()).id(1).unsignaled()).unwrap();
    mock.complete_send(qp.as_raw(), Success);
    assert_eq!(ids(&mut cq), []);
    let frozen = frozen.thaw().unwrap_err().value;
    // Nothing follows it, as when the QP fails next.
    qp.post(Request::send(pd.alloc(8).unwrap()).id(2).unsignaled()).unwrap();
    mock.complete_send(qp.as_raw(), Success);
    assert_eq!(ids(&mut cq), [2]);
    frozen.thaw().unwrap();

    for depth in [1, 2, 3, 8] {
        let (_, mut cq, mut qp) = rig(&device, &QpOptions::new().send_depth(depth));
        for _ in 0..20 {
            assert!(qp.send_room() > 0);
            (0..qp.send_room()).for_each(|_| qp.post(Request::send(()).unsignaled()).unwrap());
            fails(qp.send((), 0), Errno::ENOMEM, "full");
            while mock.complete_send(qp.as_raw(), Success) {}
            assert_eq!(ids(&mut cq), []);
        }
    }
}

#[test]
fn a_refused_batch_keeps_its_tail_with_its_memory() {
    let (mock, device) = Mock::open(false);
    let (pd, mut cq, mut qp) = rig(&device, &QpOptions::new().send_depth(150));
    let pool = pd.pool(160, 1).unwrap();
    let request = |id: u8| Request::send(pool.get().map(|mut buf| (buf[0] = id, buf).1).unwrap()).id(id.into());
    let mut batch: Vec<_> = (0..160).map(request).collect();

    mock.state().accepts = Some(70);
    fails(qp.post_batch(&mut batch), Errno::EPERM, "the test refuses it");
    assert_eq!((batch.len(), qp.send_room()), (90, 80));
    assert_eq!(qp.post(batch.pop().unwrap()).unwrap_err().value.bytes(), Some(&[159][..]));
    mock.state().accepts = None;
    fails(qp.post_batch(&mut batch), Errno::ENOMEM, "full");

    while mock.complete_send(qp.as_raw(), Success) {}
    let returned = std::iter::from_fn(|| cq.poll().unwrap()).map(|completion| completion.into_local());
    let all = returned.chain(batch.into_iter().map(Request::into_local)).map(|local| local.bytes().unwrap()[0]);
    assert!(all.eq(0..159));
}

#[test]
fn misuse_is_refused_with_its_cause() {
    let (mock, device) = Mock::open(false);
    let (pd, cq, mut qp) = rig(&device, &QpOptions::new().max_inline(16));
    let (buf, remote) = (|len| pd.alloc(len).unwrap(), RemoteRegion::new(0, 8, 1));
    let exposed = pd.expose(8, Access::LOCAL_WRITE).unwrap();
    let mut ud = pd.ud_qp(&cq, &QpOptions::new()).unwrap();
    let destination = ud.destination(&ud.endpoint()).unwrap();
    for (request, phrase) in [
        (Request::read(buf(8).freeze(), remote), "frozen"),
        (Request::write(buf(9), remote), "moves 9 bytes, but the remote region has 8"),
        (Request::fetch_add(buf(4), remote, 1), "8 bytes"),
        (Request::read(buf(8), remote).imm(1), "immediate"),
        (Request::read(buf(8), remote).inline(), "inline"),
        (Request::send(()).imm(1).invalidate(1), "invalidate"),
        (Request::send_inline(&[0; 17]), "17 bytes exceed the 16"),
        (Request::send(buf(17)).inline(), "17 bytes exceed the 16"),
        (Request::send(exposed.span(..).unwrap()).inline(), "exposed"),
        (Request::send([buf(1), buf(1)]), "2 pieces"),
        (Request::send([[buf(1)]]), "another list"),
        (Request::send(()).to(&destination), "only to its peer"),
    ] {
        fails(qp.post(request), Errno::EINVAL, phrase);
    }
    fails(qp.recv(buf(8).freeze(), 0), Errno::EINVAL, "frozen");
    fails(ud.post(Request::send(())), Errno::EINVAL, "destination");
    fails(ud.post(Request::write((), remote).to(&destination)), Errno::EINVAL, "UD QP");
    fails(pd.rc_qp(&cq, &QpOptions::new()).unwrap().send((), 0), Errno::EINVAL, "is in INIT");
    assert!(mock.state().objects.values().all(|object| object.queues.iter().all(|queue| queue.is_empty())));
    assert_eq!(qp.send_room(), 128);
}

#[test]
fn a_datagram_is_answered_from_its_completion_also_through_a_shared_queue() {
    let (pd, mut cq, _) = rig(&soft(), &QpOptions::new());
    let srq = pd.srq(2, 1).unwrap();
    let mut client = pd.ud_qp(&cq, &QpOptions::new()).unwrap();
    let mut server = pd.ud_qp(&cq, &QpOptions::new().srq(&srq)).unwrap();
    srq.recv(pd.alloc(GRH_LEN + 4).unwrap(), 1).unwrap();
    client.recv(pd.alloc(GRH_LEN + 4).unwrap(), 2).unwrap();

    let to_server = client.destination(&server.endpoint()).unwrap();
    client.post(Request::send_inline(b"ping").to(&to_server).unsignaled()).unwrap();
    let ping = cq.wait(PATIENCE).unwrap();
    assert_eq!((ping.data(), ping.source_qp()), (&b"ping"[..], Some(client.qp_num())));
    server.post(Request::send_inline(b"pong").to(&server.reply_to(&ping).unwrap()).unsignaled()).unwrap();
    let pong = cq.wait(PATIENCE).unwrap();
    assert_eq!((pong.id(), pong.data(), pong.byte_len()), (2, &b"pong"[..], GRH_LEN + 4));
}

#[test]
fn a_refused_batch_of_receives_keeps_its_tail_with_its_memory() {
    let (mock, device) = Mock::open(false);
    let (pd, mut cq, mut qp) = rig(&device, &QpOptions::new().recv_depth(150));
    let (srq, own) = (pd.srq(150, 1).unwrap(), qp.as_raw());
    let _user = pd.rc_qp(&cq, &QpOptions::new().srq(&srq)).unwrap();
    for queue in [own.0, srq.as_raw().0] {
        let mut post = |batch: &mut _| if queue == own.0 { qp.recv_batch(batch) } else { srq.recv_batch(batch) };
        let mut batch: Vec<_> = (0..150).map(|id| (pd.alloc_from(&[id]).unwrap().into(), id.into())).collect();
        mock.state().accepts = Some(70);
        fails(post(&mut batch), Errno::EPERM, "the test refuses it");
        assert!(batch.iter().map(|(local, _): &(Local, _)| local.bytes().unwrap()[0]).eq(70..150));
        mock.state().accepts = None;
        post(&mut batch).unwrap();
        assert!(batch.is_empty());

        while mock.complete_recv(own, queue, 0, 1) {}
        let mut completions = Vec::new();
        let counts = [100, 100, 100].map(|max| cq.poll_batch(&mut completions, max).unwrap());
        assert_eq!(counts, [100, 50, 0]);
        assert!(completions.iter().map(|done| (done.id() as u8, done.data()[0])).eq((0..150).zip(0..150)));
    }
}

#[test]
fn errors_with_one_errno_differ_in_kind() {
    let device = ferroce::Device::builder().device("soft").free_port().memlock("1MiB").open().unwrap();
    let (pd, mut cq, mut qp) = rig(&device, &QpOptions::new().recv_depth(1));
    let srq = pd.srq(1, 1).unwrap();
    let two = || vec![(Local::None, 1), (Local::None, 2)];
    let full_srq = std::iter::repeat_with(|| srq.recv_batch(&mut two())).find_map(Result::err).unwrap();
    let errors = [qp.recv_batch(&mut two()).unwrap_err(), full_srq, pd.alloc(2 << 20).unwrap_err()];
    assert!(errors.iter().all(|error| error.errno() == Errno::ENOMEM));
    assert_eq!(
        errors.map(|error| error.kind()),
        [ErrorKind::QueueFull, ErrorKind::QueueFull, ErrorKind::OutOfResources]
    );

    qp.fail().unwrap();
    let flushed = cq.wait(PATIENCE).unwrap().result().unwrap_err();
    assert_eq!(flushed.kind(), ErrorKind::Flushed);
    assert_eq!(std::io::Error::from(flushed).kind(), std::io::ErrorKind::ConnectionAborted);
}

#[test]
fn a_signaled_request_whose_completion_was_lost_is_no_success() {
    let (mock, device) = Mock::open(false);
    let (_, mut cq, mut qp) = rig(&device, &QpOptions::new());
    qp.post_batch(&mut vec![Request::send(()).id(1).unsignaled(), Request::send(()).id(2), Request::send(()).id(3)])
        .unwrap();
    while mock.complete_send(qp.as_raw(), Success) {}
    mock.state().get(cq.as_raw().0).completions.pop_front();

    let [lost, last] = [(); 2].map(|()| cq.poll().unwrap().unwrap());
    assert_eq!((lost.id(), last.id(), last.status()), (2, 3, Success));
    fails(lost.result(), Errno::EIO, "its completion was lost");
}

#[test]
fn usage_follows_posts_polls_and_registrations() {
    let (mock, device) = Mock::open(false);
    let (pd, mut cq, mut qp) = rig(&device, &QpOptions::new());
    let levels = || {
        let usage = device.usage();
        (usage.requests_in_flight, usage.receives_posted, usage.registered_bytes)
    };
    let srq = pd.srq(4, 1).unwrap();
    srq.recv(pd.alloc(100).unwrap(), 0).unwrap();
    qp.recv(pd.alloc(20).unwrap(), 0).unwrap();
    (0..62).for_each(|id| qp.send((), id).unwrap());
    assert_eq!((levels(), qp.requests_in_flight()), ((62, 2, 120), 62));

    std::thread::sleep(std::time::Duration::from_millis(2));
    while mock.complete_send(qp.as_raw(), Success) {}
    assert_eq!((ids(&mut cq).len(), levels()), (62, (0, 2, 120)));
    assert!(qp.latency().samples() == 2 && qp.latency().mean().as_millis() >= 2, "{:?}", qp.latency());
    drop((qp, srq, cq));
    assert_eq!((levels(), device.usage().latency.samples()), ((0, 0, 0), 2));
}
