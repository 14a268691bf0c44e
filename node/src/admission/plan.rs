//! The records that admitting one container would write. Nothing here touches the host.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use gpuslice_region::MAX_LOG_PATH;

use crate::bundle::{Demand, Engine, Grant, Pod, Role, Spec};
use crate::config::Config;
use crate::driver::{Inventory, Survey};
use crate::log::Level;
use crate::placement::Host;
use crate::request::{DEFAULT_WEIGHT, LONGEST_NAME, Memory, PerGpu, Request, bad_value, foreign};
use crate::settings::Settings;
use crate::slice::{self, Container, GpuSlice, Member, OwnLimits, Slice, lesser};
use crate::system::{Moment, Process, random_key};
use crate::text::excerpt;
use crate::units::{Bytes, Uuid};
use crate::{Error, ErrorKind, Result};

/// A container that needs slices.
pub struct Applicant<'a> {
    pub container: Container,
    pub role: &'a Role,
    pub engine: Engine,
    /// The reservation lasts while this process does.
    pub holder: Process,
    pub arrived: Moment,
    pod: Option<Pod>,
    log_level: Option<Level>,
    log_file: Option<String>,
}

impl<'a> Applicant<'a> {
    pub fn new(container: Container, spec: &Spec, role: &'a Role, engine: Engine, holder: Process) -> Result<Self> {
        const LEVEL: &str = "GPUSLICE_LOG_LEVEL";
        const FILE: &str = "GPUSLICE_LOG_FILE";
        let variable = |name| spec.variables.get(name).filter(|text| !text.is_empty());
        let level = variable(LEVEL).map(|text| text.parse().map_err(|why: String| bad_value(LEVEL, text, &why)));
        if let Some(path) = variable(FILE).filter(|path| !path.starts_with('/') || path.len() > MAX_LOG_PATH) {
            let cure = format!("write an absolute path in the container, of at most {MAX_LOG_PATH} bytes");
            return Err(bad_value(FILE, path, &cure));
        }
        let pod = Pod::from_annotations(&spec.annotations);
        let pods = pod.iter().chain(role.demands().iter().filter_map(|demand| demand.pod.as_ref()));
        if let Some(name) = pods.flat_map(Pod::names).chain([&container.id]).find(|name| name.len() > LONGEST_NAME) {
            let name = excerpt(name);
            return Err(
                Error::refused(format!("the name {name} is longer than {LONGEST_NAME} bytes")).with_cure("shorten it")
            );
        }
        Ok(Self {
            container,
            role,
            engine,
            holder,
            arrived: Moment::now(),
            pod,
            log_level: level.transpose()?.or_else(|| foreign::log_level(&spec.variables)),
            log_file: variable(FILE).cloned(),
        })
    }
}

#[derive(Default)]
pub struct Plan {
    /// New or changed.
    pub slices: Vec<Slice>,
    reserves_memory: bool,
    had_choice: bool,
    /// One of its cards would have both a reservation and a slice with no `memory`, whose limit rests on the survey.
    sets_a_limit: bool,
}

impl Plan {
    /// Whether it rests on what the cards hold now.
    pub fn needs_new_survey(&self) -> bool {
        self.reserves_memory || self.sets_a_limit
    }

    /// Whether a new survey could only refuse it, and change nothing else.
    pub fn can_be_provisional(&self) -> bool {
        !self.had_choice && !self.sets_a_limit
    }
}

pub fn plan(
    config: &Config,
    applicant: &Applicant,
    survey: &Survey,
    slices: &[Slice],
    awaited: &BTreeSet<Uuid>,
) -> Result<Plan> {
    let on = |outside, slices, awaited| plan_on(config, applicant, &survey.inventory, outside, slices, awaited);
    let (no_outside, no_queue) = Default::default();
    on(&survey.outside, slices, awaited).map_err(|error| {
        // Each of a pod's slices may fit, and all of them never. Then no wait would help.
        let is_no_room = |error: &Error| error.kind == ErrorKind::NoRoom;
        let never = is_no_room(&error).then(|| on(&no_outside, &[], &no_queue).err()).flatten().filter(is_no_room);
        let Some(Error { cause, .. }) = never else { return error };
        Error::refused(format!(
            "the pod's slices do not fit together even on an empty host: beside the others, {cause}"
        ))
        .with_cure("ask for less")
    })
}

