//! The QP of one measurement. Each size gets its own, so nothing is left over from the one before.

use anyhow::{Result, ensure};
use ferroce::{Cq, CqOptions, Endpoint, Mtu, QpOptions, RcQp, RemoteRegion, Request, WcOpcode};

use super::adapter::Adapter;
use super::control::{Control, End};
use super::memory::Memory;
use super::plan::{Plan, Test};

/// A ping-pong does not wait for its own completions, so it needs some slack.
const MIN_SEND_DEPTH: u32 = 16;
const MAX_INLINE: usize = 128;
/// Empty polls between two checks of the control connection: far more than a healthy round trip takes.
const IDLE_POLLS: u32 = 256;

/// The slots of a ping-pong.
const INBOX: u64 = 0;
const OUTBOX: u64 = 1;

pub(super) struct Connection {
    pub(super) plan: Plan,
    pub(super) qp: RcQp,
    pub(super) memory: Memory,
    /// Send requests posted. Each has its number in this count as its id.
    pub(super) posted: u64,
    /// Send requests completed.
    pub(super) completed: u64,
    /// Messages that have arrived and been checked.
    pub(super) received: u64,
    cq: Cq,
    remote: RemoteRegion,
    udp_port: u16,
}

impl Connection {
    pub(super) fn new(adapter: &Adapter, plan: Plan) -> Result<Self> {
        let takes_sends = matches!(plan.test, Test::SendLat | Test::SendBw);
        let (sends, receives) = (plan.window().max(MIN_SEND_DEPTH), if takes_sends { plan.receives() } else { 0 });
        let cq = adapter.device().create_cq_with(&CqOptions::new(sends + receives).polled_only())?;
        let mut options = QpOptions::new().send_depth(sends).recv_depth(receives.max(1));
        if let Some(address) = adapter.address {
            options = options.address(address);
        }
        if let Some(mtu) = plan.mtu.and_then(Mtu::at_most) {
            options = options.mtu(mtu);
        }
        let mut connection = Self {
            plan,
            qp: adapter.pd.rc_qp(&cq, &options)?,
            memory: Memory::new(&adapter.pd, &plan)?,
            posted: 0,
            completed: 0,
            received: 0,
            cq,
            remote: RemoteRegion::new(0, 0, 0),
            udp_port: adapter.udp_port,
        };
        (0..receives).try_for_each(|message| connection.post_receive(message.into()))?;
        Ok(connection)
    }

    pub(super) fn end(&self) -> End {
        End {
            device: self.qp.pd().device().name().to_owned(),
            udp_port: self.udp_port,
            endpoint: self.qp.endpoint().to_bytes().into(),
            region: self.memory.remote().to_bytes().into(),
        }
    }

    pub(super) fn connect(&mut self, peer: &End) -> Result<Endpoint> {
        let (ours, theirs) = (self.udp_port, peer.udp_port);
        ensure!(ours == theirs, "the ends disagree: they use UDP ports {ours} and {theirs}; give both the same --port");
        let endpoint = Endpoint::from_bytes(&peer.endpoint)?;
        self.remote = RemoteRegion::from_bytes(&peer.region)?;
        self.qp.connect(&endpoint)?;
        Ok(endpoint)
    }

    pub(super) fn retransmissions(&self) -> Option<u64> {
        self.qp.counters().ok().map(|counters| counters.retransmitted_pkts)
    }

