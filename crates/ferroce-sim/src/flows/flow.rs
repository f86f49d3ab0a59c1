//! One flow: a pair of QPs, and the messages that wait for the sender's queue.

use std::collections::VecDeque;
use std::time::Duration;

use ferroce_engine::{MAX_MESSAGE, Time};
use ferroce_provider::{Counters, Mtu, QpHandle, Remote, Result, SendFlags, SendOp, SendWr, Sge};

use super::host::{Host, Meter};

/// A flow of one [`Simulation`](crate::Simulation).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub(super) usize);

impl FlowId {
    /// How many flows were opened before it.
    pub fn index(self) -> usize {
        self.0
    }
}

/// The attributes of a flow's QPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowOptions {
    /// The most payload in a packet. By default 1,024 bytes.
    pub mtu: Mtu,
    /// The verbs' `timeout`: 4.096 µs times 2 to this power, or for ever if 0. By default 14, which is 67 ms.
    pub timeout: u8,
    /// How often that may run out in a row before the flow fails. At most, and by default, 7.
    pub retry_count: u8,
    /// How many messages may be under way. More wait their turn. By default 128.
    pub queue_depth: u32,
    /// Whether the receiver fetches the data with RDMA READs, up to 16 at once. By default the sender WRITEs it.
    pub read: bool,
}

impl Default for FlowOptions {
    fn default() -> Self {
        Self { mtu: Mtu::Mtu1024, timeout: 14, retry_count: 7, queue_depth: 128, read: false }
    }
}

/// What a [`Simulation`](crate::Simulation) stops to tell. Its clock then shows when it happened.
///
/// ```
/// use ferroce_sim::*;
/// use std::time::Duration;
///
/// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let mut sim = Simulation::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
/// let flow = sim.open_flow(0, 1, &FlowOptions::default())?;
///
/// sim.network_mut().partition(&[1])?;
/// sim.post(flow, 4096, 7)?;
/// match sim.run_until(Duration::MAX)? {
///     Some(Notice::Failed { tag, .. }) => assert_eq!(tag, 7),
///     other => panic!("the receiver is cut off, but {other:?}"),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Notice {
    /// The ACK for a message's last packet has reached the sender, or a READ's last packet the receiver.
    #[non_exhaustive]
    Completed {
        /// Its flow.
        flow: FlowId,
        /// As it was posted.
        tag: u64,
        /// Its length.
        bytes: u64,
        /// When it was posted.
        posted: Duration,
    },
    /// A message will never complete, and nor will any later one of its flow.
    #[non_exhaustive]
    Failed {
        /// Its flow.
        flow: FlowId,
        /// As it was posted.
        tag: u64,
        /// The engine's account.
        reason: String,
    },
    /// The receiver has the bytes that [`notify_delivered`](crate::Simulation::notify_delivered) asked about.
    #[non_exhaustive]
    Delivered {
        /// Their flow.
        flow: FlowId,
        /// As it was given there.
        tag: u64,
    },
    /// The time given to [`wake_at`](crate::Simulation::wake_at) has come, with this token.
    Wake(u64),
}

/// What a flow's congestion controller allows at one moment. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SendLimits {
    /// The bytes of payload that may be in flight.
    pub window: Option<u64>,
    /// In bits a second.
    pub rate: Option<f64>,
}

pub(super) struct Message {
    pub(super) tag: u64,
    pub(super) bytes: u64,
    pub(super) posted: Duration,
    /// How many requests it takes.
    parts: u64,
}

impl Message {
    pub(super) fn new(tag: u64, bytes: u64, posted: Duration) -> Self {
        Self { tag, bytes, posted, parts: bytes.div_ceil(MAX_MESSAGE.into()).max(1) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct End {
    pub(super) host: usize,
    pub(super) qp: QpHandle,
    pub(super) qp_num: u32,
}

pub(super) struct Flow {
    pub(super) sender: End,
    pub(super) receiver: End,
    pub(super) options: FlowOptions,
    /// Of the responder's memory.
    pub(super) key: u32,
    pub(super) messages: VecDeque<Message>,
    /// The message, and its part, to give to the engine next.
    pub(super) next: (usize, u64),
    /// How many parts of the first message have completed.
    pub(super) done: u64,
    /// How many parts the engine has.
    pub(super) outstanding: u32,
}

pub(super) enum Slot {
    Open(Box<Flow>),
    Closed(Box<Counters>),
}

impl Flow {
    /// The end that posts the requests.
    pub(super) fn requester(&self) -> End {
        if self.options.read { self.receiver } else { self.sender }
    }

    /// Gives the engine as many requests as its queue takes.
    pub(super) fn refill(&mut self, id: FlowId, host: &mut Host, now: Time) -> Result<()> {
        while self.outstanding < self.options.queue_depth
            && let Some(message) = self.messages.get(self.next.0)
        {
            let (addr, most) = (Meter::address(id.0), u64::from(MAX_MESSAGE));
            let sges = [Sge { addr, length: (message.bytes - self.next.1 * most).min(most) as u32, lkey: host.key }];
            let remote = Remote { addr, rkey: self.key };
            let operation = if self.options.read { SendOp::Read(remote) } else { SendOp::Write(remote) };
            host.make_room_for_completion()?;
            let request = SendWr::new(id.0 as u64, operation, &sges, SendFlags::SIGNALED);
            host.nic.engine.post_send(now, self.requester().qp, &[request]).map_err(|refused| refused.error)?;
            host.outstanding += 1;
            self.outstanding += 1;
            self.next =
                if self.next.1 + 1 == message.parts { (self.next.0 + 1, 0) } else { (self.next.0, self.next.1 + 1) };
        }
        Ok(())
    }

    /// Ends the message that is partly posted with the requests that it has. The rest, maybe billions, would be flushed.
    pub(super) fn cut_short(&mut self) {
        if let (index, posted @ 1..) = self.next {
            (self.messages[index].parts, self.next) = (posted, (index + 1, 0));
        }
    }

    /// Notes that a request is over, and returns the message if that ends one.
    pub(super) fn retire(&mut self) -> Option<Message> {
        self.outstanding -= 1;
        self.done += 1;
        if self.done < self.messages.front()?.parts {
            return None;
        }
        (self.done, self.next.0) = (0, self.next.0 - 1);
        self.messages.pop_front()
    }
}
