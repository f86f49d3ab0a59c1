//! The status for people.

use indicatif::DecimalBytes;
use nix::unistd::geteuid;

use super::model::{Cq, Device, Qp, Status, Traffic};

pub(super) fn render(Status { processes, fabrics }: &Status) -> String {
    let mut lines = Vec::new();
    for process in processes {
        let trouble = match &process.error {
            _ if process.stopped => ": stopped by a signal or a debugger, and its soft device with it".into(),
            Some(error) => format!(": {error}"),
            None => String::new(),
        };
        lines.push(format!("{}{trouble}", process.title()));
        process.devices.iter().for_each(|device| add_device(device, &mut lines));
    }
    if processes.is_empty() {
        lines.push(format!("No process of user {} has a soft device open.", geteuid()));
    }
    lines.extend(fabrics.iter().flat_map(|fabric| fabric.lines()));
    // A process chooses its name, and this goes to a terminal.
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}

fn add_device(device: &Device, lines: &mut Vec<String>) {
    if let (Some(name), Some(state)) = (&device.name, &device.port_state) {
        let address = device.address.map(|address| format!(" at {address}")).unwrap_or_default();
        lines.push(format!("  {name}{address}, {state}{}", traffic(device.counters, device.rates)));
    }
    lines.extend(device.listeners.iter().map(|own| format!("    listens on {} ({})", own.address, own.port_space)));
    lines.extend(device.handshakes.iter().map(|handshake| format!("    {handshake}")));
    let qps = device.qps.iter().map(|qp| (qp_line(qp), &qp.waiting));
    for (line, waiting) in qps.chain(device.cqs.iter().map(|cq| (cq_line(cq), &cq.waiting))) {
        lines.push(format!("    {line}"));
        lines.extend(waiting.as_ref().map(|waiting| format!("      {waiting}")));
    }
}

fn qp_line(qp: &Qp) -> String {
    let mut line = format!("QP {} {} {}", qp.qp_num, qp.qp_type, qp.state);
    if let Some(peer) = qp.peer {
        line += &format!(" -> QP {}", peer.qp_num);
        line.extend(peer.address.map(|address| format!(" at {address}")));
        line.extend(peer.pid.map(|pid| format!(" in process {pid}")));
    }
    if let (Some(sends), Some(send_cq), Some(receives), Some(recv_cq)) = (qp.sends, qp.send_cq, qp.receives, qp.recv_cq)
    {
        let shared = if qp.has_srq == Some(true) { "shared " } else { "" };
        line += &format!(": sends {sends} (CQ {send_cq}), {shared}receives {receives} (CQ {recv_cq})");
    }
    line + &traffic(qp.counters, qp.rates)
}

fn cq_line(cq: &Cq) -> String {
    let armed = match cq.armed.as_str() {
        "yes" => "armed",
        "solicited" => "armed for solicited completions",
        _ if cq.has_channel => "not armed",
        _ => "no channel",
    };
    format!("CQ {}: unpolled {} of {}, {armed}", cq.number, cq.unpolled, cq.capacity)
}

fn traffic(counters: Option<Traffic>, rates: Option<Traffic>) -> String {
    let (Some(traffic), unit) = (rates.or(counters), if rates.is_some() { "/s" } else { "" }) else {
        return String::new();
    };
    let [sent, received] = [traffic.sent_bytes, traffic.rcvd_bytes].map(DecimalBytes);
    match traffic.retransmitted_pkts {
        0 => format!("; out {sent}{unit}, in {received}{unit}"),
        again => format!("; out {sent}{unit}, in {received}{unit}, packets resent {again}{unit}"),
    }
}
