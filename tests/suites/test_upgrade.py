"""Containers that the last release started run on under this build, with the limiter that they started with."""

import json
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from harness import BIN, TIMEOUT, WORKLOAD, GiB, MiB, Session, eventually, oci
from harness.common import unique_name
from harness.daemon import Daemon
from harness.engines.tools import CHECKOUT
from harness.machine import flags
from harness.shares import SETTLE_SECONDS, shares

pytestmark = pytest.mark.simulated("a real card keeps no account of each process's time")

LAST_RELEASE = CHECKOUT / "target/last-release"

# In points of the card's time. It is wide, since the old limiter is as it is. A cap that did not hold, or did not
# change, would be out by 20 or more.
MARGIN = 10


@pytest.fixture
def machine(new_machine):
    return new_machine("--cards", "16Gi")


@pytest.fixture
def installed(machine):
    """The folder of the host's executables. Until `upgrade`, they are the last release's."""
    if not LAST_RELEASE.exists():
        pytest.skip("needs `make last-release`, in a checkout with its history")
    return shutil.copytree(LAST_RELEASE, machine.folder / "installed")


def upgrade(installed):
    """As a package does it. The hooks that running containers name are the new ones from here on."""
    for executable in list(installed.iterdir()):
        os.replace(shutil.copy(BIN / executable.name, installed / "new"), executable)


@dataclass
class Tenant:
    """A slice, the workload in it, and the way in which its engine would stop it."""

    id: str
    workload: Session
    stop: Callable[[], None]


def start(installed, bundle):
    bundle.runtime = installed / "gpuslice-runtime"
    return as_tenant(bundle)


def as_tenant(bundle):
    workload = bundle.start()

    def stop():
        bundle.call("kill", bundle.id, "KILL")
        workload.process.wait(TIMEOUT)

    return Tenant(bundle.id, workload, stop)


def by_the_shim(machine, installed, **request):
    return start(installed, machine.bundle(**request))


def pod_container(machine, path, **request):
    """Its pod has the sandbox's ID as its own, as under containerd."""
    _, pod, container = path.split("/")
    bundle = machine.pod_container(path, **request)
    bundle.spec["annotations"]["io.kubernetes.cri.sandbox-id"] = pod
    if container == "POD":
        bundle.id = pod
        bundle.spec["annotations"]["io.kubernetes.cri.container-type"] = "sandbox"
    return bundle


def in_a_pod(machine, installed, **request):
    pod = unique_name()
    sandbox, app = (
        start(installed, pod_container(machine, f"team/{pod}/{name}", **request)) for name in ("POD", "app")
    )
    return Tenant(pod, app.workload, lambda: (app.stop(), sandbox.stop()))


def by_the_hook_alone(machine, installed, **request):
    bundle = machine.bundle(**request)
    oci.grant_nodes(machine, bundle, 0)
    oci.without_shim(machine, bundle)
    for (hook,) in bundle.spec["hooks"].values():
        hook["path"] = str(installed / "gpuslice-hook")
    return as_tenant(bundle)


def by_gpuslice_run(machine, installed, **request):
    name = unique_name()
    workload = machine.start([installed / "gpuslice", "run", "--name", name, *flags(request), WORKLOAD], name=name)
    workload.do("status")
    return Tenant(name, workload, lambda: (workload.process.terminate(), workload.process.wait(TIMEOUT)))


WAYS = [by_the_shim, in_a_pod, by_the_hook_alone, by_gpuslice_run]


def limits(machine, tenant):
    (gpu,) = machine.slice(tenant.id)["gpus"]
    return gpu["memory_limit_bytes"], gpu["compute_limit_percent"]


def assert_shares(machine, *expected):
    """Each pair is a tenant, and its mean share of the card in percent."""
    time.sleep(SETTLE_SECONDS)
    seen = shares(machine, [tenant.workload for tenant, _ in expected])
    assert seen == pytest.approx([share for _, share in expected], abs=MARGIN)


@pytest.mark.parametrize("way", WAYS)
def test_an_old_container_stays_limited_and_listed_and_its_memory_can_be_changed(machine, installed, way):
    old = way(machine, installed, memory="4Gi", compute=20)
    block = old.workload.with_context().take(2 * GiB)
    old.workload.do("write", block, 7)

    upgrade(installed)
    new = by_the_shim(machine, installed, memory="8Gi")

    assert oci.is_held_to(new.workload, 8 * GiB)
    assert not old.workload.can_take(2 * GiB)
    assert limits(machine, old) == (4 * GiB, 20)
    assert 2 * GiB < machine.charged(old) < 3 * GiB
    assert "GPU 0 has" in machine.refusal(memory="5Gi"), "the old reservation counts"

    machine.gpuslice("update", old.id, "--memory", "6Gi")
    grown = old.workload.take(2 * GiB)
    assert not old.workload.can_take(2 * GiB)
    old.workload.do("free", grown)
    machine.gpuslice("update", old.id, "--memory", "3Gi")
    assert not old.workload.can_take(1 * GiB)
    assert old.workload.spawn().do("devices")["devices"][0]["total"] == 3 * GiB
    assert limits(machine, old) == (3 * GiB, 20)
    assert old.workload.do("read", block)["byte"] == 7


@pytest.mark.parametrize("way", WAYS)
def test_an_old_container_keeps_its_cap_beside_a_new_one_and_the_cap_can_be_changed(machine, installed, way):
    old = way(machine, installed, memory="4Gi", compute=20)
    old.workload.with_context().busy()

    upgrade(installed)
    new = by_the_shim(machine, installed, memory="4Gi", compute=30)
    new.workload.with_context().busy()

    assert_shares(machine, (old, 20), (new, 30))
    machine.gpuslice("update", old.id, "--compute", 50)
    assert_shares(machine, (old, 50), (new, 30))


