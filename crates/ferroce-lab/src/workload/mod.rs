//! Traffic patterns, and the flows that each comes to.

mod list;
mod sizes;

use std::collections::BTreeSet;
use std::time::Duration;

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub(crate) use self::list::{Fires, FlowList, Gate, ListedFlow, Start, Trigger};
pub(crate) use self::sizes::Sizes;

/// One connection, and what goes over it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FlowSpec {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) start: Duration,
    /// Without a size the flow always has more to send.
    pub(crate) size: Option<u64>,
    /// The flow posts nothing from then on.
    pub(crate) stop: Option<Duration>,
    /// Bytes in each message.
    pub(crate) message: u64,
    /// Messages that may be incomplete at once.
    pub(crate) outstanding: u64,
    /// Its place in a ring, and the ring's size. Its message n + 1 waits for message n of the flow before it.
    pub(crate) ring: Option<(usize, usize)>,
    /// Whether it runs beside its like, so that their rates can be compared.
    pub(crate) competes: bool,
    /// Whether the receiver READs the data. Otherwise the sender WRITEs it.
    pub(crate) read: bool,
    pub(crate) fires: Fires,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Workload {
    pub(crate) pattern: Pattern,
    pub(crate) start: Duration,
    pub(crate) stop: Option<Duration>,
    pub(crate) message: u64,
    pub(crate) outstanding: u64,
    pub(crate) read: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Pattern {
    /// `connections` flows for each pair, and each pair `stagger` after the one before.
    Fixed { pairs: Pairs, connections: usize, size: Option<u64>, stagger: Duration },
    /// A reduce-scatter and an all-gather of `size` bytes, around the hosts in their order.
    RingAllreduce { hosts: Vec<usize>, size: u64 },
    /// Flows between random hosts until the workload stops.
    Poisson { hosts: Vec<usize>, flows_a_second: f64, sizes: Sizes },
    /// A file's flows, whose times count from the workload's start.
    Listed(FlowList),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Pairs {
    Incast {
        senders: Vec<usize>,
        receiver: usize,
    },
    /// Every host sends to one other and receives from one: the one `shift` places on, or a random one.
    Permutation {
        hosts: Vec<usize>,
        shift: Option<usize>,
    },
    AllToAll {
        hosts: Vec<usize>,
    },
}

/// The flows of a run.
#[derive(Default)]
pub(crate) struct Plan {
    /// Those that start at a set time.
    pub(crate) flows: Vec<FlowSpec>,
    pub(crate) gates: Vec<Gate<FlowSpec>>,
}

impl FlowSpec {
    /// How many messages it takes.
    pub(crate) fn messages(&self) -> u64 {
        self.size.map_or(u64::MAX, |size| size.div_ceil(self.message))
    }

    /// How many of them it posts at once.
    pub(crate) fn depth(&self) -> u64 {
        self.messages().min(self.outstanding)
    }
}

impl Pairs {
    pub(crate) fn count(&self) -> usize {
        match self {
            Self::Incast { senders: hosts, .. } | Self::Permutation { hosts, .. } => hosts.len(),
            Self::AllToAll { hosts } => hosts.len() * (hosts.len() - 1),
        }
    }

    fn list(&self, random: &mut ChaCha8Rng) -> Vec<(usize, usize)> {
        match self {
            Self::Incast { senders, receiver } => senders.iter().map(|&sender| (sender, *receiver)).collect(),
            Self::Permutation { hosts, shift: Some(shift) } => shifted(hosts, *shift).collect(),
            Self::Permutation { hosts, shift: None } => {
                let mut peers = hosts.clone();
                // More than a third of all shuffles pair nobody with itself.
                while hosts.iter().zip(&peers).any(|(host, peer)| host == peer) {
                    peers.shuffle(random);
                }
                hosts.iter().copied().zip(peers).collect()
            }
            // In this order, the hosts' first packets do not all go to one of them.
            Self::AllToAll { hosts } => (1..hosts.len()).flat_map(|shift| shifted(hosts, shift)).collect(),
        }
    }
}

fn shifted(hosts: &[usize], shift: usize) -> impl Iterator<Item = (usize, usize)> {
    hosts.iter().copied().zip(hosts.iter().copied().cycle().skip(shift))
}

/// What a workload will cost, known without making its flows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) flows: f64,
    pub(crate) flows_at_once: f64,
    /// Of those, the most that one host may have.
    pub(crate) flows_of_a_host: f64,
    pub(crate) writes_at_once: f64,
    pub(crate) packets: f64,
}

impl std::ops::AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.flows += other.flows;
        self.flows_at_once += other.flows_at_once;
        self.flows_of_a_host += other.flows_of_a_host;
        self.writes_at_once += other.writes_at_once;
        self.packets += other.packets;
    }
}

