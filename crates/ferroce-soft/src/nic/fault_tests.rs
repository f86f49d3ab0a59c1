//! The faults on a device that has no thread, so that each round is the test's own.

use std::thread::sleep;
use std::time::Duration;

use ferroce_engine::{Link, Payload, Time};
use ferroce_provider::PortState;
use ferroce_wire::{Headers, Opcode, Packet, cm};

use super::Nic;
use crate::fault::Call;
use crate::fault::delay_queue::MOST_HELD;
use crate::fault::tests::{DREQ, ROUTE, blank_mad};
use crate::{Config, free_port};

fn open(faults: &str) -> Nic {
    ferroce_dma::guarded::install();
    let mut config = Config::default();
    config.port = free_port().unwrap();
    config.set("fault", faults).unwrap();
    Nic::open(&config, true).unwrap()
}

/// Sends to the device itself for as long as there is room, and returns how many packets that was.
fn stream(nic: &mut Nic, most: usize) -> usize {
    let headers = Headers::new(Opcode::UD_SEND_ONLY, u32::from(nic.rx.slot()) << 16 | 9, 0);
    (0..most)
        .take_while(|_| nic.tx.has_room() && nic.tx.send(&ROUTE, &headers, Payload::Bytes(&[0; 1024])).is_ok())
        .count()
}

#[test]
fn traffic_resumes_after_an_outage() {
    let mut nic = open("port-down=1ms@alloc_pd:1");
    nic.on_call(Call::AllocPd, None).unwrap();
    sleep(Duration::from_millis(2));
    nic.transmit(Time::default());
    assert_eq!((nic.rx.port().state(), stream(&mut nic, 1)), (PortState::Active, 1));
}

#[test]
fn a_stream_at_the_rate_limit_lets_a_connection_message_by() {
    // The port shows when the reply has left.
    let mut nic = open("rate=100Mbps,port-down@cm-drep:1");
    let mut headers = Headers::new(Opcode::UD_SEND_ONLY, cm::QP, 0);
    (headers.qkey, headers.src_qp) = (cm::QKEY, cm::QP);
    nic.cm.handle_packet(Time::default(), &ROUTE, &Packet { headers, payload: &blank_mad(DREQ) });
    for _ in 0..2 {
        stream(&mut nic, usize::MAX);
        sleep(Duration::from_millis(1));
        nic.transmit(Time::default());
    }
    assert_eq!(nic.rx.port().state(), PortState::Down);
}

#[test]
fn more_packets_than_the_link_takes_leave_at_the_end() {
    let mut nic = open("delay=10s");
    assert_eq!(stream(&mut nic, usize::MAX), MOST_HELD);
    nic.end_faults();
    assert!(!nic.tx.injector().unwrap().holds_packets());
}
