//! The network under packets that real hosts have sent. The caller brings the frames and the clock.

mod response_times;
mod roce_frame;
mod send_queues;

use std::fmt;
use std::time::Duration;

use ferroce_transport::Transport;
use ferroce_wire::Kind;

use self::response_times::ResponseTimes;
pub use self::roce_frame::RoceFrame;
use self::send_queues::SendQueues;
use crate::error::ensure;
use crate::network::frame::{FRAMING, Frame};
use crate::network::{Call, END_OF_TIME, nanos};
use crate::{Deadlock, Error, Network, SwitchSpec, Topology};

/// How many bytes may wait at a host. A pause does not reach its device, and no window bounds UD and UC.
const BACKLOG: u64 = 64 << 20;

fn is_response(kind: Kind) -> bool {
    matches!(kind, Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse)
}

/// A fabric that carries Ethernet frames from outside the simulator, as `ferroce cluster --fabric` does.
///
/// It has no clock of its own: run it up to the time at which a frame was sent, and then [`send`](Self::send) that.
/// Each host sends as a NIC would. Acknowledgements go first, and its QPs take turns at the link.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::{Emulation, LinkSpec, SwitchSpec, Topology};
///
/// let star = Topology::star(2, LinkSpec::new(100_000_000, Duration::from_micros(50)))?;
/// let mut fabric = Emulation::new(&star, &SwitchSpec::default(), 1)?;
/// while let Some(delivery) = fabric.run_until(Duration::from_millis(1))? {
///     println!("{} bytes have arrived", delivery.frame.len());
/// }
/// assert_eq!((fabric.now(), fabric.next_event()), (Duration::from_millis(1), None));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Emulation {
    network: Network,
    hosts: Vec<SendQueues>,
    /// By each packet's place in the network's pool, so one that is dropped is simply overwritten.
    originals: Vec<Original>,
    response_times: ResponseTimes,
}

/// A frame as its host sent it.
#[derive(Default)]
struct Original {
    bytes: Vec<u8>,
    payload_len: usize,
    sent: u64,
    tag: u64,
}

/// A frame that has crossed an [`Emulation`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Delivery<'a> {
    /// With its ECN mark, and without its payload if a switch has trimmed it. It has no UDP checksum.
    pub frame: &'a [u8],
    /// As given to [`Emulation::send`].
    pub tag: u64,
    /// When it was sent.
    pub sent: Duration,
    /// When it has arrived.
    pub arrived: Duration,
}

impl Emulation {
    /// An idle fabric at time 0.
    pub fn new(topology: &Topology, switches: &SwitchSpec, seed: u64) -> Result<Self, Error> {
        let network = Network::new(topology, switches, &Transport::default(), seed)?;
        let hosts = std::iter::repeat_with(SendQueues::default).take(network.hosts()).collect();
        Ok(Self { network, hosts, originals: Vec::new(), response_times: ResponseTimes::default() })
    }

    /// The links and switches, for their statistics. A tap shows zeros in place of payloads.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The same, for faults and events.
    pub fn network_mut(&mut self) -> &mut Network {
        &mut self.network
    }

    /// How far it has run.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.network.now())
    }

    /// When it must run again, if no more is sent.
    pub fn next_event(&self) -> Option<Duration> {
        let time = self.now() + self.network.time_to_next_event();
        (nanos(time) <= END_OF_TIME && self.network.deadlock().is_none()).then_some(time)
    }

    /// How long it has taken on average from an RC request's arrival until its host sent the answer. If that is not
    /// small beside the fabric's own delays, the hosts are too slow to stand for NICs.
    pub fn mean_response_time(&self) -> Duration {
        self.response_times.mean()
    }

    /// Has host `from` send a frame to host `to` now. The frame is refused if 64 MiB wait at that host already.
    pub fn send(&mut self, from: usize, to: usize, frame: &RoceFrame<'_>, tag: u64) -> Result<(), Error> {
        self.network.check_host(from).and(self.network.check_host(to))?;
        ensure!(self.hosts[from].bytes() < BACKLOG, "host {from} sends far faster than its link");
        let RoceFrame { bytes, route, packet } = *frame;
        let (payload_len, kind) = (packet.payload.len(), packet.headers.opcode.kind());
        let contents = self.network.pool.insert(route, &packet.headers, payload_len as u16);
        if contents as usize == self.originals.len() {
            self.originals.push(Original::default());
        }
        let original = &mut self.originals[contents as usize];
        (original.payload_len, original.sent, original.tag) = (payload_len, self.network.now(), tag);
        bytes.clone_into(&mut original.bytes);

        let frame = Frame {
            contents,
            ingress: 0,
            source: from as u16,
            destination: to as u16,
            entropy: route.source_port,
            len: (packet.headers.packet_len(payload_len) + FRAMING) as u16,
            traffic_class: route.traffic_class,
            telemetry: 0,
            urgent: kind == Kind::Cnp || kind == Kind::Acknowledge && self.network.ack_priority(),
            stray: false,
        };
        self.response_times.on_send(self.network.now(), &frame, &packet.headers);
        if let Some(urgent) = self.hosts[from].push(frame, &packet.headers) {
            self.network.inject(from, urgent);
        }
        self.feed_link(from);
        Ok(())
    }

    /// Runs until a frame arrives. `None` once none does up to `limit`, which is then the time.
    pub fn run_until(&mut self, limit: Duration) -> Result<Option<Delivery<'_>>, Deadlock> {
        loop {
            match self.network.advance(nanos(limit), |_| ())? {
                None => return Ok(None),
                Some(Call::Frame(frame)) => return Ok(Some(self.deliver(&frame))),
                Some(Call::Ready { host }) => self.feed_link(host.into()),
                Some(Call::Timer { .. } | Call::Alarm(_)) => {}
            }
        }
    }

    fn feed_link(&mut self, host: usize) {
        while self.hosts[host].bytes() > 0
            && self.network.held_back(host).is_none()
            && self.network.claim_wire(host)
            && let Some(frame) = self.hosts[host].pop()
        {
            self.network.inject(host, frame);
        }
    }

    fn deliver(&mut self, frame: &Frame) -> Delivery<'_> {
        let (arrived, original) = (self.now(), &mut self.originals[frame.contents as usize]);
        let (_, packet, _) = self.network.pool.open(frame);
        self.response_times.on_arrival(self.network.now(), frame, &packet.headers);
        let trimmed = (packet.payload.len() < original.payload_len).then_some(&packet.headers);
        roce_frame::rewrite(&mut original.bytes, frame.traffic_class, trimmed);
        self.network.pool.remove(frame);
        Delivery { frame: &original.bytes, tag: original.tag, sent: Duration::from_nanos(original.sent), arrived }
    }
}

impl fmt::Debug for Emulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emulation").field("hosts", &self.hosts.len()).field("now", &self.now()).finish_non_exhaustive()
    }
}
