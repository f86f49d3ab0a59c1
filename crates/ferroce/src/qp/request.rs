//! Requests for a send queue.

mod queued;

use crate::memory::{Binding, Direction};
use crate::raw::{SendFlags, SendOp};
use crate::{Destination, Local, QpType, RemoteRegion, Span, WcOpcode, raw};

/// A request for [`Qp::post`](crate::Qp::post) or [`Qp::post_batch`](crate::Qp::post_batch).
///
/// ```
/// use std::time::Duration;
/// use ferroce::{Access, Device, QpOptions, Request};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq, mut peer_cq) = (device.alloc_pd()?, device.create_cq(256)?, device.create_cq(256)?);
/// let (mut qp, mut peer) = (pd.rc_qp(&cq, &QpOptions::new())?, pd.rc_qp(&peer_cq, &QpOptions::new())?);
/// qp.connect(&peer.endpoint())?;
/// peer.connect(&qp.endpoint())?;
/// let memory = pd.expose(4096, Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC)?;
/// let (counter, text) = (memory.remote().slice(..8)?, memory.remote().slice(8..)?);
/// peer.recv((), 0)?; // for the immediate
///
/// qp.post_batch(&mut vec![
///     Request::write_inline(b"hello", text).imm(7).unsignaled(),
///     Request::fetch_add(pd.alloc(8)?, counter, 5).id(1),
///     Request::read(pd.alloc(5)?, text).id(2),
/// ])?;
/// assert_eq!(peer_cq.wait(Duration::from_secs(60))?.imm(), Some(7));
/// assert_eq!(cq.wait(Duration::from_secs(60))?.old_value(), Some(0));
/// assert_eq!(cq.wait(Duration::from_secs(60))?.data(), b"hello");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[doc(alias("ibv_send_wr", "WorkRequest"))]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a> {
    pub(super) id: u64,
    pub(super) opcode: WcOpcode,
    addr: u64,
    rkey: u32,
    operands: [u64; 2],
    rider: Rider,
    pub(super) flags: SendFlags,
    pub(super) local: Local,
    /// Inline data that needs no registration.
    pub(super) bytes: &'a [u8],
    /// The length of the remote memory, as far as one request could reach.
    pub(super) room: u32,
    pub(super) needs: Needs<'a>,
}

