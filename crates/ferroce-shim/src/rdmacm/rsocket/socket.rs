//! An rsocket's life: listening, connecting and ending. Nothing here waits.

use std::ffi::{c_int, c_short};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferroce_provider::cm::{CmChannel, CmEvent, CmEventKind, CmId, CmOption, ConnParam, PortSpace};
use ferroce_provider::{Errno, Error, Mtu, QpState, Result};

use super::options::Options;
use super::protocol::Greeting;
use super::stream::Stream;
use super::wait::Waker;
use crate::call::require;
use crate::rdmacm::library::Library;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Fresh,
    Listening,
    Connecting,
    Connected,
    /// The connection is gone, or never came about.
    Ended,
}

pub(super) struct Socket {
    library: &'static Library,
    channel: CmChannel,
    id: CmId,
    pub(super) fd: RawFd,
    pub(super) family: c_int,
    pub(super) phase: Phase,
    pub(super) is_nonblocking: bool,
    /// Only for the program to read back: no rsocket survives `exec`.
    pub(super) descriptor_flags: c_int,
    pub(super) options: Options,
    /// Why it ended, until a call has reported that.
    pub(super) failure: Option<Error>,
    stream: Option<Stream>,
    /// A listener's next request.
    request: Option<CmEvent>,
    /// Threads asleep on this socket. Another may take the very completion that they wait for.
    sleepers: Vec<Weak<Waker>>,
}

impl Socket {
    /// A new socket, or one for the peer's request `adopted`.
    pub(super) fn new(library: &'static Library, family: c_int, adopted: Option<CmId>) -> Result<Self> {
        let cm = &library.cm;
        let channel = cm.create_channel()?;
        let id =
            adopted.map_or_else(|| cm.create_id(channel, PortSpace::Tcp), |id| cm.migrate_id(id, channel).map(|()| id));
        Ok(Self {
            library,
            channel,
            // SAFETY: nothing has its descriptor yet.
            id: id.inspect_err(|_| drop(unsafe { cm.destroy_channel(channel) }))?,
            fd: cm.channel_fd(channel).unwrap_or(-1),
            family,
            phase: Phase::Fresh,
            is_nonblocking: false,
            descriptor_flags: 0,
            options: Options::default(),
            failure: None,
            stream: None,
            request: None,
            sleepers: Vec::new(),
        })
    }

    pub(super) fn set_cm_option(&self, option: CmOption) -> Result<()> {
        self.library.cm.set_option(self.id, option)
    }

    pub(super) fn bind(&self, address: SocketAddr) -> Result<()> {
        self.library.cm.bind(self.id, address)
    }

    pub(super) fn listen(&mut self, backlog: u32) -> Result<()> {
        self.library.cm.listen(self.id, backlog).map(|()| self.phase = Phase::Listening)
    }

    pub(super) fn local_address(&self) -> Result<SocketAddr> {
        let any =
            if self.family == libc::AF_INET { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        Ok(self.library.cm.route(self.id)?.local.unwrap_or(SocketAddr::new(any, 0)))
    }

    pub(super) fn peer_address(&self) -> Result<SocketAddr> {
        self.library.cm.route(self.id)?.peer.ok_or_else(not_connected)
    }

    pub(super) fn path_mtu(&self) -> Result<Option<Mtu>> {
        Ok(self.library.cm.route(self.id)?.mtu)
    }

    /// Makes the stream, and returns what to tell the peer of it.
    fn prepare(&mut self) -> Result<ConnParam> {
        let device = self.library.device(&self.library.cm.route(self.id)?).ok_or_else(not_connected)?;
        let stream = self.stream.insert(Stream::new(device, &self.options)?);
        let mut param = ConnParam::default();
        (param.private_data, param.qp_num) = (stream.greeting(), stream.queues.qp_num());
        (param.flow_control, param.retry_count, param.rnr_retry_count) = (true, 7, 7);
        Ok(param)
    }

    /// Readies the stream for the peer that sent `event`.
    fn meet(&mut self, event: &CmEvent) -> Result<()> {
        let greeting = Greeting::parse(&event.conn.private_data)?;
        let stream = self.stream.as_mut().ok_or_else(not_connected)?;
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            stream.queues.modify(&self.library.cm.qp_attr(self.id, state)?)?;
        }
        self.phase = Phase::Connected;
        stream.meet(greeting)
    }

