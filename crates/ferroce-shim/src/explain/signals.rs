//! Catches the signals that end a process, while it has last words. Each then has its usual effect.
//!
//! Programs inspect the installed action, and chain to it. So this interposes `sigaction` and `signal`, which show
//! neither these handlers nor those that guard the device's accesses.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::{mem, process, ptr};

use ferroce_dma::guarded;
use libc::{SIG_DFL, SIG_IGN, sigaction as Action};

use super::ending::{Ending, is_owner, tell};
use crate::interpose::{Next, Word, interpose};

/// For these our handler is installed over the program's, and calls that.
const CRASHES: [c_int; 5] = [libc::SIGABRT, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

/// A program that handles or ignores one of these is left alone: it need not end.
const TERMINATIONS: [c_int; 9] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGALRM,
    libc::SIGPIPE,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGXCPU,
];

/// What printing needs of an alternate stack, with room for the kernel's frame.
const LEAST_STACK: usize = 8 << 10;

/// What each of the crashes did before, or null for the default. The boxes are never freed, as a handler may be reading
/// them.
static BEFORE: [AtomicPtr<Action>; CRASHES.len()] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

/// Whether our handler is in the signal's chain. If another has been installed over it, we must not chain to ourselves.
static IS_CHAINED: [AtomicBool; CRASHES.len()] = [const { AtomicBool::new(false) }; _];

static IS_CATCHING: AtomicBool = AtomicBool::new(false);

/// Installs or removes the handlers. Calls must not overlap.
pub(super) fn catch(is_wanted: bool) {
    if IS_CATCHING.swap(is_wanted, SeqCst) == is_wanted {
        return;
    }
    (0..CRASHES.len()).for_each(|index| catch_crash(index, is_wanted));
    TERMINATIONS.into_iter().for_each(|signal| catch_termination(signal, is_wanted));
}

fn action(handler: usize) -> Action {
    // SAFETY: zeros are a valid `sigaction`.
    Action { sa_sigaction: handler, ..unsafe { mem::zeroed() } }
}

fn exchange(signal: c_int, new: Option<&Action>) -> Action {
    // SAFETY: each action is one that the signal had, or has a handler of ours that suits its flags.
    unsafe { guarded::exchange_action(signal, new) }
}

/// Replaces the handler `expected`, unless another thread has just done so.
fn replace(signal: c_int, expected: usize, new: &Action) -> bool {
    let found = exchange(signal, Some(new));
    if found.sa_sigaction != expected {
        exchange(signal, Some(&found));
    }
    found.sa_sigaction == expected
}

fn before(index: usize) -> Action {
    // SAFETY: it is null or a leaked box that nobody writes to.
    unsafe { BEFORE[index].load(SeqCst).as_ref() }.copied().unwrap_or(action(SIG_DFL))
}

fn catch_crash(index: usize, is_wanted: bool) {
    let (signal, ours) = (CRASHES[index], on_crash as *const () as usize);
    let (present, old) = (exchange(signal, None), before(index));
    if present.sa_sigaction == ours {
        IS_CHAINED[index].store(is_wanted || !replace(signal, ours, &old), SeqCst);
    } else if is_wanted && !IS_CHAINED[index].load(SeqCst) && present.sa_sigaction != SIG_IGN {
        if present.sa_sigaction == SIG_DFL {
            BEFORE[index].store(ptr::null_mut(), SeqCst);
        } else if (old.sa_sigaction, old.sa_flags) != (present.sa_sigaction, present.sa_flags) {
            BEFORE[index].store(Box::into_raw(Box::new(present)), SeqCst);
        }
        // The program's handler runs within ours, and counts on its mask and on flags such as SA_RESETHAND.
        let kept = if present.sa_sigaction == SIG_DFL { libc::SA_ONSTACK } else { present.sa_flags };
        let new = Action { sa_sigaction: ours, sa_flags: kept | libc::SA_SIGINFO, ..present };
        IS_CHAINED[index].store(replace(signal, present.sa_sigaction, &new), SeqCst);
    }
}

fn catch_termination(signal: c_int, is_wanted: bool) {
    let ours = on_termination as *const () as usize;
    let (old, new) = if is_wanted { (SIG_DFL, ours) } else { (ours, SIG_DFL) };
    // The first process of a container does not even get a signal that it has no handler for.
    if exchange(signal, None).sa_sigaction == old && process::id() != 1 {
        // Some runtimes give their threads stacks too small for a handler.
        replace(signal, old, &Action { sa_flags: if is_wanted { libc::SA_ONSTACK } else { 0 }, ..action(new) });
    }
}

