//! A pcap file that processes append to without waiting for each other, so that one stopped in a debugger holds up none.
//!
//! Each record is one `write` in append mode, which the kernel keeps in one piece unless the writer is killed during it.
//! Then it stops at the end of a page. So a writer whose record starts at the start of a page looks at the record
//! before, and mends it. Writers hold a shared lock, only so that nobody empties or shortens the file under them.

use std::fs::{File, Permissions, TryLockError};
use std::io::{self, IoSlice, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytemuck::{Pod, Zeroable};
use ferroce_provider::{Errno, Error, Result};

use super::frame::MAX_FRAME_LEN;
use crate::descriptors::above_standard;
use crate::file_limit::without_signal;
use crate::fork::Guarded;

/// Pages are multiples of this.
const PAGE: u64 = 4096;
/// Pages, a file system's blocks and the units of `ulimit -f` are all multiples of this.
const BLOCK: u64 = 512;
const READ_AHEAD: usize = 16 * MAX_FRAME_LEN;
/// The longest record, which is one that has been given a trailer.
const MAX_RECORD_LEN: usize = MAX_FRAME_LEN + 2 * RECORD_HEADER_LEN;
/// How far back a sender's frame is looked for: more than a socket holds, and read in milliseconds.
pub(super) const LOOK_BACK: u64 = 16 << 20;
/// How much is read to find the last record.
const TAIL: u64 = 2 * READ_AHEAD as u64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FileHeader {
    magic: u32,
    version: [u16; 2],
    reserved: [u32; 2],
    snap_len: u32,
    link_type: u32,
}

/// Times in microseconds, and Ethernet. The odd snapshot length tells our files from those of other programs.
const HEADER: FileHeader =
    FileHeader { magic: 0xa1b2_c3d4, version: [2, 4], reserved: [0; 2], snap_len: 0xfe0c, link_type: 1 };

impl FileHeader {
    fn is_ours(&self) -> bool {
        bytemuck::bytes_of(self) == bytemuck::bytes_of(&HEADER)
    }
}

const FIRST_RECORD: u64 = size_of::<FileHeader>() as u64;
/// How captures begin: pcap in microseconds and in nanoseconds, and pcapng.
const MAGICS: [u32; 3] = [HEADER.magic, 0xa1b2_3c4d, 0x0a0d_0d0a];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RecordHeader {
    seconds: u32,
    micros: u32,
    captured_len: u32,
    len: u32,
}

const RECORD_HEADER_LEN: usize = size_of::<RecordHeader>();

impl RecordHeader {
    /// `None` if `bytes` are too few, or are no header that we could have written.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let header: Self = bytemuck::pod_read_unaligned(bytes.get(..RECORD_HEADER_LEN)?);
        let lens = 1..=(MAX_FRAME_LEN + RECORD_HEADER_LEN) as u32;
        (header.micros < 1_000_000 && lens.contains(&header.len) && header.captured_len <= header.len).then_some(header)
    }
}

pub(super) struct Pcap {
    file: Guarded<File>,
    path: PathBuf,
    /// Where our last record starts and ends. The records before it are whole.
    last_start: u64,
    last_end: u64,
    /// Where [`read_on`](Self::read_on) goes on.
    read_to: u64,
    buffer: Vec<u8>,
}