    /// Starts to connect, unless an earlier call has.
    pub(super) fn connect(&mut self, peer: SocketAddr) -> Result<()> {
        if self.phase == Phase::Fresh {
            self.library.cm.resolve_addr(self.id, None, peer, Duration::ZERO)?;
            self.phase = Phase::Connecting;
        }
        Ok(())
    }

    pub(super) fn finish_connecting(&mut self) -> Result<Option<()>> {
        match self.phase {
            Phase::Connecting => Ok(None),
            Phase::Connected => Ok(Some(())),
            // It may have been made and ended since the last look.
            _ if self.stream.as_ref().is_some_and(|stream| stream.is_open) => Ok(Some(())),
            _ => Err(self.failure.take().unwrap_or_else(|| Errno::EINVAL.because("the rsocket cannot connect"))),
        }
    }

    pub(super) fn accept(&mut self) -> Result<Option<Self>> {
        require(self.phase == Phase::Listening, Errno::EINVAL, "the rsocket does not listen")?;
        let Some(request) = self.request.take() else { return Ok(None) };
        let cm = &self.library.cm;
        let mut socket =
            Self::new(self.library, self.family, Some(request.id)).inspect_err(|_| drop(cm.destroy_id(request.id)))?;
        socket.options = self.options.clone();
        let param = socket.prepare()?;
        // A peer that has given up, or is no rsocket, is not the program's concern.
        Ok(socket.meet(&request).and_then(|()| cm.accept(request.id, &param)).ok().map(|()| socket))
    }

    /// Takes events and completions, and answers them.
    pub(super) fn progress(&mut self) {
        let changed = self.try_progress().unwrap_or_else(|error| {
            self.end(Some(error));
            true
        });
        if changed {
            self.wake_sleepers();
        }
    }

    fn try_progress(&mut self) -> Result<bool> {
        let mut changed = false;
        while self.request.is_none()
            && let Some(event) = self.library.cm.get_event(self.channel, Some(Duration::ZERO))?
        {
            changed = true;
            self.handle(event)?;
        }
        if let (Phase::Connected, Some(stream)) = (self.phase, &mut self.stream) {
            changed |= stream.collect()?;
            stream.inform_peer()?;
        }
        Ok(changed)
    }

    fn handle(&mut self, event: CmEvent) -> Result<()> {
        let cm = &self.library.cm;
        match event.kind {
            CmEventKind::ConnectRequest => self.request = Some(event),
            CmEventKind::AddrResolved => cm.resolve_route(self.id, Duration::ZERO)?,
            CmEventKind::RouteResolved => cm.connect(self.id, &self.prepare()?)?,
            CmEventKind::ConnectResponse | CmEventKind::Established => {
                if event.kind == CmEventKind::ConnectResponse {
                    self.meet(&event).and_then(|()| cm.establish(self.id))?;
                }
                self.stream.iter_mut().for_each(|stream| stream.is_open = true);
            }
            CmEventKind::Rejected => return Err(Errno::ECONNREFUSED.because("the peer refused the connection")),
            CmEventKind::Unreachable => return Err(Errno::ETIMEDOUT.because("the peer did not answer")),
            CmEventKind::Disconnected => {
                // All that the peer sent has completed by now.
                let collected = self.stream.as_mut().map_or(Ok(false), Stream::collect);
                self.end(collected.err());
            }
            _ => {}
        }
        Ok(())
    }

    fn end(&mut self, failure: Option<Error>) {
        // Once both directions are closed, the peer is free to go without acknowledging anything.
        let matters = self.stream.as_ref().is_none_or(|stream| stream.reads || stream.writes);
        self.failure = self.failure.take().or(failure.filter(|_| matters));
        self.phase = Phase::Ended;
        self.stream.iter_mut().for_each(|stream| (stream.reads, stream.writes) = (false, false));
        let _ = self.library.cm.disconnect(self.id);
    }

    /// The stream; `None` while it is being connected.
    pub(super) fn connected(&mut self) -> Result<Option<&mut Stream>> {
        match self.phase {
            Phase::Connecting => Ok(None),
            _ => self.stream.as_mut().map(Some).ok_or_else(not_connected),
        }
    }

