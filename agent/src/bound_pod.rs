//! What a pod that is bound to this node takes, by the scheduler's count and by the shim's.

use gpuslice_model::request::Request;
use gpuslice_model::units::Bytes;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;

use crate::resource;

#[derive(Debug, Clone, Default)]
pub struct BoundPod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// What the scheduler and the kubelet count.
    pub counted: Bytes,
    /// The slices that its sandbox reserves.
    pub requests: Vec<Request>,
    /// Nothing of it has run, and a controller would make another that may go to another node.
    pub replaceable: bool,
}

impl BoundPod {
    /// `None` for a pod that the scheduler counts no GPU memory for. `default` is the config's default request.
    pub fn of(pod: &Pod, default: &Request) -> Option<Self> {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending");
        let counted = counted(pod.spec.as_ref()?);
        if counted == Bytes(0) || matches!(phase, "Succeeded" | "Failed") {
            return None;
        }
        let mut controllers = pod.owner_references().iter().filter(|owner| owner.controller == Some(true));
        let can_move = controllers.any(|owner| !matches!(owner.kind.as_str(), "DaemonSet" | "Node"));
        Some(Self {
            uid: pod.uid()?,
            namespace: pod.namespace()?,
            name: pod.name_any(),
            counted,
            requests: requests(pod, default),
            replaceable: can_move && phase == "Pending" && !has_run(pod) && pod.metadata.deletion_timestamp.is_none(),
        })
    }
}

/// A pod is still pending while its init containers and sidecars run.
fn has_run(pod: &Pod) -> bool {
    let lists = pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten().any(|status| {
        let state = status.state.as_ref();
        status.restart_count > 0 || state.is_some_and(|state| state.running.is_some() || state.terminated.is_some())
    })
}

/// The most that the pod's containers ask for at any one time. A sidecar runs beside all that start after it.
fn counted(spec: &PodSpec) -> Bytes {
    let asked = |container: &Container| {
        resource::amount(container.resources.as_ref().and_then(|all| all.requests.as_ref())).unwrap_or_default()
    };
    let (mut sidecars, mut most) = (Bytes(0), Bytes(0));
    for container in spec.init_containers.iter().flatten() {
        most = most.max(sidecars + asked(container));
        if container.restart_policy.as_deref() == Some("Always") {
            sidecars = sidecars + asked(container);
        }
    }
    most.max(sidecars + spec.containers.iter().map(asked).sum())
}

/// Empty if the shim would refuse the pod.
fn requests(pod: &Pod, default: &Request) -> Vec<Request> {
    gpuslice_model::pod::requests(pod.annotations(), default).unwrap_or_default().into_values().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn container(size: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {resource::NAME: size}}})
    }

    fn bound_pod(change: impl FnOnce(&mut Value)) -> Option<BoundPod> {
        let mut pod = json!({
            "metadata": {"uid": "1", "namespace": "n", "name": "p"},
            "spec": {"containers": [container("4Gi")]},
        });
        change(&mut pod);
        BoundPod::of(&serde_json::from_value(pod).unwrap(), &Request::default())
    }

    #[test]
    fn a_pod_counts_as_the_scheduler_counts_it() {
        let mut sidecar = container("1Gi");
        sidecar["restartPolicy"] = "Always".into();
        let with = |init: Value| bound_pod(|pod| pod["spec"]["initContainers"] = init).unwrap().counted;
        assert_eq!(with(json!([container("4Gi")])), Bytes::gib(4));
        assert_eq!(with(json!([container("2Gi"), sidecar])), Bytes::gib(5));
        assert_eq!(with(json!([sidecar, container("6Gi")])), Bytes::gib(7));
    }

    #[test]
    fn a_pod_that_has_ended_or_has_no_limit_claims_nothing() {
        assert!(bound_pod(|pod| pod["status"]["phase"] = "Failed".into()).is_none());
        assert!(bound_pod(|pod| pod["spec"]["containers"] = json!([{"name": "c"}])).is_none());
    }

    #[test]
    fn each_slice_of_the_annotations_is_a_request() {
        let annotations = json!({"gpuslice.dev/memory": "3Gi", "gpuslice.dev/memory.c": "1Gi"});
        assert_eq!(bound_pod(|pod| pod["metadata"]["annotations"] = annotations).unwrap().requests.len(), 2);
    }

    #[test]
    fn a_pending_pod_whose_init_container_has_started_is_not_replaceable() {
        let replaceable = |state: &str| {
            let owner = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "o", "uid": "2", "controller": true}]);
            let status = json!([{"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": {state: {"exitCode": 0}}}]);
            let pod = bound_pod(|pod| {
                (pod["metadata"]["ownerReferences"], pod["status"]["initContainerStatuses"]) = (owner, status);
            });
            pod.unwrap().replaceable
        };
        assert_eq!(["waiting", "running", "terminated"].map(replaceable), [true, false, false]);
    }

    #[test]
    fn only_a_pending_pod_that_its_controller_can_move_is_replaceable() {
        let replaceable = |kind: &str, phase: &str| {
            let owner = json!([{"apiVersion": "apps/v1", "kind": kind, "name": "o", "uid": "2", "controller": true}]);
            let owned = |pod: &mut Value| {
                pod["metadata"]["ownerReferences"] = owner;
                pod["status"]["phase"] = phase.into();
            };
            bound_pod(owned).unwrap().replaceable
        };
        assert!(replaceable("ReplicaSet", "Pending"));
        assert!(!replaceable("ReplicaSet", "Running") && !replaceable("DaemonSet", "Pending"));
        assert!(!bound_pod(|_| ()).unwrap().replaceable);
    }
}
