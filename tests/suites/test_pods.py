"""A pod's annotation is the pod's budget. The bundles carry what containerd's CRI plugin or CRI-O would write."""

import pytest

from harness import GiB, MiB, oci, toolkit
from harness.pods import CONTAINERD, CRI_O, Pod, reserved, seen

simulated = pytest.mark.simulated("it needs two cards of known sizes")


@pytest.mark.parametrize("dialect", [CONTAINERD, CRI_O], ids=["containerd", "cri-o"])
def test_a_pods_containers_share_one_slice_that_lasts_as_long_as_its_sandbox(machine, dialect):
    pod = Pod(machine, {"memory": "3Gi"}, dialect)
    sandbox = pod.sandbox().start()
    assert reserved(machine) == 3 * GiB
    pod.container("init").run()
    assert reserved(machine) == 3 * GiB

    app, sidecar = (pod.container(name).start().with_context() for name in ("app", "sidecar"))
    app.take(1536 * MiB)
    assert not sidecar.can_take(1536 * MiB)
    app.end()
    assert sidecar.can_take(1536 * MiB)
    assert seen(restarted := pod.container("app").start()) == [3 * GiB]

    entry = machine.json("inspect", "team/train/app")
    assert (entry["id"], entry["pod"]["namespace"], entry["pod"]["name"]) == (pod.id, "team", "train")
    assert [container["name"] for container in entry["containers"]] == ["sidecar", "app"]
    assert reserved(machine) == 3 * GiB
    assert [each.end() for each in (sidecar, restarted, sandbox)] == [0, 0, 0]
    assert oci.leftovers(machine) == []


def test_the_pause_container_gets_no_gpu_and_no_limiter(machine):
    sandbox = Pod(machine, {"memory": "2Gi"}).sandbox()
    sandbox.add_program("ls")

    listing = sandbox.run("ls", "/dev", "/etc").stdout

    assert "nvidia" not in listing and "gpuslice" not in listing and "ld.so" not in listing


def test_a_named_container_gets_a_slice_of_its_own(machine):
    pod = Pod(machine, {"memory": "2Gi", "memory.app": "3Gi"})
    pod.sandbox().start()
    assert reserved(machine) == 5 * GiB

    app, sidecar = pod.container("app").start(), pod.container("sidecar").start()

    assert (seen(app), seen(sidecar), reserved(machine)) == ([3 * GiB], [2 * GiB], 5 * GiB)
    assert [line.split()[0] for line in machine.gpuslice("ps").stdout.splitlines()[1:]] == [
        "team/train",
        "team/train/app",
    ]


def test_a_container_that_no_annotation_names_is_left_alone(machine):
    pod = Pod(machine, {"memory.app": "2Gi"})
    pod.sandbox().start()
    sidecar = pod.container("sidecar", GPUSLICE_MEMORY="2Gi", NVIDIA_VISIBLE_DEVICES=0)

    sidecar.run()

    assert oci.edited(sidecar) == sidecar.spec


@simulated
def test_a_sandbox_whose_slices_do_not_all_fit_reserves_none(machine):
    holder = machine.run(memory="8Gi", devices=0).with_context()
    sandbox = Pod(machine, {"memory.one": "14Gi", "memory.two": "14Gi"}).sandbox()

    assert "no GPU has 14 GiB free" in sandbox.run(check=False).stderr
    assert (holder.end(), oci.leftovers(machine)) == (0, [])


def test_variables_tighten_one_container_and_raise_nothing(machine):
    pod = Pod(machine, {"memory": "3Gi", "compute": 50})
    pod.sandbox().start()
    greedy = {"MEMORY": "9Gi", "COMPUTE": 90, "DEVICES": "all", "COUNT": 2, "WEIGHT": 1000, "PRIORITY": "high"}

    raised = pod.container("a", NVIDIA_VISIBLE_DEVICES="0,1", **{f"GPUSLICE_{k}": v for k, v in greedy.items()}).start()
    lowered = pod.container("b", GPUSLICE_MEMORY="1Gi", GPUSLICE_COMPUTE=10).start()

    entry = machine.slice(pod.id)
    assert (seen(raised), seen(lowered)) == ([3 * GiB], [1 * GiB])
    assert [container["gpus"][0]["compute_limit_percent"] for container in entry["containers"]] == [50, 10]
    assert (entry["weight"], entry["priority"], reserved(machine)) == (100, "normal", 3 * GiB)


