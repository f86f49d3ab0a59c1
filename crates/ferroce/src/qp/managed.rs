//! Connecting a QP along the path that the connection manager found.

use crate::raw::Ece;
use crate::raw::cm::ConnParam;
use crate::{Errno, QpAttr, RcQp, Result, raw};

impl RcQp {
    /// What to tell the peer. A server passes the client's `request`, which bounds the read depths.
    pub(crate) fn offer(&self, private_data: &[u8], request: Option<&ConnParam>) -> Result<ConnParam> {
        self.check_unconnected()?;
        let mut offer = ConnParam::default();
        (offer.private_data, offer.qp_num) = (private_data.to_vec(), self.qp_num());
        let (served, outstanding) = request.map_or((u8::MAX, u8::MAX), |r| (r.responder_resources, r.initiator_depth));
        offer.responder_resources = self.endpoint.responder_resources.min(served);
        offer.initiator_depth = self.endpoint.initiator_depth.min(outstanding);
        (offer.retry_count, offer.rnr_retry_count) = (self.options.retry_count, self.options.rnr_retry);
        (offer.flow_control, offer.srq) = (true, self.options.srq.is_some());
        if let Some(request) = request.filter(|request| request.ece_vendor_id != 0) {
            self.take_ece(request)?;
            // The device says which options it accepts only in answer to a modification.
            // SAFETY: the handle is live, and the QP stays in INIT.
            unsafe { self.provider.modify_qp(self.handle, &self.origin().init()) }?;
        }
        if let Some(ece) = self.ece()? {
            // As in librdmacm, a reply names the request's vendor.
            offer.ece_vendor_id = request.map_or(ece.vendor_id, |request| request.ece_vendor_id);
            offer.ece_options = if offer.ece_vendor_id == ece.vendor_id { ece.options } else { 0 };
        }
        Ok(offer)
    }

    /// The vendor's options, if the device has any.
    fn ece(&self) -> Result<Option<Ece>> {
        // SAFETY: the handle is live.
        if_supported(unsafe { self.provider.query_ece(self.handle) })
    }

    /// Takes the vendor's options from the peer's request or reply. Another vendor's count as none.
    pub(crate) fn take_ece(&self, peer: &ConnParam) -> Result<()> {
        let Some(Ece { vendor_id, .. }) = self.ece()? else { return Ok(()) };
        let options = if peer.ece_vendor_id == vendor_id { peer.ece_options } else { 0 };
        // SAFETY: the handle is live.
        if_supported(unsafe { self.provider.set_ece(self.handle, Ece { vendor_id, options }) }).map(drop)
    }

    /// Moves to RTS with the manager's attributes for each state, as far as our `offer` and options allow.
    pub(crate) fn follow(&mut self, offer: &ConnParam, [mut init, mut rtr, mut rts]: [QpAttr; 3]) -> Result<()> {
        init.access = self.origin().init().access;
        init.pkey_index = self.options.pkey_index.or(init.pkey_index);
        rtr.av.iter_mut().for_each(|path| self.origin().apply_options(path));
        rtr.max_dest_rd_atomic = rtr.max_dest_rd_atomic.min(Some(offer.responder_resources));
        rts.max_rd_atomic = rts.max_rd_atomic.min(Some(offer.initiator_depth));
        // The manager's own choice is 655 ms, which would turn each late receive into a stall.
        rtr.min_rnr_timer = Some(self.options.min_rnr_timer);
        rts.timeout = self.options.timeout.or(rts.timeout);
        [init, rtr, rts].iter().try_for_each(|attr| self.modify(attr))
    }

    pub(crate) fn options(&self) -> &crate::QpOptions {
        &self.options
    }
}

fn if_supported<T>(result: raw::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.errno() == Errno::EOPNOTSUPP => Ok(None),
        result => Ok(Some(result?)),
    }
}
