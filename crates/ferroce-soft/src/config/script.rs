//! The syntax of scripted faults: `FAULT[=VALUE]@WHEN`.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use ferroce_device::port::GID_TABLE_LEN;
use ferroce_provider::Errno;
use ferroce_units::format_time;

use super::values::time_up_to;
use super::{Parsed, keyword, tidy};

const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);

/// What verbs are documented to fail with.
const ERRNOS: [Errno; 8] = [
    Errno::ENOMEM,
    Errno::EINVAL,
    Errno::EFAULT,
    Errno::EPERM,
    Errno::EAGAIN,
    Errno::EIO,
    Errno::ETIMEDOUT,
    Errno::EOPNOTSUPP,
];

macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($variant:ident $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $type {
            $($variant,)*
        }

        impl $type {
            const NAMES: &[&str] = &[$($name),*];

            fn find(word: &str) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|known| keyword(known.name()) == word)
            }

            pub(crate) fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }
    };
}

named! {
    /// A kind of packet that a script can count.
    Class {
        Send "send",
        Write "write",
        ReadRequest "read-request",
        ReadResponse "read-response",
        AtomicRequest "atomic-request",
        AtomicResponse "atomic-response",
        Ack "ack",
        Nak "nak",
        Cnp "cnp",
        CmReq "cm-req",
        CmRep "cm-rep",
        CmRtu "cm-rtu",
        CmRej "cm-rej",
        CmDreq "cm-dreq",
        CmDrep "cm-drep",
        Any "packet",
    }
}

named! {
    /// A verb that a script can count.
    Call {
        AllocPd "alloc_pd",
        RegMr "reg_mr",
        AllocMw "alloc_mw",
        CreateCq "create_cq",
        CreateQp "create_qp",
        ModifyQp "modify_qp",
        CreateSrq "create_srq",
        CreateAh "create_ah",
        AttachMcast "attach_mcast",
        PostSend "post_send",
        PostRecv "post_recv",
        PostSrqRecv "post_srq_recv",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Drop,
    Reorder,
    Duplicate,
    Corrupt,
    Fail(Errno),
    /// For so long, or for good.
    PortDown(Option<Duration>),
    QpError,
    /// The GID at this index.
    MoveGid(u32),
    /// Of the whole device.
    Reset,
}

/// Packets and calls are counted from 1. A range without an end ends at `u64::MAX`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum When {
    Packet(Class, RangeInclusive<u64>),
    Call(Call, RangeInclusive<u64>),
    /// Since the device was opened.
    Time(Duration),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Scripted {
    pub(crate) action: Action,
    pub(crate) when: When,
}

impl Scripted {
    /// `None` if this is no scripted fault.
    pub(super) fn parse(name: &str, value: Option<&str>, when: Option<&str>) -> Parsed<Option<Self>> {
        let (action, example) = match name {
            "loss" | "reorder" | "duplicate" | "corrupt" if when.is_none() => return Ok(None),
            "drop" | "loss" => (Action::Drop, "drop@read-response:2; at random, it is loss=1%"),
            "reorder" => (Action::Reorder, "reorder@write:2"),
            "duplicate" => (Action::Duplicate, "duplicate@atomic-request:1"),
            "corrupt" => (Action::Corrupt, "corrupt@send:3"),
            "fail" => (Action::Fail(value.map_or(Ok(Errno::ENOMEM), parse_errno)?), "fail@reg_mr:5"),
            "port-down" => (Action::PortDown(value.map(parse_outage).transpose()?), "port-down=200ms@1s"),
            "qp-error" => (Action::QpError, "qp-error@send:10"),
            "reset" => (Action::Reset, "reset@1s"),
            "move-gid" => (Action::MoveGid(value.map_or(Ok(0), parse_gid_index)?), "move-gid=3@1s"),
            _ => return Ok(None),
        };
        let wrong = |why| Err(format!("{name} {why}, as in {example}"));
        let Some(when) = when.map(When::parse).transpose()? else { return wrong("needs an @ and its moment") };
        if value.is_some() && !matches!(action, Action::Fail(_) | Action::PortDown(_) | Action::MoveGid(_)) {
            return wrong("takes no value before an @");
        }
        let is_event = matches!(action, Action::PortDown(_) | Action::QpError | Action::MoveGid(_) | Action::Reset);
        match (action, &when) {
            (_, When::Packet(_, range) | When::Call(_, range)) if is_event && range.start() != range.end() => {
                wrong("happens once, and takes no range")
            }
            (Action::Fail(_), When::Packet(..) | When::Time(_)) => wrong("needs a call"),
            (Action::Fail(_), _) | (_, When::Packet(..)) => Ok(Some(Self { action, when })),
            _ if is_event => Ok(Some(Self { action, when })),
            _ => wrong("needs a packet"),
        }
    }
}

impl When {
    fn parse(text: &str) -> Parsed<Self> {
        if text.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            return time_up_to(text, LONGEST).map(Self::Time).map_err(|why| format!("{why}; {}", moments()));
        }
        let (subject, numbers) = text.split_once(':').unwrap_or((text, ""));
        let word = keyword(subject);
        let range = || {
            parse_range(numbers)
                .ok_or_else(|| format!("say which, counting from 1: {subject}:2, {subject}:2-4 or {subject}:2-"))
        };
        match (Class::find(&word), Call::find(word.strip_prefix("ibv-").unwrap_or(&word))) {
            (Some(class), _) => Ok(Self::Packet(class, range()?)),
            (_, Some(call)) => Ok(Self::Call(call, range()?)),
            _ => Err(format!("{subject:?} is not a packet or a call; {}", moments())),
        }
    }
}

