//! Interposes the `exec` functions that take an array. They first send the ACKs that are still held back,
//! since a NIC would have acknowledged all that the program has received.

use crate::call;
use crate::interpose::{Next, Word, interpose};

interpose! {
    replace_program => execve execv execvp execvpe fexecve execveat;
}

/// # Safety
///
/// The arguments suit the function.
unsafe fn replace_program(next: &Next, arguments: [Word; 5]) -> Word {
    call::uncancelled(ferroce_soft::flush_acks);
    // SAFETY: the caller's promise.
    unsafe { next.call(arguments) }
}
