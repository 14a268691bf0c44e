use gpuslice_model::Result;
use gpuslice_model::application::{Grant, VISIBLE_DEVICES};
use gpuslice_model::request::Request;
use gpuslice_model::terms::Terms;
use gpuslice_model::testing::{names, request};
use serde_json::json;

use super::*;

const TOOLKIT: Via = Via::ShimBeforeToolkit(&toolkit::ACCEPTS_ALL);
const MEMORY: (&str, &str) = ("gpuslice.dev/memory", "4Gi");

fn spec(annotations: &[(&str, &str)], variables: &[(&str, &str)]) -> Spec {
    Spec { annotations: names(annotations), variables: names(variables), ..Spec::default() }
}

/// `container` is empty for the sandbox.
fn in_pod(mut spec: Spec, container: &str) -> Spec {
    spec.annotations.extend(names(&[
        ("io.kubernetes.cri.container-type", if container.is_empty() { "sandbox" } else { "container" }),
        ("io.kubernetes.cri.sandbox-id", "box"),
        ("io.kubernetes.cri.container-name", container),
    ]));
    spec
}

fn role_of(spec: &Spec, via: Via, default: &Request) -> Result<Role> {
    Role::read(spec, via, &Terms { default_request: default.clone(), ..Terms::default() }, || Ok(Vec::new()))
}

fn requests(spec: &Spec, via: Via) -> Vec<Request> {
    let role = role_of(spec, via, &Request::default()).unwrap();
    role.requests().iter().map(|wanted| Request { cap_only_when_shared: false, ..wanted.request.clone() }).collect()
}

#[test]
fn unknown_capabilities_and_null_lists_do_not_stop_the_reading() {
    let json =
        json!({"process": {"env": ["A=1", "odd", "A=2=3"], "capabilities": {"bounding": ["CAP_NEW"]}}, "mounts": null});
    assert_eq!(Spec::from_json(&json).unwrap().variables, names(&[("A", "2=3")]));
}

#[test]
fn an_annotation_beats_a_variable_and_ours_beat_other_tools() {
    let variables = [
        ("GPUSLICE_MEMORY", "not even read"),
        ("GPUSLICE_COMPUTE", "10"),
        ("CUDA_DEVICE_SM_LIMIT", "50"),
        ("CUDA_TASK_PRIORITY", "0"),
    ];
    assert_eq!(requests(&spec(&[MEMORY], &variables), Via::Shim), [request("memory=4Gi compute=10 priority=high")]);
}

#[test]
fn a_container_that_asks_for_nothing_needs_no_slice_whatever_its_gpus() {
    let spec = spec(&[], &[(VISIBLE_DEVICES, "MIG-1"), ("GPUSLICE_WAIT", "5s"), ("CUDA_TASK_PRIORITY", "1")]);
    assert_eq!(requests(&spec, TOOLKIT), []);
}

#[test]
fn the_default_request_is_only_for_containers_with_a_gpu() {
    let role = |visible| role_of(&spec(&[], &[(VISIBLE_DEVICES, visible)]), Via::Shim, &request("memory=1Gi"));
    assert_eq!(role("all"), Ok(Role::NoGpu));
    assert_eq!(role("0").unwrap().requests()[0].request, request("memory=1Gi"));
}

#[test]
fn a_rule_that_opens_every_card_is_a_grant_and_one_for_mknod_is_not() {
    let is_granted = |access| {
        let rule = json!({"allow": true, "type": "c", "major": 195, "access": access});
        let spec = Spec::from_json(&json!({"linux": {"resources": {"devices": [rule]}}})).unwrap();
        grant::is_any(&spec, Via::Shim, false)
    };
    assert_eq!(["rwm", "m"].map(is_granted), [true, false]);
}

