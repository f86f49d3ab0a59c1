//! What the program asks of a connection.

use ferroce_provider::cm::{CmId, ConnParam, PortSpace};
use ferroce_provider::{Errno, Error, Gid, QpAttr, QpState, Result};
use ferroce_wire::cm::{IpHeader, Reason, Rep, Req, Rtu, ServiceId, SidrReq, SidrStatus};

use super::connection::{Connection, State};
use super::outbox::Cause;
use super::path::{HOP_LIMIT, Path};
use super::table::MAX_CONNECTIONS;
use super::{Context, Manager, SetbackKind, timing};
use crate::Time;

const DEFAULT_PKEY: u16 = 0xffff;
const PERMISSIVE_LID: u16 = 0xffff;
/// Retry counts have three bits.
const MAX_RETRY_COUNT: u8 = 7;

impl Manager {
    /// Asks the peer for a connection, or in the UDP port space looks up its service.
    pub fn connect(&mut self, now: Time, id: CmId, space: PortSpace, path: Path, param: &ConnParam) -> Result<()> {
        if let Some(connection) = self.connection(id) {
            return Err(connection.cannot("connect"));
        }
        let Some(local_id) = self.table.free_id() else {
            return Err(Errno::ENOMEM
                .because(format!("{MAX_CONNECTIONS} connections are open or in time-wait"))
                .at_limit());
        };
        self.table.make_room()?;
        let cx = &mut self.context;
        cx.now = now;
        let service = ServiceId::new(space as u16, path.peer.port());
        let header = IpHeader { source: path.local.ip(), source_port: path.local.port(), destination: path.peer.ip() };
        let mut connection = Connection::new(State::Closed, local_id, service, path, cx);
        if space == PortSpace::Udp {
            let private_data = padded(&header.emit(), &param.private_data, "a look-up")?;
            let req = SidrReq { request_id: local_id, pkey: DEFAULT_PKEY, service, private_data };
            connection.ask(State::SidrSent, req, cx);
        } else {
            let private_data = padded(&header.emit(), &param.private_data, "a connect request")?;
            connection.send_req(param, private_data, cx);
        }
        connection.owner = Some(id);
        self.table.insert(connection);
        Ok(())
    }

    /// Grants a request.
    pub fn accept(&mut self, now: Time, id: CmId, param: &ConnParam) -> Result<()> {
        self.call(now, id, |connection, cx| {
            match connection.state {
                State::ReqReceived => connection.send_rep(param, padded(&[], &param.private_data, "a reply")?, cx),
                State::SidrReceived => {
                    let private_data = padded(&[], &param.private_data, "the reply to a look-up")?;
                    connection.send_sidr_rep(SidrStatus::SUCCESS, param.qp_num, private_data, cx);
                    cx.outcomes.has_connected = true;
                }
                _ => return Err(connection.cannot("accept")),
            }
            Ok(())
        })
    }

    /// Refuses a request or a response.
    pub fn reject(&mut self, now: Time, id: CmId, private_data: &[u8]) -> Result<()> {
        self.call(now, id, |connection, cx| {
            match connection.state {
                State::ReqSent | State::ReqReceived | State::RepSent | State::RepReceived => {
                    connection.send_rej(Reason::CONSUMER, padded(&[], private_data, "a rejection")?, cx);
                }
                State::SidrReceived => {
                    let private_data = padded(&[], private_data, "the rejection of a look-up")?;
                    connection.send_sidr_rep(SidrStatus::REJECTED, 0, private_data, cx);
                }
                _ => return Err(connection.cannot("reject")),
            }
            connection.note_setback(SetbackKind::Refused(Reason::CONSUMER), cx);
            Ok(())
        })
    }

    /// Ends the client's part of the handshake.
    pub fn establish(&mut self, now: Time, id: CmId) -> Result<()> {
        self.call(now, id, |connection, cx| {
            if connection.state != State::RepReceived {
                return Err(connection.cannot("establish"));
            }
            connection.enter(State::Established, cx);
            (connection.was_established, cx.outcomes.has_connected) = (true, true);
            connection.send_rtu(Cause::Progress, cx);
            Ok(())
        })
    }

    /// Takes data on the server's QP as proof of the connection.
    ///
    /// Returns false if the connection was established already.
    pub fn notify_established(&mut self, now: Time, id: CmId) -> Result<bool> {
        let mut is_news = true;
        self.call(now, id, |connection, cx| {
            match connection.state {
                State::RepSent => connection.confirm(cx),
                State::Established => is_news = false,
                _ => return Err(connection.cannot("confirm")),
            }
            Ok(())
        })?;
        Ok(is_news)
    }

    /// Ends a connection, or answers the peer's DREQ. As on Linux, no state makes this fail, and before the RTU it
    /// does nothing.
    pub fn disconnect(&mut self, now: Time, id: CmId) -> Result<()> {
        self.call(now, id, |connection, cx| {
            match connection.state {
                State::Established => connection.send_dreq(cx),
                State::DreqReceived => connection.send_drep(cx),
                _ => {}
            }
            Ok(())
        })
    }

    /// Ends whatever `id` is. It gets no more events, but its peer is still told, with retries.
    pub fn destroy(&mut self, now: Time, id: CmId) {
        self.context.now = now;
        self.context.events.extract_if(|event| event.id == id).for_each(drop);
        for local_id in self.table.owned_by(id).into_iter().chain(self.listeners.remove(id)) {
            self.table.update(local_id, |connection| connection.abandon(&mut self.context));
        }
    }

