"""A cap belongs to the slice: nothing that its processes do escapes it, and nothing that others do is held against it."""

import os
import shlex
import shutil
import signal
import time

import pytest

from harness import REAL, TIMEOUT, WORKLOAD, eventually
from harness.oci import set_variables
from harness.rates import MILLISECOND, SECOND, now
from harness.shares import ABOVE, SETTLE_SECONDS, assert_shares, card, card_busy, closed, shares, start

simulated = pytest.mark.simulated("a real card keeps no account of each process's time")


@pytest.fixture
def machine(new_machine):
    return new_machine("--cards", "16Gi")


def held_back(machine, name):
    return machine.slice(name)["gpus"][0]["held_back_seconds"]


def pid_of(machine, tenant):
    return machine.slice(tenant.id)["processes"][0]["host_pid"]


def job(ms):
    return shlex.join([str(WORKLOAD), "context 0", f"launch {MILLISECOND} {ms}", "sync"])


def run_loops(machine, loops, ms, **request):
    loop = f"(while {job(ms)} >/dev/null; do :; done) & "
    tenant = machine.run("sh", "-c", f"echo {{}}; {loop * loops} wait", memory="3Gi", **request)
    tenant.receive()
    return tenant


@simulated
@pytest.mark.parametrize(("loops", "ms"), [(1, 200), (3, 200), (1, 10)])
def test_a_cap_holds_on_one_short_process_after_another(machine, loops, ms):
    run_loops(machine, loops, ms, compute=10)
    time.sleep(SETTLE_SECONDS)
    assert 2 < card_busy(machine, 8) <= 10 + ABOVE


@simulated
def test_short_processes_do_not_pass_for_a_neighbour_behind_one_that_lasts(machine):
    script = f"(sleep 2; while {job(100)} >/dev/null; do :; done) & exec {WORKLOAD}"
    tenant = machine.run("sh", "-c", script, memory="3Gi", compute=10).with_context()
    tenant.do("requests", MILLISECOND, 20 * MILLISECOND, now() + 2 * SECOND)
    time.sleep(SETTLE_SECONDS)
    assert 2 < card_busy(machine, 8) <= 10 + ABOVE


@simulated
def test_a_cap_holds_on_a_process_that_resets_its_context_after_each_job(machine):
    tenant = start(machine, compute=10)
    for _ in range(150):
        for command in (("launch", MILLISECOND, 100), ("sync",), ("reset",), ("context", 0)):
            tenant.send(*command)
    time.sleep(SETTLE_SECONDS)
    assert 2 < card_busy(machine, 8) <= 10 + ABOVE


@simulated
@pytest.mark.parametrize(
    "options",
    [
        ["--turing"],
        ["--foreign-samples", "--channel-state=denied"],
        ["--foreign-samples", "--turing", "--channel-state=blank"],
    ],
    ids=" ".join,
)
def test_a_cap_holds_on_older_channels_and_where_their_state_says_nothing(new_machine, options):
    machine = new_machine("--cards", "16Gi", *options)
    assert_shares(machine, {start(machine, compute=25).busy(): 25})


@simulated
@pytest.mark.parametrize("offset", [86_400, -5])
def test_a_process_in_a_time_namespace_changes_nothing_for_its_sibling(machine, offset):
    tenant = start(machine, compute=25)
    shifted = tenant.spawn("unshare", "--time", "--fork", "--monotonic", offset).with_context().busy()
    eventually(lambda: closed(machine), "the gate closes")
    tenant.busy()
    assert_shares(machine, {tenant: 25})
    shifted.end()
    assert_shares(machine, {tenant: 25})


def deny(bundle, call):
    rule = {"names": [call], "action": "SCMP_ACT_ERRNO"}
    bundle.spec["linux"]["seccomp"] = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}
    return bundle


@simulated
def test_a_cap_that_cannot_read_the_clock_gets_no_gpu(machine):
    tenant = deny(machine.bundle(memory="2Gi", compute=25), "clock_gettime").start()
    assert tenant.attempt("context", 0)["error"] != 0
    eventually(lambda: "allow it in the container's seccomp profile" in tenant.stderr, "it says why")


@simulated
def test_a_cap_that_comes_later_and_cannot_read_the_clock_ends_the_process(machine):
    tenant = deny(machine.bundle(memory="2Gi"), "clock_gettime").start().with_context().busy()
    machine.gpuslice("update", tenant.id, "--compute", 25)
    assert tenant.process.wait(TIMEOUT) == 137
    assert "clock_gettime" in tenant.stderr


@simulated
def test_an_idle_sidecar_with_a_lower_cap_does_not_slow_a_light_app(machine):
    app, sidecar = (machine.pod_container(f"team/web/{name}", memory="3Gi", compute=50) for name in ("app", "sidecar"))
    set_variables(sidecar, GPUSLICE_COMPUTE=40)
    app, sidecar = (bundle.start().with_context() for bundle in (app, sidecar))

    app.do("requests", 3 * MILLISECOND, 17 * MILLISECOND, now() + 4 * SECOND)

    assert [process["times_closed"] for process in card(machine)["processes"]] == [0, 0]
    assert_shares(machine, {sidecar.busy(): 40})


