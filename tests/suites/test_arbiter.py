"""The arbiter as a daemon: who gets room and who leaves, what it tells, and what cannot hold it up."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from harness import BIN, OUT_OF_MEMORY, TIMEOUT, MiB, eventually
from harness.borrowing import UNIT
from harness.daemon import Daemon, verdicts
from harness.swap_data import (
    DATA,
    ROOM_FOR_ONE,
    lending,
    slice_file,
    with_data,
    workload_pid,
)

# Offsets in the swap file, from region/src/swap/layout.rs.
ASKS, WAKE, FIRST_SWAPPED = 2 * 8, 3 * 8, (512 + 8) * 8
ROOM_FOR_TWO = 8 * UNIT
# Seconds in which the guard looks often enough to act.
LOOKS = 3


def events(lender, tenant, kind):
    return [event for event in lender.machine.json_lines("events") if (event["id"], event["kind"]) == (tenant.id, kind)]


def is_out(lender, tenant):
    return lender.gpu(tenant)["memory_swapped_bytes"] > 0


def has_inotify(pid):
    """Only the arbiter that acts watches anything."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link) == "anon_inode:inotify":
                return True
    return False


def test_on_a_card_with_room_a_borrower_hardly_asks(new_machine):
    with lending(new_machine) as lender:
        tenant = lender.borrower("filler", 17 * UNIT).with_context()
        for _ in range(64):
            tenant.take(UNIT // 4)

        with slice_file(workload_pid(tenant), "swap").open("rb") as file:
            asks = int.from_bytes(os.pread(file.fileno(), 8, ASKS), "little")
        assert asks <= 5


@pytest.mark.whole_card
def test_the_lowest_priority_leaves_first_though_another_has_been_idle_for_longer(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_TWO)
        (older, _), (low, data) = with_data(lender, "older"), with_data(lender, "low", priority="low")

        with_data(lender, "last")

        assert (is_out(lender, older), is_out(lender, low)) == (False, True)
        assert data.is_whole()


@pytest.mark.whole_card
def test_swaps_have_events_with_their_bytes_and_turns_do_not_flood_the_journal(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_ONE)
        (first, one), (_, other) = with_data(lender, "first"), with_data(lender, "second")
        began = time.monotonic()
        for _ in range(20):
            assert one.is_whole() and other.is_whole()

        outs, ins = (events(lender, first, kind) for kind in ("swapped_out", "swapped_in"))
        assert lender.swaps([first]).ins == 20
        assert outs and ins and len(outs) + len(ins) <= 25 + (time.monotonic() - began) / 60
        assert UNIT <= outs[0]["bytes"] <= DATA + UNIT
        assert UNIT <= ins[0]["bytes"] <= DATA + UNIT and ins[0]["wake_microseconds"] > 0


@pytest.mark.whole_card
def test_a_stopped_borrower_is_named_is_not_killed_and_keeps_only_those_waiting_that_need_its_room(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_TWO)
        large, large_data = with_data(lender, "large", 5 * UNIT)
        _, small_data = with_data(lender, "small")
        lender.gpuslice("suspend", large.id)
        stopped, own = with_data(lender, "stopped", priority="low")
        pid = workload_pid(stopped)
        os.kill(pid, signal.SIGSTOP)
        lender.gpuslice("resume", large.id)
        large_data.ask()

        eventually(lambda: events(lender, large, "waiting"), "the wait has its event")
        assert small_data.is_whole()
        time.sleep(LOOKS)
        assert not large.has_answered() and not verdicts(lender.machine)
        assert stopped.id in events(lender, large, "waiting")[0]["message"]

        os.kill(pid, signal.SIGCONT)
        assert large_data.answer() and own.is_whole()


@pytest.mark.simulated("the guard's decision does not depend on the card")
def test_a_borrower_that_only_claims_to_have_left_is_killed_and_the_waiter_gets_its_room(new_machine):
    with lending(new_machine, "--cards", f"{ROOM_FOR_ONE // MiB}Mi") as lender:
        _, data = with_data(lender, "honest")
        liar, _ = with_data(lender, "liar")
        pid = workload_pid(liar)
        # Stopped, its limiter cannot put the truth back.
        os.kill(pid, signal.SIGSTOP)
        with slice_file(pid, "swap").open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), DATA.to_bytes(8, "little") * 2, FIRST_SWAPPED)

        assert data.is_whole()
        assert liar.process.wait(TIMEOUT) == 128 + signal.SIGKILL
        assert [
            (event["kind"], event["id"]) for event in eventually(lambda: verdicts(lender.machine), "it is told")
        ] == [("killed", liar.id)]


@pytest.mark.simulated("the guard's decision does not depend on the card")
def test_a_borrower_that_claims_to_have_left_only_for_a_moment_is_killed(new_machine):
    with lending(new_machine) as lender:
        liar, _ = with_data(lender, "liar")
        os.kill(pid := workload_pid(liar), signal.SIGSTOP)
        suspend = lender.machine.start([BIN / "gpuslice", "suspend", liar.id]).process
        with slice_file(pid, "swap").open("r+b", buffering=0) as file:
            truth = os.pread(file.fileno(), 16, FIRST_SWAPPED)
            movable = truth[8:]

            def is_killed():
                # Too short for the guard's three looks. It is said again in case the arbiter missed it.
                os.pwrite(file.fileno(), movable, FIRST_SWAPPED)
                time.sleep(0.05)
                os.pwrite(file.fileno(), truth, FIRST_SWAPPED)
                time.sleep(1)
                return liar.process.poll() is not None

            eventually(is_killed, "the guard acts")

        assert liar.process.returncode == 128 + signal.SIGKILL
        suspend.wait(TIMEOUT)


