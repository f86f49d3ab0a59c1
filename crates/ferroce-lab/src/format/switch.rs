//! `[switch]`

use std::time::Duration;

use ferroce_sim::{Ecn, Pfc, Routing, SwitchSpec, Threshold, Topology};

use super::field::Field;
use super::tree::{Result, Value};
use crate::limits;
use crate::scale::Scale;
use crate::spec::TransportSpec;

/// A buffer or a pause threshold must hold the largest frame, or nothing ever passes.
const LEAST_BUFFER: u64 = 8_000;
/// What a packet with an RDMA header has beside its payload, from the Ethernet header to the check sequence.
const HEADERS: u64 = 78;

pub(super) fn read(table: &Field, topology: &Topology, transport: &TransportSpec) -> Result<SwitchSpec> {
    let [buffer, ingress_limit, queue_limit, ecn, pfc, ack_priority, trim, routing, reroute] = table.table([
        "buffer",
        "ingress_limit",
        "queue_limit",
        "ecn",
        "pfc",
        "ack_priority",
        "trim",
        "routing",
        "reroute",
    ])?;
    let mut switch = SwitchSpec::default();
    switch.trim = trim.switch(false)?;
    switch.buffer = buffer.size(LEAST_BUFFER..=limits::BUFFER_BYTES)?.or(32 << 20);
    switch.ingress_limit = ingress_limit.size(LEAST_BUFFER..=limits::BUFFER_BYTES)?.optional();
    switch.queue_limit = threshold(&queue_limit)?;
    switch.ack_priority = ack_priority.switch(switch.trim)?;
    let mut marking = Ecn::new(5_000, 200_000, 0.01);
    if switch.trim {
        // As in uet-htsim: a queue holds a round trip's packets, and marks from a fifth to four fifths of that.
        let (frame, rate) = (u64::from(transport.mtu.bytes()) + HEADERS, topology.host_link_rate());
        let packets =
            (topology.base_rtt(frame).as_nanos() * u128::from(rate)).div_ceil(8_000_000_000 * u128::from(frame)) as u64;
        marking = Ecn::new(packets.div_ceil(5) * frame, (4 * packets).div_ceil(5) * frame, 1.0);
        marking.last_hop = !transport.transport.feedback().credits;
        switch.queue_limit.get_or_insert(Threshold::Static((packets * frame).max(LEAST_BUFFER)));
        let chosen = [queue_limit, ecn.peek("kmin"), ecn.peek("kmax")].iter().any(Field::is_given);
        switch.full_rate = (!chosen).then_some(rate);
    }
    switch.ecn = read_ecn(&ecn, marking)?;
    switch.pfc = read_pfc(&pfc, !switch.trim)?;
    if routing.choice(&["ecmp", "adaptive"])?.or("ecmp") == "adaptive" {
        switch.routing = Routing::Adaptive;
    }
    switch.reroute = match reroute.value() {
        Some(Value::Switch(false)) => None,
        None | Some(Value::Switch(true)) => Some(Duration::from_millis(1)),
        Some(_) => reroute.time()?.optional(),
    };
    Ok(switch)
}

fn read_ecn(table: &Field, mut ecn: Ecn) -> Result<Option<Ecn>> {
    let Some([kmin, kmax, pmax, last_hop]) = table.feature(true, ["kmin", "kmax", "pmax", "last_hop"])? else {
        return Ok(None);
    };
    kmin.size(0..=limits::BUFFER_BYTES)?.set(&mut ecn.kmin);
    kmax.size(0..=limits::BUFFER_BYTES)?.set(&mut ecn.kmax);
    kmin.ensure(ecn.kmin <= ecn.kmax, || {
        format!("{} is above kmax, {}", Scale::BYTES.write(ecn.kmin), Scale::BYTES.write(ecn.kmax))
    })?;
    pmax.fraction()?.set(&mut ecn.pmax);
    ecn.last_hop = last_hop.switch(ecn.last_hop)?;
    Ok(Some(ecn))
}

fn read_pfc(table: &Field, default: bool) -> Result<Option<Pfc>> {
    let Some([pause, resume_offset, headroom]) = table.feature(default, ["threshold", "resume_offset", "headroom"])?
    else {
        return Ok(None);
    };
    let mut pfc = Pfc::new(threshold(&pause)?.unwrap_or(Threshold::Dynamic(0.125)));
    pfc.resume_offset = resume_offset.size(0..=limits::BUFFER_BYTES)?.or(3_000);
    pfc.headroom = headroom.size(0..=limits::BUFFER_BYTES)?.optional();
    Ok(Some(pfc))
}

/// A size, or a percentage of the buffer that is free.
fn threshold(key: &Field) -> Result<Option<Threshold>> {
    let what = "a size from 8KB to 1GB, such as \"200KB\", or a share of the free buffer, such as \"12.5%\"";
    let parse = |text: &str| match ferroce_units::parse_size(text) {
        Ok(bytes) => (LEAST_BUFFER..=limits::BUFFER_BYTES).contains(&bytes).then_some(Threshold::Static(bytes)),
        Err(_) => ferroce_units::parse_fraction(text)
            .ok()
            .filter(|&share| share > 0.0 && share <= 100.0)
            .map(Threshold::Dynamic),
    };
    Ok(key.read(what, parse)?.optional())
}
