//! `[[event]]`

use std::time::Duration;

use ferroce_sim::{LinkEvent, Node, Topology};

use super::field::Field;
use super::names::{linked_ends, parse_node};
use super::tree::{Result, Value};
use crate::limits;

pub(super) fn read(tables: &Field, topology: &Topology, duration: Option<Duration>) -> Result<Vec<LinkEvent>> {
    let mut events = Vec::new();
    for table in tables.items() {
        let [at_key, link, switch, up_key, rate, loss, one_way] =
            table.table(["at", "link", "switch", "up", "rate", "loss", "one_way"])?;
        let at = at_key.time()?.required()?;
        at_key.ensure(duration.is_none_or(|end| at < end), || "must be less than duration".into())?;
        let up = up_key.is_given().then(|| up_key.switch(true)).transpose()?;
        let (rate, loss) = (rate.rate()?.optional(), loss.fraction()?.optional());
        table.ensure(up.is_some() || rate.is_some() || loss.is_some(), || {
            "changes nothing; give up, rate or loss".into()
        })?;
        one_way.ensure(!one_way.switch(false)? || up.is_none(), || {
            "a link fails in both directions; for one, use loss = \"100%\"".into()
        })?;
        let (links, switches) = (link.items(), switch.items());
        table.ensure(links.len() + switches.len() > 0, || {
            "needs a link such as \"h0-s0\", or a switch such as \"s0\"".into()
        })?;
        table.ensure(events.len() + links.len() + switches.len() <= limits::EVENTS, || {
            format!("the limit is {} events, with one for each link or switch", limits::EVENTS)
        })?;
        let of_links = links.iter().map(|name| link_event(name, at, topology));
        for event in of_links.chain(switches.iter().map(|name| switch_event(name, at, topology))) {
            let mut event = event?;
            (event.up, event.rate, event.loss, event.one_way) = (up, rate, loss, one_way.switch(false)?);
            events.push(event);
        }
    }
    Ok(events)
}

fn link_event(key: &Field, at: Duration, topology: &Topology) -> Result<LinkEvent> {
    let Some(Value::Text(name)) = key.value() else { return Err(key.expected("a link such as \"h0-s0\"")) };
    let [node, peer] = linked_ends(name, topology).map_err(|problem| key.fault(problem))?;
    Ok(LinkEvent::between(at, node, peer))
}

fn switch_event(key: &Field, at: Duration, topology: &Topology) -> Result<LinkEvent> {
    let what = format!("a switch from \"s0\" to \"s{}\"", topology.switches() - 1);
    let node: Node = key.read(&what, |name| parse_node(name, 0, topology.switches()))?.required()?;
    let linked = topology.links().any(|(first, second, _)| first == node || second == node);
    key.ensure(linked, || format!("{node} has no links"))?;
    Ok(LinkEvent::around(at, node))
}