@pytest.mark.simulated("it needs a card of a known size")
def test_no_guarantee_begins_in_the_room_of_a_borrower_that_has_ruined_its_ledger(new_machine):
    with lending(new_machine, "--cards", f"{ROOM_FOR_TWO // MiB}Mi") as lender:
        lender.machine.configure(placement={"headroom": "0", "min_memory": "32Mi"})
        liars = [with_data(lender, name)[0] for name in ("first", "second")]
        pids = [workload_pid(liar) for liar in liars]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        guaranteed = lender.guaranteed("guaranteed", 4 * UNIT)
        eventually(lambda: lender.machine.json("gpus")[0]["memory_reserved_bytes"], "it has reserved")
        guaranteed.send("status")

        for pid in pids:
            with slice_file(pid, "ledger").open("r+b", buffering=0) as ledger:
                ledger.write(bytes(16))

        assert not guaranteed.has_answered(within=LOOKS)
        lender.end(liars)
        guaranteed.receive()
        assert guaranteed.with_context().can_take(DATA)


@pytest.mark.simulated("it needs a card of a known size")
def test_slices_with_no_memory_are_held_to_the_card_together(new_machine):
    with lending(new_machine, "--cards", f"{ROOM_FOR_TWO // MiB}Mi") as lender:
        honest, rogue = (lender.machine.run(compute=100) for _ in range(2))
        rogue.do("forge")
        # This takes back what the rogue was lent ahead of need, and leaves the card free.
        honest.do("free", honest.with_context().take(7 * UNIT))
        time.sleep(LOOKS)

        rogue.with_context().send("take", "alloc", 4 * UNIT)

        assert rogue.process.wait(TIMEOUT) == 128 + signal.SIGKILL
        assert honest.can_take(7 * UNIT)


@pytest.mark.whole_card
def test_a_borrower_that_goes_round_the_limiter_is_held_to_its_loan_and_not_to_its_limit(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_ONE)
        rogue = lender.borrower("rogue", 4 * UNIT)
        rogue.do("forge")
        # This takes back what the rogue was lent ahead of need.
        _, data = with_data(lender, "honest", 4 * UNIT)

        rogue.with_context().send("take", "alloc", 2 * UNIT)

        assert rogue.process.wait(TIMEOUT) == 128 + signal.SIGKILL
        assert data.is_whole()


@pytest.mark.whole_card
def test_a_tenant_that_rings_without_pause_keeps_nobody_waiting(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_ONE)
        (first, one), (_, other) = with_data(lender, "first"), with_data(lender, "second")
        file = slice_file(workload_pid(first), "swap")
        ring = f"import os\nfile = os.open('{file}', os.O_RDWR)\nwhile True: os.pwrite(file, bytes(8), {WAKE})"
        ringer = lender.machine.start([sys.executable, "-c", ring]).process
        try:
            for _ in range(5):
                assert one.is_whole() and other.is_whole()
            assert ringer.poll() is None
        finally:
            ringer.kill()


def test_the_swap_maximum_can_be_raised_under_a_running_arbiter(new_machine):
    with lending(new_machine) as lender:
        lender.machine.configure(swap={"max": f"{4 * UNIT // MiB}Mi"})
        tenant = lender.borrower("tenant", 8 * UNIT).with_context()
        assert tenant.attempt("take", "alloc", 5 * UNIT)["error"] == OUT_OF_MEMORY

        lender.machine.configure(swap={"max": f"{8 * UNIT // MiB}Mi"})

        eventually(lambda: tenant.can_take(5 * UNIT), "the new maximum holds")


@pytest.mark.simulated("it takes most of the card")
def test_what_an_outsider_holds_is_not_lent_until_it_is_freed(new_machine):
    with lending(new_machine, "--cards", f"{ROOM_FOR_TWO // MiB}Mi") as lender:
        guaranteed = lender.guaranteed("guaranteed", 3 * UNIT).with_context()
        tenant = lender.borrower("tenant", 4 * UNIT).with_context()
        outsider = lender.bare("outsider").with_context()
        block = outsider.take(2 * UNIT)

        def is_refused():
            reply = tenant.attempt("take", "alloc", DATA)
            return reply["error"] == OUT_OF_MEMORY or not tenant.do("free", reply["block"])

        eventually(is_refused, "the outsider is seen")
        guaranteed.take(2 * UNIT)
        outsider.do("free", block)
        eventually(lambda: tenant.can_take(DATA), "its memory is lent again")


@pytest.mark.parametrize("guard", ["kill", "off"])
@pytest.mark.whole_card
def test_an_operators_daemon_takes_the_arbiter_over_and_hands_it_back(new_machine, guard):
    with lending(new_machine) as lender:
        machine = lender.machine
        machine.configure(guard=guard)
        lender.shrink(ROOM_FOR_ONE)
        (_, one), (_, other) = with_data(lender, "first"), with_data(lender, "second")
        (detached,) = (pid for pid, job in machine.daemons().items() if job == "serve")
        bystander, operators = Daemon(machine, "--no-arbiter"), Daemon(machine)

        eventually(lambda: has_inotify(operators.process.pid) and not has_inotify(detached), "it has taken over")
        assert one.is_whole() and other.is_whole()
        assert operators.get("/healthz") == (200, "ok\n")

        operators.process.kill()
        assert one.is_whole() and other.is_whole()
        assert (has_inotify(detached), has_inotify(bystander.process.pid)) == (True, False)
