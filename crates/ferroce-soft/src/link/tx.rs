//! The sending half of the link: the faults, then the capture, then the socket.

use std::net::IpAddr;
use std::time::Instant;

use ferroce_engine::{Batching, Extent, Fault, Link, Payload, Route};
use ferroce_provider::Error;
use ferroce_wire::{Headers, Packet};

use crate::Config;
use crate::capture::Capture;
use crate::fault::{Injector, drawn_seed};
use crate::packet::{Sink, TxPacket};
use crate::udp::{Ask, GsoSender, Posted};

/// Takes the engine's packets. They leave when its buffer is full, and at [`flush`](Self::flush).
pub struct Tx {
    gso: GsoSender,
    /// `None` unless there are faults or a capture, so that one branch passes both by.
    hooks: Option<Box<TxHooks>>,
}

struct TxHooks {
    injector: Option<Injector>,
    capture: Option<Capture>,
}

impl Tx {
    pub(super) fn new(gso: GsoSender, config: &Config) -> ferroce_provider::Result<Self> {
        let capture = config.pcap.as_deref().map(|path| Capture::open(path, config.port)).transpose()?;
        let injector = (!config.fault.is_none()).then(|| {
            let seed = config.seed.or_else(|| config.fault.is_random().then(drawn_seed));
            Injector::new(&config.fault, seed.unwrap_or(0), Instant::now())
        });
        let hooks = (injector.is_some() || capture.is_some()).then(|| Box::new(TxHooks { injector, capture }));
        Ok(Self { gso, hooks })
    }

    /// Hands the kernel all that can go now. For the rest, the control descriptor becomes readable in due course.
    #[inline]
    pub fn flush(&mut self) {
        self.release_delayed();
        self.gso.flush();
    }

    /// As [`flush`](Self::flush), but leaves the system calls to the caller where it can, to make without the lock.
    #[inline]
    pub(crate) fn post(&mut self, ask: impl Ask) -> Option<Posted> {
        self.release_delayed();
        self.gso.post(ask)
    }

    #[inline]
    fn release_delayed(&mut self) {
        if let Some(hooks) = &mut self.hooks {
            hooks.release(&mut self.gso);
        }
    }

    /// Closes the sockets and pipes that QPs have needed. They are opened again on demand.
    pub(crate) fn release_descriptors(&mut self) {
        self.gso.release_descriptors();
    }

    /// Whether enough waits for a system call to be worth making at once.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.gso.is_due()
    }

    /// Shows the capture a received packet, and tells whether the port takes it.
    #[inline]
    pub(crate) fn admit(&mut self, route: &Route, packet: &Packet<'_>) -> bool {
        self.hooks.as_mut().is_none_or(|hooks| hooks.admit(route, packet))
    }

    #[inline]
    pub(crate) fn injector(&mut self) -> Option<&mut Injector> {
        self.hooks.as_mut()?.injector.as_mut()
    }

    /// Why a packet to `destination` could not be sent in the last few seconds, if one could not.
    pub fn last_failure(&self, destination: IpAddr) -> Option<Error> {
        self.gso.last_failure(destination)
    }

    /// Whether packets leave in GSO batches: not if the option is off, nor once the kernel has refused one.
    pub fn offload(&self) -> bool {
        self.gso.offload()
    }
}

impl Link for Tx {
    #[inline]
    fn has_room(&self) -> bool {
        self.gso.has_room()
            && self.hooks.as_ref().is_none_or(|hooks| hooks.injector.as_ref().is_none_or(Injector::has_room))
    }

    #[inline]
    fn set_batching(&mut self, batching: Batching) {
        self.gso.batching = match batching {
            // Faults repeat and delay packets behind the engine's back.
            Batching::Tracked(_) if self.hooks.is_some() => Batching::On,
            batching => batching,
        };
    }

    #[inline]
    fn send(&mut self, route: &Route, headers: &Headers, payload: Payload<'_>) -> Result<(), Fault> {
        let tx_packet = TxPacket { headers, payload, flip: None };
        match &mut self.hooks {
            None => self.gso.push(route, tx_packet),
            Some(hooks) => hooks.send(route, tx_packet, &mut self.gso),
        }
    }

    #[inline]
    fn send_more(&mut self, route: &Route, headers: &Headers, memory: Extent, mtu: u32) -> u32 {
        match self.hooks.as_deref_mut() {
            None => self.gso.push_more(headers, memory, mtu),
            Some(TxHooks { injector: Some(injector), capture: None }) => {
                injector.send_more(route, headers, memory, mtu, &mut Tap { capture: None, gso: &mut self.gso })
            }
            // A capture frames packet by packet.
            Some(_) => 0,
        }
    }
}

impl TxHooks {
    #[inline(never)]
    fn send(&mut self, route: &Route, tx_packet: TxPacket<'_>, gso: &mut GsoSender) -> Result<(), Fault> {
        let mut tap = Tap { capture: self.capture.as_mut(), gso };
        match &mut self.injector {
            Some(injector) => injector.send(Instant::now, route, tx_packet, &mut tap),
            None => tap.push(route, tx_packet),
        }
    }

    #[inline(never)]
    fn release(&mut self, gso: &mut GsoSender) {
        let Some(injector) = self.injector.as_mut().filter(|injector| injector.is_timed()) else { return };
        let now = Instant::now();
        if let Some(due) = injector.release(now, &mut Tap { capture: self.capture.as_mut(), gso }) {
            gso.call_back(now, due);
        }
    }

    #[inline(never)]
    fn admit(&mut self, route: &Route, packet: &Packet<'_>) -> bool {
        if let Some(capture) = &mut self.capture {
            capture.receive(route, packet);
        }
        !self.is_port_down()
    }

    fn is_port_down(&self) -> bool {
        self.injector.as_ref().is_some_and(Injector::is_port_down)
    }
}

/// The socket, behind the capture if there is one.
struct Tap<'a> {
    capture: Option<&'a mut Capture>,
    gso: &'a mut GsoSender,
}

impl Sink for Tap<'_> {
    #[inline]
    fn has_room(&self) -> bool {
        self.gso.has_room()
    }

    #[inline]
    fn push(&mut self, route: &Route, tx_packet: TxPacket<'_>) -> Result<(), Fault> {
        match &mut self.capture {
            None => self.gso.push(route, tx_packet),
            Some(capture) => capture.send(route, tx_packet, self.gso),
        }
    }

    #[inline]
    fn push_run(&mut self, headers: &Headers, memory: Extent, mtu: u32) -> u32 {
        self.gso.push_more(headers, memory, mtu)
    }
}