fn plan_on(
    config: &Config,
    applicant: &Applicant,
    inventory: &Inventory,
    outside: &BTreeMap<Uuid, Bytes>,
    slices: &[Slice],
    awaited: &BTreeSet<Uuid>,
) -> Result<Plan> {
    let mut plan = Plan::default();
    for demand in applicant.role.demands() {
        let existing = pods_slice(demand, slices)?;
        let others = slices.iter().filter(|other| existing.is_none_or(|own| own.key != other.key)).chain(&plan.slices);
        let host = Host::new(config, inventory, outside, others).with_queue(awaited);
        let mut slice = match existing {
            Some(slice) if stays(slice, demand, inventory)? => slice.clone(),
            _ => {
                let request = match existing {
                    // It moves to other cards with the limits that it has.
                    Some(slice) => {
                        Request { count: demand.request.count.map(|_| slice.gpus.len()), ..slice.as_request() }
                    }
                    None => tightened(demand, &host)?,
                };
                let choice = host.choice(&request, demand.grant.devices())?;
                let gpus = host.place(&request, &choice)?;
                plan.had_choice |= choice.count < choice.cards.len();
                plan.reserves_memory |= gpus.iter().any(|gpu| gpu.memory.is_some());
                for gpu in &gpus {
                    let room = host.room(gpu.uuid)?;
                    plan.sets_a_limit |= if gpu.memory.is_some() { room.borrowers > 0 } else { room.reserved.0 > 0 };
                }
                match existing {
                    Some(slice) => Slice { gpus, capacities: Vec::new(), ledger: None, ..slice.clone() },
                    None => new_slice(applicant, demand, &request, gpus),
                }
            }
        };
        slice.settings.get_or_insert_with(|| Settings::of(config));
        check_nothing_is_left_open(applicant, demand, &slice, inventory)?;
        slice.members.push(member(applicant, demand, &slice, inventory)?);
        plan.slices.push(slice);
    }
    Ok(plan)
}

/// The cards that could take any of the container's slices, were they empty.
pub fn usable_cards(config: &Config, applicant: &Applicant, inventory: &Inventory) -> Vec<Uuid> {
    let host = Host::new(config, inventory, &BTreeMap::new(), []);
    let mut cards = Vec::new();
    for demand in applicant.role.demands() {
        let Ok(choice) = host.choice(&demand.request, demand.grant.devices()) else { continue };
        let fits = |card| (0..choice.count).any(|position| host.part(&demand.request, position, card).is_ok());
        cards.extend(choice.cards.iter().filter(|card| fits(card)).map(|card| card.uuid));
    }
    cards
}

/// The slice that the pod already has for this demand. Its annotations may have been edited since; those do not count.
fn pods_slice<'a>(demand: &Demand, slices: &'a [Slice]) -> Result<Option<&'a Slice>> {
    let Some(pod) = &demand.pod else { return Ok(None) };
    let of_pod = |slice: &&Slice| slice.pod.as_ref().is_some_and(|theirs| theirs.sandbox_id == pod.sandbox_id);
    let pods: Vec<&Slice> = slices.iter().filter(|slice| slice.owned_by_sandbox).filter(of_pod).collect();
    let own = pods.iter().find(|slice| slice.pod.as_ref().is_some_and(|theirs| theirs.container == pod.container));
    if own.is_none() && pods.iter().any(|slice| slice.members.iter().any(|member| member.is_sandbox)) {
        return Err(Error::refused("the pod did not ask for this slice when it was created")
            .with_cure("put the annotation on a new pod"));
    }
    Ok(own.copied())
}

/// A sandbox is placed before the device plugin's choice is known. This says whether the slice is where it should be.
fn stays(slice: &Slice, demand: &Demand, inventory: &Inventory) -> Result<bool> {
    let Some(granted) = demand.grant.devices().filter(|_| demand.request.devices.is_none()) else { return Ok(true) };
    let granted = inventory.select(granted)?;
    let in_common = granted.iter().filter(|card| slice.on(card.uuid).is_some()).count();
    let (ours, theirs) = (slice.gpus.len(), granted.len());
    if in_common == theirs || (in_common == ours && demand.request.count.is_some()) {
        return Ok(true);
    }
    if matches!(demand.grant, Grant::Claimed(_)) && theirs > ours {
        return Err(Error::refused(format!(
            "NVIDIA_VISIBLE_DEVICES names {theirs} GPUs, and the pod's slice has {ours}"
        ))
        .with_cure(format!("a variable cannot add one, so annotate the pod with gpuslice.dev/count={theirs}")));
    }
    if slice.tenants().next().is_some() {
        return Err(Error::refused(format!(
            "the pod's slice is in use ({}), and this container was given another GPU",
            slice.summary()
        ))
        .with_cure("give it a slice of its own, with gpuslice.dev/memory.CONTAINER"));
    }
    Ok(false)
}

