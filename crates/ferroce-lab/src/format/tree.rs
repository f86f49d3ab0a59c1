//! A scenario file as a tree in which every value knows its line, and the overlays of cases and sweeps.

use std::fmt;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::printable;

/// The line of what is not in the file, but was set beside it.
pub(crate) const SETTING: usize = 0;

/// What is wrong, and where.
#[derive(Debug, PartialEq)]
pub(crate) struct FormatError {
    pub(crate) line: usize,
    pub(crate) message: String,
}

pub(crate) type Result<T, E = FormatError> = std::result::Result<T, E>;

#[derive(Clone)]
pub(super) struct Node {
    pub(super) line: usize,
    pub(super) value: Value,
}

#[derive(Clone)]
pub(super) enum Value {
    Text(String),
    /// In decimal. Its meaning, and so its type, depends on the key.
    Number(String),
    Switch(bool),
    Date,
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(f, "\"{}\"", printable(text)),
            Self::Number(number) => f.write_str(&printable(number)),
            Self::Switch(on) => on.fmt(f),
            Self::Date => f.write_str("a date"),
            Self::List(_) => f.write_str("a list"),
            Self::Table(_) => f.write_str("a table"),
        }
    }
}

/// Where each line starts.
struct Lines(Vec<usize>);

impl Lines {
    fn at(&self, offset: usize) -> usize {
        self.0.partition_point(|&start| start <= offset)
    }

    fn table(&self, table: &DeTable<'_>) -> Value {
        let entry = |(key, value): (&Spanned<_>, &Spanned<DeValue<'_>>)| {
            (
                String::from(&**Spanned::<std::borrow::Cow<str>>::get_ref(key)),
                self.node(key.span().start, value.get_ref()),
            )
        };
        Value::Table(table.iter().map(entry).collect())
    }

    fn node(&self, offset: usize, value: &DeValue<'_>) -> Node {
        let value = match value {
            DeValue::String(text) => Value::Text(text.to_string()),
            DeValue::Integer(number) => Value::Number(
                i128::from_str_radix(number.as_str(), number.radix()).map_or(number.to_string(), |n| n.to_string()),
            ),
            DeValue::Float(number) => Value::Number(number.as_str().to_owned()),
            DeValue::Boolean(on) => Value::Switch(*on),
            DeValue::Datetime(_) => Value::Date,
            DeValue::Array(items) => {
                Value::List(items.iter().map(|item| self.node(item.span().start, item.get_ref())).collect())
            }
            DeValue::Table(table) => self.table(table),
        };
        Node { line: self.at(offset), value }
    }
}

/// The likely reason why `line` is not TOML, where the parser's own message would not reveal it.
fn hint(line: &str) -> &'static str {
    let code = line.split('#').next().unwrap_or_default();
    let bare = code.split_once('=').is_some_and(|(_, value)| {
        !value.contains(['"', '\'']) && value.contains(|c: char| c.is_alphabetic() || "%/".contains(c))
    });
    let outside_quotes = || code.split(['"', '\'']).step_by(2).flat_map(str::chars);
    if ["```", "~~~"].iter().any(|fence| code.trim_start().starts_with(fence)) {
        "; this is a Markdown fence: remove it and its partner"
    } else if line.contains('\r') {
        "; its lines end in a carriage return alone: save it with LF or CRLF"
    } else if outside_quotes().any(|c| c.is_whitespace() && !c.is_ascii()) {
        "; it has a no-break space or the like: replace those with plain spaces"
    } else if outside_quotes().any(|c| matches!(c, '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')) {
        "; it has an invisible character: type the line again"
    } else if outside_quotes().any(|c| matches!(c, '\u{2018}'..='\u{201f}')) {
        "; it has typographic quotes: replace those with plain ones"
    } else if bare {
        "; text and values with units need quotes, as in \"40Gbps\""
    } else {
        ""
    }
}

