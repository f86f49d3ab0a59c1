//! What error counters say about the link, the network and the program.

use super::{Exam, Subject, UNREAD, list, word};
use crate::facts::{Facts, Topic};
use crate::report::{Check, Code, Level};

/// A paste has totals since boot. A few errors come with any restart of a link or a peer; this many do not.
const SIGNIFICANT: u64 = 100;

/// Error counters that have a cause in common.
pub(crate) struct CounterGroup {
    /// `N` stands for a priority.
    pub(crate) names: &'static [&'static str],
    cause: &'static str,
    /// Whether these count packets that the network dropped.
    loss: bool,
}

pub(crate) const COUNTERS: &[CounterGroup] = &[
    CounterGroup {
        names: &[
            "symbol_error",
            "link_error_recovery",
            "link_downed",
            "port_rcv_errors",
            "local_link_integrity_errors",
            "rx_icrc_encapsulated",
            "rx_crc_errors_phy",
            "rx_symbol_err_phy",
        ],
        cause: "The link is damaging packets: reseat or replace the cable.",
        loss: false,
    },
    CounterGroup {
        names: &[
            "out_of_sequence",
            "packet_seq_err",
            "local_ack_timeout_err",
            "implied_nak_seq_err",
            "port_xmit_discards",
            "excessive_buffer_overrun_errors",
            "out_of_seq_request",
            "rcvd_seq_err",
            "retry_exceeded_err",
            "rx_discards_phy",
            "rx_prioN_discards",
            "rx_prioN_buf_discard",
        ],
        cause: "Packets are being lost. On RoCE, give hosts and switches the same MTU, and PFC and ECN \
            on the same priority and DSCP.",
        loss: true,
    },
    CounterGroup {
        names: &["out_of_buffer", "rnr_nak_retry_err", "rcvd_rnr_err", "send_rnr_err"],
        cause: "A program posts its receives too late, or too few of them.",
        loss: false,
    },
];

pub(super) fn on_port(exam: &mut Exam<'_>, Subject { device, port, name }: &Subject<'_>) {
    let Some(all) = &port.counters else {
        if exam.facts.counters.is_empty() {
            exam.unknown(Check::Counters, name, UNREAD);
        }
        return;
    };
    let watch = format!(
        "watch -d grep -r . /sys/class/infiniband/{}/ports/{}/*counters",
        word(&device.name),
        port.number.unwrap_or(1)
    );
    let start = exam.findings.len();
    for group in COUNTERS {
        let rise = |name: &&str| Some(format!("{name} +{}", all.get(*name)?.rise.filter(|rise| *rise > 0)?));
        let rising = list(group.names.iter().filter_map(rise));
        if !rising.is_empty() {
            exam.warn(Code::CountersRising, name, format!("errors are rising: {rising}"))
                .advise(group.cause)
                .run(&watch);
        }
    }
    if exam.findings.len() > start {
        return;
    }
    let past = list(
        all.iter().filter_map(|(name, counter)| Some(format!("{name} {}", counter.total.filter(|total| *total > 0)?))),
    );
    let watched = all.values().all(|counter| counter.rise.is_some());
    let known = !all.is_empty() && all.values().all(|counter| counter.total.is_some());
    match (past.is_empty(), watched) {
        (true, _) if !known => exam.unknown(Check::Counters, name, UNREAD),
        (true, _) => exam.ok(Check::Counters, name, "the error counters are zero"),
        (false, true) => exam.ok(Check::Counters, name, format!("no error counter is rising (earlier: {past})")),
        (false, false) => {
            _ = exam
                .note(
                    Code::CountersNonzero,
                    name,
                    format!("errors were counted, and a copy cannot show whether they rise: {past}"),
                )
                .run(watch)
        }
    }
}

pub(super) fn pasted(exam: &mut Exam<'_>) {
    let facts = exam.facts;
    for (owner, all) in &facts.counters {
        let start = exam.findings.len();
        for group in COUNTERS {
            let counted: Vec<(&String, u64)> = (all.iter())
                .filter(|(name, _)| group.names.contains(&name.replace(|c: char| c.is_ascii_digit(), "N").as_str()))
                .filter_map(|(name, counter)| Some((name, counter.total.filter(|total| *total > 0)?)))
                .collect();
            let Some(most) = counted.iter().map(|(_, total)| *total).max() else { continue };
            let totals = list(counted.iter().map(|(name, total)| format!("{name} {total}")));
            let message = match busiest_priority(facts) {
                _ if !group.loss => format!("errors were counted: {totals}"),
                Some(priority) => {
                    format!("packets were lost, with nearly all traffic on priority {priority}: {totals}")
                }
                None => format!("packets were lost: {totals}"),
            };
            exam.add(
                if most >= SIGNIFICANT { Level::Warning } else { Level::Note },
                Code::CountersNonzero,
                owner,
                message,
            )
            .cite(counted.iter().filter_map(|(name, _)| facts.quote(Topic::Counter, &format!("{owner} {name}"))))
            .advise(format!("{} These are totals, so first see whether they still rise.", group.cause))
            .run("ferroce doctor  # on that host, under load");
        }
        let errors = || all.iter().filter(|(name, _)| !name.ends_with("_packets"));
        if exam.findings.len() == start && errors().count() > 0 && errors().all(|(_, counter)| counter.total == Some(0))
        {
            exam.ok(Check::Counters, owner, "the error counters shown are zero");
        }
    }
}

/// The priority that carries 99% of the packets, if the paste shows several to compare.
fn busiest_priority(facts: &Facts) -> Option<u8> {
    let packets = |priority: u8| {
        let names = ["rx", "tx"].map(|way| format!("{way}_prio{priority}_packets"));
        let totals = facts.counters.values().flat_map(|all| names.iter().filter_map(|name| all.get(name)?.total));
        Some((totals.reduce(u64::saturating_add).map(u128::from)?, priority))
    };
    let shown: Vec<(u128, u8)> = (0..8).filter_map(packets).collect();
    let (most, priority) = *shown.iter().max()?;
    let sum: u128 = shown.iter().map(|(packets, _)| packets).sum();
    (shown.len() > 1 && most > 0 && most * 100 >= sum * 99).then_some(priority)
}
