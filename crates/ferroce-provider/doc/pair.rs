// Two connected RC QPs, their CQ and its channel, and a wait for the next completion.
{
    use std::time::{Duration, Instant};
    use ferroce_provider::*;

    type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;
    type Next<'a> = &'a dyn Fn() -> WorkCompletion;
    type Example = fn(&dyn Provider, QpHandle, QpHandle, CqHandle, ChannelHandle, Next<'_>, Duration) -> Outcome;
    const TIMEOUT: Duration = Duration::from_secs(60);

    fn transitions(own: &GidEntry, peer: u32) -> [QpAttr; 3] {
        let (mut path, mut route) = (AhAttr::default(), GlobalRoute::default());
        (route.dgid, route.sgid_index, route.hop_limit) = (own.gid, own.index as u8, 64);
        (path.port, path.grh) = (1, Some(route));
        let [mut init, mut rtr, mut rts] = [QpState::Init, QpState::Rtr, QpState::Rts].map(QpAttr::to_state);
        (init.port, init.pkey_index, init.access) = (Some(1), Some(0), Some(Access::REMOTE_WRITE));
        (rtr.av, rtr.path_mtu, rtr.dest_qp_num) = (Some(path), Some(Mtu::Mtu1024), Some(peer));
        (rtr.rq_psn, rtr.max_dest_rd_atomic, rtr.min_rnr_timer) = (Some(0), Some(1), Some(12));
        (rts.sq_psn, rts.max_rd_atomic) = (Some(0), Some(1));
        (rts.timeout, rts.retry_cnt, rts.rnr_retry) = (Some(20), Some(7), Some(7));
        [init, rtr, rts]
    }

    fn run(example: Example) -> Outcome {
        let device = include!("open.rs");
        let (pd, channel, own) = (device.alloc_pd()?, device.create_channel()?, &device.query_gids(1)?[0]);
        let caps = QpCaps { max_send_wr: 4, max_recv_wr: 4, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        let mut init = CqInit::new(16);
        (init.channel, init.context) = (Some(channel), 7);
        // SAFETY: the handles are live, and no example waits for a completion on a CQ that it has destroyed.
        unsafe {
            let (cq, _) = device.create_cq(&init)?;
            let init = QpInit::new(QpType::Rc, cq, cq, caps);
            let (qp, peer) = (device.create_qp(pd, &init)?, device.create_qp(pd, &init)?);
            for (from, to) in [(qp, peer), (peer, qp)] {
                transitions(own, to.qp_num).iter().try_for_each(|attr| device.modify_qp(from.handle, attr))?;
            }
            let next = || {
                let (mut completion, start) = ([WorkCompletion::default()], Instant::now());
                while device.poll_cq(cq, &mut completion).unwrap() == 0 {
                    assert!(start.elapsed() < TIMEOUT, "no completion came");
                }
                completion[0]
            };
            example(&device, qp.handle, peer.handle, cq, channel, &next, TIMEOUT)
        }
    }
    run
}
