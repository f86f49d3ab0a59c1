//! Whether the background thread spins for the next packet before it sleeps.
//!
//! Waking it costs the sender several microseconds, which in a stream is paid for every message.
//! But on few cores the spinning may keep the program, or the very sender, from running. So it is
//! done only for a passive program, and ever more seldom while it catches nothing.

use std::time::Duration;

use ferroce_engine::Time;

const LINGER: Duration = Duration::from_micros(50);

/// The most occasions to spin that are skipped after spinning has caught nothing.
const MAX_PAUSE: u32 = 255;

#[derive(Default)]
pub(super) struct Linger {
    /// Whether there has been work since the last such occasion.
    after_work: bool,
    until: Option<Time>,
    /// How many occasions are still to be skipped, and how many were after the last failure.
    skip: u32,
    pause: u32,
}

impl Linger {
    /// Takes the outcome of a round of work, and tells whether to spin for another.
    pub(super) fn goes_on(&mut self, now: Time, worked: bool, is_passive: bool) -> bool {
        let is_chance = std::mem::replace(&mut self.after_work, worked) && !worked && is_passive;
        match self.until {
            Some(_) if worked => (self.until, self.pause) = (None, self.pause / 2),
            Some(until) if now >= until || !is_passive => {
                self.pause = MAX_PAUSE.min(self.pause * 2 + 1);
                (self.until, self.skip) = (None, self.pause);
            }
            None if is_chance && self.skip > 0 => self.skip -= 1,
            None if is_chance => self.until = Some(now + LINGER),
            _ => {}
        }
        self.until.is_some() || worked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 packets, `gap` microseconds apart, are followed by spinning.
    fn spins(gap: u64, is_passive: bool) -> usize {
        let mut linger = Linger::default();
        let mut is_followed = |start: u64| {
            let mut round = |micros: u64, worked| linger.goes_on(Time((start + micros) * 1000), worked, is_passive);
            round(0, true);
            (1..gap).take_while(|&micros| round(micros, false)).count() > 0
        };
        (0..1000).filter(|packet| is_followed(packet * gap)).count()
    }

    #[test]
    fn it_spins_only_where_that_catches_packets() {
        assert_eq!(spins(20, true), 1000);
        assert_eq!(spins(20, false), 0);
        assert_eq!(spins(200, true), 10);
    }
}
