//! Asks every process, and falls back on the list of QPs of one that cannot answer.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use ferroce_soft::inquiry::{self, Holder, Inquiry};

use super::model::{Device, Process};
use super::visit::{network_of, visit};

/// How long the processes of one batch have to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// How many processes are asked at once. Each of up to 16 NICs takes two of our descriptors.
const BATCH: usize = 24;

pub(super) fn processes() -> Vec<Process> {
    let mut processes = Vec::new();
    for batch in inquiry::holders().chunks(BATCH) {
        let asked: Vec<_> = batch.iter().map(ask).collect();
        let until = Instant::now() + ANSWER_TIMEOUT;
        processes.extend(batch.iter().zip(asked).filter_map(|(holder, asked)| await_answer(holder, asked, until)));
    }
    processes
}

struct Asked {
    host: Option<String>,
    /// By slot.
    inquiries: Vec<Result<Inquiry, String>>,
}

fn ask(holder: &Holder) -> Asked {
    let (mut host, is_stopped) = (None, is_stopped(&holder.thread));
    let inquiries = holder.slots.iter().map(|slot| {
        let (name, socket) = visit(&holder.thread).map_err(|error| {
            format!("its network namespace cannot be entered ({error}); run `ferroce status` there")
        })?;
        host = Some(name);
        // A stopped process accepts no connection, and ours would fill the backlog that its peers need.
        if is_stopped { Err("it has just been continued".into()) } else { slot.ask(socket).map_err(unanswered) }
    });
    Asked { inquiries: inquiries.collect(), host }
}

/// `None` if the process has ended meanwhile.
fn await_answer(holder: &Holder, Asked { host, inquiries }: Asked, until: Instant) -> Option<Process> {
    let mut error = None;
    let devices = holder.slots.iter().zip(inquiries).map(|(slot, inquiry)| {
        let answer = inquiry.and_then(|inquiry| inquiry.answer(until).map_err(unanswered)).and_then(|answer| {
            serde_json::from_slice(&answer)
                .map_err(|_| "it gives no status; it is closing the device, or has another release of ferroce".into())
        });
        answer.unwrap_or_else(|why| {
            error = Some(why);
            Device { qps: slot.qps.iter().map(Into::into).collect(), ..Device::default() }
        })
    });
    let mut devices: Vec<_> = devices.collect();
    devices.sort_by(|one, other| one.name.cmp(&other.name));
    let name = String::from_utf8_lossy(&fs::read(holder.thread.join("comm")).ok()?).trim_end().into();
    let stopped = error.is_some() && is_stopped(&holder.thread);
    let (error, network) = (error.filter(|_| !stopped), network_of(&holder.thread));
    Some(Process { pid: holder.pid, name, host, stopped, error, devices, network })
}

fn unanswered(error: io::Error) -> String {
    match error.kind() {
        ErrorKind::TimedOut => {
            format!("it has not answered in {ANSWER_TIMEOUT:?}; it may be frozen, or short of a core")
        }
        _ => format!("it cannot be asked: {error}"),
    }
}

/// Whether a signal or a debugger has stopped a thread.
fn is_stopped(thread: &Path) -> bool {
    let status = fs::read(thread.join("status")).unwrap_or_default();
    status.split(|&byte| byte == b'\n').any(|line| matches!(line.strip_prefix(b"State:\t"), Some([b'T' | b't', ..])))
}
