//! Memory that peers can reach, and that therefore never yields a reference.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use super::owner::Owner;
use super::region::{Backing, Region};
use crate::{Access, Buf, Errno, Error, Pd, Refused, RemoteRegion, Result, raw};

/// Registered memory with a remote key. Peers may change it at any moment, so it is reached only by copying.
///
/// An aligned access of 1, 2, 4 or 8 bytes is a single load or store. A longer one that races with a peer may see
/// part of the old bytes and part of the new. A peer's WRITE is certain to be visible once a later message from the
/// same QP has completed here.
///
/// The key stays valid until this, its [`Span`]s and the windows bound to it are all dropped. A peer that uses it
/// after that breaks its connection, so [lend](crate::Connection::lend) memory that a cancelled task may drop.
///
/// ```
/// use ferroce::{Access, Device, QpOptions};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(16)?);
/// let mut qp = pd.rc_qp(&cq, &QpOptions::new())?;
/// qp.connect(&qp.endpoint())?; // to itself, which stands for a peer
///
/// let mailbox = pd.expose_owned(vec![0; 8], Access::REMOTE_WRITE)?;
/// qp.write(pd.alloc_from(&42u32.to_le_bytes())?, mailbox.remote().slice(4..)?, 1)?;
/// cq.wait(None)?.result()?;
/// assert_eq!(mailbox.load_u32_le(4)?, 42);
/// assert_eq!(mailbox.into_inner::<Vec<u8>>()?, [0, 0, 0, 0, 42, 0, 0, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_mr", "MemoryRegion"))]
pub struct Exposed(pub(super) Arc<Region>);

crate::debug_as!(Exposed, |exposed| { len: exposed.len(), access: exposed.access() });

macro_rules! words {
    ($($type:ty: $load:ident $store:ident,)*) => {$(
        #[doc = concat!("Reads the little-endian `", stringify!($type), "` at `offset`.")]
        #[inline]
        pub fn $load(&self, offset: usize) -> Result<$type> {
            let mut bytes = [0; size_of::<$type>()];
            self.read(offset, &mut bytes)?;
            Ok(<$type>::from_le_bytes(bytes))
        }

        #[doc = concat!("Writes a little-endian `", stringify!($type), "` at `offset`.")]
        #[inline]
        pub fn $store(&self, offset: usize, value: $type) -> Result<()> {
            self.write(offset, &value.to_le_bytes())
        }
    )*};
}

impl Exposed {
    /// The rights to register: the verbs demand `LOCAL_WRITE` with any remote write, and an iova of 0 stands for
    /// `ZERO_BASED`, which NICs take only for windows.
    pub(super) fn rights(asked: Access) -> Access {
        let written = asked.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        (asked - Access::ZERO_BASED) | if written { Access::LOCAL_WRITE } else { Access::empty() }
    }

    /// Whether the kernel pins memory with these rights for writing, as it does for any that a window could widen.
    pub(super) fn pinned_writable(rights: Access) -> bool {
        rights.intersects(Access::LOCAL_WRITE | Access::MW_BIND)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes, as when an empty `Vec` was exposed.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The rights that it is registered with.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// What a peer needs to reach it.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.0.iova, self.0.len, self.0.mr.rkey)
    }

    /// Exposes it on `pd`'s device too, with the same rights, and returns what a peer there needs. A second call
    /// returns the same.
    ///
    /// Memory has one domain on each device, so this fails with `EINVAL` if it is in another one there.
    pub fn register_in(&self, pd: &Pd) -> Result<RemoteRegion> {
        Ok(RemoteRegion { rkey: self.0.mr_in(pd, true)?.rkey, ..self.remote() })
    }

