//! Memory that peers cannot reach, and that is therefore plain bytes.

use std::ops::{Deref, DerefMut, Range, RangeBounds};
use std::sync::Arc;

use super::region::Region;
use crate::{Error, Pd, Refused, Result};

/// A registered buffer with one owner. Peers have no key to it.
///
/// It derefs to its first [`len`](slice::len) bytes, which are what a SEND or WRITE sends and a READ fills. A receive
/// uses the whole [`capacity`](Self::capacity), and returns the buffer with the length of what arrived. All bytes up to
/// the capacity are always initialised.
///
/// ```
/// let pd = ferroce::Device::builder().device("soft").free_port().open()?.alloc_pd()?;
/// let mut head = pd.alloc(4096)?;
/// head.assign(b"headbody")?;
/// head.make_ascii_uppercase(); // any method of a slice
/// let body = head.split_off(4).freeze();
/// assert_eq!((&head[..], &body.slice(..2)?[..]), (&b"HEAD"[..], &b"BO"[..]));
///
/// head.unsplit(body.thaw()?)?;
/// assert_eq!((&head[..], head.capacity()), (&b"HEADBODY"[..], 4096));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_mr", "MemoryRegion"))]
pub struct Buf {
    // `ptr..ptr + capacity` lies in `region`, no other `Buf` overlaps it, and `len <= capacity`. In a pool, `ptr` is
    // within the buffer's own chunk even when the capacity is 0.
    ptr: *mut u8,
    len: usize,
    capacity: usize,
    pub(super) region: Arc<Region>,
}

// SAFETY: a `Buf` owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Buf {}
// SAFETY: as above; `&Buf` only reads.
unsafe impl Sync for Buf {}

crate::debug_as!(Buf, |buf| { len: buf.len, capacity: buf.capacity });

impl Buf {
    /// The first `len` bytes of a private region. If that is read-only, the result must be frozen at once.
    pub(super) fn whole(region: Region, len: usize) -> Self {
        // SAFETY: we were given the region, so there is no other `Buf`.
        unsafe { Self::part(Arc::new(region), 0, len) }
    }

