//! Interposes the functions that unmap, move, replace or drop pages.
//!
//! # Safety
//!
//! Each function here needs arguments that suit the one that it interposes.

use std::ffi::c_int;
use std::mem;

use ferroce_dma::{Mapping, mappings};

use super::{
    Addresses, KEPT_ALL, KEPT_NONE, Tracker, catch_up, common, is_held, page_down, page_up, removing_each,
    removing_pages,
};
use crate::contain;
use crate::errno::{get_errno, set_errno};
use crate::interpose::{Next, Word, interpose};

const MADV_GUARD_INSTALL: c_int = 102;

interpose! {
    unmap => munmap;
    remap => mremap;
    rearrange => remap_file_pages;
    advise => madvise;
    set_break => brk;
    move_break => sbrk;
    attach => shmat;
    detach => shmdt;
}

/// The pages that a call names. It refuses a start that is not aligned.
fn pages(start: Word, length: Word) -> Addresses {
    let start = start as u64;
    start..if start == page_down(start) { page_up(start.saturating_add(length as u64)) } else { start }
}

/// The outcome of a function that returns an address or -1.
fn unless_failed(result: Word) -> (Word, u64) {
    (result, if result == Word::MAX { KEPT_ALL } else { KEPT_NONE })
}

/// The outcome of one that returns an `int`.
fn if_zero(result: Word) -> (Word, u64) {
    (result, if result as c_int == 0 { KEPT_NONE } else { KEPT_ALL })
}

/// The mappings in `range`, if there is a `/proc` to tell.
fn look_up(range: Addresses) -> Option<Vec<Mapping>> {
    contain::guard(|| Ok(mappings(range).ok()), || {}).ok()?
}

/// Not declared by the macro, since it has a sixth argument.
static MMAP: Next = Next::new("mmap\0");

#[used]
#[unsafe(link_section = ".init_array")]
static FIND_MMAP: extern "C" fn() = {
    extern "C" fn find() {
        MMAP.get();
    }
    find
};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ferroce_mmap(
    at: Word,
    length: Word,
    rights: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> Word {
    type Mmap = unsafe extern "C-unwind" fn(Word, Word, c_int, c_int, c_int, i64) -> Word;
    // SAFETY: every libc has this function, and the caller's promise.
    let map =
        || unsafe { mem::transmute::<*mut libc::c_void, Mmap>(MMAP.get())(at, length, rights, flags, fd, offset) };
    if flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) != libc::MAP_FIXED {
        catch_up();
        return map();
    }
    let range = pages(at, length);
    let is_shared_file = flags & (libc::MAP_SHARED | libc::MAP_ANONYMOUS) == libc::MAP_SHARED;
    match (is_shared_file && is_held(&range)).then(|| replaced_parts(&range, fd, offset as u64)).flatten() {
        Some(parts) => removing_each(&parts, "mmap with MAP_FIXED", || unless_failed(map())),
        None => removing_pages(range, "mmap with MAP_FIXED", || unless_failed(map())),
    }
}

/// The parts of `range` that get other pages from a shared mapping of a file. A pool that grows keeps its own.
fn replaced_parts(range: &Addresses, fd: c_int, offset: u64) -> Option<Vec<Addresses>> {
    // SAFETY: zeros are a valid `stat`, and the call writes only that.
    let file = unsafe {
        let mut file = mem::zeroed::<libc::stat>();
        (libc::fstat(fd, &mut file) == 0).then_some(file)?
    };
    let stays = |mapping: &Mapping| {
        mapping.shared
            && (mapping.device, mapping.inode) == (file.st_dev, file.st_ino)
            && mapping.offset.wrapping_sub(mapping.range.start) == offset.wrapping_sub(range.start)
    };
    let replaced = look_up(range.clone())?.into_iter().filter(|mapping| !stays(mapping));
    Some(replaced.map(|mapping| common(&mapping.range, range)).collect())
}

unsafe fn unmap(next: &Next, arguments @ [start, length, ..]: [Word; 5]) -> Word {
    // SAFETY: the caller's promise.
    removing_pages(pages(start, length), "munmap", || if_zero(unsafe { next.call(arguments) }))
}

unsafe fn rearrange(next: &Next, arguments @ [start, length, ..]: [Word; 5]) -> Word {
    let range = pages(page_down(start as u64) as Word, page_down(length as u64) as Word);
    // SAFETY: the caller's promise.
    removing_pages(range, "remap_file_pages", || if_zero(unsafe { next.call(arguments) }))
}

