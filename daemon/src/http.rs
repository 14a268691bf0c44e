//! The routes.

use std::sync::Arc;
use std::time::Duration;

use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Response, StatusCode};
use prometheus_client::encoding::prometheus_text;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::shared::Daemon;

/// As long as Prometheus waits by default.
const SCRAPE_WITHIN: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";

pub async fn answer(daemon: Arc<Daemon>, method: &Method, path: &str) -> Response<String> {
    if !matches!(*method, Method::GET | Method::HEAD) {
        let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET and HEAD are served\n".into());
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    let (status, content_type, body) = match path {
        "/metrics" => match timeout(SCRAPE_WITHIN, scrape(daemon.clone())).await {
            Ok(Ok(metrics)) => (StatusCode::OK, prometheus_text::CONTENT_TYPE, metrics),
            Ok(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error:#}\n")),
            Err(_) => {
                let why = daemon.health().err().map(|why| format!(": {why}")).unwrap_or_default();
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("no metrics after {SCRAPE_WITHIN:?}{why}\n"))
            }
        },
        "/healthz" => match daemon.health() {
            Ok(()) => (StatusCode::OK, TEXT, "ok\n".into()),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{error}\n")),
        },
        "/" => (StatusCode::OK, TEXT, "gpuslice serves /metrics and /healthz\n".into()),
        _ => (StatusCode::NOT_FOUND, TEXT, "there is no such page; try /metrics or /healthz\n".into()),
    };
    respond(status, content_type, body)
}

/// A scrape that hangs keeps its turn, so those after it wait here and take no thread.
async fn scrape(daemon: Arc<Daemon>) -> anyhow::Result<String> {
    let turn = daemon.scraping.clone().lock_owned().await;
    let scrape = move || {
        let _turn = turn;
        daemon.metrics()
    };
    spawn_blocking(scrape).await?
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
