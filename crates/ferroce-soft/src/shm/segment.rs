//! Shared memory that has no name, ends with its last user, and cannot be taken away from under a mapping.

use std::ffi::CStr;
use std::fs::File;
use std::io;

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::file_limit::without_signal;

pub(super) struct Segment(MmapRaw);

impl Segment {
    /// Zeroed memory, whose pages cost nothing until they are used, and the file to pass to another process.
    pub(super) fn create(name: &CStr, len: usize) -> io::Result<(Self, File)> {
        let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        without_signal(|| file.set_len(len as u64))?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        Ok((Self::open(&file, len)?, file))
    }

    pub(super) fn open(file: &File, len: usize) -> io::Result<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS)?);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) || file.metadata()?.len() < len as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let map = MmapOptions::new().len(len).map_raw(file)?;
        // A forked child would keep it alive. An emulator may refuse the advice.
        _ = map.advise(Advice::DontFork);
        Ok(Self(map))
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }
}
