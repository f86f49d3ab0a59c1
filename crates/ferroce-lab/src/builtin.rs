//! The scenarios that come with ferroce.

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../scenarios/", $name, ".toml")))),*]
    };
}

/// Each name, and the text of its file.
pub(crate) const ALL: &[(&str, &str)] = files![
    "incast",
    "controllers",
    "permutation",
    "all-to-all",
    "allreduce",
    "poisson",
    "deadlock",
    "dcqcn-incast",
    "dcqcn-convergence",
    "timely-incast",
    "irn-fat-tree",
    "hpcc-incast",
    "go-back-n-loss",
    "multipath-incast",
    "multipath-permutation",
    "multipath-balancers",
];
