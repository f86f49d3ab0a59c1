//! The ways to get registered memory.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::Exposed;
use super::owner::Owner;
use super::region::{Backing, Region};
use crate::{Access, Buf, Errno, Error, Frozen, Pd, Pool, Refused, Result};

const HUGE_PAGE_BITS: u8 = 21;

/// Registers memory with options. [`Pd::memory`] makes one.
#[derive(Clone, Debug)]
#[must_use]
pub struct MemoryBuilder<'a> {
    pd: &'a Pd,
    huge_pages: bool,
    hints: Access,
    iova: Option<u64>,
}

impl<'a> MemoryBuilder<'a> {
    pub(crate) fn new(pd: &'a Pd) -> Self {
        Self { pd, huge_pages: false, hints: Access::empty(), iova: None }
    }

    /// Allocates from the kernel's reserve of 2 MiB pages, which spares a NIC's translation cache.
    pub fn huge_pages(self) -> Self {
        Self { huge_pages: true, ..self }
    }

    /// Lets the device's writes land out of order, which is faster on some hosts. Completions still follow their
    /// data, but a message's last byte no longer shows that the rest has arrived.
    pub fn relaxed_ordering(self) -> Self {
        Self { hints: self.hints | Access::RELAXED_ORDERING, ..self }
    }

    /// Has peers address exposed memory from `iova`, so that they do not learn its place in this process. A NIC needs
    /// `iova` to have the memory's offset within a page.
    #[doc(alias = "ibv_reg_mr_iova")]
    pub fn iova(self, iova: u64) -> Self {
        Self { iova: Some(iova), ..self }
    }

    /// As [`Pd::alloc`].
    pub fn alloc(self, len: usize) -> Result<Buf> {
        Ok(Buf::whole(self.private(len.max(1))?, len))
    }

    /// As [`Pd::pool`].
    pub fn pool(self, count: usize, len: usize) -> Result<Pool> {
        Pool::new(count, len, |total| self.private(total))
    }

    /// As [`Pd::expose`].
    pub fn expose(self, len: usize, access: Access) -> Result<Exposed> {
        let backing = self.map_anonymous(len)?;
        // SAFETY: the mapping has `len` bytes.
        unsafe { self.exposed(backing, len, access) }
    }