#[test]
fn the_variable_grants_only_what_something_would_act_on() {
    let grant = |visible, via, in_pod| grant::read(&spec(&[], &[(VISIBLE_DEVICES, visible)]), via, in_pod).unwrap();
    let second = || request("devices=1").devices.unwrap();
    assert_eq!(grant("all", Via::Shim, false), Grant::Nothing);
    assert_eq!(grant("all", TOOLKIT, false), Grant::Unspecific);
    assert_eq!(grant("nvidia.com/gpu=1", Via::Shim, false), Grant::Given(second()));
    assert_eq!(grant("1", Via::HookAlone, false), Grant::Nothing);
    assert_eq!(grant("1", Via::Shim, true), Grant::Nothing);
    assert_eq!(grant("1", TOOLKIT, true), Grant::Claimed(second()));
}

#[test]
fn a_list_of_devices_is_read_as_the_toolkit_reads_it() {
    let grant = |visible| grant::read(&spec(&[], &[(VISIBLE_DEVICES, visible)]), TOOLKIT, false).unwrap();
    for visible in [" 1,", "1,1", "example.com/fpga=0,k8s.device-plugin.nvidia.com/gpu=1"] {
        assert_eq!(grant(visible), Grant::Given(request("devices=1").devices.unwrap()), "{visible}");
    }
    assert_eq!(["0,void", "none,0", "nvidia.com/imex-channel=0"].map(grant), [const { Grant::Nothing }; 3]);
    assert_eq!(grant("0,all"), Grant::Unspecific);
}

#[test]
fn a_pods_volume_named_like_a_gpu_grants_none() {
    let mounts = json!({"mounts": [
        {"destination": "/dev/nvidia0", "source": "/volumes/a"},
        {"destination": format!("{}/0", toolkit::GRANT_MOUNTS), "source": "/volumes/b"},
    ], "linux": {"devices": [{"path": "/dev/nvidia1", "type": "b", "major": 8, "minor": 0}]}});
    assert_eq!(grant::read(&Spec::from_json(&mounts).unwrap(), Via::Shim, true), Ok(Grant::Nothing));
}

#[test]
fn a_sandbox_needs_every_slice_of_its_pod_and_a_container_only_its_own() {
    let annotations = [MEMORY, ("gpuslice.dev/compute.app", "25")];
    let of = |container| requests(&in_pod(spec(&annotations, &[]), container), Via::Shim);
    assert_eq!(of(""), [request("memory=4Gi"), request("memory=4Gi compute=25")]);
    assert_eq!(of("app"), [request("memory=4Gi compute=25")]);
    assert_eq!(of("sidecar"), [request("memory=4Gi")]);
}

#[test]
fn a_pods_priority_beside_a_containers_own_slice_gives_the_others_no_gpu() {
    let annotations = [("gpuslice.dev/priority", "low"), ("gpuslice.dev/memory.app", "1Gi")];
    let of = |container| requests(&in_pod(spec(&annotations, &[]), container), Via::Shim);
    assert_eq!((of("app"), of("sidecar")), (vec![request("memory=1Gi priority=low")], vec![]));
}

#[test]
fn a_pods_variables_raise_nothing_and_choose_no_card() {
    let variables = [
        (VISIBLE_DEVICES, "0"),
        ("GPUSLICE_MEMORY", "2Gi"),
        ("GPUSLICE_DEVICES", "all"),
        ("GPUSLICE_WEIGHT", "1000"),
        ("GPUSLICE_PRIORITY", "high"),
    ];
    let spec = in_pod(spec(&[], &variables), "app");
    assert_eq!(requests(&spec, Via::Shim), []);
    assert_eq!(requests(&spec, TOOLKIT), [request("memory=2Gi weight=100 priority=normal")]);
}

#[test]
fn under_cri_o_a_tenant_cannot_pose_as_another_pod() {
    let mut spec = in_pod(spec(&[], &[]), "app");
    spec.annotations.extend(names(&[
        ("io.kubernetes.cri-o.ContainerType", "container"),
        ("io.kubernetes.cri-o.SandboxID", "its-own"),
        ("io.kubernetes.pod.namespace", "team"),
    ]));
    assert_eq!(pod::read(&spec.annotations).unwrap().sandbox_id, "its-own");
}

#[test]
fn a_podman_pod_is_not_a_kubernetes_pod() {
    let annotations = [("io.kubernetes.cri-o.ContainerType", "container"), ("io.kubernetes.cri-o.SandboxID", "p")];
    assert_eq!(pod::read(&names(&annotations)), None);
}
