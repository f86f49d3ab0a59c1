//! When the responder acknowledges, and which packets either side ignores.

use ferroce_engine::Route;

use crate::fixture::*;

#[test]
fn one_ack_answers_a_batch_and_counts_its_messages() {
    let mut p = Pair::new(RC);
    (0..5).for_each(|wr_id| p.a.post(wr_id, Write(p.b.remote(0)), 0, 2000));
    p.run();
    assert_eq!(p.trace(B, |h| (h.opcode, h.psn, h.syndrome, h.msn)), [(Opcode::RC_ACKNOWLEDGE, PSN + 9, ACK, 5)]);
    assert_eq!(p.a.sent(), succeeded(0..5));
}

#[test]
fn a_request_completes_only_with_the_ack_of_its_last_packet() {
    let mut p = Pair::new(RC);
    p.cut();
    (0..2).for_each(|wr_id| p.a.post(wr_id, Write(p.b.remote(0)), 0, 2000));
    p.transmit();
    for (psn, completed) in [(0, vec![]), (2, vec![0]), (1, vec![]), (4, vec![]), (3, vec![1]), (3, vec![])] {
        p.inject(B, packet(0x11, psn), &[]);
        assert_eq!(p.a.sent(), succeeded(completed), "after the ACK of {psn}");
    }
}

#[test]
fn the_zero_credits_of_connectx_do_not_stall_the_sender() {
    let mut p = Pair::new(RC);
    p.cut();
    for psn in 0..3 {
        p.a.post(psn.into(), Send, 0, 8);
        p.transmit();
        p.inject(B, Headers { syndrome: Syndrome::Ack { credits: 0 }, msn: psn + 1, ..packet(0x11, psn) }, &[]);
    }
    assert_eq!(p.a.sent(), succeeded(0..3));
}

#[test]
fn a_packet_that_asks_for_an_ack_gets_one_within_a_message() {
    let mut p = Pair::new(RC);
    p.b.recv(0, 0, 4096);
    p.inject(A, packet(0x00, 0), &[0; 1024]);
    p.run();
    p.inject(A, Headers { ack_request: true, ..packet(0x01, 1) }, &[0; 1024]);
    p.run();
    assert_eq!(p.verdicts(), [(1, ACK)]);
}

/// 101 SENDs, each posted as the one before arrives. It ends as `b` gets the last, and may be holding the ACK.
fn ping_pong() -> Pair {
    ping_pong_with(RC)
}

fn ping_pong_with(setup: Setup) -> Pair {
    let mut p = Pair::new(setup);
    for turn in 0..101 {
        p.host(1 - turn % 2).recv(0, 0, 8);
        p.host(turn % 2).post(turn as u64, Send, 0, 8);
        let arrival = p.now() + LATENCY;
        while p.now() < arrival && p.step(arrival) {}
        assert_eq!(p.host(1 - turn % 2).received(), succeeded([0]));
    }
    p
}

#[test]
fn in_a_ping_pong_the_ack_waits_for_the_reply_and_precedes_it() {
    let mut p = ping_pong();
    p.log.clear();
    p.run_for(LATENCY);
    assert_eq!(p.opcodes(B), []);
    p.b.post(0, Send, 0, 8);
    p.transmit();
    assert_eq!(p.opcodes(B), [0x11, 0x04]);
}

#[test]
fn a_held_ack_survives_the_move_to_the_error_state() {
    let mut p = ping_pong();
    p.b.enter(QpState::Error);
    p.run();
    assert_eq!(p.a.sent().last(), Some(&(100, Success)));
}

#[test]
fn a_ping_pong_that_stops_still_gets_its_last_ack() {
    let mut p = ping_pong();
    p.run_briefly();
    assert_eq!((p.a.sent(), p.b.sent()), (succeeded((0..101).step_by(2)), succeeded((1..101).step_by(2))));
    assert_eq!(p.a.counters().retransmitted_pkts + p.b.counters().retransmitted_pkts, 0);
}

#[test]
fn packets_for_another_qp_partition_or_transport_or_from_a_stranger_are_dropped() {
    let mut p = Pair::new(RC);
    p.b.recv(0, 0, 64);
    let good = Headers { dest_qp: p.b.qp.qp_num, ..packet(0x04, 0) };
    let stranger = Route { source: "198.51.100.9".parse().unwrap(), ..p.a.route };
    for (route, headers) in [
        (stranger, good),
        (p.a.route, Headers { dest_qp: good.dest_qp ^ 1, ..good }),
        (p.a.route, Headers { pkey: 0x8001, ..good }),
        (p.a.route, Headers { opcode: packet(0x24, 0).opcode, ..good }),
        (p.a.route, Headers { opcode: Opcode::UD_SEND_ONLY, ..good }),
    ] {
        p.deliver(&Datagram::new(A, p.now(), route, &headers, &[1; 8]));
    }
    p.run();
    assert_eq!((p.log.len(), p.b.received(), p.b.engine.counters().dropped_pkts), (0, vec![], 5));

    // A limited member of the partition may talk to a full one.
    p.inject(A, Headers { pkey: 0x7fff, ..good }, &[1; 8]);
    assert_eq!(p.b.received(), succeeded([0]));
}

#[test]
fn responses_that_nobody_asked_for_are_dropped() {
    let mut p = Pair::new(RC);
    p.inject(B, packet(0x10, 0), &[1; 8]);
    p.inject(B, packet(0x12, 0), &[]);
    p.inject(B, Headers { syndrome: Syndrome::Nak(NakCode::RemoteAccess), ..packet(0x11, 0) }, &[]);
    p.run();
    assert_eq!((p.a.state(), p.a.counters().dropped_pkts, p.a.ram.stores()), (QpState::Rts, 3, vec![]));
}

#[test]
fn a_stream_asks_for_few_acks_and_for_one_at_its_end() {
    let mut p = Pair::new(RC);
    p.cut();
    (0..20).for_each(|wr_id| p.a.post(wr_id, Write(p.b.remote(0)), 0, 2000));
    p.transmit();
    let asked = p.trace(A, |h| h.ack_request);
    assert_eq!((asked.len(), asked.iter().position(|&asked| asked)), (40, Some(39)));
}

#[test]
fn an_ack_is_asked_for_even_if_the_next_request_cannot_be_sent() {
    let mut p = Pair::new(RC);
    p.cut();
    p.a.post(0, Write(p.b.remote(0)), 0, 8);
    p.a.post_list(1, Write(p.b.remote(0)), &[Sge { lkey: 1, ..p.a.sge(0, 8) }]);
    p.transmit();
    assert_eq!(p.trace(A, |h| (h.psn, h.ack_request)).last(), Some(&(PSN, true)));
    p.inject(B, packet(0x11, 0), &[]);
    assert_eq!(p.a.sent(), [(0, Success), (1, LocalProtection)]);
}

#[test]
fn a_message_that_did_not_ask_is_acknowledged_all_the_same() {
    let mut p = Pair::new(RC);
    p.b.recv(0, 0, 8);
    p.inject(A, Headers { ack_request: false, ..packet(0x04, 0) }, &[0; 8]);
    p.run();
    assert_eq!(p.verdicts(), [(0, ACK)]);
}

#[test]
fn no_receive_waits_for_its_ack_where_the_program_could_end_unseen() {
    let mut p = ping_pong_with(Setup { tune: |settings| settings.holds_acks_of_receives = false, ..RC });
    p.transmit();
    assert_eq!(p.verdicts().last().unwrap().0, 50);

    let mut p = ping_pong();
    p.transmit();
    assert_eq!(p.verdicts().last().unwrap().0, 49);
}
