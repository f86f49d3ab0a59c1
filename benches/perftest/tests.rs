//! The benchmark's arithmetic, and its edits of the page.

mod page;
mod target;

use page::with_block;
use target::{Relation, Summary, Target, greatest, rounded};

fn summary(values: &[f64]) -> Summary {
    Summary::of(values).unwrap()
}

#[test]
fn rounds_give_a_median_and_a_range() {
    assert_eq!(summary(&[9.0, 1.0, 2.0]), Summary { least: 1.0, median: 2.0, most: 9.0 });
    assert_eq!(summary(&[9.0, 1.0, 2.0, 4.0]).median, 3.0);
    assert_eq!(Summary::of(&[]), None);
    assert_eq!([0.0, 0.0804, -1.234, 37.07, 228.4].map(rounded), ["0", "0.080", "-1.23", "37.1", "228"]);
}

#[test]
fn targets_bound_the_median() {
    let targets = [Target::AtLeast(1.5), Target::AtMost(1.5), Target::Below(1.5)];
    assert_eq!(targets.map(|target| target.is_met(summary(&[0.0, 1.5, 9.0]))), [true, true, false]);
    assert_eq!(targets.map(|target| target.is_met(summary(&[3.0]))), [true, false, false]);
    assert!(!Target::Never.is_met(summary(&[0.0, 0.0, 1.0])));
}

#[test]
fn figures_are_related_within_each_round() {
    // The medians alone, 3 and 4, would put ours ahead.
    let (ours, against) = ([2.0, 8.0, 3.0], [1.0, 4.0, 6.0]);
    assert_eq!(Relation::Ratio.between(&ours, &against), Some(Summary { least: 0.5, median: 2.0, most: 2.0 }));
    assert_eq!(Relation::Excess.between(&ours, &against), Some(Summary { least: -3.0, median: 1.0, most: 4.0 }));
    assert_eq!(greatest(&[&ours, &against]), [2.0, 8.0, 6.0]);
    assert_eq!(Relation::Ratio.between(&ours, &greatest(&[])), None);
}

#[test]
fn a_block_replaces_only_its_own() {
    let page = with_block(&with_block("Prose.\n", "a", "old\n").unwrap(), "b", "kept\n").unwrap();
    let expected = "Prose.\n\n<!-- bench a -->\nnew\n<!-- end a -->\n\n<!-- bench b -->\nkept\n<!-- end b -->\n";
    assert_eq!(with_block(&page, "a", "new\n").unwrap(), expected);
    assert!(with_block("<!-- bench a -->\nProse.\n", "a", "new\n").is_err());
}
