"""Times taken in turns, so that a host's drift falls on every side alike."""

import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median, quantiles
from typing import TypeVar

from bench.results import Row
from bench.stage import Side
from harness import Machine

T = TypeVar("T")
Samples = dict[Side, list[float]]
# So many times the size may cost so many times as much.
GROWTH = 10


def in_turns(rounds: int, measures: Mapping[Side, Callable[[int], float]]) -> Samples:
    """Each measure gets the round's number. The order rotates, and a first round warms up and is dropped."""
    samples: Samples = {side: [] for side in measures}
    for number in range(rounds + 1):
        sides = list(samples)
        first = number % len(sides)
        for side in sides[first:] + sides[:first]:
            try:
                samples[side].append(measures[side](number))
            except Exception as error:
                if side != "peer":
                    raise
                print(f"  the peer failed: {error}", flush=True)
                del samples[side]
    return {side: values[1:] for side, values in samples.items()}


def medians(what: str, unit: str, samples: Samples) -> Row:
    peer = median(samples["peer"]) if "peer" in samples else None
    kept: dict[str, list[float]] = {side: values for side, values in samples.items()}
    return Row(what, unit, median(samples["gpuslice"]), median(samples["bare"]), peer, samples=kept)


def ratio(what: str, unit: str, samples: Samples, most: float | None) -> Row:
    """Holds the median of the rounds' ratios to `most`, or with none, to the noise."""
    row = medians(what, unit, samples)
    ratios = [sliced / bare for sliced, bare in zip(samples["gpuslice"], samples["bare"], strict=True)]
    lower, middle, upper = quantiles(ratios, n=4)
    noise = (upper - lower) / 2
    row.more = {"ratio": middle, "noise": noise}
    row.target = f"at most {most:.2f} times bare" if most else "no slower, within the noise"
    row.met = middle <= (most or 1 + noise)
    return row


def excess(what: str, unit: str, samples: Samples, most: float) -> Row:
    row = medians(what, unit, samples)
    added = median(sliced - bare for sliced, bare in zip(samples["gpuslice"], samples["bare"], strict=True))
    row.more, row.target, row.met = {"added": added}, f"at most {most:g} {unit} more", added <= most
    return row


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1e3


def time_command(machine: Machine, command: Sequence[object]) -> float:
    words, nothing = [str(word) for word in command], subprocess.DEVNULL
    # With a timeout, Python would poll for the end in steps of a millisecond and more. The case has its own.
    return milliseconds(lambda: subprocess.run(words, env=machine.env, stdin=nothing, stdout=nothing, check=True))


def pairs(measure: Callable[[T], float], small: T, large: T) -> list[tuple[float, float]]:
    """Each size is measured twice in a row and the first is dropped, or the large one would leave the small one cold."""

    def warm(subject: T) -> float:
        measure(subject)
        return measure(subject)

    return [(warm(small), warm(large)) for _ in range(21)]


def growth(what: str, unit: str, few: int, things: str, rounds: list[tuple[float, float]]) -> tuple[Row, Row]:
    """A row for each size. The second holds the median of the rounds' ratios to `GROWTH`."""
    small, large = (median(figures) for figures in zip(*rounds, strict=True))
    ratio = median(many / some for some, many in rounds)
    grown = Row(f"{what}, {GROWTH * few} {things}", unit, large, more={"ratio": ratio})
    grown.target, grown.met = f"at most {GROWTH} times that at {few}", ratio <= GROWTH
    return Row(f"{what}, {few} {things}", unit, small), grown
