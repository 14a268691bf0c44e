//! A container's place in a pod, from the annotations of containerd's CRI plugin or of CRI-O.

use serde::{Deserialize, Serialize};

use crate::request::Names;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub sandbox_id: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// A container's name. There is none for the sandbox, nor for a slice that the whole pod shares.
    pub container: Option<String>,
}

/// The annotations for a container's type, its sandbox, the pod's namespace, name and UID, and the container's name.
type Dialect = [&'static str; 6];

const CONTAINERD: Dialect = [
    "io.kubernetes.cri.container-type",
    "io.kubernetes.cri.sandbox-id",
    "io.kubernetes.cri.sandbox-namespace",
    "io.kubernetes.cri.sandbox-name",
    "io.kubernetes.cri.sandbox-uid",
    "io.kubernetes.cri.container-name",
];
const CRI_O: Dialect = [
    "io.kubernetes.cri-o.ContainerType",
    "io.kubernetes.cri-o.SandboxID",
    "io.kubernetes.pod.namespace",
    "io.kubernetes.pod.name",
    "io.kubernetes.pod.uid",
    "io.kubernetes.container.name",
];

impl Pod {
    pub fn from_annotations(annotations: &Names) -> Option<Self> {
        let has = |name: &str| annotations.contains_key(name);
        // CRI-O passes on all of a pod's annotations, so there containerd's names may be the tenant's own.
        // Podman borrows CRI-O's type and sandbox for containers that no kubelet made, and gives them no namespace.
        let dialect = if has(CRI_O[0]) && has(CRI_O[2]) { CRI_O } else { CONTAINERD };
        let [kind, sandbox_id, namespace, name, uid, container] = dialect.map(|name| annotations.get(name).cloned());
        Some(Self {
            container: (kind? != "sandbox").then(|| container.unwrap_or_default()),
            sandbox_id: sandbox_id?,
            namespace: namespace.unwrap_or_default(),
            name: name.unwrap_or_default(),
            uid: uid.unwrap_or_default(),
        })
    }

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
