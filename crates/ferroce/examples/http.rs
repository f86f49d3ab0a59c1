//! HTTP over RDMA: hyper's server and client, with a `Stream` in place of a TCP stream.
//!
//! ```text
//! cargo run --features tokio --example http server 127.0.0.1:7471
//! cargo run --features tokio --example http client 127.0.0.1:7471
//! ```

#[allow(dead_code, reason = "the rest is for the examples that block")]
mod common;

use bytes::Bytes;
use common::{Result, ensure};
use ferroce::{Listener, Stream};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;

fn main() -> std::process::ExitCode {
    common::run("http", server, client)
}

#[tokio::main]
async fn server(address: &str, clients: usize) -> Result {
    let (mut listener, mut served) = (Listener::bind(address)?, tokio::task::JoinSet::new());
    println!("listening on {}", listener.local_addr());
    for _ in 0..clients {
        let stream = TokioIo::new(Stream::new(listener.accept_async().await?)?);
        let service = hyper::service::service_fn(shout);
        served.spawn(hyper::server::conn::http1::Builder::new().serve_connection(stream, service));
    }
    Ok(served.join_all().await.into_iter().collect::<hyper::Result<()>>()?)
}

async fn shout(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let body = request.into_body().collect().await?.to_bytes();
    Ok(Response::new(body.to_ascii_uppercase().into()))
}

#[tokio::main]
async fn client(address: &str) -> Result {
    let stream = TokioIo::new(Stream::new(ferroce::connect_async(address).await?)?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let connection = tokio::spawn(connection);
    for repeats in [0, 1, 1000, 200_000] {
        let text = "hello ".repeat(repeats);
        let request = Request::post("/shout").header("host", address).body(Full::<Bytes>::from(text.clone()))?;
        sender.ready().await?;
        let body = sender.send_request(request).await?.into_body().collect().await?.to_bytes();
        ensure(body == text.to_ascii_uppercase(), "a response differs from its request")?;
    }
    drop(sender);
    connection.await??;
    println!("ok: {address} answered requests of up to 1.2 MB");
    Ok(())
}
