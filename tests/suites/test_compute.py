"""Caps, weights and priority, by the simulated kernel's account of who had the card."""

import os
import signal
import time

import pytest

from harness import TIMEOUT, WORKLOAD, MiB, eventually
from harness.rates import MILLISECOND, SECOND, now
from harness.shares import SETTLE_SECONDS, assert_shares, card, closed, shares, start

pytestmark = pytest.mark.simulated("a real card keeps no account of each process's time")

# Seconds. With no cap there is no meter to settle: each process sets its time slice as soon as it is woken.
TIME_SLICES_SET = 1


@pytest.fixture
def machine(new_machine):
    return new_machine("--cards", "16Gi")


def gated(machine):
    """A tenant whose gate is closed nearly all the time, so that whatever it does next finds it closed."""
    tenant = start(machine, compute=5).busy()
    eventually(lambda: closed(machine), "the gate closes")
    return tenant


def assert_runs_free_once_its_cap_is_lifted(machine, tenant):
    machine.gpuslice("update", tenant.id, "--compute", 100)
    eventually(lambda: not closed(machine), "the gate opens")
    assert_shares(machine, {tenant: 100}, below=1, settle=0)
    assert not closed(machine)


def test_a_cap_holds_on_long_kernels(machine):
    assert_shares(machine, {start(machine, compute=25).busy(): 25})


def test_a_cap_holds_on_one_kernel_that_never_ends(machine):
    tenant = start(machine, compute=50)
    tenant.do("launch", 1000 * SECOND, 1)
    assert_shares(machine, {tenant: 50})


def test_a_cap_holds_on_graphs(machine):
    tenant = start(machine, compute=25)
    tenant.send("work", "graph", MILLISECOND, 200, now() + 1000 * SECOND)
    assert_shares(machine, {tenant: 25})


def test_caps_of_30_and_70_side_by_side_give_30_and_70(machine):
    assert_shares(machine, {start(machine, compute=cap).busy(): cap for cap in (30, 70)})


def test_caps_side_by_side_hold_after_tenants_have_come_and_gone(machine):
    first, second, third = (start(machine, compute=cap).busy() for cap in (20, 30, 20))
    second.kill()
    assert_shares(machine, {first: 20, third: 20, start(machine, compute=60).busy(): 60})


def test_four_processes_of_a_slice_share_one_cap(machine):
    tenant = start(machine, compute=40).busy()
    for _ in range(3):
        tenant.spawn().with_context().busy()
    assert_shares(machine, {tenant: 40})


def test_two_contexts_of_a_process_share_one_cap(machine):
    tenant = start(machine, compute=30).busy()
    tenant.do("new-context")
    tenant.busy()
    assert card(machine)["processes"][0]["contexts"] == 2
    assert_shares(machine, {tenant: 30})


def test_each_card_has_a_cap_of_its_own(new_machine):
    machine = new_machine()
    tenant = machine.run(devices="0,1", memory="2Gi", compute="20,100")
    for ordinal in (0, 1):
        tenant.spawn().with_context(ordinal).busy()
    assert_shares(machine, {tenant: 20})
    assert [process["times_closed"] for process in machine.account()["cards"][1]["processes"]] == [0]


@pytest.mark.parametrize("version", ["535.230.02", "550.163.01", "580.178.04"])
def test_a_tenant_under_its_cap_is_never_held_back(new_machine, version):
    machine = new_machine("--cards", "16Gi", "--driver-version", version)
    tenant = start(machine, compute=50)
    served = tenant.do("requests", 3 * MILLISECOND, 17 * MILLISECOND, now() + 3 * SECOND)
    assert served["ends"]
    assert card(machine)["processes"][0]["times_closed"] == 0
    tenant.busy()
    eventually(lambda: closed(machine), "the gate closes once it is busy")


@pytest.mark.parametrize(
    "fault", ["--nvml=host-only", "--nvml=no-utilization", "--nvml-pids=host", "--foreign-samples"]
)
def test_a_cap_holds_when_nvml_is_no_help(new_machine, fault):
    machine = new_machine("--cards", "16Gi", fault)
    assert_shares(machine, {start(machine, compute=25).busy(): 25})


def test_a_cap_holds_beside_a_neighbour_when_nvml_reports_host_pids(new_machine):
    machine = new_machine("--cards", "16Gi", "--nvml-pids", "host")
    start(machine).busy()
    # It shares its window with the neighbour, and cannot tell how much of it is its own.
    assert_shares(machine, {start(machine, compute=20).busy(): 10})


def test_a_tenant_with_half_a_cpu_gains_no_gpu_time(machine):
    bundle = machine.bundle(memory="2Gi", compute=25)
    # With these shares it reaches its quota on a loaded host too.
    bundle.spec["linux"]["resources"]["cpu"] = {"quota": 50_000, "period": 100_000, "shares": 100_000}
    tenant = bundle.start().with_context().busy()
    # These use up the quota, so the gate's thread is throttled with them.
    tenant.do("start-churning", 2, 4 * MiB)
    assert_shares(machine, {tenant: 25}, below=24)


