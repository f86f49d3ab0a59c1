//! Flows of RDMA WRITEs or READs between hosts, for experiments: every packet is the engine's, and no payload is carried.

mod flow;
mod host;
mod measures;
mod round_trips;

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use ferroce_engine::Time;
use ferroce_provider::{WcStatus, WorkCompletion};
use ferroce_wire::Kind;
use rustc_hash::FxHashMap;
use slab::Slab;

use self::flow::{End, Flow, Message, Slot};
pub use self::flow::{FlowId, FlowOptions, Notice, SendLimits};
use self::host::{Host, Meter};
pub use self::round_trips::RoundTrip;
use self::round_trips::RoundTrips;
use crate::error::ensure;
use crate::network::{Call, Network, nanos, prefetch};
use crate::{Deadlock, Error, NicSpec, SwitchSpec, Topology};

enum Alarm {
    Post { flow: FlowId, bytes: u64, tag: u64 },
    Wake(u64),
}

/// A fabric whose hosts send flows to each other. Times count from its start.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::{FlowOptions, LinkSpec, NicSpec, Notice, Simulation, SwitchSpec, Topology};
///
/// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let mut sim = Simulation::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
/// for sender in [0, 1] {
///     let flow = sim.open_flow(sender, 2, &FlowOptions::default())?;
///     sim.post(flow, 100_000, 0)?;
/// }
/// let mut ends = Vec::new();
/// while let Some(Notice::Completed { .. }) = sim.run_until(Duration::MAX)? {
///     ends.push(sim.now());
/// }
/// assert_eq!(ends.len(), 2);
/// assert!(sim.network().switch_stats(0).unwrap().peak_buffered > 90_000); // they shared one link
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Simulation {
    network: Network,
    hosts: Vec<Host>,
    flows: Vec<Slot>,
    meter: Meter,
    alarms: Slab<Alarm>,
    notices: VecDeque<Notice>,
    /// For each flow that is to bring a [`Notice::Delivered`], its tag.
    delivery_tags: FxHashMap<usize, u64>,
    round_trips: RoundTrips,
    /// What all hosts have, while they are alike.
    common_nic: Option<NicSpec>,
    seed: u64,
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").field("now", &self.now()).field("hosts", &self.hosts.len()).finish_non_exhaustive()
    }
}

