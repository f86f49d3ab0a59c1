//! Several paths: their choice, their failure, and hosts with several links.

use ferroce_sim::transport::Irn;
use ferroce_sim::{LinkEvent, Node, Routing};

use super::*;

/// The leaves s0 and s1, with so many hosts each, under the spines s2 to s5.
fn leaf_spine(hosts: usize) -> Topology {
    Topology::leaf_spine(2, 4, hosts, LINK, LINK).unwrap()
}

/// Selective repeat, which bears reordering and has timeouts of microseconds.
fn with_irn(topology: &Topology, change: impl FnOnce(&mut SwitchSpec)) -> Simulation {
    let (mut switches, mut nics) = (SwitchSpec::default(), NicSpec::default());
    change(&mut switches);
    nics.transport = Transport::default().with_loss_recovery(Irn::default());
    Simulation::new(topology, &switches, &nics, 1).unwrap()
}

fn sent(sim: &Simulation, from: Node, to: Node) -> u64 {
    sim.network().port_stats(sim.network().port(from, to).unwrap()).packets
}

fn uplinks(sim: &Simulation) -> [u64; 4] {
    [2, 3, 4, 5].map(|spine| sent(sim, Node::Switch(0), Node::Switch(spine)))
}

fn failure(at: u64, node: Node, up: bool) -> LinkEvent {
    let mut event = LinkEvent::around(micros(at), node);
    event.up = Some(up);
    event
}

#[test]
fn adaptive_routing_spreads_what_ecmp_lets_collide() {
    let run = |routing| {
        let mut sim = with_irn(&leaf_spine(4), |switches| switches.routing = routing);
        (0..4).for_each(|host| _ = send(&mut sim, host, host + 4, MB));
        (complete(&mut sim, 4), uplinks(&sim))
    };
    let ((hashed_time, hashed), (adaptive_time, adaptive)) = (run(Routing::Ecmp), run(Routing::Adaptive));
    assert!(hashed.contains(&0) && hashed_time > micros(175), "{hashed:?} {hashed_time:?}");
    assert!(adaptive.iter().all(|packets| (950..1050).contains(packets)), "{adaptive:?}");
    assert!(adaptive_time < micros(105), "{adaptive_time:?}");
}

#[test]
fn adaptive_routing_avoids_a_slow_link_and_a_dead_one() {
    let mut sim = with_irn(&leaf_spine(4), |switches| switches.routing = Routing::Adaptive);
    let mut slow = LinkEvent::between(Duration::ZERO, Node::Switch(0), Node::Switch(2));
    slow.rate = Some(10 * GBPS);
    [slow, failure(0, Node::Switch(3), false)].iter().for_each(|event| sim.network_mut().schedule(event).unwrap());
    (0..2).for_each(|host| _ = send(&mut sim, host, host + 4, MB));
    complete(&mut sim, 2);
    let [slow, dead, healthy, _] = uplinks(&sim);
    assert!(dead == 0 && slow < healthy / 9, "{:?}", uplinks(&sim));
}

#[test]
fn routes_follow_a_failure_and_a_repair_after_the_delay() {
    for reroute in [None, Some(micros(500))] {
        let mut sim = with_irn(&leaf_spine(1), |switches| switches.reroute = reroute);
        let flow = send(&mut sim, 0, 1, 100 * MB);
        let first_path = sim.path(flow).unwrap();
        let spine = sim.network().ends(first_path[1]).1;
        [failure(100, spine, false), failure(2000, spine, true)]
            .iter()
            .for_each(|event| sim.network_mut().schedule(event).unwrap());
        pass(&mut sim, micros(110));
        let before = sim.delivered(flow);
        pass(&mut sim, micros(489));
        assert_eq!((sim.delivered(flow), sim.path(flow).unwrap()), (before, first_path.clone()));
        pass(&mut sim, micros(1400));
        assert_eq!(sim.delivered(flow) > before + 10 * MB, reroute.is_some());
        assert_eq!(sim.path(flow).unwrap() != first_path, reroute.is_some());
        pass(&mut sim, micros(600));
        assert_eq!(sim.path(flow).unwrap(), first_path);
    }
}

