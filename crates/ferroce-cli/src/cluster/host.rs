//! A host's number, and the name and addresses that follow from it.

use std::fmt;
use std::net::Ipv4Addr;

/// All that one subnet can number.
pub(super) const MOST_HOSTS: u8 = 254;

/// Of all hosts together. Each has a neighbour entry for every other, so their cost is the square.
pub(super) const MOST_NICS: usize = 512;

pub(super) const PREFIX_LEN: u8 = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Host(pub u8);

impl Host {
    /// The address that its name stands for.
    pub(super) fn address(self) -> Ipv4Addr {
        Nic(self, 0).address()
    }
}

/// One of a host's interfaces, by its number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Nic(pub Host, pub u8);

impl Nic {
    pub(super) fn interface(self) -> String {
        format!("eth{}", self.1)
    }

    /// The third byte numbers the subnet, of which each interface has its own.
    pub(super) fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, self.1, self.0.0 + 1)
    }

    /// Locally administered, and ends in the IP address.
    pub(super) fn mac(self) -> [u8; 6] {
        let [a, b, c, d] = self.address().octets();
        [0x02, 0xfe, a, b, c, d]
    }

    pub(super) fn with_mac(mac: [u8; 6]) -> Option<Self> {
        let [.., number, host] = mac;
        Some(Self(Host(host.checked_sub(1)?), number)).filter(|nic| nic.mac() == mac)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host{}", self.0)
    }
}
