//! Fits a QP's turns to the link's batches, each of which costs a trip through the kernel however short it is.

use std::time::Duration;

use ferroce_provider::SendOp;
use ferroce_wire::{MAX_PACKET_LEN, MAX_PAYLOAD_LEN};

use super::requester::{BATCH_BEHIND, Pace, packet_cost};
use super::{Device, Qp};
use crate::settings::BTH_AND_ICRC;
use crate::verbs::SendWqe;
use crate::{BATCH_BYTES, BATCH_PACKETS, Batching, Delivery, Origin, Time, psn};

/// After so many losses in a row that only single packets have repaired, the path is taken to drop batches.
const LOST_REQUESTS: u8 = 4;
const LOST_RESPONSES: u8 = 3;
/// Repeated READ requests that come closer together may have been waiting for us, and say nothing of our responses.
const REPLAY_GAP: Duration = Duration::from_millis(1);
/// For how long packets then go singly. Finding out again takes a few milliseconds.
const SINGLY: Duration = Duration::from_secs(1);
/// For how long after a retransmission no packets are tracked, as it is likely to be in vain.
const UNTRACKED: Duration = Duration::from_millis(20);

/// How many packets like those of this request fill a batch. Only a message's first and last have more than a BTH.
#[inline]
pub(super) fn batch_packets(wqe: &SendWqe, mtu: u32) -> u32 {
    let payload = wqe.length.min(mtu.into()) as u32;
    let headers = if wqe.packets > 1 { BTH_AND_ICRC as u32 } else { (MAX_PACKET_LEN - MAX_PAYLOAD_LEN) as u32 };
    (BATCH_BYTES / (payload + headers)).min(BATCH_PACKETS)
}

/// What has become of batches on the way to one peer.
#[derive(Default)]
pub(super) struct BatchHistory {
    singly_until: Time,
    untracked_until: Time,
    /// How often in a row a whole response was asked for again, and when any last was.
    lost_responses: u8,
    last_replay: Time,
}

impl BatchHistory {
    #[inline]
    pub(super) fn on_new_read(&mut self) {
        self.lost_responses = 0;
    }

    /// A response is asked for again. It `is_whole` if the requester has got none of it since the last time.
    pub(super) fn on_replay(&mut self, now: Time, is_whole: bool) {
        let is_apart = now - std::mem::replace(&mut self.last_replay, now) >= REPLAY_GAP;
        self.lost_responses = if is_whole { self.lost_responses + u8::from(is_apart) } else { 0 };
        if self.lost_responses == LOST_RESPONSES {
            (self.lost_responses, self.singly_until) = (0, now + SINGLY);
        }
    }
}

impl Qp {
    /// How the link may send this turn's requests, or its responses.
    #[inline]
    pub(super) fn batching<M>(&self, device: &Device<M>, is_responder: bool) -> Batching {
        let Some(history) = self.path.map(|path| device.paths.history(path)) else { return Batching::On };
        let is_new = match is_responder {
            false => self.requester.next == self.requester.highest,
            // A requester that has more READs under way than it was allowed would mislead `delivery`.
            true => {
                self.replies.has_only_new_responses()
                    && self.verbs.attr().max_dest_rd_atomic >= Some(crate::Settings::READ_DEPTH)
            }
        };
        if device.now < history.singly_until {
            Batching::Off
        } else if is_new && self.control.is_none() && device.now >= history.untracked_until {
            Batching::Tracked(Origin { qp_num: self.verbs.qp_num, is_responder, epoch: device.epoch })
        } else {
            Batching::On
        }
    }

    /// Comes before anything is sent again, and before PSNs start afresh.
    pub(super) fn end_tracking<M>(&self, device: &mut Device<M>) {
        if let Some(path) = self.path {
            device.epoch += 1;
            device.paths.history_mut(path).untracked_until = device.now + UNTRACKED;
        }
    }

    pub(crate) fn delivery<M>(&self, device: &Device<M>, origin: Origin, psn: u32) -> Delivery {
        // Responses are not acknowledged. But a READ that takes another's place shows that that one has completed.
        let oldest = match origin.is_responder {
            false => Some(psn::on_wire(self.requester.unacked)),
            true => self.replies.oldest_psn(),
        };
        match oldest.filter(|_| origin.epoch == device.epoch) {
            None => Delivery::Unknowable,
            Some(oldest) if psn::distance(psn, oldest) > 0 => Delivery::Arrived,
            Some(_) => Delivery::Pending,
        }
    }

    /// Counts progress that `took_probe`, and is of one packet only. Any that needed no retransmission ends the run.
    #[inline]
    pub(super) fn judge_batches<M>(&mut self, device: &mut Device<M>, packets: u64, took_probe: bool) {
        let requester = &mut self.requester;
        if took_probe && packets == 1 {
            requester.lost_batches += 1;
            if let (LOST_REQUESTS, Some(path)) = (requester.lost_batches, self.path) {
                (requester.lost_batches, device.paths.history_mut(path).singly_until) = (0, device.now + SINGLY);
            }
        } else if packets > 1 || !requester.has_gone_back {
            requester.lost_batches = 0;
        }
        requester.has_gone_back &= requester.unacked < requester.highest;
    }

    /// Whether the rest of a message waits for the next to fill its batch. If none comes, an ACK that is near ends that.
    #[inline]
    pub(super) fn awaits_full_batch(&self) -> bool {
        let (requester, sq) = (&self.requester, &self.verbs.sq);
        let wqe = &sq[requester.cursor];
        requester.next > wqe.first_psn
            && matches!(wqe.op, SendOp::Send | SendOp::SendWithImm(_) | SendOp::SendWithInvalidate(_))
            && requester.cursor >= sq.head + BATCH_BEHIND
            && requester.timed.is_some()
            && requester.pace == Pace::Open
            && self.control.is_none()
            && self.verbs.posted() - requester.next < batch_packets(wqe, self.verbs.mtu).into()
    }

    /// The part of a window that the next batch of requests takes.
    #[inline]
    pub(super) fn batch_allowance(&self) -> u32 {
        let (wqe, mtu) = (&self.verbs.sq[self.requester.cursor], self.verbs.mtu);
        let mut packets = batch_packets(wqe, mtu);
        // A WRITE's first packet is longer than the rest, so it starts a batch that the second ends.
        if matches!(wqe.op, SendOp::Write(_) | SendOp::WriteWithImm(..)) && wqe.packets > 2 {
            let left = wqe.end_psn().saturating_sub(self.requester.next.max(wqe.first_psn)) as u32;
            packets += if left == wqe.packets { 2 } else { 0 };
            packets = if left >= packets / 2 { packets.min(left) } else { packets };
        }
        packets * packet_cost(wqe, mtu)
    }
}