impl Workload {
    /// `end` is that of the run, and `rate` that of the fastest host.
    pub(crate) fn cost(&self, end: Duration, rate: u64, mtu: u64) -> Cost {
        let seconds = self.stop.map_or(end, |stop| stop.min(end)).saturating_sub(self.start).as_secs_f64();
        let (flows, size, busy_hosts) = match &self.pattern {
            Pattern::Fixed { pairs, connections, size, .. } => {
                let receivers = match pairs {
                    Pairs::Incast { .. } => 1,
                    Pairs::Permutation { hosts, .. } | Pairs::AllToAll { hosts } => hosts.len(),
                };
                (pairs.count() as f64 * *connections as f64, size.map_or(f64::INFINITY, |size| size as f64), receivers)
            }
            Pattern::RingAllreduce { hosts, size } => {
                let (steps, chunk) = ring(hosts.len(), *size);
                (hosts.len() as f64, (steps * chunk) as f64, hosts.len())
            }
            Pattern::Poisson { hosts, flows_a_second, sizes } => (flows_a_second * seconds, sizes.mean(), hosts.len()),
            Pattern::Listed(FlowList { flows, .. }) => {
                let (count, bytes) = (flows.len() as f64, flows.iter().map(|flow| flow.size as f64).sum::<f64>());
                (count, bytes / count, flows.iter().map(|flow| flow.to).collect::<BTreeSet<_>>().len())
            }
        };
        let bytes = (flows * size).min(busy_hosts as f64 * rate as f64 / 8.0 * seconds);
        let flows_at_once =
            if matches!(self.pattern, Pattern::Poisson { .. } | Pattern::Listed(_)) { 0.0 } else { flows };
        // A flow has two ends, but only one of them at the receiver of an incast.
        let flows_of_a_host = flows_at_once.min(2.0 * flows_at_once / busy_hosts as f64);
        let writes = (size / self.message as f64).ceil().min(self.outstanding as f64);
        Cost {
            flows_of_a_host,
            flows,
            flows_at_once,
            writes_at_once: flows_at_once * writes,
            packets: flows + bytes / mtu.min(self.message) as f64,
        }
    }

