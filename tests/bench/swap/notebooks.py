"""Thirty notebooks on a card with room for five. They run a cell in turn, so that each cell finds its own swapped out."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from bench.results import Row
from bench.stage import Stage
from bench.swap.common import IMPORT_SECONDS, case, none_wrong, p99, require
from harness import MiB, Session, frameworks
from harness.borrowing import UNIT, Lender, ask, ask_all
from harness.rates import MILLISECOND, now, sleep_until

NOTEBOOKS = 30
# A context comes on top of the tensors.
TENSORS, LIMIT, ROOM = 2 * UNIT, 4 * UNIT, 16 * UNIT
# So many fit together.
OPENED_AT_ONCE = 5
CELLS = 50
PERIOD = 500 * MILLISECOND
MOST_MS = 150


def cells(stage: Stage, lender: Lender) -> Iterator[Row]:
    require("torch", host_gib=105)
    lender.shrink(ROOM)
    # Or each import would start a thread for every core.
    command, env = frameworks.tenant("notebook"), {"OMP_NUM_THREADS": "1"}
    notebooks = [lender.borrower(f"notebook{number}", LIMIT, *command, env=env) for number in range(NOTEBOOKS)]
    ask_all(notebooks, "free-all", within=IMPORT_SECONDS)
    stage.say("PyTorch is loaded")

    def open_one(seed: int) -> int:
        wrong = ask(notebooks[seed], "open", seed, TENSORS)["wrong"]
        if seed % OPENED_AT_ONCE == OPENED_AT_ONCE - 1:
            stage.say(f"{notebooks[seed].id} is open")
        return int(wrong)

    pool = ThreadPoolExecutor(OPENED_AT_ONCE)
    try:
        wrong = list(pool.map(open_one, range(NOTEBOOKS)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

    def cell(notebook: Session) -> float:
        began = time.perf_counter()
        wrong.append(ask(notebook, "cell")["wrong"])
        return (time.perf_counter() - began) * 1e3

    first = [cell(notebook) for notebook in notebooks]
    more = {"slowest": max(first), "MiB a notebook": lender.gpu(notebooks[0])["memory_used_bytes"] / MiB}
    yield Row("the first cells, back to back, which may pin", "ms", median(first), more=more, samples={"cell": first})

    before, start, times = lender.swaps(notebooks), now(), []
    for number in range(CELLS):
        sleep_until(start + (number + 1) * PERIOD)
        times.append(cell(notebooks[number % NOTEBOOKS]))
        if len(times) % 10 == 0:
            stage.say("cells in ms", *times[-10:])
    warm = [cell(notebooks[(CELLS - 1) % NOTEBOOKS]) for _ in range(5)]
    swaps = lender.swaps(notebooks).since(before)
    yield Row(
        "p99 of a cell, with one every half second",
        "ms",
        p99(times),
        target=f"under {MOST_MS}",
        met=p99(times) < MOST_MS and swaps.ins >= CELLS,
        more={"median": median(times), "warm": median(warm), "cells": CELLS, "swaps in": swaps.ins},
        samples={"cell": times, "warm": warm},
    )
    yield none_wrong("cells that found a tensor changed", sum(map(bool, wrong)), len(wrong))


CASES = [case("notebooks", cells, 110)]