    /// Ends everything, so that the next `poll_transmit` tells each peer once.
    pub fn shutdown(&mut self, now: Time) {
        let cx = &mut self.context;
        cx.now = now;
        self.listeners = Default::default();
        self.table.release_reserve();
        let end = |connection: &mut Connection| {
            // Peers on this host notice our end. A flood of DREQs could only displace others' packets.
            if connection.path.on_host && connection.state == State::Established {
                connection.owner = None;
                connection.enter_time_wait(cx);
            }
            connection.abandon(cx);
        };
        self.table.update_all(|_| true, end);
        cx.outbox.stop_pacing();
    }

    /// The path of `id`'s connection.
    pub fn path(&self, id: CmId) -> Option<&Path> {
        self.connection(id).map(|connection| &connection.path)
    }

    /// The attributes with which the RC QP of `id` moves to `state`.
    pub fn qp_attr(&self, id: CmId, state: QpState) -> Result<QpAttr> {
        let connection = self.connection(id).ok_or_else(not_connected)?;
        connection.qp_attr(state).ok_or_else(|| connection.cannot(&format!("give {state} attributes for")))
    }

    fn connection(&self, id: CmId) -> Option<&Connection> {
        self.table.get(self.table.owned_by(id)?)
    }

    fn call(
        &mut self,
        now: Time,
        id: CmId,
        act: impl FnOnce(&mut Connection, &mut Context) -> Result<()>,
    ) -> Result<()> {
        self.context.now = now;
        let local_id = self.table.owned_by(id).ok_or_else(not_connected)?;
        self.table.update(local_id, |connection| act(connection, &mut self.context)).ok_or_else(not_connected)?
    }
}

impl Connection {
    fn cannot(&self, verb: &str) -> Error {
        let error = Errno::EINVAL.because(format!("cannot {verb} a connection that {}", self.state));
        // The peer may end it at any moment, so correct programs meet this.
        if self.is_over() { error.at_limit() } else { error }
    }

    fn propose(&mut self, param: &ConnParam) {
        self.terms.local_qp = param.qp_num & 0xff_ffff;
        self.terms.responder_resources = param.responder_resources;
        self.terms.initiator_depth = param.initiator_depth;
    }

    fn send_req(&mut self, param: &ConnParam, private_data: [u8; 92], cx: &mut Context) {
        self.propose(param);
        self.terms.retry_count = param.retry_count.min(MAX_RETRY_COUNT);
        let req = Req {
            local_id: self.local_id,
            ece_vendor_id: param.ece_vendor_id,
            ece_options: param.ece_options,
            service: self.service,
            guid: cx.identity.guid,
            qp_num: param.qp_num,
            responder_resources: param.responder_resources,
            initiator_depth: param.initiator_depth,
            remote_response_timeout: timing::REMOTE_RESPONSE_TIMEOUT,
            local_response_timeout: timing::LOCAL_RESPONSE_TIMEOUT,
            max_retries: timing::MAX_RETRIES,
            flow_control: param.flow_control,
            starting_psn: self.terms.rq_psn,
            retry_count: self.terms.retry_count,
            rnr_retry_count: param.rnr_retry_count.min(MAX_RETRY_COUNT),
            srq: param.srq,
            pkey: DEFAULT_PKEY,
            mtu: self.path.mtu as u8,
            local_lid: PERMISSIVE_LID,
            remote_lid: PERMISSIVE_LID,
            local_gid: Gid::from(self.path.local.ip()).0,
            remote_gid: Gid::from(self.path.peer.ip()).0,
            traffic_class: self.path.traffic_class,
            hop_limit: HOP_LIMIT,
            ack_timeout: self.path.ack_timeout,
            private_data,
            ..Req::default()
        };
        self.ask(State::ReqSent, req, cx);
    }

    fn send_rep(&mut self, param: &ConnParam, private_data: [u8; 196], cx: &mut Context) {
        self.propose(param);
        let [_, ece_vendor_high, ece_vendor_middle, ece_vendor_low] = param.ece_vendor_id.to_be_bytes();
        let rep = Rep {
            local_id: self.local_id,
            remote_id: self.remote_id,
            qp_num: param.qp_num,
            starting_psn: self.terms.rq_psn,
            responder_resources: param.responder_resources,
            initiator_depth: param.initiator_depth,
            ack_delay: cx.identity.ack_delay,
            flow_control: param.flow_control,
            rnr_retry_count: param.rnr_retry_count.min(MAX_RETRY_COUNT),
            srq: param.srq,
            guid: cx.identity.guid,
            ece_vendor_high,
            ece_vendor_middle,
            ece_vendor_low,
            ece_options: param.ece_options,
            private_data,
        };
        self.ask(State::RepSent, rep, cx);
    }

    pub(super) fn send_rtu(&self, cause: Cause, cx: &mut Context) {
        cx.outbox.answer(cause, self.datagram(Rtu { local_id: self.local_id, remote_id: self.remote_id }));
    }
}

fn not_connected() -> Error {
    Errno::EINVAL.because("the identifier has neither sent nor received a connect request")
}

/// A message's private data: our `header`, the program's `data`, then zeros.
fn padded<const N: usize>(header: &[u8], data: &[u8], message: &str) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let (front, rest) = bytes.split_at_mut(header.len());
    let (room, len) = (rest.len(), data.len());
    let too_long = || Errno::EINVAL.because(format!("{message} carries {room} bytes of private data, not {len}"));
    rest.get_mut(..len).ok_or_else(too_long)?.copy_from_slice(data);
    front.copy_from_slice(header);
    Ok(bytes)
}
