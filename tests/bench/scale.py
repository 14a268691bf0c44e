"""What `ps`, a scrape, `serve`, a start and an update cost on a host with many slices.

Each slice is a real container, whose one process has a context and a block. No real card holds that many contexts.
A small host and a large one run side by side, and are measured in turns.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path

from bench.interleave import GROWTH, growth, milliseconds, pairs, time_command
from bench.results import Row
from bench.stage import Case, Skipped, Stage
from harness import BIN, REAL, Machine, MiB, eventually
from harness.daemon import Daemon

FEW = 200
MANY = GROWTH * FEW
CARDS = "2048Gi,2048Gi"
BATCH = 50
SCRAPE_EVERY_SECONDS, WATCHED_SECONDS = 15, 30


class Crowd:
    """Detached containers on one rootfs. All read one pipe, and end when it is closed."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._template = machine.bundle(memory="1Gi")
        spec = self._template.spec
        spec["root"]["path"] = str(self._template.rootfs)
        spec["process"]["args"] += ["context 0", f"take alloc {64 * MiB}", "-"]
        spec["linux"]["namespaces"] = [{"type": "pid"}, {"type": "mount"}]
        self._stdin, self._keeps_them = os.pipe()
        self._answers = machine.folder / "answers"
        self._names: list[str] = []

    def grow_to(self, size: int) -> None:
        """A start reads every record. So each batch starts in an empty state folder, and its slices are moved over."""
        state = Path(self._machine.settings["state_dir"])
        nursery = state.with_name("nursery")
        (state / "slices").mkdir(parents=True, exist_ok=True)
        self._machine.configure(state_dir=nursery)
        try:
            while len(self._names) < size:
                batch = [f"{self._template.id}-{len(self._names) + number}" for number in range(BATCH)]
                self._names += batch
                _in_parallel(self._start, batch)
                for folder in (nursery / "slices").iterdir():
                    folder.rename(state / "slices" / folder.name)
        finally:
            self._machine.configure(state_dir=state)
        eventually(lambda: self._answers.read_text().count('"error":0') == 2 * size, "each has a context and a block")

    def _start(self, name: str) -> None:
        bundle = self._machine.folder / "bundles" / name
        bundle.mkdir()
        (bundle / "config.json").write_text(json.dumps(self._template.spec))
        command = [str(word) for word in self._template.command("run", "--detach", "--bundle", bundle, name)]
        with self._answers.open("a") as answers:
            subprocess.run(
                command, env=self._machine.env, stdin=self._stdin, stdout=answers, stderr=answers, check=True
            )

    def close(self) -> None:
        os.close(self._keeps_them)
        os.close(self._stdin)
        eventually(lambda: not self._machine.json("ps"), "the slices are released")
        _in_parallel(lambda name: self._template.call("delete", "--force", name, check=False), self._names)


def _in_parallel(work: Callable[[str], object], names: list[str]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(work, names))


class Host:
    """A machine with so many slices, and `serve`."""

    def __init__(self, cleanup: ExitStack, slices: int) -> None:
        self.machine = machine = cleanup.enter_context(Stage.new_machine("--cards", CARDS))
        machine.configure(placement={"strategy": "spread"})
        cleanup.enter_context(closing(Crowd(machine))).grow_to(slices)
        self.daemon = Daemon(machine)
        assert sum(sample.name == "gpuslice_slice_memory_used_bytes" for sample in self.daemon.samples()) == slices
        listed = machine.json("ps")
        assert sum(len(entry["processes"]) for entry in listed) == slices
        self._first, self._caps = listed[0]["id"], cycle((10, 20))
        self._newcomer = machine.bundle(memory="1Gi")
        self._newcomer.add_program("true")

    def ps(self) -> float:
        return time_command(self.machine, [BIN / "gpuslice", "ps"])

    def scrape(self) -> float:
        return milliseconds(self.daemon.scrape)

    def life(self) -> float:
        return milliseconds(lambda: self._newcomer.run("true"))

    def update(self) -> float:
        return milliseconds(lambda: self.machine.gpuslice("update", self._first, "--compute", next(self._caps)))

    def cpu_seconds(self) -> float:
        # Linux's clock for the CPU time of a whole process, which counts the threads that have ended too.
        return time.clock_gettime(~self.daemon.process.pid << 3 | 2)

    def peak_mib(self) -> float:
        return int(Path(f"/proc/{self.daemon.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def cpu_shares(small: Host, large: Host) -> tuple[float, float]:
    before, began = (small.cpu_seconds(), large.cpu_seconds()), time.monotonic()
    for _ in range(WATCHED_SECONDS // SCRAPE_EVERY_SECONDS):
        small.scrape()
        large.scrape()
        time.sleep(SCRAPE_EVERY_SECONDS)
    percent = 100 / (time.monotonic() - began)
    return (small.cpu_seconds() - before[0]) * percent, (large.cpu_seconds() - before[1]) * percent


def slices(_stage: Stage) -> Iterator[Row]:
    if REAL:
        raise Skipped(f"needs the simulated driver, for {MANY} contexts")

    def rows(what: str, unit: str, rounds: list[tuple[float, float]], most: int | None = None) -> list[Row]:
        few, many = growth(what, unit, FEW, "slices", rounds)
        if most:
            few.target, few.met = f"under {most}", few.gpuslice < most
        return [few, many]

    with ExitStack() as cleanup:
        small, large = Host(cleanup, FEW), Host(cleanup, MANY)
        yield from rows("`ps`", "ms", pairs(Host.ps, small, large), 50)
        yield from rows("a scrape", "ms", pairs(Host.scrape, small, large), 50)
        yield from rows("`serve`, CPU", "% of a core", [cpu_shares(small, large)], 1)
        yield from rows("`serve`, memory", "MiB", [(small.peak_mib(), large.peak_mib())], 30)
        small.daemon.process.terminate()
        large.daemon.process.terminate()
        yield from rows("one more container's whole life", "ms", pairs(Host.life, small, large))
        yield from rows("`update`", "ms", pairs(Host.update, small, large))


CASES = [Case("scale/slices", slices, timeout=1800)]
