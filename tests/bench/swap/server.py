"""A guaranteed server at `high`, beside three borrowers that work in turn.

They fit on the card together. A reservation that comes and goes leaves room for only one, and so makes them swap.
"""

from collections.abc import Iterator
from itertools import cycle
from statistics import median

from bench.results import Row
from bench.stage import Stage
from bench.swap.common import case, p99
from harness.borrowing import UNIT, Lender, answer, ask, ask_all
from harness.rates import MILLISECOND, now

ROUNDS = 4
SERVER, NEIGHBOUR, RESERVATION, ROOM = 2 * UNIT, 5 * UNIT, 12 * UNIT, 20 * UNIT
MOST = 1.15


def beside_swaps(stage: Stage, lender: Lender) -> Iterator[Row]:
    lender.shrink(ROOM)
    server = lender.guaranteed("server", SERVER, priority="high")
    neighbours = [lender.borrower(f"neighbour{number}", NEIGHBOUR, priority="low") for number in range(3)]
    for words in (("context", 0), ("launch", 0, 1), ("sync",)):
        ask_all([server, *neighbours], *words)
    ask_all(neighbours, "fill", "alloc", UNIT // 16, 64)
    in_turn = cycle(neighbours)

    def job() -> None:
        neighbour = next(in_turn)
        ask(neighbour, "launch", MILLISECOND, 50)
        ask(neighbour, "sync")

    def serve(settling_jobs: int) -> tuple[list[float], int]:
        """Each request's latency in milliseconds, and the neighbours' swaps meanwhile."""
        for _ in range(settling_jobs):
            job()
        before, stop = lender.swaps(neighbours), now() + stage.window
        server.send("requests", 5 * MILLISECOND, 5 * MILLISECOND, stop)
        while now() < stop:
            job()
        reply = answer(server)
        latencies = [(end - began) / MILLISECOND for began, end in zip(reply["starts"], reply["ends"], strict=True)]
        swaps = lender.swaps(neighbours).since(before).ins
        stage.say(f"{swaps} swaps; median, p99 and slowest in ms", median(latencies), p99(latencies), max(latencies))
        return latencies, swaps

    def with_swaps(settling_jobs: int) -> tuple[list[float], int]:
        reservation = lender.guaranteed("reservation", RESERVATION)
        ask(reservation, "status")
        served = serve(settling_jobs)
        reservation.end()
        return served

    first, _ = with_swaps(0)
    quiet: list[float] = []
    swapping: list[float] = []
    counts = []
    for _ in range(ROUNDS):
        (without, stray), (beside, swaps) = serve(len(neighbours)), with_swaps(len(neighbours))
        quiet += without
        swapping += beside
        counts.append((stray, swaps))

    ratio = p99(swapping) / p99(quiet)
    more = {"without swaps": p99(quiet), "ratio": ratio, "median": median(swapping), "slowest": max(swapping)}
    more |= {"requests": len(swapping), "swaps": sum(swaps for _, swaps in counts)}
    yield Row(
        "p99 of a 5 ms request at `high`, while others swap",
        "ms",
        p99(swapping),
        target=f"at most {MOST} times without swaps",
        met=ratio <= MOST and all(stray == 0 and swaps >= len(neighbours) for stray, swaps in counts),
        more=more,
        samples={"with swaps": swapping, "without": quiet},
    )
    more = {"ratio": p99(first) / p99(quiet), "slowest": max(first)}
    yield Row("the same during their first swaps, which may pin", "ms", p99(first), more=more, samples={"first": first})


CASES = [case("server", beside_swaps, 60)]
