//! The connection manager, step by step, through its trait.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ferroce::raw::cm::{
    CmChannel, CmEvent, CmEventKind as Kind, CmId, CmOption, ConnParam, ConnectionManager, PortSpace,
};
use ferroce::{DeviceKind, Errno, Gid, QpState, RcQp, WcOpcode};

use crate::connections::options;
use crate::rig;
use crate::side::{MOMENT, PATIENCE, Side, exchange, pattern, refused};

cases! {
    a_handshake_carries_parameters_and_private_data,
    a_handshake_over_ipv6,
    a_wildcard_listener_learns_the_address_that_was_asked,
    too_much_private_data_is_refused,
    a_rejection_carries_private_data,
    the_client_can_reject_the_response,
    no_listener_is_a_rejection,
    requests_beyond_the_backlog_wait,
    a_disconnect_reaches_both_sides_and_time_wait_ends,
    both_sides_disconnect_at_once,
    destroying_an_identifier_disconnects_its_peer,
    a_port_has_one_owner,
    events_follow_a_migrated_identifier,
    options_reach_the_qp,
    a_qps_path_options_override_the_managers,
    vendor_options_travel_in_both_directions,
    stale_handles_are_refused,
    a_datagram_service_is_looked_up,
    a_multicast_group_is_joined,
}

/// InfiniBand's reasons for a rejection.
const NO_LISTENER: i32 = 8;
const BY_THE_PROGRAM: i32 = 28;

/// An identifier with a channel of its own.
struct End {
    cm: Arc<dyn ConnectionManager>,
    channel: CmChannel,
    id: CmId,
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = (self.cm.destroy_id(self.id), self.destroy_channel(self.channel));
    }
}

impl End {
    fn destroy_channel(&self, channel: CmChannel) -> ferroce::raw::Result<()> {
        // SAFETY: no case keeps a channel's descriptor.
        unsafe { self.cm.destroy_channel(channel) }
    }

    fn new(side: &Side, space: PortSpace) -> Result<Self> {
        let cm = side.device.as_raw().connection_manager()?;
        let channel = cm.create_channel()?;
        Ok(Self { id: cm.create_id(channel, space)?, cm, channel })
    }

    fn bound(side: &Side, space: PortSpace, ip: IpAddr) -> Result<Self> {
        let end = Self::new(side, space)?;
        end.cm.bind(end.id, (ip, 0).into())?;
        Ok(end)
    }

    fn listening(side: &Side, space: PortSpace, ip: IpAddr) -> Result<Self> {
        let end = Self::bound(side, space, ip)?;
        end.cm.listen(end.id, 2)?;
        Ok(end)
    }

    /// A client that knows its way to `server`.
    fn routed(side: &Side, space: PortSpace, server: SocketAddr) -> Result<Self> {
        let end = Self::new(side, space)?;
        end.resolve(server)?;
        Ok(end)
    }

    fn resolve(&self, server: SocketAddr) -> Result<()> {
        self.cm.resolve_addr(self.id, None, server, PATIENCE)?;
        self.gets(Kind::AddrResolved)?;
        self.cm.resolve_route(self.id, PATIENCE)?;
        self.gets(Kind::RouteResolved).map(drop)
    }

    fn address(&self) -> Result<SocketAddr> {
        self.cm.route(self.id)?.local.context("the identifier has no address")
    }

    fn event(&self, timeout: Duration) -> Result<Option<CmEvent>> {
        let start = rig::now();
        loop {
            let event = self.cm.get_event(self.channel, Some(timeout.saturating_sub(rig::now() - start)))?;
            if event.is_some() || rig::now() - start >= timeout {
                return Ok(event);
            }
        }
    }

    #[track_caller]
    fn gets(&self, kind: Kind) -> Result<CmEvent> {
        let event = self.event(PATIENCE)?;
        assert_eq!(event.as_ref().map(|event| event.kind), Some(kind), "{event:?}");
        let event = event.expect("it was compared");
        assert_eq!(event.listener.unwrap_or(event.id), self.id);
        Ok(event)
    }

    /// The listener's next request, moved to a channel of its own, and what the client said.
    #[track_caller]
    fn request(&self) -> Result<(Self, ConnParam)> {
        let event = self.gets(Kind::ConnectRequest)?;
        let end = Self { cm: self.cm.clone(), channel: self.cm.create_channel()?, id: event.id };
        self.cm.migrate_id(end.id, end.channel)?;
        Ok((end, event.conn))
    }

