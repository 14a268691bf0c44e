"""Tenants side by side: caps, weights and priority. All work with 1 ms kernels."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median, quantiles

from bench import work
from bench.results import Row
from bench.stage import Case, Stage
from bench.work import MEDIUM, SETTLE, UNCAPPED_SETTLE, ends_of, rate_alone, ready, together, warmed
from harness import Workload
from harness.rates import MILLISECOND, now, rate


def shares(stage: Stage, tenants: Sequence[Workload], settle: int = SETTLE) -> tuple[list[float], float]:
    alone = rate_alone(stage, MEDIUM)
    rates, load = together(stage, tenants, MEDIUM, settle)
    return [100 * each / alone for each in rates], load.busy


def near(what: str, share: float, wanted: int, points: int, busy: float, peer: float | None = None) -> Row:
    target, met = f"{wanted}, within {points} points", abs(share - wanted) <= points
    return Row(what, "%", share, peer=peer, target=target, met=met, more={"card busy": busy})


def three_caps(stage: Stage) -> Iterator[Row]:
    caps = (20, 30, 50)

    def on_peer() -> list[float]:
        # One after another: it finds its own host PID by watching which one appears on the card.
        tenants = [ready(stage, "peer", MEDIUM, compute=cap) for cap in caps]
        try:
            return shares(stage, tenants, work.SIDE_BY_SIDE_SETTLE)[0]
        finally:
            for tenant in tenants:
                tenant.kill()

    peer = stage.on_peer(on_peer)
    tenants = warmed([stage.tenant("gpuslice", compute=cap) for cap in caps])
    sliced, busy = shares(stage, tenants, work.SIDE_BY_SIDE_SETTLE)
    for position, cap in enumerate(caps):
        yield near(f"caps of 20/30/50: the {cap}", sliced[position], cap, 2, busy, peer[position] if peer else None)


def beside_uncapped(stage: Stage) -> Iterator[Row]:
    tenants = warmed([stage.tenant("gpuslice", compute=25), stage.tenant("gpuslice")])
    rates, load = together(stage, tenants, MEDIUM, 2 * work.SIDE_BY_SIDE_SETTLE, 3 * stage.window)
    yield near(
        "a cap of 25 beside a busy tenant with none", 100 * rates[0] / rate_alone(stage, MEDIUM), 25, 5, load.busy
    )


def four_processes(stage: Stage) -> Iterator[Row]:
    parent = stage.tenant("gpuslice", compute=40)
    each, busy = shares(stage, warmed([parent.spawn() for _ in range(4)]))
    yield near("four processes in one slice of 40", sum(each), 40, 2, busy)


def twelve_tenants(stage: Stage) -> Iterator[Row]:
    tenants = warmed([stage.tenant("gpuslice", memory="1Gi", compute=8) for _ in range(12)])
    each, busy = shares(stage, tenants, work.SIDE_BY_SIDE_SETTLE)
    yield near("twelve tenants at 8: the slowest", min(each), 8, 2, busy)
    yield near("twelve tenants at 8: the fastest", max(each), 8, 2, busy)


def weights(processes: int, stage: Stage) -> Iterator[Row]:
    heavy, light = stage.tenant("gpuslice", weight=75), stage.tenant("gpuslice", weight=25)
    (first, *others), busy = shares(stage, warmed([heavy, *(light.spawn() for _ in range(processes))]))
    what = "weights of 75/25" + (f", the lighter with {processes} processes" if processes > 1 else "")
    total = first + sum(others)
    yield near(f"{what}: the 75", first, 75, 5, busy)
    yield near(f"{what}: the 25", sum(others), 25, 5, busy)
    yield Row(f"{what}: together", "%", total, target="at least 90", met=total >= 90)


def priority(stage: Stage) -> Iterator[Row]:
    alone = rate_alone(stage, MEDIUM)

    def serve(server: Workload, neighbour: Workload | None) -> tuple[list[float], float]:
        """The latency of each request in milliseconds, and the neighbour's share."""
        start = now() + UNCAPPED_SETTLE
        stop = start + stage.window
        if neighbour:
            neighbour.send(*MEDIUM.command, stop)
        reply = server.do("requests", 5 * MILLISECOND, 5 * MILLISECOND, stop)
        spans = zip(reply["starts"], reply["ends"], strict=True)
        latencies = [(end - began) / MILLISECOND for began, end in spans if began >= start]
        return latencies, 100 * rate(ends_of(neighbour), start, stop) / alone if neighbour else 0

    def p99(latencies: list[float]) -> float:
        return quantiles(latencies, n=100, method="inclusive")[98]

    server, neighbour = warmed([stage.tenant("bare"), stage.tenant("bare")])
    undisturbed, _ = serve(server, None)
    bare, bare_share = serve(server, neighbour)
    sliced, low_share = serve(*warmed([stage.tenant("gpuslice", priority=level) for level in ("high", "low")]))

    times = p99(sliced) / p99(undisturbed)
    yield Row(
        "p99 of a 5 ms request at `high`, beside a busy `low` tenant",
        "ms",
        p99(sliced),
        p99(bare),
        target="at most 1.15 times alone",
        met=times <= 1.15,
        more={"alone": p99(undisturbed), "ratio": times, "median": median(sliced), "requests": len(sliced)},
    )
    yield Row(
        "the `low` tenant's share meanwhile", "%", low_share, bare_share, target="not starved", met=low_share >= 1
    )


CASES = [
    Case("compute/sharing/three", three_caps, timeout=60),
    Case("compute/sharing/uncapped", beside_uncapped, timeout=45),
    Case("compute/sharing/processes", four_processes, timeout=30),
    Case("compute/sharing/twelve", twelve_tenants, timeout=45),
    Case("compute/weights/one", partial(weights, 1), timeout=30),
    Case("compute/weights/four", partial(weights, 4), timeout=30),
    Case("compute/priority", priority, timeout=45),
]
