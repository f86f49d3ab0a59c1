//! The sockets that give QPs their UDP source ports. They only send: every peer answers to port 4791.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferroce_device::port::is_scoped;
use ferroce_engine::Route;
use ferroce_wire::FIRST_SOURCE_PORT;
use nix::sys::resource::{Resource, getrlimit};
use socket2::Socket;

use super::socket::{self, IpOptions};
use crate::fork::Guarded;
use crate::netns;

/// The most sockets, and the least number of the process's descriptors for each.
const MOST: usize = 64;
const DESCRIPTORS_FOR_EACH: u64 = 64;
/// A socket that has sent nothing for so long may be closed in favour of another.
const IDLE: Duration = Duration::from_secs(1);
/// How many ports are tried. A peer on this host has our QP's port too, and other programs may have others.
const TRIES: u16 = 8;
/// Odd, and far from the next port, which the next QP or path is likely to want.
const STRIDE: u16 = 4099;

pub(super) struct Source {
    /// A sender holds the lock throughout a datagram, which can take several system calls.
    pub(super) socket: Mutex<Guarded<Socket>>,
    pub(super) port: u16,
}

struct Entry {
    options: IpOptions,
    /// `None` if no socket could be had, so that this is not tried for each packet.
    source: Option<Arc<Source>>,
    is_used: bool,
}

pub(super) struct Sources {
    /// The port that each entry was asked for.
    ports: Vec<u16>,
    entries: Vec<Entry>,
    most: usize,
    /// When `is_used` was last cleared, and the entries that had not been used by then.
    swept: Instant,
    idle: Vec<usize>,
    network: Option<u64>,
}

impl Sources {
    pub(super) fn new() -> Self {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        Self::with_room((descriptors / DESCRIPTORS_FOR_EACH).clamp(1, MOST as u64) as usize)
    }

    fn with_room(most: usize) -> Self {
        let (ports, entries, idle) = (Vec::with_capacity(most), Vec::with_capacity(most), Vec::with_capacity(most));
        Self { ports, entries, most, swept: Instant::now(), idle, network: netns::id() }
    }

    /// The socket for a route's source port, or one that it shares. Without any, the receiving socket has to send.
    #[inline]
    pub(super) fn get(&mut self, route: &Route, egress: u32) -> Option<Arc<Source>> {
        let &Route { source, hop_limit, traffic_class, source_port: port, .. } = route;
        if port == 0 {
            return None;
        }
        let options = IpOptions { source, egress, hop_limit, traffic_class };
        let is_it = |(&known, entry): (&u16, &Entry)| known == port && entry.options == options;
        let known = self.ports.iter().zip(&self.entries).position(is_it);
        let index = known.or_else(|| self.admit(port, options, Instant::now()))?;
        self.entries[index].is_used = true;
        self.entries[index].source.clone()
    }

    /// Closes every socket, once no batch waits for it.
    pub(super) fn clear(&mut self) {
        self.ports.clear();
        self.entries.clear();
        self.idle.clear();
    }

    #[inline(never)]
    fn admit(&mut self, port: u16, options: IpOptions, now: Instant) -> Option<usize> {
        if self.ports.len() < self.most {
            self.ports.push(port);
            self.entries.push(Entry { options, source: self.open(port, &options), is_used: true });
            return Some(self.ports.len() - 1);
        }
        if now - self.swept >= IDLE {
            self.swept = now;
            self.idle.clear();
            self.idle.extend((0..self.most).filter(|&index| !std::mem::take(&mut self.entries[index].is_used)));
        }
        while let Some(index) = self.idle.pop() {
            if !self.entries[index].is_used {
                self.entries[index].source = None;
                self.entries[index] = Entry { options, source: self.open(port, &options), is_used: true };
                self.ports[index] = port;
                return Some(index);
            }
        }
        // Each port keeps to one socket, so that a QP's packets keep to one path.
        let first = (u32::from(port).wrapping_mul(0x9e37_79b9) >> 16) as usize;
        (first..first + self.most).map(|index| index % self.most).find(|&index| self.entries[index].options == options)
    }

    fn open(&self, wanted: u16, options: &IpOptions) -> Option<Arc<Source>> {
        // The calling thread may have moved to another network namespace since the device was opened.
        if netns::id() != self.network {
            return None;
        }
        let socket = socket::create_for_sending(options).ok()?;
        let address = |port| match options.source {
            IpAddr::V6(ip) if is_scoped(options.source) => SocketAddrV6::new(ip, port, 0, options.egress).into(),
            ip => SocketAddr::new(ip, port),
        };
        let mut ports = (0..TRIES).map(|step| wanted.wrapping_add(step * STRIDE) | FIRST_SOURCE_PORT);
        let port = ports.find(|&port| socket.bind(&address(port).into()).is_ok())?;
        Some(Arc::new(Source { socket: Mutex::new(socket), port }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::fault::tests::ROUTE;

    fn port(sources: &mut Sources, source_port: u16) -> u16 {
        sources.get(&Route { source_port, ..ROUTE }, 0).expect("a socket").port
    }

    #[test]
    fn ports_beyond_the_bound_share_sockets_and_keep_to_them() {
        let mut sources = Sources::with_room(4);
        let mut all = || (0xd100..0xd140).map(|wanted| port(&mut sources, wanted)).collect::<Vec<_>>();
        let ports = all();
        assert_eq!(all(), ports);
        assert_eq!(BTreeSet::from_iter(&ports[..4]).len(), 4);
        assert_eq!(BTreeSet::from_iter(&ports[4..]), BTreeSet::from_iter(&ports[..4]));
    }

    #[test]
    fn a_port_that_is_taken_gives_way_to_another() {
        let (mut first, mut second) = (Sources::with_room(1), Sources::with_room(1));
        let taken = port(&mut first, 0xd200);
        let other = port(&mut second, taken);
        assert!(other != taken && other >= FIRST_SOURCE_PORT);
    }

    #[test]
    fn only_an_idle_socket_is_replaced() {
        let mut sources = Sources::with_room(2);
        let (busy, _) = (port(&mut sources, 0xd300), port(&mut sources, 0xd301));
        for _ in 0..2 {
            assert_eq!(sources.ports, [0xd300, 0xd301]);
            sources.admit(0xd302, sources.entries[0].options, sources.swept + IDLE);
            assert_eq!(port(&mut sources, 0xd300), busy);
        }
        assert_eq!(sources.ports, [0xd300, 0xd302]);
    }
}