impl Pcap {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let _in_use = claim(path, false)?;
        let file = Guarded::new(|| File::options().read(true).append(true).open(path));
        let file = file.map_err(|error| cannot_write(path, &error))?;
        // Some file systems have no locks.
        _ = file.lock_shared();
        let end = (&*file).seek(SeekFrom::End(0)).map_err(|error| cannot_write(path, &error))?;
        let (last_start, last_end, buffer) = (FIRST_RECORD, FIRST_RECORD, vec![0; READ_AHEAD]);
        Ok(Self { file, path: path.to_owned(), last_start, last_end, read_to: end, buffer })
    }

    pub(super) fn append(&mut self, frame: &[u8]) -> Result<()> {
        without_signal(|| self.try_append(frame)).map_err(|error| cannot_write(&self.path, &error))
    }

    /// Closes the file after a write that may have ended halfway.
    pub(super) fn abandon(self) {
        drop(self.file);
        cut_torn_end(&self.path, |_| true);
    }

    fn try_append(&mut self, frame: &[u8]) -> io::Result<()> {
        let (now, len) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), frame.len() as u32);
        let header =
            RecordHeader { seconds: now.as_secs() as u32, micros: now.subsec_micros(), captured_len: len, len };
        let written = self.file.write_vectored(&[bytemuck::bytes_of(&header), frame].map(IoSlice::new))?;
        if written < RECORD_HEADER_LEN + frame.len() {
            return Err(io::Error::other("the disk is full, or the file has reached `ulimit -f`"));
        }
        let end = self.file.stream_position()?;
        let start = end.saturating_sub(written as u64);
        if start.is_multiple_of(PAGE) && start > self.last_end {
            self.mend(start)?;
        }
        (self.last_start, self.last_end) = (start, end);
        Ok(())
    }

    /// Makes the record before `end` end there.
    #[cold]
    fn mend(&mut self, end: u64) -> io::Result<()> {
        let start = skip_to_last(TAIL, &self.file, self.last_start, end, &mut self.buffer);
        let mut last_whole = start;
        let torn = walk(&self.file, start, end, &mut self.buffer, |at, _| last_whole = at);
        if torn == end {
            return Ok(());
        }
        // With its header it becomes a frame that was cut short. Less than that becomes a trailer of the one before.
        let at = if end - torn >= RECORD_HEADER_LEN as u64 { torn } else { last_whole };
        let bytes = &mut [0; RECORD_HEADER_LEN];
        self.file.read_exact_at(bytes, at)?;
        let Some(mut header) = RecordHeader::parse(bytes) else { return Ok(()) };
        header.captured_len = (end - at) as u32 - RECORD_HEADER_LEN as u32;
        header.len = header.len.max(header.captured_len);
        // Our own descriptor can only append.
        File::options().write(true).open(&self.path)?.write_all_at(bytemuck::bytes_of(&header), at)
    }

    /// Shows `visit` the frames that anybody has added since the last call, or since we opened the file.
    ///
    /// The device waits meanwhile, so those before the last [`LOOK_BACK`] bytes are left out.
    pub(super) fn read_on(&mut self, mut visit: impl FnMut(&[u8])) {
        let Ok(end) = (&*self.file).seek(SeekFrom::End(0)) else { return };
        for start in [self.read_to, self.last_start] {
            let start = skip_to_last(LOOK_BACK, &self.file, start, end, &mut self.buffer);
            self.read_to = walk(&self.file, start, end, &mut self.buffer, |_, frame| visit(frame));
            // A record that was being written or mended may have a wrong length. Our own last one is known to be right.
            let next = &mut [0; RECORD_HEADER_LEN];
            if self.read_to >= end
                || self.file.read_exact_at(next, self.read_to).is_err()
                || RecordHeader::parse(next).is_some()
            {
                break;
            }
        }
    }
}

/// The record at `start` if that is within `reach` of `end`, or else one about that far back, or failing that `end`.
fn skip_to_last(reach: u64, file: &File, start: u64, end: u64, buffer: &mut [u8]) -> u64 {
    if end.saturating_sub(start) <= reach {
        return start;
    }
    if file.read_exact_at(buffer, end - reach).is_err() {
        return end;
    }
    // A payload can look like records, but they do not go on through the packets after it.
    let begins_chain = |&offset: &usize| {
        std::iter::successors(Some(&buffer[offset..]), |rest| Some(split_record(rest)?.1))
            .any(|rest| rest.len() < MAX_RECORD_LEN)
    };
    (0..2 * MAX_RECORD_LEN).find(begins_chain).map_or(end, |offset| end - reach + offset as u64)
}

/// The whole record that `bytes` begin with, and the rest.
fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.split_at_checked(RECORD_HEADER_LEN + RecordHeader::parse(bytes)?.captured_len as usize)
}

