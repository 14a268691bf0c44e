"""The guard stops a program that goes round the limiter, and nobody else."""

import os
import select
import signal
import time
from pathlib import Path

import pytest

from harness import BIN, REAL, TIMEOUT, WORKLOAD, GiB, MiB, eventually
from harness.daemon import Daemon, verdicts
from harness.engines import Host
from harness.rates import SECOND, now

ONCE_IS_ENOUGH = "the guard's decision does not depend on the card, and each context costs a real one seconds"
# Seconds in which the guard looks often enough to act.
LOOKS = 1.5


def round_the_limiter(workload):
    workload.do("forge")
    return workload.with_context()


def host_pid(session):
    return session.host_pid(session.do("status")["pid"])


def carries_on(workload):
    workload.do("launch", 1000, 1)
    workload.do("sync")


def test_a_program_that_goes_round_the_limiter_is_killed_and_its_neighbour_runs_on(machine, record_property):
    """The neighbour's two processes share a block, which would pass its limit if it were counted for each."""
    daemon = Daemon(machine)
    card = machine.cards[0]
    neighbour, rogue = (machine.run(memory=limit, devices=card.uuid) for limit in ("3584Mi", "1Gi"))
    partner = neighbour.spawn()
    rogue.do("forge")
    for workload in (neighbour, partner, rogue):
        workload.send("context", 0)
    assert [workload.receive()["error"] for workload in (neighbour, partner, rogue)] == [0, 0, 0]
    partner.do("ipc-open", neighbour.do("ipc-handle", neighbour.take(2 * GiB))["handle"])
    neighbours = {process["host_pid"] for process in machine.slice(neighbour.id)["processes"]}
    added_up = sum(each["used"] for each in machine.nvml()[card.index]["processes"] if each["pid"] in neighbours)
    record_property("neighbour_added_up_mib", added_up / MiB)
    assert REAL or added_up > 3584 * MiB, "the block is not listed for both"

    pid = host_pid(rogue)
    watched = os.pidfd_open(pid)
    machine.cleanup.callback(os.close, watched)
    passed = now()
    rogue.send("take", "alloc", 1 * GiB)
    assert rogue.receive()["error"] == 0, "the limiter saw it after all"
    assert select.select([watched], [], [], TIMEOUT)[0], daemon.session.stderr
    record_property("seconds_from_passing_the_limit_to_death", (now() - passed) / SECOND)

    assert rogue.process.wait(TIMEOUT) == 128 + signal.SIGKILL
    (event,) = eventually(lambda: verdicts(machine), "the kill has its event")
    record_property("event", event)
    assert (event["kind"], event["id"], event["host_pid"]) == ("killed", rogue.id, pid)
    assert event["memory_used_bytes"] > event["memory_limit_bytes"] == 1 * GiB
    eventually(lambda: daemon.value("guard_kills_total", uuid=card.uuid) == 1, "the kill is counted")
    carries_on(neighbour)
    carries_on(partner)


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_under_report_it_reports_once_and_kills_nothing(machine):
    machine.configure(guard="report")
    daemon = Daemon(machine)
    rogue = round_the_limiter(machine.run(memory="1Gi"))
    block = rogue.take(1 * GiB)
    eventually(lambda: daemon.value("slice_over_limit", slice=rogue.id) == 1, "the slice is over its limit")
    # Each change of the card's total makes the guard judge again.
    for _ in range(5):
        rogue.take(128 * MiB)
        time.sleep(0.5)
    rogue.do("free", block)
    rogue.do("free-all")
    eventually(lambda: daemon.value("slice_over_limit", slice=rogue.id) == 0, "the slice is within its limit")

    assert [(event["kind"], event["host_pid"]) for event in verdicts(machine)] == [("over_limit", host_pid(rogue))]
    carries_on(rogue)


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_only_the_offender_dies_not_its_sibling_a_shrunk_slice_or_a_program_of_the_host(machine):
    outsider = machine.outside().with_context()
    outsider.take(4 * GiB)
    card = machine.first_in_cuda.uuid
    shrunk, sibling = (machine.run(memory="4Gi", devices=card).with_context() for _ in range(2))
    shrunk.take(3 * GiB)
    carries_on(shrunk)
    sibling.take(2 * GiB)
    machine.gpuslice("update", shrunk.id, "--memory", "1Gi")
    rogue = round_the_limiter(sibling.spawn())
    pid = sibling.host_pid(rogue.pid)
    rogue.take(1280 * MiB)

    # It starts last, so all that it knows of the shrink is in the record.
    Daemon(machine, "--guard", "kill")
    eventually(lambda: verdicts(machine), "the guard acts")

    assert [(event["kind"], event["host_pid"]) for event in verdicts(machine)] == [("killed", pid)]
    for workload in (outsider, shrunk, sibling):
        carries_on(workload)


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_a_program_that_rewrites_its_ledger_is_killed(machine):
    Daemon(machine, "--guard", "kill")
    rogue = machine.run(memory="2Gi").with_context()
    rogue.take(1 * GiB)
    ledger = Path(f"/proc/{host_pid(rogue)}/root/dev/gpuslice/ledger")
    with ledger.open("r+b") as file:
        # The first slot's charge on the first card: see region/src/ledger/layout.rs.
        file.seek((512 + 8) * 8)
        file.write(bytes(6))
    assert machine.charged(rogue) == 0
    rogue.send("take", "alloc", 1900 * MiB)

    assert rogue.process.wait(TIMEOUT) == 128 + signal.SIGKILL
    assert [event["kind"] for event in eventually(lambda: verdicts(machine), "the kill has its event")] == ["killed"]


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_a_guard_that_is_off_claims_nothing(machine):
    rogue = round_the_limiter(machine.run(memory="1Gi"))
    rogue.take(1 * GiB)
    daemon = Daemon(machine, "--guard", "off")
    time.sleep(1)

    assert daemon.value("slice_over_limit") is None
    assert verdicts(machine) == []
    carries_on(rogue)


