"""Random sequences from real processes that fork, exec and die, against a model of what they hold.

`lib-inject/tests/model` tries many more sequences of raw requests, but all in one process.
"""

import os
import random
import select
import signal
from dataclasses import dataclass, field

import pytest

from harness import GiB, MiB, Workload

pytestmark = pytest.mark.simulated("the model foretells each refusal to the byte")

LIMIT = 6 * GiB
STEPS = 250
MOST_WORKERS = 6
# With these in the first slots, some workers get a slot that has a robust futex, and some do not.
BYSTANDERS, BYSTANDERS_BLOCK = 13, 2 * MiB


@dataclass(eq=False)
class Block:
    size: int
    maker: "Life"


@dataclass(eq=False)
class Life:
    """What one program holds. That lasts until the program and each child that it forked have gone."""

    process: Workload | None
    blocks: dict[int, Block] = field(default_factory=dict)
    forks: list[int] = field(default_factory=list)


class World:
    def __init__(self, machine, seed):
        self.machine, self.choose, self.lives = machine, random.Random(seed), []
        self.root = machine.bundle(memory="6Gi", devices=machine.first_in_cuda.uuid).start()
        # So that a worker which it forks finds a limiter that is not its own.
        self.root.do("nvml")
        self.outsider = machine.outside().with_context()
        self.outside = machine.used()
        # A context is charged for its managed pages, which the card does not count until they are touched.
        probe = self.root.spawn().with_context()
        self.context = machine.charged(self.root)
        self.untouched = self.context - self.outside
        probe.kill()
        for bystander in (self.root.spawn() for _ in range(BYSTANDERS)):
            bystander.do("device", 0)
            bystander.take(BYSTANDERS_BLOCK, "unmapped")

    def workers(self):
        return [life for life in self.lives if life.process]

    def lasting(self):
        return [life for life in self.lives if life.process or life.forks]

    def used(self):
        blocks = {block for life in self.lasting() for block in life.blocks.values()}
        return BYSTANDERS * BYSTANDERS_BLOCK + len(self.lasting()) * self.context + sum(block.size for block in blocks)

    def on_the_card(self):
        return self.outside + self.used() - len(self.lasting()) * self.untouched

    def begin(self, process):
        fits = self.used() + self.context <= LIMIT
        assert (process.attempt("context", 0)["error"] == 0) == fits
        if fits:
            self.lives.append(Life(process))
        else:
            process.kill()

    def start(self, _life):
        if len(self.workers()) < MOST_WORKERS:
            self.begin(self.choose.choice([self.root.spawn, self.root.fork])())

    def allocate(self, life):
        size = self.choose.randrange(1, 400) * 2 * MiB
        fits = self.used() + size <= LIMIT
        reply = life.process.attempt("take", "alloc", size)
        assert (reply["error"] == 0) == fits
        if fits:
            life.blocks[reply["block"]] = Block(size, life)

    def fail_in_the_driver(self, life):
        rest = self.outsider.take(self.outsider.do("info")["free"])
        assert not life.process.can_take(2 * MiB)
        self.outsider.do("free", rest)

    def free(self, life):
        if life.blocks:
            number = self.choose.choice(list(life.blocks))
            life.process.do("free", number)
            del life.blocks[number]

    def duplicate(self, life):
        others = [other for other in self.workers() if other is not life]
        offers = [(other, *entry) for other in others for entry in other.blocks.items() if entry[1].maker is other]
        if offers:
            maker, number, block = self.choose.choice(offers)
            handle = maker.process.do("ipc-handle", number)["handle"]
            life.blocks[life.process.do("ipc-open", handle)["block"]] = block

    def free_the_parent(self, life):
        life.process.do("reset")
        life.process.with_context()
        life.blocks.clear()

    def fork(self, life):
        life.forks.append(os.pidfd_open(self.root.host_pid(life.process.fork().pid)))

    def kill(self, life):
        life.process.kill()
        life.process = None

    def exec(self, life):
        process, life.process = life.process, None
        process.do("exec")
        self.begin(process)

    def kill_a_fork(self, _life=None):
        if parents := [life for life in self.lives if life.forks]:
            fork = self.choose.choice(parents).forks.pop()
            signal.pidfd_send_signal(fork, signal.SIGKILL)
            select.select([fork], [], [])
            os.close(fork)

    def step(self):
        if not self.workers():
            self.kill_a_fork()
            return self.start(None)
        weights = {self.allocate: 8, self.duplicate: 4, self.free: 3, self.start: 3, self.fork: 2, self.kill_a_fork: 2}
        weights |= dict.fromkeys([self.fail_in_the_driver, self.free_the_parent, self.kill, self.exec], 1)
        (action,) = self.choose.choices(list(weights), list(weights.values()))
        return action(self.choose.choice(self.workers()))


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUSLICE_TEST_SEEDS", "3"))))
def test_the_ledger_and_the_card_equal_the_model_after_each_step(machine, seed):
    world = World(machine, seed)

    for step in range(STEPS):
        world.step()
        assert (machine.charged(world.root), machine.used()) == (world.used(), world.on_the_card()), f"step {step}"
        # Not always: a look clears the dead away, which the next allocation must do for itself.
        if world.workers() and world.choose.random() < 0.3:
            assert world.workers()[0].process.do("info")["free"] == LIMIT - world.used(), f"step {step}"
