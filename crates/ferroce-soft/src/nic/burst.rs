//! From the engine to the link.

use ferroce_engine::{Batching, Engine, Extent, Fault, Link, Payload, Route, Time};
use ferroce_wire::Headers;

use crate::link::Tx;
use crate::memory::HostMemory;

/// The most packets before the lock is let go, where faults keep them from the socket.
const BURST: usize = 128;

/// Has the engine send until a system call is due, and returns how many packets that were.
pub(super) fn burst(engine: &mut Engine<HostMemory>, link: &mut Tx, now: Time) -> usize {
    let mut link = Counted { link, packets: 0 };
    while engine.poll_transmit_turn(now, &mut link) && !link.link.is_due() && link.packets < BURST {}
    link.packets
}

struct Counted<'a> {
    link: &'a mut Tx,
    packets: usize,
}

impl Link for Counted<'_> {
    #[inline]
    fn has_room(&self) -> bool {
        self.link.has_room()
    }

    #[inline]
    fn set_batching(&mut self, batching: Batching) {
        self.link.set_batching(batching);
    }

    #[inline]
    fn send(&mut self, route: &Route, headers: &Headers, payload: Payload<'_>) -> Result<(), Fault> {
        self.packets += 1;
        self.link.send(route, headers, payload)
    }

    #[inline]
    fn send_more(&mut self, route: &Route, headers: &Headers, memory: Extent, mtu: u32) -> u32 {
        let taken = self.link.send_more(route, headers, memory, mtu);
        self.packets += taken as usize;
        taken
    }
}