    fn make_ready(&self, qp: &mut RcQp) -> Result<()> {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            qp.modify(&self.cm.qp_attr(self.id, state)?)?;
        }
        Ok(())
    }
}

fn param(qp_num: u32, private_data: &[u8]) -> ConnParam {
    let mut param = ConnParam::default();
    (param.qp_num, param.private_data) = (qp_num, private_data.to_vec());
    (param.responder_resources, param.initiator_depth, param.retry_count, param.rnr_retry_count) = (2, 2, 6, 7);
    param
}

fn padded(data: &[u8], len: usize) -> Vec<u8> {
    data.iter().copied().chain(std::iter::repeat(0)).take(len).collect()
}

/// A client that has asked a new listener on `b` for a connection, its QP, and the server's end with the request.
fn asking(a: &Side, b: &Side, ip: IpAddr) -> Result<(End, RcQp, End, ConnParam)> {
    let listener = End::listening(b, PortSpace::Tcp, ip)?;
    let (client, qp) = (End::routed(a, PortSpace::Tcp, listener.address()?)?, a.pd.rc_qp(&a.cq, &a.options())?);
    let mut asked = param(qp.qp_num(), &pattern(56));
    asked.responder_resources = 4;
    client.cm.connect(client.id, &asked)?;
    let (server, said) = listener.request()?;
    Ok((client, qp, server, said))
}

struct Connection {
    client: End,
    server: End,
    qp: RcQp,
    peer: RcQp,
}

fn connection(a: &mut Side, b: &mut Side, ip: IpAddr) -> Result<Connection> {
    let (client, mut qp, server, asked) = asking(a, b, ip)?;
    assert_eq!((asked.qp_num, &asked.private_data), (qp.qp_num(), &pattern(56)));
    // An event gives the depths from its reader's side.
    assert_eq!((asked.initiator_depth, asked.responder_resources, asked.retry_count), (4, 2, 6));

    let mut peer = b.pd.rc_qp(&b.cq, &b.options())?;
    server.make_ready(&mut peer)?;
    server.cm.accept(server.id, &param(peer.qp_num(), b"welcome"))?;
    let answer = client.gets(Kind::ConnectResponse)?.conn;
    assert_eq!((answer.qp_num, answer.private_data), (peer.qp_num(), padded(b"welcome", 196)));
    client.make_ready(&mut qp)?;
    client.cm.establish(client.id)?;
    server.gets(Kind::Established)?;

    exchange((a, &mut qp), (b, &mut peer), 10_000)?;
    exchange((b, &mut peer), (a, &mut qp), 8)?;
    Ok(Connection { client, server, qp, peer })
}

fn a_handshake_carries_parameters_and_private_data(a: &mut Side, b: &mut Side) -> Result<()> {
    let Connection { client, server, mut qp, peer } = connection(a, b, b.ipv4()?)?;
    let (ours, theirs) = (client.cm.route(client.id)?, server.cm.route(server.id)?);
    assert_eq!((ours.local, ours.peer, ours.sgid), (theirs.peer, theirs.local, theirs.dgid));
    assert_eq!((ours.device.as_deref(), ours.port), (Some(a.device.name()), a.device.port()));
    assert_eq!((qp.query()?.path_mtu, peer.query()?.path_mtu), (ours.mtu, ours.mtu));
    assert_eq!((qp.query()?.retry_cnt, peer.query()?.retry_cnt), (Some(6), Some(6)));
    let source = b.source(8)?;
    qp.read(a.pd.alloc(8)?, source.remote(), 1)?;
    a.succeeds(1, WcOpcode::Read).map(drop)
}

fn a_handshake_over_ipv6(a: &mut Side, b: &mut Side) -> Result<()> {
    let ip = b.ipv6()?;
    let Connection { client, .. } = connection(a, b, ip)?;
    assert_eq!(client.cm.route(client.id)?.dgid, Gid::from(ip));
    Ok(())
}

fn a_wildcard_listener_learns_the_address_that_was_asked(a: &mut Side, b: &mut Side) -> Result<()> {
    let listener = End::listening(b, PortSpace::Tcp, [0; 4].into())?;
    assert_eq!(listener.cm.route(listener.id)?.device, None);
    let asked = SocketAddr::new(b.ipv4()?, listener.address()?.port());
    let client = End::routed(a, PortSpace::Tcp, asked)?;
    client.cm.connect(client.id, &param(77, &[]))?;
    assert_eq!(listener.request()?.0.address()?, asked);
    Ok(())
}

