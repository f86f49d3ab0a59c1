//! Interposes functions of libc. `view/symbols.txt` lists them for the preloaded library.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use crate::errno::set_errno;

/// Any integer or pointer argument or result. On both architectures each takes one register, a
/// variadic function's too, so one that we only pass on needs no type and need not even be given.
pub(crate) type Word = usize;

/// The function that one of ours interposes.
pub(crate) struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub(crate) const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a name must end in NUL") };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline]
    pub(crate) fn get(&self) -> *mut c_void {
        let known = self.address.load(Ordering::Relaxed);
        if known.is_null() { self.find() } else { known }
    }

    #[inline]
    pub(crate) fn is_found(&self) -> bool {
        !self.address.load(Ordering::Relaxed).is_null()
    }

    #[cold]
    fn find(&self) -> *mut c_void {
        // Before glibc 2.36, dlsym finds a function's oldest version, and these have changed since.
        let current = match self.name.to_bytes() {
            b"realpath" => Some(c"GLIBC_2.3"),
            b"quick_exit" => Some(c"GLIBC_2.24"),
            b"glob" | b"glob64" => Some(c"GLIBC_2.27"),
            _ => None,
        };
        // From glibc 2.33 on, the `__xstat` family has its first version only.
        let first = if cfg!(target_arch = "aarch64") { [c"GLIBC_2.17"; 2] } else { [c"GLIBC_2.2.5", c"GLIBC_2.4"] };
        let look_up = |version: Option<&CStr>| {
            // SAFETY: both are C strings. A failure's message is taken, so that the program does not find it.
            unsafe {
                let found = match version {
                    Some(version) => libc::dlvsym(libc::RTLD_NEXT, self.name.as_ptr(), version.as_ptr()),
                    None => libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()),
                };
                ptr::NonNull::new(found).or_else(|| {
                    libc::dlerror();
                    None
                })
            }
        };
        let found = [current, None].into_iter().chain(first.map(Some)).find_map(look_up);
        let found = found.map_or(ptr::null_mut(), ptr::NonNull::as_ptr);
        self.address.store(found, Ordering::Relaxed);
        found
    }

    /// # Safety
    ///
    /// The arguments suit the function.
    #[inline]
    pub(crate) unsafe fn call(&self, [a, b, c, d, e]: [Word; 5]) -> Word {
        // SAFETY: the caller's promise.
        unsafe { self.call_six([a, b, c, d, e, 0]) }
    }

    /// # Safety
    ///
    /// The arguments suit the function.
    #[inline]
    pub(crate) unsafe fn call_six(&self, [a, b, c, d, e, f]: [Word; 6]) -> Word {
        type Function = unsafe extern "C-unwind" fn(Word, Word, Word, Word, Word, Word) -> Word;
        // SAFETY: the caller's promise, and see `Word`.
        match unsafe { mem::transmute::<*mut c_void, Option<Function>>(self.get()) } {
            // SAFETY: as above.
            Some(function) => unsafe { function(a, b, c, d, e, f) },
            // Only a function that is newer than this libc can be missing, and those return -1.
            None => {
                set_errno(libc::ENOSYS);
                Word::MAX
            }
        }
    }
}

/// Defines our function of each name. Its body gets the [`Next`] and five arguments, or those named after `@with`.
macro_rules! interpose {
    (@one [$($word:ident)*] $body:expr => $name:ident) => {
        #[unsafe(export_name = concat!("ferroce_", stringify!($name)))]
        unsafe extern "C-unwind" fn $name($($word: Word),*) -> Word {
            // SAFETY: the C contract.
            unsafe { $body(&next::$name, [$($word),*]) }
        }
    };
    (@with $words:tt $($body:expr => $($name:ident)*;)*) => {
        #[allow(non_upper_case_globals)]
        mod next {
            use $crate::interpose::Next;
            $($(pub(super) static $name: Next = Next::new(concat!(stringify!($name), "\0"));)*)*
        }

        $($($crate::interpose::interpose!(@one $words $body => $name);)*)*

        /// Finds them all at load time: `dlsym` is not safe in a signal handler, and clears the program's `dlerror`.
        #[used]
        #[unsafe(link_section = ".init_array")]
        static FIND_ALL: extern "C" fn() = {
            extern "C" fn find_all() {
                let errno = $crate::errno::get_errno();
                $($(next::$name.get();)*)*
                $crate::errno::set_errno(errno);
            }
            find_all
        };
    };
    ($($rest:tt)*) => {
        $crate::interpose::interpose!(@with [a b c d e] $($rest)*);
    };
}
pub(crate) use interpose;
