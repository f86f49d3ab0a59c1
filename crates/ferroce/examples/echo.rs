//! An echo server and its client, by SEND.
//!
//! ```text
//! cargo run --example echo server 127.0.0.1:7471
//! cargo run --example echo client 127.0.0.1:7471
//! ```

mod common;

use common::{Result, ensure};
use ferroce::{Connection, ConnectionOptions, Errno};

fn main() -> std::process::ExitCode {
    common::run("echo", server, client)
}

fn server(address: &str, clients: usize) -> Result {
    common::serve(&ConnectionOptions::new(), address, clients, echo)
}

fn echo(connection: Connection) -> Result {
    let mut messages = 0;
    while let Some(message) = connection.recv()? {
        messages += 1;
        match connection.send(message.data()) {
            // The client may take its last echo and leave before we hear that it arrived.
            Err(error) if error.errno() == Errno::ECONNRESET => break,
            sent => sent?,
        }
    }
    println!("echoed {messages} messages to {}", connection.peer_addr());
    Ok(())
}

fn client(address: &str) -> Result {
    let connection = common::connect(address)?;
    for len in (0..=4096).step_by(64) {
        let message: Vec<u8> = (0..len).map(|at| (at * 7 + len / 64) as u8).collect();
        connection.send(&message)?;
        let echo = connection.recv()?.ok_or("the server disconnected")?;
        ensure(echo.data() == message, "an echo differs from its message")?;
    }
    println!("ok: {} echoed every size up to 4096 bytes", connection.peer_addr());
    common::leave(connection)
}
