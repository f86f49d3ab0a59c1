//! The multipath mode: a reliable stream of packets beneath the requester and the responder.
//!
//! Each direction numbers its requests, responses and NAKs, sprays them over many paths, and repeats those that are
//! trimmed or lost. The other end hands them up in that order. So the layer above sees a link that neither loses nor
//! reorders, and keeps every rule of RC. Only the middle packets of the WRITE or READ in progress are placed as they
//! come: no program can tell, since a message's last packet still comes last.
//!
//! | Module | Holds |
//! |---|---|
//! | [`scoreboard`] | the packets sent, and which of them are lost |
//! | [`send`] | when a packet may leave, on which path, and how it is built again |
//! | [`feedback`] | what SACKs and silence show |
//! | [`inbox`], [`receive`] | the packets that have come, and their way up |
//! | [`credit`] | both ends' count of receiver credits |

mod credit;
mod feedback;
mod inbox;
mod receive;
mod scoreboard;
mod send;

use ferroce_transport::{Connection, PathChooser};
use ferroce_wire::FIRST_SOURCE_PORT;

pub(in crate::roce) use self::credit::Grantor;
use self::credit::{Account, Balance};
use self::inbox::Inbox;
use self::scoreboard::Scoreboard;
use super::Spares;
use crate::roce::{Device, Qp};
use crate::{Route, Time, psn};

/// 2²⁴ over the golden ratio, whose multiples keep far from each other.
const STRIDE: u32 = 0x9e_3779;

pub(super) struct Multipath {
    /// Whether the peer has shown that it is in this mode too.
    is_known: bool,
    /// Until the peer has said where our numbers start, an offer leaves in place of each packet.
    is_agreed: bool,
    /// The time of the latest event, for a NAK that is flushed without one.
    now: Time,
    paths: Paths,
    scoreboard: Scoreboard,
    balance: Balance,
    /// Whether the next packet may exceed the window and the credit, to break a silence.
    is_forced: bool,
    /// Whether an empty packet is to draw a SACK.
    must_probe: bool,
    /// Requests and responses take turns at the window.
    responses_next: bool,
    /// The peer has carried out all request PSNs before this.
    executed: u64,
    inbox: Inbox,
    account: Option<Account>,
}

struct Paths {
    chooser: Option<Box<dyn PathChooser>>,
    count: u16,
    /// Where this QP's ports begin, so that QPs between two hosts differ.
    offset: u16,
    /// SACKs keep to one path, and so to their order, until they seem to be lost.
    for_sacks: u16,
}

impl Paths {
    fn choose(&mut self, now: Time) -> u16 {
        self.chooser.as_mut().map_or(0, |chooser| chooser.choose(now) % self.count)
    }

    fn route(&self, route: &Route, path: u16) -> Route {
        Route { source_port: FIRST_SOURCE_PORT | self.offset.wrapping_add(path), ..*route }
    }
}

impl Multipath {
    pub(super) fn new<M>(device: &mut Device<M>, connection: &Connection) -> Box<Self> {
        let settings = &device.settings;
        let initial_credit = device.grantor.start(&settings.transport, connection);
        let is_agreed = settings.peers_agree && settings.connects_once;
        // Packets of the QP's earlier connections may still come, so each takes numbers far from theirs.
        device.streams = device.streams.wrapping_add(1);
        let drawn = ((connection.seed >> 32) as u32).wrapping_add(device.streams.wrapping_mul(STRIDE));
        let start = if is_agreed { 0 } else { drawn & psn::MASK };
        Box::new(Self {
            is_known: is_agreed,
            is_agreed,
            now: device.now,
            paths: Paths {
                chooser: settings.transport.multipath().map(|algorithm| algorithm.start(connection)),
                count: connection.paths,
                offset: connection.seed as u16,
                for_sacks: 0,
            },
            scoreboard: Scoreboard::new(settings, start),
            balance: Balance::new(initial_credit),
            is_forced: false,
            must_probe: false,
            responses_next: false,
            executed: 0,
            inbox: Inbox::new(start),
            account: initial_credit.map(Account::new),
        })
    }

    pub(super) fn deadline(&self) -> Time {
        self.scoreboard.deadline
    }

    pub(super) fn discard_held(&mut self, spares: &mut Spares) {
        self.inbox.clear(spares);
    }
}

impl Qp {
    #[inline]
    pub(in crate::roce) fn is_multipath(&self) -> bool {
        self.control.as_ref().is_some_and(|control| control.multipath.is_some())
    }

    /// The program has put the QP in the error state, so its memory is read no more.
    pub(in crate::roce) fn abandon_stream(&mut self) {
        self.multipath().into_iter().for_each(|multipath| multipath.scoreboard.clear());
    }

    #[inline]
    fn multipath(&mut self) -> Option<&mut Multipath> {
        self.control.as_mut()?.multipath.as_deref_mut()
    }
}
