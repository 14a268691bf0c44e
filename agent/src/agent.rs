//! The loop. It watches this node and its pods, reads the record of slices, and writes only on a change.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, TryStreamExt, stream};
use gpuslice_host::clock;
use gpuslice_host::config::{Config, Paths};
use gpuslice_host::devices::DeviceCache;
use gpuslice_host::store::Store;
use gpuslice_model::terms::Terms;
use gpuslice_model::units::Bytes;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Api, PostParams};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::bound_pod::BoundPod;
use crate::debounce::Debounce;
use crate::figure::{self, Cards};
use crate::resource;

/// How often the record of slices is read, besides at each change of a pod.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How long the agent leaves the API server alone after a failed write, and waits for the watches after an eviction.
const REST: Duration = Duration::from_secs(3);
const LONGEST_WRITE: Duration = Duration::from_secs(10);
/// The chart's readiness probe renews the device cache far more often, as long as the driver answers.
const OLDEST_CACHE: Duration = Duration::from_secs(120);

struct Agent {
    client: Client,
    config: Config,
    name: String,
    evict_after: Option<Duration>,
    debounce: Debounce,
    /// The last figure written, and the node's version before it. The watch shows a write a moment later.
    written: Option<(Bytes, Option<String>)>,
    rests_until: Instant,
    driver_fault: Option<String>,
}

pub async fn run(client: Client, config: Config, name: String, evict_after: Option<Duration>) -> Result<()> {
    // Lists come from the API server's cache, which finds a node's pods by an index.
    let only = |field: &str| watcher::Config::default().any_semantic().fields(&format!("{field}={name}"));
    let ((pods, pods_writer), (nodes, nodes_writer)) = (reflector::store::<Pod>(), reflector::store::<Node>());
    let pod_events = watcher(Api::all(client.clone()), only("spec.nodeName")).default_backoff().reflect(pods_writer);
    let node_events = watcher(Api::all(client.clone()), only("metadata.name")).default_backoff().reflect(nodes_writer);
    let mut events = pin!(stream::select(
        pod_events.map_ok(|event| matches!(event, watcher::Event::InitDone)),
        node_events.map_ok(|_| false)
    ));

    let (debounce, rests_until) = (Debounce::default(), Instant::now());
    let mut agent =
        Agent { client, config, name, evict_after, debounce, written: None, rests_until, driver_fault: None };
    let mut has_all_pods = false;
    loop {
        match timeout(LOOK_EVERY, events.next()).await {
            Ok(Some(Ok(pods_are_listed))) => has_all_pods |= pods_are_listed,
            Ok(Some(Err(error))) => {
                eprintln!("gpuslice: cannot watch the API server, and will try again: {error}");
                agent.rest();
            }
            Ok(None) => return Err(anyhow!("the watches have ended")),
            Err(_quiet) => {}
        }
        let Some(node) = nodes.state().pop().filter(|_| has_all_pods && Instant::now() >= agent.rests_until) else {
            continue;
        };
        let default = &agent.config.default_request.request;
        let bound_pods: Vec<BoundPod> = pods.state().iter().filter_map(|pod| BoundPod::of(pod, default)).collect();
        let outcome = timeout(LONGEST_WRITE, agent.reconcile(&node, &bound_pods)).await;
        if let Err(error) = outcome.context("the API server does not answer").and_then(|outcome| outcome) {
            eprintln!("gpuslice: {error:#}");
            agent.rest();
        }
    }
}

impl Agent {
    async fn reconcile(&mut self, node: &Node, bound_pods: &[BoundPod]) -> Result<()> {
        let (cards, now) = (self.cards(), Instant::now());
        let figure::Assessment { figure, waiting } = figure::assess(&self.config.terms(), cards.as_ref(), bound_pods);
        if let Some(bound_pod) = self.evict_after.and_then(|limit| self.debounce.overdue(&waiting, limit, now)) {
            // The figure goes down first, or the room that the pod seems to leave would draw its replacement here.
            self.publish(node, figure - bound_pod.counted).await?;
            let why = cards.as_ref().and_then(|cards| cards.place(&self.config.terms(), bound_pod).err());
            match self.evict(bound_pod, &why.map(|why| why.to_string()).unwrap_or_default()).await {
                Ok(()) => self.rest(),
                Err(error) => return self.publish(node, figure).await.and(Err(error)),
            }
            return Ok(());
        }
        let published = match &self.written {
            Some((figure, before)) if *before == node.resource_version() => Some(*figure),
            _ => resource::published(node),
        };
        if self.debounce.is_due(published, figure, now) {
            self.publish(node, figure).await?;
        }
        Ok(())
    }

    fn rest(&mut self) {
        self.rests_until = Instant::now() + REST;
        self.debounce.mark_dirty();
    }

    async fn publish(&mut self, node: &Node, figure: Bytes) -> Result<()> {
        self.written = None;
        let outcome = resource::publish(&Api::all(self.client.clone()), &self.name, Some(figure)).await;
        outcome.with_context(|| format!("cannot publish {} on the node {}", resource::NAME, self.name))?;
        self.written = Some((figure, node.resource_version()));
        eprintln!("gpuslice: published {figure}");
        Ok(())
    }

    /// With no grace, since nothing of the pod has run: until it is gone, the figure is below the bound pods' sum.
    async fn evict(&self, BoundPod { namespace, name, uid, .. }: &BoundPod, why: &str) -> Result<()> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}},
        });
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let outcome: kube::Result<Value> =
            pods.create_subresource("eviction", name, &PostParams::default(), &eviction).await;
        outcome.with_context(|| format!("cannot evict {namespace}/{name}"))?;
        eprintln!("gpuslice: evicted {namespace}/{name}, which this node cannot place: {why}");
        Ok(())
    }

    /// A fault is logged once, and not at each look.
    fn cards(&mut self) -> Option<Cards> {
        let cards = read_cards(self.config.paths(), &self.config.terms());
        let fault = cards.as_ref().err().map(ToString::to_string);
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.driver_fault) {
            eprintln!("gpuslice: this node offers no GPU memory for now: {fault}");
        }
        self.driver_fault = fault;
        cards.ok()
    }
}

fn read_cards(paths: Paths, terms: &Terms) -> Result<Cards> {
    let age = |cache: &DeviceCache| clock::now().0.checked_sub(cache.taken.0).map(Duration::from_nanos);
    let cache = DeviceCache::last(paths).filter(|cache| age(cache).is_some_and(|age| age < OLDEST_CACHE));
    let DeviceCache { inventory, unmanaged_bytes, .. } =
        cache.context("the driver has not answered lately; see the log of the container `serve`")?;
    terms.check_driver(&inventory)?;
    let slices = Store::new(paths.state_dir).recorded()?;
    let placed = slices.iter().filter_map(|slice| Some(slice.pod.as_ref()?.uid.clone())).collect();
    Ok(Cards { inventory, unmanaged_bytes, placed, reserved: slices.into_iter().map(|slice| slice.gpus).collect() })
}
