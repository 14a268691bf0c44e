//! What a container needs on this host: its own request, the config's, or the slice that its pod already has.

use crate::Result;
use crate::bundle::{Engine, Grant, Pod, Role, Spec, Terms};
use crate::config::Config;
use crate::state::Store;

/// What the container needs. A pod's annotations can be removed while it runs, so a container that the engine has given
/// a GPU goes into the slice that its pod reserved, whatever they say now.
pub fn role(config: &Config, spec: &Spec, engine: Engine) -> Result<Role> {
    let terms = Terms::new(&config.default_request.request, &config.max_request.request);
    let role = Role::under(spec, engine, terms)?;
    let Some(pod) = Pod::from_annotations(&spec.annotations).filter(|pod| pod.container.is_some()) else {
        return Ok(role);
    };
    let is_annotated = role.demands().iter().any(|demand| demand.pod.is_some());
    if is_annotated || !Grant::is_any(spec, engine, true) {
        return Ok(role);
    }
    let slices = Store::new(config).recorded()?;
    let reserved = slices.iter().filter(|slice| slice.owned_by_sandbox).filter_map(|slice| slice.pod.as_ref());
    let ours = reserved.filter(|its| its.sandbox_id == pod.sandbox_id);
    let usable = ours.filter(|its| its.container.is_none() || its.container == pod.container);
    match usable.max_by_key(|its| its.container.is_some()) {
        Some(its) => Role::in_slice_of(its, spec, engine, terms.default),
        None => Ok(role),
    }
}
