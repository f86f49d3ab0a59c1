//! The files in a port's `hw_counters` and `counters`, which are brought up to date whenever a program names them.

use std::fs;
use std::io;
use std::path::Path;

use ferroce_provider::Counters;

use super::tree;

/// The counts that Linux has under a second name: where it is, whose count it is, and in units of how many.
const ALIASES: [(&str, &str, u64); 9] = [
    ("hw_counters/rnr_nak_retry_err", "rcvd_rnr_err", 1),
    ("hw_counters/out_of_seq_request", "out_of_sequence", 1),
    ("hw_counters/rcvd_seq_err", "packet_seq_err", 1),
    ("hw_counters/send_rnr_err", "out_of_buffer", 1),
    ("counters/port_xmit_packets", "sent_pkts", 1),
    ("counters/port_rcv_packets", "rcvd_pkts", 1),
    ("counters/port_xmit_data", "sent_bytes", 4),
    ("counters/port_rcv_data", "rcvd_bytes", 4),
    ("counters/link_downed", "link_downed", 1),
];

/// Each file's path within a port's directory, and its line.
pub(super) fn files(counts: impl IntoIterator<Item = (&'static str, u64)>) -> impl Iterator<Item = (String, String)> {
    counts.into_iter().flat_map(|(name, count)| {
        let aliases = ALIASES.into_iter().filter(move |(_, of, _)| *of == name);
        let aliases = aliases.map(move |(path, _, unit)| (path.to_owned(), (count / unit).to_string()));
        aliases.chain([(format!("hw_counters/{name}"), count.to_string())])
    })
}

pub(super) fn zeros() -> impl Iterator<Item = (String, String)> {
    files(Counters::default().iter())
}

/// Whether `path` names a count, or a directory of them.
pub(super) fn are_named_by(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').any(|name| matches!(name, b"counters" | b"hw_counters"))
}

/// Rewrites the files that have changed. A reader sees the old one or the new.
pub(super) fn refresh(port: &Path, counts: &[(&'static str, u64)]) -> io::Result<()> {
    for (name, line) in files(counts.iter().copied()) {
        let path = port.join(name);
        if fs::read_to_string(&path)?.trim_end() != line {
            let temporary = tree::temporary_beside(&port.join("count"));
            tree::write_line(&temporary, &line).and_then(|()| fs::rename(&temporary, path))?;
        }
    }
    Ok(())
}
