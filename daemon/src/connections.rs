//! Accepts clients. One thread serves them all, and the oldest makes room for a new one, so slow ones lock nobody out.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use gpuslice_model::Context;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use crate::health::ErrorLog;
use crate::http;
use crate::shared::Daemon;

const MAX_CONNECTIONS: u64 = 256;
/// How long a client may take over a request's head.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_BUFFER: usize = 16 << 10;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Server {
    runtime: Runtime,
    listener: TcpListener,
}

impl Server {
    pub fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
        let listener = runtime.block_on(TcpListener::bind(address));
        let listener =
            listener.map_err(|error| anyhow!("cannot listen on {address}: {error}; name another with --listen"))?;
        Ok(Self { runtime, listener })
    }

    pub fn run(self, daemon: &Arc<Daemon>) {
        self.runtime.block_on(accept(self.listener, daemon));
    }
}

async fn accept(listener: TcpListener, daemon: &Arc<Daemon>) {
    let mut clients = VecDeque::<JoinHandle<()>>::new();
    let mut errors = ErrorLog::default();
    // It is given up when there is no other descriptor, so that /healthz can say so.
    let mut spare = File::open("/dev/null").ok();
    loop {
        let accepted = listener.accept().await.context(|| "cannot accept a client");
        errors.note(&accepted);
        if let Ok((stream, _)) = accepted {
            clients.push_back(tokio::spawn(serve(stream, daemon.clone())));
            clients.retain(|client| !client.is_finished());
            keep_newest(&mut clients, most_clients()).await;
            spare = spare.or_else(|| File::open("/dev/null").ok());
            tokio::task::yield_now().await;
        } else {
            // A prompt client has its answer by then.
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            keep_newest(&mut clients, 0).await;
            spare = None;
        }
    }
}

/// Most descriptors are left to the guard.
fn most_clients() -> u64 {
    getrlimit(Resource::Nofile).current.map_or(MAX_CONNECTIONS, |limit| (limit / 4).clamp(1, MAX_CONNECTIONS))
}

async fn keep_newest(clients: &mut VecDeque<JoinHandle<()>>, most: u64) {
    while clients.len() as u64 > most
        && let Some(oldest) = clients.pop_front()
    {
        oldest.abort();
        let _ = oldest.await;
    }
}

async fn serve(stream: TcpStream, daemon: Arc<Daemon>) {
    let answer = service_fn(|request: Request<Incoming>| {
        let daemon = daemon.clone();
        async move { Ok::<Response<String>, Infallible>(http::answer(daemon, request.method(), request.uri().path()).await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(MAX_BUFFER).half_close(true);
    // A client's fault is its own, and is not logged.
    let _ = builder.serve_connection(TokioIo::new(stream), answer).await;
}
