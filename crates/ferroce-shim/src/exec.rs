//! Interposes the `exec` functions. They first send the ACKs that are still held back,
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

/// Defines functions that take any number of arguments. They leave those where they are, and jump to libc's.
macro_rules! interpose_variadic {
    ($($name:ident)*) => {
        $(mod $name {
            use super::*;

            pub(super) static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            extern "C" fn prepare() -> *mut std::ffi::c_void {
                call::uncancelled(ferroce_soft::flush_acks);
                NEXT.get()
            }

            // SAFETY: it restores the stack and every register that can hold an integer or a pointer argument.
            #[unsafe(naked)]
            #[unsafe(export_name = concat!("ferroce_", stringify!($name)))]
            unsafe extern "C" fn trampoline() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    ".irp register, rax, rdi, rsi, rdx, rcx, r8, r9", "push \\register", ".endr",
                    "call {}",
                    "mov r11, rax",
                    ".irp register, r9, r8, rcx, rdx, rsi, rdi, rax", "pop \\register", ".endr",
                    "jmp r11",
                    sym prepare,
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    "stp x29, x30, [sp, #-80]!",
                    "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
                    "bl {}",
                    "mov x16, x0",
                    "ldp x0, x1, [sp, #16]", "ldp x2, x3, [sp, #32]", "ldp x4, x5, [sp, #48]", "ldp x6, x7, [sp, #64]",
                    "ldp x29, x30, [sp], #80",
                    "br x16",
                    sym prepare,
                );
            }
        })*

        #[used]
        #[unsafe(link_section = ".init_array")]
        static ON_LOAD: extern "C" fn() = {
            extern "C" fn on_load() {
                $($name::NEXT.get();)*
                ferroce_soft::promise_to_flush_acks();
            }
            on_load
        };
    };
}

interpose_variadic!(execl execle execlp);
