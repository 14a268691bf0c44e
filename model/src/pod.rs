//! A Kubernetes pod, and the slices that its annotations ask for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::request::{Names, Request};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub sandbox_id: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// A container's name. There is none for the sandbox, nor for a slice that the whole pod shares.
    pub container: Option<String>,
}

impl Pod {
    /// All that its annotations named.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.sandbox_id, &self.namespace, &self.name, &self.uid].into_iter().chain(&self.container)
    }

    /// `namespace/name`, or `namespace/name/container`.
    pub fn path(&self) -> String {
        let container = self.container.iter().map(String::as_str);
        [self.namespace.as_str(), &self.name].into_iter().chain(container).collect::<Vec<_>>().join("/")
    }
}

/// The slices that a pod's annotations ask for, by the container that each is meant for. `None` is the one that all its
/// other containers share.
pub fn requests(annotations: &Names, default: &Request) -> Result<BTreeMap<Option<String>, Request>> {
    let (common, named) = Request::from_annotations(annotations)?;
    // Beside containers' own slices, a pod's `priority` or `wait` is only their default.
    let has_shared = if named.is_empty() { common.asks() } else { common.claims_a_gpu() };
    let shared = has_shared.then(|| (None, Request::default()));
    let own = named.into_iter().map(|(name, request)| (Some(name), request));
    Ok(shared.into_iter().chain(own).map(|(name, request)| (name, request.or(&common).or(default))).collect())
}
