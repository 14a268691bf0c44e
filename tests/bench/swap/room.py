"""What borrowing costs on a card with room, where nothing is swapped."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from bench import overhead
from bench.interleave import ratio
from bench.results import Row
from bench.stage import Stage
from bench.swap.common import case
from harness import Session
from harness.borrowing import PROMPTLY, UNIT, Lender, answer, ask

BLOCKS = 256
BLOCK = 16 * UNIT // BLOCKS
LIMIT = 20 * UNIT
ROUNDS = 24
# A borrower makes its copy channels just after its context.
SETTLE_SECONDS = 0.2
MOST = 1.05


def fill(stage: Stage, lender: Lender) -> Iterator[Row]:
    # It keeps the daemon up, which would otherwise start, with NVML, beside each borrower's fill.
    ask(lender.borrower("idle", UNIT), "status")
    sides: dict[str, Callable[[], Session]] = {
        "bare": partial(lender.bare, "bare"),
        "plain": partial(lender.guaranteed, "plain", LIMIT),
        "borrower": partial(lender.borrower, "borrower", LIMIT),
    }
    allocated: dict[str, list[float]] = {side: [] for side in sides}
    written: dict[str, list[float]] = {side: [] for side in sides}
    order = deque(sides)
    for number in range(ROUNDS + 1):
        for side in order:
            # A new slice each time, since an old one would still have its loan.
            tenant = sides[side]()
            ask(tenant, "context", 0)
            time.sleep(SETTLE_SECONDS)
            tenant.send("fill", "alloc", BLOCK, BLOCKS)
            tenant.send("write-blocks", BLOCK, BLOCKS)
            allocating, writing = (answer(tenant)["ns"] / 1e6 for _ in range(2))
            tenant.end(PROMPTLY)
            # The first round warms up.
            if number:
                allocated[side].append(allocating)
                written[side].append(allocating + writing)
        order.rotate()
        if number and number % 6 == 0:
            stage.say(f"medians in ms of {', '.join(sides)}", *map(median, allocated.values()))
    yield beside_plain("allocating 16 GiB in 256 blocks", allocated)
    yield beside_plain("allocating and writing them", written)


def beside_plain(what: str, times: dict[str, list[float]]) -> Row:
    row, plain = (
        ratio(what, "ms", {"bare": times["bare"], "gpuslice": times[side]}, MOST) for side in ("borrower", "plain")
    )
    row.more |= {"a plain slice": plain.gpuslice, "its ratio": plain.more["ratio"]}
    row.samples = times
    return row


CASES = [
    case("room/start", lambda stage, _: overhead.start(stage, reserve=0), 30),
    case("room/calls", lambda stage, _: overhead.calls(stage, reserve=0), 40),
    case("room/fill", fill, 80),
]
