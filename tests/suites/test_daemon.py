"""A slice with no shim starts the daemon, or is refused."""

import os
import signal
import time
from pathlib import Path

import pytest

from harness import BIN, TIMEOUT, GiB, eventually, oci
from harness.daemon import Daemon, bundle_without_shim, verdicts
from harness.engines import Host
from harness.systemd import Systemd

simulated = pytest.mark.simulated("how the daemon starts and ends does not depend on the card")


def start(machine):
    return bundle_without_shim(machine, memory="1Gi").start()


def is_killed_for_passing_its_limit(tenant):
    tenant.do("deepbind")
    tenant.with_context().send("take", "alloc", 1 * GiB)
    return tenant.process.wait(TIMEOUT) == 128 + signal.SIGKILL


def roles(machine):
    """The detached daemon's two processes, once it has exactly those."""

    def settled():
        found = machine.daemons()
        return sorted(found.values()) == ["serve", "supervise"] and {role: pid for pid, role in found.items()}

    return eventually(settled, "there is one supervisor and one serve")


def in_host(host, bundle, *wrapper):
    bundle.spec["linux"]["cgroupsPath"] = f"{host.cgroup}/{bundle.id}"
    bundle.write()
    return host.machine.start(host.enter([*wrapper, *bundle.command("run", "--bundle", bundle.path, bundle.id)]))


@pytest.fixture
def host(machine):
    with Host(machine) as host:
        yield host


def test_a_slice_with_no_shim_starts_the_guard_which_kills_by_default_and_ends_with_it(machine):
    assert is_killed_for_passing_its_limit(start(machine))
    assert [event["kind"] for event in eventually(lambda: verdicts(machine), "the kill has its event")] == ["killed"]
    eventually(lambda: not machine.daemons(), "the daemon has ended")
    assert machine.daemon_cgroups() == []


@simulated
def test_a_slice_behind_the_shim_needs_none_and_neither_does_a_guard_that_is_off(machine):
    machine.bundle(memory="1Gi").start()
    machine.configure(guard="off")
    start(machine)
    assert machine.daemons() == {}


@simulated
def test_slices_that_start_together_share_one_daemon_until_the_last_of_them_ends(machine):
    machine.bundle(memory="1Gi").start()
    tenants = [bundle_without_shim(machine, memory="1Gi").launch() for _ in range(4)]
    for tenant in tenants:
        tenant.do("status")
    daemon = roles(machine)
    for tenant in tenants[1:]:
        tenant.end()
    time.sleep(1)
    assert roles(machine) == daemon
    tenants[0].end()
    eventually(lambda: not machine.daemons(), "the daemon has ended")


@simulated
def test_a_slice_that_starts_as_the_daemon_ends_is_guarded(machine):
    for pause in (0, 0.1, 0.2):
        start(machine).end()
        time.sleep(pause)
        assert is_killed_for_passing_its_limit(start(machine))


@simulated
def test_it_has_no_http_and_none_of_its_starters_descriptors_session_or_cgroups(machine):
    bundle, secret = bundle_without_shim(machine, memory="1Gi"), machine.folder / "the-engines-file"
    leaky = oci.script(machine.folder / "hook", f'exec {BIN}/gpuslice-hook 7>"{secret}"')
    bundle.spec["hooks"]["createRuntime"][0]["path"] = str(leaky)
    bundle.start()

    starters = Path("/proc/self/cgroup").read_text().splitlines()
    for pid in roles(machine).values():
        files = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
        assert not [file for file in files if file == str(secret) or "pipe:" in file or "socket:" in file]
        assert os.getsid(pid) != os.getsid(0)
        cgroups = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
        assert all(line.endswith(":/") for line in set(cgroups) & set(starters))
        assert any(str(pid) in (cgroup / "cgroup.procs").read_text().split() for cgroup in machine.daemon_cgroups())


@simulated
@pytest.mark.parametrize("role", ["serve", "supervise"])
def test_either_of_its_processes_comes_back_when_it_is_killed(machine, role):
    tenant, before = start(machine), roles(machine)
    os.kill(before[role], signal.SIGKILL)
    eventually(lambda: roles(machine)["serve"] != before["serve"], "another serve runs")
    assert is_killed_for_passing_its_limit(tenant)
    eventually(lambda: not machine.daemons(), "the daemon has ended")
    assert machine.daemon_cgroups() == []


@simulated
def test_it_ends_when_its_state_folder_is_gone(machine):
    start(machine)
    cgroups = machine.daemon_cgroups()
    machine.call(["rm", "-rf", machine.state], check=False)
    eventually(lambda: not machine.daemons(), "the daemon has ended")
    assert cgroups and not any(cgroup.exists() for cgroup in cgroups)


