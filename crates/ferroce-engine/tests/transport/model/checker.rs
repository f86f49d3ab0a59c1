//! Posts a scenario's work, and checks each completion at the moment that it appears.

use std::collections::VecDeque;
use std::time::Duration;

use ferroce_provider::{MwType, Qp, QpType, UdDestination, WorkCompletion};
use ferroce_wire::grh;

use super::scenario::{Action, Scenario, Work};
use crate::fixture::*;

/// Bytes that must be at a place, each stored there once.
struct Effect {
    side: usize,
    offset: usize,
    bytes: Vec<u8>,
}

struct Request {
    wr_id: u64,
    opcode: WcOpcode,
    signaled: bool,
    effect: Option<Effect>,
}

/// Something that takes a receive.
struct Message {
    flags: WcFlags,
    imm_or_rkey: u32,
    bytes: Vec<u8>,
    /// Where a WRITE with immediate puts them.
    target: Option<usize>,
}

/// One QP.
struct End {
    side: usize,
    qp: Qp,
    qp_type: QpType,
    destination: Option<UdDestination>,
    requests: VecDeque<Request>,
    incoming: VecDeque<Message>,
    /// The peer's word that this QP's atomics work on, and the value that they will have given it.
    counter: (usize, u64),
    /// The buffers that are posted on its own queue or, for a side's first QP, on the SRQ.
    receives: Vec<usize>,
}

pub(super) struct Checker<'a> {
    scenario: &'a Scenario,
    pair: Pair,
    /// Connection `n` has the ends `2n` and `2n + 1`, so `end ^ 1` is the peer.
    ends: Vec<End>,
    /// For each side, how much memory is given out, and the receive buffers that can be used again.
    allocated: [usize; 2],
    spare: [Vec<usize>; 2],
    next_id: u64,
}

