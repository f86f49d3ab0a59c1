//! Answers `ferroce status`, in the JSON form of a device that docs/options.md gives.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ferroce_engine::{CqStatus, Ends, Holdup, Prospect, QpStatus};
use ferroce_provider::Counters;

use super::sleepers::Sleepers;
use crate::file_limit::without_signal;
use crate::findings::journal::quote;
use crate::nic::Nic;

/// The most CQs for which a sleeping thread is explained. Each takes a look at all QPs, under the device's lock.
const MOST_SLEEPS: usize = 64;

impl Nic {
    /// Writes the status into the file of each who has asked, and then hangs up.
    pub(in crate::nic) fn answer_inquiries(&mut self) {
        while let Some((_socket, file)) = self.rx.host_mut().next_inquiry() {
            let status = self.status();
            _ = without_signal(|| File::from(file).write_all(status.as_bytes()));
        }
    }

    #[cold]
    fn status(&mut self) -> String {
        let handshakes: Vec<_> = self.cm.manager().handshakes().collect();
        let handshakes = list(handshakes.into_iter().map(|handshake| {
            let why =
                handshake.is_unheard().then(|| self.why_unheard(handshake.local, handshake.peer, handshake.space));
            quote(&format!("{handshake:#}{}", why.unwrap_or_default()))
        }));
        let (manager, port) = (self.cm.manager(), self.rx.port());
        let listeners =
            manager.listeners().map(|own| format!(r#"{{"address":"{}","port_space":"{}"}}"#, own.address, own.space));
        let (left, mut blocked) = (manager.left_by_peer().collect(), BTreeMap::new());
        let qps = self.engine.qp_statuses().map(|qp| {
            let cut = qp.ends.and_then(|Ends { local: (_, local), peer: (_, peer), .. }| {
                blocked.entry((local, peer)).or_insert_with(|| self.why_blocked(local, peer)).clone()
            });
            write_qp(&qp, cut, &left)
        });
        format!(
            r#"{{"name":{},"address":{},"port_state":"{}",{},"listeners":{},"handshakes":{handshakes},"qps":{},"cqs":{}}}"#,
            quote(&self.rx.device_name()),
            text(port.primary()),
            port.state(),
            traffic(&self.engine.counters()),
            list(listeners),
            list(qps),
            self.write_cqs(),
        )
    }

    /// Why nothing passes between two addresses, if the cause is known here.
    fn why_blocked(&self, local: IpAddr, peer: IpAddr) -> Option<String> {
        let outage = || [local, peer].into_iter().find_map(|ip| Some(self.rx.outage(ip)?.reason().to_owned()));
        self.partitions.explain(local, peer).or_else(outage).or_else(|| self.turned_away_from(peer))
    }

    fn write_cqs(&self) -> String {
        let (sleepers, mut sleeps) = (Sleepers::find(), 0);
        list(self.engine.cq_statuses().map(|cq| {
            let channel = self.mailboxes.channel_of(cq.context);
            let has_sleeper = channel.is_some_and(|(channel, _)| self.awaited_descriptor(channel, &sleepers).is_some());
            sleeps += usize::from(has_sleeper);
            let waiting = match has_sleeper && sleeps <= MOST_SLEEPS {
                true => self.explain_sleep(&cq, &sleepers),
                false => (cq.unpolled > 0).then(|| "it waits for the program to poll it".into()),
            };
            let armed = cq.armed.map_or("no", |is_solicited| if is_solicited { "solicited" } else { "yes" });
            format!(
                r#"{{"number":{},"capacity":{},"unpolled":{},"armed":"{armed}","has_channel":{},"has_sleeper":{has_sleeper},"waiting":{}}}"#,
                cq.handle.0,
                cq.capacity,
                cq.unpolled,
                channel.is_some(),
                text(waiting),
            )
        }))
    }

    fn explain_sleep(&self, cq: &CqStatus, sleepers: &Sleepers) -> Option<String> {
        if let Some(sleep) = self.sleep_on(cq.handle, cq.context, sleepers) {
            return Some(sleep.message);
        }
        let (channel, _) = self.mailboxes.channel_of(cq.context)?;
        let shares_channel = |other| self.mailboxes.channel_of(other).is_some_and(|(its, _)| Arc::ptr_eq(its, channel));
        let prospect = match self.engine.prospect(shares_channel) {
            Prospect::Unarmed => ", but no CQ of that is armed, so no event will come; call ibv_req_notify_cq first",
            Prospect::NoWork => ", but no work is posted that would complete on an armed CQ",
            Prospect::Open => " until the next event",
        };
        Some(format!("a thread sleeps on its completion channel{prospect}"))
    }
}

/// `cut` says why its packets cannot pass, and `left` has the QPs whose connections the peer has ended.
fn write_qp(qp: &QpStatus, cut: Option<String>, left: &BTreeMap<u32, SocketAddr>) -> String {
    let peer = qp.ends.map_or("null".into(), |Ends { peer: (qp_num, address), .. }| {
        format!(r#"{{"qp_num":{qp_num},"address":"{address}"}}"#)
    });
    let (kind, waiting) = qp.holdup.map(|holdup| explain(qp, holdup, cut, left.contains_key(&qp.qp_num))).unzip();
    let QpStatus { qp_num, qp_type, state, cqs: [send_cq, recv_cq], sends, receives, has_srq, .. } = qp;
    format!(
        r#"{{"qp_num":{qp_num},"type":"{qp_type}","state":"{state}","peer":{peer},"send_cq":{send_cq},"recv_cq":{recv_cq},"sends":{sends},"receives":{receives},"has_srq":{has_srq},{},"waits_for":{},"waiting":{}}}"#,
        traffic(&qp.counters),
        text(kind),
        text(waiting),
    )
}

/// The name of what a QP waits for, and a sentence.
fn explain(qp: &QpStatus, holdup: Holdup, cut: Option<String>, is_left: bool) -> (&'static str, String) {
    let oldest = qp.oldest.as_deref().unwrap_or("a request");
    let because = |why: Option<&String>| why.map(|why| format!("; {why}")).unwrap_or_default();
    match holdup {
        Holdup::Unconnected => ("connection", "it waits for the program to move it to RTR".into()),
        Holdup::Failed => ("reset", format!("it does no more work until it is reset{}", because(qp.cause.as_ref()))),
        Holdup::PeerNotReady if cut.is_none() => {
            ("peer-receive", format!("{oldest} waits for the peer to post a receive, and is tried for ever (RNR)"))
        }
        Holdup::PeerNotReady | Holdup::Answer => {
            ("answer", format!("{oldest} waits for an answer{}", because(cut.as_ref().or(qp.cause.as_ref()))))
        }
        Holdup::NoReceive => ("receive", "the peer's message waits for this program to post a receive".into()),
        Holdup::Message if is_left => (
            "message",
            "it waits for a message, but the peer has disconnected; rdma_disconnect flushes the receives".into(),
        ),
        Holdup::Message => ("message", format!("it waits for a message{}", because(cut.as_ref()))),
        Holdup::Unsignaled => {
            ("signaled-request", "its requests are done, and made no completion, since none is signaled".into())
        }
    }
}

fn traffic(counters: &Counters) -> String {
    let Counters { sent_bytes, rcvd_bytes, sent_pkts, rcvd_pkts, retransmitted_pkts, .. } = counters;
    format!(
        r#""counters":{{"sent_bytes":{sent_bytes},"rcvd_bytes":{rcvd_bytes},"sent_pkts":{sent_pkts},"rcvd_pkts":{rcvd_pkts},"retransmitted_pkts":{retransmitted_pkts}}}"#
    )
}

fn list(members: impl Iterator<Item = String>) -> String {
    format!("[{}]", members.collect::<Vec<_>>().join(","))
}

fn text(value: Option<impl Display>) -> String {
    value.map_or("null".into(), |value| quote(&value.to_string()))
}
