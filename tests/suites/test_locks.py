"""A command that is stopped while it holds a lock holds up no stop, and is named by whatever cannot go on."""

import fcntl
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import BIN, TIMEOUT, GiB, eventually, oci
from harness.nvml import Nvml

LOCKS = {"state": ".", "survey": "survey", "events": "events", "lib": "lib", "bundles": "run/bundles"}


@pytest.fixture
def state(machine):
    return machine.folder / machine.settings["state_dir"]


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: "T (stopped)" in Path(f"/proc/{pid}/status").read_text(), "it is stopped")


@contextmanager
def stopped_holder(machine, folder):
    """Gives the PID of a process that is stopped with the folder's lock."""
    folder.mkdir(parents=True, exist_ok=True)
    holder = machine.start(["flock", "--no-fork", folder, "sh", "-c", "echo {}; read -r line"])
    holder.receive()
    stop(holder.process.pid)
    try:
        yield holder.process.pid
    finally:
        holder.process.kill()
        holder.process.wait(TIMEOUT)


@pytest.mark.parametrize("lock", LOCKS)
def test_containers_are_stopped_and_listed_while_a_lock_is_stuck(machine, state, lock):
    killed, deleted, ended = machine.bundle(memory="1Gi"), machine.bundle(memory="1Gi"), machine.run(memory="1Gi")
    running = killed.start()
    deleted.write()
    assert oci.create(machine, deleted).returncode == 0
    ended.do("status")

    with stopped_holder(machine, state / LOCKS[lock]):
        assert len(machine.json("ps")) == 3
        killed.call("kill", killed.id, "KILL")
        deleted.call("delete", "--force", deleted.id)

        assert (running.process.wait(TIMEOUT), ended.end(), machine.json("ps")) == (137, 0, [])
        assert machine.bundle().run("/bin/workload", "status").stdout

    assert (machine.json("ps"), oci.leftovers(machine)) == ([], [])
    assert [event["kind"] for event in machine.json_lines("events")].count("released") == 3


@pytest.mark.parametrize("lock", ["state", "survey", "lib", "bundles"])
def test_a_start_that_needs_a_stuck_lock_fails_and_names_the_holder(machine, state, lock):
    machine.gpuslice("gpus")

    with stopped_holder(machine, state / LOCKS[lock]) as pid:
        assert f"process {pid} (sh), which is stopped" in machine.refusal(memory="1Gi")

    assert machine.run(memory="1Gi").end() == 0


def test_a_start_needs_no_lock_to_record_its_event(machine, state):
    with stopped_holder(machine, state / "events"):
        assert machine.run(memory="1Gi").end() == 0

    assert [event["kind"] for event in machine.json_lines("events")] == ["placed", "released"]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_an_update_that_is_stopped_half_way_is_named_and_can_be_resumed(machine, state):
    tenant = machine.run(memory="2Gi").with_context()
    (draft,) = (folder / "record.new" for folder in state.glob("slices/*"))
    at_the_write = ["strace", "-D", "-o", "/dev/null", "-P", draft, "-e", "inject=write:signal=STOP"]
    update = machine.start([*at_the_write, BIN / "gpuslice", "update", tenant.id, "--memory", "1Gi"])
    eventually(draft.exists, "the update has the lock")

    assert f"process {update.process.pid} (gpuslice), which is stopped" in machine.refusal(memory="1Gi")

    update.process.send_signal(signal.SIGCONT)
    assert update.end() == 0 and not tenant.can_take(1 * GiB)


@pytest.mark.simulated("it makes NVML slow")
def test_ctrl_z_on_gpus_while_it_asks_the_driver_holds_up_no_start(machine):
    nvml = Nvml(machine)
    with nvml.cue("hang"):
        gpus = machine.start(["setsid", BIN / "gpuslice", "gpus"])
        eventually(nvml.starts, "it asks the driver")
        os.killpg(gpus.process.pid, signal.SIGSTOP)

    assert machine.run(memory="1Gi").end() == 0

    os.killpg(gpus.process.pid, signal.SIGCONT)
    assert gpus.end() == 0


def test_a_queue_that_moves_is_waited_for_longer_than_a_stuck_one(machine, state):
    machine.gpuslice("gpus")
    lock = os.open(state, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    with ThreadPoolExecutor() as pool:
        start = pool.submit(machine.gpuslice, "run", "--memory", "1Gi", "true")
        # Each writer in a queue leaves this trace.
        for _ in range(40):
            (state / "unsettled").touch()
            (state / "unsettled").unlink()
            time.sleep(0.25)
        assert not start.done()
        os.close(lock)

        assert start.result().stderr == ""


def test_a_request_that_may_wait_outlasts_a_stuck_lock(machine, state):
    machine.gpuslice("gpus")
    with stopped_holder(machine, state) as pid:
        waiter = machine.run(memory="1Gi", wait="10m")
        eventually(lambda: f"process {pid}" in waiter.stderr, "it says what it waits for")

    assert waiter.end() == 0