/// Follows a change of action that we did not make. A signal handler may call this.
fn follow(signal: c_int) {
    // A child of `vfork` shares these variables, but not the actions.
    if is_owner() {
        let is_wanted = IS_CATCHING.load(SeqCst) && exchange(signal, None).sa_sigaction == SIG_DFL;
        if let Some(index) = CRASHES.iter().position(|&crash| crash == signal) {
            IS_CHAINED[index].store(false, SeqCst);
            // A handler that gives up restores the default, and has the signal come again.
            if is_wanted {
                catch_crash(index, true);
            }
        } else if is_wanted && TERMINATIONS.contains(&signal) {
            catch_termination(signal, true);
        }
    }
    if [libc::SIGSEGV, libc::SIGBUS].contains(&signal) && guarded::is_installed() {
        guarded::install();
    }
}

/// What the program would find in place of `handler`, if that is ours.
fn hidden_by(signal: c_int, handler: usize) -> Option<Action> {
    let under = |handler: usize| match CRASHES.iter().position(|&crash| crash == signal) {
        Some(index) if handler == on_crash as *const () as usize => Some(before(index)),
        Some(_) => guarded::displaced_by(signal, handler),
        None => (handler == on_termination as *const () as usize).then(|| action(SIG_DFL)),
    };
    std::iter::successors(under(handler), |found| under(found.sa_sigaction)).take(CRASHES.len()).last()
}

interpose! {
    change_action => sigaction;
    change_handler => signal bsd_signal sysv_signal __sysv_signal;
}

/// # Safety
///
/// The arguments suit `sigaction`.
unsafe fn change_action(next: &Next, arguments: [Word; 5]) -> Word {
    let [signal, new, old, ..] = arguments;
    // SAFETY: the caller's promise. After a success, `old` is null or has just been filled in.
    unsafe {
        let result = next.call(arguments);
        if result as c_int == 0 {
            if let Some(old) = (old as *mut Action).as_mut() {
                *old = hidden_by(signal as c_int, old.sa_sigaction).unwrap_or(*old);
            }
            if new != 0 {
                follow(signal as c_int);
            }
        }
        result
    }
}

/// # Safety
///
/// The arguments suit `signal`.
unsafe fn change_handler(next: &Next, arguments: [Word; 5]) -> Word {
    // SAFETY: the caller's promise.
    let (signal, old) = (arguments[0] as c_int, unsafe { next.call(arguments) });
    if old == libc::SIG_ERR {
        return old;
    }
    let old = hidden_by(signal, old).map_or(old, |hidden| hidden.sa_sigaction);
    follow(signal);
    old
}

/// Tells the last words, unless the handler is on an alternate stack that is too small for that.
fn tell_if_room(ending: Ending) {
    // SAFETY: zeros are a valid `stack_t`, and the call only fills it in.
    let stack = unsafe {
        let mut stack: libc::stack_t = mem::zeroed();
        libc::sigaltstack(ptr::null(), &mut stack);
        stack
    };
    if stack.ss_flags & libc::SS_ONSTACK == 0 || stack.ss_size >= LEAST_STACK {
        tell(ending);
    }
}

fn raise_with_default_action(signal: c_int) {
    exchange(signal, Some(&action(SIG_DFL)));
    // SAFETY: it has no precondition, and is async-signal-safe.
    unsafe { libc::raise(signal) };
}

extern "C" fn on_termination(signal: c_int) {
    tell_if_room(Ending::Signal);
    raise_with_default_action(signal);
}

extern "C" fn on_crash(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some(before) = CRASHES.iter().position(|&crash| crash == signal).map(before) else { return };
    match before.sa_sigaction {
        SIG_DFL => {
            tell_if_room(Ending::Crash);
            raise_with_default_action(signal);
        }
        handler => {
            if before.sa_flags & libc::SA_RESETHAND != 0 {
                follow(signal);
            }
            type InfoHandler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
            // SAFETY: the program installed this function, with the signature that its flags say.
            unsafe {
                if before.sa_flags & libc::SA_SIGINFO != 0 {
                    mem::transmute::<usize, InfoHandler>(handler)(signal, info, context);
                } else {
                    mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
                }
            }
            // Runtimes recover from faults, but `abort` goes on once its handler returns.
            if signal == libc::SIGABRT || exchange(signal, None).sa_sigaction == SIG_DFL {
                tell_if_room(Ending::Crash);
            }
        }
    }
}
