//! The receiving half of the link, and all that happens off the data path.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferroce_device::cm::SharedPorts;
use ferroce_device::port::{Nics, Port};
use ferroce_engine::Route;
use ferroce_provider::{Error, EventKind, Result};
use ferroce_wire::Packet;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::bind::bind;
use super::dispatch::{Dispatcher, Drops, Gate};
use super::groups::Groups;
use super::pseudo_header::PseudoHeaderCache;
use super::reader::{Filled, Reader};
use super::{filter, socket, sys};
use crate::fork::Guarded;
use crate::host::{Claim, FIRST_TOKEN, Host, MAX_MESSAGE, Message, Topic};
use crate::net::{Watch, rescan};
use crate::wire::Wire;
use crate::{Config, lock, outage};

const ALARM: Token = Token(FIRST_TOKEN - 1);
const INTERFACES: Token = Token(FIRST_TOKEN - 2);
const EVENTS: usize = 64;
/// How many times the socket is read for a process's last packets before its end is reported.
const LAST_READS: usize = 256;
/// How soon a failed look at the interfaces is made again.
const RESCAN_RETRY: Duration = Duration::from_millis(250);

/// Something that [`Rx::service`] reports.
#[derive(Debug)]
pub enum Notice<'a> {
    /// A packet, to be treated like one from [`Rx::receive`].
    Packet(&'a Route, &'a Packet<'a>),
    /// A process of this host, perhaps this one, has called [`Rx::send_control`].
    Control {
        /// That process's slot.
        slot: u8,
        /// What it is about.
        topic: Topic,
        /// What it says.
        bytes: &'a [u8],
    },
    /// A message on [`Topic::Lanes`], about shared memory.
    Lanes(Message<'a>),
    /// The process that had this slot on this host has ended, or has closed its device.
    ProcessExited(u8),
    /// [`Rx::port`] has changed.
    PortChanged(EventKind),
}

/// Brings packets and news.
pub struct Rx {
    config: Config,
    reader: Arc<Reader>,
    dispatcher: Dispatcher,
    control: Guarded<Poll>,
    events: Events,
    watch: Watch,
    is_port_stale: bool,
}

impl Rx {
    pub(super) fn new(config: &Config, wire: Arc<Wire>) -> Result<Self> {
        let failed = |error| Error::os("cannot watch the network interfaces", &error);
        let (control, watch) = (Guarded::new(Poll::new).map_err(failed)?, Watch::new().map_err(failed)?);
        for (fd, token) in [(wire.alarm.fd(), ALARM), (watch.fd(), INTERFACES)] {
            control.registry().register(&mut SourceFd(&fd), token, Interest::READABLE).map_err(failed)?;
        }
        let host = Host::join(&wire.udp_ports, control.registry())?;
        // Anything that changed before the watch began, or before we could be asked to rescan, is seen now.
        let mut nics = lock(&wire.nics).clone();
        rescan(config, &mut nics)?;

        let gate = Gate { nics: nics.clone(), drops: Drops::default() };
        let dispatcher = Dispatcher {
            wire,
            host,
            gate,
            groups: Groups::default(),
            pseudo_headers: PseudoHeaderCache::default(),
            forwarded: 0,
        };
        let events = Events::with_capacity(EVENTS);
        let mut rx = Self {
            config: config.clone(),
            reader: Arc::new(Reader::new(dispatcher.wire.clone())),
            dispatcher,
            control,
            events,
            watch,
            is_port_stale: false,
        };
        rx.adopt(nics).map_err(|error| Error::os("cannot attach a socket filter", &error))?;

        let Dispatcher { wire, host, gate, .. } = &mut rx.dispatcher;
        wire.udp_ports.set_own(bind(
            &wire.socket,
            wire.udp_ports.shared,
            gate.nics.all().iter().any(Port::is_open),
            || host.company(),
        )?);
        host.start(wire);
        // Our probe is back already, so the very first packet for us is steered right.
        rx.drain(|_, _| {});
        Ok(rx)
    }

    /// Reads the socket once, without waiting, and returns how many datagrams that brought: 0 means that it is empty.
    ///
    /// `deliver` gets each packet that is intact, admitted and for this process.
    #[inline]
    pub fn receive(&mut self, mut deliver: impl FnMut(&Route, &Packet<'_>)) -> usize {
        self.reader.read(|datagram, is_checked| self.dispatcher.on_datagram(datagram, is_checked, &mut deliver))
    }

    /// The same, for what [`Reader::read_ahead`] has brought.
    #[inline]
    pub(crate) fn take_read(&mut self, filled: Filled, mut deliver: impl FnMut(&Route, &Packet<'_>)) -> usize {
        self.reader.take(filled, |datagram, is_checked| self.dispatcher.on_datagram(datagram, is_checked, &mut deliver))
    }

    pub(crate) fn reader(&self) -> &Arc<Reader> {
        &self.reader
    }

    fn drain(&mut self, mut deliver: impl FnMut(&Route, &Packet<'_>)) {
        _ = (0..LAST_READS).find(|_| self.receive(&mut deliver) == 0);
    }

    /// Deals with whatever made the control descriptor readable. Call [`Tx::flush`](crate::link::Tx::flush) afterwards.
    pub fn service(&mut self, mut notify: impl FnMut(Notice<'_>)) {
        let Dispatcher { wire, host, gate, .. } = &mut self.dispatcher;
        let polled = self.control.poll(&mut self.events, Some(Duration::ZERO));
        let buffer = &mut [0; 1 + MAX_MESSAGE];
        let mut deliver = |message: Message<'_>| match message.topic {
            Topic::Stray => gate.on_forwarded(&message, &mut |route, packet| notify(Notice::Packet(route, packet))),
            Topic::Lanes => notify(Notice::Lanes(message)),
            topic => notify(Notice::Control { slot: message.slot, topic, bytes: message.bytes }),
        };
        for event in &self.events {
            match event.token() {
                ALARM => wire.alarm.silence(),
                INTERFACES => self.is_port_stale = true,
                token => host.handle(token, buffer, &mut deliver),
            }
        }
        if host.has_exits() {
            host.catch_up(buffer, deliver);
        }
        if polled.is_err() || self.events.iter().count() == EVENTS {
            // There may be more, and the caller may be waiting for an edge.
            wire.alarm.set(Instant::now());
        }
        host.on_alarm(wire);

        if host.has_exits() {
            self.drain(|route, packet| notify(Notice::Packet(route, packet)));
            while let Some(slot) = self.dispatcher.host.next_exit() {
                notify(Notice::ProcessExited(slot));
            }
        }
        if self.is_port_stale || self.dispatcher.host.is_rescan_requested() {
            self.is_port_stale = true;
            self.rescan(&mut notify);
        }
    }

    fn rescan(&mut self, notify: &mut impl FnMut(Notice<'_>)) {
        self.watch.drain();
        let mut nics = self.nics().clone();
        match rescan(&self.config, &mut nics) {
            Ok(changes) if self.adopt(nics).is_ok() => {
                self.is_port_stale = false;
                changes.into_iter().map(Notice::PortChanged).for_each(notify);
            }
            _ => self.dispatcher.wire.alarm.set(Instant::now() + RESCAN_RETRY),
        }
    }

    /// An address is trusted as local only once the filter keeps others from using it.
    fn adopt(&mut self, nics: Nics) -> io::Result<()> {
        let Dispatcher { wire, gate, groups, .. } = &mut self.dispatcher;
        filter::against_forgery(&nics.own().host_addresses()).filter(&wire.socket)?;
        groups.follow(&wire.socket, nics.own());
        *lock(&wire.nics) = nics.clone();
        wire.has_outage.store(nics.all().iter().any(Port::is_disabled), Relaxed);
        gate.nics = nics;
        Ok(())
    }

    /// Whether received routes have their hop limit and traffic class, as at first. Each costs time with every datagram.
    pub fn report_ip_header(&self, hop_limit: bool, traffic_class: bool) -> Result<()> {
        socket::report_ip_header(&self.dispatcher.wire.socket, hop_limit, traffic_class)
            .map_err(|error| Error::os("cannot set up the UDP socket", &error))
    }

    /// The data socket.
    pub fn socket_fd(&self) -> RawFd {
        self.dispatcher.wire.socket.as_raw_fd()
    }

    /// Stands for the other processes, the interfaces and the link's timers.
    pub fn control_fd(&self) -> RawFd {
        self.control.as_raw_fd()
    }

    /// The top byte of this process's QP numbers and communication IDs.
    pub fn slot(&self) -> u8 {
        self.dispatcher.host.slot()
    }

    /// The port as it was last seen.
    pub fn port(&self) -> &Port {
        self.nics().own()
    }

    /// The ports of all NICs.
    pub(crate) fn nics(&self) -> &Nics {
        &self.dispatcher.gate.nics
    }

    /// The first name of the device.
    pub(crate) fn device_name(&self) -> String {
        self.config.names().swap_remove(self.config.nic)
    }

    /// Why `address`, of any host, gets no packets, if the user has taken its port down.
    pub(crate) fn outage(&self, address: IpAddr) -> Option<Error> {
        let is_down = match self.port().is_local(address) {
            true => self.nics().of(address).is_disabled(),
            false => outage::is_down(&self.config, address),
        };
        is_down.then(|| outage::error(address))
    }

    /// For the faults that are scripted for the port.
    pub(crate) fn port_mut(&mut self) -> &mut Port {
        self.dispatcher.gate.nics.own_mut()
    }

    /// The packets dropped so far.
    pub fn drops(&self) -> Drops {
        Drops { kernel: sys::drops(&self.dispatcher.wire.socket).into(), ..self.dispatcher.gate.drops }
    }

    /// How many packets were steered to us by mistake and passed on.
    pub fn forwarded(&self) -> u64 {
        self.dispatcher.forwarded
    }

    /// What the socket can hold. The kernel charges its bookkeeping too: about 1 KiB for each datagram or GSO batch, and
    /// up to as much again as the datagram is long.
    pub fn receive_buffer_bytes(&self) -> usize {
        self.dispatcher.wire.socket.recv_buffer_size().unwrap_or(0)
    }

    /// Receives `group`'s packets until [`leave`](Self::leave) has been called as often as this.
    pub fn join(&mut self, group: IpAddr) -> Result<()> {
        self.dispatcher.groups.join(&self.dispatcher.wire.socket, group.to_canonical())
    }

    /// Undoes one [`join`](Self::join).
    pub fn leave(&mut self, group: IpAddr) {
        self.dispatcher.groups.leave(&self.dispatcher.wire.socket, group.to_canonical());
    }

    /// Checks that packets are steered right. Call it when some seem to be lost; it limits its own rate.
    pub fn resteer(&mut self) {
        self.dispatcher.host.resteer(&self.dispatcher.wire);
    }

    /// Claims a connection-manager port for this process, or any free one if `port` is 0.
    pub fn claim_port(&self, space: u16, port: u16) -> Result<Claim> {
        self.dispatcher.host.claim_port(space, port, false)
    }

    /// Sends up to [`MAX_MESSAGE`] bytes to the process in `slot`, which may be this one. They arrive in order, though not
    /// in order with packets. It fails if there is no such process, or if that one is far behind.
    pub fn send_control(&mut self, slot: u8, topic: Topic, bytes: &[u8]) -> io::Result<()> {
        self.dispatcher.host.send_control(slot, topic, &bytes[..bytes.len().min(MAX_MESSAGE)], &[]).map(drop)
    }

    pub(crate) fn host(&self) -> &Host {
        &self.dispatcher.host
    }

    pub(crate) fn host_mut(&mut self) -> &mut Host {
        &mut self.dispatcher.host
    }

    /// Makes sure of a [`Notice::ProcessExited`] for `slot`, at once if it is empty, before anyone takes it again.
    pub fn watch(&mut self, slot: u8) {
        self.dispatcher.host.watch(slot, &self.dispatcher.wire);
    }
}

impl SharedPorts for Rx {
    fn claim(&self, space: u16, address: SocketAddr) -> Result<(u16, Box<dyn Send>)> {
        let claim = self.dispatcher.host.claim_port(space, address.port(), address.ip().is_unspecified())?;
        Ok((claim.port(), Box::new(claim)))
    }

    fn listen(&self, space: u16, port: u16) {
        self.dispatcher.host.listen(space, port, &self.dispatcher.wire);
    }
}