    /// Appends this workload's flows. Each `stream` of a seed is independent, so that workloads do not disturb
    /// each other's draws.
    pub(crate) fn generate(&self, seed: u64, stream: u64, Plan { flows, gates }: &mut Plan) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(stream);
        let Self { start, stop, message, outstanding, read, .. } = *self;
        let plain = FlowSpec {
            from: 0,
            to: 0,
            start,
            size: None,
            stop,
            message,
            outstanding,
            ring: None,
            competes: true,
            read,
            fires: Fires::default(),
        };
        match self.pattern {
            Pattern::Fixed { ref pairs, connections, size, stagger } => {
                for (index, (from, to)) in pairs.list(&mut random).into_iter().enumerate() {
                    let flow = FlowSpec { from, to, size, start: start + stagger * index as u32, ..plain };
                    flows.extend(std::iter::repeat_n(flow, connections));
                }
            }
            Pattern::RingAllreduce { ref hosts, size } => {
                let (steps, message) = ring(hosts.len(), size);
                flows.extend(shifted(hosts, 1).enumerate().map(|(index, (from, to))| FlowSpec {
                    from,
                    to,
                    size: Some(steps * message),
                    message,
                    ring: Some((index, hosts.len())),
                    ..plain
                }));
            }
            Pattern::Poisson { ref hosts, flows_a_second, ref sizes } => {
                let mut seconds = start.as_secs_f64();
                loop {
                    // The system's logarithm may differ in its last bit from one machine to the next.
                    seconds -= libm::log(1.0 - random.random::<f64>()) / flows_a_second;
                    if seconds >= stop.unwrap_or_default().as_secs_f64() {
                        break;
                    }
                    let sender = random.random_range(0..hosts.len());
                    let receiver = (sender + random.random_range(1..hosts.len())) % hosts.len();
                    let (start, size) = (Duration::from_secs_f64(seconds), Some(sizes.at(random.random())));
                    let (from, to) = (hosts[sender], hosts[receiver]);
                    flows.push(FlowSpec { from, to, start, size, stop: None, competes: false, ..plain });
                }
            }
            Pattern::Listed(ref list) => {
                let first_gate = gates.len();
                gates.extend(list.triggers.iter().copied().map(Gate::new));
                let competes = list.flows.iter().all(|flow| flow.start == list.flows[0].start);
                for &ListedFlow { from, to, size, message: own, start: when, fires, .. } in &list.flows {
                    let [delivered, completed] =
                        [fires.delivered, fires.completed].map(|gate| Some(first_gate + gate?));
                    let (message, fires) = (own.unwrap_or(message), Fires { delivered, completed });
                    let flow = FlowSpec { from, to, size: Some(size), message, competes, fires, ..plain };
                    match when {
                        Start::At(time) => flows.push(FlowSpec { start: start + time, ..flow }),
                        Start::Trigger(gate) => gates[first_gate + gate].waiting.push_back(flow),
                    }
                }
            }
        }
    }
}

/// The steps of a ring allreduce, and the bytes that each host sends in each.
pub(crate) fn ring(hosts: usize, size: u64) -> (u64, u64) {
    (2 * (hosts as u64 - 1), size.div_ceil(hosts as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flows(pattern: Pattern, seed: u64) -> Vec<FlowSpec> {
        let stop = Some(Duration::from_secs(1));
        let mut plan = Plan::default();
        Workload { pattern, start: Duration::ZERO, stop, message: 1000, outstanding: 1, read: false }
            .generate(seed, 0, &mut plan);
        plan.flows
    }

    #[test]
    fn a_permutation_has_one_sender_for_each_host_and_never_the_host_itself() {
        for (seed, hosts) in (0..50).zip((2..12).cycle()) {
            let pairs = Pairs::Permutation { hosts: (0..hosts).collect(), shift: None };
            let flows = flows(Pattern::Fixed { pairs, connections: 1, size: None, stagger: Duration::ZERO }, seed);
            assert!(flows.iter().all(|flow| flow.from != flow.to), "seed {seed}");
            let mut receivers: Vec<_> = flows.iter().map(|flow| flow.to).collect();
            receivers.sort();
            assert_eq!(receivers, Vec::from_iter(0..hosts), "seed {seed}");
        }
    }

    #[test]
    fn poisson_flows_have_the_rate_gaps_and_sizes_asked_for() {
        let sizes = Sizes(vec![(100, 0.5), (1000, 0.5), (3000, 1.0)]);
        assert_eq!(sizes.mean(), 1050.0);
        let flows = flows(Pattern::Poisson { hosts: vec![3, 5, 7], flows_a_second: 20_000.0, sizes }, 1);
        let share = |count: usize| count as f64 / flows.len() as f64;
        let near = |value: f64, expected: f64| assert!((value / expected - 1.0).abs() < 0.03, "{value} {expected}");
        near(flows.len() as f64, 20_000.0);
        near(flows.iter().filter_map(|flow| flow.size).sum::<u64>() as f64 / flows.len() as f64, 1050.0);
        near(share(flows.iter().filter(|flow| flow.size == Some(100)).count()), 0.5);
        near(share(flows.iter().filter(|flow| flow.to == 5).count()), 1.0 / 3.0);
        let long_gaps = flows.windows(2).filter(|pair| pair[1].start - pair[0].start > Duration::from_micros(50));
        near(share(long_gaps.count()), 1.0 / std::f64::consts::E);
        assert!(flows.iter().all(|flow| flow.from != flow.to && !matches!(flow.size, Some(101..1000))));
    }
}
