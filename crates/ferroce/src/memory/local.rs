//! The local memory of a request, and its scatter/gather list.

use std::mem::{MaybeUninit, transmute};
use std::ops::Range;
use std::sync::Arc;

use super::region::Region;
use crate::{Buf, Frozen, Pd, Span, raw};

/// The local memory of a request. It moves in at the post, and out in the [`Completion`](crate::Completion).
///
/// Calls take `impl Into<Local>`: pass a [`Buf`], a [`Frozen`], a [`Span`], `()`, or an array or `Vec` of them.
#[derive(Debug, Default)]
#[non_exhaustive]
#[doc(alias("ibv_sge", "sg_list"))]
pub enum Local {
    /// No memory: an empty message, inline data, or a receive that only takes an immediate.
    #[default]
    None,
    /// An owned buffer.
    Buf(Buf),
    /// A shared buffer, which can be sent but not filled.
    Frozen(Frozen),
    /// Part of exposed memory.
    Span(Span),
    /// Pieces to gather or scatter, in order; none is a list itself. Post a returned list again to avoid allocating.
    List(Vec<Local>),
}

type Word = MaybeUninit<*const ()>;

/// What a request does with its local memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// The device reads it.
    Out,
    /// The provider reads it during the post, by its address in this process.
    Inline,
    /// A READ or an atomic fills it to its length.
    In,
    /// A receive fills it, up to its capacity.
    Receive,
}

/// Turns local memory into scatter/gather entries, refusing what would let the device break Rust's rules.
#[derive(Clone, Copy)]
pub(crate) struct Gather {
    /// The device of the queue. Another's keys could by chance name a buffer that the program is using.
    pub(crate) device_id: u64,
    pub(crate) direction: Direction,
}

impl Gather {
    /// Appends the entries to `list`, and returns their total length.
    ///
    /// Empty pieces make no entry, because ConnectX reads a length of 0 as 2 GiB.
    #[inline(always)]
    pub(crate) fn entries(self, local: &Local, list: &mut Vec<raw::Sge>) -> Result<u32, &'static str> {
        if let Local::List(pieces) = local {
            return self.pieces(pieces, list);
        }
        let sge = self.entry(local)?;
        if sge.length > 0 {
            list.push(sge);
        }
        Ok(sge.length)
    }

    fn pieces(self, pieces: &[Local], list: &mut Vec<raw::Sge>) -> Result<u32, &'static str> {
        pieces.iter().try_fold(0u32, |total, piece| {
            let sge = self.entry(piece)?;
            list.extend((sge.length > 0).then_some(sge));
            total.checked_add(sge.length).ok_or(TOO_LONG)
        })
    }

    /// The entry for memory that is not a list. Its length may be 0.
    #[inline(always)]
    fn entry(self, piece: &Local) -> Result<raw::Sge, &'static str> {
        let (region, addr, len): (&Region, _, _) = match (piece, self.direction) {
            (Local::Buf(buf), Direction::Receive) => (&buf.region, buf.addr(), buf.capacity()),
            (Local::Buf(buf), _) => (&buf.region, buf.addr(), buf.used()),
            (Local::Frozen(Frozen { buf, range }), Direction::Out | Direction::Inline) => {
                (&buf.region, buf.addr() + range.start as u64, range.len())
            }
            (Local::Frozen(_), _) => return Err(FROZEN),
            (Local::Span(_), Direction::Inline) => return Err("exposed memory cannot be sent inline"),
            (Local::Span(span), Direction::Receive) if !span.region.takes_receives() => {
                return Err("a receive needs exposed memory with LOCAL_WRITE, and neither a chosen iova nor a dma-buf");
            }
            (Local::Span(span), _) => (&span.region, span.iova(), span.range.len()),
            (Local::None, _) => return Ok(raw::Sge::default()),
            (Local::List(_), _) => return Err(NESTED),
        };
        let lkey = if region.device_id == self.device_id {
            region.mr.lkey
        } else {
            region.lkey_on(self.device_id).ok_or("the memory is registered with another Device than the queue's")?
        };
        Ok(raw::Sge { addr, length: u32::try_from(len).map_err(|_| TOO_LONG)?, lkey })
    }
}

const FROZEN: &str = "a frozen buffer cannot be filled";
const NESTED: &str = "a scatter/gather list cannot hold another list";
const TOO_LONG: &str = "a request cannot move 4 GiB or more";

impl Local {
    /// The pieces of a list, or else just this.
    #[inline]
    pub fn pieces(&self) -> &[Self] {
        match self {
            Self::List(pieces) => pieces,
            piece => std::slice::from_ref(piece),
        }
    }

