//! A device that is reset under the program.

use std::sync::Arc;
use std::thread::scope;

use ferroce::raw::cm::{CmEventKind, PortSpace};
use ferroce::{Access, Device, DeviceBuilder, ErrorKind, EventKind, QpOptions};

use crate::{PATIENCE, looped, rig};

/// Every open of it is one device, which its first window resets.
fn fragile() -> DeviceBuilder {
    Device::builder().device("soft").port(ferroce_soft::free_port().unwrap()).fault("reset@alloc_mw:1")
}

fn reset(device: &Device) {
    is_lost(device.alloc_pd().unwrap().window(ferroce::MwType::Type1));
    assert!(device.is_lost());
}

#[track_caller]
fn is_lost<T: std::fmt::Debug>(result: Result<T, impl Into<ferroce::Error>>) {
    assert_eq!(result.map_err(Into::into).unwrap_err().kind(), ErrorKind::DeviceLost);
}

#[test]
fn no_wait_outlives_a_reset() {
    for (link, strict) in [("auto", false), ("udp", false), ("auto", true)] {
        let device = fragile().link(link).strict(strict).open().unwrap();
        let [mut spinning, mut sleeping, mut notified] = [(); 3].map(|()| rig(&device, &QpOptions::new()));
        [&mut spinning, &mut sleeping].iter_mut().for_each(|(_, _, qp)| qp.recv((), 1).unwrap());
        notified.1.arm(false).unwrap();
        scope(|scope| {
            scope.spawn(|| is_lost(spinning.1.spin(PATIENCE)));
            scope.spawn(|| is_lost(sleeping.1.wait(PATIENCE)));
            scope.spawn(|| is_lost(notified.1.wait_notification(PATIENCE)));
            scope.spawn(|| {
                assert_eq!(device.wait_event(PATIENCE).unwrap().unwrap().kind, EventKind::DeviceFatal);
                is_lost(device.wait_event(PATIENCE));
            });
            // The outcome is the same if a thread has not begun to wait by then.
            std::thread::sleep(std::time::Duration::from_millis(20));
            reset(&device);
        });
    }
}

#[cfg(feature = "tokio")]
#[test]
fn no_future_outlives_a_reset() {
    let device = fragile().open().unwrap();
    let (_, mut cq, _qp) = rig(&device, &QpOptions::new());
    crate::waiting::run(async move {
        let waiting = tokio::spawn(async move { cq.wait_async().await });
        tokio::task::yield_now().await;
        reset(&device);
        is_lost(waiting.await.unwrap());
    });
}

#[test]
fn a_lost_device_refuses_work_frees_everything_and_opens_again() {
    let builder = fragile().memlock("1MiB");
    let (device, _bystander) = (builder.open().unwrap(), builder.open().unwrap());
    let (pd, cq, mut qp) = rig(&device, &QpOptions::new());
    let (srq, exposed) = (pd.srq(4, 1).unwrap(), pd.expose(4096, Access::REMOTE_WRITE).unwrap());
    let sharing = looped(&pd, &cq, &QpOptions::new().srq(&srq));
    qp.recv(pd.alloc(600 << 10).unwrap(), 1).unwrap();
    reset(&device);

    is_lost(qp.send((), 2));
    is_lost(qp.recv((), 3));
    is_lost(srq.recv((), 4));
    is_lost(qp.reset());
    is_lost(pd.alloc(8));
    is_lost(device.create_cq(8));
    is_lost(exposed.revoke());
    let provider = Arc::downgrade(device.as_raw());
    drop((device, pd, cq, qp, srq, sharing));
    assert_eq!(provider.strong_count(), 0);

    // The limit has room for this only if the old buffer is gone.
    let (pd, mut cq, mut qp) = rig(&builder.open().unwrap(), &QpOptions::new());
    qp.recv(pd.alloc(600 << 10).unwrap(), 1).unwrap();
    qp.post(ferroce::Request::send_inline(b"again").unsignaled()).unwrap();
    assert_eq!(cq.wait(PATIENCE).unwrap().data(), b"again");
}

#[test]
fn the_connection_manager_removes_bound_identifiers_and_keeps_wildcards() {
    let device = fragile().open().unwrap();
    let cm = device.as_raw().connection_manager().unwrap();
    let channel = cm.create_channel().unwrap();
    let bound_to = |address: &str| {
        let id = cm.create_id(channel, PortSpace::Tcp).unwrap();
        cm.bind(id, address.parse().unwrap()).map(|()| id)
    };
    let (bound, wildcard) = (bound_to("127.0.0.1:7471").unwrap(), bound_to("0.0.0.0:7472").unwrap());
    reset(&device);

    let events = std::iter::from_fn(|| cm.get_event(channel, Some(std::time::Duration::ZERO)).unwrap());
    assert!(events.map(|event| (event.kind, event.id)).eq([(CmEventKind::DeviceRemoval, bound)]));
    is_lost(cm.listen(bound, 1));
    cm.listen(wildcard, 1).unwrap();
    bound_to("127.0.0.1:7471").unwrap();
    cm.destroy_id(bound).unwrap();
}

#[test]
fn no_wait_of_a_connection_outlives_a_reset() {
    use ferroce::{ConnectionOptions, Request, Session};
    let builder = fragile();
    let pair = |device: &Device| {
        let options = ConnectionOptions::new().pd(&device.alloc_pd().unwrap()).max_unread(1).max_transfer(8);
        let mut listener = options.listen("127.0.0.1:0").unwrap();
        let address = listener.local_addr();
        let [mut client, server] = scope(|scope| {
            let server = scope.spawn(|| listener.accept().unwrap());
            [options.connect(address).unwrap(), server.join().unwrap()]
        });
        client.set_timeout(PATIENCE);
        (client, server, listener)
    };
    let device = builder.open().unwrap();
    let ((client, _server, mut listener), (caller, callee, _)) = (pair(&device), pair(&device));
    let ([caller, callee], pd) = ([caller, callee].map(|end| Session::new(end).unwrap()), client.pd());
    // The server takes only 16 messages, so one stays in flight, and the parts of the WRITE behind it.
    let mut requests: Vec<_> = (0..17).map(|_| client.submit(Request::send(())).unwrap()).collect();
    let target = pd.expose(1000, Access::REMOTE_WRITE).unwrap();
    requests.push(client.submit(Request::write(pd.alloc(1000).unwrap(), target.remote())).unwrap());
    scope(|scope| {
        requests.drain(16..).for_each(|request| _ = scope.spawn(|| is_lost(request.wait())));
        scope.spawn(|| is_lost(client.recv()));
        scope.spawn(|| is_lost(caller.call(b"unanswered")));
        scope.spawn(|| is_lost(listener.request(PATIENCE)));
        let call = callee.recv().unwrap().unwrap();
        reset(&device);
        drop(call);
    });
    is_lost(listener.request(PATIENCE));
    is_lost(client.send(b"late"));

    let (client, server, _) = pair(&builder.open().unwrap());
    client.send(b"again").unwrap();
    assert_eq!(server.recv().unwrap().unwrap().data(), b"again");
}