@pytest.mark.simulated("it needs an old driver")
def test_it_says_so_where_nvml_lists_processes_in_another_layout(new_machine):
    status, text = Daemon(new_machine("--driver-version", "535.86.05")).get("/healthz")

    assert status == 503 and "535.104" in text


@pytest.mark.simulated("it needs an old driver")
def test_it_blames_nobody_where_an_old_driver_gives_pids_of_another_namespace(new_machine):
    machine = new_machine("--driver-version", "550.54.15")
    with Host(machine) as host:
        env = {"GPUSLICE_CONFIG": str(machine.config)}
        rogue = round_the_limiter(machine.start(host.enter([BIN / "gpuslice", "run", "--memory=1Gi", WORKLOAD], env)))
        serve = machine.start(host.enter([BIN / "gpuslice", "serve"], env))
        eventually(lambda: "first PID namespace" in serve.stderr, "serve says why it does not guard")
        rogue.take(1 * GiB)
        time.sleep(LOOKS)
        carries_on(rogue)


def importer_and_maker(machine):
    """The first maps a block of the second's slice that is larger than its own limit."""
    card = machine.first_in_cuda.uuid
    importer, maker = (machine.run(memory=limit, devices=card).with_context() for limit in ("1Gi", "4Gi"))
    importer.do("ipc-open", maker.do("ipc-handle", maker.take(3 * GiB))["handle"])
    return importer, maker


@pytest.mark.simulated("a real driver lists a shared block only once")
@pytest.mark.parametrize("guard_starts", ["first", "last"])
def test_an_importer_is_not_killed_for_the_managed_memory_of_a_program_outside(machine, guard_starts):
    if guard_starts == "first":
        Daemon(machine)
    importer, _ = importer_and_maker(machine)
    machine.outside().with_context().take(4 * GiB, "managed")
    if guard_starts == "last":
        Daemon(machine)

    (event,) = eventually(lambda: verdicts(machine), "the guard has judged")
    assert (event["kind"], event.get("host_pid")) == ("over_limit", None)
    carries_on(importer)


