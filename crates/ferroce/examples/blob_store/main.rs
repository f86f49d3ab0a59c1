//! A blob store. A call names a blob and lends the client's memory, which the server READs or WRITEs.
//!
//! `blob_store serve 0.0.0.0:7471` runs it. `put ADDRESSES FILE...` stores files, `get ADDRESSES FILE...` prints them,
//! and `stop ADDRESSES` ends it. ADDRESSES is as in `10.0.0.1:7471,10.0.1.1:7471`: when one fails, the next is tried.

#![forbid(unsafe_code)]
use std::{collections::HashMap, io::Write, sync::Arc, sync::Mutex, time::Duration};

use bytes::Bytes;
use ferroce::{Access, ConnectionOptions, Exposed, Frozen, Listener, Message, Pd, Request, Session};
use tokio::{sync::Semaphore, task::JoinSet, time::sleep, time::timeout};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Lend<'a> = &'a (dyn Fn(&Pd) -> Result<Exposed> + Sync);
const USAGE: &str = "usage: blob_store serve|stop ADDRESS, or blob_store put|get ADDRESS FILE...";

struct Server {
    blobs: Mutex<HashMap<Vec<u8>, Frozen>>,
    /// It has no permits, so acquiring one waits until it is closed.
    stop: Semaphore,
}

async fn serve(mut listener: Listener) -> Result {
    let server = Arc::new(Server { blobs: Mutex::default(), stop: Semaphore::new(0) });
    let mut clients = JoinSet::<Result>::new();
    loop {
        tokio::select! {
            biased;
            _ = server.stop.acquire() => break,
            Some(served) = clients.join_next() => served?.unwrap_or_else(|error| eprintln!("lost a client: {error}")),
            connection = listener.accept_async() => drop(clients.spawn(serve_client(connection?, server.clone()))),
        }
    }
    clients.join_all().await;
    Ok(())
}

async fn serve_client(connection: ferroce::Connection, server: Arc<Server>) -> Result {
    let (session, mut calls) = (Session::new(connection)?, JoinSet::new());
    while let Some(call) =
        tokio::select! { biased; _ = server.stop.acquire() => None, call = session.recv_async() => call? }
    {
        calls.spawn(answer(call, session.clone(), server.clone()));
        while calls.try_join_next().is_some() {}
    }
    calls.join_all().await;
    Ok(session.close_async().await?)
}

/// A call that this fails on is dropped, which tells the client.
async fn answer(call: Message, session: Session, server: Arc<Server>) -> Result {
    let (connection, remote) = (session.connection(), call.remote().ok_or("the call lends no memory")?);
    match call.split_first() {
        Some((b'P', key)) if remote.len <= 1 << 30 => {
            let blob = connection.execute_async(Request::read(connection.pd().alloc(remote.len)?, remote)).await?;
            server.blobs.lock().unwrap().insert(key.to_vec(), blob.into_buf()?.freeze());
        }
        Some((b'G', key)) => {
            let Some(blob) = server.blobs.lock().unwrap().get(key).cloned() else { return Ok(call.reply(&[])?) };
            if blob.len() <= remote.len {
                connection.execute_async(Request::write(blob.clone(), remote)).await?.result()?;
            }
            return Ok(call.reply(&(blob.len() as u64).to_be_bytes())?);
        }
        Some((b'S', _)) => server.stop.close(),
        _ => return Err("the call is unknown, or its blob too large".into()),
    }
    Ok(call.reply(&[])?)
}

struct Client {
    options: ConnectionOptions,
    addresses: Vec<String>,
    session: Option<Session>,
}

impl Client {
    async fn put(&mut self, key: &str, blob: Bytes) -> Result {
        self.call(&format!("P{key}"), &|pd| Ok(pd.expose_shared(blob.clone())?)).await.map(drop)
    }

    async fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut room = 64 << 10;
        loop {
            let lend = |pd: &Pd| Ok(pd.expose_owned(vec![0; room], Access::REMOTE_WRITE)?);
            let (reply, memory) = self.call(&format!("G{key}"), &lend).await?;
            let Some(len) = reply.first_chunk().map(|len| u64::from_be_bytes(*len) as usize) else { return Ok(None) };
            if len <= std::mem::replace(&mut room, len) {
                let mut blob = memory.into_inner::<Vec<u8>>()?;
                blob.truncate(len);
                return Ok(Some(blob));
            }
        }
    }

    /// After a failure or a timeout, it connects to the next address and calls again.
    async fn call(&mut self, request: &str, lend: Lend<'_>) -> Result<(Message, Exposed)> {
        for pause in [0, 10, 100, 500, 1000].map(Duration::from_millis) {
            match timeout(Duration::from_secs(10), self.call_once(request, lend))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(answered) => return Ok(answered),
                Err(error) => eprintln!("{}: {error}", self.addresses[0]),
            }
            self.session.take().inspect(|session| _ = session.connection().disconnect());
            self.addresses.rotate_left(1);
            sleep(pause).await;
        }
        Err("the store does not answer".into())
    }

    async fn call_once(&mut self, request: &str, lend: Lend<'_>) -> Result<(Message, Exposed)> {
        let session = match &mut self.session {
            Some(session) => session,
            none => none.insert(Session::new(self.options.connect_async(&self.addresses[0]).await?)?),
        };
        let memory = lend(session.connection().pd())?;
        Ok((session.call_with_async(request.as_bytes(), &memory).await?, memory))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [verb, addresses, files @ ..] = &arguments[..] else { return Err(USAGE.into()) };
    let options = ConnectionOptions::new().peer_timeout(Duration::from_secs(4));
    let mut client = Client { options, addresses: addresses.split(',').map(Into::into).collect(), session: None };
    for file in files.iter().map(Some).chain(files.is_empty().then_some(None)) {
        match (verb.as_str(), file) {
            ("serve", None) => serve(client.options.listen(addresses).inspect(|_| println!("listening"))?).await?,
            ("stop", None) => _ = client.call("S", &|pd| Ok(pd.expose_shared([])?)).await?,
            ("put", Some(file)) => client.put(file, std::fs::read(file)?.into()).await?,
            ("get", Some(file)) => std::io::stdout().write_all(&client.get(file).await?.ok_or("no such blob")?)?,
            _ => return Err(USAGE.into()),
        }
    }
    let Some(session) = client.session else { return Ok(()) };
    _ = timeout(Duration::from_secs(1), session.close_async()).await; // the work is done, whatever the answer
    Ok(())
}

#[cfg(test)]
mod tests;
