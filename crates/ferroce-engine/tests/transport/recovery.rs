//! Loss, duplication, timeouts and receivers that are not ready.

use std::time::Duration;

use crate::fixture::*;

#[test]
fn a_gap_gets_one_nak_and_the_sender_goes_back_to_it() {
    let mut p = Pair::new(RC);
    p.lose(A, [2]);
    p.a.post(1, Write(p.b.remote(0)), 0, 6000);
    p.run_briefly();
    assert_eq!(p.psns(A), [0, 1, 2, 3, 4, 5, 2, 3, 4, 5]);
    assert_eq!(p.verdicts(), [(2, SEQUENCE_NAK), (5, ACK)]);
    assert_eq!((p.a.sent(), p.b.ram.stores().len()), (succeeded([1]), 6));
    p.assert_same(0, 0, 6000);
    let (a, b) = (p.a.counters(), p.b.counters());
    assert_eq!((a.packet_seq_err, a.retransmitted_pkts, b.out_of_sequence, b.dropped_pkts), (1, 4, 3, 3));
}

#[test]
fn the_nak_is_not_repeated_until_the_gap_is_filled() {
    let mut p = Pair::new(RC);
    for psn in [1, 2, 3, 0, 2] {
        p.inject(A, Headers { ack_request: true, ..packet(0x0a, psn) }, &[]);
        p.run();
    }
    assert_eq!(p.verdicts(), [(0, SEQUENCE_NAK), (0, ACK), (1, SEQUENCE_NAK)]);
}

#[test]
fn a_nak_acknowledges_what_came_before() {
    let mut p = Pair::new(RC);
    p.lose(A, [2]);
    (0..4).for_each(|wr_id| p.a.post(wr_id, Write(p.b.remote(0)), 0, 8));
    p.run_for(2 * LATENCY);
    assert_eq!(p.a.sent(), succeeded(0..2));
}

#[test]
fn a_lost_last_packet_or_ack_is_sent_again_after_the_timeout() {
    for from in [A, B] {
        let mut p = Pair::new(RC);
        // Both tail probes, or their ACKs, are lost too.
        p.lose(from, 0..3);
        p.a.post(1, Write(p.b.remote(0)), 0, 4);
        p.run();
        assert_eq!((p.gaps().iter().sum(), p.a.sent()), (TIMEOUT, succeeded([1])));
        assert_eq!(p.b.ram.stores(), [(0, 4)], "a register must be written once");
        assert_eq!(p.a.counters().local_ack_timeout_err, 1);
    }
}

#[test]
fn a_duplicate_send_is_acknowledged_and_takes_no_receive() {
    let mut p = Pair::new(RC);
    p.disturb(A, [0], &[LATENCY, 9 * LATENCY]);
    (0..2).for_each(|wr_id| p.b.recv(wr_id, 0, 8));
    p.a.post(1, Send, 0, 8);
    p.run();
    assert_eq!(p.verdicts(), [(0, ACK), (0, ACK)]);
    assert_eq!((p.a.sent(), p.b.received(), p.b.counters().duplicate_request), (succeeded([1]), succeeded([0]), 1));
}

#[test]
fn the_ack_of_a_duplicate_stops_short_of_requests_that_need_a_response() {
    let mut p = Pair::new(RC);
    p.a.post(1, Write(p.b.remote(0)), 0, 8);
    p.a.post(2, Write(p.b.remote(0)), 0, 8);
    p.a.post(3, Read(p.b.remote(0)), 0, 3000);
    p.a.post(4, fetch_add(p.b.remote(0)), 0, 8);
    p.a.post_list(5, AtomicWrite(p.b.remote(8), [0; 8]), &[]);
    p.run();
    p.deliver(&p.log[0].clone());
    p.run();
    assert_eq!((p.b.counters().duplicate_request, p.verdicts().last()), (1, Some(&(1, ACK))));
    assert_eq!(p.a.sent(), succeeded(1..6));
}

#[test]
fn a_duplicate_within_a_message_does_not_disturb_it() {
    let mut p = Pair::new(RC);
    p.b.recv(0, 0, 4096);
    for (opcode, psn, byte) in [(0x00, 0, 1), (0x01, 1, 2), (0x00, 0, 9), (0x02, 2, 3)] {
        p.inject(A, packet(opcode, psn), &[byte; 1024]);
    }
    assert_eq!(p.b.recv_cq.only().byte_len, 3072);
    assert_eq!(p.b.ram.get(0, 3072), [[1; 1024], [2; 1024], [3; 1024]].concat());
}

#[test]
fn a_silent_peer_gets_retry_cnt_more_tries() {
    for retry_cnt in [0, 1, 7] {
        let mut p = Pair::new(Setup { retry_cnt, ..RC });
        p.cut();
        p.a.post(1, Send, 0, 8);
        p.run_for(TIMEOUT * (u32::from(retry_cnt) + 1) - LATENCY);
        assert_eq!(p.a.sent(), []);
        p.run_for(LATENCY);
        assert_eq!((p.a.sent(), p.a.state()), (vec![(1, RetryExceeded)], QpState::Error));
        assert_eq!(p.psns(A), vec![0; usize::from(retry_cnt) + 1]);
        assert_eq!(p.log.len() - p.psns(A).len(), if retry_cnt == 0 { 0 } else { 2 }, "tail probes");
        p.a.assert_explains(&format!("in {} tr", retry_cnt + 1));
    }
}

