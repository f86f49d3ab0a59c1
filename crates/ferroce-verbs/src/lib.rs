//! The hardware provider: [`Provider`](ferroce_provider::Provider) over libibverbs, and its
//! connection manager over librdmacm. Internal to ferroce: use it through that crate.
//!
//! The libraries are loaded on first use, so building needs no system package. The `rdma-sys`
//! feature links them instead. Either way they must be rdma-core 34 or newer.
//!
//! Nothing is emulated here. What the device lacks is `EOPNOTSUPP`, and what it refuses keeps its
//! errno and gains the likely cause.

mod builders;
mod cm;
mod cq;
mod device;
mod discover;
mod explain;
#[cfg(test)]
mod fake;
mod library;
mod mlx5;
mod namespace;
mod post;
mod provider;
mod qp;
mod sys;
mod sysfs;
mod thread_domain;

pub use device::VerbsDevice;
pub use discover::{OpenError, list};
