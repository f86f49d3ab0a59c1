//! What the device writes for a report or a capture, under `RLIMIT_AS` and `RLIMIT_FSIZE`.

use std::{env, fs};

use ferroce_provider::*;
use ferroce_soft::findings::{self, journal};
use nix::sys::resource::Resource::RLIMIT_FSIZE;

use crate::fixture::{End, Pair};
use crate::memory::with_only_the_reserve;
use crate::{alone, alone_with, assert_works, with_limit};

fn alone_with_journal(status: i32, said: &str, test: impl FnOnce()) {
    let directory = tempfile::tempdir().unwrap();
    alone_with(&[(journal::DIRECTORY_VARIABLE, directory.path())], status, said, test);
}

/// The journal's records of things that still exist.
fn live_records() -> String {
    let files = fs::read_dir(env::var_os(journal::DIRECTORY_VARIABLE).unwrap()).unwrap();
    let paths = files.map(|file| file.unwrap().path());
    let live = paths.filter(|path| path.extension().unwrap().to_str().unwrap().starts_with("live"));
    live.map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn the_counts_of_many_qps_are_written_without_memory_for_them_all() {
    alone_with_journal(0, "", || {
        const QPS: usize = 2000;
        let mut pair = Pair::new(4096, &[]);
        for _ in 0..QPS / 2 {
            let Pair { device, pd, a, b, .. } = &mut pair;
            let renew = |end: &mut End| {
                let init = QpInit::new(QpType::Rc, end.cq, end.cq, end.qp.caps);
                end.qp = unsafe { device.create_qp(*pd, &init) }.unwrap();
            };
            renew(a);
            renew(b);
            a.connect(device, b.qp.qp_num);
            b.connect(device, a.qp.qp_num);
            assert_works(&pair, 1);
        }
        with_only_the_reserve(|| pair.device.publish_counts());
        assert_eq!(live_records().matches("qp_num").count(), QPS);
    });
}

#[test]
fn a_journal_that_may_not_grow_does_not_end_the_program() {
    alone_with_journal(0, "raise `ulimit -f`", || {
        with_limit(RLIMIT_FSIZE, 100, || {
            let pair = Pair::new(4096, &[]);
            assert_works(&pair, 1);
            pair.device.publish_counts();
        });
    });
}

#[test]
fn a_violation_that_misses_the_journal_fails_its_own_process() {
    alone_with_journal(1, "fails because of the violations above", || {
        with_limit(RLIMIT_FSIZE, 0, || findings::report(Severity::Violation, "test", "a rule was broken"));
    });
}

#[test]
fn a_capture_that_may_not_grow_stops_with_a_warning_after_its_last_whole_packet() {
    alone(|| {
        for room in [0, 100] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let pair = Pair::new(4096, &[("pcap", file.path().to_str().unwrap())]);
            assert_works(&pair, 1);
            let before = fs::read(&file).unwrap();
            with_limit(RLIMIT_FSIZE, before.len() as u64 + room, || assert_works(&pair, 2));
            assert_eq!(findings::take(|finding| finding.message.contains("ulimit -f")).len(), 1);
            assert!(fs::read(&file).unwrap() == before);
        }
    });
}
