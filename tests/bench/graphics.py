"""Vulkan, OpenGL, OpenCL and optical flow in a container that has only the loaders, beside the same on the host."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from bench.interleave import in_turns, ratio
from bench.results import Row
from bench.stage import Case, Skipped, Stage
from bench.work import Shape, together
from harness import REAL, GiB, MiB, Session, graphics
from harness.graphics import BLOCK, Tenant, opened
from harness.rates import MILLISECOND, SECOND, now

LIMIT = 2 * GiB
CAP = 25
# The bare program has just run, and beside a neighbour a slice has more credit to spend.
SETTLE = 2500 * MILLISECOND


def batch_ms(program: Session, _round: int) -> float:
    ends = program.do("work", now() + 120 * MILLISECOND)["ends"]
    return float((ends[-1] - ends[0]) / (len(ends) - 1) / MILLISECOND)


def fill(stage: Stage, program: Session) -> tuple[float, float, float]:
    """In MiB: the heap that it is shown, what it is granted of twice the limit, and how far that fills the card."""
    before = stage.card_used()
    blocks = program.attempt("fill", 2 * LIMIT // BLOCK)["blocks"]
    return program.do("info")["total"] / MiB, blocks * BLOCK / MiB, (stage.card_used() - before) / MiB


def measure(tenant: Tenant, stage: Stage) -> Iterator[Row]:
    if not REAL or tenant.missing:
        raise Skipped(tenant.missing if REAL else "graphics need a real GPU")
    bare = opened(tenant.on_host(stage.machine))
    before = stage.card_used()
    sliced = opened(tenant.bundle(stage.machine, memory="2Gi", devices=stage.machine.first_in_cuda.uuid).launch())
    context = (stage.card_used() - before) / MiB

    times = in_turns(5, {"bare": partial(batch_ms, bare), "gpuslice": partial(batch_ms, sliced)})
    yield ratio(f"{tenant.title}: a batch, with no cap", "ms", times, 1.02)

    if tenant in graphics.CAPPED:
        stage.set_cap(sliced, CAP)
        (capped,), load = together(stage, [sliced], Shape(tenant.name, tenant.title, ("work",)), SETTLE)
        stage.set_cap(sliced, 100)
        share = 100 * capped * median(times["bare"]) * MILLISECOND / SECOND
        what, more = f"{tenant.title}: its rate under a cap of {CAP}", {"card busy": load.busy}
        yield Row(what, "%", share, 100, target="within 2 points", met=abs(share - CAP) <= 2, more=more)

    (heap, granted, on_card), (bare_heap, bare_granted, bare_on_card) = fill(stage, sliced), fill(stage, bare)
    yield Row(f"{tenant.title}: the heap, under a limit of 2 GiB", "MiB", heap, bare_heap)
    yield Row(f"{tenant.title}: granted, of 4 GiB", "MiB", granted, bare_granted)
    row = Row(f"{tenant.title}: then on the card, with its context", "MiB", context + on_card, context + bare_on_card)
    row.target, row.met = "at most 32 MiB over the limit", row.gpuslice <= LIMIT / MiB + 32
    yield row


CASES = [Case(f"graphics/{tenant.name}", partial(measure, tenant)) for tenant in graphics.ALL]
