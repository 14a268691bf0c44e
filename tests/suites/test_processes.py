"""One budget for all that runs in a container, however its processes start and end."""

import shutil
import signal
from pathlib import Path

import pytest

from harness import BIN, REAL, SLACK, GiB, MiB, eventually, oci
from harness.common import unique_name

POD = {"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.sandbox-namespace": "default"}


def about(size):
    return pytest.approx(size, abs=SLACK)


def processes(machine, session):
    return machine.slice(session.id)["processes"]


@pytest.mark.parametrize(
    "wrapper", ["env -i", "env GPUSLICE_MEMORY=16Gi CUDA_DEVICE_MEMORY_LIMIT=16g LD_PRELOAD=", "setsid"]
)
def test_the_environment_cannot_change_the_limit(machine, wrapper):
    bundle = machine.bundle()
    bundle.spec["process"]["env"].append("GPUSLICE_MEMORY=2Gi")
    bundle.add_program(wrapper.split()[0])

    assert oci.is_held_to(bundle.start().spawn(wrapper), 2 * GiB)


def test_a_process_that_the_engine_adds_later_shares_the_budget(machine):
    bundle = machine.bundle(memory="3Gi")
    bundle.start().with_context().take(1 * GiB)

    added = bundle.exec("--env", "GPUSLICE_MEMORY=16Gi")

    assert oci.is_held_to(added, 3 * GiB)
    assert not added.can_take(1536 * MiB)


def test_two_users_who_are_not_root_share_the_budget(machine):
    bundle = machine.bundle(memory="3Gi")
    bundle.spec["process"]["user"] = {"uid": 1000, "gid": 1000}
    bundle.spec["process"]["capabilities"] = {}
    first = bundle.start().with_context()
    second = bundle.exec("--user", "2000:2000").with_context()

    block = first.take(1536 * MiB)
    assert not second.can_take(1536 * MiB)
    first.do("free", block)
    assert second.can_take(1536 * MiB)


def test_a_process_that_changes_its_user_keeps_the_limit(machine):
    tenant = machine.bundle(memory="2Gi").start()
    tenant.do("become", 1000)

    assert oci.is_held_to(tenant, 2 * GiB)


def test_a_process_killed_in_the_middle_of_an_allocation_leaves_its_memory_to_the_next_request(machine):
    survivor = machine.run(memory="3Gi").with_context()
    before = machine.charged(survivor)

    for _ in range(3 if REAL else 20):
        victim = survivor.spawn().with_context()
        victim.take(1536 * MiB)
        assert not survivor.can_take(2 * GiB)
        victim.do("start-churning", 2, 64 * MiB)
        victim.kill()
        survivor.do("free", survivor.take(2 * GiB))

    assert machine.charged(survivor) == about(before)


def test_nobody_waits_for_a_process_stopped_in_the_middle_of_an_allocation(machine):
    other = machine.run(memory="3Gi").with_context()
    stopped = other.spawn().with_context()
    stopped.do("start-churning", 2, 64 * MiB)

    for _ in range(20):
        stopped.signal(signal.SIGSTOP)
        other.do("free", other.take(1 * GiB))
        stopped.signal(signal.SIGCONT)
        stopped.do("status")

    stopped.do("stop-churning")
    assert machine.charged(other) == about(machine.used())


def test_a_program_that_takes_over_a_pid_starts_with_no_charge(machine):
    tenant = machine.run(memory="2Gi").with_context()
    before = machine.charged(tenant)
    tenant.take(1 * GiB)

    pid = tenant.do("status")["pid"]
    assert tenant.do("exec")["pid"] == pid

    assert tenant.with_context().can_take(1 * GiB)
    assert machine.charged(tenant) == about(before + 1 * GiB)


def test_a_reused_pid_inherits_no_charge(machine):
    if not Path("/proc/sys/kernel/ns_last_pid").exists():
        pytest.skip("needs a kernel on which a PID namespace can choose its next PID")
    bundle = machine.bundle(memory="3Gi")
    bundle.add_program("sh")
    for capabilities in bundle.spec["process"]["capabilities"].values():
        capabilities.append("CAP_SYS_ADMIN")
    parent = bundle.start()
    first = parent.spawn().with_context()
    first.take(2 * GiB)
    first.kill()

    # This counter is the container's own.
    bundle.call("exec", bundle.id, "sh", "-c", f"echo {first.pid - 1} > /proc/sys/kernel/ns_last_pid")
    second = parent.spawn().with_context()

    assert second.pid == first.pid
    assert second.can_take(2 * GiB)
    assert machine.charged(parent) == about(machine.used())


def test_two_containers_of_one_pod_that_are_both_pid_1_are_counted_apart(machine):
    pod = POD | {"io.kubernetes.cri.sandbox-id": unique_name(), "io.kubernetes.cri.sandbox-name": "pod"}
    containers = []
    for name in ("one", "two"):
        bundle = machine.bundle(memory="3Gi")
        bundle.spec["annotations"] |= pod | {"io.kubernetes.cri.container-name": name}
        containers.append(bundle.start().with_context())
    one, two = containers

    one.take(1536 * MiB)
    assert not two.can_take(1536 * MiB)
    (entry,) = machine.json("ps")
    used = {process["host_pid"]: process["memory_used_bytes"] for process in entry["processes"]}
    assert [process["container_pid"] for process in entry["processes"]] == [1, 1]
    assert used[one.host_pid()] - used[two.host_pid()] == about(1536 * MiB)


