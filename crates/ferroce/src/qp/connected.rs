//! What RC and UC QPs can do.

use crate::{Access, Connected, Endpoint, Error, Local, Qp, QpState, RcQp, Refused, RemoteRegion, Request, Result};
use crate::{Span, Window};

impl<T: Connected> Qp<T> {
    /// Connects to the QP that gave `peer`, which must connect to our [`endpoint`](Self::endpoint) in turn.
    ///
    /// The path MTU and the read depths are the lesser of the two ends'. Nothing is sent, so tell the peer by other
    /// means that you are ready, or rely on an RC QP's retries, which last half a second by default.
    pub fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        self.check_unconnected()?;
        self.origin().connection(peer)?.iter().try_for_each(|attr| self.modify(attr))?;
        self.agreed_inline = self.caps.max_inline_data.min(peer.max_inline);
        Ok(())
    }

    pub(super) fn check_unconnected(&self) -> Result<()> {
        let state = self.state()?;
        if state != QpState::Init {
            return Err(Error::invalid(format!("QP {} is in {state}; reset it to connect it again", self.qp_num())));
        }
        Ok(())
    }

    /// Posts [`Request::send`].
    #[inline(always)]
    pub fn send(&mut self, local: impl Into<Local>, id: u64) -> Result<(), Refused> {
        self.post(Request::send(local).id(id))
    }

    /// Posts [`Request::write`].
    #[inline(always)]
    pub fn write(&mut self, local: impl Into<Local>, remote: RemoteRegion, id: u64) -> Result<(), Refused> {
        self.post(Request::write(local, remote).id(id))
    }

    /// Posts a request that opens `span` to peers through `window`, and returns what they need to use it.
    ///
    /// The memory needs `MW_BIND`, and `LOCAL_WRITE` if `access` lets peers write. A SEND posted after this may carry
    /// the result at once. An empty span unbinds a type 1 window; a type 2 window is unbound by
    /// [`Request::local_invalidate`] or the peer's [`Request::invalidate`].
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce::{Access, Device, MwType, QpOptions, Request};
    ///
    /// let device = Device::builder().device("soft").free_port().open()?;
    /// let (pd, mut cq, mut peer_cq) = (device.alloc_pd()?, device.create_cq(256)?, device.create_cq(256)?);
    /// let (mut qp, mut peer) = (pd.rc_qp(&cq, &QpOptions::new())?, pd.rc_qp(&peer_cq, &QpOptions::new())?);
    /// qp.connect(&peer.endpoint())?;
    /// peer.connect(&qp.endpoint())?;
    /// let (memory, mut window) = (pd.expose(4096, Access::MW_BIND)?, pd.window(MwType::Type2)?);
    /// memory.write(64, b"hello")?;
    /// let remote = qp.bind(&mut window, memory.span(64..69)?, Access::REMOTE_READ, 1)?;
    /// cq.wait(Duration::from_secs(60))?.result()?;
    /// qp.recv((), 2)?;
    ///
    /// peer.read(pd.alloc(5)?, remote, 3)?;
    /// peer.post(Request::send(()).invalidate(remote.rkey).fenced())?; // closes the window again
    /// assert_eq!(peer_cq.wait(Duration::from_secs(60))?.data(), b"hello");
    /// assert_eq!(cq.wait(Duration::from_secs(60))?.invalidated_rkey(), Some(remote.rkey));
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[doc(alias = "ibv_bind_mw")]
    pub fn bind(&mut self, window: &mut Window, span: Span, access: Access, id: u64) -> Result<RemoteRegion> {
        let device_id = self.device_id;
        window.bind(device_id, span, access, |span, bind| Ok(self.post(Request::bind(span, bind).id(id))?))
    }
}

impl RcQp {
    /// Posts [`Request::read`].
    #[inline(always)]
    pub fn read(&mut self, local: impl Into<Local>, remote: RemoteRegion, id: u64) -> Result<(), Refused> {
        self.post(Request::read(local, remote).id(id))
    }
}
