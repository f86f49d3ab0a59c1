//! Says when packets are lost for the way in which `--net` is set, here or at the peer.

use std::net::IpAddr;

use ferroce_engine::Ends;

use super::process::socket_peers;
use crate::descriptors::above_standard;
use crate::findings::last_words::{self, Topic, Word};
use crate::findings::{self, Severity};
use crate::nic::Nic;

/// What can silence a peer on another host from the start.
pub(super) const OTHER_HOST: &str = "the peer is on another host, where a soft device needs --net IFACE and the same \
                                     --port, and no firewall may drop UDP to that port";

impl Nic {
    /// Why packets from `source` have not been let in, if the latest such packet came from there.
    pub(super) fn turned_away_from(&self, source: IpAddr) -> Option<String> {
        let (route, _) = self.rx.drops().last_closed.filter(|(route, _)| route.source == source)?;
        let name = above_standard(|| nix::net::if_::if_indextoname(route.ifindex)).unwrap_or_default();
        let name = name.to_str().ok().filter(|name| !name.is_empty()).unwrap_or("IFACE");
        let why = match self.rx.port() {
            port if port.is_open() => {
                format!("they come through {name}, and the device has --net {}", port.interface_name())
            }
            _ => format!("the device is closed to other hosts; open it with --net {name} (FERROCE_NET)"),
        };
        Some(format!("packets from {source} were turned away here, since {why}"))
    }

    /// Tells of packets that have been turned away since the last look.
    pub(super) fn look_at_turned_away(&mut self) {
        let drops = self.rx.drops();
        let is_news = std::mem::replace(&mut self.turned_away, drops.closed) != drops.closed;
        let Some((route, port)) = drops.last_closed.filter(|_| is_news) else { return };
        let Some(why) = self.turned_away_from(route.source) else { return };
        // Anyone may send a stray packet. But a request for one of our listeners was meant for us.
        let is_for = |port| self.cm.manager().listeners().any(|own| own.address.port() == port);
        match port.filter(|&port| is_for(port)) {
            Some(port) => {
                let message = format!("a connection request for port {port} is lost: {why}");
                findings::report(Severity::Warning, "turned-away", message);
            }
            None => last_words::keep(Word::new(Topic::TurnedAway, why)),
        }
    }

    /// Says so if the QP that one of ours sends to, which no process of this host has, seems to be on another.
    pub(super) fn suspect_other_host(&self, ends: &Ends) -> Option<String> {
        let (qp_num, address) = ends.peer;
        // Every host has a loopback address, and without --net it is the first GID.
        let may_be_elsewhere = address.is_loopback() && self.engine.has_heard_peer(ends.local.0) == Some(false);
        let far = may_be_elsewhere.then(|| socket_peers().find(|&ip| !self.rx.port().is_local(ip))).flatten()?;
        Some(format!(
            "no process on this host has QP {qp_num}, but this one has a socket connected to {far}; if the peer is \
             there, its GID {address} does not lead to it, so give both ends --net IFACE and a GID of that interface"
        ))
    }
}
