"""A cap on a tenant that has the card to itself."""

import shlex
from collections.abc import Iterator
from functools import partial
from statistics import mean

from bench import work
from bench.results import Row
from bench.stage import Case, Stage
from bench.work import Shape, ends_of, rate_alone, ready, together
from harness import WORKLOAD, Workload
from harness.rates import MILLISECOND, SECOND, now, rate

CAPS = (75, 50, 25, 10, 2)
PEER_CAP = 25
# After a change of cap, a tenant that is at work has no idle time's credit to spend.
SETTLE_AFTER_CHANGE = 800 * MILLISECOND


def peer_share(stage: Stage, shape: Shape, alone: float) -> float:
    tenant = ready(stage, "peer", shape, compute=PEER_CAP)
    try:
        (capped,), _ = together(stage, [tenant], shape, work.PEER_SETTLE)
    except Exception:
        # It may still be at work, and would spoil what is measured next.
        tenant.kill()
        raise
    return 100 * capped / alone


def caps(shape: Shape, stage: Stage) -> Iterator[Row]:
    """One tenant works without a break while its cap steps down."""
    alone = rate_alone(stage, shape)
    peer = stage.on_peer(lambda: peer_share(stage, shape, alone))
    tenant = ready(stage, "gpuslice", shape)

    windows: list[tuple[int, int]] = []
    stop = now()
    for cap in CAPS:
        start = stop + (SETTLE_AFTER_CHANGE if windows else work.SETTLE)
        # Long batches under a small cap need longer, for three of them to end.
        stop = start + max(stage.window, min(int(3.3 * SECOND / (alone * cap / 100)), 3 * stage.window))
        windows.append((start, stop))

    stage.set_cap(tenant, CAPS[0])
    tenant.send(*shape.command, stop)
    loads = []
    # Lifted at the end, or the last batches would take seconds.
    for window, next_cap in zip(windows, (*CAPS[1:], 100), strict=True):
        loads.append(stage.load(*window))
        stage.set_cap(tenant, next_cap)
    ends = ends_of(tenant)

    _, bare = stage.alone[shape.name]
    for cap, window, load in zip(CAPS, windows, loads, strict=True):
        share = 100 * rate(ends, *window) / alone
        yield Row(
            shape.title,
            "%",
            share,
            peer=peer if cap == PEER_CAP else None,
            target="within 2 points, and at least half the cap",
            met=abs(share - cap) <= 2 and share >= cap / 2,
            more={"cap": cap, "card busy": load.busy, "MHz": load.mhz, "busy alone": bare.busy, "MHz alone": bare.mhz},
        )


def kept_rate(what: str, unit: str, bare: float, capped: float, busy: float) -> Row:
    more = {"ratio": capped / bare, "card busy, bare": busy}
    return Row(what, unit, capped, bare, target="at least 95% of bare", met=capped >= 0.95 * bare, more=more)


def light(stage: Stage) -> Iterator[Row]:
    shape = Shape("light", "requests", ("requests", 3 * MILLISECOND, 17 * MILLISECOND))
    (bare,), load = together(stage, [ready(stage, "bare", shape)], shape, work.UNCAPPED_SETTLE)
    (capped,), _ = together(stage, [ready(stage, "gpuslice", shape, compute=50)], shape, work.PARTLY_BUSY_SETTLE)
    yield kept_rate("a tenant busy 15% of the time, under a cap of 50", "requests/s", bare, capped, load.busy)


