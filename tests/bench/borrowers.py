"""What the arbiter costs on a host with many borrowers.

Two borrowers take each other's room, beside a crowd of idle ones on the same cards. The crowd stays within its reserves,
since no host could promise swap space to so many. The arbiter watches each of them, and goes through all in each decision.
"""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path

from bench.interleave import GROWTH, growth, milliseconds, pairs
from bench.results import Row
from bench.scale import Crowd
from bench.stage import Case, Skipped, Stage
from harness import REAL, Machine, MiB, eventually
from harness.borrowing import SIM_OPTIONS, Lender
from harness.daemon import Daemon
from harness.swap_data import ROOM_FOR_ONE, with_data

FEW = 200
CARDS = 2
RESERVE = 96 * MiB
# What the arbiter counts for swapping one process that has its whole reserve.
OVERHEAD = 16 * MiB + RESERVE // 512
SWAPS = 10
IDLE_SECONDS = 10


class Borrowers(Crowd):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        # With a context, each would have a thread that copies in the simulator, and thousands of those fill the CPUs.
        self._template.spec["process"]["args"][-3:] = ["device 0", f"take unmapped {64 * MiB}", "-"]
        self._template.spec["annotations"] |= {
            "gpuslice.dev/memory": f"{2 * RESERVE // MiB}Mi",
            "gpuslice.dev/reserve": f"{RESERVE // MiB}Mi",
        }

    def grow_to(self, size: int) -> None:
        super().grow_to(size)
        # It serves the folder in which they were started.
        for pid, job in self._machine.daemons().items():
            if job == "supervise":
                os.kill(pid, signal.SIGTERM)
        eventually(lambda: not self._machine.daemons(), "the daemon has ended")


class Host:
    """A machine with so many borrowers, and `serve`."""

    def __init__(self, cleanup: ExitStack, borrowers: int) -> None:
        card = f"{(borrowers // CARDS * (RESERVE + OVERHEAD) + ROOM_FOR_ONE) // MiB}Mi"
        machine = cleanup.enter_context(Stage.new_machine("--cards", ",".join([card] * CARDS), *SIM_OPTIONS))
        self._lender = lender = Lender(machine)
        machine.configure(placement=machine.settings["placement"] | {"strategy": "spread"}, log_level="warn")
        cleanup.enter_context(closing(Borrowers(machine))).grow_to(borrowers)
        cleanup.enter_context(lender)
        self._pid = Daemon(machine).process.pid
        self._pair, data = zip(*(with_data(lender, name) for name in ("first", "second")), strict=True)
        self._data = cycle(data)
        tasks = Path(f"/proc/{self._pid}/task").iterdir()
        self._thread = next(task for task in tasks if (task / "comm").read_text() == "arbiter\n")
        self._wakes = 0

    def wake(self) -> float:
        data = next(self._data)
        self._wakes += 1
        began = time.perf_counter()
        assert data.is_whole()
        return (time.perf_counter() - began) * 1e3

    def arbiter_ms(self) -> float:
        return int((self._thread / "schedstat").read_text().split()[0]) / 1e6

    def cpu_per_swap(self) -> float:
        before = self.arbiter_ms()
        for _ in range(SWAPS):
            self.wake()
        return (self.arbiter_ms() - before) / SWAPS

    def has_swapped_each_time(self) -> bool:
        return self._lender.swaps(self._pair).ins >= self._wakes

    def peak_mib(self) -> float:
        return int(Path(f"/proc/{self._pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def idle_shares(small: Host, large: Host) -> tuple[float, float]:
    before = small.arbiter_ms(), large.arbiter_ms()
    percent = 100 / milliseconds(lambda: time.sleep(IDLE_SECONDS))
    return (small.arbiter_ms() - before[0]) * percent, (large.arbiter_ms() - before[1]) * percent


def borrowers(_stage: Stage) -> Iterator[Row]:
    if REAL:
        raise Skipped(f"needs the simulated driver, for {GROWTH * FEW} borrowers")
    with ExitStack() as cleanup:
        small, large = Host(cleanup, FEW), Host(cleanup, GROWTH * FEW)
        yield from growth("a wake that must make room", "ms", FEW, "borrowers", pairs(Host.wake, small, large))
        yield from growth("the arbiter, CPU for a swap", "ms", FEW, "borrowers", pairs(Host.cpu_per_swap, small, large))
        assert small.has_swapped_each_time() and large.has_swapped_each_time()
        yield from growth("the arbiter, CPU at rest", "% of a core", FEW, "borrowers", [idle_shares(small, large)])
        yield from growth("`serve`, memory", "MiB", FEW, "borrowers", [(small.peak_mib(), large.peak_mib())])


CASES = [Case("scale/borrowers", borrowers, timeout=2400)]
