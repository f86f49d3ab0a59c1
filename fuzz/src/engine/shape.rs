//! What an input chooses before its first step.

use arbitrary::Arbitrary;
use ferroce_engine::Settings;
use ferroce_provider::QpType;
use ferroce_transport::{Credit, Dcqcn, Hpcc, Irn, Reps, Timely, Transport};

use super::fixture::*;

/// The QPs of both hosts, and their engines' settings.
#[derive(Arbitrary, Debug)]
pub struct Shape {
    connections: u8,
    transport: u8,
    mtu: u8,
    psn: u8,
    timeout: u8,
    retries: u8,
    rnr_retries: u8,
    depths: [u8; 2],
    rights: u8,
    window: u8,
    link_room: u8,
    srq: bool,
    textbook: bool,
    signal_all: bool,
}

fn one_of<T: Copy, const N: usize>(choices: [T; N], index: u8) -> T {
    choices[usize::from(index) % N]
}

fn selective() -> Transport {
    Transport::default().with_loss_recovery(Irn::default())
}

const TUNINGS: [fn(&mut Settings); 10] = [
    |_| {},
    |settings| settings.hardware = true,
    |settings| settings.transport = selective(),
    |settings| (settings.transport, settings.peers_agree) = (selective(), true),
    |settings| settings.transport = if settings.slot == 1 { Transport::default() } else { selective() },
    |settings| {
        (settings.transport, settings.peers_agree) = (selective().with_congestion_control(Hpcc::default()), true)
    },
    |settings| settings.transport = Transport::default().with_congestion_control(Dcqcn::default()),
    |settings| settings.transport = Transport::default().with_congestion_control(Timely::default()),
    |settings| settings.transport = Transport::default().with_multipath(Reps::default()),
    |settings| settings.transport = Transport::default().with_congestion_control(Credit::default()),
];

impl Shape {
    /// One pair of QPs for each.
    pub(super) fn connections(&self) -> &'static [QpType] {
        use QpType::{Rc, Uc, Ud};
        one_of([&[Rc][..], &[Rc], &[Rc, Rc], &[Uc], &[Ud], &[Rc, Uc, Ud]], self.connections)
    }

    /// No timeout and no count of retries is "for ever", so that every request must come to an end.
    pub(super) fn setup(&self) -> Setup {
        let [max_rd_atomic, max_dest_rd_atomic] = self.depths.map(|depth| one_of([4, 16, 2, 1, 4, 0], depth));
        Setup {
            tune: one_of(TUNINGS, self.transport),
            mtu: one_of([Mtu::Mtu256, Mtu::Mtu1024, Mtu::Mtu4096], self.mtu),
            psn: one_of([PSN, 0, 0xff_fffd, 0x7f_fffe], self.psn),
            timeout: one_of([14, 8, 1], self.timeout),
            retry_cnt: one_of([7, 7, 1, 0], self.retries),
            rnr_retry: one_of([6, 1, 0], self.rnr_retries),
            access: if self.rights < 224 { RIGHTS } else { Access::from_bits_truncate(self.rights.into()) & RIGHTS },
            window: one_of([None, Some(4000), Some(20_000)], self.window),
            link_room: one_of([usize::MAX, 1, 5], self.link_room),
            caps: QpCaps { max_send_wr: 16, max_recv_wr: 8, max_send_sge: 2, max_recv_sge: 2, max_inline_data: 256 },
            srq: self.srq,
            textbook: self.textbook,
            signal_all: self.signal_all,
            max_rd_atomic,
            max_dest_rd_atomic,
            ..RC
        }
    }
}