    /// Ends all access, and returns the `T` that [`Pd::expose_owned`] or [`Pd::expose_shared`] was given.
    ///
    /// Fails with `EBUSY` while a [`Span`], a loan or a window holds the memory, and with `EINVAL` if it is not a `T`.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn into_inner<T: 'static>(mut self) -> Result<T, Refused<Self>> {
        Region::take_owner(&mut self.0).map_err(|error| Refused { error, value: self })
    }

    /// Part of it, as the local side of a request or the target of a window. Receives, READs and atomics can land in
    /// it if it has `LOCAL_WRITE`. Receives are refused for a dma-buf or memory with a chosen iova, because a NIC's
    /// library may copy a short message to that address with the CPU.
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span> {
        if !self.0.registered {
            return Err(Error::invalid("the memory lost its registration in a failed call; reregister it"));
        }
        Ok(Span { range: super::within(range, self.len())?, region: Arc::clone(&self.0) })
    }

    /// Copies the bytes at `offset` into `into`.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let source = self.0.locate(offset, into.len(), false)?;
        // SAFETY: the range is mapped while we hold the region, and no reference to it exists.
        unsafe { ferroce_dma::read(source, into) };
        Ok(())
    }

    /// Copies `data` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let target = self.0.locate(offset, data.len(), true)?;
        // SAFETY: the range is mapped writable while we hold the region, and no reference to it exists.
        unsafe { ferroce_dma::write(target, data) };
        Ok(())
    }

    /// A copy of `range`.
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>> {
        let range = super::within(range, self.len())?;
        let mut bytes = vec![0; range.len()];
        self.read(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads the byte at `offset`.
    #[inline]
    pub fn load_u8(&self, offset: usize) -> Result<u8> {
        let mut byte = [0];
        self.read(offset, &mut byte)?;
        Ok(byte[0])
    }

    /// Writes the byte at `offset`.
    #[inline]
    pub fn store_u8(&self, offset: usize, value: u8) -> Result<()> {
        self.write(offset, &[value])
    }

    words! {
        u16: load_u16_le store_u16_le,
        u32: load_u32_le store_u32_le,
        u64: load_u64_le store_u64_le,
    }

    /// The first byte, for programs whose own protocol keeps peers away while they use it. Null for a dma-buf.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.backing.base().unwrap_or(std::ptr::null_mut())
    }

    /// The provider's handle and keys; see [`raw`].
    pub fn as_raw(&self) -> raw::Mr {
        self.0.mr
    }

    /// Takes away all remote access, and returns the same bytes as a plain buffer, without a copy.
    ///
    /// Fails with `EBUSY` while a [`Span`] or window holds the memory, and with `EINVAL` unless it came from
    /// [`Pd::expose`] or [`Pd::expose_owned`].
    pub fn revoke(mut self) -> Result<Buf, Refused<Self>> {
        if let Err(error) = self.make_private() {
            return Err(Refused { error, value: self });
        }
        let region = Arc::into_inner(self.0).expect("make_private found no other holder");
        let len = region.len;
        Ok(Buf::whole(region, len))
    }

    fn make_private(&mut self) -> Result<()> {
        let region = self.sole()?;
        if !matches!(*region.backing, Backing::Anonymous(_) | Backing::Owned(_)) {
            return Err(Error::invalid(
                "a file, a dma-buf or foreign memory can change under a Buf, so it cannot be one",
            ));
        }
        if !region.backing.is_writable() {
            return Err(region.read_only());
        }
        region.deregister()?;
        region.iova = region.backing.addr();
        region.access = Access::LOCAL_WRITE | (region.access & Access::RELAXED_ORDERING);
        // SAFETY: the length is unchanged, and neither peers nor windows get rights.
        unsafe { region.register() }
    }

    /// Changes the domain, the length and the rights, keeping the bytes. Give peers the new [`remote`](Self::remote).
    ///
    /// `len` may be up to what was first allocated or mapped; a new length also undoes a chosen iova. Fails with
    /// `EBUSY` while a [`Span`] or window holds the memory. If the device fails, the bytes stay, but unregistered
    /// until a later call succeeds. Its registrations on other devices end.
    #[doc(alias = "ibv_rereg_mr")]
    pub fn reregister(&mut self, pd: &Pd, len: usize, access: Access) -> Result<()> {
        let region = self.sole()?;
        if access.contains(Access::ZERO_BASED) && (region.iova, region.len) != (0, len) {
            return Err(Error::invalid("ZERO_BASED can be kept at the same length, but only a new region can get it"));
        }
        let access = Self::rights(access);
        let limit = match &*region.backing {
            Backing::Anonymous(map) | Backing::File { map, .. } => map.len(),
            Backing::Owned(Owner { len, .. }) | Backing::Foreign { len, .. } => *len,
            Backing::DmaBuf { .. } => return Err(raw::Error::unsupported("re-registration of a dma-buf").into()),
        };
        if len == 0 || len > limit {
            return Err(Error::invalid(format!("the length must be from 1 to the {limit} bytes allocated, not {len}")));
        }
        if pd.context().id != region.device_id {
            return Err(Error::invalid("memory cannot move to a domain of another device"));
        }
        if Self::pinned_writable(access) && !region.backing.is_writable() {
            return Err(region.read_only());
        }
        region.deregister_others()?;
        let mut change = raw::MrChange::default();
        change.range = (len != region.len).then(|| (region.backing.addr(), len as u64));
        change.pd = (pd.as_raw() != region.pd.as_raw()).then(|| pd.as_raw());
        change.access = Some(access);
        if region.registered {
            // SAFETY: the handles are live, the range is within the backing, and `Exposed` makes no references.
            match unsafe { pd.provider().rereg_mr(region.mr.handle, &change) } {
                Ok(mr) => region.mr = mr,
                Err(error) if error.errno() == Errno::EOPNOTSUPP => return Err(error.into()),
                Err(error) => return region.deregister().and(Err(error.into())),
            }
            pd.context().meters.resize_region(region.len, len);
        }
        region.iova = change.range.map_or(region.iova, |(addr, _)| addr);
        (region.pd, region.len, region.access) = (pd.clone(), len, access);
        // SAFETY: as above.
        if region.registered { Ok(()) } else { unsafe { region.register() } }
    }

    fn sole(&mut self) -> Result<&mut Region> {
        Arc::get_mut(&mut self.0)
            .ok_or_else(|| Error::new(Errno::EBUSY, "a span, a request in flight or a window still holds the memory"))
    }
}

/// Part of an [`Exposed`], which it keeps registered. Spans may overlap, also in flight.
#[derive(Clone)]
pub struct Span {
    pub(super) region: Arc<Region>,
    pub(super) range: Range<usize>,
}

crate::debug_as!(Span, |span| { range: span.range });

impl Span {
    /// Its place in the memory.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The address by which requests name its first byte.
    #[inline]
    pub(super) fn iova(&self) -> u64 {
        self.region.iova.wrapping_add(self.range.start as u64)
    }
}
