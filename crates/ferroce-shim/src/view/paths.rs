//! Interposes each libc function that reads by path. glibc's own calls between them cannot be caught.

use std::ffi::{CStr, c_char, c_int};

use super::{is_shown, with_real_path};
use crate::interpose::{Next, Word, interpose};

type Path = *const c_char;

// Grouped by which argument is the path.
interpose! {
    redirected::<0> =>
        open open64 __open_2 __open64_2 fopen fopen64 freopen freopen64 opendir scandir scandir64 chdir
        stat stat64 lstat lstat64 statfs statfs64 statvfs statvfs64 access euidaccess eaccess
        readlink __readlink_chk realpath __realpath_chk canonicalize_file_name
        getxattr lgetxattr listxattr llistxattr;
    redirected::<1> =>
        openat openat64 __openat_2 __openat64_2 scandirat scandirat64 fstatat fstatat64 statx faccessat
        readlinkat __readlinkat_chk __xstat __xstat64 __lxstat __lxstat64;
    redirected::<2> => __fxstatat __fxstatat64;
    expand_pattern => glob glob64;
}

/// # Safety
///
/// The arguments suit the function, and the one at `AT` is its path.
#[inline]
unsafe fn redirected<const AT: usize>(next: &Next, mut arguments: [Word; 5]) -> Word {
    // SAFETY: the caller's promise.
    unsafe {
        with_real_path(arguments[AT] as Path, move |path| {
            arguments[AT] = path as Word;
            next.call(arguments)
        })
    }
}

/// The end of glibc's `glob_t`, after four words: the functions that `GLOB_ALTDIRFUNC` has it use.
#[repr(C)]
struct GlobFunctions {
    results: [Word; 4],
    functions: [*const (); 5],
}

/// Has `glob` read directories through us, so that what it finds keeps the names that the program knows.
///
/// # Safety
///
/// The arguments suit `glob`.
unsafe fn expand_pattern(next: &Next, mut arguments: [Word; 5]) -> Word {
    let [pattern, flags, _, found, _] = arguments;
    // SAFETY: the caller's promise.
    unsafe {
        let plain = flags as c_int & libc::GLOB_ALTDIRFUNC == 0 && pattern != 0 && found != 0;
        if plain && is_shown(CStr::from_ptr(pattern as Path).to_bytes()) {
            (*(found as *mut GlobFunctions)).functions =
                [libc::closedir as *const (), libc::readdir as _, opendir as _, lstat as _, stat as _];
            arguments[1] |= libc::GLOB_ALTDIRFUNC as Word;
        }
        next.call(arguments)
    }
}