@pytest.mark.simulated("a real driver frees a block of CUDA IPC with its maker")
def test_an_importer_is_not_killed_by_a_guard_that_never_saw_the_blocks_maker(machine):
    importer, maker = importer_and_maker(machine)
    maker.end()
    Daemon(machine)
    time.sleep(LOOKS)
    importer.take(64 * MiB)
    time.sleep(2 * LOOKS)

    assert {event["kind"] for event in verdicts(machine)} <= {"over_limit"}
    carries_on(importer)


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_an_importer_is_not_killed_when_the_blocks_maker_ends(machine):
    Daemon(machine)
    importer, maker = importer_and_maker(machine)
    time.sleep(LOOKS)
    maker.end()

    (event,) = eventually(lambda: verdicts(machine), "the guard has judged")
    assert (event["kind"], event.get("host_pid")) == ("over_limit", None)
    carries_on(importer)


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_a_program_with_no_limiter_keeps_what_it_held_when_its_slice_shrank_and_gets_no_more(machine):
    Daemon(machine)
    tenant = round_the_limiter(machine.run(memory="4Gi"))
    tenant.take(2 * GiB)
    machine.gpuslice("update", tenant.id, "--memory", "1Gi")
    time.sleep(2 * LOOKS)
    carries_on(tenant)
    assert verdicts(machine) == []

    tenant.send("take", "alloc", 1 * GiB)
    assert tenant.process.wait(TIMEOUT) == 128 + signal.SIGKILL


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_a_shrunk_slice_whose_ledger_cannot_be_read_keeps_what_it_held(machine):
    Daemon(machine)
    tenant = machine.run(memory="4Gi").with_context()
    tenant.take(3 * GiB)
    with Path(f"/proc/{host_pid(tenant)}/root/dev/gpuslice/ledger").open("r+b") as ledger:
        machine.gpuslice("update", tenant.id, "--memory", "1Gi")
        ledger.write(b"ruined")
    time.sleep(2 * LOOKS)
    assert tenant.process.poll() is None and verdicts(machine) == []


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_a_kill_that_fails_is_reported_once_and_tried_again(machine):
    fail_thrice = ["-e", "trace=pidfd_send_signal", "-e", "inject=pidfd_send_signal:error=EPERM:when=1..3"]
    Daemon(machine, wrapper=["strace", "-D", "-f", "-qq", "-o", os.devnull, *fail_thrice])
    rogue = round_the_limiter(machine.run(memory="1Gi"))
    rogue.send("take", "alloc", 1 * GiB)

    assert rogue.process.wait(TIMEOUT) == 128 + signal.SIGKILL
    eventually(lambda: [event["kind"] for event in verdicts(machine)] == ["over_limit", "killed"], "both are reported")


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_an_offender_is_seen_at_once_while_a_neighbours_policy_cannot_be_published(machine):
    neighbour = machine.run(memory="1Gi").with_context()
    (policy,) = machine.state.glob("slices/*/policy-*")
    policy.unlink()
    assert machine.gpuslice("update", neighbour.id, "--memory", "2Gi", check=False).returncode != 0
    Daemon(machine)
    time.sleep(LOOKS)
    rogue = round_the_limiter(machine.run(memory="1Gi"))
    rogue.send("take", "alloc", 1 * GiB)

    # Far below the minute for which the guard keeps the records, and far above what a busy host needs.
    assert rogue.process.wait(15) == 128 + signal.SIGKILL


@pytest.mark.simulated(ONCE_IS_ENOUGH)
def test_in_a_slice_with_no_memory_an_offender_dies_only_once_it_takes_what_is_reserved(machine):
    Daemon(machine)
    # Beside another slice with no `memory`, it would be held to its loan.
    limited = machine.run(memory="1Gi", compute=50, devices=0).with_context()
    rogue = round_the_limiter(machine.run(compute=50, devices=0))
    rogue.do("free", rogue.take(12 * GiB))
    rogue.take(2 * GiB)
    machine.run(memory="10Gi", devices=0).do("status")
    time.sleep(2 * LOOKS)
    assert verdicts(machine) == []

    rogue.send("take", "alloc", 5 * GiB)
    assert rogue.process.wait(TIMEOUT) == 128 + signal.SIGKILL
    carries_on(limited)
