"""No slip gives a GPU with no limit, and none stops a container that has nothing to do with GPUs."""

import pytest

from harness import GiB, oci

pytestmark = pytest.mark.simulated("it plays the engine's part with the simulated driver's nodes")


def container(machine, kind, variables=None, annotations=None):
    bundle = machine.pod_container("team/job/app") if kind == "pod" else machine.bundle()
    if kind == "hook":
        oci.without_shim(machine, bundle)
    oci.set_variables(bundle, **variables or {})
    bundle.spec["annotations"] |= annotations or {}
    return bundle


def with_nodes(machine, bundle):
    oci.grant_nodes(machine, bundle, 0)


def with_gpus_all(machine, bundle):
    hook = {"path": str(oci.script(machine.folder / "nvidia-container-runtime-hook", "exit 0"))}
    bundle.spec.setdefault("hooks", {})["prestart"] = [hook]
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES="all")


def with_a_rule(machine, bundle):
    bundle.spec["linux"]["resources"]["devices"].append({"allow": True, "type": "c", "major": 195, "access": "rwm"})


def make_privileged(machine, bundle):
    oci.grant_nodes(machine, bundle, 0, 1)
    bundle.spec["linux"]["resources"]["devices"] = [{"allow": True, "access": "rwm"}]


def refusal(machine, bundle):
    assert bundle.run(check=False).returncode != 0
    assert oci.leftovers(machine) == []
    return oci.logged_errors(bundle)


def assert_untouched(machine, bundle):
    before = machine.json("ps")
    bundle.start()
    assert (oci.edited(bundle), machine.json("ps")) == (bundle.spec, before)


KINDS = ["shim", "hook", "pod"]
SLIPS = [
    ({"GPUSLICE_MEM": "4g"}, {}, "write GPUSLICE_MEMORY"),
    ({"gpuslice_compute": "25"}, {}, "write GPUSLICE_COMPUTE"),
    ({"GPU_SLICE_MEMORY": "4g"}, {}, "write GPUSLICE_MEMORY"),
    ({}, {"gpuslice.io/memory": "4g"}, "write gpuslice.dev/memory"),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("variables", "annotations", "cure"), SLIPS)
def test_with_a_gpu_a_name_that_is_nearly_ours_is_refused_with_the_right_one(
    machine, kind, variables, annotations, cure
):
    bundle = container(machine, kind, variables, annotations)
    with_nodes(machine, bundle)

    assert cure in refusal(machine, bundle)


def test_a_slip_beside_a_sound_request_is_refused(machine):
    assert "write GPUSLICE_MEMORY" in machine.refusal(compute=25, env={"GPUSLICE_MEM": "4g"})
    assert "the nearest is memory" in refusal(machine, machine.bundle(mem="4g"))


def test_variables_that_are_rightly_there_are_not_refused(machine):
    names = ["TEST_BIN", "SERVICE_HOST", "PORT", "METRICS_SERVICE_PORT_METRICS", "METRICS_PORT_9410_TCP_ADDR"]
    env = {f"GPUSLICE_{name}": "1" for name in names} | {"GPUSLICE_LOG_LEVEL": "off", "GPU_SLICE_SIZE": "1g.5gb"}

    assert oci.is_held_to(machine.run(memory="2Gi", env=env), 2 * GiB)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("variables", "annotations"),
    [
        ({"CUDA_TASK_PRIORITY": "high"}, {}),
        ({}, {"gpu-memory": "16Gi"}),
        ({"GPU_PORTION": "half", "GPUSLICE_WAIT": "long", "GPUSLICE_MEM": "4g"}, {"gpuslice.io/memory": "4g"}),
        ({"NVIDIA_VISIBLE_DEVICES": "some"}, {}),
    ],
)
def test_a_container_with_no_request_and_no_gpu_is_passed_on_untouched(machine, kind, variables, annotations):
    machine.configure(default_request={"memory": "2Gi"}, max_request={"memory": "4Gi"})

    assert_untouched(machine, container(machine, kind, variables, annotations))


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_gpu_another_tools_limit_must_be_readable_and_its_priority_alone_need_not(machine, kind):
    limit = container(machine, kind, annotations={"gpu-memory": "16Gi"})
    priority = container(machine, kind, {"CUDA_TASK_PRIORITY": "high"})
    with_nodes(machine, limit)
    with_nodes(machine, priority)

    assert "gpu-memory=16Gi" in refusal(machine, limit)
    assert_untouched(machine, priority)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("grant", [with_nodes, with_gpus_all, with_a_rule])
def test_max_request_binds_a_container_that_gets_a_gpu_with_no_request(machine, kind, grant):
    machine.configure(max_request={"memory": "4Gi"})
    bundle = container(machine, kind)
    grant(machine, bundle)

    assert "max_request asks for a limit; write memory=4 GiB or less" in refusal(machine, bundle)


def test_max_request_bounds_the_cards_of_a_container_with_no_request(machine):
    machine.configure(max_request={"count": 1})
    both, one = machine.bundle(), machine.bundle()
    with_gpus_all(machine, both)
    with_nodes(machine, one)

    assert "count=2 is above this host's max_request" in refusal(machine, both)
    assert one.start().with_context().can_take(8 * GiB)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("table", ["default_request", "max_request"])
def test_a_privileged_container_with_no_request_is_passed_on_untouched(machine, kind, table):
    machine.run(memory="16Gi", devices=0).do("status")
    machine.configure(**{table: {"memory": "2Gi"}})
    bundle = container(machine, kind)
    make_privileged(machine, bundle)

    assert_untouched(machine, bundle)


def test_a_privileged_container_that_asks_gets_the_defaults_too(machine):
    machine.configure(default_request={"memory": "2Gi"})
    bundle = machine.bundle(devices=1)
    make_privileged(machine, bundle)

    assert oci.is_held_to(bundle.start(), 2 * GiB)