// It holds the parts of a `SendOp` rather than one, because anything larger is moved by a call to `memcpy`.
const _: () = assert!(size_of::<Request<'_>>() <= 128);

/// What a message carries besides its data.
#[derive(Clone, Copy)]
enum Rider {
    None,
    Imm(u32),
    Invalidate(u32),
}

/// What stands between a request and its post, besides its memory.
#[derive(Clone, Copy)]
pub(super) enum Needs<'a> {
    Nothing,
    Path(&'a Destination),
    Window(&'a (Binding, raw::Bind)),
    /// It was built wrongly, in this way.
    Repair(&'static &'static str),
}

crate::debug_as!(Request<'_>, |it| { id: it.id, op: it.op(), flags: it.flags, local: it.local });

/// The remote side of a request that has none.
const NOWHERE: RemoteRegion = RemoteRegion::new(0, usize::MAX, 0);

impl<'a> Request<'a> {
    #[inline]
    fn new(opcode: WcOpcode, local: Local, remote: RemoteRegion, operands: [u64; 2]) -> Self {
        Self {
            id: 0,
            opcode,
            addr: remote.addr,
            rkey: remote.rkey,
            operands,
            rider: Rider::None,
            flags: SendFlags::SIGNALED,
            local,
            bytes: &[],
            room: remote.len.try_into().unwrap_or(u32::MAX),
            needs: Needs::Nothing,
        }
    }

    /// Sends `local` to the peer's next receive.
    #[inline]
    pub fn send(local: impl Into<Local>) -> Self {
        Self::new(WcOpcode::Send, local.into(), NOWHERE, [0; 2])
    }

    /// As [`send`](Self::send), for up to [`max_inline`](crate::Qp::max_inline) plain bytes, which the post copies.
    #[inline]
    pub fn send_inline(bytes: &'a [u8]) -> Self {
        Self { bytes, ..Self::send(()).inline() }
    }

    /// Writes `local` to the start of `remote`, which must be at least as long.
    #[inline]
    pub fn write(local: impl Into<Local>, remote: RemoteRegion) -> Self {
        Self::new(WcOpcode::Write, local.into(), remote, [0; 2])
    }

    /// As [`write`](Self::write), for up to [`max_inline`](crate::Qp::max_inline) plain bytes, which the post copies.
    #[inline]
    pub fn write_inline(bytes: &'a [u8], remote: RemoteRegion) -> Self {
        Self { bytes, ..Self::write((), remote).inline() }
    }

    /// Fills `local` from the start of `remote`, which must be at least as long.
    #[inline]
    pub fn read(local: impl Into<Local>, remote: RemoteRegion) -> Self {
        Self::new(WcOpcode::Read, local.into(), remote, [0; 2])
    }

    /// Adds to the aligned 64-bit word at the start of `remote`. Its [old value](crate::Completion::old_value) lands
    /// in `local`, which must be 8 bytes long.
    #[inline]
    pub fn fetch_add(local: impl Into<Local>, remote: RemoteRegion, add: u64) -> Self {
        Self::new(WcOpcode::FetchAdd, local.into(), remote, [add, 0])
    }

    /// As [`fetch_add`](Self::fetch_add), but sets the word to `swap` if it is `compare`.
    #[inline]
    pub fn compare_swap(local: impl Into<Local>, remote: RemoteRegion, compare: u64, swap: u64) -> Self {
        Self::new(WcOpcode::CompareSwap, local.into(), remote, [compare, swap])
    }

    /// Stores `bytes` in the aligned word at the start of `remote`, all at once, on devices with
    /// [`ATOMIC_WRITE`](crate::Capabilities::ATOMIC_WRITE).
    #[inline]
    pub fn atomic_write(bytes: [u8; 8], remote: RemoteRegion) -> Self {
        Self::new(WcOpcode::AtomicWrite, Local::None, remote, [u64::from_ne_bytes(bytes), 0])
    }

    /// Invalidates the [key](crate::Window::rkey) of one of our own type 2 windows.
    #[inline]
    pub fn local_invalidate(rkey: u32) -> Self {
        Self::new(WcOpcode::LocalInvalidate, Local::None, RemoteRegion { rkey, ..NOWHERE }, [0; 2])
    }

    pub(super) fn bind(span: Span, bind: &'a (Binding, raw::Bind)) -> Self {
        Self { needs: Needs::Window(bind), ..Self::new(WcOpcode::BindWindow, span.into(), NOWHERE, [0; 2]) }
    }

    /// Sets the value that [`Completion::id`](crate::Completion::id) returns. Default 0; it need not be unique.
    #[inline]
    pub fn id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// Has a SEND or WRITE carry a value to the peer's completion. A WRITE then uses up a receive.
    #[inline]
    pub fn imm(mut self, imm: u32) -> Self {
        match (self.opcode, self.rider) {
            (WcOpcode::Send | WcOpcode::Write, Rider::None | Rider::Imm(_)) => self.rider = Rider::Imm(imm),
            _ => self.needs = Needs::Repair(&"only a WRITE, or a SEND that invalidates nothing, carries an immediate"),
        }
        self
    }

    /// Has a SEND invalidate the peer's type 2 window with this key.
    #[inline]
    pub fn invalidate(mut self, rkey: u32) -> Self {
        match (self.opcode, self.rider) {
            (WcOpcode::Send, Rider::None | Rider::Invalidate(_)) => self.rider = Rider::Invalidate(rkey),
            _ => self.needs = Needs::Repair(&"only a SEND without an immediate can invalidate a peer's key"),
        }
        self
    }

    /// Addresses a datagram.
    #[inline]
    pub fn to(mut self, destination: &'a Destination) -> Self {
        if !matches!(self.needs, Needs::Repair(_)) {
            self.needs = Needs::Path(destination);
        }
        self
    }

    /// Spares the device a completion for this request if it succeeds.
    ///
    /// Its memory is dropped when a later completion of the same send queue is polled, or the QP is reset or dropped.
    /// A request with a [`Buf`](crate::Buf) or a list completes all the same, since that must come back. The library
    /// signals often enough by itself that a queue of unsignaled requests cannot stall, provided that its CQ is polled.
    #[inline]
    pub fn unsignaled(mut self) -> Self {
        self.flags -= SendFlags::SIGNALED;
        self
    }

    /// Wakes a peer that [waits](crate::Cq::arm) for solicited completions only.
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.flags |= SendFlags::SOLICITED;
        self
    }

    /// Holds it back until earlier READs and atomics have completed.
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.flags |= SendFlags::FENCE;
        self
    }

    /// Has the post copy a SEND's or WRITE's buffers, which saves a NIC a trip over the bus.
    #[inline]
    pub fn inline(mut self) -> Self {
        match self.opcode {
            WcOpcode::Send | WcOpcode::Write => self.flags |= SendFlags::INLINE,
            _ => self.needs = Needs::Repair(&"only a SEND or a WRITE can be inline"),
        }
        self
    }

    /// Takes back the memory of a request that was not posted.
    pub fn into_local(self) -> Local {
        self.local
    }

    #[inline(always)]
    pub(super) fn op(&self) -> SendOp {
        let (remote, [first, second]) = (raw::Remote { addr: self.addr, rkey: self.rkey }, self.operands);
        match (self.opcode, self.rider, self.needs) {
            (WcOpcode::Write, Rider::Imm(imm), _) => SendOp::WriteWithImm(remote, imm),
            (WcOpcode::Write, ..) => SendOp::Write(remote),
            (WcOpcode::Read, ..) => SendOp::Read(remote),
            (WcOpcode::FetchAdd, ..) => SendOp::FetchAdd { remote, add: first },
            (WcOpcode::CompareSwap, ..) => SendOp::CompareSwap { remote, compare: first, swap: second },
            (WcOpcode::AtomicWrite, ..) => SendOp::AtomicWrite(remote, first.to_ne_bytes()),
            (WcOpcode::LocalInvalidate, ..) => SendOp::LocalInvalidate(self.rkey),
            (.., Needs::Window((_, bind))) => SendOp::BindWindow(*bind),
            (_, Rider::Imm(imm), _) => SendOp::SendWithImm(imm),
            (_, Rider::Invalidate(rkey), _) => SendOp::SendWithInvalidate(rkey),
            (_, Rider::None, _) => SendOp::Send,
        }
    }

    /// Whether the transport has this operation. Some NICs' libraries do not check, and misread the request.
    #[inline(always)]
    pub(super) fn suits(&self, qp_type: QpType) -> bool {
        qp_type == QpType::Rc
            || match self.opcode {
                WcOpcode::Send => !matches!(self.rider, Rider::Invalidate(_)),
                WcOpcode::Write | WcOpcode::BindWindow | WcOpcode::LocalInvalidate => qp_type == QpType::Uc,
                _ => false,
            }
    }

    #[inline(always)]
    pub(super) fn direction(&self) -> Direction {
        match self.opcode {
            WcOpcode::Read | WcOpcode::FetchAdd | WcOpcode::CompareSwap => Direction::In,
            _ if self.flags.contains(SendFlags::INLINE) => Direction::Inline,
            _ => Direction::Out,
        }
    }
}
