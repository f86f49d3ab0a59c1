//! The lines of a paste that a finding can point to.

use super::{Clue, Facts};

/// A log repeats an error for every rank and address, and a few of those are enough.
const MAX_SUBJECTS: usize = 64;

/// What a line shows.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Clue(Clue),
    Counter,
    GidIndex,
    Guid,
    Memlock,
    PcieLink,
    Pfc,
    Subnet,
    TrafficClass,
}

impl Topic {
    /// Its key in a snapshot.
    fn key(self) -> String {
        match self {
            Self::Clue(clue) => return clue.name(),
            Self::Counter => "counter",
            Self::GidIndex => "gid_index",
            Self::Guid => "guid",
            Self::Memlock => "memlock",
            Self::PcieLink => "pcie_link",
            Self::Pfc => "pfc",
            Self::Subnet => "subnet",
            Self::TrafficClass => "traffic_class",
        }
        .to_owned()
    }
}

impl Facts {
    /// Keeps `line`. Of an error the first line counts, and of a value the last, as the value itself does.
    pub(crate) fn set_quote(&mut self, topic: Topic, subject: &str, line: &str) {
        let lines = self.quotes.entry(topic.key()).or_default();
        let room =
            if lines.contains_key(subject) { !matches!(topic, Topic::Clue(_)) } else { lines.len() < MAX_SUBJECTS };
        if room {
            lines.insert(subject.to_owned(), line.to_owned());
        }
    }

    pub(crate) fn quote(&self, topic: Topic, subject: &str) -> Option<&String> {
        self.quotes.get(&topic.key())?.get(subject)
    }

    /// The first few lines that show `clue`.
    pub(crate) fn lines_with(&self, clue: Clue) -> impl Iterator<Item = &String> {
        self.quotes.get(&clue.name()).into_iter().flat_map(|lines| lines.values()).take(2)
    }
}
