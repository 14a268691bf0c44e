"""A request that waits for room sleeps until something changes, and is gone once nobody wants it."""

import os
import shlex
import signal
import time
from pathlib import Path

import pytest

from harness import TIMEOUT, GiB, eventually, oci
from harness.common import descendants
from harness.nvml import Nvml

pytestmark = pytest.mark.simulated("they fill a card of a known size")


@pytest.fixture
def machine(new_machine):
    return new_machine("--cards", "16Gi")


@pytest.fixture
def holder(machine):
    return machine.run(memory="12Gi").with_context()


def tickets(machine):
    return [path for path in (machine.folder / "state").glob("queue/*") if not path.suffix]


def queued(machine, session, count=1):
    eventually(lambda: len(tickets(machine)) == count, "the request waits")
    return session


def status(pid, field):
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return "X"
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def assert_it_is_gone(machine, holder):
    """It keeps nobody from the room that is left, and takes none that comes."""
    assert machine.run(memory="4Gi").end() == 0
    assert holder.end() == 0
    assert machine.run(memory="16Gi").end() == 0
    assert [event["kind"] for event in machine.json_lines("events")].count("placed") == 3


@pytest.mark.parametrize("verb", [["delete", "--force", "ID"], ["delete", "ID"], ["kill", "ID"], ["kill", "ID", "9"]])
def test_a_waiter_is_gone_once_its_container_is_killed_or_deleted(machine, holder, verb):
    bundle = machine.bundle(memory="14Gi", wait="10m")
    waiter = queued(machine, bundle.launch())
    bundle.call("kill", bundle.id, "WINCH", check=False)
    machine.bundle().call("delete", "--force", "another")
    assert tickets(machine)

    bundle.call(*(bundle.id if word == "ID" else word for word in verb))

    assert waiter.process.wait(TIMEOUT) == 1 and "killed or deleted" in waiter.stderr
    assert_it_is_gone(machine, holder)


def test_a_request_that_waits_for_nvml_can_be_deleted_too(machine, holder):
    bundle = machine.bundle(memory="2Gi", wait="10m")
    with Nvml(machine).cue("fail"):
        waiter = queued(machine, bundle.launch())

        bundle.call("delete", "--force", bundle.id)

    assert waiter.process.wait(TIMEOUT) == 1
    assert_it_is_gone(machine, holder)


def under_an_engine(machine):
    bundle = machine.bundle(memory="14Gi", wait="10m")
    bundle.write()
    command = shlex.join(map(str, bundle.command("run", "--bundle", bundle.path, bundle.id)))
    return machine.start(["sh", "-c", f"{command}; exit"])


def with_no_shim(machine):
    bundle = machine.bundle(memory="14Gi", wait="10m")
    oci.grant_nodes(machine, bundle, 0)
    oci.without_shim(machine, bundle)
    return bundle.launch()


@pytest.mark.parametrize("start", [lambda it: it.run(memory="14Gi", wait="10m"), under_an_engine, with_no_shim])
def test_a_waiter_is_gone_once_its_parent_is_killed(machine, holder, start):
    parent = queued(machine, start(machine)).process
    below = descendants(parent.pid)

    parent.kill()

    eventually(lambda: all(status(pid, "State") in "ZX" for pid in below), "the waiter has ended")
    assert_it_is_gone(machine, holder)


def test_a_waiter_that_is_stopped_past_its_time_blocks_nobody_and_takes_nothing(machine, holder):
    waiter = queued(machine, machine.bundle(memory="14Gi", wait="8s").launch())
    behind = queued(machine, machine.run(memory="4Gi", wait="10m"), 2)
    waiter.process.send_signal(signal.SIGSTOP)

    assert (behind.end(), holder.end()) == (0, 0)
    waiter.process.send_signal(signal.SIGCONT)

    assert waiter.process.wait(TIMEOUT) == 1 and "after waiting 8s" in waiter.stderr
    assert oci.leftovers(machine) == []


def test_waiters_sleep_while_nothing_changes_and_start_no_nvml(machine, holder):
    machine.outside().with_context()
    waiters = [queued(machine, machine.bundle(memory="14Gi", wait="10m").launch(), n + 1) for n in range(10)]
    nvml = Nvml(machine)

    def wakings_in_three_seconds():
        def total():
            return sum(int(status(waiter.process.pid, "voluntary_ctxt_switches")) for waiter in waiters)

        before = total()
        time.sleep(3)
        return total() - before

    eventually(lambda: wakings_in_three_seconds() == 0, "none of them wakes")
    assert nvml.starts() == 0
    for tenant in (holder, *waiters):
        assert tenant.end() == 0


def test_a_waiter_far_back_in_the_queue_is_served_too(machine, holder):
    bundles = [machine.bundle(memory="14Gi", wait="10m") for _ in range(18)]
    *ahead, last = (queued(machine, bundle.launch(), n + 1) for n, bundle in enumerate(bundles))

    for waiter in ahead:
        waiter.process.kill()
    machine.gpuslice("update", holder.id, "--memory", "2Gi")

    assert last.with_context().can_take(13 * GiB)


def test_a_waiter_notices_a_container_that_died_with_no_poststop(machine):
    bundle = machine.bundle(memory="12Gi")
    bundle.write()
    assert oci.create(machine, bundle).returncode == 0
    pid = machine.slice(bundle.id)["containers"][0]["host_pid"]
    # Its time is up before it would look again of its own accord.
    waiter = queued(machine, machine.run(memory="14Gi", wait="25s"))

    os.kill(pid, signal.SIGKILL)

    assert waiter.end() == 0


@pytest.mark.parametrize("user", ["outsider", "slice-with-no-limit"])
def test_a_waiter_notices_memory_that_is_freed_with_no_change_of_a_record(machine, user):
    program = (machine.outside() if user == "outsider" else machine.run(compute=50)).with_context()
    block = program.take(12 * GiB)
    waiter = queued(machine, machine.run(memory="14Gi", wait="25s"))

    program.do("free", block)

    assert waiter.end() == 0
