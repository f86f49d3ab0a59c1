//! A cumulative distribution of flow sizes, as traffic generators keep them: a size and a share on each line.

use super::lines::{Line, Problem, number};
use crate::limits;
use crate::workload::Sizes;

pub(super) fn read(lines: &[Line]) -> Result<Sizes, Problem> {
    let mut points: Vec<(u64, f64)> = Vec::new();
    for line in lines {
        let mut words = line.columns(&["BYTES", "SHARE"])?;
        let point = (words.whole("a size in bytes", 0..=limits::FLOW_BYTES)?, words.read("a share", number)?);
        let rises = points.last().is_none_or(|last| last.0 <= point.0 && last.1 <= point.1);
        line.ensure(rises, || "the distribution is cumulative, so neither sizes nor shares may fall".into())?;
        points.push(point);
    }
    let (line, all) = (lines[lines.len() - 1], points[points.len() - 1].1);
    line.ensure(all == 1.0 || all == 100.0, || format!("the last share must be 1 or 100, not {all}"))?;
    Ok(Sizes(points.into_iter().map(|(bytes, share)| (bytes.max(1), share / all)).collect()))
}
