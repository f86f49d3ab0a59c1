//! Spares the kernel allocating, zeroing and filling pages for a long batch, by splicing ours into the socket.
//!
//! The kernel refers to those pages until the packets have been read, and does not say when that is. So a buffer is
//! written again only once the engine knows that its packets have arrived, and only for the same peer, who might have
//! lied. Any other buffer is given fresh pages first, and the kernel keeps the old ones.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use ferroce_engine::{Delivery, Origin};
use socket2::Socket;

use super::batch::Batch;
use super::splice::{BUFFERS, Splicer};
use super::sys::{self, Outgoing};

/// A shorter batch does not earn the two more system calls.
const LEAST_BYTES: usize = 32 << 10;
/// After this long a buffer is no longer kept for its peer.
const STALE: Duration = Duration::from_millis(100);
/// One batch in so many goes the other way, to be timed against the one before it.
const TRIAL_INTERVAL: u32 = 32;
/// Splicing has to be this much quicker, since its reader then finds nothing in a cache.
const HANDICAP: f32 = 1.15;
/// The most trials that a way can be ahead by.
const MOST_LEAD: i8 = 4;

/// Asks the engine about the packets from an origin, up to a PSN.
pub(crate) trait Ask: Fn(Origin, u32) -> Delivery {}
impl<F: Fn(Origin, u32) -> Delivery> Ask for F {}

/// A buffer that the kernel may still refer to.
struct Loan {
    buffer: usize,
    peer: (IpAddr, u8),
    origin: Origin,
    last_psn: u32,
    since: Instant,
}

#[derive(Default)]
struct Loans {
    /// Oldest first.
    loans: ArrayVec<Loan, BUFFERS>,
}

/// The buffer for a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Grant {
    buffer: usize,
    needs_fresh_pages: bool,
}

impl Loans {
    fn lend(
        &mut self,
        peer: (IpAddr, u8),
        origin: Origin,
        last_psn: u32,
        now: Instant,
        ask: &impl Ask,
    ) -> Option<Grant> {
        let has = |loan: &Loan, delivery| ask(loan.origin, loan.last_psn) == delivery;
        let grant = match self.loans.iter().position(|loan| loan.peer == peer && has(loan, Delivery::Arrived)) {
            Some(place) => Grant { buffer: self.loans.remove(place).buffer, needs_fresh_pages: false },
            None if !self.loans.is_full() => Grant { buffer: self.loans.len(), needs_fresh_pages: false },
            None => {
                let is_given_up = |loan: &Loan| now - loan.since > STALE || has(loan, Delivery::Unknowable);
                let place = self.loans.iter().position(is_given_up)?;
                Grant { buffer: self.loans.remove(place).buffer, needs_fresh_pages: true }
            }
        };
        self.loans.push(Loan { buffer: grant.buffer, peer, origin, last_psn, since: now });
        Some(grant)
    }
}

/// Which way is quicker depends on the kernel, the interface, and whether the two ends share a cache. So it is measured.
#[derive(Default)]
struct Contest {
    /// By how many trials splicing is ahead.
    lead: i8,
    batches: u32,
    /// Whether the last batch was spliced, and its time for a byte.
    last: (bool, f32),
}

impl Contest {
    fn should_splice(&mut self) -> bool {
        self.batches = self.batches.wrapping_add(1);
        (self.lead > 0) != self.is_trial()
    }

    fn is_trial(&self) -> bool {
        self.batches.is_multiple_of(TRIAL_INTERVAL)
    }

    /// Whether this batch is a trial, or the one that a trial is timed against.
    fn is_timed(&self) -> bool {
        self.batches.wrapping_add(1) % TRIAL_INTERVAL <= 1
    }

    fn record(&mut self, was_spliced: bool, cost: f32) {
        let cost = if was_spliced { cost * HANDICAP } else { cost };
        let (other_was_spliced, other_cost) = std::mem::replace(&mut self.last, (was_spliced, cost));
        if self.is_trial() && was_spliced != other_was_spliced {
            let won = if was_spliced == (cost < other_cost) { 1 } else { -1 };
            self.lead = (self.lead + won).clamp(-MOST_LEAD, MOST_LEAD);
        }
    }
}

#[derive(Default)]
pub(super) struct ZeroCopy {
    splicer: Option<Splicer>,
    /// The system has refused something that it takes.
    is_off: bool,
    loans: Loans,
    contest: Contest,
    /// Where the batch starts that is to be timed, and its buffer if it is to be spliced.
    plan: Option<(usize, Option<Grant>)>,
}