unsafe fn remap(next: &Next, arguments @ [start, length, new_length, flags, target]: [Word; 5]) -> Word {
    let has = |flag| flags as c_int & flag != 0;
    let (old, in_place) = (pages(start, length), pages(start, new_length));
    let may_move =
        has(libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) || has(libc::MREMAP_MAYMOVE) && in_place.end > old.end;
    // A mapping that can grow where it is must not seem lost meanwhile.
    if flags as c_int == libc::MREMAP_MAYMOVE && may_move && is_held(&old) {
        let errno = get_errno();
        // SAFETY: the caller's promise; this asks for less.
        if unsafe { next.call([start, length, new_length, 0, 0]) } == start {
            return start;
        }
        set_errno(errno);
    }
    let replaced = if has(libc::MREMAP_FIXED) { pages(target, new_length) } else { 0..0 };
    removing_pages(replaced, "mremap", || {
        unless_failed(removing_pages(if may_move { old } else { in_place.end..old.end }, "mremap", || {
            // SAFETY: the caller's promise.
            let result = unsafe { next.call(arguments) };
            if result == start { (result, in_place.end) } else { unless_failed(result) }
        }))
    })
}

/// `MADV_FREE` takes nothing, since Linux keeps a page that is pinned.
unsafe fn advise(next: &Next, arguments @ [start, length, advice, ..]: [Word; 5]) -> Word {
    let range = pages(start, length);
    let pass_on = || {
        // SAFETY: the caller's promise.
        let result = unsafe { next.call(arguments) };
        // A hole in the range is reported, but the advice is followed around it.
        if result as c_int != 0 && get_errno() == libc::ENOMEM { (result, KEPT_NONE) } else { if_zero(result) }
    };
    match advice as c_int {
        libc::MADV_REMOVE | MADV_GUARD_INSTALL => removing_pages(range, "madvise", pass_on),
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => match is_held(&range).then(|| private_parts(&range)) {
            Some(Some(parts)) => removing_each(&parts, "madvise", pass_on),
            _ => removing_pages(range, "madvise", pass_on),
        },
        _ => pass_on().0,
    }
}

/// Only these lose their pages for good: a shared mapping gets the same ones back.
fn private_parts(range: &Addresses) -> Option<Vec<Addresses>> {
    let private = look_up(range.clone())?.into_iter().filter(|mapping| !mapping.shared);
    Some(private.map(|mapping| common(&mapping.range, range)).collect())
}

unsafe fn set_break(next: &Next, arguments @ [end, ..]: [Word; 5]) -> Word {
    removing_pages(page_up(end as u64)..page_up(current_break()), "brk", || {
        // SAFETY: the caller's promise.
        let result = unsafe { next.call(arguments) };
        // Linux refuses a break below the heap's start, and glibc takes that for a success.
        (result, page_up(current_break()))
    })
}

unsafe fn move_break(next: &Next, arguments @ [change, ..]: [Word; 5]) -> Word {
    // SAFETY: the caller's promise.
    let pass_on = || unsafe { next.call(arguments) };
    if change as isize >= 0 {
        return pass_on();
    }
    let end = current_break();
    let range = page_up(end.saturating_add_signed(change as i64))..page_up(end);
    removing_pages(range, "sbrk", || (pass_on(), page_up(current_break())))
}

fn current_break() -> u64 {
    // SAFETY: with 0 it only looks.
    unsafe { next::sbrk.call([0; 5]) as u64 }
}

unsafe fn attach(next: &Next, arguments @ [id, start, flags, ..]: [Word; 5]) -> Word {
    // SAFETY: zeros are a valid `shmid_ds`, and the call writes only that.
    let size = || unsafe {
        let mut segment = mem::zeroed::<libc::shmid_ds>();
        libc::shmctl(id as c_int, libc::IPC_STAT, &mut segment);
        segment.shm_segsz
    };
    let replaced = if flags as c_int & libc::SHM_REMAP == 0 { 0 } else { size() };
    let range = pages(page_down(start as u64) as Word, replaced);
    // SAFETY: the caller's promise.
    removing_pages(range, "shmat with SHM_REMAP", || unless_failed(unsafe { next.call(arguments) }))
}

unsafe fn detach(next: &Next, arguments @ [start, ..]: [Word; 5]) -> Word {
    let start = start as u64;
    let mut found = Tracker::get().and_then(|_| look_up(start..u64::MAX)).unwrap_or_default();
    // The program may have split the segment. Each piece lies at its offset from the start.
    found.retain(|mapping| mapping.shared && mapping.range.start.checked_sub(start) == Some(mapping.offset));
    let is_of_segment = |mapping: &&Mapping| mapping.inode == found[0].inode;
    let pieces: Vec<_> = found.iter().filter(is_of_segment).map(|mapping| mapping.range.clone()).collect();
    // SAFETY: the caller's promise.
    removing_each(&pieces, "shmdt", || if_zero(unsafe { next.call(arguments) }))
}