#[test]
fn packets_with_no_route_left_are_counted_as_lost() {
    let mut sim = with_irn(&leaf_spine(1), |switches| switches.reroute = Some(Duration::ZERO));
    (2..6).for_each(|spine| sim.network_mut().schedule(&failure(0, Node::Switch(spine), false)).unwrap());
    send(&mut sim, 0, 1, 10 * MTU);
    pass(&mut sim, micros(50));
    assert_eq!((total(&sim, |port| port.lost), uplinks(&sim), sim.network().packets_under_way()), (10, [0; 4], 0));
}

#[test]
fn an_event_changes_one_direction_or_both() {
    for (one_way, back) in [(true, LINK), (false, LinkSpec::new(GBPS, micros(1)).loss(0.5))] {
        let mut sim = star(2, &SwitchSpec::default());
        let mut event = LinkEvent::between(micros(5), Node::Switch(0), Node::Host(1));
        (event.rate, event.loss, event.one_way) = (Some(GBPS), Some(0.5), one_way);
        sim.network_mut().schedule(&event).unwrap();
        let port = sim.network().host_port(1).unwrap().reverse();
        pass(&mut sim, micros(4));
        assert_eq!(sim.network().link(port), LINK);
        pass(&mut sim, micros(1));
        assert_eq!(
            [port, port.reverse()].map(|port| sim.network().link(port)),
            [LinkSpec::new(GBPS, micros(1)).loss(0.5), back]
        );
        event.rate = Some(0);
        assert!(sim.network_mut().schedule(&event).unwrap_err().to_string().contains("rate"));
        assert!(sim.network_mut().schedule(&LinkEvent::around(micros(9), Node::Switch(7))).is_err());
    }
}

/// Two switches that are not linked, with each of the first two hosts on both, and a third on s1 alone.
fn two_planes() -> Topology {
    let mut planes = Topology::star(2, LINK).unwrap();
    let second = planes.add_switch().unwrap();
    (0..2).for_each(|host| planes.attach(host, second, LINK).unwrap());
    planes.add_host(second, LINK).unwrap();
    planes
}

#[test]
fn a_host_with_two_links_fills_both() {
    for (routing, flows) in [(Routing::Ecmp, 256), (Routing::Adaptive, 8)] {
        let mut sim = with_irn(&two_planes(), |switches| switches.routing = routing);
        (0..flows).for_each(|_| _ = send(&mut sim, 0, 1, 8 * MB / flows));
        let one_link = 8.0 * (8 * MB / MTU * (MTU + OVERHEAD)) as f64 / LINK.rate as f64;
        assert_near(complete(&mut sim, flows as usize).as_secs_f64() / one_link, 0.55, 0.05);
    }
}

#[test]
fn a_host_uses_the_links_that_reach_its_peer_and_still_work() {
    let mut sim = with_irn(&two_planes(), |switches| switches.reroute = Some(micros(50)));
    (0..8).for_each(|_| _ = send(&mut sim, 0, 2, 10 * MTU));
    complete(&mut sim, 8);
    assert_eq!([0, 1].map(|switch| sent(&sim, Node::Host(0), Node::Switch(switch))), [0, 80]);

    // Only the receiver's link fails, so the sender must learn that its own leads nowhere.
    let mut cut = LinkEvent::between(sim.now() + micros(10), Node::Host(1), Node::Switch(0));
    cut.up = Some(false);
    sim.network_mut().schedule(&cut).unwrap();
    (0..8).for_each(|_| _ = send(&mut sim, 0, 1, MB));
    assert!(complete(&mut sim, 8) < micros(2000) && total(&sim, |port| port.lost) > 0);
}

#[test]
fn parallel_links_share_the_flows() {
    let mut bundle = Topology::dumbbell(8, 8, LINK, LINK).unwrap();
    bundle.connect(0, 1, LINK).unwrap();
    let mut sim = simulate(&bundle, &SwitchSpec::default());
    (0..64).for_each(|flow| _ = send(&mut sim, flow % 8, 8 + flow % 8, MTU));
    complete(&mut sim, 64);
    let network = sim.network();
    let trunks = network.ports().filter(|&port| network.ends(port) == (Node::Switch(0), Node::Switch(1)));
    let packets: Vec<_> = trunks.map(|port| network.port_stats(port).packets).collect();
    assert!(packets.len() == 2 && packets.iter().all(|packets| (20..=44).contains(packets)), "{packets:?}");
}