impl ZeroCopy {
    pub(super) fn plan(&mut self, batch: &Batch, ask: &impl Ask) {
        // The receiving socket has no lock to keep others out of a datagram that is half sent.
        let is_fit = !self.is_off && batch.source.is_some() && batch.len() >= LEAST_BYTES && !batch.is_split;
        let Some(origin) = batch.origin.filter(|_| is_fit) else { return };
        let lend =
            || self.loans.lend((batch.route.destination, batch.slot), origin, batch.last_psn, Instant::now(), ask);
        let grant = self.contest.should_splice().then(lend).flatten();
        // A buffer that is granted counts as having had its fresh pages, whatever becomes of the batch.
        let prepare = |grant: Grant| {
            let splicer = match &mut self.splicer {
                Some(splicer) => splicer,
                none => none.insert(Splicer::new()?),
            };
            if grant.needs_fresh_pages { splicer.renew(grant.buffer) } else { Ok(()) }
        };
        match grant.map_or(Ok(()), prepare) {
            // It can share a system call with the other batches.
            Ok(()) if grant.is_none() && !self.contest.is_timed() => {}
            Ok(()) => self.plan = Some((batch.start, grant)),
            Err(_) => self.turn_off(),
        }
    }

    #[inline]
    pub(super) fn is_planned_for(&self, batch: &Batch) -> bool {
        self.plan.is_some_and(|(start, _)| start == batch.start)
    }

    /// Sends the batch that was planned for, as [`sys::send`] would.
    pub(super) fn send(&mut self, socket: &Socket, datagram: &Outgoing<'_>) -> io::Result<usize> {
        let (started, grant) = (Instant::now(), self.plan.take().and_then(|(_, grant)| grant));
        let splicer = grant.zip(self.splicer.as_mut());
        let was_spliced = match splicer {
            Some((grant, splicer)) => {
                sys::send_head(socket, datagram)?;
                splicer.send(socket, grant.buffer, datagram.bytes).inspect_err(|_| self.turn_off()).is_ok()
            }
            None => false,
        };
        if !was_spliced {
            // This also finishes a datagram of which only the head was sent.
            sys::send(socket, std::slice::from_ref(datagram))?;
        }
        self.contest.record(was_spliced, started.elapsed().as_secs_f32() / datagram.bytes.len() as f32);
        Ok(1)
    }

    #[cold]
    fn turn_off(&mut self) {
        *self = Self { is_off: true, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const PEER: (IpAddr, u8) = (IpAddr::V4(Ipv4Addr::LOCALHOST), 1);

    /// Every buffer is lent to `PEER`, with its index for a PSN.
    fn all_lent(now: Instant) -> Loans {
        let mut loans = Loans::default();
        for buffer in 0..BUFFERS {
            let grant = loans.lend(PEER, Origin::default(), buffer as u32, now, &|_, _| Delivery::Pending);
            assert_eq!(grant, Some(Grant { buffer, needs_fresh_pages: false }));
        }
        loans
    }

    #[test]
    fn pages_are_written_again_only_for_the_peer_that_has_read_them() {
        let now = Instant::now();
        let next = |peer, later, third| {
            let ask = |_, psn| if psn == 3 { third } else { Delivery::Pending };
            let grant = all_lent(now).lend(peer, Origin::default(), 99, now + later, &ask)?;
            Some((grant.buffer, grant.needs_fresh_pages))
        };
        let (other, soon, late) = ((PEER.0, 2), Duration::ZERO, 2 * STALE);
        assert_eq!(next(PEER, soon, Delivery::Pending), None);
        assert_eq!(next(PEER, soon, Delivery::Arrived), Some((3, false)));
        assert_eq!(next(PEER, soon, Delivery::Unknowable), Some((3, true)));
        assert_eq!(next(PEER, late, Delivery::Pending), Some((0, true)));
        assert_eq!(next(other, soon, Delivery::Arrived), None);
        assert_eq!(next(other, late, Delivery::Arrived), Some((0, true)));
    }

    #[test]
    fn the_quicker_way_takes_over() {
        let mut contest = Contest::default();
        let mut spliced_of_320 = |cost_of_splicing| {
            let mut send = || {
                let splices = contest.should_splice();
                contest.record(splices, if splices { cost_of_splicing } else { 1.0 });
                splices
            };
            (0..640).filter(|&batch| send() && batch >= 320).count()
        };
        assert_eq!([0.8, 0.95, 0.8].map(&mut spliced_of_320), [310, 10, 310]);
    }
}
