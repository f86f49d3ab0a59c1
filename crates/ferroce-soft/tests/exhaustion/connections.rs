//! `RLIMIT_AS`, and more connections beginning or ending at once than the general reserve could serve.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{iter, thread};

use ferroce_provider::cm::CmEventKind::*;
use ferroce_provider::cm::{CmChannel, CmEvent, CmEventKind, CmId, CmOption, ConnParam, ConnectionManager, PortSpace};
use ferroce_provider::*;
use ferroce_soft::{Config, SoftDevice};

use crate::fixture::eventually;
use crate::memory::with_only_the_reserve;
use crate::{alone, assert_names, config};

const MANY: usize = 1000;

struct Side {
    device: SoftDevice,
    cm: Arc<dyn ConnectionManager>,
    channel: CmChannel,
    ids: Vec<CmId>,
}

impl Side {
    /// Devices with different seeds are to each other as processes are.
    fn new(mut config: Config, seed: &str) -> Self {
        config.set("seed", seed).unwrap();
        let device = SoftDevice::open(&config, "cm0").unwrap();
        let cm = device.connection_manager().unwrap();
        Self { device, channel: cm.create_channel().unwrap(), cm, ids: Vec::with_capacity(MANY) }
    }

    #[track_caller]
    fn expect(&self, kind: CmEventKind) -> CmEvent {
        let next = || self.cm.get_event(self.channel, Some(Duration::from_secs(1))).unwrap();
        let event = eventually("an event", || next().filter(|event| event.kind != TimewaitExit || kind == event.kind));
        assert_eq!((event.kind, event.status), (kind, 0));
        event
    }

    #[track_caller]
    fn expect_of_all(&self, kind: CmEventKind) {
        for _ in &self.ids {
            self.expect(kind);
        }
    }

    fn request(&mut self, server: SocketAddr, count: usize) {
        // They share a port, as thousands of ports would slow every test in this network namespace.
        let mut local = None;
        for _ in 0..count {
            let id = self.cm.create_id(self.channel, PortSpace::Tcp).unwrap();
            self.cm.set_option(id, CmOption::ReuseAddr(true)).unwrap();
            self.cm.resolve_addr(id, local, server, Duration::ZERO).unwrap();
            local = self.cm.route(id).unwrap().local;
            self.expect(AddrResolved);
            self.cm.resolve_route(id, Duration::ZERO).unwrap();
            self.expect(RouteResolved);
            self.cm.connect(id, &param(id)).unwrap();
            self.ids.push(id);
        }
    }

    fn disconnect_all(&self) {
        self.ids.iter().for_each(|&id| self.cm.disconnect(id).unwrap());
    }
}

fn param(id: CmId) -> ConnParam {
    let mut param = ConnParam::default();
    param.qp_num = id.0 as u32;
    param
}

fn listening(backlog: u32) -> (Side, Side, SocketAddr) {
    let config = config();
    let (client, server) = (Side::new(config.clone(), "1"), Side::new(config, "2"));
    let listener = server.cm.create_id(server.channel, PortSpace::Tcp).unwrap();
    server.cm.bind(listener, "127.0.0.1:0".parse().unwrap()).unwrap();
    server.cm.listen(listener, backlog).unwrap();
    let address = server.cm.route(listener).unwrap().local.unwrap();
    (client, server, address)
}

/// A client that has sent `MANY` requests, and a server that has read them.
fn requested() -> (Side, Side) {
    let (mut client, mut server, address) = listening(0);
    client.request(address, MANY);
    for _ in 0..MANY {
        server.ids.push(server.expect(ConnectRequest).id);
    }
    (client, server)
}

fn establish_all(client: &Side, server: &Side) {
    server.ids.iter().for_each(|&id| server.cm.accept(id, &param(id)).unwrap());
    for _ in 0..MANY {
        client.cm.establish(client.expect(ConnectResponse).id).unwrap();
    }
    server.expect_of_all(Established);
}

fn connected() -> (Side, Side) {
    let (client, server) = requested();
    establish_all(&client, &server);
    (client, server)
}

#[test]
fn a_request_without_room_for_its_events_is_dropped_and_comes_again() {
    alone(|| {
        const REQUESTS: usize = 200;
        // With this backlog, each request reaches the channel when the one before it is read.
        let (mut client, server, address) = listening(1);
        client.request(address, REQUESTS);
        // Lets them arrive. One that is late is dropped sooner, with the same outcome.
        thread::sleep(Duration::from_millis(300));
        let waiting = || server.cm.get_event(server.channel, Some(Duration::ZERO)).unwrap();
        let early = with_only_the_reserve(|| iter::from_fn(waiting).count());
        assert!(early < REQUESTS);
        for _ in early..REQUESTS {
            server.expect(ConnectRequest);
        }
        assert!(waiting().is_none());
    });
}

#[test]
fn handshakes_that_have_begun_are_finished() {
    alone(|| {
        let (client, server) = requested();
        with_only_the_reserve(|| establish_all(&client, &server));
    });
}

#[test]
fn all_requests_can_be_rejected() {
    alone(|| {
        let (client, server) = requested();
        with_only_the_reserve(|| {
            server.ids.iter().for_each(|&id| server.cm.reject(id, b"busy").unwrap());
            for _ in 0..MANY {
                let event = eventually("an event", || client.cm.get_event(client.channel, None).unwrap());
                assert!(event.kind == Rejected && event.conn.private_data.starts_with(b"busy"));
            }
        });
    });
}

#[test]
fn all_connections_can_be_ended_and_no_new_object_gets_their_memory() {
    alone(|| {
        let (client, server) = connected();
        with_only_the_reserve(|| {
            for &id in &client.ids {
                client.cm.disconnect(id).unwrap();
                assert_names(&client.device.alloc_pd().unwrap_err(), Errno::ENOMEM, "ulimit -v");
            }
            server.expect_of_all(Disconnected);
            server.disconnect_all();
            client.expect_of_all(Disconnected);
            server.expect_of_all(TimewaitExit);
        });
    });
}

#[test]
fn all_identifiers_can_be_destroyed() {
    alone(|| {
        let (client, server) = connected();
        with_only_the_reserve(|| {
            client.ids.iter().for_each(|&id| client.cm.destroy_id(id).unwrap());
            server.expect_of_all(Disconnected);
        });
    });
}

#[test]
fn the_end_of_a_peer_is_reported_for_each_connection() {
    alone(|| {
        let (client, server) = connected();
        with_only_the_reserve(|| {
            drop(client);
            server.expect_of_all(Disconnected);
        });
    });
}
