//! Which descriptor hears of which event.

use std::cell::Cell;
use std::sync::{Arc, Weak};

use ferroce_engine::{Event, make_room_in};
use ferroce_provider::{AsyncEvent, EventKind, Result};
use slab::Slab;

use crate::events::EventQueue;

/// A program that never reads its port events is not kept more than this many.
const MAX_UNREAD: usize = 1024;

/// The owner of the events that concern no object.
const PORT: u64 = u64::MAX;

/// An open device's asynchronous events.
pub type AsyncQueue = EventQueue<AsyncEvent>;
/// A completion channel. Its events are the `context` of a CQ.
pub type Channel = EventQueue<u64>;

/// Where the events of one QP, CQ or SRQ go.
pub(crate) struct Mailbox {
    /// The program's value for the object.
    pub(crate) context: u64,
    /// The open device that made the object.
    pub(crate) device: Arc<AsyncQueue>,
    /// A CQ's channel.
    pub(crate) channel: Option<Arc<Channel>>,
}

/// The engine knows each object's mailbox by its address, which it takes for the object's `context`.
#[derive(Default)]
pub struct Mailboxes {
    objects: Slab<Mailbox>,
    devices: Vec<Weak<AsyncQueue>>,
    channels: Vec<Weak<Channel>>,
    port_errors: Cell<u64>,
    waiter: Option<Waiter>,
}

/// A thread that waits for a channel, but not on its descriptor.
struct Waiter {
    channel: Weak<Channel>,
    wake: Box<dyn Fn() + Send>,
}

impl Mailboxes {
    /// The address that [`add`](Self::add) gives next.
    pub(crate) fn next_address(&self) -> u64 {
        self.objects.vacant_key() as u64
    }

    /// Grows the table for [`add`](Self::add), while the object can still be refused.
    pub(crate) fn make_room(&mut self) -> Result<()> {
        make_room_in(&mut self.objects)
    }

    /// Takes in a new object.
    pub(crate) fn add(&mut self, mailbox: Mailbox) {
        self.objects.insert(mailbox);
    }

    /// Forgets a destroyed object, and its unread events.
    pub(crate) fn remove(&mut self, address: u64) {
        let mailbox = self.objects.remove(address as usize);
        mailbox.device.withdraw(address, |_| true, drop);
        if let Some(channel) = mailbox.channel {
            channel.withdraw(address, |_| true, drop);
        }
    }

    /// Has an open device hear of port events.
    pub(crate) fn add_device(&mut self, device: &Arc<AsyncQueue>) {
        self.devices.retain(|device| device.strong_count() > 0);
        self.devices.push(Arc::downgrade(device));
    }

    /// Has a channel hear of a reset.
    pub(crate) fn add_channel(&mut self, channel: &Arc<Channel>) {
        if self.channels.len() == self.channels.capacity() {
            self.channels.retain(|channel| channel.strong_count() > 0);
        }
        self.channels.push(Arc::downgrade(channel));
    }

    /// Tells every open device that it is lost, and ends the waits on its descriptors. Later opens are not affected.
    pub fn announce_reset(&mut self) {
        for device in self.devices.drain(..).filter_map(|device| device.upgrade()) {
            device.push(PORT, AsyncEvent::new(EventKind::DeviceFatal, 0));
            device.close();
        }
        self.channels.drain(..).filter_map(|channel| channel.upgrade()).for_each(|channel| channel.close());
        self.waiter.iter().for_each(|waiter| (waiter.wake)());
    }

    /// Has `wake` called for each event of `channel`. False if another thread has that place.
    pub fn add_waiter(&mut self, channel: &Arc<Channel>, wake: impl Fn() + Send + 'static) -> bool {
        let is_free = self.waiter.is_none();
        self.waiter.get_or_insert_with(|| Waiter { channel: Arc::downgrade(channel), wake: Box::new(wake) });
        is_free
    }

    /// Whether a thread has that place for `channel`.
    pub fn has_waiter(&self, channel: &Arc<Channel>) -> bool {
        self.waiter.as_ref().is_some_and(|waiter| waiter.channel.as_ptr() == Arc::as_ptr(channel))
    }

    /// The channel of the CQ at this address, if it has one, and the program's value for the CQ.
    pub fn channel_of(&self, address: u64) -> Option<(&Arc<Channel>, u64)> {
        let mailbox = self.objects.get(address as usize)?;
        Some((mailbox.channel.as_ref()?, mailbox.context))
    }

    /// Undoes [`add_waiter`](Self::add_waiter).
    pub fn remove_waiter(&mut self) {
        self.waiter = None;
    }

    /// Queues one of the engine's events.
    pub fn deliver(&self, event: Event) {
        let (Event::Notify(address) | Event::Async(AsyncEvent { element: address, .. })) = event;
        let Some(mailbox) = self.objects.get(address as usize) else { return };
        match (event, &mailbox.channel) {
            (Event::Notify(_), Some(channel)) => {
                channel.push(address, mailbox.context);
                let waiter = self.waiter.as_ref().filter(|waiter| waiter.channel.as_ptr() == Arc::as_ptr(channel));
                waiter.into_iter().for_each(|waiter| (waiter.wake)());
            }
            (Event::Notify(_), None) => {}
            (Event::Async(event), _) => mailbox.device.push(address, AsyncEvent::new(event.kind, mailbox.context)),
        }
    }

    /// How often the port has been said to be down.
    pub fn port_errors(&self) -> u64 {
        self.port_errors.get()
    }

    /// Tells every open device.
    pub fn broadcast(&self, kind: EventKind, element: u64) {
        self.port_errors.set(self.port_errors.get() + u64::from(kind == EventKind::PortError));
        for device in self.devices.iter().filter_map(Weak::upgrade).filter(|device| device.len() < MAX_UNREAD) {
            device.push(PORT, AsyncEvent::new(kind, element));
        }
    }
}