def test_an_old_container_with_only_a_cap_keeps_it_takes_no_reservation_and_can_be_given_memory(machine, installed):
    old = by_the_shim(machine, installed, compute=50)
    old.workload.with_context().busy().take(2 * GiB)

    upgrade(installed)
    new = by_the_shim(machine, installed, memory="8Gi")

    assert limits(machine, old)[1] == 50
    assert not old.workload.can_take(8 * GiB)
    assert new.workload.with_context().can_take(7 * GiB)
    assert_shares(machine, (old, 50))

    machine.gpuslice("update", old.id, "--memory", "4Gi", "--compute", 20)
    assert limits(machine, old) == (4 * GiB, 20)
    assert [old.workload.can_take(1 * GiB) for _ in range(2)] == [True, False]
    assert_shares(machine, (old, 20))


def test_an_old_container_is_refused_a_lower_reserve_and_a_suspension_by_name(machine, installed):
    old = by_the_shim(machine, installed, memory="4Gi")

    upgrade(installed)

    for command in (["update", old.id, "--reserve", 0], ["suspend", old.id]):
        result = machine.gpuslice(*command, check=False)
        assert result.returncode == 1 and "limiter of an earlier release" in result.stderr
    assert oci.is_held_to(old.workload, 4 * GiB) and not machine.daemons()


def test_what_an_old_container_with_no_memory_holds_is_not_lent(machine, installed):
    old = by_the_shim(machine, installed, compute=50)
    old.workload.with_context().take(10 * GiB)

    upgrade(installed)
    new = by_the_shim(machine, installed, compute=50).workload.with_context()

    assert "no GPU has 8 GiB free" in machine.refusal(memory="8Gi", reserve=0)
    assert [new.can_take(size * GiB) for size in (6, 2)] == [False, True]
    assert old.workload.can_take(1 * GiB)


def test_the_cap_of_an_old_slice_can_be_changed_even_if_its_memory_would_no_longer_be_granted(machine, installed):
    old = by_the_shim(machine, installed, memory="512Mi", compute=20)

    upgrade(installed)
    machine.gpuslice("update", old.id, "--compute", 50)

    assert limits(machine, old) == (512 * MiB, 50)


def test_a_process_that_the_new_shim_adds_to_an_old_container_shares_its_limit(machine, installed):
    bundle = machine.bundle(memory="4Gi")
    start(installed, bundle).workload.with_context().take(2 * GiB)

    upgrade(installed)
    added = bundle.exec()

    assert oci.is_held_to(added, 4 * GiB)
    assert not added.can_take(2 * GiB)


def test_a_container_that_joins_an_old_pod_shares_its_limit_with_the_old_limiter(machine, installed):
    old = in_a_pod(machine, installed, memory="4Gi")
    block = old.workload.with_context().take(2 * GiB)

    upgrade(installed)
    sidecar = start(installed, pod_container(machine, f"team/{old.id}/sidecar", memory="4Gi")).workload.with_context()

    (entry,) = machine.json("ps")
    assert entry["id"] == old.id
    assert [each["limiter_features"] for each in entry["containers"]] == [[], ["marked-ioctl", "shared-meter", "swap"]]
    assert not sidecar.can_take(2 * GiB)
    old.workload.do("free", block)
    sidecar.take(2 * GiB)
    assert not old.workload.can_take(2 * GiB)


def test_the_new_guard_kills_an_offender_in_an_old_container_and_spares_its_sibling(machine, installed):
    old = by_the_shim(machine, installed, memory="2Gi")
    old.workload.with_context()
    rogue = old.workload.spawn()
    rogue.do("deepbind")
    rogue.with_context()
    pid = old.workload.host_pid(rogue.pid)

    upgrade(installed)
    Daemon(machine, "--guard", "kill")
    rogue.send("take", "alloc", 3 * GiB)

    def kills():
        return [(event["id"], event["host_pid"]) for event in machine.json_lines("events") if event["kind"] == "killed"]

    assert eventually(kills, "the guard acts") == [(old.id, pid)]
    assert old.workload.can_take(512 * MiB)


def test_old_containers_are_stopped_and_released_and_their_events_still_read(machine, installed):
    tenants = [way(machine, installed, memory="3Gi", compute=20) for way in WAYS]
    tenants.append(by_the_shim(machine, installed, compute=10))
    first = tenants[0]
    assert not first.workload.with_context().can_take(3 * GiB)
    machine.call([installed / "gpuslice", "update", first.id, "--memory", "2Gi"])
    machine.call([installed / "gpuslice", "run", "--memory", "400Gi", "true"], check=False)
    stored = machine.call([installed / "gpuslice", "events", "--json"]).stdout.splitlines()
    stored = [json.loads(line) for line in stored]
    assert {event["kind"] for event in stored} == {"placed", "out_of_memory", "changed", "refused"}

    upgrade(installed)
    assert {entry["id"] for entry in machine.json("ps")} == {tenant.id for tenant in tenants}
    for tenant in tenants:
        tenant.stop()

    eventually(lambda: not oci.leftovers(machine), "nothing is left")
    events = machine.json_lines("events")
    # A later release may add fields.
    assert [{key: event[key] for key in old} for event, old in zip(events, stored, strict=False)] == stored
    released = [event["id"] for event in events if event["kind"] == "released"]
    assert sorted(released) == sorted(tenant.id for tenant in tenants)
    assert oci.is_held_to(by_the_shim(machine, installed, memory="16Gi", compute=90).workload, 16 * GiB)
