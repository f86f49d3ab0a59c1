//! `ferroce conformance`. The cases themselves are tested by the suite in `tests/conformance`.

use crate::Sandbox;

#[test]
fn the_report_names_the_device_and_progress_goes_to_standard_error() {
    let outcome = Sandbox::new().explains("$F conformance --device soft uc::", 0, "0 of 7 done; now uc");
    assert!(outcome.stdout.contains("device: ferroce0 (soft)"), "{outcome:?}");
    assert!(outcome.stdout.ends_with("result: 7 passed, 0 skipped, 0 failed\n"), "{outcome:?}");
}

#[test]
fn the_cases_after_a_failed_one_still_run() {
    // The third and the last of these cases post no receive.
    let script = "FERROCE_FAULT=fail@post_recv:1 $F conformance --device soft uc::";
    let outcome = Sandbox::new().explains(script, 1, "uc::sends_of_one_and_many_packets failed");
    assert!(outcome.stdout.contains("2 passed, 0 skipped, 5 failed\n\nFAILED uc::sends_of_one"), "{outcome:?}");
    assert!(outcome.stdout.contains("(ENOMEM)"), "{outcome:?}");
}

#[test]
fn a_skip_gives_its_reason() {
    let outcome = Sandbox::new().explains("FERROCE_LINK_LAYER=infiniband $F conformance -d soft header_of_ipv4", 0, "");
    assert!(outcome.stdout.contains("twenty_bytes: known gap: the case is of the other link layer"), "{outcome:?}");
}

#[test]
fn a_wrong_filter_or_device_is_named() {
    Sandbox::new().explains("$F conformance --device soft rc-send", 1, "the groups are device, memory, rc,");
    Sandbox::new().explains("$F conformance --device mlx5_99", 1, "there is no device \"mlx5_99\"");
}
