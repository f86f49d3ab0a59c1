//! What switches say in the traffic class: congestion in its low two bits, and trimming in the DSCP.

use crate::Route;

const MASK: u8 = 0b11;
const ECT_0: u8 = 0b10;
const CE: u8 = 0b11;

impl Route {
    /// Whether a switch may mark the packet.
    #[inline]
    pub fn is_ecn_capable(&self) -> bool {
        self.traffic_class & MASK != 0
    }

    /// Whether a switch has marked it.
    #[inline]
    pub fn is_marked(&self) -> bool {
        self.traffic_class & MASK == CE
    }

    /// Sets "congestion experienced", as a switch does.
    #[inline]
    pub fn mark_congestion(&mut self) {
        self.traffic_class |= CE;
    }

    pub(crate) fn make_ecn_incapable(&mut self) {
        self.traffic_class &= !MASK;
    }

    /// Whether it has the DSCP that a switch gives to a packet that it trims.
    #[inline]
    pub(crate) fn has_trimmed_dscp(&self) -> bool {
        self.traffic_class >> 2 == ferroce_wire::TRIMMED_DSCP
    }

    pub(crate) fn make_ecn_capable(&mut self) {
        self.traffic_class = self.traffic_class & !MASK | ECT_0;
    }
}
