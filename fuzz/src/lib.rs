//! What the fuzz targets share. docs/contributing/testing.md says what they assert.

pub mod engine;
pub mod heap;

use arbitrary::{Arbitrary, Unstructured};

/// Reads up to `most` steps from all that is left of the input. A `Vec` would end at the first even byte.
pub fn steps<'a, T: Arbitrary<'a>>(mut input: Unstructured<'a>, most: usize) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || if input.is_empty() { None } else { input.arbitrary().ok() }).take(most)
}

/// One of `items`, unless there is none.
pub fn pick<T: Copy>(items: &[T], index: u8) -> Option<T> {
    items.get(usize::from(index) % items.len().max(1)).copied()
}

/// Panics if a terminal would obey any character of `text` but a line break.
#[track_caller]
pub fn assert_printable(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "a control character in {text:?}");
}