fn too_much_private_data_is_refused(a: &mut Side, b: &mut Side) -> Result<()> {
    let (client, _qp, server, _) = asking(a, b, b.ipv4()?)?;
    refused(server.cm.reject(server.id, &[1; 149]), Errno::EINVAL, "private data");
    let other = End::routed(a, PortSpace::Tcp, client.cm.route(client.id)?.peer.expect("a peer"))?;
    refused(other.cm.connect(other.id, &param(77, &[1; 57])), Errno::EINVAL, "private data");
    Ok(())
}

fn a_rejection_carries_private_data(a: &mut Side, b: &mut Side) -> Result<()> {
    let (client, _qp, server, _) = asking(a, b, b.ipv4()?)?;
    server.cm.reject(server.id, b"not today")?;
    let event = client.gets(Kind::Rejected)?;
    assert_eq!((event.status, event.conn.private_data), (BY_THE_PROGRAM, padded(b"not today", 148)));
    Ok(())
}

fn the_client_can_reject_the_response(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((client, _qp, server, _), peer) = (asking(a, b, b.ipv4()?)?, b.pd.rc_qp(&b.cq, &b.options())?);
    server.cm.accept(server.id, &param(peer.qp_num(), &[]))?;
    client.gets(Kind::ConnectResponse)?;
    client.cm.reject(client.id, &[])?;
    assert_eq!(server.gets(Kind::Rejected)?.status, BY_THE_PROGRAM);
    Ok(())
}

fn no_listener_is_a_rejection(a: &mut Side, b: &mut Side) -> Result<()> {
    let deaf = End::bound(b, PortSpace::Tcp, b.ipv4()?)?;
    let client = End::routed(a, PortSpace::Tcp, deaf.address()?)?;
    client.cm.connect(client.id, &param(78, &[]))?;
    assert_eq!(client.gets(Kind::Rejected)?.status, NO_LISTENER);
    Ok(())
}

fn requests_beyond_the_backlog_wait(a: &mut Side, b: &mut Side) -> Result<()> {
    let listener = End::listening(b, PortSpace::Tcp, b.ipv4()?)?;
    let clients = (0..3).map(|_| End::routed(a, PortSpace::Tcp, listener.address()?)).collect::<Result<Vec<_>>>()?;
    for (qp_num, client) in (80..).zip(&clients) {
        client.cm.connect(client.id, &param(qp_num, &[]))?;
    }
    // The answer to a later request shows that these three have been dealt with.
    no_listener_is_a_rejection(a, b)?;
    clients.iter().try_for_each(|client| client.event(Duration::ZERO).map(|event| assert_eq!(event, None)))?;
    // The third is held, or dropped and asked again. Either way it comes once there is room.
    let asked = (0..3).map(|_| Ok(listener.request()?.1.qp_num));
    let mut asked = asked.collect::<Result<Vec<_>>>()?;
    asked.sort_unstable();
    assert_eq!(asked, [80, 81, 82]);
    Ok(())
}

fn a_disconnect_reaches_both_sides_and_time_wait_ends(a: &mut Side, b: &mut Side) -> Result<()> {
    let Connection { client, server, .. } = connection(a, b, b.ipv4()?)?;
    server.cm.disconnect(server.id)?;
    client.gets(Kind::Disconnected)?;
    client.cm.disconnect(client.id)?;
    server.gets(Kind::Disconnected)?;
    client.gets(Kind::TimewaitExit)?;
    server.gets(Kind::TimewaitExit).map(drop)
}

fn both_sides_disconnect_at_once(a: &mut Side, b: &mut Side) -> Result<()> {
    for _ in 0..5 {
        let Connection { client, server, .. } = connection(a, b, b.ipv4()?)?;
        // In virtual time calls take none, and a barrier would keep the other task from running.
        let gate = a.device.as_raw().virtual_time().is_none().then(|| std::sync::Barrier::new(2));
        let leave = |end: &End| {
            gate.as_ref().map(std::sync::Barrier::wait);
            end.cm.disconnect(end.id)?;
            end.gets(Kind::Disconnected)?;
            // Linux sends each side one, however the two requests cross.
            assert!(end.event(Duration::ZERO)?.is_none_or(|event| event.kind == Kind::TimewaitExit));
            anyhow::Ok(())
        };
        rig::together(|| leave(&server), || leave(&client))?;
    }
    Ok(())
}

