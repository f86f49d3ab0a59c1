//! The responder's end of a lane.
//!
//! Requests are carried out strictly in order, and a READ is answered to its end before the next. The response has a
//! stream of its own, which the requester can always empty, so it never waits behind a SEND that has no receive.

use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use ferroce_provider::{Access, QpType};
use ferroce_sync::atomic::Ordering::Acquire;
use ferroce_wire::{Headers, Kind, MAX_PAYLOAD_LEN, Opcode, Transport};

use super::end::{End, Pollers, Wait};
use super::endpoint::Quota;
use super::layout::{Closed, Greeting, Status, WITHDRAWN, interest};
use super::stream::{Header, Next, PIECE, Reader, Writer};
use super::{Endpoint, Lane, LaneId};
use crate::cause::RequestFault;
use crate::memory::Span;
use crate::settings::QPN_SPAN;
use crate::verbs::{Core, Executed, Qp, RNR_FOR_EVER, Receipt, Refusal, rnr_wait};
use crate::{Memory, Time, psn};

/// One turn ends after this much work, so that ACKs flow and other lanes are served. An entry counts with its payload.
const TURN: i32 = 64 * 1024;
const ENTRY_COST: i32 = 2 * 1024;

/// How often a request that waits for ever for a receive is counted as refused once more.
const ENDLESS_RNR_PERIOD: Duration = Duration::from_millis(100);

/// The receives that one turn has filled.
pub(super) type Receipts = ArrayVec<Receipt, { (TURN / ENTRY_COST) as usize }>;

/// Why a turn has ended.
pub(super) enum Stop {
    Empty,
    /// There is more to do at once.
    Turn,
    NoRoom,
    /// It has this `rnr_retry`.
    NoReceive(u8),
    Refused(RequestFault),
    Closed,
}

/// A response that is under way.
#[derive(Clone, Copy)]
struct Response {
    /// `None` for an atomic, whose result is `va`.
    rkey: Option<u32>,
    va: u64,
    left: u32,
    /// The PSNs and the payload of its request.
    psns: u32,
    request_len: u32,
}

/// A request that has found no receive.
#[derive(Clone, Copy)]
struct Stall {
    due: Time,
    rnr_retry: u8,
}

pub(super) struct Inbound {
    pub(super) end: End,
    pub(super) requests: Reader,
    /// False before a QP in RTR has had a request, while one waits for a receive or is answered, and once the requester has left.
    pub(super) is_between_requests: bool,
    /// How many entries had been consumed when a stream last had a turn.
    pub(super) turn_began: u32,
    /// Made for the first response.
    responses: Option<Box<(Writer, Option<Response>)>>,
    /// The status that was last published, and the control word that was last seen.
    status: Status,
    pub(super) control: u64,
    rnr_naks: u8,
    stall: Option<Stall>,
    /// Whether a plain WRITE has been placed since this was last cleared.
    pub(super) has_written: bool,
    /// What an unreliable lane's requests are checked against, one by one.
    sender: Option<Box<Greeting>>,
}

impl Inbound {
    pub(super) fn accept(endpoint: Arc<Endpoint>, lane: Lane, id: LaneId, greeting: &Greeting) -> Box<Self> {
        Box::new(Self {
            requests: Reader::new(&endpoint, &lane),
            end: End::new(endpoint, lane, id),
            is_between_requests: false,
            turn_began: 0,
            responses: None,
            status: Status::NEW,
            control: 0,
            rnr_naks: 0,
            stall: None,
            has_written: false,
            sender: (greeting.transport != Transport::Rc).then(|| Box::new(*greeting)),
        })
    }

    /// Leaves the lane. After the status, which lets the requester use the lane anew, nothing of it is written.
    pub(super) fn close(mut self, pollers: &Pollers, why: Closed) {
        self.end.unwatch(pollers);
        let (status, End { endpoint, lane, .. }) = (self.current_status(), &self.end);
        let blocks = self.responses.as_mut().map_or_else(Vec::new, |responses| responses.0.finish());
        endpoint.leave(lane, blocks, Some(status.close(why)));
        endpoint.notify(lane);
    }

    #[inline(always)]
    fn current_status(&self) -> Status {
        let responses = self.responses.as_ref().map_or(0, |responses| responses.0.published);
        Status::open(self.requests.consumed, responses as u16, self.rnr_naks)
    }

    /// Whether the next acknowledgement covers no READ or atomic, and so counts as an ACK packet.
    pub(super) fn has_plain_ack(&self) -> bool {
        self.current_status().acknowledges_since(self.status)
    }

