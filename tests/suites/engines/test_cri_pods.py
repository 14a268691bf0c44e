"""Pods, through containerd's CRI."""

import json

import grpc
import pytest

from harness import OUT_OF_MEMORY, GiB, eventually
from harness.engines import Container
from harness.engines.checks import ANNOTATION, LIMIT, PROBE, assert_limited, replies


def total(cri, container):
    return replies(cri.exec_in(container, "workload", "context 0", "info"))[1]["total"]


def test_the_pause_container_gets_no_gpu_and_no_limiter(cri, host):
    pod = cri.pod(ANNOTATION)
    pid = json.loads(cri.call("PodSandboxStatus", pod_sandbox_id=pod.id, verbose=True).info["info"])["pid"]
    inside = host.call(["ls", "-A", f"/proc/{pid}/root/dev", f"/proc/{pid}/root/etc"]).stdout
    assert "null" in inside
    assert not any(word in inside for word in ("nvidia", "gpuslice", "ld.so.preload"))


def test_a_pods_containers_share_one_slice_that_lasts_as_long_as_the_pod(cri, host):
    pod = cri.pod(ANNOTATION)
    holder = pod.start(Container(), ["sh", "-c", f"sleep 1000000 | workload 'context 0' 'take alloc {GiB // 2}' -"])
    other = pod.start(Container())
    eventually(lambda: host.machine.used() > GiB * 3 // 4, "the first container holds its block")
    assert host.reserved() == LIMIT
    # Alone, this container would have room for the block.
    assert replies(cri.exec_in(other, "workload", "context 0", f"take alloc {GiB}"))[1]["error"] == OUT_OF_MEMORY

    for container in (holder, other):
        cri.call("RemoveContainer", container_id=container)
    assert host.reserved() == LIMIT
    assert_limited(cri.exec_in(pod.start(Container()), *PROBE))
    pod.remove()
    assert host.reserved() == 0


def test_a_named_container_has_a_slice_of_its_own(cri, host):
    pod = cri.pod({**ANNOTATION, "gpuslice.dev/memory.trainer": "3Gi"})
    assert total(cri, pod.start(Container(name="trainer"))) == 3 * GiB
    assert total(cri, pod.start(Container(name="sidecar"))) == LIMIT
    assert host.reserved() == LIMIT + 3 * GiB
    pod.remove()
    assert host.reserved() == 0


def test_a_variable_in_a_pod_adds_no_gpu_and_raises_no_limit(cri):
    greedy = {"GPUSLICE_MEMORY": "8g"}
    assert total(cri, cri.pod(ANNOTATION).start(Container(env=greedy))) == LIMIT
    nodes = cri.run(Container(env=greedy), "ls", "/dev").stdout
    assert "null" in nodes and "nvidia" not in nodes


@pytest.mark.parametrize("slip", ["gpuslice.io/compute", "gpuslice.dev.compute"])
def test_an_annotation_that_is_nearly_ours_reaches_the_shim_and_is_refused(cri, slip):
    with pytest.raises(grpc.RpcError, match=r"gpuslice\.dev/compute"):
        cri.pod({**ANNOTATION, slip: "25"})