def decoding(stage: Stage) -> Iterator[Row]:
    bare, sliced = ready(stage, "bare", work.GPT2), ready(stage, "gpuslice", work.GPT2)

    def tokens(tenant: Workload, settle: int) -> float:
        return together(stage, [tenant], work.GPT2, settle, stage.window * 2 // 3)[0][0]

    (before,), load = together(stage, [bare], work.GPT2, work.UNCAPPED_SETTLE, stage.window * 2 // 3)
    uncapped = tokens(sliced, work.UNCAPPED_SETTLE)
    cap = min(max(50, round(load.busy) + 20), 99)
    stage.set_cap(sliced, cap)
    capped = tokens(sliced, work.PARTLY_BUSY_SETTLE)
    stage.set_cap(sliced, 100)
    after = tokens(bare, work.UNCAPPED_SETTLE)

    row = kept_rate(f"GPT-2 decoding under a cap of {cap}", "tokens/s", mean((before, after)), capped, load.busy)
    # The CPU sets this job's pace, and two processes differ. This figure tells that apart from the cap.
    row.more["the same process with no cap"] = uncapped
    yield row


def light_beside_gated(stage: Stage) -> Iterator[Row]:
    def requests(**request: object) -> float:
        neighbour, tenant = (
            ready(stage, "gpuslice", work.MEDIUM, compute=25),
            ready(stage, "gpuslice", work.TINY, **request),
        )
        start = now() + work.PARTLY_BUSY_SETTLE
        stop = start + 2 * stage.window
        neighbour.send(*work.MEDIUM.command, stop)
        served = rate(tenant.do(*work.TINY.command, stop)["ends"], start, stop)
        for each in (neighbour, tenant):
            each.kill()
        return served

    free, capped = requests(), requests(compute=10)
    what, target = "a tenant busy 2% of the time, under a cap of 10, beside a busy one at 25", "at least 95% of no cap"
    more = {"with no cap": free, "ratio": capped / free}
    yield Row(what, "requests/s", capped, target=target, met=capped >= 0.95 * free, more=more)


def short_jobs(stage: Stage) -> Iterator[Row]:
    """Three loops of processes that each work for 0.2 s. The time includes the first burst."""
    batches = 50
    job = shlex.join([str(WORKLOAD), "context 0", f"launch {MILLISECOND} {4 * batches}", "sync"])

    def share(seconds: int, **request: object) -> float:
        loop = f"(while {job} >/dev/null; do echo '{{}}'; done) &"
        tenant = stage.tenant("gpuslice", "sh", "-c", f"echo '{{}}'; {loop} {loop} {loop} wait", **request)
        tenant.receive()
        stop, jobs = now() + seconds * SECOND, 0
        while tenant.has_answered(within=max(0, stop - now()) / SECOND):
            tenant.receive()
            jobs += 1
        tenant.kill()
        # The three that were cut off count as half done.
        return 100 * (jobs + 1.5) * batches / seconds / rate_alone(stage, work.MEDIUM)

    capped = share(30, compute=10)
    what = "three loops of 0.2 s jobs under a cap of 10, over 30 s"
    yield Row(what, "%", capped, target="at most 13", met=capped <= 13, more={"with no cap": share(5)})


def limiter_threads(tenant: Workload) -> dict[int, tuple[int, int]]:
    """The CPU time and the wakes of each thread that is neither the workload's nor libcuda's."""
    _main, *others = sorted(tenant.do("threads")["threads"], key=lambda thread: thread["id"])
    return {each["id"]: (each["cpu_ns"], each["wakes"]) for each in others if not each["name"].startswith("cuda")}


def cpu(stage: Stage) -> Iterator[Row]:
    def watch(tenant: Workload, settle: int, window: int) -> tuple[int, float, int]:
        tenant.do(*work.MEDIUM.command, now() + settle)
        began, before = now(), limiter_threads(tenant)
        tenant.do(*work.MEDIUM.command, now() + window)
        after = limiter_threads(tenant)
        spent, wakes = (sum(after[id][i] - before.get(id, (0, 0))[i] for id in after) for i in (0, 1))
        return len(after), 100 * spent / (now() - began), wakes

    threads, _, wakes = watch(ready(stage, "gpuslice", work.MEDIUM), work.UNCAPPED_SETTLE, stage.window // 2)
    target, met = "at most one, which never wakes", threads <= 1 and wakes == 0
    yield Row("the limiter's threads with no compute key", "", threads, target=target, met=met, more={"wakes": wakes})

    threads, percent, wakes = watch(ready(stage, "gpuslice", work.MEDIUM, compute=25), work.SETTLE, stage.window)
    more = {"threads": float(threads), "wakes": wakes}
    yield Row(
        "the limiter's CPU under a cap of 25", "% of a core", percent, target="under 2", met=percent < 2, more=more
    )


CASES = [
    *(
        Case(f"compute/caps/{shape.name}", partial(caps, shape), 120 if shape.package else 60, bool(shape.package))
        for shape in (work.SHORT, work.MEDIUM, work.LONG, work.GRAPH, work.RESNET, work.SMALL_RESNET, work.MATMUL)
    ),
    Case("compute/light/gpt2", decoding, timeout=90, needs_torch=True),
    Case("compute/light/requests", light, timeout=30),
    Case("compute/light/beside", light_beside_gated, timeout=60),
    Case("compute/short-jobs", short_jobs, timeout=60),
    Case("compute/cpu", cpu, timeout=30),
]