    /// Acknowledges all that has been carried out, and tells whether that is news. [`notify`](Self::notify) must follow.
    #[inline(always)]
    pub(super) fn acknowledge(&mut self) -> bool {
        let status = self.current_status();
        let is_news = std::mem::replace(&mut self.status, status) != status;
        if is_news {
            self.end.lane.set_status(status);
            self.end.is_active = true;
        }
        is_news
    }

    /// As [`acknowledge`](Self::acknowledge), when only requests without a response have been carried out.
    #[inline(always)]
    pub(super) fn acknowledge_requests(&mut self) {
        self.status = self.status.with_consumed(self.requests.consumed);
        self.end.lane.set_status(self.status);
        self.end.is_active = true;
    }

    /// Follows a turn that took the slow path.
    pub(super) fn end_turn(&mut self, qp: &Qp, stop: &Stop) {
        let is_answering = self.responses.as_ref().is_some_and(|responses| responses.1.is_some());
        self.is_between_requests = matches!(stop, Stop::Empty | Stop::Turn) && !is_answering && qp.is_established();
    }

    #[inline(always)]
    pub(super) fn notify(&self) {
        self.end.endpoint.notify_if(&self.end.lane, interest::STATUS);
    }

    /// Carries out a reliable lane's requests for one turn.
    #[inline(always)]
    pub(super) fn serve<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, receipts: &mut Receipts) -> Stop {
        // A request that has waited for a receive has the turn to itself. The next would only stall in its place, and
        // so on for every receive that is posted.
        let mut budget = if self.stall.is_some() { 1 } else { TURN };
        if let Some(stop) =
            (self.stall.is_some() || self.responses.is_some()).then(|| self.resume(qp, core, &mut budget)).flatten()
        {
            return stop;
        }
        while budget > 0 {
            self.control = self.end.lane.control().load(Acquire);
            let (header, payload) = match self.requests.peek() {
                _ if self.control >= WITHDRAWN => return Stop::Closed,
                Next::Nothing => return Stop::Empty,
                Next::Entry(header, payload) => (header, payload),
                Next::Damage => return damaged(qp),
            };
            let Some(headers) = headers(&header, payload, Transport::Rc) else { return damaged(qp) };
            qp.on_request(core);
            let check = |qp: &Qp| match qp.attr().max_dest_rd_atomic.unwrap_or(0) {
                _ if matches!(headers.opcode.kind(), Kind::Send | Kind::Write) => Ok(()),
                depth if header.reads >= depth => Err(RequestFault::Depth(depth)),
                _ => Ok(()),
            };
            budget -= ENTRY_COST + header.len as i32;
            core.memory.on_lane_request(qp.qp_num, &headers);
            match qp.execute(core, &headers, payload, check) {
                Ok(Executed::Received(receipt)) => receipts.push(receipt),
                Ok(Executed::Placed) => self.has_written |= headers.opcode.position().ends(),
                Ok(executed) => match self.answer(qp, core, &header, &executed, &mut budget) {
                    Some(stop) => return stop,
                    None => continue,
                },
                Err(Refusal::NotReady) => return Stop::NoReceive(header.rnr_retry),
                Err(Refusal::Fault(fault)) => return Stop::Refused(fault),
            }
            self.stall = None;
            self.pass(qp, &header, headers.opcode);
        }
        Stop::Turn
    }

    /// Passes a piece of a SEND or WRITE.
    #[inline(always)]
    fn pass(&mut self, qp: &mut Qp, header: &Header, opcode: Opcode) {
        self.requests.consume(header.len);
        qp.counters.rcvd_pkts += u64::from(psn::packets(header.len, qp.mtu));
        qp.counters.rcvd_bytes += u64::from(header.len);
        if opcode.position().ends() {
            qp.expected = psn::add(qp.expected, psn::packets(header.total, qp.mtu));
        }
    }

    /// Goes on with what the last turn left.
    #[inline(never)]
    fn resume<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, budget: &mut i32) -> Option<Stop> {
        // A receive that comes after the requester's last retry is too late.
        if let Some(stall) = self.stall.filter(|stall| stall.rnr_retry != RNR_FOR_EVER && core.now() >= stall.due) {
            return Some(Stop::NoReceive(stall.rnr_retry));
        }
        self.respond(qp, core, budget)
    }

    #[inline(never)]
    fn answer<M: Memory>(
        &mut self,
        qp: &mut Qp,
        core: &Core<M>,
        request: &Header,
        executed: &Executed,
        budget: &mut i32,
    ) -> Option<Stop> {
        let (rkey, va, left) = match *executed {
            Executed::Read => (Some(request.key), request.va, request.total),
            Executed::Original(original) => (None, original, 8),
            _ => (None, 0, 0),
        };
        let response = Response { rkey, va, left, psns: psn::packets(left, qp.mtu), request_len: request.len };
        let End { endpoint, lane, .. } = &self.end;
        self.responses.get_or_insert_with(|| Box::new((Writer::new(endpoint, lane), None))).1 = Some(response);
        qp.counters.rcvd_pkts += 1;
        self.respond(qp, core, budget)
    }

    /// Sends what is left of the response under way. `None` once there is none.
    fn respond<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, budget: &mut i32) -> Option<Stop> {
        loop {
            let (End { endpoint, lane, .. }, (writer, under_way)) = (&self.end, self.responses.as_deref_mut()?);
            self.control = lane.control().load(Acquire);
            if self.control >= WITHDRAWN || !writer.set_consumed(self.control as u32) {
                return Some(Stop::Closed);
            }
            let Some(response) = under_way else {
                if !self.end.is_watched() {
                    writer.give_back(endpoint);
                }
                return None;
            };
            let len = response.left.min(PIECE);
            if !writer.fits(len) && !writer.make_room(endpoint, lane, len, Quota::CONNECTION, true) {
                return Some(Stop::NoRoom);
            }
            let payload = writer.payload(len);
            match response.rkey {
                _ if len == 0 => {}
                None => payload.fill(&response.va.to_ne_bytes()),
                Some(rkey) => {
                    let read = |addr| core.memory.read_to_lane(addr, payload);
                    if let Err(fault) =
                        qp.accessor.remote(&core.keys, (rkey, response.va, len), Access::REMOTE_READ, read)
                    {
                        return Some(Stop::Refused(RequestFault::Access(fault)));
                    }
                    qp.counters.sent_bytes += u64::from(len);
                }
            }
            writer.publish(&Header { opcode: Opcode::RC_ACKNOWLEDGE.byte(), len, ..Header::default() });
            qp.counters.sent_pkts += u64::from(psn::packets(len, qp.mtu));
            (response.va, response.left) = (response.va.wrapping_add(len.into()), response.left - len);
            *budget -= len as i32;
            if response.left == 0 {
                self.requests.consume(response.request_len);
                qp.expected = psn::add(qp.expected, response.psns);
                *under_way = None;
                return None;
            }
            if *budget <= 0 {
                return Some(Stop::Turn);
            }
            // The requester can copy this piece out while the next is copied in.
            self.acknowledge();
            self.notify();
        }
    }

    /// Counts a try that found no receive. False once the requester's retries are used up.
    #[cold]
    pub(super) fn on_no_receive<M>(&mut self, qp: &mut Qp, core: &Core<M>, rnr_retry: u8) -> bool {
        let (now, wait) = (core.now(), rnr_wait(qp.attr().min_rnr_timer.unwrap_or(0)));
        let is_endless = rnr_retry >= RNR_FOR_EVER;
        let naks = match self.stall {
            Some(stall) if now < stall.due => return true,
            Some(_) if !is_endless => rnr_retry,
            _ => 1,
        };
        self.rnr_naks = self.rnr_naks.wrapping_add(naks);
        qp.counters.others().out_of_buffer += u64::from(naks);
        let goes_on = is_endless || rnr_retry > 0 && self.stall.is_none();
        let due = now + if is_endless { wait.max(ENDLESS_RNR_PERIOD) } else { wait * rnr_retry.into() };
        self.stall = Some(Stall { due, rnr_retry: rnr_retry.min(RNR_FOR_EVER) });
        goes_on
    }

    /// When a request that has no receive is to be tried again, whether or not one is posted.
    #[inline(always)]
    pub(super) fn deadline(&self) -> Time {
        self.stall.map_or(Time::NEVER, |stall| stall.due)
    }

    /// Carries out an unreliable lane's requests for one turn.
    pub(super) fn serve_unreliable<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, receipts: &mut Receipts) -> Stop {
        let (Some(&sender), mut budget) = (self.sender.as_deref(), TURN) else { return Stop::Closed };
        while budget > 0 {
            // These requests have completed at their sender, so they are carried out even if that has left.
            self.control = self.end.lane.control().load(Acquire);
            let (header, payload) = match self.requests.peek() {
                Next::Nothing => return if self.control >= WITHDRAWN { Stop::Closed } else { Stop::Empty },
                Next::Entry(header, payload) => (header, payload),
                Next::Damage => return damaged(qp),
            };
            let Some(mut headers) = headers(&header, payload, sender.transport) else { return damaged(qp) };
            (headers.src_qp, headers.qkey) = (sender.src_qp, header.key);
            budget -= ENTRY_COST + header.len as i32;
            // A NIC does not know which QP a UC request is from. A lane only keeps out of other processes' connections.
            let is_admitted = qp.admits(core, &sender.route, &headers)
                && qp
                    .peer
                    .as_ref()
                    .is_none_or(|peer| [0, sender.src_qp / QPN_SPAN].contains(&(peer.qp_num / QPN_SPAN)));
            core.memory.on_lane_request(qp.qp_num, &headers);
            let outcome = is_admitted.then(|| execute_unreliable(qp, core, &sender, &headers, payload));
            self.pass(qp, &header, headers.opcode);
            if !matches!(outcome, Some(Ok(_))) {
                qp.counters.others().dropped_pkts += u64::from(psn::packets(header.len, qp.mtu));
            }
            match outcome {
                Some(Ok(Executed::Received(receipt))) => receipts.push(receipt),
                Some(Err(Refusal::Fault(fault))) => return Stop::Refused(fault),
                Some(Err(refusal)) => qp.drop_message(core, refusal),
                _ => {}
            }
        }
        Stop::Turn
    }

    /// What the lane waits for after a turn that ended so.
    #[inline(always)]
    pub(super) fn wait(&self, stop: &Stop) -> Wait {
        let (control, seen) = (self.end.lane.control(), self.control);
        match stop {
            Stop::Empty => {
                let holds_spares = self.responses.as_ref().is_some_and(|responses| responses.0.blocks() > 1);
                let interest = if holds_spares { interest::REQUEST | interest::ROOM } else { interest::REQUEST };
                Wait { word: self.requests.next_word(), seen: 0, interest }
            }
            Stop::NoRoom => Wait { word: control, seen, interest: interest::ROOM },
            // A requester that leaves always tells.
            Stop::NoReceive(_) => Wait { word: control, seen, interest: 0 },
            _ => Wait { word: control, seen: !seen, interest: 0 },
        }
    }
}

