//! The QPs that a protection domain makes.

use crate::{Cq, Pd, Qp, QpOptions, RcQp, Result, UcQp, UdQp};

impl Pd {
    /// Makes a reliable QP whose requests complete on `cq`. It takes receives at once, and sends once connected.
    #[doc(alias = "ibv_create_qp")]
    pub fn rc_qp(&self, cq: &Cq, options: &QpOptions) -> Result<RcQp> {
        Qp::new(self, cq, options)
    }

    /// As [`rc_qp`](Self::rc_qp), but unreliable: no acknowledgements, READs or atomics.
    pub fn uc_qp(&self, cq: &Cq, options: &QpOptions) -> Result<UcQp> {
        Qp::new(self, cq, options)
    }

    /// Makes a datagram QP whose requests complete on `cq`, ready to send.
    pub fn ud_qp(&self, cq: &Cq, options: &QpOptions) -> Result<UdQp> {
        Qp::new(self, cq, options)
    }
}
