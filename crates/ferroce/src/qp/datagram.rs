//! What UD QPs can do.

use std::sync::Arc;

use crate::flight::{AddressHandle, Keep};
use crate::raw::{AhAttr, WcFlags};
use crate::{Completion, Endpoint, Error, Gid, Local, Refused, Request, Result, UdQp, raw};

/// Where datagrams go: an address handle, a QP and its key. Any UD QP of the same domain and port can use it.
///
/// Making one costs a NIC a system call, so keep it. Clones share the address handle.
///
/// ```
/// use std::time::Duration;
/// use ferroce::{Device, GRH_LEN, QpOptions};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq, mut server_cq) = (device.alloc_pd()?, device.create_cq(16)?, device.create_cq(16)?);
/// let (mut client, mut server) = (pd.ud_qp(&cq, &QpOptions::new())?, pd.ud_qp(&server_cq, &QpOptions::new())?);
/// server.recv(pd.alloc(GRH_LEN + 1024)?, 1)?;
/// client.recv(pd.alloc(GRH_LEN + 1024)?, 2)?;
///
/// client.send_to(pd.alloc_from(b"ping")?, &client.destination(&server.endpoint())?, 3)?;
/// let ping = server_cq.wait(Duration::from_secs(60))?;
/// cq.wait(Duration::from_secs(60))?.result()?; // the ping has left
/// server.send_to(pd.alloc_from(b"pong")?, &server.reply_to(&ping)?, 4)?;
/// assert_eq!(cq.wait(Duration::from_secs(60))?.data(), b"pong");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[doc(alias("ibv_ah", "AddressHandle"))]
#[derive(Clone)]
pub struct Destination {
    ah: Arc<AddressHandle>,
    /// The QP to send to.
    pub qp_num: u32,
    /// Its Q_Key. With the top bit set, the sending QP's own is used.
    pub qkey: u32,
}

crate::debug_as!(Destination, |to| { gid: to.gid(), qp_num: to.qp_num, qkey: to.qkey });

impl Destination {
    /// The GID that it leads to, unless the path is by LID alone.
    pub fn gid(&self) -> Option<Gid> {
        self.ah.path.grh.map(|route| route.dgid)
    }

    /// The LID that it leads to, on InfiniBand.
    pub fn lid(&self) -> u16 {
        self.ah.path.dlid
    }

    /// The destination as the provider knows it; see [`raw`].
    #[inline]
    pub fn as_raw(&self) -> raw::UdDestination {
        raw::UdDestination { ah: self.ah.handle, qp_num: self.qp_num, qkey: self.qkey }
    }

    #[inline]
    pub(super) fn keep(&self, device_id: u64) -> Result<Keep, &'static str> {
        if self.ah.pd.context().id != device_id {
            return Err("the destination was made on another Device than the QP's");
        }
        Ok(Keep::Path { _handle: Arc::clone(&self.ah) })
    }
}

impl UdQp {
    /// Posts [`Request::send`] to `destination`. A datagram holds at most the port's MTU.
    #[inline]
    pub fn send_to(&mut self, local: impl Into<Local>, destination: &Destination, id: u64) -> Result<(), Refused> {
        self.post(Request::send(local).to(destination).id(id))
    }

    /// The way to the QP that gave `peer`.
    #[doc(alias = "ibv_create_ah")]
    pub fn destination(&self, peer: &Endpoint) -> Result<Destination> {
        self.endpoint.check_reaches(peer)?;
        self.open(self.origin().path_to(peer)?, peer.qp_num, peer.qkey)
    }

    /// The way back to the sender of a received datagram, assuming that its Q_Key is ours.
    ///
    /// The header must have landed in a [`Buf`](crate::Buf): the receive's only one, or the first of its list.
    #[doc(alias = "ibv_create_ah_from_wc")]
    pub fn reply_to(&self, datagram: &Completion) -> Result<Destination> {
        datagram.result()?;
        let qp_num = datagram.source_qp().ok_or_else(|| Error::invalid("the completion is not a received datagram"))?;
        let wc = datagram.as_raw();
        let mut path = AhAttr::default();
        if wc.flags.contains(WcFlags::GRH) {
            let header = datagram.local().pieces().first().and_then(Local::bytes).and_then(<[u8]>::first_chunk);
            let header = header.ok_or_else(|| Error::invalid("the datagram's 40-byte header is not in one Buf"))?;
            let grh = ferroce_wire::grh::parse(header)
                .ok_or_else(|| Error::invalid("the datagram's header is neither IPv4 nor IPv6"))?;
            // Answer from the address that was asked, which is where the sender expects the answer from.
            let sgid = if grh.destination.is_multicast() { self.endpoint.gid } else { grh.destination.into() };
            path = self.origin().path(sgid, grh.source.into(), wc.slid, true)?;
            if let Some(route) = &mut path.grh {
                (route.traffic_class, route.flow_label) = (grh.traffic_class, grh.flow_label);
            }
        }
        (path.port, path.dlid, path.src_path_bits) = (self.port, wc.slid, wc.dlid_path_bits);
        if self.endpoint.link_layer == crate::LinkLayer::InfiniBand {
            path.sl = wc.sl;
        }
        self.open(path, qp_num, self.endpoint.qkey)
    }

    pub(crate) fn open(&self, mut path: AhAttr, qp_num: u32, qkey: u32) -> Result<Destination> {
        self.origin().apply_options(&mut path);
        // SAFETY: the domain is live, and the address handle holds it.
        let handle = unsafe { self.provider.create_ah(self.pd.as_raw(), &path) }?;
        Ok(Destination { ah: Arc::new(AddressHandle { pd: self.pd.clone(), handle, path }), qp_num, qkey })
    }
}