    /// The next request of the test, counted as posted. A message that fits `inline` is sent from a copy there.
    #[inline]
    pub(super) fn next_request<'a>(&mut self, inline: &'a mut [u8]) -> Result<Request<'a>> {
        let message = self.posted;
        self.posted += 1;
        let (ours, theirs) = match self.plan.test {
            Test::SendLat | Test::WriteLat => (OUTBOX, INBOX),
            Test::AtomicLat => (INBOX, INBOX),
            _ => (message, message),
        };
        let remote = self.remote.slice(self.memory.range(theirs))?;
        let is_send = match self.plan.test {
            Test::ReadLat | Test::ReadBw => return Ok(Request::read(self.memory.span(ours)?, remote).id(message)),
            Test::AtomicLat => return Ok(Request::fetch_add(self.memory.span(ours)?, remote, 1).id(message)),
            Test::SendLat | Test::SendBw => true,
            Test::WriteLat | Test::WriteBw => false,
        };
        self.memory.fill(ours, message)?;
        if self.plan.test == Test::WriteLat {
            self.memory.set_last_byte(ours, marker(message))?;
        }
        let request = match inline.get_mut(..self.plan.size) {
            Some(bytes) => {
                self.memory.read(ours, bytes)?;
                if is_send { Request::send_inline(bytes) } else { Request::write_inline(bytes, remote) }
            }
            None if is_send => Request::send(self.memory.span(ours)?),
            None => Request::write(self.memory.span(ours)?, remote),
        };
        Ok(request.id(message))
    }

    /// Spins until `done`. Returns false if the other end sends a message first.
    #[inline]
    pub(super) fn spin_until(&mut self, control: &Control, done: impl Fn(&Self) -> bool) -> Result<bool> {
        let mut idle = 0;
        while !done(self) {
            idle = if self.step()? { 0 } else { idle + 1 };
            if idle == IDLE_POLLS {
                if control.has_message() {
                    return Ok(false);
                }
                // The other end may be waiting for this very core.
                std::thread::yield_now();
                idle = 0;
            }
        }
        Ok(true)
    }

    /// Spins until `done`, at a time when the other end has nothing to say.
    #[inline]
    pub(super) fn finish(&mut self, control: &mut Control, done: impl Fn(&Self) -> bool) -> Result<()> {
        if self.spin_until(control, done)? { Ok(()) } else { Err(control.unexpected()) }
    }

    /// Takes one completion or arrival, and returns whether there was one.
    #[inline]
    pub(super) fn step(&mut self) -> Result<bool> {
        if self.plan.test == Test::WriteLat && self.memory.last_byte(INBOX)? == marker(self.received) {
            self.take_message(INBOX)?;
            return Ok(true);
        }
        let Some(completion) = self.cq.poll()? else { return Ok(false) };
        completion.result()?;
        if completion.opcode() == WcOpcode::Recv {
            let (message, len, size) = (self.received, completion.byte_len(), self.plan.size);
            ensure!(len == size, "wrong data: message {message} has {len} bytes, but {size} were sent");
            self.take_message(completion.id())?;
            self.post_receive(completion.id())?;
            return Ok(true);
        }
        // It also stands for the unsignaled requests before it.
        for message in self.completed..=completion.id() {
            match self.plan.test {
                Test::ReadLat | Test::ReadBw => self.memory.check_read(message)?,
                Test::AtomicLat if self.plan.verify.is_some() => {
                    let mut word = [0; 8];
                    self.memory.read(INBOX, &mut word)?;
                    let found = u64::from_ne_bytes(word);
                    ensure!(found == message, "wrong data: after {message} additions of 1, the counter was {found}");
                }
                _ => break,
            }
        }
        self.completed = completion.id() + 1;
        Ok(true)
    }

    /// Checks that the next message is in `slot`, and counts it.
    pub(super) fn take_message(&mut self, slot: u64) -> Result<()> {
        self.memory.check(slot, self.received)?;
        self.received += 1;
        Ok(())
    }

    fn post_receive(&mut self, slot: u64) -> Result<()> {
        let slot = if self.plan.test == Test::SendLat { INBOX } else { slot };
        Ok(self.qp.recv(self.memory.span(slot)?, slot)?)
    }

    /// Posts the next request by itself, inline if it can be.
    #[inline]
    pub(super) fn post_one(&mut self, control: &mut Control) -> Result<()> {
        self.finish(control, |this| this.qp.send_room() > 0)?;
        let mut inline = [0; MAX_INLINE];
        let request = self.next_request(&mut inline[..self.qp.max_inline().min(MAX_INLINE)])?;
        Ok(self.qp.post(request)?)
    }
}

/// The last byte of a message in a WRITE ping-pong. It differs from the one before, and from fresh memory.
fn marker(message: u64) -> u8 {
    (message % 255) as u8 + 1
}
