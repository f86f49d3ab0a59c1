//! Registered memory.

mod buf;
mod builder;
mod domain;
mod exposed;
mod local;
mod owner;
mod pool;
mod refused;
mod region;
mod remote;
mod window;

use std::ops::{Bound, Range, RangeBounds};

pub use buf::{Buf, Frozen};
pub use builder::MemoryBuilder;
pub use exposed::{Exposed, Span};
pub use local::Local;
pub(crate) use local::{Direction, Gather};
pub use pool::Pool;
pub use refused::Refused;
pub use remote::RemoteRegion;
pub(crate) use window::Binding;
pub use window::Window;

use crate::{Error, Result};

/// Resolves `range` against something of `len` bytes.
#[inline]
fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    if start <= end && end <= len as u128 { Ok(start as usize..end as usize) } else { Err(outside(start, end, len)) }
}

#[cold]
fn outside(start: u128, end: u128, len: usize) -> Error {
    Error::invalid(format!("the range {start}..{end} is not within the {len} bytes of the memory"))
}
