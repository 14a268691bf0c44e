"""What borrowing costs on a card with room, where nothing is swapped."""

from collections.abc import Iterator
from functools import partial

from bench import overhead
from bench.interleave import Samples, in_turns, ratio
from bench.results import Row
from bench.stage import Side, Stage
from bench.swap.common import case
from harness.borrowing import UNIT, Lender, ask

BLOCKS = 256
BLOCK = 16 * UNIT // BLOCKS


def fill(_stage: Stage, lender: Lender) -> Iterator[Row]:
    again: Samples = {"bare": [], "gpuslice": []}

    def new_tenant(side: Side, _round: int) -> float:
        # A new slice each time, since an old one would still have its loan.
        tenant = lender.bare("bare") if side == "bare" else lender.borrower("borrower", 20 * UNIT)
        ask(tenant, "context", 0)
        first = ask(tenant, "fill", "alloc", BLOCK, BLOCKS)["ns"]
        ask(tenant, "free-all")
        again[side].append(ask(tenant, "fill", "alloc", BLOCK, BLOCKS)["ns"] / 1e6)
        tenant.end()
        return float(first / 1e6)

    times = in_turns(8, {side: partial(new_tenant, side) for side in again})
    yield ratio("filling 16 GiB with 256 blocks, in a new slice", "ms", times, 1.05)
    yield ratio("the same again, after freeing them", "ms", {side: again[side][1:] for side in again}, 1.05)


CASES = [
    case("room/start", lambda stage, _: overhead.start(stage, reserve=0), 30),
    case("room/calls", lambda stage, _: overhead.calls(stage, reserve=0), 40),
    case("room/fill", fill, 40),
]