fn destroying_an_identifier_disconnects_its_peer(a: &mut Side, b: &mut Side) -> Result<()> {
    let Connection { client, server, .. } = connection(a, b, b.ipv4()?)?;
    drop(client);
    server.gets(Kind::Disconnected).map(drop)
}

fn a_port_has_one_owner(_: &mut Side, b: &mut Side) -> Result<()> {
    let a = &b.neighbour()?;
    let owner = End::listening(b, PortSpace::Tcp, b.ipv4()?)?;
    let (address, rival, other_space) = (owner.address()?, End::new(a, PortSpace::Tcp)?, End::new(a, PortSpace::Udp)?);
    refused(rival.cm.bind(rival.id, address), Errno::EADDRINUSE, &address.port().to_string());
    other_space.cm.bind(other_space.id, address)?;
    drop(owner);
    Ok(rival.cm.bind(rival.id, address)?)
}

fn events_follow_a_migrated_identifier(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut end = End::new(a, PortSpace::Tcp)?;
    end.cm.resolve_addr(end.id, None, (b.ipv4()?, 7471).into(), PATIENCE)?;
    rig::sleep(MOMENT);
    let old = std::mem::replace(&mut end.channel, end.cm.create_channel()?);
    refused(end.destroy_channel(old), Errno::EBUSY, "identifier");
    end.cm.migrate_id(end.id, end.channel)?;
    end.destroy_channel(old)?;
    end.gets(Kind::AddrResolved).map(drop)
}

fn options_reach_the_qp(a: &mut Side, b: &mut Side) -> Result<()> {
    let (listener, client) = (End::listening(b, PortSpace::Tcp, b.ipv4()?)?, End::new(a, PortSpace::Tcp)?);
    client.cm.set_option(client.id, CmOption::TypeOfService(0x68))?;
    client.cm.set_option(client.id, CmOption::AckTimeout(17))?;
    client.resolve(listener.address()?)?;
    client.cm.connect(client.id, &param(79, &[]))?;
    let (server, _) = listener.request()?;
    server.cm.accept(server.id, &param(76, &[]))?;
    client.gets(Kind::ConnectResponse)?;
    assert_eq!(client.cm.qp_attr(client.id, QpState::Rts)?.timeout, Some(17));
    for end in [&client, &server] {
        let route = end.cm.qp_attr(end.id, QpState::Rtr)?.av.and_then(|av| av.grh);
        assert_eq!(route.map(|route| route.traffic_class), (!a.is_infiniband()).then_some(0x68));
    }
    Ok(())
}

fn a_qps_path_options_override_the_managers(a: &mut Side, b: &mut Side) -> Result<()> {
    let own = |side: &Side| side.pd.rc_qp(&side.cq, &side.options().service_level(1).hop_limit(9).flow_label(0x12345));
    let (mut qp, mut peer, mut listener) = (own(a)?, own(b)?, options(b).listen((b.ipv4()?, 0))?);
    let (address, client) = (listener.local_addr(), options(a));
    let serve = || Ok(listener.request(PATIENCE)?.accept_qp(&mut peer, &[])?);
    let _links = rig::together(serve, || Ok(client.connect_qp(&mut qp, address)?))?;
    for path in [qp.query()?.av, peer.query()?.av].map(|path| path.expect("a path")) {
        // On Ethernet the service level is only a VLAN's priority, which drivers need not keep.
        assert!(path.sl == 1 || !a.is_infiniband(), "{path:?}");
        assert!(path.grh.is_none_or(|route| route.flow_label == 0x12345), "{path:?}");
        // On RoCE v2, Linux puts the hop limit of the IP route in its place.
        let is_routed = a.device.kind() == DeviceKind::Hardware && !a.is_infiniband();
        assert!(is_routed || path.grh.is_none_or(|route| route.hop_limit == 9), "{path:?}");
    }
    Ok(())
}

