//! The path chooser of docs/laboratory.md, as a plug-in.
//!
//! ```text
//! cargo build --release --example chooser_plugin
//! ferroce run --multipath target/release/examples/libchooser_plugin.so,rest=5ms -- ib_write_bw
//! ```

use std::time::Duration;

use ferroce_transport::{Connection, Outcome, PathChooser, Time};

/// Takes the paths in turn, but rests one that has shown trouble.
struct Resting {
    rest: Duration,
    resting_until: Vec<Time>,
    last: usize,
}

impl PathChooser for Resting {
    fn choose(&mut self, now: Time) -> u16 {
        let paths = self.resting_until.len();
        let mut turns = (1..=paths).map(|step| (self.last + step) % paths);
        self.last = turns.find(|&path| self.resting_until[path] <= now).unwrap_or((self.last + 1) % paths);
        self.last as u16
    }

    fn on_outcome(&mut self, now: Time, path: u16, outcome: Outcome) {
        if !outcome.is_good() {
            self.resting_until[usize::from(path)] = now + self.rest;
        }
    }
}

ferroce_transport::export_load_balancing!("resting", |parameters| {
    let rest = parameters.time("rest", Duration::ZERO..=Duration::from_secs(60))?;
    Ok(move |connection: &Connection| Resting {
        rest: rest.unwrap_or(10 * connection.base_rtt),
        resting_until: vec![Time(0); connection.paths.into()],
        last: 0,
    })
});
