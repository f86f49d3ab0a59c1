//! One end of every case: an open device with a domain and a CQ, and the checks that cases share.

#![expect(missing_docs, reason = "only the cases use these, and the names say enough")]

pub(crate) mod gaps;

use std::fmt::Debug;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use ferroce::{
    Access, Buf, Completion, Cq, Device, DeviceKind, Errno, EventKind, Exposed, GidType, LinkLayer, Pd, QpOptions,
    RcQp, Subject, UcQp, WcOpcode, WcStatus,
};

use crate::rig;

/// How long anything that must happen may take, on an emulated or busy machine.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// How long something that must not happen is waited for.
pub const MOMENT: Duration = Duration::from_millis(30);
pub const REMOTE: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);

/// One of a side's addresses, such as [`Side::ipv4`].
pub type Address = fn(&Side) -> Result<IpAddr>;

pub struct Side {
    pub device: Device,
    pub pd: Pd,
    pub cq: Cq,
    host: usize,
}

impl Side {
    pub(crate) fn open(host: usize) -> Result<Self> {
        let device = rig::current().open(host)?;
        Ok(Self { pd: device.alloc_pd()?, cq: device.create_cq(1024)?, device, host })
    }

    /// Another side on the same host.
    pub fn neighbour(&self) -> Result<Self> {
        Self::open(self.host)
    }

    pub fn is_infiniband(&self) -> bool {
        self.device.query_port(self.device.port()).is_ok_and(|port| port.link_layer == LinkLayer::InfiniBand)
    }

    /// The port's first address that is `wanted`. A loopback address comes before the others.
    pub fn address(&self, wanted: impl Fn(&IpAddr) -> bool) -> Result<IpAddr> {
        if self.is_infiniband() {
            let own = (self.device.kind() == DeviceKind::Soft).then_some(IpAddr::from([127, 0, 0, 1]));
            return Ok(rig::current().ipoib_address().or(own).filter(wanted).ok_or(&gaps::IPOIB)?);
        }
        let mut gids = self.device.gids(self.device.port())?;
        gids.sort_by_key(|entry| entry.foreign);
        let addresses = gids.iter().filter(|entry| entry.gid_type == GidType::RoceV2).map(|entry| entry.gid.to_ip());
        Ok(addresses.filter(wanted).min_by_key(|address| !address.is_loopback()).ok_or(&gaps::ADDRESS)?)
    }

    pub fn ipv4(&self) -> Result<IpAddr> {
        self.address(IpAddr::is_ipv4)
    }

    pub fn ipv6(&self) -> Result<IpAddr> {
        self.address(|address| matches!(address, IpAddr::V6(v6) if !v6.is_unicast_link_local()))
    }