def test_each_container_pid_is_shown_with_its_own_host_pid_while_containers_start_together(machine):
    tenants = [machine.run(memory="2Gi") for _ in range(6)]
    children = [tenant.spawn() for tenant in tenants]
    for child in children:
        child.send("context", 0)
    assert [child.receive()["error"] for child in children] == [0] * 6

    for tenant, child in zip(tenants, children, strict=True):
        shown = [process for process in processes(machine, tenant) if process["memory_used_bytes"]]
        assert [(each["container_pid"], each["host_pid"]) for each in shown] == [
            (child.pid, tenant.host_pid(child.pid))
        ]


def test_forking_64_workers_while_threads_allocate_neither_hangs_nor_changes_the_charge(machine):
    tenant = machine.run(memory="2Gi").with_context()
    tenant.take(512 * MiB)
    before = machine.charged(tenant)
    assert before == about(machine.used())

    tenant.do("start-churning", 3, 16 * MiB)
    assert tenant.do("fork-many", 64)["succeeded"] == 64
    tenant.do("stop-churning")

    assert machine.charged(tenant) == about(before)


def test_a_forked_child_that_closes_every_descriptor_leaves_its_parents_charge(machine):
    parent = machine.run(memory="2Gi").with_context()
    parent.take(1 * GiB)
    before = machine.charged(parent)

    daemon = parent.fork()
    daemon.do("close-all")
    assert machine.charged(parent) == before
    daemon.end()

    assert machine.charged(parent) == before
    assert not parent.can_take(1 * GiB)


def test_a_daemon_that_closes_every_descriptor_before_it_uses_the_gpu_is_charged(machine):
    parent = machine.run(memory="3Gi")
    daemon = parent.fork()
    daemon.do("close-all")

    daemon.with_context().take(1536 * MiB)

    assert not parent.with_context().can_take(1536 * MiB)
    assert machine.charged(parent) == about(machine.used())


def test_200_processes_that_start_at_once_are_all_counted(machine):
    parent = machine.run(memory="2Gi")
    crowd = [parent.spawn() for _ in range(200)]

    for process in crowd:
        process.send("device", 0)
        process.send("take", "unmapped", 4 * MiB)
    assert [process.receive()["error"] for process in crowd for _ in range(2)] == [0] * 400

    assert sum(process["memory_used_bytes"] >= 4 * MiB for process in processes(machine, parent)) == 200
    assert machine.charged(parent) == 800 * MiB


def test_a_damaged_policy_gives_no_gpu_and_a_message(machine):
    tenant = machine.run(memory="2Gi")
    tenant.do("status")
    (policy,) = (machine.folder / machine.settings["state_dir"]).glob("slices/*/policy*")
    with policy.open("r+b") as file:
        file.write(b"\xa5" * policy.stat().st_size)

    assert tenant.attempt("context", 0)["error"] != 0

    assert "policy" in tenant.stderr
    assert machine.used() == 0


@pytest.mark.parametrize(
    "damage", [lambda file: file.write_bytes(b""), lambda file: file.chmod(0o600)], ids=["empty", "private"]
)
def test_a_limiter_that_would_not_load_never_gives_an_unlimited_gpu(machine, damage):
    machine.gpuslice("run", "--memory", "2Gi", "--", "true")
    (limiter,) = (machine.folder / machine.settings["state_dir"]).glob("lib/libgpuslice*.so")
    damage(limiter)
    bundle = machine.bundle(memory="2Gi")
    bundle.spec["process"]["user"] = {"uid": 1000, "gid": 1000}

    # The executables carry the limiter, so they mend the file.
    assert oci.is_held_to(bundle.start(), 2 * GiB)


def test_containers_run_on_limited_and_listed_after_the_executables_are_replaced(machine):
    installed = machine.folder / "installed"

    def install():
        shutil.rmtree(installed, ignore_errors=True)
        installed.mkdir()
        for name in ("gpuslice", "gpuslice-runtime", "gpuslice-hook"):
            shutil.copy(BIN / name, installed)

    def bundle():
        made = machine.bundle(memory="3Gi")
        made.runtime = installed / "gpuslice-runtime"
        return made

    install()
    old_bundle = bundle()
    old = old_bundle.start().with_context()
    old.take(1536 * MiB)

    # As if it were an older release's, which the new one then takes away.
    (limiter,) = (machine.folder / machine.settings["state_dir"]).glob("lib/libgpuslice-*.so")
    older = limiter.rename(limiter.with_name("libgpuslice-older.so"))
    install()
    new = bundle().start()
    assert not older.exists()

    assert oci.is_held_to(new, 3 * GiB)
    assert not old_bundle.exec().with_context().can_take(1536 * MiB)
    assert {entry["id"] for entry in machine.json("ps")} == {old.id, new.id}
    assert old.end() == 0
    eventually(lambda: [entry["id"] for entry in machine.json("ps")] == [new.id], "the old slice is released")
