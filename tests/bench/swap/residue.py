"""What a swapped-out process still takes of the card, and of the CPU."""

import time
from collections.abc import Iterator

from bench.results import Row
from bench.stage import Stage
from bench.swap.common import IMPORT_SECONDS, case, require
from harness import MiB, Session, frameworks
from harness.borrowing import UNIT, Lender, ask
from harness.common import descendants, namespace_pids
from harness.rates import SECOND, now


def cpu_ns(tenant: Session) -> int:
    """Of its container's processes, by the clocks that `clock_getcpuclockid` names. /proc goes by ticks."""
    inside = [pid for pid in descendants(tenant.process.pid) if len(namespace_pids(pid)) > 1]
    assert inside, "the container has no processes"
    return sum(time.clock_gettime_ns(~pid << 3 | 2) for pid in inside)


def suspended(what: str, stage: Stage, lender: Lender, tenant: Session, empty: int) -> Iterator[Row]:
    """`empty` is the card's figure from before the tenant had a context."""
    running = lender.card_used() - empty
    lender.gpuslice("suspend", tenant.id)
    assert lender.swaps([tenant]).outs > 0, "it was not swapped out"
    (own,), whole = lender.on_card(tenant), lender.card_used() - empty
    more = {"by the process's own figure": own / MiB, "before": running / MiB}
    more["shown as staying"] = lender.gpu(tenant)["memory_fixed_bytes"] / MiB
    yield Row(f"{what}: on the card", "MiB", whole / MiB, target="under 64", met=max(own, whole) < 64 * MiB, more=more)

    before, began = cpu_ns(tenant), now()
    time.sleep(stage.window / SECOND)
    percent = 100 * (cpu_ns(tenant) - before) / (now() - began)
    yield Row(f"{what}: CPU", "% of a core", percent, target="under 0.5", met=percent < 0.5)
    lender.gpuslice("resume", tenant.id)


def plain(stage: Stage, lender: Lender) -> Iterator[Row]:
    empty, tenant = lender.card_used(), lender.borrower("plain", 4 * UNIT)
    for words in (("context", 0), ("take", "alloc", 2 * UNIT), ("write", 1, 7), ("launch", 0, 1), ("sync",)):
        ask(tenant, *words)
    yield from suspended("a context and a block of 2 GiB", stage, lender, tenant, empty)
    assert ask(tenant, "read", 1)["byte"] == 7


def notebook(stage: Stage, lender: Lender) -> Iterator[Row]:
    require("torch")
    empty, tenant = lender.card_used(), lender.borrower("notebook", 4 * UNIT, *frameworks.tenant("notebook"))
    ask(tenant, "open", 0, 2 * UNIT, within=IMPORT_SECONDS)
    yield from suspended("PyTorch with 2 GiB of tensors", stage, lender, tenant, empty)
    assert ask(tenant, "cell")["wrong"] == 0


CASES = [case("residue/plain", plain, 25), case("residue/torch", notebook, 45)]
