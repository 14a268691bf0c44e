"""No fault loses data: the others' is whole, a guarantee is not touched, and no host memory is left behind."""

import os
import signal
import time
from contextlib import contextmanager

import pytest

from harness import OUT_OF_MEMORY, REAL, SLACK, TIMEOUT, MiB, eventually
from harness.borrowing import UNIT
from harness.busy_swaps import STRIPES
from harness.swap_data import (
    DATA,
    LIMIT,
    RESIDUE,
    ROOM_FOR_ONE,
    Data,
    allocated,
    await_space,
    lending,
    log,
    peak,
    slice_file,
    with_data,
    workload_pid,
)

# Each with the steps at which the simulated kernel holds the borrower on the way there.
STEPS = {
    "close": ["open", "close"],
    "copy-out": ["map", "open", "copy"],
    "unmap": ["unmap"],
    "free": ["free"],
    "alloc": ["alloc"],
    "map": ["map"],
    "copy-in": ["map", "copy"],
    "open": ["map", "open"],
    "pin": ["pin"],
}
AT_A_STEP = pytest.mark.simulated("only the simulated kernel can hold a process at a step")
GUARANTEE = 2 * UNIT
# The head and the rows of a swap file.
ACCOUNT = 4 * MiB


class Scene:
    """Two busy borrowers take turns on room for one, beside a guaranteed slice."""

    def __init__(self, lender):
        self.lender, self.machine = lender, lender.machine
        lender.shrink(ROOM_FOR_ONE + GUARANTEE)
        self.guaranteed = lender.guaranteed("guaranteed", GUARANTEE).with_context()
        self.own = Data(self.guaranteed, UNIT // 2)
        self.rest = self.guaranteed.do("info")["free"] - (SLACK if REAL else 0)
        self.filler = self.guaranteed.take(self.rest)
        self.victim, self.rival = (self.start(name) for name in ("victim", "rival"))
        self.pid = workload_pid(self.victim)

    def start(self, name):
        tenant = self.lender.borrower(name, LIMIT).with_context()
        tenant.do("start-rounds", tenant.take(DATA), DATA, STRIPES)
        tenant.do("await-round")
        return tenant

    def hold_victim(self, step):
        """On a card there is only chance, so there it waits a moment that differs from step to step."""
        if REAL:
            time.sleep(0.037 * list(STEPS).index(step))
            return
        for each in STEPS[step]:
            self.machine.hold(each, self.pid)
            if each == "pin":
                # More memory needs more swap space.
                self.victim.send("take", "alloc", UNIT // 2)
            self.machine.await_hold()

    def let_victim_go(self, step):
        if not REAL:
            self.machine.release()
            assert step != "pin" or self.victim.receive()["error"] == 0

    def check_guarantee(self):
        """It has all of its room at once, whatever the borrowers do."""
        self.guaranteed.do("free", self.filler)
        self.filler = self.guaranteed.take(self.rest)
        assert self.own.is_whole()

    def check_turns(self):
        before = self.lender.swaps([self.victim]).ins, self.lender.swaps([self.rival]).ins
        for tenant, ins in zip((self.victim, self.rival), before, strict=True):
            eventually(lambda: self.lender.swaps([tenant]).ins > ins, f"{tenant.id} has had a turn")  # noqa: B023

    def check_results(self, *tenants):
        assert [tenant.do("stop-rounds")["wrong"] for tenant in tenants] == [0] * len(tenants)
        self.check_guarantee()
        assert peak(self.lender) <= ROOM_FOR_ONE + GUARANTEE


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def swap_file_of(pid, mode="rb"):
    """Held open, so that what the host does not free stays in sight."""
    with slice_file(pid, "swap").open(mode, buffering=0) as file:
        yield file.fileno()


def await_no_space(swap_file):
    eventually(lambda: allocated(swap_file) <= ACCOUNT, "the swap space is given back")


def arbiter(machine):
    def serving():
        return [pid for pid, role in machine.daemons().items() if role == "serve"]

    return eventually(serving, "the daemon runs")[0]


@pytest.mark.parametrize("step", ["unmap", "map"] if REAL else STEPS)
@pytest.mark.whole_card
def test_a_borrower_that_is_killed_in_a_swap_takes_nothing_with_it(new_machine, step):
    with lending(new_machine) as lender:
        scene = Scene(lender)
        with swap_file_of(scene.pid) as swap_file:
            scene.hold_victim(step)

            os.kill(scene.pid, signal.SIGKILL)

            scene.check_guarantee()
            assert scene.victim.process.wait(TIMEOUT) == 128 + signal.SIGKILL
            scene.rival.do("await-round")
            scene.check_results(scene.rival)
            await_no_space(swap_file)


@pytest.mark.whole_card
def test_a_borrower_that_is_stopped_at_each_step_goes_on_with_its_data(new_machine):
    with lending(new_machine) as lender:
        scene = Scene(lender)
        for step in STEPS:
            scene.hold_victim(step)
            with stopped(scene.pid):
                scene.check_guarantee()
                assert len(lender.slices([scene.victim, scene.rival])) == 2
                time.sleep(0.2)
            scene.let_victim_go(step)

        scene.check_turns()
        scene.check_results(scene.victim, scene.rival)


@pytest.mark.whole_card
def test_an_arbiter_that_is_killed_at_each_step_is_replaced_and_the_turns_go_on(new_machine):
    with lending(new_machine) as lender:
        scene = Scene(lender)
        for step in STEPS:
            scene.hold_victim(step)
            os.kill(arbiter(lender.machine), signal.SIGKILL)
            scene.let_victim_go(step)
            scene.check_guarantee()

        scene.check_turns()
        scene.check_results(scene.victim, scene.rival)


@pytest.mark.whole_card
def test_an_arbiter_that_is_stopped_at_each_step_delays_only_borrowers(new_machine):
    with lending(new_machine) as lender:
        scene = Scene(lender)
        for step in STEPS:
            scene.hold_victim(step)
            with stopped(arbiter(lender.machine)):
                if not REAL:
                    lender.machine.release()
                scene.check_guarantee()
                time.sleep(0.2)
            scene.let_victim_go(step)

        scene.check_turns()
        scene.check_results(scene.victim, scene.rival)


@pytest.mark.whole_card
def test_while_the_arbiter_is_away_one_borrower_runs_and_the_other_says_why_it_waits(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_ONE)
        (away, away_data), (_, data) = with_data(lender, "away"), with_data(lender, "present")

        with stopped(arbiter(lender.machine)):
            away_data.ask()
            eventually(lambda: "the arbiter does not answer" in log(lender), "it says why it waits")
            assert data.is_whole() and not away.has_answered()

        assert away_data.answer()


@pytest.mark.whole_card
def test_full_swap_space_refuses_new_memory_and_keeps_the_old(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_ONE)
        lender.machine.configure(swap={"max": f"{9 * UNIT // MiB}Mi"})
        blocks = [with_data(lender, name)[1] for name in ("first", "second")]
        late = lender.borrower("late", LIMIT).with_context()

        assert late.attempt("take", "alloc", DATA)["error"] == OUT_OF_MEMORY

        assert "swap space has run out" in log(lender)
        blocks.append(Data(late, UNIT // 4))
        assert all(data.is_whole() for data in blocks * 2)
        assert sum(entry["swap"]["space_bytes"] for entry in lender.machine.json("ps")) <= 9 * UNIT
        blocks.pop(0).holder.do("free-all")
        blocks.append(Data(late, DATA))
        assert all(data.is_whole() for data in blocks)


@pytest.mark.whole_card
def test_a_borrower_whose_room_an_outsider_took_waits_and_says_why(new_machine):
    with lending(new_machine) as lender:
        tenant, data = with_data(lender, "tenant")
        outsider = lender.bare("outsider").with_context()
        lender.gpuslice("suspend", tenant.id)
        # Its context fits in what is left, and its data does not.
        taken = outsider.take(outsider.do("info")["free"] - UNIT)
        lender.gpuslice("resume", tenant.id)

        data.ask()

        eventually(lambda: "waiting for GPU memory" in log(lender), "it says why it waits")
        assert "outside" in log(lender)
        assert lender.gpu(tenant)["state"] == "waiting" and not tenant.has_answered()
        outsider.do("free", taken)
        assert data.answer()


@AT_A_STEP
def test_a_borrower_whom_the_driver_refuses_halfway_back_loses_nothing(new_machine):
    with lending(new_machine) as lender:
        tenant = lender.borrower("tenant", LIMIT).with_context()
        blocks, pid = [Data(tenant, UNIT) for _ in range(3)], workload_pid(tenant)
        outsider = lender.bare("outsider").with_context()
        lender.gpuslice("suspend", tenant.id)
        lender.machine.hold("alloc", pid, after=1)
        lender.gpuslice("resume", tenant.id)
        blocks[0].ask()
        lender.machine.await_hold()

        taken = outsider.take(outsider.do("info")["free"])
        lender.machine.release()

        eventually(lambda: lender.slices([tenant])[0]["swap"]["driver_refuses"], "ps says why it waits")
        assert not tenant.has_answered()
        outsider.do("free", taken)
        assert blocks[0].answer() and all(data.is_whole() for data in blocks)


@pytest.mark.simulated("it needs a faulty card")
@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("--bad-copies", "a test block came back changed"),
        ("--channel-state blank", "does not show work that waits"),
        ("--channel-state denied", "does not show work that waits"),
    ],
)
def test_where_the_proof_fails_memory_stays_on_the_card_and_counts(new_machine, fault, why):
    with lending(new_machine, *fault.split()) as lender:
        lender.shrink(ROOM_FOR_ONE)
        tenant, data = with_data(lender, "tenant")
        eventually(lambda: why in log(lender), "it says why it cannot be swapped out")
        late = lender.borrower("late", LIMIT).with_context()

        assert late.attempt("take", "alloc", DATA)["error"] == OUT_OF_MEMORY

        shown = lender.gpu(tenant)
        assert (shown["memory_swapped_bytes"], shown["memory_fixed_bytes"]) == (0, shown["memory_used_bytes"])
        assert data.is_whole()


def test_a_container_with_less_memory_than_gpu_memory_is_not_killed_by_a_swap(new_machine):
    with lending(new_machine) as lender:
        bundle = lender.machine.bundle(memory=f"{LIMIT // MiB}Mi", reserve=0, devices=lender.card.uuid)
        bundle.spec["linux"]["resources"]["memory"] = {"limit": UNIT}
        bundle.spec["process"]["user"] = {"uid": 1000, "gid": 1000}
        bundle.spec["process"]["capabilities"] = {}
        bundle.spec["process"]["rlimits"] = [{"type": "RLIMIT_MEMLOCK", "hard": 65536, "soft": 65536}]
        tenant = bundle.start().with_context()
        data = Data(tenant, DATA)

        for _ in range(2):
            lender.gpuslice("suspend", tenant.id)
            assert sum(lender.on_card(tenant)) <= RESIDUE
            lender.gpuslice("resume", tenant.id)
            assert data.is_whole()


def test_children_of_a_swapped_out_borrower_leave_its_data_alone(new_machine):
    with lending(new_machine) as lender:
        tenant, data = with_data(lender, "parent", 2 * UNIT)
        lender.gpuslice("update", tenant.id, "--memory", f"{LIMIT // MiB}Mi")
        lender.gpuslice("suspend", tenant.id)

        assert tenant.do("fork-many", 8)["succeeded"] == 8
        forked, spawned = tenant.fork(), tenant.spawn()
        forked.do("close-all")
        lender.gpuslice("resume", tenant.id)
        own = Data(spawned.with_context(), UNIT // 4)
        lender.gpuslice("suspend", tenant.id)
        forked.end()
        lender.gpuslice("resume", tenant.id)

        assert own.is_whole() and data.is_whole()


@pytest.mark.parametrize("ending", ["exit", "exec", "exit after a fork"])
def test_a_process_that_ends_while_swapped_out_gives_back_its_swap_space(new_machine, ending):
    with lending(new_machine) as lender:
        tenant = lender.borrower("tenant", LIMIT)
        child = tenant.spawn().with_context()
        Data(child, DATA)
        lender.gpuslice("suspend", tenant.id)
        with swap_file_of(workload_pid(tenant)) as swap_file:
            assert allocated(swap_file) >= DATA

            if ending == "exec":
                child.do("exec")
            elif ending == "exit":
                assert child.end()["code"] == 0
            else:
                # The driver keeps a dead parent's memory for as long as a child has its descriptors.
                orphan = tenant.host_pid(child.do("fork")["pid"])
                assert child.end()["code"] == 0
                os.kill(orphan, signal.SIGKILL)

            await_no_space(swap_file)
        eventually(lambda: lender.gpu(tenant)["memory_used_bytes"] == 0, "nothing is charged")
        lender.gpuslice("resume", tenant.id)
        assert Data(tenant.with_context(), DATA).is_whole()


def test_a_suspended_container_that_ends_leaves_no_memory_and_no_mount(new_machine):
    with lending(new_machine) as lender:
        tenant, _ = with_data(lender, "tenant")
        lender.gpuslice("suspend", tenant.id)
        with swap_file_of(workload_pid(tenant)) as swap_file:
            assert tenant.end() == 0

            await_no_space(swap_file)
        assert lender.machine.json("ps") == []
        with open("/proc/self/mounts") as mounts:
            assert [line for line in mounts if str(lender.machine.state / "slices") in line] == []
        eventually(lambda: lender.machine.used() == 0, "the card is empty")


@pytest.mark.parametrize("is_out", [False, True], ids=["on-the-card", "swapped-out"])
def test_swap_space_shrinks_with_what_a_borrower_holds(new_machine, is_out):
    with lending(new_machine) as lender:
        tenant, data = with_data(lender, "tenant")
        await_space(pid := workload_pid(tenant), DATA)
        with swap_file_of(pid) as swap_file:
            if is_out:
                # The block's copy lies before those of the context, which stay.
                lender.gpuslice("suspend", tenant.id)
                lender.gpuslice("resume", tenant.id)

            tenant.do("free", data.block)

            eventually(lambda: allocated(swap_file) <= UNIT, "it has only what its context needs")


@pytest.mark.parametrize("is_out", [False, True], ids=["on-the-card", "swapped-out"])
def test_a_block_that_is_shared_by_ipc_stays_for_both_processes(new_machine, is_out):
    with lending(new_machine) as lender:
        owner = lender.borrower("owner", 6 * UNIT).with_context()
        shared, private, other = Data(owner, UNIT), Data(owner, UNIT), owner.spawn().with_context()
        if is_out:
            lender.gpuslice("suspend", owner.id)
            lender.gpuslice("resume", owner.id)
        opened = other.do("ipc-open", owner.do("ipc-handle", shared.block)["handle"])["block"]

        for _ in range(2):
            lender.gpuslice("suspend", owner.id)
            shown = lender.gpu(owner)
            assert (shown["memory_fixed_bytes"] // UNIT, shown["memory_swapped_bytes"] >= UNIT) == (1, True)
            lender.gpuslice("resume", owner.id)
            assert shared.is_whole(other, opened) and private.is_whole()
            shared.change()


def scribble(file, start=16, length=16 << 10):
    os.pwrite(file, b"\xff" * length, start)


# Offsets are from region/src/swap/layout.rs and region/src/ledger/layout.rs.
LIES = {
    "scribbled rows": ("swap", scribble),
    "scribbled data": ("swap", lambda file: scribble(file, ACCOUNT)),
    "no head": ("swap", lambda file: os.pwrite(file, bytes(16), 0)),
    "a huge swap file": ("swap", lambda file: os.ftruncate(file, 1 << 50)),
    "an empty swap file": ("swap", lambda file: os.ftruncate(file, 0)),
    "all swapped out": ("swap", lambda file: os.pwrite(file, (1 << 40).to_bytes(8, "little") * 2, (512 + 8) * 8)),
    "nothing charged": ("ledger", lambda file: os.pwrite(file, bytes(6), (512 + 8) * 8)),
    "a scribbled ledger": ("ledger", scribble),
}


@pytest.mark.simulated("the guard is judged on a card by test_guard.py")
@pytest.mark.parametrize("lie", LIES)
def test_a_liar_costs_the_others_no_data_and_a_guarantee_no_room(new_machine, lie):
    with lending(new_machine, "--cards", f"{(ROOM_FOR_ONE + GUARANTEE) // MiB}Mi") as lender:
        lender.machine.configure(placement={"headroom": "0", "min_memory": "32Mi"})
        guaranteed = lender.guaranteed("guaranteed", GUARANTEE).with_context()
        rest = guaranteed.do("info")["free"]
        (honest, data), (liar, _) = with_data(lender, "honest"), with_data(lender, "liar")
        pid, (name, tell) = workload_pid(liar), LIES[lie]
        # Stopped, its limiter cannot put the truth back.
        os.kill(pid, signal.SIGSTOP)
        with swap_file_of(pid) as swap_file, slice_file(pid, name).open("r+b", buffering=0) as file:
            tell(file.fileno())
            data.ask()
            honest.has_answered(within=1.5)

            eventually(lambda: guaranteed.can_take(rest), "the guarantee has its room", 30)

            liar.kill()
            assert data.answer()
            await_no_space(swap_file)