    /// Sends what can go now, to the stream or to an offset that the peer has mapped; `None` if that is nothing.
    pub(super) fn send(&mut self, bytes: &[u8], offset: Option<u64>) -> Result<Option<usize>> {
        self.failure.take().map_or(Ok(()), Err)?;
        let Some(stream) = self.connected()? else { return Ok(None) };
        require(stream.writes, Errno::ECONNRESET, "the rsocket has been shut down for writing")?;
        let sent = match offset {
            Some(offset) => stream.write_mapped(bytes, offset),
            None => stream.send(bytes),
        };
        sent.map(|sent| (sent > 0).then_some(sent))
    }

    /// Fills `buffers` with what has arrived: `None` for nothing yet, and 0 at the end of the stream.
    pub(super) fn receive(&mut self, buffers: &mut [&mut [u8]], consume: bool) -> Result<Option<usize>> {
        let is_live = self.phase == Phase::Connected;
        let Some(stream) = self.connected()? else { return Ok(None) };
        let len = buffers.iter_mut().fold(0, |len, buffer| len + stream.peek(len, buffer));
        if len == 0 {
            let more_may_come = stream.reads;
            return self.failure.take().map_or(Ok((!more_may_come).then_some(0)), Err);
        }
        if consume {
            stream.consume(len);
            // The bytes are the program's whatever happens to the grant.
            if is_live && let Err(error) = stream.inform_peer() {
                self.end(Some(error));
            }
        }
        Ok(Some(len))
    }

    pub(super) fn shut_down(&mut self, reading: bool, writing: bool) -> Result<()> {
        self.connected()?.ok_or_else(not_connected)?.shut_down(reading, writing);
        self.wake_sleepers();
        Ok(())
    }

    pub(super) fn has_sent_all(&self) -> bool {
        self.phase != Phase::Connected || self.stream.as_ref().is_none_or(Stream::has_sent_all)
    }

    /// The `poll` events that hold now.
    pub(super) fn readiness(&self) -> c_short {
        let flag = |holds, flag| if holds { flag } else { 0 };
        let (readable, writable, hung_up) = match (self.phase, &self.stream) {
            (Phase::Connected, Some(stream)) => (
                stream.unread() > 0 || !stream.reads,
                stream.room() > 0 || !stream.writes,
                !stream.reads && !stream.writes,
            ),
            (Phase::Ended, _) => (true, true, true),
            _ => (self.request.is_some(), false, false),
        };
        // Programs take a hang-up to mean that nothing is left to read.
        let hung_up = hung_up && self.stream.as_ref().is_none_or(|stream| stream.unread() == 0);
        flag(readable, libc::POLLIN)
            | flag(writable, libc::POLLOUT)
            | flag(hung_up, libc::POLLHUP)
            | flag(self.failure.is_some(), libc::POLLERR)
    }

    /// The descriptors that, with `waker`, show every later change.
    pub(super) fn arm(&mut self, waker: &Arc<Waker>) -> Result<[Option<RawFd>; 2]> {
        self.sleepers.retain(|sleeper| sleeper.strong_count() > 0 && sleeper.as_ptr() != Arc::as_ptr(waker));
        self.sleepers.push(Arc::downgrade(waker));
        let stream = self.stream.as_ref().filter(|_| self.phase == Phase::Connected);
        let completions = stream.map_or(Ok(None), |stream| stream.queues.arm())?;
        Ok([self.request.is_none().then_some(self.fd), completions])
    }

    fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).filter_map(|sleeper| sleeper.upgrade()).for_each(|waker| waker.wake());
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // The QP goes first, and sends its last acknowledgement before the peer hears of the end.
        self.stream = None;
        for id in self.request.iter().map(|request| request.id).chain([self.id]) {
            let _ = self.library.cm.destroy_id(id);
        }
        // SAFETY: the descriptor is the socket's, which the program has closed.
        let _ = unsafe { self.library.cm.destroy_channel(self.channel) };
    }
}

fn not_connected() -> Error {
    Errno::ENOTCONN.because("the rsocket is not connected")
}
