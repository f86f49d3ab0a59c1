//! Switches that cut off a packet's payload where they would drop it.

use std::sync::mpsc;

use ferroce_sim::{Ecn, LinkEvent, Node, Threshold};
use ferroce_wire::TRIMMED_DSCP;

use super::*;

const LIMIT: u64 = 20_000;

fn trimming() -> SwitchSpec {
    let mut switches = SwitchSpec::default();
    (switches.trim, switches.pfc, switches.queue_limit) = (true, None, Some(Threshold::Static(LIMIT)));
    switches
}

#[test]
fn every_packet_arrives_whole_or_as_headers_that_overtake_the_queue() {
    const PACKETS: u64 = 40;
    let mut sim = star(3, &trimming());
    let (port, (sender, frames)) = (sim.network().host_port(0).unwrap().reverse(), mpsc::channel());
    // The sender, the DSCP, the PSN and the length.
    sim.network_mut().tap(port, move |_, frame| _ = sender.send((frame[29], frame[15] >> 2, frame[53], frame.len())));
    // Too soon for any answer to bring a retransmission.
    let flows = incast(&mut sim, PACKETS * MTU);
    pass(&mut sim, Duration::from_nanos(4700));
    flows.into_iter().for_each(|flow| sim.close_flow(flow).unwrap());
    pass(&mut sim, micros(100));

    let (frames, stats): (Vec<_>, _) = (frames.try_iter().collect(), towards(&sim, 0));
    let trimmed: Vec<_> = frames.iter().filter(|frame| frame.1 == TRIMMED_DSCP).collect();
    assert_eq!((frames.len() as u64, trimmed.len() as u64, stats.drops), (2 * PACKETS, stats.trims, 0));
    // Trimming must save all that neither the link nor the queue takes.
    assert_near(stats.trims as f64, ((PACKETS - LIMIT / (MTU + 62)) * (MTU + OVERHEAD)) as f64 / MTU as f64, 1.0);
    assert!(trimmed.iter().all(|frame| frame.3 == 14 + 20 + 8 + 12 + 4) && stats.peak_queue <= LIMIT);
    assert!([2, 3].iter().all(|host| trimmed.iter().any(|frame| frame.0 == *host)), "one sender always loses");
    let first = frames.iter().position(|frame| frame.1 == TRIMMED_DSCP).unwrap();
    assert!(frames[first + 1].2 + 5 < frames[first].2, "{frames:?}");
}

#[test]
fn a_flood_of_headers_is_dropped_too() {
    let mut sim = star(65, &trimming());
    incast(&mut sim, 40 * MTU);
    pass(&mut sim, micros(3));
    assert!(towards(&sim, 0).drops > 0 && towards(&sim, 0).trims > 2 * LIMIT / 64);
}

#[test]
fn a_slow_port_has_its_part_of_the_limit() {
    let mut switches = trimming();
    (switches.queue_limit, switches.full_rate) = (Some(Threshold::Static(4 * LIMIT)), Some(LINK.rate));
    let mut sim = star(2, &switches);
    let mut slow = LinkEvent::between(Duration::ZERO, Node::Host(0), Node::Switch(0));
    slow.rate = Some(LINK.rate / 4);
    sim.network_mut().schedule(&slow).unwrap();
    incast(&mut sim, 40 * MTU);
    pass(&mut sim, micros(5));
    assert_near(towards(&sim, 0).peak_queue as f64, LIMIT as f64, MTU as f64);
}

#[test]
fn the_last_hop_need_not_mark() {
    for last_hop in [true, false] {
        let (mut switches, mut ecn) = (SwitchSpec::default(), Ecn::new(0, 0, 1.0));
        ecn.last_hop = last_hop;
        switches.ecn = Some(ecn);
        let mut sim = Simulation::new(&Topology::star(3, LINK).unwrap(), &switches, &windowed(50), 1).unwrap();
        incast(&mut sim, 40 * MTU);
        complete(&mut sim, 2);
        assert_eq!(towards(&sim, 0).marks > 0, last_hop);
    }
}
