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
    let own = named.into_iter().map(|(name, request)| (Some(name), request));
    let all = [(None, Request::default())].into_iter().chain(own).map(|(name, request)| (name, request.or(&common)));
    Ok(all.filter(|(_, request)| request.claims_a_gpu()).map(|(name, request)| (name, request.or(default))).collect())
}

/// What a pod's annotations say of a container that they give no slice, such as its `priority`. That holds for a GPU
/// that it is granted another way.
pub fn treatment(annotations: &Names, container: &str) -> Result<Request> {
    let (common, mut named) = Request::from_annotations(annotations)?;
    Ok(named.remove(container).unwrap_or_default().or(&common))
}
