//! A look at a connection's QP.

use super::Connection;
use crate::{Counters, Endpoint, Pd, QpAttr, QpCaps, QpState, Result, Subject, raw};

/// The QP of a [`Connection`], with those methods of a [`Qp`](crate::Qp) that only look at it.
#[derive(Clone, Copy, Debug)]
pub struct QpRef<'a>(pub(super) &'a Connection);

macro_rules! forward {
    ($($name:ident -> $type:ty,)*) => {$(
        #[doc = concat!("As [`Qp::", stringify!($name), "`](crate::Qp::", stringify!($name), ").")]
        pub fn $name(self) -> $type {
            self.0.shared().with(|state| state.queue.qp.$name())
        }
    )*};
}

impl<'a> QpRef<'a> {
    /// Its protection domain.
    pub fn pd(self) -> &'a Pd {
        self.0.pd()
    }

    forward! {
        qp_num -> u32,
        endpoint -> Endpoint,
        caps -> QpCaps,
        max_inline -> usize,
        send_room -> usize,
        recv_room -> usize,
        state -> Result<QpState>,
        query -> Result<QpAttr>,
        failure -> Option<crate::Error>,
        counters -> Result<Counters>,
        requests_in_flight -> usize,
        latency -> crate::Latency,
        subject -> Subject,
        as_raw -> raw::QpHandle,
    }
}
