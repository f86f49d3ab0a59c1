//! The command line and the plumbing that the client-and-server examples share.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use ferroce::{Connection, ConnectionOptions, Errno};

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs `NAME server ADDRESS [CLIENTS]` or `NAME client ADDRESS`.
pub(crate) fn run(name: &str, server: fn(&str, usize) -> Result, client: fn(&str) -> Result) -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["server", address] => server(address, 1),
        ["server", address, clients] => match clients.parse() {
            Ok(clients) => server(address, clients),
            Err(_) => Err(format!("{clients:?} is not a number of clients").into()),
        },
        ["client", address] => client(address),
        _ => Err(format!(
            "usage: {name} server ADDRESS [CLIENTS]\n   or: {name} client ADDRESS\n\
             ADDRESS is as in 127.0.0.1:7471 or [::1]:7471. The server exits after CLIENTS clients, by default 1."
        )
        .into()),
    };
    result.inspect_err(|error| eprintln!("{name}: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Accepts `clients` clients, runs `serve` for each on a thread of its own, and waits for them all.
pub(crate) fn serve(
    options: &ConnectionOptions,
    address: &str,
    clients: usize,
    serve: fn(Connection) -> Result,
) -> Result {
    let mut listener = options.listen(address)?;
    println!("listening on {}", listener.local_addr());
    let threads = (0..clients).map(|_| listener.accept().map(|connection| thread::spawn(move || serve(connection))));
    let threads = threads.collect::<ferroce::Result<Vec<_>>>()?;
    threads.into_iter().try_for_each(|thread| thread.join().expect("serving does not panic"))
}

/// Serves a client that only needs the device: waits until it leaves.
#[allow(dead_code, reason = "the echo server has more to do")]
pub(crate) fn stand_by(connection: Connection) -> Result {
    ensure(connection.recv()?.is_none(), "a client sent a message")?;
    println!("served {}", connection.peer_addr());
    Ok(())
}

pub(crate) fn connect(address: &str) -> Result<Connection> {
    let mut connection = ferroce::connect(address)?;
    connection.set_timeout(Duration::from_secs(20));
    Ok(connection)
}

/// Stays until the server has heard that we leave: were the message lost, it would wait for ever.
pub(crate) fn leave(connection: Connection) -> Result {
    match connection.close() {
        // The work is done. It may be only the answer that was lost, from a server that has exited since.
        Err(error) if error.errno() == Errno::ETIMEDOUT => eprintln!("warning: {error}"),
        closed => closed?,
    }
    Ok(())
}

pub(crate) fn ensure(holds: bool, otherwise: &str) -> Result {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