/// Shows `visit` the place and frame of each whole record from `at` to `end`, and returns where they stop.
fn walk(file: &File, mut at: u64, end: u64, buffer: &mut [u8], mut visit: impl FnMut(u64, &[u8])) -> u64 {
    loop {
        let wanted = end.saturating_sub(at).min(buffer.len() as u64) as usize;
        let read = file.read_at(&mut buffer[..wanted], at).unwrap_or(0);
        let mut rest = &buffer[..read];
        while let Some((record, after)) = split_record(rest) {
            visit(at, &record[RECORD_HEADER_LEN..]);
            (at, rest) = (at + record.len() as u64, after);
        }
        if read < buffer.len() || rest.len() == read {
            return at;
        }
    }
}

/// A capture holds payloads and keys, so it is for its owner alone.
const PRIVATE: u32 = 0o600;

/// Makes sure that `path` is a capture that can be added to. With `afresh` it is emptied, unless it is being written.
pub(crate) fn prepare(path: &Path, afresh: bool) -> Result<()> {
    claim(path, afresh).map(drop)
}

/// As [`prepare`]. Nobody empties the file while the result is kept.
fn claim(path: &Path, afresh: bool) -> Result<File> {
    let failed = |error| cannot_write(path, &error);
    let refuse = |why| Err(Errno::EINVAL.because(format!("invalid --pcap: {} {why}", path.display())));
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return refuse("is not a regular file; name one, such as run.pcap");
    }
    let open = || File::options().read(true).write(true).create(true).truncate(false).mode(PRIVATE).open(path);
    let file = above_standard(open).map_err(failed)?;
    let is_ours_alone = afresh && is_unused(&file);
    if !is_ours_alone {
        _ = file.lock_shared();
    }
    let mut found = FileHeader::zeroed();
    let len = file.read_at(bytemuck::bytes_of_mut(&mut found), 0).map_err(failed)?;
    if len > 0 && !MAGICS.contains(&found.magic) {
        return refuse("exists and is not a capture; name another file");
    }
    if len > 0 && !found.is_ours() {
        return refuse("is another program's capture; remove it, or name another file");
    }
    if len == 0 || is_ours_alone {
        // It may be older than this run. Some file systems have no modes.
        _ = file.set_permissions(Permissions::from_mode(PRIVATE));
        if is_ours_alone {
            file.set_len(0).map_err(failed)?;
        }
        // Two who find the file empty write the same bytes to the same place.
        without_signal(|| file.write_all_at(bytemuck::bytes_of(&HEADER), 0)).map_err(failed)?;
    }
    Ok(file)
}

/// Cuts off the part of a record that a kill or a full disk has left at the end, unless the file is still being written.
pub fn finish(path: &Path) {
    cut_torn_end(path, |end| end.is_multiple_of(BLOCK));
}

fn cut_torn_end(path: &Path, may_be_torn: impl FnOnce(&u64) -> bool) {
    let Some(file) = File::options().read(true).write(true).open(path).ok().filter(is_unused) else { return };
    let Some(end) = file.metadata().ok().map(|found| found.len()).filter(may_be_torn) else {
        return;
    };
    let (mut found, buffer) = (FileHeader::zeroed(), &mut vec![0; READ_AHEAD]);
    if file.read_exact_at(bytemuck::bytes_of_mut(&mut found), 0).is_err() || !found.is_ours() {
        return;
    }
    let torn = walk(&file, skip_to_last(TAIL, &file, FIRST_RECORD, end, buffer), end, buffer, |_, _| {});
    if torn < end && end - torn < (RECORD_HEADER_LEN + MAX_FRAME_LEN) as u64 {
        // Wireshark reads the file either way.
        _ = file.set_len(torn);
    }
}

/// If so, it stays so until the file is closed.
fn is_unused(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

fn cannot_write(path: &Path, error: &io::Error) -> Error {
    Error::os(&format!("cannot write the capture {}", path.display()), error)
}
