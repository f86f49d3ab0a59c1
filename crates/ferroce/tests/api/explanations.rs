//! What a failure says, and the findings of the soft device.

use ferroce::WcStatus::{Flushed, RemoteAccess, RemoteInvalidRequest};
use ferroce::{Access, QpOptions, RcQp, Request, Severity};

use crate::{PATIENCE, soft};

#[test]
fn a_remote_error_has_the_peers_reason_and_a_flush_has_the_error() {
    let device = soft();
    let pd = device.alloc_pd().unwrap();
    let [mut cq, mut peer_cq] = [(); 2].map(|()| device.create_cq(1024).unwrap());
    let [mut qp, mut peer] = [&cq, &peer_cq].map(|cq| pd.rc_qp(cq, &QpOptions::new()).unwrap());
    peer.recv(pd.alloc(77).unwrap(), 5).unwrap();
    qp.recv(pd.alloc(8).unwrap(), 6).unwrap();
    qp.connect(&peer.endpoint()).unwrap();
    peer.connect(&qp.endpoint()).unwrap();
    qp.post(Request::send(pd.alloc_from(&[0; 123]).unwrap()).id(9)).unwrap();

    let [failed, flushed] = [(); 2].map(|()| cq.wait(PATIENCE).unwrap().into_buf().unwrap_err());
    assert_eq!((failed.status(), flushed.status()), (Some(RemoteInvalidRequest), Some(Flushed)));
    let cause = "123 bytes met a receive of 77";
    assert!(
        [&failed, &flushed].iter().all(|error| error.reason().contains("the SEND with id 9 failed")),
        "{failed}\n{flushed}"
    );
    let received = peer_cq.wait(PATIENCE).unwrap().into_buf().unwrap_err();
    assert!(received.reason().contains("the RECV with id 5 failed with LOC_LEN_ERR"), "{received}");
    for reason in [failed.reason(), flushed.reason(), received.reason(), peer.failure().unwrap().reason()] {
        assert!(reason.contains(cause) && !reason.contains("wr_id"), "{reason}");
    }
    let found = ferroce::take_findings(|finding| finding.message.contains(cause));
    assert!(found.iter().all(|finding| !finding.message.contains("wr_id")), "{found:?}");
    let found: Vec<_> = found.iter().map(|finding| (finding.severity, finding.kind)).collect();
    assert_eq!(found, [(Severity::Error, "refused-request"), (Severity::Error, "failed-request")]);
}

#[test]
fn the_typed_failure_has_what_the_providers_sentence_has() {
    let device = soft();
    let (pd, mut cq) = (device.alloc_pd().unwrap(), device.create_cq(1024).unwrap());
    let [mut qp, mut peer] = [(); 2].map(|()| pd.rc_qp(&cq, &QpOptions::new()).unwrap());
    qp.connect(&peer.endpoint()).unwrap();
    peer.connect(&qp.endpoint()).unwrap();
    // SAFETY: the QP is live.
    let query = |qp: &RcQp| unsafe { device.as_raw().query_failure(qp.as_raw()) };
    assert_eq!(query(&qp), None);
    let stale = pd.expose(8, Access::REMOTE_WRITE).unwrap().remote();
    qp.post(Request::write_inline(b"abc", stale)).unwrap();
    assert_eq!(cq.wait(PATIENCE).unwrap().status(), RemoteAccess);

    let failure = query(&qp).unwrap();
    let send = failure.send.unwrap();
    assert_eq!((send.status, send.length, send.remote.unwrap().rkey), (RemoteAccess, 3, stale.rkey));
    assert_eq!((failure.qp_num, failure.peer.unwrap().0), (qp.qp_num(), peer.qp_num()));
    let error = qp.failure().unwrap();
    assert_eq!((error.kind(), error.status()), (ferroce::ErrorKind::RemoteAccess, Some(RemoteAccess)));
    // SAFETY: the QP is live.
    assert_eq!(Some(error.reason()), unsafe { device.as_raw().explain_failure(qp.as_raw()) }.as_deref());
}
