"""Eight mixed tenants on one card are started, updated and killed at random, while the card's own figure is sampled.

`GPUSLICE_TEST_SOAK_SECONDS` sets the length, and `GPUSLICE_TEST_SEED` the choices. A violation does not end the run.
"""

import math
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import pytest

from harness import OUT_OF_MEMORY, REAL, SLACK, TIMEOUT, UNKNOWN, MiB, frameworks
from harness.rates import MILLISECOND, SECOND, now

SECONDS = float(os.environ.get("GPUSLICE_TEST_SOAK_SECONDS", "300" if REAL else "3"))
SEED = os.environ.get("GPUSLICE_TEST_SEED", "1")

SEATS = 8
LIMITS = [size * MiB for size in (1536, 2048, 3072, 4096)]
CAPS = [10, 20, 35, 50, 100]
BLOCKS = [size * MiB for size in (64, 128, 256)]
POOLS = ["default-pool", "pool", "graph"]
ROUTES = ["alloc", "pitch", "vmm", "vmm-released", "array", "mipmap", "exported", *POOLS]
# How long a killed process's memory may take to leave the card, in seconds.
LINGER = 2 if REAL else 0.5


@dataclass
class Allowance:
    """For this span of time, the tenant may hold this much."""

    size: int
    start: float
    end: float = math.inf