#[cold]
fn damaged(qp: &mut Qp) -> Stop {
    qp.counters.others().dropped_pkts += 1;
    Stop::Closed
}

/// An entry's headers, if it is a request that this transport has.
#[inline(always)]
fn headers(header: &Header, payload: Span<'_>, transport: Transport) -> Option<Headers> {
    let opcode = Opcode::from_byte(header.opcode).filter(|opcode| opcode.transport() == transport)?;
    let mut headers = Headers::new(opcode, 0, 0);
    (headers.solicited, headers.imm_or_rkey) = (header.is_solicited, header.imm_or_rkey);
    (headers.va, headers.rkey, headers.dma_len) = (header.va, header.key, header.total);
    match opcode.kind() {
        Kind::Send if transport == Transport::Ud && header.len as usize > MAX_PAYLOAD_LEN => return None,
        Kind::Send | Kind::Write | Kind::ReadRequest | Kind::AtomicWrite => {}
        Kind::FetchAdd | Kind::CompareSwap => [headers.swap_add, headers.compare] = payload.first_words()?,
        _ => return None,
    }
    Some(headers)
}

fn execute_unreliable<M: Memory>(
    qp: &mut Qp,
    core: &Core<M>,
    sender: &Greeting,
    headers: &Headers,
    payload: Span<'_>,
) -> Result<Executed, Refusal> {
    if qp.qp_type == QpType::Ud {
        return qp.execute_datagram(core, &sender.route, headers, payload);
    }
    qp.on_request(core);
    if headers.opcode.position().starts() {
        qp.abandon_message();
    }
    // The first packet would not suit an MTU other than its own, unless it were also the last and fitted both.
    let check_mtu = |qp: &Qp| match headers.dma_len {
        length if sender.mtu == qp.mtu || length <= sender.mtu.min(qp.mtu) => Ok(()),
        length => Err(RequestFault::PacketLength { got: length.min(sender.mtu) as usize, mtu: qp.mtu }),
    };
    // The first of a WRITE's several packets takes no receive.
    if headers.opcode.kind() == Kind::Write && headers.dma_len > sender.mtu {
        check_mtu(qp)?;
    }
    qp.execute(core, headers, payload, check_mtu)
}
