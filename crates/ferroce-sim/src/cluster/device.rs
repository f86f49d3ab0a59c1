//! The virtual host of a device.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ferroce_device::cm::{Service, SharedPorts};
use ferroce_device::events::EventQueue;
use ferroce_device::mailboxes::Mailboxes;
use ferroce_device::port::Port;
use ferroce_device::{Engine, handles};
use ferroce_engine::{MAX_MESSAGE, Settings, Time};
use ferroce_provider::{
    CqHandle, DeviceAttr, PortAttr, PostError, QpAttr, QpHandle, RecvWr, Result, SendWr, Simulation, SrqHandle,
    WorkCompletion,
};

use super::clock::Shared;
use super::world::{Host, VENDOR_ID, World, guid};
use crate::network::{Network, nanos};

/// The way to one host of a cluster.
#[derive(Clone)]
pub(super) struct VirtualHost {
    pub(super) shared: Arc<Shared>,
    pub(super) index: usize,
}

/// That host, while the world is locked.
pub(super) struct Locked<'a> {
    host: &'a mut Host,
    network: &'a mut Network,
    index: usize,
}

impl VirtualHost {
    fn nic<'a>(&self, World { hosts, network, .. }: &'a mut World) -> Locked<'a> {
        Locked { host: &mut hosts[self.index], network, index: self.index }
    }

    /// Runs a call, and then sends what it calls for. It takes no time.
    fn run<T>(&self, call: impl FnOnce(&mut Locked<'_>, Time) -> T) -> T {
        let mut world = self.shared.enter();
        let now = Time(world.network.now());
        let outcome = call(&mut self.nic(&mut world), now);
        world.settle(self.index);
        drop(world);
        self.shared.nudge();
        outcome
    }
}

// SAFETY: `index` names one engine for good, and payload is copied as a packet is built, under the world's lock.
unsafe impl ferroce_device::Host for VirtualHost {
    type Config = Self;
    type Nic<'a> = Locked<'a>;

    fn open(host: &Self, name: &str) -> Result<(Self, DeviceAttr)> {
        let mut attr = Settings::default_limits();
        (attr.name, attr.firmware) = (name.to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        (attr.vendor_id, attr.guid) = (VENDOR_ID, guid(host.index));
        Ok((host.clone(), attr))
    }

    fn with<T>(&self, call: impl FnOnce(&mut Locked<'_>, Time) -> T) -> Result<T> {
        Ok(self.run(call))
    }

    fn expect_sleep<T>(&self, call: impl FnOnce(&mut Locked<'_>) -> T) -> Result<T> {
        Ok(call(&mut self.nic(&mut self.shared.enter())))
    }

    fn event_queue<T: Send + 'static>(&self) -> Result<Arc<EventQueue<T>>> {
        let queue = Arc::new(EventQueue::with_descriptor(!self.shared.is_virtual())?);
        self.shared.enter().watch(&queue);
        Ok(queue)
    }

    fn wait<T: Send + 'static>(&self, queue: &Arc<EventQueue<T>>, timeout: Option<Duration>) -> Result<bool> {
        self.shared.wait_for(queue, self.index, timeout).map(|()| true)
    }

    fn port_attr(&self) -> Result<PortAttr> {
        let world = self.shared.enter();
        Ok(world.hosts[self.index].port.attr(MAX_MESSAGE, lanes(world.network.line_rate(self.index))))
    }

    unsafe fn post_send(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        self.run(|nic, now| nic.host.nic.engine.post_send(now, qp, requests))
    }

    unsafe fn post_recv(&self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        self.run(|nic, _| nic.host.nic.engine.post_recv(qp, requests))
    }

    unsafe fn post_srq_recv(&self, srq: SrqHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        self.run(|nic, _| nic.host.nic.engine.post_srq_recv(srq, requests))
    }

    unsafe fn poll_cq(&self, handle: CqHandle, completions: &mut [WorkCompletion]) -> Result<usize> {
        // SAFETY: the caller's promise.
        let ring = &unsafe { handles::cq(handle) }.ring;
        let mut poll = || {
            let mut world = self.shared.enter();
            let count = ring.poll(completions)?;
            if count > 0 {
                world.tasks.stop_spinning(false);
            }
            Ok(count)
        };
        match poll()? {
            0 => self.shared.spin(self.index).and_then(|()| poll()),
            count => Ok(count),
        }
    }

    fn virtual_time(&self) -> Option<Duration> {
        self.shared.is_virtual().then(|| self.shared.now())
    }

    fn simulation(&self) -> Option<&dyn Simulation> {
        self.shared.is_virtual().then_some(self)
    }

    fn replayable_psn(&self) -> Option<u32> {
        Some((self.shared.enter().hosts[self.index].rng.draw() >> 40) as u32)
    }
}

impl Simulation for VirtualHost {
    fn wake_on_event(&self, waker: &Waker, timeout: Option<Duration>) {
        let mut world = self.shared.enter();
        let until = timeout.map_or(u64::MAX, |timeout| world.network.now().saturating_add(nanos(timeout)));
        world.watchers.add(self.index, waker, until);
    }

    fn unparker(&self) -> Result<Waker> {
        self.shared.unparker()
    }

    fn park(&self, timeout: Option<Duration>) -> Result<()> {
        self.shared.park(timeout)
    }
}

impl Locked<'_> {
    fn flush_ack(&mut self, qp: QpHandle) {
        self.host.nic.send_at_once(self.network, |engine, wire| engine.flush_ack(qp, wire));
    }
}

impl ferroce_device::Nic for Locked<'_> {
    fn engine(&mut self) -> &mut Engine {
        &mut self.host.nic.engine
    }

    fn mailboxes(&mut self) -> &mut Mailboxes {
        &mut self.host.mailboxes
    }

    fn port(&self) -> &Port {
        &self.host.port
    }

    fn cm(&mut self) -> (&mut Service, Option<&dyn SharedPorts>) {
        (&mut self.host.cm, None)
    }

    fn attach_mcast(&mut self, qp: QpHandle, group: IpAddr) -> Result<()> {
        self.engine().attach_mcast(qp, group, || Ok(()))?;
        self.network.groups.insert((group, self.index));
        Ok(())
    }

    fn leave_group(&mut self, group: IpAddr) {
        self.network.groups.remove(&(group, self.index));
    }

    fn modify_qp(&mut self, now: Time, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        self.flush_ack(qp);
        self.host.nic.engine.modify_qp(now, qp, attr, |av| self.host.port.resolve(av))
    }

    fn destroy_qp(&mut self, _now: Time, qp: QpHandle) -> Result<u64> {
        self.flush_ack(qp);
        self.engine().destroy_qp(qp)
    }
}

/// The codes of the width and the speed that come nearest to a rate: one lane or four, of 2.5 to 100 Gb/s.
fn lanes(rate: u64) -> (u8, u8) {
    let speeds = [(1, 2_500), (2, 5_000), (4, 10_000), (16, 14_000), (32, 25_000), (64, 50_000), (128, 100_000)];
    let choices = [(2, 4), (1, 1)].into_iter().flat_map(|width| speeds.map(|speed| (width, speed)));
    let nearest = choices.min_by_key(|&((_, lanes), (_, megabits))| rate.abs_diff(lanes * megabits * 1_000_000));
    nearest.map_or((0, 0), |(width, speed)| (width.0, speed.0))
}
