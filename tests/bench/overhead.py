"""What the limiter costs a process that stays within its limit."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from bench.interleave import Samples, excess, in_turns, ratio
from bench.results import Row
from bench.stage import Case, Side, Stage
from harness import KiB, MiB, Session, Workload

# Where a process's memory happens to lie changes a short call's time by a few percent, so each side has several.
COPIES = 3


def start(stage: Stage, **request: object) -> Iterator[Row]:
    parents = {side: stage.tenant(side, **request) for side in stage.sides}
    resident: Samples = {side: [] for side in stage.sides}

    def start_one(side: Side, _round: int) -> float:
        child = parents[side].spawn()
        child.do("status")
        took = child.do("context", 0)["ns"]
        resident[side].append(int(child.do("status")["status"]["VmRSS"].split()[0]) / KiB)
        child.end()
        return float(took / 1e6)

    times = in_turns(8, {side: partial(start_one, side) for side in stage.sides})
    yield ratio("`cuInit` and a context", "ms", times, 1.05)
    yield excess("host memory of a process", "MiB", {side: resident[side] for side in times}, 1)


def ready_copy(stage: Stage, side: Side, **request: object) -> Session:
    tenant = stage.tenant(side, **request).with_context()
    # A small block that stays, as in any real program. With none, each free would hand a whole page back to the card.
    tenant.take(4 * KiB)
    tenant.do("launch", 0, 1)
    tenant.do("sync")
    # One core for all sides: cores differ, and the tenants never run at the same time.
    pid = tenant.host_pid(tenant.do("status")["pid"]) if side == "gpuslice" else tenant.process.pid
    os.sched_setaffinity(pid, {max(os.sched_getaffinity(0))})
    return tenant


def fill(tenants: list[Session]) -> int:
    return sum(tenant.do("fill", "alloc", 4 * KiB, 20_000)["blocks"] for tenant in tenants)


def calls(stage: Stage, **request: object) -> Iterator[Row]:
    def copies_of(side: Side) -> list[Session]:
        return [ready_copy(stage, side, **request) for _ in range(COPIES)]

    tenants: dict[Side, list[Session]] = {"bare": copies_of("bare"), "gpuslice": copies_of("gpuslice")}
    if peers := stage.on_peer(lambda: copies_of("peer")):
        tenants["peer"] = peers

    def measure(rounds: int, call: Callable[[Workload], float]) -> Samples:
        def on(side: Side, number: int) -> float:
            return call(tenants[side][number % COPIES])

        return in_turns(rounds, {side: partial(on, side) for side in tenants})

    def launch(tenant: Workload) -> float:
        # Fewer than the driver's queue holds, so that none waits for the GPU.
        took = tenant.do("launch", 0, 400)["ns"]
        tenant.do("sync")
        return float(took / 400 / 1e3)

    def allocate(size: int, count: int, tenant: Workload) -> float:
        reply = tenant.do("churn", size, count)
        assert reply["refused"] == 0, reply
        return float(reply["ns"] / count / 1e3)

    def allocations(suffix: str) -> Iterator[Row]:
        yield ratio(f"allocate and free 4 KiB{suffix}", "µs", measure(30, partial(allocate, 4 * KiB, 200)), 1.10)
        yield ratio(f"allocate and free 64 MiB{suffix}", "µs", measure(30, partial(allocate, 64 * MiB, 20)), 1.10)

    yield ratio("a kernel launch", "µs", measure(90, launch), None)
    yield from allocations("")
    for side in list(tenants):
        if side != "peer":
            fill(tenants[side])
        elif not stage.on_peer(lambda: fill(tenants["peer"])):
            del tenants[side]
    yield from allocations(", with 20,000 live blocks")


CASES = [Case("overhead/start", start), Case("overhead/calls", calls)]
