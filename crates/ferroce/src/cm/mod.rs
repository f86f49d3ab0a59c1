//! Connections by IP address and port, through the connection manager.
//!
//! | Module | Which is |
//! |---|---|
//! | `client`, `listener`, `link`, `id` | the handshake and the disconnect |
//! | `connection` | the handles that programs hold |
//! | `state`, `queue` | what those share under one lock: requests, messages and waiters |
//! | `reactor` | what keeps all of a device's connections going while the program does something else |
//! | `session` | credits, calls and streams, on top of a connection |

mod channel;
mod client;
mod connection;
mod id;
mod link;
mod listener;
mod options;
mod queue;
mod reactor;
mod route;
mod session;
mod state;

use std::net::{SocketAddr, ToSocketAddrs};

pub use client::connect;
#[cfg(feature = "tokio")]
pub use client::connect_async;
pub use connection::{Connection, Loan, Pending, QpRef};
pub use link::Link;
pub use listener::{Incoming, Listener};
pub use options::ConnectionOptions;
pub use session::{Message, Session, Stream};

use crate::{Errno, Error, Result};

fn check_private_data(data: &[u8], limit: usize) -> Result<()> {
    match data.len() {
        len if len > limit => Err(Error::invalid(format!("{len} bytes of private data exceed the {limit} that fit"))),
        _ => Ok(()),
    }
}

/// The result of a name look-up, which has at least one address.
fn addresses(found: std::io::Result<impl Iterator<Item = SocketAddr>>) -> Result<Vec<SocketAddr>> {
    match found.map(Vec::from_iter) {
        Ok(addresses) if addresses.is_empty() => Err(Error::invalid("the name has no address")),
        Ok(addresses) => Ok(addresses),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
            Err(Error::invalid(format!("{error}; write an address as 10.0.0.1:7471, [fd00::1]:7471 or host:7471")))
        }
        Err(error) => Err(Error::new(Errno::EHOSTUNREACH, format!("cannot look up the name: {error}"))),
    }
}

fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    addresses(address.to_socket_addrs())
}