impl Simulation {
    /// A fabric at time zero, with no flows yet.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, NicSpec, Simulation, SwitchSpec, Topology};
    ///
    /// let star = Topology::star(8, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
    /// let sim = Simulation::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
    /// assert_eq!((sim.now(), sim.network().hosts()), (Duration::ZERO, 8));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(topology: &Topology, switches: &SwitchSpec, nics: &NicSpec, seed: u64) -> Result<Self, Error> {
        let (network, meter) = (Network::new(topology, switches, &nics.transport, seed)?, Meter::default());
        let hosts = (0..network.hosts()).map(|host| Host::new(&network, host, nics, true, seed, &meter));
        Ok(Self {
            hosts: hosts.collect::<Result<_, _>>()?,
            network,
            flows: Vec::new(),
            meter,
            alarms: Slab::new(),
            notices: VecDeque::new(),
            delivery_tags: FxHashMap::default(),
            round_trips: RoundTrips::default(),
            common_nic: Some(nics.clone()),
            seed,
        })
    }

    /// Gives one host another NIC, before the first flow. NICs then agree on extensions as real devices do.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::transport::{Timely, Transport};
    /// use ferroce_sim::{FlowOptions, LinkSpec, NicSpec, Simulation, SwitchSpec, Topology};
    ///
    /// let star = Topology::star(2, LinkSpec::new(10_000_000_000, Duration::from_micros(1)))?;
    /// let mut sim = Simulation::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
    /// let mut timely = NicSpec::default();
    /// timely.transport = Transport::default().with_congestion_control(Timely::default());
    /// sim.set_nic(0, &timely)?;
    /// sim.open_flow(0, 1, &FlowOptions::default())?;
    /// assert!(sim.set_nic(1, &timely).is_err()); // too late
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_nic(&mut self, host: usize, spec: &NicSpec) -> Result<(), Error> {
        ensure!(self.flows.is_empty(), "a NIC cannot be replaced once a flow has been opened");
        let make = |host, spec| Host::new(&self.network, host, spec, false, self.seed, &self.meter);
        let new = make(host, spec)?;
        if let Some(common) = &self.common_nic {
            self.hosts = (0..self.hosts.len()).map(|host| make(host, common)).collect::<Result<_, _>>()?;
        }
        (self.hosts[host], self.common_nic) = (new, None);
        self.network.telemetry[host] = spec.transport.feedback().telemetry;
        Ok(())
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.network.now())
    }

    /// The links and switches.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The links and switches, for taps and faults.
    pub fn network_mut(&mut self) -> &mut Network {
        &mut self.network
    }

    /// Connects a QP of `source` to one of `destination`. That takes no virtual time.
    pub fn open_flow(&mut self, source: usize, destination: usize, options: &FlowOptions) -> Result<FlowId, Error> {
        [source, destination].into_iter().try_for_each(|host| self.network.check_host(host))?;
        ensure!(source != destination, "a flow needs two hosts, but both ends are host {source}");
        ensure!(options.queue_depth > 0, "a flow's queue depth cannot be 0");
        ensure!(options.timeout <= 31, "a flow's timeout is at most 31, not {}", options.timeout);
        ensure!(options.retry_count <= 7, "a flow's retry count is at most 7, not {}", options.retry_count);
        let mut ends = Vec::with_capacity(2);
        if let Err(error) = self.connect([source, destination], options, &mut ends) {
            ends.iter().for_each(|end| _ = self.hosts[end.host].nic.engine.destroy_qp(end.qp));
            return Err(error.into());
        }
        let (id, sender, receiver) = (FlowId(self.flows.len()), ends[0], ends[1]);
        if self.round_trips.on {
            self.round_trips.watch(id, (source, sender.qp_num), (destination, receiver.qp_num));
        }
        self.meter.0.borrow_mut().flows.push((0, u64::MAX));
        self.flows.push(Slot::Open(Box::new(Flow {
            sender,
            receiver,
            options: *options,
            key: self.hosts[if options.read { source } else { destination }].key,
            messages: VecDeque::new(),
            next: (0, 0),
            done: 0,
            outstanding: 0,
        })));
        Ok(id)
    }

    /// Leaves the QPs that it made in `ends`, also if it fails.
    fn connect(
        &mut self,
        hosts: [usize; 2],
        options: &FlowOptions,
        ends: &mut Vec<End>,
    ) -> ferroce_provider::Result<()> {
        for (host, depth) in
            hosts.into_iter().zip(if options.read { [0, options.queue_depth] } else { [options.queue_depth, 0] })
        {
            let qp = self.hosts[host].create_qp(depth)?;
            ends.push(End { host, qp: qp.handle, qp_num: qp.qp_num });
        }
        let now = Time(self.network.now());
        [(ends[0], ends[1]), (ends[1], ends[0])].into_iter().try_for_each(|(end, peer)| {
            self.hosts[end.host].connect(now, end.qp, (end.host, peer.host), peer.qp_num, options)
        })
    }

    fn open(&self, id: FlowId) -> Result<&Flow, Error> {
        match self.flows.get(id.0) {
            Some(Slot::Open(flow)) => Ok(flow),
            _ => Err(Error(format!("flow {} is not open", id.0))),
        }
    }

    /// Destroys a flow's QPs. Its unfinished messages, those posted for later too, end without a notice.
    pub fn close_flow(&mut self, id: FlowId) -> Result<(), Error> {
        let flow = self.open(id)?;
        let (sender, receiver, requester, outstanding) =
            (flow.sender, flow.receiver, flow.requester(), flow.outstanding);
        self.flows[id.0] = Slot::Closed(Box::new(self.flow_counters(id)));
        self.hosts[requester.host].outstanding -= outstanding;
        self.delivery_tags.remove(&id.0);
        self.round_trips.forget((sender.host, sender.qp_num));
        for end in [sender, receiver] {
            self.hosts[end.host].nic.engine.destroy_qp(end.qp)?;
            self.settle(end.host);
        }
        Ok(())
    }

    /// Sends a message of any length: an RDMA WRITE or READ, or one for each GiB. Its [`Notice`] will carry `tag`.
    pub fn post(&mut self, id: FlowId, bytes: u64, tag: u64) -> Result<(), Error> {
        let (host, posted) = (self.open(id)?.requester().host, self.now());
        if let Slot::Open(flow) = &mut self.flows[id.0] {
            flow.messages.push_back(Message::new(tag, bytes, posted));
        }
        self.refill(id);
        self.settle(host);
        Ok(())
    }

    /// As [`post`](Self::post), at a later time. One that has passed stands for now.
    pub fn post_at(&mut self, time: Duration, flow: FlowId, bytes: u64, tag: u64) -> Result<(), Error> {
        self.open(flow)?;
        self.set_alarm(time, Alarm::Post { flow, bytes, tag });
        Ok(())
    }

    /// Asks for a [`Notice::Delivered`] when [`delivered`](Self::delivered) reaches `bytes`. A flow keeps one such wish.
    pub fn notify_delivered(&mut self, flow: FlowId, bytes: u64, tag: u64) -> Result<(), Error> {
        self.open(flow)?;
        if self.delivered(flow) >= bytes {
            self.notices.push_back(Notice::Delivered { flow, tag });
        } else {
            self.meter.0.borrow_mut().flows[flow.0].1 = bytes;
            self.delivery_tags.insert(flow.0, tag);
        }
        Ok(())
    }

    /// Asks for a [`Notice::Wake`].
    pub fn wake_at(&mut self, time: Duration, token: u64) {
        self.set_alarm(time, Alarm::Wake(token));
    }

    fn set_alarm(&mut self, time: Duration, alarm: Alarm) {
        self.network.call_at(nanos(time), Call::Alarm(self.alarms.insert(alarm) as u32));
    }

    /// Runs until there is something to tell, or else until `time`. Where it stops has no effect on the run.
    ///
    /// With [`Duration::MAX`], `None` means that nothing more will ever happen. After a deadlock, time stands still.
    pub fn run_until(&mut self, time: Duration) -> Result<Option<Notice>, Deadlock> {
        let limit = nanos(time);
        while self.notices.is_empty() {
            let Some(call) = self.network.advance(limit, |host| prefetch(&self.hosts[host]))? else { break };
            let now = self.network.now();
            match call {
                Call::Frame(frame) => {
                    let host = usize::from(frame.destination);
                    let mut is_reply = false;
                    self.hosts[host].nic.receive(&mut self.network, &frame, |_, packet| {
                        let kind = packet.headers.opcode.kind();
                        is_reply = matches!(kind, Kind::Acknowledge | Kind::ReadResponse);
                        if kind == Kind::Acknowledge && self.round_trips.on {
                            self.round_trips.on_ack(now, host, packet);
                        }
                        true
                    });
                    if !self.delivery_tags.is_empty() {
                        self.tell_of_deliveries();
                    }
                    // Only replies and timers complete a request, and looking at the CQ is a cache miss.
                    if is_reply { self.settle(host) } else { self.drive(host) }
                }
                Call::Ready { host } => self.drive(host.into()),
                Call::Timer { host } => {
                    self.hosts[host as usize].nic.expire(now);
                    self.settle(host as usize);
                }
                Call::Alarm(alarm) => match self.alarms.remove(alarm as usize) {
                    // Its flow may have been closed since.
                    Alarm::Post { flow, bytes, tag } => _ = self.post(flow, bytes, tag),
                    Alarm::Wake(token) => self.notices.push_back(Notice::Wake(token)),
                },
            }
        }
        Ok(self.notices.pop_front())
    }

    fn tell_of_deliveries(&mut self) {
        for flow in self.meter.0.borrow_mut().reached.drain(..) {
            self.notices
                .extend(self.delivery_tags.remove(&flow).map(|tag| Notice::Delivered { flow: FlowId(flow), tag }));
        }
    }

    /// Takes a host's completions, and lets its NIC send.
    #[inline]
    fn settle(&mut self, index: usize) {
        let mut completion = [WorkCompletion::default()];
        while matches!(self.hosts[index].completions.poll(&mut completion), Ok(1)) {
            self.complete(index, &completion[0]);
        }
        // Completions say all that a flow needs to know.
        while self.hosts[index].nic.engine.poll_event().is_some() {}
        self.drive(index);
    }

    fn drive(&mut self, index: usize) {
        let (nic, round_trips, now) = (&mut self.hosts[index].nic, &mut self.round_trips, self.network.now());
        nic.drive(&mut self.network, |destination, headers| {
            if round_trips.on {
                round_trips.on_sent(now, destination, headers);
            }
        });
    }

    fn complete(&mut self, index: usize, completion: &WorkCompletion) {
        let (id, host) = (FlowId(completion.wr_id as usize), &mut self.hosts[index]);
        let Slot::Open(flow) = &mut self.flows[id.0] else { return };
        host.outstanding -= 1;
        let succeeded = completion.status == WcStatus::Success;
        if !succeeded {
            flow.cut_short();
        }
        if let Some(Message { tag, bytes, posted, .. }) = flow.retire() {
            self.notices.push_back(if succeeded {
                Notice::Completed { flow: id, tag, bytes, posted }
            } else {
                let reason = host.nic.engine.explain_failure(flow.requester().qp);
                Notice::Failed { flow: id, tag, reason: reason.unwrap_or_else(|| completion.status.to_string()) }
            });
        }
        self.refill(id);
    }

    fn refill(&mut self, id: FlowId) {
        let Slot::Open(flow) = &mut self.flows[id.0] else { return };
        let host = flow.requester().host;
        let outcome = flow.refill(id, &mut self.hosts[host], Time(self.network.now()));
        // While a request is outstanding, its completion brings another try.
        if let (Err(error), 0) = (outcome, flow.outstanding) {
            let failed =
                |message: Message| Notice::Failed { flow: id, tag: message.tag, reason: error.reason().into() };
            self.notices.extend(flow.messages.drain(..).map(failed));
            (flow.next, flow.done) = ((0, 0), 0);
        }
    }
}