#[test]
fn a_short_timeout_is_raised_for_a_peer_that_is_off_its_processor() {
    for (textbook, status) in [(true, RetryExceeded), (false, Success)] {
        let mut p = Pair::new(Setup { timeout: 5, textbook, ..RC });
        p.fate = Box::new(|_| vec![Duration::from_millis(10)]);
        p.a.post(1, Write(p.b.remote(0)), 0, 8);
        p.run();
        assert_eq!(p.a.sent(), [(1, status)]);
    }
}

#[test]
fn after_one_loss_the_next_is_probed_for_early_without_using_up_retries() {
    let mut p = Pair::new(Setup { retry_cnt: 1, ..RC });
    p.lose(A, [0, 2, 3, 4]);
    p.a.post(1, Write(p.b.remote(0)), 0, 2000);
    p.run_briefly();
    assert_eq!((p.a.sent(), p.a.counters().local_ack_timeout_err), (succeeded([1]), 0));
}

#[test]
fn progress_restores_the_retry_count() {
    let mut p = Pair::new(Setup { retry_cnt: 1, ..RC });
    for wr_id in 0..5 {
        p.lose(A, 0..3);
        p.a.post(wr_id, Write(p.b.remote(0)), 0, 8);
        p.run_for(Duration::from_secs(2));
    }
    assert_eq!((p.a.sent(), p.a.counters().local_ack_timeout_err), (succeeded(0..5), 5));
}

#[test]
fn a_timeout_of_zero_waits_for_ever() {
    let mut p = Pair::new(Setup { timeout: 0, ..RC });
    p.disturb(B, [0], &[Duration::from_secs(3600)]);
    p.a.post(1, Write(p.b.remote(0)), 0, 8);
    p.run();
    assert_eq!((p.psns(A), p.a.sent()), (vec![0], succeeded([1])));
}

/// With no timer, only the NAK that a later packet draws can repair a loss.
#[test]
fn a_later_request_reveals_a_loss_when_there_is_no_timeout() {
    for lost in [1, 6] {
        let mut p = Pair::new(Setup { timeout: 0, ..RC });
        p.lose(A, 0..lost);
        for wr_id in 0..=lost as u64 {
            p.a.post(wr_id, Write(p.b.remote(0)), 0, 8);
            p.run_for(Duration::from_secs(1));
        }
        assert_eq!(p.a.sent(), succeeded(0..=lost as u64));
    }
}

#[test]
fn peers_that_disagree_on_the_psn_exceed_their_retries() {
    for psn in [PSN + 1000, PSN - 100] {
        let mut p = Pair::unequal(RC, Setup { psn, ..RC });
        p.a.post(1, Write(p.b.remote(0)), 0, 8);
        p.run();
        assert_eq!((p.a.sent(), p.b.ram.stores()), (vec![(1, RetryExceeded)], vec![]));
    }
}

#[test]
fn an_empty_receive_queue_gets_rnr_retry_more_tries_at_the_responders_pace() {
    for (rnr_retry, timer, micros) in [(0, 12, 640), (2, 1, 10), (3, 26, 81_920), (6, 0, 655_360)] {
        let mut p = Pair::unequal(Setup { rnr_retry, retry_cnt: 0, ..RC }, Setup { min_rnr_timer: timer, ..RC });
        p.a.post(1, Send, 0, 8);
        p.run();
        let tries = usize::from(rnr_retry) + 1;
        assert_eq!(p.verdicts(), vec![(0, Syndrome::RnrNak { timer }); tries]);
        assert_eq!(p.gaps(), vec![Duration::from_micros(micros) + 2 * LATENCY; tries - 1]);
        assert_eq!((p.a.sent(), p.b.state()), (vec![(1, RnrRetryExceeded)], QpState::Rts));
        assert_eq!((p.a.counters().rcvd_rnr_err, p.b.counters().out_of_buffer), (tries as u64, tries as u64));
    }
}

#[test]
fn rnr_retry_7_waits_until_a_receive_is_posted() {
    for op in [(|_| Send) as OneSided, |remote| WriteWithImm(remote, 0)] {
        let mut p = Pair::new(Setup { retry_cnt: 0, min_rnr_timer: 20, ..RC });
        p.a.post(1, op(p.b.remote(0)), 0, 3000);
        p.a.post(2, Write(p.b.remote(4000)), 4000, 8);
        p.run_for(Duration::from_secs(2));
        assert_eq!(p.a.sent(), []);
        p.b.recv(9, 0, 3000);
        p.run();
        assert_eq!((p.a.sent(), p.b.received()), (succeeded([1, 2]), succeeded([9])));
        assert_eq!(p.b.ram.stores(), [(0, 1024), (1024, 1024), (2048, 952), (4000, 8)]);
    }
}

#[test]
fn each_message_has_its_own_rnr_retries() {
    let mut p = Pair::new(Setup { rnr_retry: 1, ..RC });
    for wr_id in 0..4 {
        p.a.post(wr_id, Send, 0, 8);
        p.run_for(4 * LATENCY);
        p.b.recv(wr_id, 0, 8);
        p.run();
    }
    assert_eq!((p.a.sent(), p.a.counters().rcvd_rnr_err), (succeeded(0..4), 4));
}
