"""What one slice's calls cost when it has ten times the processes, or ten times the exported blocks.

The small slice and the large one run side by side, and are measured in turns.
"""

import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from bench.interleave import GROWTH, growth, pairs, time_command
from bench.results import Row
from bench.stage import Case, Stage
from harness import BIN, GiB, Machine, MiB, Session

CALLS = 20
LIMIT = 12 * GiB
BLOCK = 4 * MiB


@dataclass
class Crowded:
    machine: Machine
    # It has a context, and makes the calls that are timed.
    probe: Session


def add_processes(probe: Session, count: int) -> None:
    """Each holds a block and has no context, as no card has room for so many."""
    crowd = [probe.spawn() for _ in range(count)]
    for process in crowd:
        process.send("device", 0)
        process.send("take", "unmapped", BLOCK)
    replies = [process.receive(timeout=300) for process in crowd for _ in range(2)]
    assert all(reply.get("error") == 0 for reply in replies), replies


def add_exports(probe: Session, count: int) -> None:
    exporter = probe.spawn().with_context()
    for _ in range(count):
        exporter.do("ipc-handle", exporter.take(BLOCK))


def churn(size: int, refused: int) -> Callable[[Crowded], float]:
    def measure(crowded: Crowded) -> float:
        reply = crowded.probe.do("churn", size, CALLS)
        assert reply["refused"] == refused, reply
        return float(reply["ns"] / CALLS / 1e3)

    return measure


def memory_info(crowded: Crowded) -> float:
    return float(median(crowded.probe.do("info")["ns"] for _ in range(5)) / 1e3)


MEASURES: dict[str, tuple[str, Callable[[Crowded], float]]] = {
    "allocate and free": ("µs", churn(BLOCK, refused=0)),
    "a refusal": ("µs", churn(LIMIT, refused=CALLS)),
    "`cuMemGetInfo`": ("µs", memory_info),
    "`ps`": ("ms", lambda crowded: time_command(crowded.machine, [BIN / "gpuslice", "ps"])),
}


def compare(stage: Stage, things: str, few: int, add: Callable[[Session, int], None]) -> Iterator[Row]:
    def crowded(machine: Machine, count: int) -> Crowded:
        bundle = machine.bundle(memory=f"{LIMIT // GiB}Gi")
        # The probe keeps two pipes to each child.
        files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 4096)
        bundle.spec["process"]["rlimits"] = [{"type": "RLIMIT_NOFILE", "soft": files, "hard": files}]
        probe = bundle.start().with_context()
        add(probe, count)
        assert machine.charged(probe) > count * BLOCK
        return Crowded(machine, probe)

    with stage.new_machine() as second:
        small, large = crowded(stage.machine, few), crowded(second, GROWTH * few)
        for what, (unit, measure) in MEASURES.items():
            yield from growth(what, unit, few, things, pairs(measure, small, large))


def processes(stage: Stage) -> Iterator[Row]:
    return compare(stage, "processes", 100, add_processes)


def exports(stage: Stage) -> Iterator[Row]:
    return compare(stage, "exported blocks", 200, add_exports)


CASES = [Case("scale/processes", processes, timeout=400), Case("scale/exports", exports, timeout=120)]