def test_a_later_edit_of_the_annotations_raises_nothing(machine):
    pod = Pod(machine, {"memory": "2Gi"})
    pod.sandbox().start()

    pod.request = {"memory": "8Gi", "memory.new": "8Gi"}

    assert seen(pod.container("app").start()) == [2 * GiB]
    assert "when it was created" in pod.container("new").run(check=False).stderr


@simulated
@pytest.mark.parametrize("variables", [{}, {"GPUSLICE_MEMORY": "8Gi"}])
def test_a_container_with_a_card_stays_in_its_pods_slice_after_the_annotation_is_removed(machine, variables):
    pod = Pod(machine, {"memory": "2Gi"})
    pod.sandbox().start()
    pod.request = {}
    app = pod.container("app", **variables)
    oci.grant_nodes(machine, app, 0)

    assert (seen(app.start()), reserved(machine)) == ([2 * GiB], 2 * GiB)


@simulated
def test_a_sandbox_whose_slices_never_fit_together_does_not_wait(machine):
    sandbox = Pod(machine, {"memory.one": "20Gi", "memory.two": "20Gi", "wait": "1h"}).sandbox()

    assert "even on an empty host" in sandbox.run(check=False).stderr


@simulated
def test_of_the_limits_that_other_tools_variables_set_the_least_holds(machine):
    aliyun = {"ALIYUN_COM_GPU_MEM_CONTAINER": 2, "ALIYUN_COM_GPU_MEM_DEV": 16}
    app = Pod(machine, {}).container("app", CUDA_DEVICE_MEMORY_LIMIT="15g", **aliyun)
    oci.grant_nodes(machine, app, 0)

    assert (seen(app.start()), reserved(machine)) == ([2 * GiB], 2 * GiB)


@simulated
def test_the_slice_follows_the_card_that_the_device_plugin_chose(machine):
    pod = Pod(machine, {"memory": "2Gi"})
    pod.sandbox().start()
    pod.container("init").run()
    assert oci.limits(machine) == [{0: 2 * GiB}]
    app, other = pod.container("app"), pod.container("other")
    oci.grant_nodes(machine, app, 1)
    oci.grant_nodes(machine, other, 0)

    assert app.start().with_context().can_take(1 * GiB)

    assert oci.limits(machine) == [{1: 2 * GiB}]
    assert "a slice of its own" in other.run(check=False).stderr


@simulated
def test_a_privileged_container_gets_only_its_pods_card(machine):
    pod = Pod(machine, {"memory": "2Gi"})
    pod.sandbox().start()
    app = pod.container("app")
    oci.grant_nodes(machine, app, 0, 1)
    app.spec["linux"]["resources"]["devices"] = [{"allow": True, "access": "rwm"}]

    assert (seen(app.start()), reserved(machine)) == ([2 * GiB], 2 * GiB)


@simulated
def test_nvidias_runtime_cannot_be_told_to_add_a_card_to_the_pods_slice(machine):
    toolkit.install(machine)
    pod = Pod(machine, {"memory": "2Gi"})
    pod.sandbox().start()

    assert "a variable cannot add one" in pod.container("app", NVIDIA_VISIBLE_DEVICES="0,1").run(check=False).stderr
    assert reserved(machine) == 2 * GiB


@simulated
@pytest.mark.parametrize(("ours", "limit"), [("8Gi", 3 * GiB), ("2Gi", 2 * GiB)])
def test_hamis_variables_limit_a_granted_card_and_ours_only_lower_that(machine, ours, limit):
    app = Pod(machine, {}).container("app", CUDA_DEVICE_MEMORY_LIMIT_0="3072m", GPUSLICE_MEMORY=ours)
    oci.grant_nodes(machine, app, 1)

    assert seen(app.start()) == [limit]
    assert oci.limits(machine) == [{1: limit}]