    /// As [`Pd::register`].
    pub fn register<T: AsMut<[u8]> + Send + 'static>(self, memory: T) -> Result<Buf, Refused<T>> {
        let region = self.adopt(Owner::exclusive(memory), Access::LOCAL_WRITE, false)?;
        let len = region.len;
        Ok(Buf::whole(region, len))
    }

    /// As [`Pd::register_shared`].
    pub fn register_shared<T: AsRef<[u8]> + Send + 'static>(self, memory: T) -> Result<Frozen, Refused<T>> {
        let region = self.adopt(Owner::shared(memory), Access::empty(), false)?;
        let len = region.len;
        Ok(Buf::whole(region, len).freeze())
    }

    /// As [`Pd::expose_owned`].
    pub fn expose_owned<T>(self, memory: T, access: Access) -> Result<Exposed, Refused<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        Ok(Exposed(Arc::new(self.adopt(Owner::exclusive(memory), access, true)?)))
    }

    /// As [`Pd::expose_shared`].
    pub fn expose_shared<T: AsRef<[u8]> + Send + 'static>(self, memory: T) -> Result<Exposed, Refused<T>> {
        Ok(Exposed(Arc::new(self.adopt(Owner::shared(memory), Access::REMOTE_READ, true)?)))
    }

    /// Registers the bytes of `owner`, a `T`. Unless `exposed`, `access` is at most `LOCAL_WRITE`.
    fn adopt<T: 'static>(self, owner: Owner, access: Access, exposed: bool) -> Result<Region, Refused<T>> {
        let (len, iova) = (owner.len, self.iova_for(access));
        let rights = Exposed::rights(access) | self.hints;
        let mut region = Region::unregistered(self.pd, Backing::Owned(owner), len, iova, rights);
        let registered = match () {
            () if self.huge_pages => Err(Error::invalid("huge_pages is for memory that ferroce allocates")),
            () if iova.is_some() && !exposed => Err(needs_exposure()),
            // SAFETY: the owner has `len` bytes. Peers get rights only to an `Exposed`, which makes no references, and
            // shared bytes, to which others may, are only read.
            () => unsafe { region.register() },
        };
        match registered {
            Ok(()) => Ok(region),
            Err(error) => {
                let value = Region::take_owner(&mut Arc::new(region)).expect("it is an unregistered T, and ours");
                Err(Refused { error, value })
            }
        }
    }

    fn iova_for(&self, access: Access) -> Option<u64> {
        if access.contains(Access::ZERO_BASED) { Some(0) } else { self.iova }
    }

    /// Maps `len` bytes of `file` from `offset`, shared, and exposes them: what peers write reaches the file.
    ///
    /// With any right to write, or `MW_BIND`, the file must be open for writing.
    /// A NIC pins the pages, which Linux allows for tmpfs and hugetlbfs but not for writable mappings of most disk
    /// file systems. If the file shrinks, touching what was cut off raises `SIGBUS`, as with any mapping.
    pub fn expose_file(self, file: &File, offset: u64, len: usize, access: Access) -> Result<Exposed> {
        let metadata = file.metadata().map_err(|error| Error::os("cannot examine the file", &error))?;
        if metadata.is_file() && offset.saturating_add(len as u64) > metadata.len() {
            let size = metadata.len();
            return Err(Error::invalid(format!("cannot map {len} bytes at offset {offset} of a {size}-byte file")));
        }
        let writable = Exposed::pinned_writable(Exposed::rights(access));
        let mut options = MmapOptions::new();
        options.offset(offset).len(len);
        let map = if writable { options.map_raw(file) } else { options.map_raw_read_only(file) };
        let doing = if writable { "cannot map the file for reading and writing" } else { "cannot map the file" };
        let map = map.map_err(|error| Error::os(doing, &error))?;
        // SAFETY: the mapping has `len` bytes.
        unsafe { self.exposed(Backing::File { map, writable }, len, access) }
    }

    /// Exposes `len` bytes from `offset` of a dma-buf, such as GPU memory. Peers and send requests can use the
    /// result, but receives and its CPU accessors fail.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn expose_dmabuf(self, fd: BorrowedFd<'_>, offset: u64, len: usize, access: Access) -> Result<Exposed> {
        let fd = fd.try_clone_to_owned().map_err(|error| Error::os("cannot duplicate the descriptor", &error))?;
        // SAFETY: the kernel checks the range, and the CPU never touches it.
        unsafe { self.exposed(Backing::DmaBuf { fd, offset }, len, access) }
    }

    /// Exposes memory that something else allocated. `owner` is dropped once the device has let go of it, which may
    /// be after the result is: requests and windows keep the registration alive. For memory that is a slice, as a
    /// `Vec` or a map is, [`expose_owned`](Self::expose_owned) is safe.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `ptr` stay allocated until `owner` is dropped, and until then no Rust reference to them
    /// is live while a peer, a request or an accessor could violate it. Call the accessors of [`Exposed`] only if
    /// the CPU may read or write the memory in that way, and post receives into it only if the CPU may write it.
    pub unsafe fn expose_foreign(
        self,
        ptr: *mut u8,
        len: usize,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Exposed> {
        let backing =
            Backing::Foreign { addr: ptr.expose_provenance(), len, _owner: AssertUnwindSafe(Box::new(owner)) };
        // SAFETY: the caller's promise.
        unsafe { self.exposed(backing, len, access) }
    }

    /// # Safety
    ///
    /// `backing` has `len` bytes.
    unsafe fn exposed(self, backing: Backing, len: usize, access: Access) -> Result<Exposed> {
        if len == 0 {
            return Err(Error::invalid("exposed memory needs at least one byte"));
        }
        let iova = self.iova_for(access);
        // SAFETY: `Exposed` makes no references.
        let region = unsafe { Region::new(self.pd, backing, len, iova, Exposed::rights(access) | self.hints) }?;
        Ok(Exposed(Arc::new(region)))
    }

    /// A region that only our own requests can reach, and only at its true address.
    fn private(&self, len: usize) -> Result<Region> {
        if self.iova.is_some() {
            return Err(needs_exposure());
        }
        // SAFETY: the mapping has `len` bytes, and neither peers nor windows get rights.
        unsafe { Region::new(self.pd, self.map_anonymous(len)?, len, None, Access::LOCAL_WRITE | self.hints) }
    }

    fn map_anonymous(&self, len: usize) -> Result<Backing> {
        let mut options = MmapOptions::new();
        let mut doing = format!("cannot allocate {len} bytes");
        if self.huge_pages {
            doing += " of 2 MiB pages, which /proc/sys/vm/nr_hugepages reserves";
            options.huge(Some(HUGE_PAGE_BITS));
        }
        let unit = if self.huge_pages { 1 << HUGE_PAGE_BITS } else { 1 };
        let Some(mapped) = len.checked_next_multiple_of(unit).filter(|&len| isize::try_from(len).is_ok()) else {
            return Err(Error::new(Errno::ENOMEM, doing));
        };
        let map = MmapRaw::from(options.len(mapped.max(1)).map_anon().map_err(|error| Error::os(&doing, &error))?);
        // Before Linux 5.12, copy-on-write after a fork could leave the NIC with the child's pages. Where the advice
        // is refused, as under some sandboxes, there is no NIC either.
        let _ = map.advise(Advice::DontFork);
        Ok(Backing::Anonymous(map))
    }
}

fn needs_exposure() -> Error {
    Error::invalid("only exposed memory can have a chosen iova")
}