    pub fn link_local(&self) -> Result<IpAddr> {
        self.address(|address| matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()))
    }

    /// The defaults, but with a second's wait for an acknowledgement, and on loopback if the port has that.
    pub fn options(&self) -> QpOptions {
        let options = QpOptions::new().timeout(18);
        match self.address(IpAddr::is_loopback) {
            Ok(loopback) if !self.is_infiniband() => options.address(loopback),
            _ => options,
        }
    }

    pub fn mtu(&self) -> Result<usize> {
        Ok(self.device.query_port(self.device.port())?.active_mtu.bytes() as usize)
    }

    /// A buffer that holds [`pattern`].
    pub fn data(&self, len: usize) -> Result<Buf> {
        Ok(self.pd.alloc_from(&pattern(len))?)
    }

    /// Memory that holds [`pattern`], which peers may use in every way.
    pub fn source(&self, len: usize) -> Result<Exposed> {
        let exposed = self.pd.expose(len, REMOTE)?;
        exposed.write(0, &pattern(len))?;
        Ok(exposed)
    }

    /// A buffer whose key this side's QPs may not use.
    pub fn foreign(&self, len: usize) -> Result<Buf> {
        Ok(self.device.alloc_pd()?.alloc(len)?)
    }

    #[track_caller]
    #[expect(clippy::should_implement_trait, reason = "it waits, and fails where none comes")]
    pub fn next(&mut self) -> Result<Completion> {
        let caller = std::panic::Location::caller();
        self.cq.wait(PATIENCE).with_context(|| format!("waiting at {caller}"))
    }

    /// The next completion, which must be the success of the request `id`.
    #[track_caller]
    pub fn succeeds(&mut self, id: u64, opcode: WcOpcode) -> Result<Completion> {
        let completion = self.next()?;
        assert_eq!((completion.id(), completion.status()), (id, WcStatus::Success), "{:?}", completion.result());
        assert_eq!(completion.opcode(), opcode);
        Ok(completion)
    }

    /// The next completion must be the failure of the request `id`, with one of `statuses`.
    #[track_caller]
    pub fn fails_as(&mut self, id: u64, statuses: &[WcStatus]) -> Result<Completion> {
        let completion = self.next()?;
        let found = (completion.id(), completion.status());
        assert!(found.0 == id && statuses.contains(&found.1), "{found:?} is not request {id} with {statuses:?}");
        assert_eq!(completion.result().err().and_then(|error| error.status()), Some(found.1));
        Ok(completion)
    }

    #[track_caller]
    pub fn fails(&mut self, id: u64, status: WcStatus) -> Result<Completion> {
        self.fails_as(id, &[status])
    }

    /// As [`fails`](Self::fails), for a fault in the request's own buffer.
    #[track_caller]
    pub fn fails_locally(&mut self, id: u64, status: WcStatus) -> Result<Completion> {
        self.fails_as(id, &gaps::LOCAL_STATUS.allows(self, status, WcStatus::LocalQpOperation))
    }

    /// As [`fails`](Self::fails), for a fault that the device finds before it sends anything.
    #[track_caller]
    pub fn fails_unsent(&mut self, id: u64, status: WcStatus) -> Result<Completion> {
        let mut statuses = gaps::FLUSHED_FAULT.allows(self, status, WcStatus::Flushed);
        if status == WcStatus::LocalProtection {
            statuses.extend(gaps::LOCAL_STATUS.on(self).then_some(WcStatus::LocalQpOperation));
        }
        self.fails_as(id, &statuses)
    }

    /// Nothing completes for a [`MOMENT`].
    #[track_caller]
    pub fn stays_quiet(&mut self) {
        let outcome = self.cq.wait(MOMENT);
        assert!(outcome.as_ref().is_err_and(|error| error.errno() == Errno::ETIMEDOUT), "{outcome:?}");
    }

    /// Whether an event comes within `timeout`. Others, which devices add as they like, are passed over.
    pub fn sees_event(&self, kind: EventKind, subject: Subject, timeout: Duration) -> Result<bool> {
        while let Some(event) = self.device.wait_event(timeout)? {
            if (event.kind, event.subject) == (kind, subject) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[track_caller]
    pub fn gets_event(&self, kind: EventKind, subject: Subject) -> Result<()> {
        assert!(self.sees_event(kind, subject, PATIENCE)?, "no {kind} event came");
        Ok(())
    }
}

/// Bytes in which a misplaced packet shows: the period is prime, and none is zero.
pub fn pattern(len: usize) -> Vec<u8> {
    (1..=251).collect::<Vec<u8>>().repeat(len.div_ceil(251))[..len].to_vec()
}

pub fn rc_pair(a: &Side, b: &Side) -> Result<(RcQp, RcQp)> {
    rc_pair_with(a, b, |options| options)
}

/// Two connected QPs, whose options both went through `change`.
pub fn rc_pair_with(a: &Side, b: &Side, change: impl Fn(QpOptions) -> QpOptions) -> Result<(RcQp, RcQp)> {
    connect(a.pd.rc_qp(&a.cq, &change(a.options()))?, b.pd.rc_qp(&b.cq, &change(b.options()))?)
}

pub fn uc_pair(a: &Side, b: &Side) -> Result<(UcQp, UcQp)> {
    connect(a.pd.uc_qp(&a.cq, &a.options())?, b.pd.uc_qp(&b.cq, &b.options())?)
}

type Pair<T> = (ferroce::Qp<T>, ferroce::Qp<T>);

pub fn connect<T: ferroce::Connected>(mut qp: ferroce::Qp<T>, mut peer: ferroce::Qp<T>) -> Result<Pair<T>> {
    qp.connect(&peer.endpoint())?;
    peer.connect(&qp.endpoint())?;
    Ok((qp, peer))
}

/// Sends `len` bytes from `qp` on `a` to `peer` on `b`, and checks both completions and the bytes.
#[track_caller]
pub fn exchange<T: ferroce::Connected>(
    (a, qp): (&mut Side, &mut ferroce::Qp<T>),
    (b, peer): (&mut Side, &mut ferroce::Qp<T>),
    len: usize,
) -> Result<()> {
    peer.recv(b.pd.alloc(len + 8)?, 102)?;
    qp.send(a.data(len)?, 101)?;
    assert_eq!(a.succeeds(101, WcOpcode::Send)?.qp_num(), qp.qp_num());
    let received = b.succeeds(102, WcOpcode::Recv)?;
    assert_eq!((received.qp_num(), received.byte_len(), received.imm()), (peer.qp_num(), len, None));
    assert!(received.data() == pattern(len), "a message of {len} bytes arrived changed");
    Ok(())
}

/// Waits for what no completion announces.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = rig::now();
    while !holds()? {
        assert!(rig::now() - start < PATIENCE, "the condition never came to hold");
        rig::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// A call must fail with `errno`, and its reason must mention `cause`.
#[track_caller]
pub fn refused<T: Debug>(outcome: Result<T, impl Into<ferroce::Error>>, errno: Errno, cause: &str) {
    let error = outcome.map_err(Into::into).expect_err("the call should have failed");
    assert!(error.errno() == errno && error.reason().contains(cause), "expected {errno} and {cause:?}: {error}");
}
