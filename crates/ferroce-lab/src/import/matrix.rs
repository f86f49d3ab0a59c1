//! htsim's connection matrices: flows that start at a time, or when others end.

use std::collections::HashMap;
use std::time::Duration;

use super::lines::{Line, Problem, Words, number};
use crate::error::{printable, suggest};
use crate::limits;
use crate::workload::{FlowList, ListedFlow, Start, Trigger};

const FLOW_KEYS: [&str; 8] =
    ["start", "size", "id", "trigger", "send_done_trigger", "recv_done_trigger", "prio", "msg"];
const TRIGGER_KEYS: [&str; 5] = ["id", "oneshot", "multishot", "barrier", "count"];
const FIRST_WORDS: [&str; 5] = ["nodes", "connections", "triggers", "failures", "trigger"];

#[derive(Default)]
struct Matrix<'a> {
    flows: Vec<ListedFlow>,
    flow_lines: usize,
    /// Each trigger's place in `triggers`, by its number in the file.
    places: HashMap<u64, usize>,
    /// Its number, the first line that names it, and its definition.
    triggers: Vec<(u64, Line<'a>, Option<Trigger>)>,
    /// The flow that carries the messages of each `id`.
    connections: HashMap<u64, usize>,
}

fn known(line: &Line, word: &str, valid: &[&'static str]) -> Result<&'static str, Problem> {
    let unknown = || line.problem(format!("unknown word \"{}\"; {}", printable(word), suggest(word, "words", valid)));
    valid.iter().copied().find(|key| key.eq_ignore_ascii_case(word)).ok_or_else(unknown)
}

pub(super) fn read(lines: &[Line]) -> Result<FlowList, Problem> {
    let (mut matrix, mut header) = (Matrix::default(), HashMap::new());
    for line in lines {
        let mut words = line.words();
        let first = words.next().unwrap_or_default();
        if let Some((from, to)) = first.split_once("->") {
            let ends = from.parse().ok().zip(to.parse().ok());
            let ends = ends.ok_or_else(|| {
                line.problem(format!("expected two hosts as in 0->13, found \"{}\"", printable(first)))
            })?;
            matrix.add_flow(line, ends, words)?;
        } else if first.eq_ignore_ascii_case("failure") {
            return Err(line.problem("a failure belongs in the scenario: write an [[event]] with up = false"));
        } else {
            match known(line, first, &FIRST_WORDS)? {
                "trigger" => matrix.add_trigger(line, words)?,
                key => {
                    line.columns(&[first, "NUMBER"])?;
                    header.insert(key, (words.integer("a count", 0..=1 << 30)?, line));
                }
            }
        }
    }
    let defined = matrix.triggers.iter().filter(|(.., trigger)| trigger.is_some()).count();
    for (key, found) in [("connections", matrix.flow_lines), ("triggers", defined)] {
        if let Some((count, line)) = header.get(key) {
            line.ensure(*count == found, || format!("this announces {count} {key}, but the file has {found}"))?;
        }
    }
    lines[0]
        .ensure(!matrix.flows.is_empty(), || "the file has no connection, such as \"0->1 start 0 size 1000\"".into())?;
    let triggers = matrix.triggers.into_iter().map(|(id, line, trigger)| {
        trigger
            .ok_or_else(|| line.problem(format!("no line defines trigger {id}, such as \"trigger id {id} oneshot\"")))
    });
    let list = FlowList { flows: matrix.flows, triggers: triggers.collect::<Result<_, _>>()? };
    match list.never_started() {
        Some(flow) => Err(Problem { line: flow.line, cause: "this flow's trigger never fires for it".into() }),
        None => Ok(list),
    }
}

impl<'a> Matrix<'a> {
    fn trigger(&mut self, line: &Line<'a>, words: &mut Words) -> Result<usize, Problem> {
        let id = words.whole("a trigger's number", 1..=u32::MAX.into())?;
        Ok(*self.places.entry(id).or_insert_with(|| {
            self.triggers.push((id, *line, None));
            self.triggers.len() - 1
        }))
    }

    fn add_flow(&mut self, line: &Line<'a>, (from, to): (usize, usize), mut words: Words) -> Result<(), Problem> {
        let (mut flow, mut seen, mut id) = (ListedFlow::new(line.number, from, to, 0), Vec::new(), 0);
        while let Some(word) = words.next() {
            // `msg` may have a number, which only names the message.
            if seen.last() == Some(&"msg") && number(word).is_some() {
                continue;
            }
            let key = known(line, word, &FLOW_KEYS)?;
            line.ensure(!seen.contains(&key), || format!("{key} is given twice"))?;
            seen.push(key);
            match key {
                "start" => {
                    flow.start = Start::At(Duration::from_nanos(
                        (words.read("a start in picoseconds", number)? / 1e3).round() as u64,
                    ))
                }
                "trigger" => flow.start = Start::Trigger(self.trigger(line, &mut words)?),
                "size" => flow.size = words.whole("a size in bytes", 1..=limits::FLOW_BYTES)?,
                "send_done_trigger" => flow.fires.completed = Some(self.trigger(line, &mut words)?),
                "recv_done_trigger" => flow.fires.delivered = Some(self.trigger(line, &mut words)?),
                "id" => id = words.whole("a flow's number", 1..=u32::MAX.into())?,
                "prio" => _ = words.read("a priority", number)?,
                _ => {}
            }
        }
        line.ensure(seen.contains(&"size"), || "the flow has no size".into())?;
        line.ensure(seen.contains(&"start") != seen.contains(&"trigger"), || {
            "a flow needs a start or a trigger, and not both".into()
        })?;
        self.flow_lines += 1;
        if seen.contains(&"msg") {
            line.ensure(flow.size <= limits::MESSAGE_BYTES, || "a message has at most 1 GiB".into())?;
            flow.message = Some(flow.size);
            let place = *self.connections.entry(id).or_insert(self.flows.len());
            if let Some(first) = self.flows.get_mut(place) {
                let alike = ListedFlow { line: first.line, size: first.size, ..flow } == *first
                    && flow.fires == Default::default();
                line.ensure(alike, || {
                    format!(
                        "the messages of one connection must all be like line {}'s, and fire no trigger",
                        first.line
                    )
                })?;
                first.size += flow.size;
                return Ok(());
            }
        }
        self.flows.push(flow);
        Ok(())
    }

    fn add_trigger(&mut self, line: &Line<'a>, mut words: Words) -> Result<(), Problem> {
        let (mut place, mut kind, mut count) = (None, None, None);
        while let Some(word) = words.next() {
            match known(line, word, &TRIGGER_KEYS)? {
                "id" => place = Some(self.trigger(line, &mut words)?),
                "count" => count = Some(words.whole("a count", 1..=u32::MAX.into())?),
                key => line.ensure(kind.replace(key).is_none(), || "a trigger has one kind".into())?,
            }
        }
        let trigger = match (kind, count) {
            (Some("oneshot"), _) => Some(Trigger::AllAfter(1)),
            (Some("multishot"), _) => Some(Trigger::OneEach),
            (Some(_), count) => count.map(Trigger::AllAfter),
            (None, _) => None,
        };
        let Some((place, trigger)) = place.zip(trigger) else {
            return Err(line.problem("expected \"trigger id N\" with oneshot, multishot, or \"barrier count N\""));
        };
        let (id, _, definition) = &mut self.triggers[place];
        line.ensure(definition.replace(trigger).is_none(), || format!("trigger {id} is defined twice"))
    }
}
