"""Every route to memory and every framework, each swapped 100 times while it works. They run at once."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from statistics import median

from bench.results import Row
from bench.stage import Stage
from bench.swap.common import case, require
from harness import REAL, MiB
from harness.borrowing import Lender
from harness.busy_swaps import FRAMEWORKS, ROUTES, Outcome, Program, swap_while_busy

SWAPS = 100
# What has not had all its swaps by then is reported as it stands.
SECONDS = 60


def row(outcome: Outcome) -> Row:
    more = {
        "rounds": outcome.rounds,
        "wrong": outcome.wrong,
        "swapped MiB": outcome.swapped / MiB,
        "shown as staying MiB": outcome.fixed / MiB,
        "on the card MiB": outcome.on_card / MiB,
        "`suspend` ms": median(outcome.out_ms),
        "next round ms": median(outcome.in_ms),
    }
    target, samples = "right results, and what stays is shown", {"out": outcome.out_ms, "in": outcome.in_ms}
    met = not outcome.faults(SWAPS)
    return Row(outcome.program.title, "swaps", outcome.swaps, target=target, met=met, more=more, samples=samples)


def all_at_once(programs: Sequence[Program], stage: Stage, lender: Lender) -> Iterator[Row]:
    if packages := {package for program in programs for package in program.packages}:
        require(*packages)
    programs = [program for program in programs if REAL or not program.needs_card]
    until, failed = time.monotonic() + SECONDS, []
    # Not waited for: after a timeout its threads end with their tenants.
    pool = ThreadPoolExecutor(len(programs))
    running = {pool.submit(swap_while_busy, lender, program, SWAPS, until): program for program in programs}
    pool.shutdown(wait=False)
    for future in as_completed(running):
        name = running[future].name
        if error := future.exception():
            failed.append(name)
            stage.say(f"{name} failed: {error}")
            continue
        for fault in future.result().faults(SWAPS):
            stage.say(f"{name}: {fault}")
        yield row(future.result())
    assert not failed, f"these failed: {failed}"


CASES = [
    case("busy/routes", partial(all_at_once, ROUTES), SECONDS + 15),
    case("busy/frameworks", partial(all_at_once, FRAMEWORKS), SECONDS + 15),
]
