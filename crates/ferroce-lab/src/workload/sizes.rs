//! Distributions of flow sizes.

/// A cumulative distribution, linear between its points. The last share is 1.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sizes(pub(crate) Vec<(u64, f64)>);

/// The measurements that papers use, as bytes and per cent. Their sources start at 0 bytes, where these have 1.
#[rustfmt::skip]
const NAMED: [(&str, &[(u64, f64)]); 4] = [
    // From the DCTCP paper, as HPCC's simulator has it.
    ("web-search", &[
        (1, 0.0), (10_000, 15.0), (20_000, 20.0), (30_000, 30.0), (50_000, 40.0), (80_000, 53.0), (200_000, 60.0),
        (1_000_000, 70.0), (2_000_000, 80.0), (5_000_000, 90.0), (10_000_000, 97.0), (30_000_000, 100.0),
    ]),
    // From the VL2 paper, as HKUST's TrafficGenerator has it.
    ("data-mining", &[
        (1, 0.0), (180, 10.0), (216, 20.0), (560, 30.0), (900, 40.0), (1_100, 50.0), (1_870, 60.0), (3_160, 70.0),
        (10_000, 80.0), (400_000, 90.0), (3_160_000, 95.0), (100_000_000, 98.0), (1_000_000_000, 100.0),
    ]),
    // Facebook's Hadoop clusters, as HPCC's simulator has them.
    ("hadoop", &[
        (1, 0.0), (100, 1.0), (200, 2.0), (300, 5.0), (350, 15.0), (400, 20.0), (500, 30.0), (600, 40.0), (700, 50.0),
        (1_000, 60.0), (2_000, 67.0), (7_000, 70.0), (30_000, 72.0), (50_000, 82.0), (80_000, 87.0), (120_000, 90.0),
        (300_000, 95.0), (1_000_000, 97.5), (2_000_000, 99.0), (10_000_000, 100.0),
    ]),
    // Alibaba's storage system in 2019, as HPCC's simulator has it.
    ("storage", &[
        (1, 0.0), (4_000, 22.93), (8_000, 69.21), (16_000, 80.61), (32_000, 90.47), (64_000, 93.53), (128_000, 96.77),
        (256_000, 97.53), (2_000_000, 100.0),
    ]),
];

impl Sizes {
    pub(crate) fn names() -> [&'static str; 4] {
        NAMED.map(|(name, _)| name)
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        let (_, points) = NAMED.iter().find(|(known, _)| *known == name)?;
        Some(Self(points.iter().map(|&(bytes, per_cent)| (bytes, per_cent / 100.0)).collect()))
    }

    pub(crate) fn mean(&self) -> f64 {
        let (first, share) = self.0[0];
        let between = self.0.windows(2).map(|pair| (pair[0].0 + pair[1].0) as f64 / 2.0 * (pair[1].1 - pair[0].1));
        first as f64 * share + between.sum::<f64>()
    }

    pub(super) fn at(&self, share: f64) -> u64 {
        let above = self.0.partition_point(|point| point.1 <= share).min(self.0.len() - 1);
        let Some(below) = above.checked_sub(1) else { return self.0[0].0 };
        let ((small, from), (large, to)) = (self.0[below], self.0[above]);
        small + ((large - small) as f64 * (share - from) / (to - from)).round() as u64
    }
}
