"""A request arrives as flags, annotations or variables, ours or another tool's. A bad one starts nothing."""

import pytest

from harness import GiB, MiB, oci

simulated = pytest.mark.simulated("it needs cards of known sizes")


def total_seen(workload):
    return workload.with_context().do("info")["total"]


def test_an_annotation_beats_a_variable_and_ours_beat_other_tools(machine):
    bundle = machine.bundle(memory="2Gi")
    oci.set_variables(bundle, GPUSLICE_MEMORY="3g", GPUSLICE_COMPUTE="40%", CUDA_DEVICE_SM_LIMIT=10, GPUSLICE_WEIGHT=7)

    assert total_seen(bundle.start()) == 2 * GiB
    entry = machine.slice(bundle.id)
    assert (entry["gpus"][0]["compute_limit_percent"], entry["weight"]) == (40, 7)


def test_of_two_variables_with_one_name_the_last_counts(machine):
    bundle = machine.bundle()
    oci.set_variables(bundle, GPUSLICE_MEMORY="3g")
    oci.set_variables(bundle, GPUSLICE_MEMORY=" 1.5 GB ")

    assert total_seen(bundle.start()) == 1536 * MiB


@pytest.mark.parametrize("key", ["compute=25", "weight=300", "priority=low"])
def test_a_request_with_no_memory_gets_a_gpu_and_reserves_none(machine, key):
    tenant = machine.run(**dict([key.split("=")])).with_context()

    assert tenant.can_take(1 * GiB)
    assert [gpu["memory_limit_bytes"] for gpu in machine.slice(tenant.id)["gpus"]] == [None]
    assert not any(card["memory_reserved_bytes"] for card in machine.json("gpus"))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("memory", "3000", ["gpuslice.dev/memory=3000", "3000Mi"]),
        ("memory", "1,5Gi", ["gpuslice.dev/memory=1,5Gi", "point"]),
        ("memory", "9Ti", ["memory=9Ti", "or less"]),
        ("memory", "64Mi", ["memory=64Mi", "context"]),
        ("compute", "0.25", ["gpuslice.dev/compute=0.25", "25"]),
        ("memroy", "4Gi", ["gpuslice.dev/memroy=4Gi", "memory"]),
        ("memory.app", "4Gi", ["app", "no pod"]),
        ("devices", "77", ["77", "GPU-"]),
        ("priority", "\x1b[2J\nhigh", ["\\u{1b}[2J\\nhigh"]),
    ],
)
def test_a_bad_request_reaches_the_engines_log_and_changes_nothing(machine, key, value, words):
    bundle = machine.bundle(**{key: value})

    result = bundle.run(check=False)

    assert result.returncode != 0
    assert [word for word in words if word not in oci.logged_errors(bundle)] == []
    assert oci.edited(bundle) == bundle.spec
    assert oci.leftovers(machine) == []


def test_a_limit_that_holds_no_context_is_refused_with_the_least_that_does(machine):
    assert "write 576 MiB or more" in machine.refusal(memory="512Mi")

    assert machine.run(memory="576Mi").with_context().can_take(16 * MiB)


def test_a_bad_flag_or_variable_is_named_as_it_was_typed(machine):
    assert machine.refusal(memory="0").startswith("gpuslice: --memory=0: ")
    assert machine.refusal(env={"GPUSLICE_MEMORY": ""}).startswith("gpuslice: GPUSLICE_MEMORY=: ")
    assert "GPUSLICE_LOG_LEVEL=loud" in machine.refusal(memory="1Gi", env={"GPUSLICE_LOG_LEVEL": "loud"})


@pytest.mark.simulated("it needs another driver")
@pytest.mark.parametrize("version", ["525.85.12", "620.10"])
def test_a_driver_outside_the_checked_branches_is_refused_until_the_config_allows_it(new_machine, version):
    machine = new_machine("--driver-version", version)
    assert version in machine.refusal(memory="2Gi")

    machine.configure(allow_unchecked_driver=True)
    assert machine.gpuslice("run", "--memory", "2Gi", "--", "echo", "ran").stdout == "ran\n"


