//! The few rtnetlink requests that a cluster's network takes. Layouts are those of rtnetlink(7).

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

const VETH_INFO_PEER: u16 = 1;
const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();

/// A socket, which stays with the network namespace in which it was opened.
pub(super) struct Netlink(OwnedFd);

/// An interface to make. Its index is ours to choose, which spares looking it up.
pub(super) struct Interface<'a> {
    pub index: u32,
    pub name: &'a str,
    pub mtu: u32,
    /// Whether it passes a GSO batch on whole. If not, the kernel cuts that into packets first.
    pub gso: bool,
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len();
    [&(len as u16).to_ne_bytes(), &kind.to_ne_bytes(), value, &[0; 3][..len.next_multiple_of(4) - len]].concat()
}

/// An `ifinfomsg` that sets these flags, and leaves the others.
fn link(index: u32, flags: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

/// An `ndmsg`.
fn neighbour(family: i32, index: u32, state: u16, flags: u8) -> Vec<u8> {
    [&[family as u8, 0, 0, 0][..], &index.to_ne_bytes(), &state.to_ne_bytes(), &[flags, 0]].concat()
}

fn link_kind(kind: &str, data: &[u8]) -> Vec<u8> {
    let info = [attribute(libc::IFLA_INFO_KIND, kind.as_bytes()), attribute(libc::IFLA_INFO_DATA, data)];
    attribute(libc::IFLA_LINKINFO, &info.concat())
}

impl Interface<'_> {
    fn encode(&self) -> Vec<u8> {
        let name = attribute(libc::IFLA_IFNAME, &[self.name.as_bytes(), &[0]].concat());
        let segments = if self.gso { Vec::new() } else { attribute(libc::IFLA_GSO_MAX_SEGS, &1u32.to_ne_bytes()) };
        [link(self.index, 0), name, attribute(libc::IFLA_MTU, &self.mtu.to_ne_bytes()), segments].concat()
    }
}

impl Netlink {
    pub(super) fn open() -> Result<Self> {
        socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)
            .map(Self)
    }

    /// Sends a request, and returns the 32-bit words that its one answer begins with.
    fn ask(&self, kind: u16, flags: i32, parts: &[Vec<u8>]) -> Result<[i32; 3]> {
        let (body, flags) = (parts.concat(), (libc::NLM_F_REQUEST | flags) as u16);
        let len = (HEADER_LEN + body.len()) as u32;
        let request = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
        socket::send(self.0.as_raw_fd(), &request, MsgFlags::empty())?;

        // The kernel has answered by now. What does not fit is dropped.
        let mut answer = [[0; 4]; HEADER_LEN / 4 + 3];
        socket::recv(self.0.as_raw_fd(), answer.as_flattened_mut(), MsgFlags::empty())?;
        let [_, [low, high, ..], _, _, words @ ..] = answer;
        match words.map(i32::from_ne_bytes) {
            [error @ ..0, ..] if i32::from(u16::from_ne_bytes([low, high])) == libc::NLMSG_ERROR => {
                Err(Errno::from_raw(-error))
            }
            words => Ok(words),
        }
    }

    fn change(&self, kind: u16, flags: i32, parts: &[Vec<u8>]) -> Result<()> {
        self.ask(kind, libc::NLM_F_ACK | flags, parts).map(drop)
    }

    /// Makes a bridge that floods multicast, unless it exists.
    pub(super) fn add_bridge(&self, bridge: &Interface) -> Result<()> {
        const IFLA_BR_MCAST_SNOOPING: u16 = 23;
        let kind = link_kind("bridge", &attribute(IFLA_BR_MCAST_SNOOPING, &[0]));
        match self.change(libc::RTM_NEWLINK, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &[bridge.encode(), kind]) {
            Ok(()) | Err(Errno::EEXIST) => Ok(()),
            failure => failure,
        }
    }

    /// Makes a veth pair, whose other end is in the network namespace `there`.
    pub(super) fn add_veth(&self, ours: &Interface, mac: [u8; 6], peer: &Interface, there: BorrowedFd) -> Result<()> {
        let peer = [peer.encode(), attribute(libc::IFLA_NET_NS_FD, &there.as_raw_fd().to_ne_bytes())].concat();
        let kind = link_kind("veth", &attribute(VETH_INFO_PEER, &peer));
        self.change(libc::RTM_NEWLINK, libc::NLM_F_CREATE, &[ours.encode(), attribute(libc::IFLA_ADDRESS, &mac), kind])
    }

    pub(super) fn set_up(&self, index: u32) -> Result<()> {
        self.change(libc::RTM_SETLINK, 0, &[link(index, libc::IFF_UP)])
    }

    pub(super) fn is_running(&self, index: u32) -> Result<bool> {
        let [_, _, flags] = self.ask(libc::RTM_GETLINK, 0, &[link(index, 0)])?;
        Ok(flags & libc::IFF_RUNNING != 0)
    }

    /// Makes `port` a port of `bridge` and of no other, and tells the bridge that `mac` is behind it.
    pub(super) fn attach(&self, port: u32, bridge: u32, mac: [u8; 6]) -> Result<()> {
        self.change(libc::RTM_SETLINK, 0, &[link(port, 0), attribute(libc::IFLA_MASTER, &bridge.to_ne_bytes())])?;
        let entry = neighbour(libc::AF_BRIDGE, port, libc::NUD_NOARP, libc::NTF_MASTER);
        let flags = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
        self.change(libc::RTM_NEWNEIGH, flags, &[entry, attribute(libc::NDA_LLADDR, &mac)])
    }

    pub(super) fn add_address(&self, index: u32, address: Ipv4Addr, prefix_len: u8) -> Result<()> {
        let head = [[libc::AF_INET as u8, prefix_len, 0, 0], index.to_ne_bytes()].concat();
        let broadcast = Ipv4Addr::from_bits(address.to_bits() | u32::MAX >> prefix_len);
        let addresses = [(libc::IFA_LOCAL, address), (libc::IFA_BROADCAST, broadcast)];
        let addresses = addresses.map(|(kind, address)| attribute(kind, &address.octets()));
        self.change(libc::RTM_NEWADDR, libc::NLM_F_CREATE, &[head, addresses.concat()])
    }

    pub(super) fn add_neighbour(&self, index: u32, address: Ipv4Addr, mac: [u8; 6]) -> Result<()> {
        let entry = neighbour(libc::AF_INET, index, libc::NUD_PERMANENT, 0);
        let parts = [entry, attribute(libc::NDA_DST, &address.octets()), attribute(libc::NDA_LLADDR, &mac)];
        self.change(libc::RTM_NEWNEIGH, libc::NLM_F_CREATE, &parts)
    }
}