    /// The bytes of a [`Buf`] or [`Frozen`].
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Buf(buf) => Some(buf),
            Self::Frozen(frozen) => Some(frozen),
            _ => None,
        }
    }

    /// The buffer, if this is one [`Buf`].
    #[inline]
    pub fn into_buf(self) -> Option<Buf> {
        match self {
            Self::Buf(buf) => Some(buf),
            _ => None,
        }
    }

    /// The region of a piece, and the bytes of it that a send request moves.
    #[inline]
    fn extent(&self) -> Option<(&Arc<Region>, Range<usize>)> {
        match self {
            Self::Buf(buf) => Some((&buf.region, buf.offset()..buf.offset() + buf.used())),
            Self::Frozen(Frozen { buf, range }) => {
                Some((&buf.region, buf.offset() + range.start..buf.offset() + range.end))
            }
            Self::Span(span) => Some((&span.region, span.range())),
            Self::None | Self::List(_) => None,
        }
    }

    /// How many bytes a send request moves.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.pieces().iter().filter_map(Self::extent).map(|(_, range)| range.len()).sum()
    }

    /// Makes sure that QPs of `pd` can use it, since a device answers any other memory by breaking the QP.
    /// Memory of another device is registered here too, unless that would give peers a key. Returns its
    /// [`len`](Self::len).
    #[inline]
    pub(crate) fn admit(&self, pd: &Pd) -> crate::Result<usize> {
        match self {
            Self::Buf(buf) if buf.region.pd.is(pd) => Ok(buf.used()),
            _ => self.admit_pieces(pd),
        }
    }

    fn admit_pieces(&self, pd: &Pd) -> crate::Result<usize> {
        self.pieces().iter().try_fold(0, |len, piece| {
            let Some((region, range)) = piece.extent() else { return Ok(len) };
            if !region.pd.is(pd) {
                region.mr_in(pd, !matches!(piece, Self::Span(_)))?;
            }
            Ok(len + range.len())
        })
    }

    /// Its bytes in order, as spans of at most `limit` bytes, for requests that send them or, if `filled`, fill them.
    ///
    /// # Safety
    ///
    /// While a request holds one of the spans, it is not used, and dropped only by [`retire`](Self::retire). The
    /// program gets none of them.
    pub(crate) unsafe fn spans(&self, limit: usize, filled: bool) -> Result<Vec<Span>, &'static str> {
        let mut spans = Vec::new();
        for piece in self.pieces() {
            match (piece, piece.extent()) {
                (Self::Frozen(_), _) if filled => return Err(FROZEN),
                (Self::List(_), _) => return Err(NESTED),
                (_, None) => {}
                (_, Some((region, all))) => spans.extend(
                    (all.clone().step_by(limit))
                        .map(|start| Span { region: Arc::clone(region), range: start..all.end.min(start + limit) }),
                ),
            }
        }
        Ok(spans)
    }

    /// Drops memory whose [`spans`](Self::spans) a device may still use. They keep its region, and this keeps a pool
    /// from ever handing the buffer out again.
    pub(crate) fn retire(self) {
        for (region, range) in self.pieces().iter().filter_map(Self::extent).filter(|(_, range)| !range.is_empty()) {
            region.chunks.iter().for_each(|chunks| chunks.share(range.start));
        }
    }

    /// Reads it a word at a time.
    ///
    /// It was usually written that way a moment before, and one wide load of several recent stores stalls the
    /// processor for about as long as all the rest of a post takes. Volatile loads are not merged by the compiler.
    ///
    /// # Safety
    ///
    /// As for [`std::ptr::read`].
    #[inline(always)]
    pub(crate) unsafe fn read(from: *const Self) -> Self {
        let from = from.cast::<Word>();
        // SAFETY: `transmute` checks that it is five words, which keep its padding and provenance.
        unsafe {
            let word = |at| from.add(at).read_volatile();
            transmute::<[Word; 5], Self>([word(0), word(1), word(2), word(3), word(4)])
        }
    }

    /// The same, moved as five words rather than as a block, so that the compiler can keep them in registers.
    #[inline(always)]
    pub(crate) fn rebuilt(self) -> Self {
        // SAFETY: as in `read`.
        unsafe {
            let [a, b, c, d, e] = transmute::<Self, [Word; 5]>(self);
            transmute::<[Word; 5], Self>([a, b, c, d, e])
        }
    }

    /// Whether the program would lose a buffer if this were dropped.
    #[inline]
    pub(crate) fn must_return(&self) -> bool {
        matches!(self, Self::Buf(_) | Self::List(_))
    }

    /// Gives each buffer the length of its share of a received message.
    #[inline(always)]
    pub(crate) fn set_received(&mut self, len: usize) {
        match self {
            Self::Buf(buf) => buf.set_len(len.min(buf.capacity())),
            Self::List(pieces) => Self::share_out(pieces, len),
            _ => {}
        }
    }

    fn share_out(pieces: &mut [Self], mut len: usize) {
        for piece in pieces {
            len -= match piece {
                Self::Buf(buf) => {
                    buf.set_len(len.min(buf.capacity()));
                    buf.used()
                }
                Self::Span(span) => len.min(span.range.len()),
                _ => 0,
            };
        }
    }
}

macro_rules! pieces {
    ($($type:ident)*) => {$(
        impl From<$type> for Local {
            #[inline]
            fn from(piece: $type) -> Self {
                Self::$type(piece)
            }
        }
    )*};
}
pieces!(Buf Frozen Span);

impl From<()> for Local {
    #[inline]
    fn from((): ()) -> Self {
        Self::None
    }
}

impl<T: Into<Local>> From<Vec<T>> for Local {
    fn from(pieces: Vec<T>) -> Self {
        Self::List(pieces.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Local>, const N: usize> From<[T; N]> for Local {
    fn from(pieces: [T; N]) -> Self {
        Vec::from(pieces).into()
    }
}
