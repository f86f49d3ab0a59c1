//! The network, its hosts and the tasks: all that one lock protects.

use std::net::Shutdown;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use ferroce_device::cm::Service;
use ferroce_device::events::EventQueue;
use ferroce_device::mailboxes::Mailboxes;
use ferroce_device::memory::HostMemory;
use ferroce_device::port::Port;
use ferroce_engine::Time;
use ferroce_engine::cm::Identity;
use ferroce_provider::{Errno, Mtu};
use rustc_hash::FxHashMap;

use super::tasks::{Interest, Tasks};
use super::watchers::Watchers;
use crate::network::frame::Family;
use crate::network::{Call, Network};
use crate::nic::{Nic, Ram, SLOT};
use crate::rng::{Rng, Stream};
use crate::{Deadlock, Error, NicSpec, SwitchSpec, Topology};

/// The soft device's, which no vendor has, with a part number of our own.
pub(super) const VENDOR_ID: u32 = 0x02_fe_0c;

/// Linux's `EDEADLK`.
pub(super) const DEADLOCK: Errno = Errno(35);

pub(super) fn guid(host: usize) -> u64 {
    u64::from(VENDOR_ID) << 40 | (host as u64 + 1)
}

impl Ram for HostMemory {
    const HAS_CONTENTS: bool = true;
}

pub(super) struct Host {
    pub(super) nic: Nic<HostMemory>,
    pub(super) cm: Service,
    pub(super) port: Port,
    pub(super) mailboxes: Mailboxes,
    pub(super) rng: Rng,
}

pub(super) struct World {
    pub(super) network: Network,
    pub(super) hosts: Vec<Host>,
    pub(super) tasks: Tasks,
    pub(super) watchers: Watchers,
    /// Why the fabric has stopped for good. Every wait then fails with it.
    failure: Option<ferroce_provider::Error>,
    /// The descriptors that somebody may sleep on, each with its owner.
    watched: FxHashMap<RawFd, Weak<dyn Send + Sync>>,
}

impl World {
    pub(super) fn new(
        topology: &Topology,
        switches: &SwitchSpec,
        nics: &NicSpec,
        seed: u64,
        descriptors: bool,
    ) -> Result<Self, Error> {
        let network = Network::new(topology, switches, &nics.transport, seed)?;
        let ack_delay = ferroce_engine::Settings::default_limits().local_ca_ack_delay;
        let host = |index| {
            // SAFETY: it goes to this engine alone, whose regions and requests come from `unsafe` provider calls.
            let nic = Nic::new(&network, index, nics, true, seed, unsafe { HostMemory::new() })?;
            let port = Port::invented("sim", &Family::ALL.map(|family| family.address(index)), Mtu::Mtu4096);
            let (identity, mut rng) =
                (Identity { slot: SLOT, guid: guid(index), ack_delay }, Rng::new(seed, Stream::Program, index));
            let cm = Service::new(port.clone().into(), identity, rng.draw(), descriptors);
            Ok(Host { nic, cm, port, mailboxes: Mailboxes::default(), rng })
        };
        let hosts = (0..network.hosts()).map(host).collect::<Result<_, Error>>()?;
        let (tasks, watchers) = (Tasks::new(), Watchers::default());
        Ok(Self { network, hosts, tasks, watchers, failure: None, watched: FxHashMap::default() })
    }

    /// Lets one host see to what happens next. False if nothing does up to `limit`, which is then the time.
    pub(super) fn step(&mut self, limit: u64) -> ferroce_provider::Result<bool> {
        self.guard(|world| world.take_step(limit))
    }

    /// Sends what is due, and delivers events. Ends everything that is done to a host.
    pub(super) fn settle(&mut self, index: usize) {
        _ = self.guard(|world| {
            world.drive(index);
            Ok(())
        });
    }

    /// Controllers and taps are the user's code, and run on whichever thread passes the time. A panic there must not
    /// take that thread's turn with it, so it stops the fabric as a deadlock does.
    pub(super) fn guard<T>(
        &mut self,
        run: impl FnOnce(&mut Self) -> Result<T, Deadlock>,
    ) -> ferroce_provider::Result<T> {
        self.check()?;
        let failure = match catch_unwind(AssertUnwindSafe(|| run(self))) {
            Ok(Ok(outcome)) => return Ok(outcome),
            Ok(Err(deadlock)) => DEADLOCK.because(deadlock.to_string()),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
                Errno::EIO.because(format!("the fabric stopped at a panic: {}", text.unwrap_or("it has no message")))
            }
        };
        self.failure = Some(failure.clone());
        for (fd, _owner) in self.watched.drain().filter_map(|(fd, owner)| Some((fd, owner.upgrade()?))) {
            // SAFETY: `_owner` keeps it open.
            let socket = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().map(UnixStream::from);
            // That leaves it readable, which wakes every sleeper.
            _ = socket.and_then(|socket| socket.shutdown(Shutdown::Read));
        }
        Err(failure)
    }

    pub(super) fn check(&self) -> ferroce_provider::Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Has a queue's descriptor, if it has one, become readable when the fabric stops.
    pub(super) fn watch<T: Send + 'static>(&mut self, queue: &Arc<EventQueue<T>>) {
        if let Some(fd) = queue.descriptor() {
            self.watched.insert(fd, Arc::<EventQueue<T>>::downgrade(queue));
        }
    }

    fn take_step(&mut self, limit: u64) -> Result<bool, Deadlock> {
        let Some(call) = self.network.advance(limit, |_| {})? else { return Ok(false) };
        let now = Time(self.network.now());
        let index = match call {
            Call::Frame(frame) => {
                let host = frame.destination;
                let Host { nic, cm, port, .. } = &mut self.hosts[host as usize];
                nic.receive(&mut self.network, &frame, |route, packet| {
                    route.ifindex = port.ifindex();
                    let managed = packet.headers.dest_qp == ferroce_wire::cm::QP;
                    if managed {
                        cm.handle_packet(now, route, packet);
                    }
                    !managed
                });
                host
            }
            Call::Timer { host } => {
                let Host { nic, cm, .. } = &mut self.hosts[host as usize];
                nic.expire(now.0);
                if cm.poll_timeout() <= now {
                    cm.handle_timeout(now);
                }
                host
            }
            Call::Ready { host } => host,
            Call::Alarm(_) => return Ok(true),
        } as usize;
        self.drive(index);
        self.tasks.wake(Interest::Activity(index));
        Ok(true)
    }

    fn drive(&mut self, index: usize) {
        let Host { nic, cm, mailboxes, .. } = &mut self.hosts[index];
        nic.drive(&mut self.network, |_, _| {});
        let mut news = nic.send_at_once(&mut self.network, |_, wire| cm.flush(wire));
        news |= cm.take_news();
        nic.wake_by(&mut self.network, cm.poll_timeout());
        while let Some(event) = nic.engine.poll_event() {
            mailboxes.deliver(event);
            news = true;
        }
        if news {
            self.tasks.wake(Interest::Events(index));
            self.watchers.fire(index);
        }
    }
}
