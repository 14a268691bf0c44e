//! From a container's annotations and variables to the slice that it needs.

use super::{Grant, Pod, Spec};
use crate::request::{DEFAULT_WEIGHT, Names, Priority, Request, foreign, slips};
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

/// What the config says of every request.
#[derive(Debug, Clone, Copy)]
pub struct Terms<'a> {
    pub default: &'a Request,
    /// A container that is granted a GPU needs a slice, even if it asks for none.
    bind_all: bool,
}

impl<'a> Terms<'a> {
    /// From `default_request` and `max_request`.
    pub fn new(default: &'a Request, most: &Request) -> Self {
        Self { default, bind_all: default.asks() || most.asks() }
    }

    /// A privileged container has every card's node without wanting any, and is as trusted as root.
    fn bind(self, spec: &Spec) -> bool {
        self.bind_all && !spec.privileged
    }
}

impl Role {
    /// On a host with this default request, and no `max_request`.
    pub fn read(spec: &Spec, engine: Engine, default: &Request) -> Result<Self> {
        Self::under(spec, engine, Terms::new(default, &Request::default()))
    }

    pub fn under(spec: &Spec, engine: Engine, terms: Terms) -> Result<Self> {
        if !needs_a_slice(spec, engine, terms)? {
            return Ok(Self::Bystander);
        }
        let default = terms.default;
        let (common, mut named) = Request::from_annotations(&spec.annotations)?;
        let Some(pod) = Pod::from_annotations(&spec.annotations) else {
            let Some(name) = named.keys().next().map(|name| excerpt(name)) else {
                return alone(spec, engine, common, default);
            };
            let cause = format!("an annotation is meant for the container {name} of a pod, and this is no pod");
            return Err(Error::refused(cause).with_cure(format!("leave out the .{name}")));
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
            slips::check_annotations(&spec.annotations)?;
            let own = named.into_iter().map(|(name, request)| demand(Some(name), request));
            let demands: Vec<Demand> = shared.into_iter().chain(own).collect();
            return Ok(if demands.is_empty() { Self::Bystander } else { Self::Sandbox(demands) });
        };

        let own = named.remove_entry(container).map(|(name, request)| demand(Some(name), request));
        let annotated = own.or(shared);
        // The annotations may all be meant for the pod's other containers.
        if annotated.is_none() && !granted_needs_a_slice(spec, engine, Some(container), terms)? {
            return Ok(Self::Bystander);
        }
        in_pod(spec, engine, container, annotated, default)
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

/// Whether there is a request to read. Nothing that a container says is an error unless it asks or is granted a GPU.
fn needs_a_slice(spec: &Spec, engine: Engine, terms: Terms) -> Result<bool> {
    if Request::is_annotated(&spec.annotations) {
        return Ok(true);
    }
    match Pod::from_annotations(&spec.annotations).map(|pod| pod.container) {
        Some(None) => Ok(false),
        Some(Some(name)) => granted_needs_a_slice(spec, engine, Some(&name), terms),
        // Outside a pod, variables can ask for a GPU as well as limit one.
        None => Ok(Request::is_in(&spec.variables)
            || foreign::claims(&spec.annotations, &spec.variables, None).contains(&Ok(true))
            || granted_needs_a_slice(spec, engine, None, terms)?),
    }
}

/// Whether the container is granted a GPU that must be limited. `name` is its name in its pod.
fn granted_needs_a_slice(spec: &Spec, engine: Engine, name: Option<&str>, terms: Terms) -> Result<bool> {
    if !Grant::is_any(spec, engine, name.is_some()) {
        return Ok(false);
    }
    check_names(spec)?;
    let is_claimed = foreign::claims(&spec.annotations, &spec.variables, name).iter().any(|claim| *claim != Ok(false));
    let ours = || Request::from_variables(&spec.variables, &Names::new()).map(|ours| only_limits(ours).asks());
    Ok(terms.bind(spec) || is_claimed || (Request::is_in(&spec.variables) && ours()?))
}

fn check_names(spec: &Spec) -> Result<()> {
    slips::check_annotations(&spec.annotations).and_then(|()| slips::check_variables(&spec.variables))
}

/// A container outside any pod, where whoever starts it wrote both annotations and variables.
fn alone(spec: &Spec, engine: Engine, annotated: Request, default: &Request) -> Result<Role> {
    check_names(spec)?;
    let ours = annotated.or(&Request::from_variables(&spec.variables, &spec.annotations)?);
    let theirs = foreign::from_annotations(&spec.annotations, None)?.or(&foreign::from_variables(&spec.variables)?);
    let grant = Grant::read(spec, engine, false)?;
    match grant {
        Grant::Nothing if engine == Engine::HookAlone => {
            Err(Error::refused("the container asks for a slice but has no GPU, and the hook alone cannot add one")
                .with_cure("give it one (such as --device nvidia.com/gpu=0), or use gpuslice-runtime"))
        }
        _ => {
            let request = ours.or(&theirs).or(default);
            Ok(Role::Tenant(Box::new(Demand { request, grant, pod: None, tighter: Vec::new() })))
        }
    }
}

/// A pod's container. `annotated` is the slice that the pod's annotations give it.
fn in_pod(spec: &Spec, engine: Engine, name: &str, annotated: Option<Demand>, default: &Request) -> Result<Role> {
    let grant = Grant::read(spec, engine, true)?;
    if grant == Grant::Nothing && engine == Engine::HookAlone {
        return Ok(Role::Bystander);
    }
    check_names(spec)?;
    let ours = only_limits(Request::from_variables(&spec.variables, &Names::new())?);
    let theirs = only_limits(foreign::from_variables(&spec.variables)?);
    let written = foreign::from_annotations(&spec.annotations, Some(name))?.or(&theirs).or(&ours);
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