@simulated
def test_a_slice_stays_guarded_when_the_supervisor_dies_under_a_faulty_config(machine):
    tenant, text = start(machine), machine.config.read_text()
    supervisor = roles(machine)["supervise"]
    machine.config.write_text(f"[placement\n{text}")
    os.kill(supervisor, signal.SIGKILL)
    time.sleep(2)

    machine.config.write_text(text)

    assert roles(machine)["supervise"] != supervisor
    assert is_killed_for_passing_its_limit(tenant)


@simulated
def test_a_slice_stays_guarded_when_a_serve_that_was_started_by_hand_ends(machine):
    operators = Daemon(machine)
    tenant = start(machine)
    operators.process.terminate()
    operators.process.wait(TIMEOUT)

    assert is_killed_for_passing_its_limit(tenant)


@simulated
def test_an_operators_serve_does_not_count_if_its_guard_is_off_or_blind(machine):
    Daemon(machine, "--guard", "off")
    Daemon(machine, wrapper=["unshare", "--pid", "--kill-child", "--mount-proc"])
    assert is_killed_for_passing_its_limit(start(machine))


@simulated
def test_of_several_guards_only_the_operators_first_acts_and_another_takes_over_when_it_ends(machine):
    tenant = start(machine)
    first = Daemon(machine, "--guard", "report")
    eventually(lambda: machine.lock_holders() == {first.process.pid, roles(machine)["supervise"]}, "it has taken over")
    second = Daemon(machine, "--guard", "report")
    tenant.do("deepbind")
    tenant.with_context().take(1 * GiB)
    for daemon in (first, second):
        eventually(lambda daemon=daemon: daemon.value("slice_over_limit") == 1, "the slice is over its limit")
    time.sleep(1)
    assert [event["kind"] for event in verdicts(machine)] == ["over_limit"]

    for daemon in (second, first):
        daemon.process.terminate()
    assert tenant.process.wait(TIMEOUT) == 128 + signal.SIGKILL


@simulated
def test_the_slice_is_refused_while_the_guard_is_stopped(machine):
    daemon = Daemon(machine)
    daemon.process.send_signal(signal.SIGSTOP)
    machine.cleanup.callback(daemon.process.send_signal, signal.SIGCONT)
    refused = bundle_without_shim(machine, memory="1Gi").run("/bin/workload", "status", check=False)
    assert refused.returncode != 0 and f"process {daemon.process.pid}, is stopped" in refused.stderr


@simulated
def test_the_slice_is_refused_with_the_cause_where_the_guard_cannot_work(new_machine):
    machine = new_machine("--driver-version", "535.86.05")
    refused = bundle_without_shim(machine, memory="1Gi").run("/bin/workload", "status", check=False)
    assert refused.returncode != 0 and not refused.stdout
    assert "needs the guard" in refused.stderr and "535.104" in refused.stderr
    assert machine.json("ps") == []
    eventually(lambda: not machine.daemons(), "the daemon has ended")


@simulated
def test_the_slice_is_refused_where_the_guard_could_not_kill_in_it(host):
    bundle = bundle_without_shim(host.machine, memory="1Gi")
    # The hook is shown no cgroup, as on a host that gives the container none.
    blind = f"exec unshare --mount sh -ec 'mount -t tmpfs tmpfs /sys/fs/cgroup; exec {BIN}/gpuslice-hook'"
    hook = bundle.spec["hooks"]["createRuntime"][0]
    hook["path"] = str(oci.script(host.folder / "hook", blind))
    refused = in_host(host, bundle)
    assert refused.end() != 0 and "own cgroup" in refused.stderr


@simulated
def test_it_leaves_an_engines_private_mount_namespace(host):
    tenant = in_host(host, bundle_without_shim(host.machine, memory="1Gi"), "unshare", "--mount", "--propagation=slave")
    tenant.do("status")
    for pid in roles(host.machine).values():
        assert os.readlink(f"/proc/{pid}/ns/mnt") == os.readlink(f"/proc/{host.pid}/ns/mnt")
    assert is_killed_for_passing_its_limit(tenant)


@simulated
@pytest.mark.parametrize(
    ("unit", "jobs", "is_detached"),
    [("ours", ["start"], False), ("failing", ["start"], True), ("another's", [], True), ("missing", [], True)],
)
def test_it_is_systemds_unit_if_that_serves_this_state_folder(host, unit, jobs, is_detached):
    machine, systemd = host.machine, Systemd(host)
    other = machine.folder / "other.toml"
    other.write_text('state_dir = "other"\n')
    if unit != "missing":
        systemd.add_unit(other if unit == "another's" else machine.config, works=unit != "failing")
    tenant = in_host(host, bundle_without_shim(machine, memory="1Gi"))
    tenant.do("status")
    assert (systemd.jobs(), bool(machine.daemons())) == (jobs, is_detached)
    assert is_killed_for_passing_its_limit(tenant)