@simulated
@pytest.mark.parametrize("options", [[], ["--nvml-pids=host"]], ids=["own PIDs", "host PIDs"])
def test_a_light_tenant_with_a_small_cap_is_not_gated_beside_a_gated_neighbour(new_machine, options):
    machine = new_machine("--cards", "16Gi", *options)
    neighbour, light = start(machine, compute=50).busy(), start(machine, compute=10)

    light.do("requests", MILLISECOND // 10, 20 * MILLISECOND, now() + 8 * SECOND)

    assert held_back(machine, neighbour.id) > 2
    assert held_back(machine, light.id) == 0


@simulated
def test_a_cap_beside_a_busy_tenant_with_none_is_reached_and_not_passed(machine):
    tenant = start(machine, compute=20).busy()
    start(machine).busy()
    time.sleep(12)
    (share,) = shares(machine, [tenant], 12)
    # Half of a window that never widened would be 10.
    assert 11 < share <= 20 + ABOVE


def stopped_while_open(machine, tenant):
    """Stops the tenant at a moment when its gate is open."""
    (process,) = (each for each in card(machine)["processes"] if each["host_pid"] == pid_of(machine, tenant))

    def is_caught_open():
        os.kill(process["host_pid"], signal.SIGCONT)
        time.sleep(0.013)
        os.kill(process["host_pid"], signal.SIGSTOP)
        time.sleep(0.01)
        return not closed(machine)

    eventually(lambda: held_back(machine, tenant.id), "the gate is at work")
    eventually(is_caught_open, "it is stopped in its window")
    return process["host_pid"]


@simulated
def test_a_pause_with_the_card_idle_leaves_no_debt(machine):
    tenant = start(machine, compute=10)
    tenant.send("work", "kernels", MILLISECOND, 1, now() + 1000 * SECOND)
    pid = stopped_while_open(machine, tenant)
    time.sleep(5)

    os.kill(pid, signal.SIGCONT)

    assert card_busy(machine, 2) > 2


@simulated
def test_a_pause_beside_a_busy_neighbour_leaves_no_debt_where_the_samples_name_nobody(new_machine):
    machine = new_machine("--cards", "16Gi", "--foreign-samples")
    start(machine).busy()
    tenant = start(machine, compute=10)
    tenant.send("work", "kernels", MILLISECOND, 1, now() + 1000 * SECOND)
    time.sleep(SETTLE_SECONDS)
    pid = stopped_while_open(machine, tenant)
    time.sleep(4)

    os.kill(pid, signal.SIGCONT)

    assert shares(machine, [tenant], 2)[0] > 1


@simulated
def test_on_older_channels_an_idle_context_does_not_keep_a_light_tenant_gated(new_machine):
    machine = new_machine("--cards", "16Gi", "--foreign-samples", "--turing")
    start(machine).busy()
    tenant = start(machine, compute=25)
    tenant.spawn().with_context()
    tenant.do("requests", MILLISECOND, 50 * MILLISECOND, now() + 8 * SECOND)
    before = held_back(machine, tenant.id)

    tenant.do("requests", MILLISECOND, 50 * MILLISECOND, now() + 3 * SECOND)

    assert held_back(machine, tenant.id) == before


@simulated
def test_a_process_that_closes_the_drivers_descriptors_is_not_ended(machine):
    tenant = start(machine, compute=50).busy()
    tenant.do("close-all")
    time.sleep(2 * SETTLE_SECONDS)
    tenant.do("status")


@simulated
def test_work_that_ran_during_a_pause_is_paid_for(machine):
    tenant = start(machine, compute=25).busy()
    pid = stopped_while_open(machine, tenant)
    assert card_busy(machine, 2) > 95

    os.kill(pid, signal.SIGCONT)

    eventually(lambda: closed(machine), "the gate closes")
    assert card_busy(machine, 3) < 2


@pytest.fixture
def with_mps(new_machine):
    """A machine with an MPS server, and the variables that lead to it."""
    machine = new_machine() if REAL else new_machine("--cards", "16Gi", "--mps")
    pipes = machine.folder / "mps"
    pipes.mkdir()
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(pipes), "CUDA_MPS_LOG_DIRECTORY": str(pipes)}
    if REAL:
        if not shutil.which("nvidia-cuda-mps-control"):
            pytest.skip("needs nvidia-cuda-mps-control")
        machine.call(["sh", "-c", "nvidia-cuda-mps-control -d >/dev/null 2>&1"], env)
        machine.cleanup.callback(machine.call, ["sh", "-c", "echo quit | nvidia-cuda-mps-control"], env)
    return machine, env


@pytest.mark.whole_card
def test_a_client_of_an_mps_server_gets_no_gpu_and_the_cure(with_mps):
    machine, env = with_mps
    client = machine.outside(env).with_context()
    tenant = machine.run(env=env, memory="2Gi", compute=25)

    assert tenant.attempt("context", 0)["error"] != 0

    assert "CUDA_MPS_PIPE_DIRECTORY=/dev/null" in tenant.stderr
    assert tenant.end() == 0
    client.do("launch", MILLISECOND, 1)
    client.do("sync")
    assert client.end() == 0


@simulated
def test_under_run_a_program_stays_out_of_the_hosts_mps_server_and_its_cap_holds(with_mps):
    machine, _ = with_mps
    assert_shares(machine, {start(machine, compute=25).busy(): 25})
