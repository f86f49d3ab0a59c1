//! How far a scenario has got, on standard error: a bar on a terminal, and elsewhere a line now and then.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output;

const STEPS: u64 = 10_000;
const FIRST_LINE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Progress(ProgressBar);

impl Progress {
    /// Tells what part of the runs is done, from 0 to 1.
    pub(super) fn running(&self, part: f64) {
        self.0.set_position((part * STEPS as f64) as u64);
    }

    pub(super) fn start_running(&self) {
        self.0.set_message("simulating");
    }
}

/// Shows that `work` goes on from its start, also while it tells nothing: checking a thousand runs takes a while.
pub(super) fn show<T>(work: impl FnOnce(&Progress) -> T) -> T {
    let style = ProgressStyle::with_template("{msg:10} {bar:40.cyan/black.bright} {percent_precise:>7}% {elapsed}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("━╸─");
    let bar = ProgressBar::new(STEPS).with_style(style).with_message("checking").with_finish(ProgressFinish::AndClear);
    if io::stderr().is_terminal() {
        bar.enable_steady_tick(Duration::from_millis(200));
        return work(&Progress(bar));
    }
    thread::scope(|scope| {
        let ((_working, over), watched) = (mpsc::channel::<()>(), bar.clone());
        scope.spawn(move || {
            let mut pause = FIRST_LINE;
            while over.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let (part, seconds) = (watched.position() as f64 / STEPS as f64, watched.elapsed().as_secs());
                output::tell(format_args!("{}, {:.1}% done after {seconds} s", watched.message(), 100.0 * part));
                pause = (2 * pause).min(LONGEST_PAUSE);
            }
        });
        work(&Progress(bar))
    })
}
