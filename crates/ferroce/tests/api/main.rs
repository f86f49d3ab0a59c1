//! Tests of what the safe API adds to a provider. The conformance suite tests the providers through it.

mod allocation;
mod connections;
mod connections_async;
mod connections_flow;
mod explanations;
mod memory;
mod ownership;
mod paths;
mod requests;
mod reset;
mod waiting;

use std::time::Duration;

use ferroce::{Cq, Device, Pd, QpOptions, RcQp};
use ferroce_testkit::mock;

/// Long enough for any wait that is meant to succeed, on a busy machine.
const PATIENCE: Duration = Duration::from_secs(30);

fn soft() -> Device {
    Device::builder().device("soft").free_port().open().unwrap()
}

/// The device of the connection tests: the soft one, or the one that `FERROCE_TEST_DEVICE` names.
fn device() -> Device {
    std::env::var("FERROCE_TEST_DEVICE").map_or_else(|_| soft(), |name| Device::open(&name).unwrap())
}

/// The device's own IPv4 address, with port 0.
fn any_port(device: &Device) -> std::net::SocketAddr {
    let gids = device.gids(device.port()).unwrap();
    (gids.iter().map(|entry| entry.gid.to_ip()).find(std::net::IpAddr::is_ipv4).unwrap(), 0).into()
}

/// A QP that is connected to itself.
fn looped(pd: &Pd, cq: &Cq, options: &QpOptions) -> RcQp {
    let mut qp = pd.rc_qp(cq, options).unwrap();
    qp.connect(&qp.endpoint()).unwrap();
    qp
}

/// A domain, a CQ and a looped QP.
fn rig(device: &Device, options: &QpOptions) -> (Pd, Cq, RcQp) {
    let (pd, cq) = (device.alloc_pd().unwrap(), device.create_cq(1024).unwrap());
    let qp = looped(&pd, &cq, options);
    (pd, cq, qp)
}

/// The identifiers of all the completions that wait.
fn ids(cq: &mut Cq) -> Vec<u64> {
    std::iter::from_fn(|| cq.poll().unwrap()).map(|completion| completion.id()).collect()
}

#[track_caller]
fn fails<T: std::fmt::Debug>(result: Result<T, impl Into<ferroce::Error>>, errno: ferroce::Errno, phrase: &str) {
    let error = result.map_err(Into::into).unwrap_err();
    assert!(error.errno() == errno && error.to_string().contains(phrase), "{error}");
}

#[test]
fn objects_move_between_threads() {
    use ferroce::*;
    fn check<T: Send + Sync>() {}
    check::<(Device, Pd, Cq, RcQp, UcQp, UdQp, Srq, Buf, Frozen, Pool, Exposed, Span, Window, Destination)>();
    check::<(Completion, Request<'_>, Error, Refused, Listener, Incoming, Connection, Link, ConnectionOptions)>();
    check::<(Pending, Loan<'_>, QpRef<'_>, Session, Message, Stream)>();
}