def test_a_slice_that_began_with_no_cap_can_be_given_one(machine):
    tenant = start(machine).busy()
    machine.gpuslice("update", tenant.id, "--compute", 25)
    assert_shares(machine, {tenant: 25})


def test_weights_divide_the_card_and_leave_no_idle_time(machine):
    heavy, light = (start(machine, weight=weight).busy() for weight in (300, 100))
    assert_shares(machine, {heavy: 75, light: 25}, settle=TIME_SLICES_SET)
    heavy.kill()
    assert_shares(machine, {light: 100}, below=1, settle=0)


def test_a_slice_gains_no_weight_by_running_more_processes(machine):
    heavy, light = (start(machine, weight=weight).busy() for weight in (300, 100))
    for _ in range(3):
        light.spawn().with_context().busy()
    assert_shares(machine, {heavy: 75, light: 25}, settle=TIME_SLICES_SET)


def test_high_priority_comes_first_and_low_is_not_starved(machine):
    tenants = [start(machine, priority=priority).busy() for priority in ("high", "low")]
    time.sleep(TIME_SLICES_SET)
    high, low = shares(machine, tenants)
    assert high > 90
    assert low > 0


def test_a_cap_whose_controls_are_denied_gets_no_gpu(new_machine):
    tenant = new_machine("--deny-controls").run(memory="2Gi", compute=25)
    assert tenant.attempt("context", 0)["error"] != 0
    assert "allow_denied_controls" in tenant.stderr


def test_a_cap_that_comes_later_and_is_denied_ends_the_process(new_machine):
    machine = new_machine("--cards", "16Gi", "--deny-controls")
    tenant = start(machine).busy()

    machine.gpuslice("update", tenant.id, "--compute", 25)

    assert tenant.process.wait(TIMEOUT) == 137
    assert "ended this process" in tenant.stderr and "allow_denied_controls" in tenant.stderr
    assert card(machine)["processes"] == []


def test_a_log_that_nobody_reads_does_not_hold_up_the_gate(machine):
    unread = machine.folder / "unread"
    os.mkfifo(unread)
    machine.cleanup.callback(os.close, pipe := os.open(unread, os.O_RDWR | os.O_NONBLOCK))
    script = f"exec {WORKLOAD} 2>{unread}"
    tenant = machine.run(
        "sh", "-c", script, env={"GPUSLICE_LOG_LEVEL": "info"}, memory="2Gi", compute=25
    ).with_context()
    with pytest.raises(BlockingIOError):
        while True:
            os.write(pipe, b"x")

    assert_shares(machine, {tenant.busy(): 25})


def test_the_config_may_allow_denied_controls(new_machine):
    machine = new_machine("--cards", "16Gi", "--deny-controls")
    machine.configure(allow_denied_controls=True)
    assert_shares(machine, {start(machine, compute=25).busy(): 100}, below=1)


class TestTheGateNeverLeavesAProcessClosed:
    def test_across_fork(self, machine):
        tenant = gated(machine)
        assert tenant.do("fork-many", 16)["succeeded"] == 16
        assert tenant.fork().end()["code"] == 0
        assert_shares(machine, {tenant: 5}, below=3)
        assert_runs_free_once_its_cap_is_lifted(machine, tenant)

    def test_across_exec(self, machine):
        tenant = gated(machine)
        tenant.do("exec")
        assert_shares(machine, {tenant.with_context().busy(): 5}, below=3)
        assert_runs_free_once_its_cap_is_lifted(machine, tenant)

    def test_at_exit(self, machine):
        assert gated(machine).end() == 0
        assert card(machine)["processes"] == []

    def test_when_a_sibling_is_killed(self, machine):
        tenant = start(machine, compute=25)
        first = tenant.spawn().with_context().busy()
        tenant.busy()
        eventually(lambda: closed(machine) == 2, "both are closed")
        first.kill()
        assert_shares(machine, {tenant: 25})

    def test_when_contexts_are_destroyed(self, machine):
        tenant = gated(machine)
        for _ in range(10):
            tenant.do("free", tenant.take(0, "context"))
        assert_shares(machine, {tenant: 5}, below=3)
        assert_runs_free_once_its_cap_is_lifted(machine, tenant)

    def test_when_opening_fails(self, machine):
        tenant = gated(machine)
        machine.fail_opens(3)
        eventually(lambda: machine.account()["opens_to_fail"] == 0, "the gate has tried to open three times")
        assert_shares(machine, {tenant: 5}, below=3)
        assert_runs_free_once_its_cap_is_lifted(machine, tenant)

    def test_when_the_opening_that_lifts_the_cap_fails(self, machine):
        tenant = gated(machine)
        machine.fail_opens(20)
        assert_runs_free_once_its_cap_is_lifted(machine, tenant)

    def test_after_a_stop(self, machine):
        tenant = start(machine, compute=5)
        child = tenant.spawn().with_context().busy()
        eventually(lambda: closed(machine), "the gate closes")
        child.signal(signal.SIGSTOP)
        time.sleep(SETTLE_SECONDS)
        child.signal(signal.SIGCONT)
        assert_runs_free_once_its_cap_is_lifted(machine, tenant)
