//! `[transport]`. Every algorithm's table is checked, chosen or not, since a sweep may choose among them.

use ferroce_provider::Mtu;
use ferroce_transport::{Dcqcn, GoBackN, Hpcc, Irn, Timely};

use super::field::Field;
use super::tree::Result;
use crate::limits;
use crate::spec::{Controller, Recovery, TransportSpec};

pub(super) fn read(table: &Field) -> Result<TransportSpec> {
    let [cc, recovery, mtu, ack_every, dcqcn_table, timely_table, hpcc_table, go_back_n_table, irn_table] =
        table.table(["cc", "recovery", "mtu", "ack_every", "dcqcn", "timely", "hpcc", "go-back-n", "irn"])?;
    let (dcqcn, timely, hpcc) = (dcqcn(&dcqcn_table)?, timely(&timely_table)?, hpcc(&hpcc_table)?);
    let controller = match cc.choice(&["none", "dcqcn", "timely", "hpcc", "custom"])?.or("none") {
        "dcqcn" => Controller::Dcqcn(dcqcn),
        "timely" => Controller::Timely(timely),
        "hpcc" => Controller::Hpcc(hpcc),
        "custom" => Controller::Custom,
        _ => Controller::None,
    };
    let (go_back_n, irn) = (go_back_n(&go_back_n_table)?, irn(&irn_table)?);
    let recovery = match recovery.choice(&["go-back-n", "irn"])?.or("go-back-n") {
        "irn" => Recovery::Irn(irn),
        _ => Recovery::GoBackN(go_back_n),
    };
    let mtus = [Mtu::Mtu256, Mtu::Mtu512, Mtu::Mtu1024, Mtu::Mtu2048, Mtu::Mtu4096];
    let find = |text: &str| mtus.into_iter().find(|mtu| ferroce_units::parse_size(text) == Ok(mtu.bytes().into()));
    let mtu = mtu.read("256, 512, 1024, 2048 or 4096", find)?.or(Mtu::Mtu1024);
    Ok(TransportSpec {
        controller,
        controller_line: cc.line(),
        recovery,
        mtu,
        ack_every: ack_every.whole(1..=1024)?.or(1),
        keys: table.flatten(),
    })
}

fn rate(key: &Field, target: &mut f64) -> Result<()> {
    key.rate()?.map(|rate| rate as f64).set(target);
    Ok(())
}

fn dcqcn(table: &Field) -> Result<Dcqcn> {
    let [g, alpha_interval, increase_interval, byte_counter, steps, additive, hyper, min_rate, cnp_interval] = table
        .table([
            "g",
            "alpha_interval",
            "increase_interval",
            "byte_counter",
            "fast_recovery_steps",
            "additive_step",
            "hyper_step",
            "min_rate",
            "cnp_interval",
        ])?;
    let mut dcqcn = Dcqcn::default();
    g.factor()?.set(&mut dcqcn.g);
    alpha_interval.period()?.set(&mut dcqcn.alpha_interval);
    increase_interval.period()?.set(&mut dcqcn.increase_interval);
    byte_counter.size(1_000..=limits::FLOW_BYTES)?.set(&mut dcqcn.byte_counter);
    steps.whole(0..=1_000)?.map(|steps| steps as u32).set(&mut dcqcn.fast_recovery_steps);
    rate(&additive, &mut dcqcn.additive_step)?;
    rate(&hyper, &mut dcqcn.hyper_step)?;
    rate(&min_rate, &mut dcqcn.min_rate)?;
    cnp_interval.time()?.set(&mut dcqcn.cnp_interval);
    Ok(dcqcn)
}

fn timely(table: &Field) -> Result<Timely> {
    let [t_low, t_high, additive, beta, alpha, min_rtt, segment, min_rate, start_rate] = table.table([
        "t_low",
        "t_high",
        "additive_step",
        "beta",
        "alpha",
        "min_rtt",
        "segment",
        "min_rate",
        "start_rate",
    ])?;
    let mut timely = Timely::default();
    t_low.time()?.set(&mut timely.t_low);
    t_high.period()?.set(&mut timely.t_high);
    t_low
        .ensure(timely.t_low <= timely.t_high, || format!("{:?} is above t_high, {:?}", timely.t_low, timely.t_high))?;
    rate(&additive, &mut timely.additive_step)?;
    beta.factor()?.set(&mut timely.beta);
    alpha.factor()?.set(&mut timely.alpha);
    min_rtt.period()?.set(&mut timely.min_rtt);
    segment.size(1..=limits::MESSAGE_BYTES)?.map(|bytes| bytes as _).set(&mut timely.segment);
    rate(&min_rate, &mut timely.min_rate)?;
    start_rate.rate()?.map(|rate| Some(rate as f64)).set(&mut timely.start_rate);
    Ok(timely)
}

fn hpcc(table: &Field) -> Result<Hpcc> {
    let [eta, additive, max_stage, base_rtt, min_rate] =
        table.table(["eta", "additive_step", "max_stage", "base_rtt", "min_rate"])?;
    let mut hpcc = Hpcc::default();
    eta.factor()?.set(&mut hpcc.eta);
    additive.size(0..=limits::MESSAGE_BYTES)?.map(|bytes| bytes as _).set(&mut hpcc.additive_step);
    max_stage.whole(0..=1_000)?.map(|stages| stages as u32).set(&mut hpcc.max_stage);
    base_rtt.period()?.set(&mut hpcc.base_rtt);
    rate(&min_rate, &mut hpcc.min_rate)?;
    Ok(hpcc)
}

fn go_back_n(table: &Field) -> Result<GoBackN> {
    let [timeout] = table.table(["timeout"])?;
    let mut go_back_n = GoBackN::default();
    go_back_n.timeout = timeout.period()?.optional();
    Ok(go_back_n)
}

fn irn(table: &Field) -> Result<Irn> {
    let [max_in_flight, rto_low, rto_high, few_packets] =
        table.table(["max_in_flight", "rto_low", "rto_high", "few_packets"])?;
    let mut irn = Irn::default();
    let most = ferroce_transport::MAX_HELD as u64;
    max_in_flight.whole(1..=most)?.map(|packets| packets as u32).set(&mut irn.max_in_flight);
    rto_low.period()?.set(&mut irn.rto_low);
    rto_high.period()?.set(&mut irn.rto_high);
    few_packets.whole(0..=most)?.map(|packets| packets as u32).set(&mut irn.few_packets);
    Ok(irn)
}
