//! Compiles the Rust in the manual and runs its whole programs. `released` holds what earlier manuals showed.

#![cfg(test)]

mod released;

#[allow(warnings, clippy::all, reason = "a page shows a call without using its result")]
mod pages {
    use super::given;

    include!(concat!(env!("OUT_DIR"), "/pages.rs"));
}

/// A value that a page takes for granted, in code that is compiled but never run.
fn given<T>() -> T {
    unreachable!()
}

#[test]
fn the_whole_programs_succeed() {
    let port = ferroce_soft::free_port().unwrap().to_string();
    // SAFETY: this is the only test here, and the thread that started it only waits.
    unsafe {
        std::env::set_var("FERROCE_DEVICE", "soft");
        std::env::set_var("FERROCE_PORT", port);
    }
    assert!(!pages::PROGRAMS.is_empty());
    for (place, program) in pages::PROGRAMS {
        assert_eq!(program(), std::process::ExitCode::SUCCESS, "the program at {place}");
    }
}
