use ferroce_engine::transport::Dcqcn;

use super::*;

#[test]
fn a_line_rate_reads_back_and_a_bad_one_is_quoted() {
    assert_eq!("2.5G".parse::<LineRate>().map(|rate| rate.to_string()).as_deref(), Ok("2500Mbps"));
    for text in ["", "100", "1GBps", "1kbps", "11Tbps"] {
        assert!(text.parse::<LineRate>().unwrap_err().contains(&format!("{text:?}")), "{text}");
    }
}

#[test]
fn a_name_selects_its_algorithm_in_any_case() {
    let choose = |cc: &str, recovery: &str| {
        combine(&cc.parse().unwrap(), &Multipath::default(), Paths::default(), &recovery.parse().unwrap()).unwrap()
    };
    assert!(choose("None", "Go-Back-N").is_default());
    assert!(choose("HPCC", "gbn").feedback().telemetry);
    assert_eq!(choose("timely", "gbn").feedback().ack_interval, Some(16 << 10));
    assert_eq!(choose("none", "IRN").loss_recovery().map(LossRecovery::hold), Some(110));
    assert_eq!("DCQCN".parse::<Cc>().unwrap().to_string(), "dcqcn");
}

#[test]
fn a_wrong_choice_is_told_the_right_ones() {
    assert!("dctcp".parse::<Cc>().unwrap_err().contains("none, dcqcn, timely, hpcc"));
    assert!("sack".parse::<Recovery>().unwrap_err().contains("go-back-n or irn"));
    assert!("/nowhere/libmine.so".parse::<Cc>().unwrap_err().contains("/nowhere/libmine.so"));
}

#[test]
fn parameters_reach_the_algorithm_and_read_back() {
    let cc: Cc = "Timely, segment = 4KiB,".parse().unwrap();
    assert_eq!(cc.algorithm.as_ref().unwrap().feedback().ack_interval, Some(4096));
    assert_eq!((cc.to_string(), cc.to_string().parse()), ("timely,segment=4KiB".into(), Ok(cc)));
    for (text, cause) in [
        ("reps,cash=4", "cash: unknown key; reps has cache, freeze, explore"),
        ("reps,cache=0", "cache: \"0\" is not a whole number from 1 to 4096"),
        ("reps,cache=4,cache=5", "cache: it is given twice"),
        ("reps,cache", "\"cache\" is not a parameter; write KEY=VALUE"),
        ("oblivious,cache=4", "cache: unknown key; oblivious has no parameters"),
    ] {
        assert_eq!(text.parse::<Multipath>().unwrap_err(), cause);
    }
}

#[test]
fn a_controller_that_needs_telemetry_is_refused_in_the_multipath_mode() {
    let combined = combine(&"hpcc".parse().unwrap(), &"reps".parse().unwrap(), Paths::default(), &Recovery::default());
    assert!(combined.unwrap_err().contains("carries no telemetry"));
}

#[test]
fn two_custom_algorithms_differ() {
    let mine = Cc::custom(Dcqcn::default());
    assert!(mine == mine.clone() && mine != Cc::custom(Dcqcn::default()));
}