fn vendor_options_travel_in_both_directions(a: &mut Side, b: &mut Side) -> Result<()> {
    let (listener, mut qp) = (End::listening(b, PortSpace::Tcp, b.ipv4()?)?, a.pd.rc_qp(&a.cq, &a.options())?);
    let with_ece = |qp_num, ece_options| {
        let mut param = param(qp_num, &[]);
        (param.ece_vendor_id, param.ece_options) = (0x15b3, ece_options);
        param
    };
    let client = End::routed(a, PortSpace::Tcp, listener.address()?)?;
    client.cm.connect(client.id, &with_ece(74, 0x1234))?;
    let (server, asked) = listener.request()?;
    server.cm.accept(server.id, &with_ece(75, 0x0204))?;
    let answer = client.gets(Kind::ConnectResponse)?.conn;
    assert_eq!(
        [asked, answer].map(|said| (said.ece_vendor_id, said.ece_options)),
        [(0x15b3, 0x1234), (0x15b3, 0x0204)]
    );

    // The safe API offers what the QP has, which is nothing on a device without ECE.
    // SAFETY: the handle is live.
    let own = unsafe { a.device.as_raw().query_ece(qp.as_raw()) }.unwrap_or_default();
    let (address, client) = (listener.address()?, options(a));
    let (asked, _) = rig::together(|| Ok(listener.request()?.1), || Ok(client.connect_qp(&mut qp, address)))?;
    assert_eq!((asked.ece_vendor_id, asked.ece_options), (own.vendor_id, own.options));
    Ok(())
}

fn stale_handles_are_refused(a: &mut Side, _: &mut Side) -> Result<()> {
    let end = End::new(a, PortSpace::Tcp)?;
    let (cm, id, channel) = (end.cm.clone(), end.id, end.channel);
    refused(cm.disconnect(id), Errno::EINVAL, "");
    drop(end);
    let _successor = End::new(a, PortSpace::Tcp)?;
    refused(cm.listen(id, 1), Errno::EINVAL, "");
    refused(cm.destroy_id(id), Errno::EINVAL, "");
    refused(cm.get_event(channel, Some(Duration::ZERO)), Errno::EINVAL, "");
    Ok(())
}

fn a_datagram_service_is_looked_up(a: &mut Side, b: &mut Side) -> Result<()> {
    let (listener, service) = (End::listening(b, PortSpace::Udp, b.ipv4()?)?, b.pd.ud_qp(&b.cq, &b.options())?);
    let client = End::routed(a, PortSpace::Udp, listener.address()?)?;
    client.cm.connect(client.id, &param(0, &pattern(180)))?;
    let (server, asked) = listener.request()?;
    assert_eq!(asked.private_data, pattern(180));
    server.cm.accept(server.id, &param(service.qp_num(), b"here"))?;
    let found = client.gets(Kind::Established)?;
    let destination = found.ud.expect("a destination");
    assert_eq!((destination.qp_num, destination.qkey), (service.qp_num(), service.endpoint().qkey));
    let dgid = (!b.is_infiniband()).then_some(b.ipv4()?.into());
    assert_eq!((destination.av.grh.map(|route| route.dgid), destination.av.dlid), (dgid, service.endpoint().lid));
    assert_eq!(found.conn.private_data, padded(b"here", 136));

    let unwelcome = End::routed(a, PortSpace::Udp, listener.address()?)?;
    unwelcome.cm.connect(unwelcome.id, &param(0, &[]))?;
    let (server, _) = listener.request()?;
    server.cm.reject(server.id, &[])?;
    unwelcome.gets(Kind::Unreachable).map(drop)
}

fn a_multicast_group_is_joined(a: &mut Side, _: &mut Side) -> Result<()> {
    let (end, group) = (End::bound(a, PortSpace::Udp, a.ipv4()?)?, SocketAddr::from((crate::ud::GROUP, 0)));
    end.cm.join_multicast(end.id, group)?;
    let destination = end.gets(Kind::MulticastJoin)?.ud.expect("a destination");
    assert_eq!((destination.qp_num, destination.qkey), (0xff_ffff, 0x0123_4567));
    // On InfiniBand the rest of the GID depends on the partition.
    let (found, expected) = (destination.av.grh.expect("a global route").dgid, crate::ud::group_on(a).0);
    assert!(found == expected || a.is_infiniband() && found.0[12..] == expected.0[12..], "{found}");
    end.cm.leave_multicast(end.id, group)?;
    refused(end.cm.leave_multicast(end.id, group), Errno::EADDRNOTAVAIL, "join");
    Ok(())
}
