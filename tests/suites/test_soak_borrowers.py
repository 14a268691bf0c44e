"""Borrowers that do not fit together are suspended, stopped and killed at random, and so is the arbiter, while
guarantees come and go.

`GPUSLICE_TEST_SOAK_SECONDS` sets the length, and `GPUSLICE_TEST_SEED` the choices. A violation does not end the run.
"""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness import OUT_OF_MEMORY, REAL, SLACK, TIMEOUT, MiB, eventually
from harness.borrowing import UNIT
from harness.rates import MILLISECOND, SECOND, now
from harness.swap_data import Data, lending, peak, workload_pid

SECONDS = float(os.environ.get("GPUSLICE_TEST_SOAK_SECONDS", "60" if REAL else "5"))
SEED = os.environ.get("GPUSLICE_TEST_SEED", "1")

SEATS = 5
LIMIT = 4 * UNIT
GUARANTEE = 2 * UNIT
# Any one borrower fits beside the guarantee and what the others cannot move, so nothing is refused for the card's sake.
ROOM = 9 * UNIT
ROUTES = ["alloc", "alloc", "vmm", "vmm-released", "pool"]
BLOCKS = [4096, UNIT // 16, UNIT // 2, UNIT]


class Borrower:
    """One container's life. Its methods with no arguments are the things that may happen in it."""

    def __init__(self, soak, dice):
        self.soak, self.lender, self.dice = soak, soak.lender, dice
        self.session = self.lender.borrower("borrower", LIMIT, compute=dice.choice([30, 100, 100]))
        self.blocks = []

    def begin(self):
        self.pid = workload_pid(self.session)
        # Kernels are loaded at their first use, for which a full slice would have no room.
        self.session.with_context().do("launch", MILLISECOND, 1)
        self.blocks.append(Data(self.session, 2 * UNIT))

    def take(self):
        route, size = self.dice.choice(ROUTES), self.dice.choice(BLOCKS)
        size = size if route in ("alloc", "pool") else max(size, 2 * MiB)
        reply = self.session.attempt("take", route, size)
        if reply["error"]:
            # A pool asks for more than the block.
            room = self.session.do("info")["free"]
            assert reply["error"] == OUT_OF_MEMORY and room < size + 32 * MiB, f"{size} with room for {room}: {reply}"
        else:
            self.blocks.append(Data(self.session, size, block=reply["block"]))

    def free(self):
        if len(self.blocks) > 1:
            self.session.do("free", self.blocks.pop(self.dice.randrange(len(self.blocks))).block)
            self.session.do("trim")

    def check(self):
        assert all(data.is_whole() for data in self.blocks), "its data has changed"
        self.dice.choice(self.blocks).change()

    def rest(self):
        time.sleep(self.dice.uniform(0, 0.2))

    def while_working(self, meanwhile):
        self.session.send("work", "kernels", 2 * MILLISECOND, 2, now() + int(self.dice.uniform(0.05, 0.3) * SECOND))
        time.sleep(self.dice.uniform(0, 0.05))
        meanwhile()
        assert (reply := self.session.receive()).get("error") == 0, f"work: {reply}"

    def suspend(self):
        self.while_working(lambda: [self.lender.gpuslice(verb, self.session.id) for verb in ("suspend", "resume")])

    def stop(self):
        def pause():
            os.kill(self.pid, signal.SIGSTOP)
            self.rest()
            os.kill(self.pid, signal.SIGCONT)

        self.while_working(pause)

    def die(self):
        """On the card, off it, or on its way."""
        self.check()
        self.soak.counted.append(("swaps", self.lender.swaps([self.session]).outs))
        self.rest()
        self.blocks[0].ask()
        time.sleep(self.dice.uniform(0, 0.05))


class Soak:
    def __init__(self, lender):
        self.lender, self.began = lender, time.monotonic()
        self.violations, self.counted = [], []

    def until_over(self):
        """Each part has one go at least."""
        yield
        while time.monotonic() - self.began < SECONDS:
            yield

    def survives(self, step):
        try:
            step()
        except Exception as error:  # noqa: BLE001 (it is reported at the end)
            self.violations.append(f"{time.monotonic() - self.began:.1f} s: {step.__name__}: {error!r}"[:1000])
            return False
        self.counted.append((step.__name__, 1))
        return True

    def occupy(self, seat):
        dice = random.Random(f"{SEED}/{seat}")
        for _ in self.until_over():
            it = Borrower(self, dice)
            steps = [it.take, it.take, it.free, it.check, it.check, it.rest, it.suspend, it.stop] * dice.randint(1, 2)
            dice.shuffle(steps)
            all(map(self.survives, [it.begin, *steps, it.die]))
            it.session.kill()

    def guarantee(self):
        tenant = self.lender.guaranteed("guaranteed", GUARANTEE)
        try:
            data = Data(tenant.with_context(), tenant.do("info")["free"] - (SLACK if REAL else 0))
            time.sleep(0.3)
            assert data.is_whole(), "its data has changed"
        finally:
            tenant.kill()

    def kill_arbiter(self):
        time.sleep(1.7)
        for pid, role in self.lender.machine.daemons().items():
            if role == "serve":
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def repeat(self, step):
        for _ in self.until_over():
            self.survives(step)


@pytest.mark.whole_card
@pytest.mark.timeout(SECONDS + 4 * TIMEOUT)
def test_borrowers_keep_their_data_whatever_happens_and_leave_nothing_behind(new_machine, record_property):
    with lending(new_machine) as lender:
        lender.shrink(ROOM)
        soak = Soak(lender)
        with ThreadPoolExecutor(SEATS + 2) as threads:
            parts = [threads.submit(soak.occupy, seat) for seat in range(SEATS)]
            parts += [threads.submit(soak.repeat, step) for step in (soak.guarantee, soak.kill_arbiter)]
        counts = Counter()
        for what, number in soak.counted:
            counts[what] += number
        record_property("seed", SEED)
        record_property("counts", dict(counts))
        record_property("violations", soak.violations[:40])

        for part in parts:
            part.result()
        assert not soak.violations
        assert min(counts[what] for what in ("swaps", "suspend", "stop", "die")) >= SEATS and counts["guarantee"] > 0
        assert peak(lender) <= ROOM
        assert lender.machine.json("ps") == []
        assert list(lender.machine.state.glob("slices/*")) == []
        eventually(lambda: lender.machine.used() <= (SLACK if REAL else 0), "the card is empty")
