//! From a container's annotations and variables to the slice that it needs.

use super::{Grant, Pod, Spec};
use crate::request::{DEFAULT_WEIGHT, Names, Priority, Request, foreign};
use crate::text::excerpt;
use crate::{Error, Result};

/// How gpuslice was reached, which says whether it can still add and remove GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Shim,
    /// The next runtime is NVIDIA's, which acts on `NVIDIA_VISIBLE_DEVICES`.
    ShimBeforeToolkit,
    HookAlone,
}

/// One slice that must exist.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Demand {
    pub request: Request,
    pub grant: Grant,
    /// For a slice that belongs to a pod's sandbox: the pod, and the container if the slice is meant for one.
    pub pod: Option<Pod>,
    /// What a pod's tenant wrote. It lowers this container's limits and never raises them.
    pub tighter: Vec<Request>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Role {
    /// It asked for nothing.
    Bystander,
    /// A pod's pause container, which keeps the pod's slices reserved and gets no GPU.
    Sandbox(Vec<Demand>),
    Tenant(Box<Demand>),
}

impl Role {
    /// `default` is the config's default request.
    pub fn read(spec: &Spec, engine: Engine, default: &Request) -> Result<Self> {
        let (common, mut named) = Request::from_annotations(&spec.annotations)?;
        let Some(pod) = Pod::from_annotations(&spec.annotations) else {
            return match named.keys().next() {
                Some(name) => Err(Error::Refused(format!(
                    "an annotation is meant for the container {0} of a pod, and this is no pod; leave out the .{0}",
                    excerpt(name)
                ))),
                None => alone(spec, engine, common, default),
            };
        };

        // Beside containers' own slices, a pod's `priority` or `wait` is only their default.
        let shared = if named.is_empty() { common.asks() } else { common.claims_a_gpu() };
        let demand = |container: Option<String>, request: Request| Demand {
            request: request.or(&common).or(default),
            grant: Grant::Nothing,
            pod: Some(Pod { container, ..pod.clone() }),
            tighter: Vec::new(),
        };
        let shared = shared.then(|| demand(None, Request::default()));
        let Some(container) = &pod.container else {
            let own = named.into_iter().map(|(name, request)| demand(Some(name), request));
            let demands: Vec<Demand> = shared.into_iter().chain(own).collect();
            return Ok(if demands.is_empty() { Self::Bystander } else { Self::Sandbox(demands) });
        };

        let own = named.remove_entry(container).map(|(name, request)| demand(Some(name), request));
        in_pod(spec, engine, container, own.or(shared), default)
    }

    /// A container in the slice that was reserved for `pod`, which no annotation asks for any more.
    pub fn in_slice_of(pod: &Pod, spec: &Spec, engine: Engine, default: &Request) -> Result<Self> {
        let name = Pod::from_annotations(&spec.annotations).and_then(|own| own.container).unwrap_or_default();
        let demand =
            Demand { request: default.clone(), grant: Grant::Nothing, pod: Some(pod.clone()), tighter: Vec::new() };
        in_pod(spec, engine, &name, Some(demand), default)
    }

    pub fn demands(&self) -> &[Demand] {
        match self {
            Self::Bystander => &[],
            Self::Sandbox(demands) => demands,
            Self::Tenant(demand) => std::slice::from_ref(demand),
        }
    }
}

/// A container outside any pod, where whoever starts it wrote both annotations and variables.
fn alone(spec: &Spec, engine: Engine, annotated: Request, default: &Request) -> Result<Role> {
    let ours = annotated.or(&Request::from_variables(&spec.variables, &spec.annotations)?);
    let theirs = foreign::from_annotations(&spec.annotations, None)?.or(&foreign::from_variables(&spec.variables)?);
    let asked = ours.asks() || theirs.claims_a_gpu();
    if !asked && !default.asks() {
        return Ok(Role::Bystander);
    }
    let grant = Grant::read(spec, engine, false)?;
    match grant {
        Grant::Nothing if !asked => Ok(Role::Bystander),
        Grant::Nothing if engine == Engine::HookAlone => Err(Error::Refused(
            "the container asks for a slice but has no GPU, and the hook alone cannot add one; give it one (such as \
             --device nvidia.com/gpu=0), or use gpuslice-runtime"
                .into(),
        )),
        _ => {
            let request = ours.or(&theirs).or(default);
            Ok(Role::Tenant(Box::new(Demand { request, grant, pod: None, tighter: Vec::new() })))
        }
    }
}

/// A pod's container. `annotated` is the slice that the pod's annotations give it.
fn in_pod(spec: &Spec, engine: Engine, name: &str, annotated: Option<Demand>, default: &Request) -> Result<Role> {
    let ours = only_limits(Request::from_variables(&spec.variables, &Names::new())?);
    let theirs = only_limits(foreign::from_variables(&spec.variables)?);
    let written = foreign::from_annotations(&spec.annotations, Some(name))?.or(&theirs).or(&ours);
    if annotated.is_none() && !written.claims_a_gpu() && !ours.asks() && !default.asks() {
        return Ok(Role::Bystander);
    }
    let grant = Grant::read(spec, engine, true)?;
    if grant == Grant::Nothing && (annotated.is_none() || engine == Engine::HookAlone) {
        return Ok(Role::Bystander);
    }
    let tighter = foreign::of_each_tool(&spec.variables)?.into_iter().chain([ours]).map(only_limits).collect();
    let (request, pod) = match annotated {
        Some(demand) => (demand.request, demand.pod),
        None => {
            let weight = written.weight.map(|weight| weight.min(default.weight.unwrap_or(DEFAULT_WEIGHT)));
            let priority = written.priority.map(|priority| priority.min(default.priority.unwrap_or(Priority::Normal)));
            (Request { weight, priority, ..written }.or(default), None)
        }
    };
    Ok(Role::Tenant(Box::new(Demand { request, grant, pod, tighter })))
}

fn only_limits(request: Request) -> Request {
    Request { devices: None, count: None, ..request }
}