/// A slice that only one container has need not reserve more than that container lets itself use.
fn tightened(demand: &Demand, host: &Host) -> Result<Request> {
    let mut request = demand.request.clone();
    if demand.pod.is_some() || demand.tighter.is_empty() {
        return Ok(request);
    }
    request.cap_only_when_shared &= demand.tighter.iter().all(|own| own.compute.is_none() || own.cap_only_when_shared);
    let choice = host.choice(&request, demand.grant.devices())?;
    if choice.ordered {
        let limits = choice.cards.iter().enumerate().map(|(position, card)| {
            let asked = request.memory_at(position).and_then(|memory| memory.on(card.memory));
            Some(lesser(asked, own_memory(demand, position, card.memory)).map_or(Memory::Unlimited, Memory::Size))
        });
        request.memory = Some(PerGpu { listed: limits.collect(), rest: None });
        request.memory_as_written = None;
    }
    Ok(request)
}

fn own_memory(demand: &Demand, position: usize, total: Bytes) -> Option<Bytes> {
    demand.tighter.iter().filter_map(|own| own.memory_at(position)?.on(total)).min()
}

fn new_slice(applicant: &Applicant, demand: &Demand, request: &Request, gpus: Vec<GpuSlice>) -> Slice {
    let id = match &demand.pod {
        Some(Pod { sandbox_id, container: Some(name), .. }) => format!("{sandbox_id}.{name}"),
        Some(pod) => pod.sandbox_id.clone(),
        None => applicant.container.id.clone(),
    };
    Slice {
        version: slice::VERSION,
        key: random_key(),
        id,
        pod: demand.pod.clone().or_else(|| applicant.pod.clone()),
        owned_by_sandbox: demand.pod.is_some(),
        created_at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        arrived: applicant.arrived,
        provisional: false,
        gpus,
        earlier_memory: Vec::new(),
        shrunk: None,
        capacities: Vec::new(),
        settings: None,
        cap_only_when_shared: request.cap_only_when_shared,
        weight: request.weight.unwrap_or(DEFAULT_WEIGHT),
        priority: request.priority.unwrap_or_default(),
        members: Vec::new(),
        ledger: None,
    }
}

/// The shim takes away the cards that the slice lacks, and adds those that it has. The hook alone can do neither.
fn check_nothing_is_left_open(applicant: &Applicant, demand: &Demand, slice: &Slice, cards: &Inventory) -> Result<()> {
    if applicant.engine != Engine::HookAlone {
        return Ok(());
    }
    let Some(granted) = demand.grant.devices() else { return Ok(()) };
    let granted = cards.select(granted)?;
    let lacking = slice.gpus.iter().find(|gpu| granted.iter().all(|card| card.uuid != gpu.uuid));
    if let Some(gpu) = lacking.filter(|_| !slice.owned_by_sandbox) {
        return Err(Error::refused(format!(
            "the request names GPU {}, which the container lacks, and the hook alone cannot add it",
            gpu.nvml_index
        ))
        .with_cure("drop devices, or use gpuslice-runtime"));
    }
    match granted.iter().find(|card| slice.on(card.uuid).is_none()) {
        Some(card) => Err(Error::refused(format!(
            "the container has GPU {}, which the request leaves out, and the hook alone cannot take it away",
            card.nvml_index
        ))
        .with_cure("drop devices and count, or use gpuslice-runtime")),
        None => Ok(()),
    }
}

fn member(applicant: &Applicant, demand: &Demand, slice: &Slice, inventory: &Inventory) -> Result<Member> {
    let own_limits = |(position, gpu): (usize, &GpuSlice)| {
        let compute = demand.tighter.iter().filter_map(|own| own.compute_at(position)).min();
        Ok((own_memory(demand, position, inventory.card(gpu.uuid)?.memory), compute))
    };
    let mut gpus: Vec<_> = slice.gpus.iter().enumerate().map(own_limits).collect::<Result<_>>()?;
    if !slice.owned_by_sandbox {
        // Where the variables are the request itself, they must not hold the slice below a later update.
        for ((memory, compute), gpu) in gpus.iter_mut().zip(&slice.gpus) {
            memory.take_if(|own| gpu.memory.is_some_and(|limit| limit <= *own));
            compute.take_if(|own| gpu.compute.is_some_and(|limit| limit <= *own));
        }
    }
    Ok(Member {
        key: random_key(),
        container: applicant.container.clone(),
        name: applicant.pod.as_ref().and_then(|pod| pod.container.clone()),
        is_sandbox: matches!(applicant.role, Role::Sandbox(_)),
        holder: applicant.holder.clone(),
        own_limits: OwnLimits {
            gpus,
            weight: demand.tighter.iter().filter_map(|own| own.weight).filter(|&own| own < slice.weight).min(),
            priority: demand.tighter.iter().filter_map(|own| own.priority).filter(|&own| own < slice.priority).min(),
        },
        log_level: applicant.log_level,
        log_file: applicant.log_file.clone(),
        attached: None,
    })
}