impl Node {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let lines = Lines([0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect());
        match DeTable::parse(text) {
            Ok(table) => Ok(Self { line: 1, value: lines.table(table.get_ref()) }),
            Err(error) => {
                let line = lines.at(error.span().map_or(0, |span| span.start));
                let source = text.lines().nth(line - 1).unwrap_or_default();
                let (source, hint) = (source.trim(), hint(source));
                let message = format!("`{}` is not valid TOML: {}{hint}", printable(source), error.message());
                Err(FormatError { line, message })
            }
        }
    }

    pub(super) fn get(&self, key: &str) -> Option<&Node> {
        let Value::Table(entries) = &self.value else { return None };
        entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    pub(super) fn remove(&mut self, key: &str) -> Option<Node> {
        let Value::Table(entries) = &mut self.value else { return None };
        let index = entries.iter().position(|(name, _)| name == key)?;
        Some(entries.remove(index).1)
    }

    /// Turns `[key]` into `[[key]]`.
    pub(super) fn make_list(&mut self, key: &str) {
        let Value::Table(entries) = &mut self.value else { return };
        for (_, node) in entries.iter_mut().filter(|(name, node)| name == key && node.is_table()) {
            node.value = Value::List(vec![node.clone()]);
        }
    }

    /// A table that holds only this value, under `path`.
    pub(super) fn under(self, path: &[String]) -> Self {
        let line = self.line;
        path.iter().rev().fold(self, |node, key| Self { line, value: Value::Table(vec![(key.clone(), node)]) })
    }

    /// Lays `over` on this node, whose key is `path`. Tables merge, and anything else replaces.
    pub(super) fn overlay(&mut self, over: &Node, path: &str) -> Result<()> {
        // The keys of one kind of topology or workload mean nothing to another.
        let other_kind =
            over.get("kind").zip(self.get("kind")).is_some_and(|(new, old)| match (&new.value, &old.value) {
                (Value::Text(new), Value::Text(old)) => canonical(new) != canonical(old),
                _ => true,
            });
        let alone = matches!(&over.value, Value::Table(changes) if changes.len() == 1);
        match (&mut self.value, &over.value) {
            (Value::Table(entries), Value::Table(changes)) if alone || !other_kind => {
                for (key, change) in changes {
                    match entries.iter_mut().find(|(name, _)| name == key) {
                        Some((_, node)) => node.overlay(change, &join(path, key))?,
                        None => entries.push((key.clone(), change.clone())),
                    }
                }
            }
            (Value::List(items), Value::Table(changes)) if items.iter().all(Node::is_table) && !items.is_empty() => {
                let (count, numbered) = (items.len(), changes.iter().any(|(key, _)| key.parse::<usize>().is_ok()));
                if count == 1 && !numbered {
                    return items[0].overlay(over, path);
                }
                for (key, change) in changes {
                    let item = key.parse::<usize>().ok().and_then(|number| items.get_mut(number.checked_sub(1)?));
                    let message =
                        || format!("{}: say which [[{path}]], from {path}.1 to {path}.{count}", join(path, key));
                    item.ok_or_else(|| FormatError { line: change.line, message: message() })?
                        .overlay(change, &join(path, key))?;
                }
            }
            // `true` turns on what the file has already described.
            (Value::Table(_), Value::Switch(true)) if matches!(path, "switch.ecn" | "switch.pfc") => {}
            _ => *self = over.clone(),
        }
        Ok(())
    }

    pub(super) fn is_table(&self) -> bool {
        matches!(self.value, Value::Table(_))
    }
}

/// The one spelling of a name that may be in any letter case, and with `_` or `-`.
pub(super) fn canonical(name: &str) -> String {
    name.trim().to_lowercase().replace('_', "-")
}

/// The dotted name of `key` in the table at `path`.
pub(super) fn join(path: &str, key: &str) -> String {
    if path.is_empty() { printable(key) } else { format!("{path}.{}", printable(key)) }
}
