//! The connection manager's trait, each call of which is one turn at the device's lock.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use ferroce_engine::Time;
use ferroce_engine::cm::Manager;
use ferroce_provider::cm::{CmChannel, CmEvent, CmId, CmOption, CmRoute, ConnParam, ConnectionManager, PortSpace};
use ferroce_provider::{QpAttr, QpState, Result};

use crate::cm::ids::{Id, Stage};
use crate::cm::{Service, SharedPorts};
use crate::host::{Host, Nic};

/// The connection manager of a host's devices.
pub(crate) struct Connections<H> {
    pub(crate) host: H,
    /// Their names, in the order of the NICs.
    pub(crate) devices: Vec<String>,
}

impl<H: Host> Connections<H> {
    fn with<T>(&self, call: impl FnOnce(&mut Service, Option<&dyn SharedPorts>, Time) -> Result<T>) -> Result<T> {
        self.host.with(|nic, now| {
            let (cm, ports) = nic.cm();
            call(cm, ports, now)
        })?
    }

    /// Runs a call that only the engine has a part in, once `id` is known to be live.
    fn pass_on(&self, id: CmId, call: impl FnOnce(&mut Manager, Time) -> Result<()>) -> Result<()> {
        self.with(|cm, _, now| cm.id(id)?.check_present().and_then(|()| call(&mut cm.manager, now)))
    }
}

impl<H: Host> ConnectionManager for Connections<H> {
    fn create_channel(&self) -> Result<CmChannel> {
        self.with(|cm, _, _| cm.create_channel())
    }

    unsafe fn destroy_channel(&self, channel: CmChannel) -> Result<()> {
        self.with(|cm, _, _| cm.destroy_channel(channel))
    }

    fn channel_fd(&self, channel: CmChannel) -> Option<RawFd> {
        self.with(|cm, _, _| cm.queue(channel)).ok()?.descriptor()
    }

    fn get_event(&self, channel: CmChannel, timeout: Option<Duration>) -> Result<Option<CmEvent>> {
        let (event, queue) = self.with(|cm, _, _| Ok((cm.take_event(channel)?, cm.queue(channel)?)))?;
        if event.is_some() {
            return Ok(event);
        }
        if timeout != Some(Duration::ZERO) {
            self.host.expect_sleep(|_| ())?;
        }
        if self.host.wait(&queue, timeout)? { self.with(|cm, _, _| cm.take_event(channel)) } else { Ok(None) }
    }

    fn create_id(&self, channel: CmChannel, space: PortSpace) -> Result<CmId> {
        self.with(|cm, _, _| cm.create_id(channel, space))
    }

    fn destroy_id(&self, id: CmId) -> Result<()> {
        self.with(|cm, _, now| cm.destroy_id(now, id))
    }

    fn migrate_id(&self, id: CmId, channel: CmChannel) -> Result<()> {
        self.with(|cm, _, _| cm.migrate_id(id, channel))
    }

    fn write_event(&self, id: CmId, status: i32, data: &[u8]) -> Result<()> {
        self.with(|cm, _, _| cm.write_event(id, status, data))
    }

    fn set_option(&self, id: CmId, option: CmOption) -> Result<()> {
        self.with(|cm, _, _| cm.id_mut(id)?.set(option))
    }

    fn bind(&self, id: CmId, address: SocketAddr) -> Result<()> {
        self.with(|cm, ports, _| cm.bind(ports, id, address))
    }

    fn listen(&self, id: CmId, backlog: u32) -> Result<()> {
        self.with(|cm, ports, _| cm.listen(ports, id, backlog))
    }

    fn resolve_addr(&self, id: CmId, local: Option<SocketAddr>, peer: SocketAddr, _timeout: Duration) -> Result<()> {
        self.with(|cm, ports, _| cm.resolve_addr(ports, id, local, peer))
    }

    fn resolve_route(&self, id: CmId, _timeout: Duration) -> Result<()> {
        self.with(|cm, _, _| cm.resolve_route(id))
    }

    fn route(&self, id: CmId) -> Result<CmRoute> {
        self.with(|cm, _, _| cm.route(id, &self.devices))
    }

    fn qp_attr(&self, id: CmId, state: QpState) -> Result<QpAttr> {
        self.with(|cm, _, _| cm.qp_attr(id, state))
    }

    fn connect(&self, id: CmId, param: &ConnParam) -> Result<()> {
        self.with(|cm, _, now| {
            let entry @ &Id { space, path, .. } = cm.id(id)?;
            entry.expect(&[Stage::RouteResolved], "connect")?;
            cm.make_room_for_events(id)?;
            path.map_or(Ok(()), |path| cm.manager.connect(now, id, space, path, param))?;
            cm.id_mut(id).map(|entry| entry.stage = Stage::Connected)
        })
    }

    fn accept(&self, id: CmId, param: &ConnParam) -> Result<()> {
        self.with(|cm, _, now| {
            cm.id(id)?.expect(&[Stage::Requested], "accept")?;
            cm.manager.accept(now, id, param)?;
            // A look-up ends here. A connection's client repeats its request until it has the reply.
            if cm.id(id)?.space == PortSpace::Udp {
                cm.release_port(id);
            }
            cm.id_mut(id).map(|entry| entry.stage = Stage::Connected)
        })
    }

    fn reject(&self, id: CmId, private_data: &[u8]) -> Result<()> {
        self.with(|cm, _, now| {
            cm.id(id)?;
            cm.manager.reject(now, id, private_data).map(|()| cm.release_port(id))
        })
    }

    fn establish(&self, id: CmId) -> Result<()> {
        self.pass_on(id, |manager, now| manager.establish(now, id))
    }

    fn notify_established(&self, id: CmId) -> Result<()> {
        self.pass_on(id, |manager, now| manager.notify_established(now, id).map(drop))
    }

    fn disconnect(&self, id: CmId) -> Result<()> {
        // It does nothing before the RTU, which a lane's data may have overtaken.
        self.host.with(|nic, now| nic.catch_up(now))?;
        self.pass_on(id, |manager, now| manager.disconnect(now, id))
    }

    fn join_multicast(&self, id: CmId, group: SocketAddr) -> Result<()> {
        self.with(|cm, _, _| cm.join_multicast(id, group))
    }

    fn leave_multicast(&self, id: CmId, group: SocketAddr) -> Result<()> {
        self.with(|cm, _, _| cm.leave_multicast(id, group))
    }
}