    /// # Safety
    ///
    /// No other `Buf` overlaps the range. In a pool, the chunk's count includes this one.
    #[inline]
    pub(super) unsafe fn part(region: Arc<Region>, offset: usize, len: usize) -> Self {
        let ptr = region.locate(offset, len, false).expect("a buffer lies within its region");
        Self { ptr, len, capacity: len, region }
    }

    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Changes the length, and no byte.
    ///
    /// # Panics
    ///
    /// If `len` exceeds the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity, "{len} bytes do not fit a buffer of {}", self.capacity);
        self.len = len;
    }

    /// Makes the contents a copy of `data`, or fails if that exceeds the capacity.
    #[inline]
    pub fn assign(&mut self, data: &[u8]) -> Result<()> {
        if data.len() > self.capacity {
            return Err(Error::invalid(format!("{} bytes do not fit a buffer of {}", data.len(), self.capacity)));
        }
        self.len = data.len();
        self.copy_from_slice(data);
        Ok(())
    }

    /// Keeps the bytes before `at`, and returns the rest as a buffer of its own. Nothing is copied or registered.
    ///
    /// # Panics
    ///
    /// If `at` exceeds the capacity.
    #[must_use = "use set_len to shorten a buffer"]
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(at <= self.capacity, "cannot split a buffer of {} bytes at {at}", self.capacity);
        if let Some(chunks) = &self.region.chunks {
            chunks.share(self.offset());
        }
        let tail = Self {
            ptr: if at == self.capacity { self.ptr } else { self.ptr.wrapping_add(at) },
            len: self.len.saturating_sub(at),
            capacity: self.capacity - at,
            region: Arc::clone(&self.region),
        };
        (self.len, self.capacity) = (self.len.min(at), at);
        tail
    }

    /// Undoes [`split_off`](Self::split_off). The length then reaches to the end of `tail`'s, if `tail` has any.
    pub fn unsplit(&mut self, tail: Self) -> Result<(), Refused<Self>> {
        let chunk = |buf: &Self| buf.region.chunks.as_ref().map(|chunks| chunks.index(buf.offset()));
        let related = Arc::ptr_eq(&self.region, &tail.region) && chunk(self) == chunk(&tail);
        if !related || (tail.capacity > 0 && self.ptr.wrapping_add(self.capacity) != tail.ptr) {
            return Err(Refused {
                error: Error::invalid("the buffer was not split off the end of this one"),
                value: tail,
            });
        }
        if tail.len > 0 {
            self.len = self.capacity + tail.len;
        }
        self.capacity += tail.capacity;
        Ok(())
    }

    /// Makes it read-only, so that many requests can send it at once.
    pub fn freeze(self) -> Frozen {
        Frozen { range: 0..self.len, buf: Arc::new(self) }
    }

    /// Registers the whole region that it lies in on `pd`'s device too, so that QPs there can use it. A second call
    /// does nothing. A [`Connection`](crate::Connection) does this by itself.
    ///
    /// Memory has one domain on each device, so this fails with `EINVAL` if it is in another one there.
    pub fn register_in(&self, pd: &Pd) -> Result<()> {
        self.region.mr_in(pd, true).map(drop)
    }

    /// Ends the registration, and returns the `T` that [`Pd::register`] was given, at the length that it had then.
    ///
    /// Fails with `EBUSY` while a part that was split off exists, and with `EINVAL` if the memory is not a `T`.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn into_inner<T: 'static>(mut self) -> Result<T, Refused<Self>> {
        Region::take_owner(&mut self.region).map_err(|error| Refused { error, value: self })
    }

    /// The local key, for use with the [`raw`](crate::raw) layer. Requests name the bytes by their address.
    pub fn lkey(&self) -> u32 {
        self.region.mr.lkey
    }

    #[inline]
    pub(super) fn addr(&self) -> u64 {
        self.ptr.addr() as u64
    }

    /// The length, without making a reference to the bytes.
    #[inline]
    pub(super) fn used(&self) -> usize {
        self.len
    }

    pub(super) fn offset(&self) -> usize {
        (self.addr() - self.region.iova) as usize
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        if let Some(chunks) = &self.region.chunks {
            chunks.release(self.offset());
        }
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours alone. The device writes them only while a queue holds this
        // `Buf`, and a queue makes no reference.
        unsafe { std::slice::from_raw_parts(self.ptr, self.len) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.ptr, self.len) }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// A read-only view of a [`Buf`]. Clones share the bytes, and each can be in flight.
#[derive(Clone)]
pub struct Frozen {
    pub(super) buf: Arc<Buf>,
    pub(super) range: Range<usize>,
}

crate::debug_as!(Frozen, |frozen| { len: frozen.range.len() });

impl Frozen {
    /// A view of part of this one.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = super::within(range, self.range.len())?;
        Ok(Self { buf: Arc::clone(&self.buf), range: self.range.start + start..self.range.start + end })
    }

    /// Returns the whole buffer as it was frozen, if this is the last view of it and the memory is writable.
    pub fn thaw(self) -> Result<Buf, Refused<Self>> {
        if !self.buf.region.backing.is_writable() {
            return Err(Refused { error: self.buf.region.read_only(), value: self });
        }
        self.into_sole()
    }

    /// As [`Buf::register_in`].
    pub fn register_in(&self, pd: &Pd) -> Result<()> {
        self.buf.register_in(pd)
    }

    /// As [`Buf::into_inner`], if this is the last view of the memory.
    pub fn into_inner<T: 'static>(self) -> Result<T, Refused<Self>> {
        let range = self.range.clone();
        let refreeze = |Refused { error, value }| Refused { error, value: Self { buf: Arc::new(value), range } };
        self.into_sole()?.into_inner().map_err(refreeze)
    }

    fn into_sole(self) -> Result<Buf, Refused<Self>> {
        Arc::try_unwrap(self.buf).map_err(|buf| Refused {
            error: Error::new(crate::Errno::EBUSY, "other views of the frozen buffer exist, perhaps in flight"),
            value: Self { buf, range: self.range },
        })
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buf[self.range.clone()]
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