impl<'a> Checker<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Self {
        let mut pair = Pair::new(scenario.setup);
        pair.fate = Box::new(scenario.faults.fate());
        let mut ends = Vec::new();
        for &qp_type in &scenario.connections {
            pair.add_qps(Setup { qp_type, ..scenario.setup });
            for side in [A, B] {
                let counter = (8 * ends.len(), pair.host(1 - side).ram.word(8 * ends.len()));
                let &mut Host { qp, destination, .. } = pair.host(side);
                let (requests, incoming, receives) = Default::default();
                ends.push(End { side, qp, qp_type, destination, requests, incoming, counter, receives });
            }
        }
        let allocated = [8 * ends.len(); 2];
        let mut checker = Self { scenario, pair, ends, allocated, spare: Default::default(), next_id: 0 };
        checker.restock();
        checker
    }

    /// The host of `end`, with that as its current QP.
    fn host(&mut self, end: usize) -> &mut Host {
        let End { side, qp, destination, .. } = self.ends[end];
        let host = self.pair.host(side);
        (host.qp, host.destination) = (qp, destination);
        host
    }

    fn allocate(&mut self, side: usize, len: usize) -> usize {
        let offset = self.allocated[side];
        self.allocated[side] += len.next_multiple_of(8);
        offset
    }

    fn restock(&mut self) {
        let queues = if self.scenario.setup.srq { 2 } else { self.ends.len() };
        // A UC QP keeps the shared receive of a broken message for its next one, which may never come.
        let kept = if self.scenario.setup.srq {
            self.scenario.connections.iter().filter(|&&connection| connection == QpType::Uc).count()
        } else {
            0
        };
        // All the queues of a side together must fit in its memory.
        let stock = (self.scenario.stock + kept).min(self.scenario.most_receives / queues);
        let len = grh::LEN + self.scenario.longest;
        for end in 0..queues {
            while self.ends[end].receives.len() < stock {
                let offset = self.spare[end % 2].pop().unwrap_or_else(|| self.allocate(end % 2, len));
                let cut = (self.ends[end].receives.len() + self.next_id as usize).is_multiple_of(4).then_some(700);
                let sges = self.sges(end, offset, len, cut);
                let host = self.host(end);
                host.try_recv(offset as u64, &sges).unwrap();
                self.ends[end].receives.push(offset);
            }
        }
    }

    pub(super) fn perform(&mut self, action: &Action) {
        let end = 2 * action.connection.index(self.ends.len() / 2) + action.side;
        let (peer, qp_type) = (1 - action.side, self.ends[end].qp_type);
        // An unreliable message needs an immediate, by which it is known if it arrives.
        let (work, len) = match (qp_type, action.work) {
            (QpType::Rc, Work::Window) => (Work::Window, action.len.max(1)),
            (_, work @ Work::Drain) | (QpType::Rc, work) => (work, action.len),
            (QpType::Uc, Work::Write | Work::WriteWithImm | Work::WriteThenRead) => (Work::WriteWithImm, action.len),
            (QpType::Uc, _) => (Work::SendWithImm, action.len),
            _ => (Work::SendWithImm, action.len.min(4096)),
        };
        let (action, fenced) = (&Action { len, ..action.clone() }, action.flags | SendFlags::FENCE);
        let target = self.allocate(peer, len.max(8));
        let (remote, old) = (self.pair.host(peer).remote(target), self.pair.host(peer).ram.get(target, len));
        let imm = self.next_id as u32;
        match work {
            Work::Send => _ = self.push(end, Send, action, target),
            Work::SendWithImm => _ = self.push(end, SendWithImm(imm), action, target),
            Work::Write => _ = self.push(end, Write(remote), action, target),
            Work::WriteWithImm => _ = self.push(end, WriteWithImm(remote, imm), action, target),
            Work::Read => self.fetch(end, Read(remote), action, old),
            Work::FetchAdd | Work::CompareSwap { .. } => self.atomic(end, work, action),
            Work::AtomicWrite => {
                let effect = Effect { side: peer, offset: target, bytes: self.next_id.to_le_bytes().to_vec() };
                let op = AtomicWrite(remote, self.next_id.to_le_bytes());
                self.post(end, op, &[], action.flags - SendFlags::INLINE, Some(effect));
            }
            Work::WriteThenRead => {
                let new = self.push(end, Write(remote), action, target);
                self.fetch(end, Read(remote), action, new);
            }
            Work::ReadThenWrite => {
                self.fetch(end, Read(remote), action, old);
                self.push(end, Write(remote), &Action { flags: fenced, ..action.clone() }, target);
            }
            Work::Drain => {
                self.host(end).enter(QpState::SqDrained);
                self.run_for(action.pause);
                return self.host(end).enter(QpState::Rts);
            }
            Work::Window => {
                let remote = Remote { rkey: self.bind(end ^ 1, target, len), ..remote };
                let new = self.push(end, Write(remote), action, target);
                self.fetch(end, Read(remote), action, new);
                self.push(end, SendWithInvalidate(remote.rkey), &Action { flags: fenced, ..action.clone() }, target);
            }
        }
        if !action.pause.is_zero() {
            self.run_for(action.pause);
        }
    }

    fn post(&mut self, end: usize, op: SendOp, sges: &[Sge], flags: SendFlags, effect: Option<Effect>) {
        let (wr_id, signaled) = (self.next_id, flags.contains(SendFlags::SIGNALED));
        self.next_id += 1;
        self.host(end).try_post(wr_id, op, sges, flags).unwrap();
        self.ends[end].requests.push_back(Request { wr_id, opcode: op.wc_opcode(), signaled, effect });
    }

    fn sges(&mut self, end: usize, offset: usize, len: usize, cut: Option<usize>) -> Vec<Sge> {
        let host = self.host(end);
        match cut {
            Some(cut) => vec![host.sge(offset, cut), host.sge(offset + cut, len - cut)],
            None => vec![host.sge(offset, len)],
        }
    }

    /// A new local buffer, as its offset and as SGEs.
    fn buffer(&mut self, end: usize, action: &Action) -> (usize, Vec<Sge>) {
        let (offset, cut) = (self.allocate(end % 2, action.len), action.cut.map(|cut| cut.index(action.len + 1)));
        (offset, self.sges(end, offset, action.len, cut))
    }

    /// Posts a SEND, or a WRITE to `target`, and returns its bytes.
    fn push(&mut self, end: usize, op: SendOp, action: &Action, target: usize) -> Vec<u8> {
        let (offset, sges) = self.buffer(end, action);
        let bytes = self.host(end).ram.get(offset, action.len);
        let target = (op.wc_opcode() == WcOpcode::Write).then_some(target);
        let notice = match op {
            Send => Some((WcFlags::empty(), 0)),
            SendWithImm(imm) | WriteWithImm(_, imm) => Some((WcFlags::WITH_IMM, imm)),
            SendWithInvalidate(rkey) => Some((WcFlags::WITH_INV, rkey)),
            _ => None,
        };
        let message = notice.map(|(flags, imm_or_rkey)| Message { flags, imm_or_rkey, bytes: bytes.clone(), target });
        self.ends[end ^ 1].incoming.extend(message);

        let effect = target.map(|offset| Effect { side: 1 - end % 2, offset, bytes: bytes.clone() });
        let fits_inline = action.len <= self.scenario.setup.caps.max_inline_data as usize;
        let flags = if fits_inline { action.flags } else { action.flags - SendFlags::INLINE };
        self.post(end, op, &sges, flags, effect.filter(|_| self.ends[end].qp_type == QpType::Rc));
        bytes
    }

    /// Posts a READ or an atomic that must return `bytes`.
    fn fetch(&mut self, end: usize, op: SendOp, action: &Action, bytes: Vec<u8>) {
        let (offset, sges) = self.buffer(end, action);
        self.post(end, op, &sges, action.flags - SendFlags::INLINE, Some(Effect { side: end % 2, offset, bytes }));
    }

    fn atomic(&mut self, end: usize, work: Work, action: &Action) {
        let (offset, old) = self.ends[end].counter;
        let (remote, operand) = (self.host(end ^ 1).remote(offset), self.next_id + 1);
        let (op, new) = match work {
            Work::CompareSwap { matches: true } => (CompareSwap { remote, compare: old, swap: operand }, operand),
            Work::CompareSwap { matches: false } => (CompareSwap { remote, compare: !old, swap: operand }, old),
            _ => (FetchAdd { remote, add: operand }, old.wrapping_add(operand)),
        };
        self.ends[end].counter.1 = new;
        self.fetch(end, op, &Action { len: 8, ..action.clone() }, old.to_ne_bytes().to_vec());
    }

    /// Binds a type 2 window behind the QP's other work, waits for that, and returns its key.
    fn bind(&mut self, end: usize, offset: usize, len: usize) -> u32 {
        let host = self.host(end);
        let mw = host.engine.alloc_mw(host.pd, MwType::Type2).unwrap();
        let bind = host.binding(mw, offset, len, Access::REMOTE_WRITE | Access::REMOTE_READ);
        self.post(end, BindWindow(bind), &[], SendFlags::SIGNALED, None);
        self.run_until(|checker| checker.ends[end].requests.is_empty());
        bind.rkey
    }

    fn run_for(&mut self, duration: Duration) {
        let limit = self.pair.now() + duration;
        while self.pair.step(limit) {
            assert!(self.pair.log.len() < 100_000, "the engines keep sending without finishing");
            self.poll();
        }
        self.pair.run_for(limit - self.pair.now());
        self.poll();
        self.restock();
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let give_up = self.pair.now() + Duration::from_secs(60);
        let mut pause = LATENCY;
        while !done(self) {
            assert!(self.pair.now() < give_up, "work is outstanding after a minute");
            self.run_for(pause);
            pause = (2 * pause).min(Duration::from_millis(10));
        }
    }

    fn poll(&mut self) {
        for side in [A, B] {
            for completion in self.pair.host(side).recv_cq.drain() {
                self.check_receive(self.end_of(&completion), &completion);
            }
        }
        for side in [A, B] {
            for completion in self.pair.host(side).send_cq.drain() {
                self.check_send(self.end_of(&completion), &completion);
            }
        }
    }

    fn end_of(&self, completion: &WorkCompletion) -> usize {
        let end = self.ends.iter().position(|end| end.qp.qp_num == completion.qp_num).unwrap();
        let why = || [&self.pair.a, &self.pair.b][end % 2].engine.explain_failure(self.ends[end].qp.handle);
        assert_eq!(completion.status, Success, "{:?}", why());
        end
    }

    /// A completion also vouches for the unsignaled requests before it.
    fn check_send(&mut self, end: usize, completion: &WorkCompletion) {
        loop {
            let request = self.ends[end].requests.pop_front().expect("a completion without a request");
            if let Some(Effect { side, offset, bytes }) = &request.effect {
                let ram = &self.pair.host(*side).ram;
                assert!(ram.get(*offset, bytes.len()) == *bytes, "request {} left wrong bytes", request.wr_id);
                let within = ram.stores().into_iter().filter(|(at, _)| (*offset..offset + bytes.len()).contains(at));
                assert_eq!(within.map(|(_, len)| len).sum::<usize>(), bytes.len(), "bytes were stored twice");
            }
            if request.signaled {
                return assert_eq!((completion.wr_id, completion.opcode), (request.wr_id, request.opcode));
            }
        }
    }

    fn check_receive(&mut self, end: usize, completion: &WorkCompletion) {
        let (buffer, srq) = (completion.wr_id as usize, self.scenario.setup.srq);
        let receives = &mut self.ends[if srq { end % 2 } else { end }].receives;
        let place = receives.iter().position(|&posted| posted == buffer).expect("a receive completed twice");
        assert!(srq || place == 0, "receives completed out of order");
        self.spare[end % 2].push(receives.remove(place));

        let End { qp_type, incoming, .. } = &mut self.ends[end];
        let header_len = if *qp_type == QpType::Ud { grh::LEN } else { 0 };
        let place = match qp_type {
            QpType::Rc => 0,
            _ => incoming.iter().position(|message| message.imm_or_rkey == completion.imm_or_rkey).unwrap(),
        };
        let message = incoming.get(place).expect("a message that nobody sent");
        assert_eq!((completion.flags - WcFlags::GRH, completion.imm_or_rkey), (message.flags, message.imm_or_rkey));
        assert_eq!(completion.byte_len as usize, header_len + message.bytes.len());
        assert_eq!(completion.opcode == WcOpcode::RecvWriteImm, message.target.is_some());
        let offset = message.target.unwrap_or(buffer + header_len);
        assert!(self.pair.host(end % 2).ram.get(offset, message.bytes.len()) == message.bytes, "a wrong message");

        // Only the link's own duplicates and delays may bring an unreliable message again, or late.
        if *qp_type == QpType::Rc || self.scenario.faults.duplicate + self.scenario.faults.reorder == 0 {
            incoming.drain(..=place);
        }
    }

    /// Returns how many requests took the short path.
    pub(super) fn finish(mut self) -> usize {
        for end in 0..self.ends.len() {
            let last = Action { len: 0, flags: SendFlags::SIGNALED, ..self.scenario.actions[0].clone() };
            self.push(end, SendWithImm(self.next_id as u32), &last, 0);
        }
        self.run_until(|checker| checker.ends.iter().all(|end| end.requests.is_empty()));
        self.pair.run();
        self.poll();

        let faults = self.scenario.faults;
        for end in 0..self.ends.len() {
            let End { qp_type, counter: (offset, value), .. } = self.ends[end];
            assert_eq!(self.host(end ^ 1).ram.word(offset), value, "an atomic was lost or repeated");
            assert_eq!(self.host(end).state(), QpState::Rts);
            let undisturbed = faults.loss + faults.duplicate + faults.reorder == 0 && faults.failure.is_none();
            if qp_type == QpType::Rc || undisturbed && self.host(end).counters().out_of_buffer == 0 {
                assert_eq!(self.ends[end].incoming.len(), 0, "messages never arrived");
            }
            if undisturbed {
                assert_eq!(self.host(end).counters().local_ack_timeout_err, 0, "a timeout on a perfect link");
            }
        }
        if self.scenario.setup.lanes.is_some() {
            assert_eq!(self.pair.log.len(), 0, "packets were sent beside the lanes");
        }
        for host in [&mut self.pair.a, &mut self.pair.b] {
            assert_eq!(host.async_events(), []);
            host.engine.dereg_mr(host.mr.handle).expect("a window is still bound");
        }
        self.pair.a.short_sends + self.pair.b.short_sends
    }
}