class Tenant:
    """One container's life. Its methods with no arguments are the things that may happen in it."""

    def __init__(self, soak, dice, is_torch):
        self.soak, self.machine, self.dice, self.is_torch = soak, soak.machine, dice, is_torch
        self.limit = self.first_limit = dice.choice(LIMITS)
        self.allowances = [Allowance(self.limit, time.monotonic())]
        self.held = 0
        self.pid = None
        command = frameworks.tenant("torch") if is_torch else []
        self.session = self.machine.run(*command, devices=0, memory=f"{self.limit >> 20}Mi", compute=dice.choice(CAPS))

    def allowed(self, start, end):
        return max((each.size for each in self.allowances if each.start <= end and start <= each.end), default=0)

    def allow(self, size):
        last = self.allowances[-1]
        self.allowances.append(Allowance(size, time.monotonic()))
        last.end = time.monotonic() + (LINGER if size < last.size else 0)

    def warm_up(self):
        """Kernels are loaded at their first use, for which a full slice would have no room."""
        self.pid = self.session.host_pid(self.session.do("status")["pid"])
        self.session.with_context()
        if self.is_torch:
            self.session.do("prepare", "vector")
        self.session.take(BLOCKS[0])
        self.release()
        self.work()
        self.soak.count("torch starts" if self.is_torch else "workload starts")

    def take(self, route, size, most):
        reply = self.session.attempt("fill", route, size, most)
        self.held += reply["blocks"] * size
        self.soak.count("blocks", reply["blocks"])
        # After a shrink, a pool can still hand out what it reserved under the earlier limit.
        allowed = self.allowances[-1].size if route in POOLS else self.limit
        assert not reply["blocks"] or self.held <= allowed, f"{route}: {self.held} bytes within {allowed}"
        if reply["error"]:
            room = self.limit - self.machine.charged(self.session)
            is_refusal = reply["error"] == OUT_OF_MEMORY or (route, reply["error"]) == ("managed", UNKNOWN)
            # A mipmap or a pool asks for more than the block.
            assert is_refusal and room < 2 * size + 64 * MiB, f"{route} of {size} with room for {room}: {reply}"
            self.soak.count("refusals")

    def fill(self):
        route, size = self.dice.choice(ROUTES), self.dice.choice(BLOCKS)
        self.take(route, size, self.limit // size + 1)

    def nibble(self):
        self.take(self.dice.choice([*ROUTES, "managed", "managed"]), 32 * MiB, self.dice.randint(1, 3))

    def fill_to_the_brim(self):
        for size in (256 * MiB, 32 * MiB):
            self.take("alloc", size, self.limit // size + 1)

    def release(self):
        self.session.do("free-all")
        self.held = 0
        if self.is_torch:
            assert self.session.do("add-up", 1000)["sum"] == 499500
        else:
            self.session.do("trim")
            self.mark = (self.session.take(2 * MiB), self.dice.randrange(1, 256))
            self.session.do("write", *self.mark)
        # Only now must a slice that was shrunk be within its limit.
        self.allow(self.limit)

    def begin_work(self):
        job = ["vector"] if self.is_torch else ["kernels", self.dice.choice([1, 5]) * MILLISECOND, 2]
        self.session.send("work", *job, now() + int(self.dice.uniform(0.1, 0.4) * (4 if REAL else 1) * SECOND))

    def finish_work(self):
        reply = self.session.receive()
        assert reply.get("error") == 0, f"work: {reply}"
        self.soak.count("batches", len(reply["ends"]))
        if not self.is_torch:
            assert self.session.do("read", self.mark[0])["byte"] == self.mark[1], "its data has changed"

    def work(self):
        self.begin_work()
        self.finish_work()

    def update(self):
        self.begin_work()
        # libcuda gives a pool addresses for twice the total that it saw at cuInit: see docs/reference/memory.md.
        self.limit = self.dice.choice([limit for limit in LIMITS if limit <= 2 * self.first_limit])
        self.allow(max(self.limit, self.allowances[-1].size))
        change = ["--memory", f"{self.limit >> 20}Mi", "--compute", self.dice.choice(CAPS)]
        self.machine.gpuslice("update", self.session.id, *change)
        self.soak.count("updates")
        self.finish_work()

    def die(self):
        """In the middle of its kernels, or of its allocations."""
        if self.dice.random() < 0.5:
            self.begin_work()
        else:
            self.session.send("fill", "alloc", 2 * MiB, self.limit // MiB)
        time.sleep(self.dice.uniform(0, 0.1))
        self.soak.count("kills")
        self.kill()

    def kill(self):
        self.session.kill()
        self.allow(0)


class Soak:
    def __init__(self, machine):
        self.machine = machine
        self.idle = machine.nvml()[0]["used"]
        self.began = time.monotonic()
        self.tenants, self.violations, self.counted = [], [], []
        self.peak, self.card_margin, self.tenant_margin = 0, math.inf, math.inf

    def count(self, what, number=1):
        self.counted.append((what, number))

    def violation(self, text):
        self.violations.append(f"{time.monotonic() - self.began:.1f} s: {text[-600:]}")

    def is_over(self):
        return time.monotonic() - self.began > SECONDS

    def survives(self, tenant, *steps):
        for step in steps:
            try:
                step()
            except Exception as error:  # noqa: BLE001 (it is reported at the end)
                self.violation(f"{error!r} in {step.__name__} of {'torch' if tenant.is_torch else 'a workload'}")
                tenant.kill()
                time.sleep(1)
                return False
        return True

    def occupy(self, seat):
        """One tenant after another. The last is left running, and full."""
        dice = random.Random(f"{SEED}/{seat}")
        is_torch = REAL and seat < 2 and not frameworks.missing("torch")
        is_last = False
        while not is_last:
            is_last = self.is_over() and any(each.dice is dice for each in self.tenants)
            tenant = Tenant(self, dice, is_torch)
            self.tenants.append(tenant)
            if not self.survives(tenant, tenant.warm_up):
                continue
            if is_last:
                self.survives(tenant, tenant.fill_to_the_brim)
            elif self.lives(tenant):
                self.survives(tenant, tenant.die)

    def lives(self, tenant):
        for _ in range(tenant.dice.randint(1, 6)):
            steps = [tenant.fill, tenant.fill, tenant.nibble, tenant.work, tenant.update, tenant.release]
            tenant.dice.shuffle(steps)
            if not self.survives(tenant, *steps):
                return False
            if self.is_over():
                break
        return True

    def sample(self):
        """Holds the card's figure against the sum of the limits, and each process's against its own."""
        start = time.monotonic()
        card = self.machine.nvml()[0]
        end = time.monotonic()
        used, by_pid = card["used"] - self.idle, {each["pid"]: each["used"] for each in card["processes"]}
        allowed = [(tenant.pid, size) for tenant in self.tenants if (size := tenant.allowed(start, end))]
        total = sum(size for _, size in allowed)

        self.count("samples")
        self.peak = max(self.peak, used)
        if allowed:
            self.card_margin = min(self.card_margin, total - used)
        if used > total + SLACK * max(1, len(allowed)):
            self.violation(f"the card holds {used >> 20} MiB, and the limits add up to {total >> 20}")
        for pid, size in allowed:
            self.tenant_margin = min(self.tenant_margin, size - by_pid.get(pid, 0))
            if by_pid.get(pid, 0) > size + SLACK:
                self.violation(f"process {pid} holds {by_pid[pid] >> 20} MiB of {size >> 20}")
        return used

    def sample_while(self, condition):
        while condition():
            self.sample()
            time.sleep(0.02)


@pytest.mark.whole_card
@pytest.mark.timeout(SECONDS + 4 * TIMEOUT)
def test_tenants_that_come_change_and_die_never_pass_their_limits_and_leave_the_card_empty(
    new_machine, record_property
):
    soak = Soak(new_machine() if REAL else new_machine("--cards", "64Gi"))
    with ThreadPoolExecutor(SEATS) as threads:
        seats = [threads.submit(soak.occupy, seat) for seat in range(SEATS)]
        soak.sample_while(lambda: wait(seats, timeout=0).not_done)
        # With the dead gone and every survivor full, the sum of the limits leaves the least room for an error.
        settled = time.monotonic() + LINGER + 0.2
        soak.sample_while(lambda: time.monotonic() < settled)
        full = soak.sample()
        for tenant in soak.tenants:
            tenant.kill()
    gone = time.monotonic() + 10
    soak.sample_while(lambda: soak.sample() > SLACK and time.monotonic() < gone)
    left = soak.sample()

    counts = Counter()
    for what, number in soak.counted:
        counts[what] += number
    record_property("seed", SEED)
    record_property("seconds", round(time.monotonic() - soak.began))
    record_property("counts", dict(counts))
    record_property("peak_mib", soak.peak / MiB)
    record_property("all_full_mib", full / MiB)
    record_property("least_margin_of_the_card_mib", soak.card_margin / MiB)
    record_property("least_margin_of_a_tenant_mib", soak.tenant_margin / MiB)
    record_property("left_mib", left / MiB)
    record_property("violation_count", len(soak.violations))
    record_property("violations", soak.violations[:40])

    for seat in seats:
        seat.result()
    assert not soak.violations
    assert min(counts[what] for what in ("kills", "updates", "refusals", "batches")) >= SEATS
    assert full > SEATS * (min(LIMITS) - 64 * MiB)
    assert left <= SLACK
    assert soak.machine.json("ps") == []
