//! Errors and settings in logs: those that known-lines.tsv lists, and the errors that it does not.

use std::sync::LazyLock;

use regex::Regex;

use super::patterns::{Patterns, regex};
use super::sheet::Sheet;
use crate::facts::Clue;

/// The first errors are the ones that matter; the rest mostly follow from them.
const MAX_UNREAD: usize = 5;

enum Meaning {
    /// A clue, and what it mentions if the row fixes that.
    Clue(Clue, Option<&'static str>),
    Echo,
    Harmless,
    Probing,
}

static KNOWN: LazyLock<Patterns<Meaning>> = LazyLock::new(|| {
    Patterns::new(include_str!("known-lines.tsv").lines().filter(|row| !row.starts_with('#')).map(row))
});

static ERROR: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        r"\b(?:error|failed|failure|fatal|cannot|can't|couldn't|could not|unable to|timed out|aborted|denied|refused)\b",
        r"|\b(?:segmentation fault|segfault|core dumped|panicked|caught signal|call trace|NCCL WARN|UCX WARN)\b",
        r"|<warn>|^[EF]\d{4,8} \d\d:|(?-i:[a-z](?:Error|Exception):|_(?:ERR|ERROR)\b)",
    ))
});

/// People write of errors too, around the output that shows them.
static PROSE: LazyLock<Regex> = LazyLock::new(|| regex(r"(?:^| )(?:(?-i:I)(?:'m|'ve)?|my|our) [a-z]|\?$"));

fn row(row: &'static str) -> (&'static str, Meaning) {
    let [meaning, _, pattern] = row.split('\t').collect::<Vec<_>>()[..] else { panic!("{row:?} lacks a column") };
    let (name, mention) = meaning.split_once('=').map_or((meaning, None), |(name, mention)| (name, Some(mention)));
    let meaning = match name {
        "echo" => Meaning::Echo,
        "probing" => Meaning::Probing,
        "harmless" => Meaning::Harmless,
        _ => Meaning::Clue(Clue::named(name).expect("each row names a clue"), mention),
    };
    (pattern, meaning)
}

pub(super) fn is_known(line: &str) -> bool {
    KNOWN.is_match(line)
}

/// Notes what `line` means. A command is not an error, whatever words it has.
pub(super) fn scan(line: &str, is_command: bool, sheet: &mut Sheet) {
    let (mut understood, mut echo) = (is_command, false);
    let matches: Vec<_> = KNOWN.find(line).collect();
    let probing = matches.iter().any(|(_, meaning)| matches!(meaning, Meaning::Probing));
    for (found, meaning) in matches {
        match meaning {
            Meaning::Clue(clue, _) if probing && !clue.is_setting() => {}
            Meaning::Clue(clue, fixed) => {
                let mention = fixed.or_else(|| found.iter().skip(1).flatten().next().map(|name| name.as_str()));
                sheet.look_at(line, &found);
                sheet.clue(*clue, mention);
                understood |= !clue.is_setting();
            }
            Meaning::Echo => echo = true,
            Meaning::Harmless | Meaning::Probing => understood = true,
        }
    }
    if !understood && let Some(found) = ERROR.captures(line).filter(|_| !PROSE.is_match(line)) {
        sheet.look_at(line, &found);
        let lines = if echo { &mut sheet.secondary_errors } else { &mut sheet.facts.unread_errors };
        // Every rank reports the same error, with its own numbers.
        let words = |line: &str| line.replace(|c: char| c.is_ascii_digit(), "");
        if lines.len() < MAX_UNREAD && !lines.iter().any(|known| words(known) == words(&sheet.line)) {
            lines.push(sheet.line.clone());
        }
    }
}