def test_a_containers_variables_set_its_limiters_log(machine):
    bundle = machine.bundle(memory="1Gi")
    oci.set_variables(bundle, GPUSLICE_LOG_FILE="/tmp/limiter.log")
    logged = bundle.start().with_context()
    silent = machine.run(memory="1Gi", env={"GPUSLICE_LOG_LEVEL": "off"}).with_context()

    assert not logged.can_take(2 * GiB)
    assert not silent.can_take(2 * GiB)
    assert "refused 2 GiB" in (bundle.rootfs / "tmp/limiter.log").read_text()
    assert (logged.stderr, silent.stderr) == ("", "")


@simulated
@pytest.mark.parametrize(
    ("variables", "annotations", "expected"),
    [
        ({"CUDA_DEVICE_MEMORY_LIMIT": "3000m"}, {}, {0: 3000 * MiB}),
        ({"CUDA_DEVICE_MEMORY_LIMIT_0": 2 * GiB, "NVIDIA_VISIBLE_DEVICES": 1}, {}, {1: 2 * GiB}),
        (
            {"CUDA_DEVICE_MEMORY_LIMIT_0": "2g", "CUDA_DEVICE_MEMORY_LIMIT_1": "3g", "NVIDIA_VISIBLE_DEVICES": "1,0"},
            {},
            {1: 2 * GiB, 0: 3 * GiB},
        ),
        ({"GPU_PORTION": "0.25", "NVIDIA_VISIBLE_DEVICES": 1}, {}, {1: 6 * GiB}),
        ({"GPU_PORTION": "0.25"}, {"gpu-memory": "3000"}, {0: 3000 * MiB}),
        ({}, {"gpu-fraction": "0.5"}, {0: 8 * GiB}),
        (
            {"ALIYUN_COM_GPU_MEM_IDX": 1, "ALIYUN_COM_GPU_MEM_CONTAINER": 3, "ALIYUN_COM_GPU_MEM_DEV": 24},
            {},
            {1: 3 * GiB},
        ),
    ],
    ids=["hami", "hami-bytes", "hami-two-cards", "kai-portion", "kai-memory", "kai-fraction", "aliyun"],
)
def test_other_tools_requests_keep_their_meaning(machine, variables, annotations, expected):
    bundle = machine.bundle()
    bundle.spec["annotations"] |= annotations
    oci.set_variables(bundle, **variables)

    seen = {device["uuid"]: device["total"] for device in bundle.start().do("devices")["devices"]}

    assert seen == {machine.cards[index].uuid: limit for index, limit in expected.items()}


@pytest.mark.parametrize("loaded_by", ["ld.so.preload", "LD_PRELOAD"])
def test_hamis_own_limiter_is_not_loaded_beside_ours(machine, loaded_by):
    bundle = machine.bundle()
    bundle.add_program("cat")
    # Any library will do in its place: the test only looks whether it is mapped.
    bundle.add_file(next(bundle.rootfs.rglob("libm.so.6")), "/usr/local/vgpu/libvgpu.so")
    oci.set_variables(bundle, CUDA_DEVICE_MEMORY_LIMIT_0="2048m")
    if loaded_by == "LD_PRELOAD":
        oci.set_variables(bundle, LD_PRELOAD="/usr/local/vgpu/libvgpu.so")
    else:
        (machine.folder / "hami.preload").write_text("/usr/local/vgpu/libvgpu.so\n")
        oci.bind(bundle, machine.folder / "hami.preload", "/etc/ld.so.preload", "ro")

    maps = bundle.run("cat", "/proc/self/maps").stdout

    assert "libgpuslice.so" in maps
    assert "libvgpu" not in maps
