//! The routes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use oxhttp::Server;
use oxhttp::model::header::{ALLOW, CONTENT_TYPE};
use oxhttp::model::{Body, HeaderValue, Method, Request, Response, StatusCode};
use prometheus_client::encoding::prometheus_text;

use super::Daemon;

const MOST_CONNECTIONS: usize = 64;
/// How long a silent client keeps its connection.
const TIMEOUT: Duration = Duration::from_secs(20);
const TEXT: &str = "text/plain; charset=utf-8";

/// Answers requests in the background from now on.
pub fn listen(address: SocketAddr, daemon: Arc<Daemon>) -> anyhow::Result<()> {
    let server = Server::new(move |request| answer(&daemon, request))
        .bind(address)
        .with_global_timeout(TIMEOUT)
        .with_max_concurrent_connections(MOST_CONNECTIONS);
    server.spawn().map_err(|error| anyhow!("cannot listen on {address}: {error}; name another with --listen"))?;
    Ok(())
}

fn answer(daemon: &Daemon, request: &Request<Body>) -> Response<Body> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET and HEAD are served\n".into());
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    let (status, content_type, body) = match request.uri().path() {
        "/metrics" => match daemon.metrics() {
            Ok(metrics) => (StatusCode::OK, prometheus_text::CONTENT_TYPE, metrics),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error:#}\n")),
        },
        "/healthz" => match daemon.health() {
            Ok(()) => (StatusCode::OK, TEXT, "ok\n".into()),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{error}\n")),
        },
        "/" => (StatusCode::OK, TEXT, "gpuslice serves /metrics and /healthz\n".into()),
        _ => (StatusCode::NOT_FOUND, TEXT, "there is no such page; try /metrics or /healthz\n".into()),
    };
    respond(status, content_type, if request.method() == Method::HEAD { String::new() } else { body })
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(Body::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
