//! Text as these formats have it: words between spaces, with blank lines and `#` comments anywhere.

use std::ops::RangeInclusive;
use std::str::SplitWhitespace;

use crate::error::printable;

pub(super) struct Problem {
    pub(super) line: usize,
    pub(super) cause: String,
}

#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub(super) number: usize,
    /// Never empty.
    pub(super) text: &'a str,
}

pub(super) fn split(text: &str) -> Vec<Line<'_>> {
    let line =
        |(index, text)| Line { number: index + 1, text: str::split(text, '#').next().unwrap_or_default().trim() };
    text.lines().flat_map(|line| line.split('\r')).enumerate().map(line).filter(|line| !line.text.is_empty()).collect()
}

impl<'a> Line<'a> {
    pub(super) fn problem(&self, cause: impl Into<String>) -> Problem {
        let hint =
            if self.text.contains(['\0', char::REPLACEMENT_CHARACTER]) { "; this is not UTF-8 text" } else { "" };
        Problem { line: self.number, cause: cause.into() + hint }
    }

    pub(super) fn ensure(&self, holds: bool, cause: impl FnOnce() -> String) -> Result<(), Problem> {
        if holds { Ok(()) } else { Err(self.problem(cause())) }
    }

    pub(super) fn words(&self) -> Words<'a> {
        Words { line: *self, rest: self.text.split_whitespace() }
    }

    /// Its words, if it has as many as `form`, which describes them.
    pub(super) fn columns(&self, form: &[&str]) -> Result<Words<'a>, Problem> {
        self.ensure(self.words().count() == form.len(), || {
            format!("expected \"{}\", found \"{}\"", form.join(" "), printable(self.text))
        })?;
        Ok(self.words())
    }
}

pub(super) struct Words<'a> {
    line: Line<'a>,
    rest: SplitWhitespace<'a>,
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        self.rest.next()
    }
}

impl Words<'_> {
    /// Reads the next word with `parse`, whose `None` means that it is not `what`.
    pub(super) fn read<T>(&mut self, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, Problem> {
        let word = self.next().ok_or_else(|| self.line.problem(format!("expected {what} at the end of the line")))?;
        parse(word).ok_or_else(|| self.line.problem(format!("expected {what}, found \"{}\"", printable(word))))
    }

    /// A whole number, also as scripts print one: `2000000.0` or `2e+06`.
    pub(super) fn whole(&mut self, what: &str, range: RangeInclusive<u64>) -> Result<u64, Problem> {
        let parse = |word: &str| number(word).filter(|number| number.fract() == 0.0).map(|number| number as u64);
        match self.read(what, parse)? {
            number if range.contains(&number) => Ok(number),
            number => Err(self.line.problem(format!(
                "expected {what} from {} to {}, found {number}",
                range.start(),
                range.end()
            ))),
        }
    }

    pub(super) fn integer(&mut self, what: &str, range: RangeInclusive<usize>) -> Result<usize, Problem> {
        self.whole(what, *range.start() as u64..=*range.end() as u64).map(|number| number as usize)
    }
}

/// One that is finite, and not negative.
pub(super) fn number(word: &str) -> Option<f64> {
    word.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}
