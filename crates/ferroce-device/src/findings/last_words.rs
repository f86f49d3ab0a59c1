//! What a process is told only if it fails.
//!
//! Correct programs are refused things too: they probe, retry, and wait. Only the end of a process shows whether a
//! refusal mattered. So it is kept here until the program has plainly got past it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::PerProcess;

/// More lines than this would bury the cause.
const MOST_WORDS: usize = 4;

/// How soon a failure must follow a doubtful word, for that to be told.
const DOUBTFUL_FOR: Duration = Duration::from_secs(2);

static WORDS: PerProcess<Mutex<Vec<Word>>> = PerProcess::new();
static TELLER: OnceLock<fn(&[Word])> = OnceLock::new();

/// Spares most callers the lock.
static HAS_FIRM_WORD: AtomicBool = AtomicBool::new(false);
static HAS_TOLD_ERROR: AtomicBool = AtomicBool::new(false);

/// What a kept sentence, a [`Word`], is about. A newer one on a topic replaces the older.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// The C function of this name has failed.
    Call(&'static str),
    /// A connection was refused, has timed out or was cut.
    Connection,
    /// A handshake is not getting on.
    Handshake,
    /// Packets were not let in.
    TurnedAway,
    /// Receives wait on a connection that the peer has ended, on the NIC with this slot.
    Disconnection(u8),
    /// A wait for completions cannot end, on the NIC with this slot.
    Completions(u8),
    /// A peer's process is stopped.
    StoppedPeer,
    /// An empty WRITE got no answer.
    Keepalive,
}

/// One sentence.
#[derive(Clone)]
pub struct Word {
    topic: Topic,
    text: String,
    at: Instant,
    is_doubtful: bool,
    lasts: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Word {
    /// Something that has just happened. `text` is as for [`report`](super::report).
    pub fn new(topic: Topic, text: impl Into<String>) -> Self {
        Self { topic, text: text.into(), at: Instant::now(), is_doubtful: false, lasts: None }
    }

    /// Makes it a word that is told only if the failure follows at once, and nothing else explains that.
    #[must_use]
    pub fn doubtful(self) -> Self {
        Self { is_doubtful: true, ..self }
    }

    /// Makes it one of a state, which holds while `lasts` says so. That is called in signal handlers.
    #[must_use]
    pub fn lasting(self, lasts: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { lasts: Some(Arc::new(lasts)), ..self }
    }

    /// The sentence.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// How long ago it happened. A state has no age.
    pub fn age(&self) -> Option<Duration> {
        self.lasts.is_none().then(|| self.at.elapsed())
    }

    /// Whether it is [doubtful](Self::doubtful).
    pub fn is_doubtful(&self) -> bool {
        self.is_doubtful
    }

    fn holds(&self) -> bool {
        self.lasts.as_ref().is_none_or(|lasts| lasts())
    }
}

/// Names the function that gets the words after each change, one call at a time. Without one, none is kept.
pub fn set_teller(teller: fn(&[Word])) {
    _ = TELLER.set(teller);
}

/// Those of `words` to tell if the process fails now, oldest first. A signal handler may call this.
pub fn to_tell(words: &[Word]) -> impl Iterator<Item = &Word> {
    let firm = || words.iter().filter(|word| !word.is_doubtful && word.holds());
    let is_unexplained = firm().next().is_none() && !HAS_TOLD_ERROR.load(Relaxed);
    let doubtful = words.iter().rfind(|word| word.is_doubtful);
    firm().chain(doubtful.filter(|word| is_unexplained && word.at.elapsed() < DOUBTFUL_FOR))
}

/// Keeps a word. Any thread may call this, also under the device's lock.
#[cold]
pub fn keep(word: Word) {
    change(|words| {
        words.retain(|old| (old.topic, old.is_doubtful) != (word.topic, word.is_doubtful) && old.holds());
        if words.len() == MOST_WORDS {
            words.remove(words.iter().position(|old| old.is_doubtful).unwrap_or(0));
        }
        words.push(word.clone());
        true
    });
    tracing::debug!(target: "ferroce::findings", "kept for a failing end: {}", word.text);
}

/// Makes the words on some topics doubtful, since the program has gone on.
#[inline]
pub fn doubt(is_past: impl Fn(Topic) -> bool) {
    if HAS_FIRM_WORD.load(Relaxed) {
        change(|words| {
            let past = words.iter_mut().filter(|word| !word.is_doubtful && is_past(word.topic));
            past.map(|word| word.is_doubtful = true).count() > 0
        });
    }
}

/// Drops the words on a topic, which are no longer true or have been told.
pub fn forget(topic: Topic) {
    if HAS_FIRM_WORD.load(Relaxed) {
        change(|words| words.extract_if(.., |word| word.topic == topic).count() > 0);
    }
}

pub(super) fn on_error_told() {
    HAS_TOLD_ERROR.store(true, Relaxed);
}

/// `change` returns whether it has changed anything.
#[cold]
fn change(change: impl FnOnce(&mut Vec<Word>) -> bool) {
    let Some(teller) = TELLER.get() else { return };
    let mut words = crate::lock(WORDS.get());
    if change(&mut words) {
        teller(&words);
    }
    HAS_FIRM_WORD.store(words.iter().any(|word| !word.is_doubtful), Relaxed);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(words: &[Word]) -> Vec<&str> {
        to_tell(words).map(Word::text).collect()
    }

    #[test]
    fn a_doubtful_word_is_told_only_while_it_is_fresh_and_nothing_firm_holds() {
        let word = |text| Word::new(Topic::Connection, text);
        let fresh = || Word { at: Instant::now() + 1000 * DOUBTFUL_FOR, ..word("fresh").doubtful() };
        let stale = Word { at: Instant::now() - DOUBTFUL_FOR, ..word("stale").doubtful() };
        assert_eq!(told(&[word("over").lasting(|| false), fresh()]), ["fresh"]);
        assert_eq!(told(&[word("firm"), word("lasting").lasting(|| true), fresh()]), ["firm", "lasting"]);
        assert!(told(&[stale]).is_empty());
    }
}
