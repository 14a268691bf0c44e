"""What `ps`, a scrape, `serve`, a start and an update cost on a host with many slices.

Each slice is a real container, whose one process has a context and a block. No real card holds that many contexts.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from pathlib import Path
from statistics import median

from bench.results import Row
from bench.stage import Case, Skipped, Stage
from harness import BIN, REAL, Machine, MiB, eventually
from harness.daemon import Daemon

FEW, MANY = 200, 2000
CARDS = "2048Gi,2048Gi"
BATCH = 50
ROUNDS = 15
SCRAPE_EVERY_SECONDS, WATCHED_SECONDS = 15, 30
# Each figure's unit, and the most that it may be with `FEW` slices.
TARGETS: dict[str, tuple[str, int | None]] = {
    "`ps`": ("ms", 50),
    "a scrape": ("ms", 50),
    "`serve`, CPU": ("% of a core", 1),
    "`serve`, memory": ("MiB", 30),
    "one more container's whole life": ("ms", None),
    "`update`": ("ms", None),
}
MOST_GROWTH = 10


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


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1e3


def measure(machine: Machine, slices: int) -> list[float]:
    """In the order of `TARGETS`."""

    def ps() -> None:
        subprocess.run([BIN / "gpuslice", "ps"], env=machine.env, stdout=subprocess.DEVNULL, check=True)

    daemon = Daemon(machine)
    pid = daemon.process.pid
    assert sum(sample.name == "gpuslice_slice_memory_used_bytes" for sample in daemon.samples()) == slices
    assert sum(len(entry["processes"]) for entry in machine.json("ps")) == slices
    rounds = [(milliseconds(ps), milliseconds(daemon.scrape)) for _ in range(ROUNDS)]

    # Linux's clock for the CPU time of a whole process, which counts the threads that have ended too.
    clock = ~pid << 3 | 2
    cpu, began = time.clock_gettime(clock), time.monotonic()
    for _ in range(WATCHED_SECONDS // SCRAPE_EVERY_SECONDS):
        daemon.scrape()
        time.sleep(SCRAPE_EVERY_SECONDS)
    share = 100 * (time.clock_gettime(clock) - cpu) / (time.monotonic() - began)
    peak_kib = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    daemon.process.terminate()
    return [*(median(times) for times in zip(*rounds, strict=True)), share, int(peak_kib) / 1024, *changes(machine)]


def changes(machine: Machine) -> list[float]:
    """Each of these reads every record, and looks at every policy."""
    newcomer, first = machine.bundle(memory="1Gi"), machine.json("ps")[0]["id"]
    newcomer.add_program("true")
    caps = cycle((10, 20))
    works = (lambda: newcomer.run("true"), lambda: machine.gpuslice("update", first, "--compute", next(caps)))
    medians = [median(milliseconds(work) for _ in range(ROUNDS)) for work in works]
    machine.gpuslice("update", first, "--compute", 100)
    return medians


def slices(stage: Stage) -> Iterator[Row]:
    if REAL:
        raise Skipped(f"needs the simulated driver, for {MANY} contexts")
    with stage.new_machine("--cards", CARDS) as machine, closing(Crowd(machine)) as crowd:
        machine.configure(placement={"strategy": "spread"})
        crowd.grow_to(FEW)
        few = measure(machine, FEW)
        for (what, (unit, most)), figure in zip(TARGETS.items(), few, strict=True):
            row = Row(f"{what}, {FEW} slices", unit, figure)
            if most:
                row.target, row.met = f"under {most}", figure < most
            yield row

        crowd.grow_to(MANY)
        for (what, (unit, _)), figure, before in zip(TARGETS.items(), measure(machine, MANY), few, strict=True):
            growth, target = figure / before, f"at most {MOST_GROWTH} times that at {FEW}"
            yield Row(
                f"{what}, {MANY} slices", unit, figure, target=target, met=growth <= MOST_GROWTH, more={"ratio": growth}
            )


CASES = [Case("scale/slices", slices, timeout=1800)]