fn moments() -> String {
    let (packets, calls) = (Class::NAMES.join(", "), Call::NAMES.join(", "));
    format!("after the @ comes a time such as 1s, PACKET:N or CALL:N; the packets are {packets}; the calls are {calls}")
}

fn parse_range(text: &str) -> Option<RangeInclusive<u64>> {
    // Editors turn a hyphen between numbers into a dash.
    let (first, last) = text.split_once(['-', '\u{2013}']).unwrap_or((text, text));
    let (first, last) = (tidy(first).parse().ok()?, tidy(last));
    let last = if last.is_empty() { u64::MAX } else { last.parse().ok()? };
    (1..=last).contains(&first).then_some(first..=last)
}

fn parse_errno(text: &str) -> Parsed<Errno> {
    let known = ERRNOS.into_iter().find(|errno| errno.to_string().eq_ignore_ascii_case(text));
    known.ok_or_else(|| {
        let names = ERRNOS.map(|errno| errno.to_string()).join(", ");
        format!("{text:?} is not one of the errors {names}; the form is fail=EFAULT@reg_mr:5")
    })
}

fn parse_outage(text: &str) -> Parsed<Duration> {
    time_up_to(text, LONGEST).map_err(|why| format!("{why}; the form is port-down=200ms@1s"))
}

fn parse_gid_index(text: &str) -> Parsed<u32> {
    let index = text.parse().ok().filter(|&index| index < GID_TABLE_LEN);
    index.ok_or_else(|| format!("it needs a GID index below {GID_TABLE_LEN}, as in move-gid=3@1s"))
}

impl fmt::Display for Scripted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.action {
            Action::Drop => write!(f, "drop"),
            Action::Reorder => write!(f, "reorder"),
            Action::Duplicate => write!(f, "duplicate"),
            Action::Corrupt => write!(f, "corrupt"),
            Action::Fail(Errno::ENOMEM) => write!(f, "fail"),
            Action::Fail(errno) => write!(f, "fail={errno}"),
            Action::PortDown(None) => write!(f, "port-down"),
            Action::PortDown(Some(time)) => write!(f, "port-down={}", format_time(time)),
            Action::QpError => write!(f, "qp-error"),
            Action::Reset => write!(f, "reset"),
            Action::MoveGid(0) => write!(f, "move-gid"),
            Action::MoveGid(index) => write!(f, "move-gid={index}"),
        }?;
        let (subject, range) = match &self.when {
            When::Packet(class, range) => (class.name(), range),
            When::Call(call, range) => (call.name(), range),
            When::Time(time) => return write!(f, "@{}", format_time(*time)),
        };
        match (*range.start(), *range.end()) {
            (first, last) if first == last => write!(f, "@{subject}:{first}"),
            (first, u64::MAX) => write!(f, "@{subject}:{first}-"),
            (first, last) => write!(f, "@{subject}:{first}-{last}"),
        }
    }
}
