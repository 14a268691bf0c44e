"""Pods as HAMi and KAI make them get what those schedulers meant, by their own arithmetic."""

import pytest

from harness import GiB, MiB, oci, toolkit
from harness.pods import Pod, reserved, seen

pytestmark = pytest.mark.simulated("it needs cards of known sizes")

# NVML's total for card 0, by which both schedulers count.
TOTAL = 16 * 1024 + 480
KAIS = "nvidia.com/container.app.gpu-memory"


@pytest.fixture
def machine(new_machine):
    machine = new_machine("--reserved", "480Mi")
    toolkit.install(machine, kind=toolkit.OPERATORS_KIND)
    return machine


def granted(pod, annotations=None, **variables):
    """The container to which the scheduler gave card 0."""
    app = pod.container("app", NVIDIA_VISIBLE_DEVICES=pod.machine.cards[0].uuid, **variables)
    app.spec["annotations"] |= annotations or {}
    return app


def hamis(machine, mib, pod=None):
    return granted(pod or Pod(machine, {}), CUDA_DEVICE_MEMORY_LIMIT_0=f"{mib}m", CUDA_DEVICE_SM_LIMIT=0)


@pytest.mark.parametrize(
    ("asked", "got"),
    [([TOTAL], [16384]), ([TOTAL // 2] * 2, [8432, 7952]), ([3000, 13500], [3000, 13384]), ([3000], [3000])],
)
def test_what_hami_fits_on_a_card_starts_and_the_last_goes_without_what_the_driver_keeps(machine, asked, got):
    apps = [toolkit.create(machine, hamis(machine, mib)).with_context() for mib in asked]

    assert [seen(app) for app in apps] == [[mib * MiB] for mib in got]
    assert all(app.can_take((mib - 1024) * MiB) for app, mib in zip(apps, got, strict=True))


def test_more_than_hami_could_have_fitted_is_refused(machine):
    assert "is more than GPU 0 has" in hamis(machine, TOTAL + 1).run(check=False).stderr
    hamis(machine, TOTAL // 2).start()

    assert "no GPU has" in hamis(machine, TOTAL // 2 + 1).run(check=False).stderr


def test_our_own_request_never_gets_less_than_it_names(machine):
    assert "is more than GPU 0 has" in machine.bundle(memory=f"{TOTAL}Mi", devices=0).run(check=False).stderr


@pytest.mark.parametrize("key", ["priority", "priority.app"])
def test_a_hami_pod_with_only_a_priority_added_reserves_its_memory(machine, key):
    pod = Pod(machine, {key: "high"})
    pod.sandbox().start()

    assert seen(toolkit.create(machine, hamis(machine, 3000, pod))) == [3000 * MiB]
    toolkit.create(machine, sidecar := pod.container("sidecar"))

    assert [entry["priority"] for entry in machine.json("ps")] == ["high"]
    assert (reserved(machine), oci.edited(sidecar)["linux"].get("devices")) == (3000 * MiB, None)


def test_a_pods_priority_holds_for_a_whole_card_that_the_device_plugin_grants(machine):
    toolkit.create(machine, granted(Pod(machine, {"priority": "low"})))

    assert [entry["priority"] for entry in machine.json("ps")] == ["low"]


@pytest.mark.parametrize(
    ("annotations", "variables", "limit"),
    [
        ({"gpu-memory": "4000"}, {"GPU_PORTION": "0.24"}, 4000 * MiB),
        ({"gpu-fraction": ".5"}, {"GPU_PORTION": "0.50"}, 8 * GiB),
        ({}, {"GPU_PORTION": "0.25"}, 4 * GiB),
        ({f"{KAIS}.limit": "4000Mi"}, {"GPU_PORTION": "0.24"}, 4000 * MiB),
        ({f"{KAIS}.request": "3Gi", "nvidia.com/container.other.gpu-memory.request": "1Gi"}, {}, 3 * GiB),
        ({}, {"NVIDIA_GPU_MEMORY_LIMIT": 4000, "NVIDIA_GPU_MEMORY_REQUEST": 4000, "GPU_PORTION": "0.24"}, 4000 * MiB),
        ({}, {"NVIDIA_GPU_MEMORY_LIMIT": TOTAL}, 16 * GiB),
    ],
)
def test_kais_request_is_the_limit(machine, annotations, variables, limit):
    app = granted(Pod(machine, {}), annotations, **variables)

    assert (seen(toolkit.create(machine, app)), reserved(machine)) == ([limit], limit)


def test_kais_request_below_its_limit_is_all_that_is_reserved(machine):
    app = granted(Pod(machine, {}), {f"{KAIS}.request": "1Gi", f"{KAIS}.limit": "3Gi"}, NVIDIA_GPU_MEMORY_LIMIT=3072)

    assert (seen(toolkit.create(machine, app)), reserved(machine)) == ([3 * GiB], 1 * GiB)


@pytest.mark.parametrize(
    "annotations",
    [
        {"gpu-memory": "4000"},
        {f"{KAIS}.limit": "4Gi"},
        {"gpuslice.dev/priority": "low"},
        {"gpuslice.dev/memory.app": "4g"},
    ],
)
def test_a_sidecar_from_a_cuda_image_gets_no_slice_and_no_card(machine, annotations):
    sidecar = Pod(machine, {}).container("sidecar", NVIDIA_VISIBLE_DEVICES="all")
    sidecar.spec["annotations"] |= annotations
    toolkit.create(machine, sidecar)

    assert (oci.limits(machine), toolkit.added(sidecar)) == ([], [])
