//! Memory that peers can reach, and that therefore never yields a reference.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use super::region::{Backing, Region};
use crate::{Access, Buf, Errno, Error, Pd, Refused, RemoteRegion, Result, raw};

/// Registered memory with a remote key. Peers may change it at any moment, so it is reached only by copying.
///
/// An aligned access of 1, 2, 4 or 8 bytes is a single load or store. A longer one that races with a peer may see
/// part of the old bytes and part of the new. A peer's WRITE is certain to be visible once a later message from the
/// same QP has completed here.
///
/// The key stays valid until this, its [`Span`]s and the windows bound to it are all dropped.
///
/// ```
/// use ferroce::{Access, RemoteRegion, Request};
///
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|pd, qp, cq, peer, peer_cq, timeout| {
/// let mailbox = pd.expose(4096, Access::REMOTE_WRITE)?;
/// qp.recv((), 1)?;
/// peer.post(Request::write_inline(&42u64.to_le_bytes(), mailbox.remote()).imm(0))?;
/// cq.wait(timeout)?.result()?; // the immediate tells that the bytes are there
/// assert_eq!(mailbox.load_u64_le(0)?, 42);
///
/// assert_eq!((mailbox.len(), mailbox.access()), (4096, Access::REMOTE_WRITE | Access::LOCAL_WRITE));
/// assert_eq!(mailbox.remote(), RemoteRegion::new(mailbox.as_ptr() as u64, 4096, mailbox.as_raw().rkey));
/// # Ok(()) }).unwrap();
/// ```
pub struct Exposed(pub(super) Arc<Region>);

crate::debug_as!(Exposed, |exposed| { len: exposed.len(), access: exposed.access() });

macro_rules! words {
    ($($type:ty: $load:ident $store:ident,)*) => {$(
        #[doc = concat!("Reads the little-endian `", stringify!($type), "` at `offset`.")]
        ///
        /// ```
        /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, timeout| {
        /// let exposed = pd.expose(8, ferroce::Access::REMOTE_WRITE)?;
        /// exposed.write(0, &[1, 2])?;
        #[doc = concat!(" assert_eq!(exposed.", stringify!($load), "(0)?, 0x0201);")]
        /// # Ok(()) }).unwrap();
        /// ```
        #[inline]
        pub fn $load(&self, offset: usize) -> Result<$type> {
            let mut bytes = [0; size_of::<$type>()];
            self.read(offset, &mut bytes)?;
            Ok(<$type>::from_le_bytes(bytes))
        }

        #[doc = concat!("Writes a little-endian `", stringify!($type), "` at `offset`.")]
        ///
        /// ```
        /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, timeout| {
        /// let exposed = pd.expose(8, ferroce::Access::REMOTE_READ)?;
        #[doc = concat!(" exposed.", stringify!($store), "(0, 0x0201)?;")]
        /// assert_eq!(exposed.to_vec(..2)?, [1, 2]);
        /// # Ok(()) }).unwrap();
        /// ```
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
    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// The rights that it is registered with.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// What a peer needs to reach it.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.0.iova, self.0.len, self.0.mr.rkey)
    }

    /// Part of it, as the local side of a request or the target of a window. Receives, READs and atomics can land in
    /// it if it has `LOCAL_WRITE`. Receives are refused for a dma-buf or memory with a chosen iova, because a NIC's
    /// library may copy a short message to that address with the CPU.
    ///
    /// ```
    /// use ferroce::Access;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|pd, qp, cq, peer, peer_cq, timeout| {
    /// let inbox = pd.expose(4096, Access::LOCAL_WRITE)?;
    /// qp.recv(inbox.span(64..128)?, 1)?;
    /// peer.send(pd.alloc_from(b"hello")?, 2)?;
    /// cq.wait(timeout)?.result()?;
    /// assert_eq!(inbox.to_vec(64..69)?, b"hello");
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span> {
        if !self.0.registered {
            return Err(Error::invalid("the memory lost its registration in a failed call; reregister it"));
        }
        Ok(Span { range: super::within(range, self.len())?, region: Arc::clone(&self.0) })
    }

    /// Copies the bytes at `offset` into `into`.
    ///
    /// ```
    /// use ferroce::Access;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, timeout| {
    /// let exposed = pd.expose(4096, Access::REMOTE_WRITE)?;
    /// exposed.write(64, b"hello")?;
    /// let mut bytes = [0; 4];
    /// exposed.read(65, &mut bytes)?;
    /// assert_eq!(&bytes, b"ello");
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let source = self.0.locate(offset, into.len(), false)?;
        // SAFETY: the range is mapped while we hold the region, and no reference to it exists.
        unsafe { ferroce_dma::read(source, into) };
        Ok(())
    }

    /// Copies `data` to `offset`.
    ///
    /// ```
    /// use ferroce::Access;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, timeout| {
    /// let exposed = pd.expose(8, Access::REMOTE_READ)?;
    /// exposed.write(3, b"hello")?;
    /// assert_eq!(exposed.to_vec(..)?, b"\0\0\0hello");
    /// assert!(exposed.write(4, b"hello").is_err());
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let target = self.0.locate(offset, data.len(), true)?;
        // SAFETY: the range is mapped writable while we hold the region, and no reference to it exists.
        unsafe { ferroce_dma::write(target, data) };
        Ok(())
    }

    /// A copy of `range`.
    ///
    /// ```
    /// use ferroce::Access;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, timeout| {
    /// let exposed = pd.expose(4096, Access::REMOTE_WRITE)?;
    /// exposed.write(0, b"hello")?;
    /// assert_eq!(exposed.to_vec(1..4)?, b"ell");
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>> {
        let range = super::within(range, self.len())?;
        let mut bytes = vec![0; range.len()];
        self.read(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads the byte at `offset`.
    ///
    /// ```
    /// use ferroce::Access;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, timeout| {
    /// let flags = pd.expose(8, Access::REMOTE_WRITE)?;
    /// assert_eq!(flags.load_u8(7)?, 0);
    /// assert!(flags.load_u8(8).is_err());
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn load_u8(&self, offset: usize) -> Result<u8> {
        let mut byte = [0];
        self.read(offset, &mut byte)?;
        Ok(byte[0])
    }

    /// Writes the byte at `offset`.
    ///
    /// ```
    /// use ferroce::Access;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, timeout| {
    /// let flags = pd.expose(4, Access::REMOTE_READ)?;
    /// flags.store_u8(2, 1)?;
    /// assert_eq!(flags.to_vec(..)?, [0, 0, 1, 0]);
    /// # Ok(()) }).unwrap();
    /// ```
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
    /// Fails with `EBUSY` while a [`Span`] or window holds the memory, and with `EINVAL` unless ferroce allocated it.
    ///
    /// ```
    /// use ferroce::Access;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|pd, qp, cq, peer, peer_cq, timeout| {
    /// let upload = pd.expose(5, Access::REMOTE_WRITE)?;
    /// peer.write(pd.alloc_from(b"hello")?, upload.remote(), 1)?;
    /// peer_cq.wait(timeout)?.result()?;
    /// let buf = upload.revoke()?;
    /// assert_eq!(&buf[..], b"hello");
    /// # Ok(()) }).unwrap();
    /// ```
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
        if !matches!(*region.backing, Backing::Anonymous(_)) {
            return Err(Error::invalid(
                "a file, a dma-buf or foreign memory can change under a Buf, so it cannot be one",
            ));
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
    /// until a later call succeeds.
    ///
    /// ```
    /// use ferroce::Access;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, timeout| {
    /// let mut exposed = pd.expose(4096, Access::REMOTE_WRITE)?;
    /// exposed.write(0, b"final")?;
    /// exposed.reregister(&pd, 5, Access::REMOTE_READ)?;
    /// assert_eq!(exposed.access(), Access::REMOTE_READ);
    /// assert_eq!(exposed.to_vec(..)?, b"final");
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn reregister(&mut self, pd: &Pd, len: usize, access: Access) -> Result<()> {
        let region = self.sole()?;
        if access.contains(Access::ZERO_BASED) && (region.iova, region.len) != (0, len) {
            return Err(Error::invalid("ZERO_BASED can be kept at the same length, but only a new region can get it"));
        }
        let access = Self::rights(access);
        let (limit, writable) = match &*region.backing {
            Backing::Anonymous(map) => (map.len(), true),
            Backing::File { map, writable } => (map.len(), *writable),
            Backing::Foreign { len, .. } => (*len, true),
            Backing::DmaBuf { .. } => return Err(raw::Error::unsupported("re-registration of a dma-buf").into()),
        };
        if len == 0 || len > limit {
            return Err(Error::invalid(format!("the length must be from 1 to the {limit} bytes allocated, not {len}")));
        }
        if pd.context().id != region.device_id {
            return Err(Error::invalid("memory cannot move to a domain of another device"));
        }
        if Self::pinned_writable(access) && !writable {
            return Err(Error::new(Errno::EACCES, "the file is mapped read-only"));
        }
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
///
/// ```
/// use ferroce::Access;
///
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|pd, qp, cq, peer, peer_cq, timeout| {
/// let log = pd.expose(4096, Access::REMOTE_READ)?;
/// log.write(64, b"entry")?;
/// let span = log.span(64..69)?;
/// assert_eq!(span.range(), 64..69);
///
/// peer.recv(pd.alloc(64)?, 1)?;
/// qp.send(span, 2)?;
/// assert_eq!(peer_cq.wait(timeout)?.data(), b"entry");
/// # Ok(()) }).unwrap();
/// ```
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
