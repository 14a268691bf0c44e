"""Two busy trainings that do not fit together, and so take turns."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from statistics import median

from bench.results import Row
from bench.stage import Stage
from bench.swap.common import IMPORT_SECONDS, case, none_wrong, require
from harness import MiB, frameworks
from harness.borrowing import PROMPTLY, UNIT, Lender, ask, ask_all
from harness.rates import MILLISECOND, SECOND, now

ROOM = 12 * UNIT
SECONDS = 24
LEAST_TURNS = 3


def turn_starts(ends: Sequence[Sequence[int]], stop: int) -> list[int]:
    """When a training ended its first step after another's, while all of them had work."""
    steps = sorted((end, training) for training, own in enumerate(ends) for end in own if end < stop)
    return [end for (_, before), (end, training) in pairwise(steps) if training != before]


def in_turns(stage: Stage, lender: Lender) -> Iterator[Row]:
    require("torch", "torchvision", host_gib=35)
    lender.shrink(ROOM)
    command = frameworks.tenant("trainer")
    bare, pair = lender.bare("bare", *command), [lender.borrower(f"trainer{n}", ROOM, *command) for n in range(2)]
    for trainer in pair:
        ask(trainer, "build", within=IMPORT_SECONDS)
        stage.say(f"{trainer.id} is built")
    # A turn's length follows from the last switch, so that must be one with no pinning.
    for steps, trainer in product((5, 7), pair):
        ask(trainer, "train-to", steps)
    held = min(entry["gpus"][0]["memory_used_bytes"] for entry in lender.slices(pair))
    assert 2 * held > ROOM, f"two trainings of {held // MiB} MiB would fit"

    before, start = lender.swaps(pair), now()
    stop = start + SECONDS * SECOND
    replies = ask_all(pair, "train-until", stop, within=SECONDS + PROMPTLY)
    swaps, ends = lender.swaps(pair).since(before), [reply["ends"] for reply in replies]
    # Whole turns only, so that there are as many switches as turns.
    starts = turn_starts(ends, stop)
    turns = [(later - earlier) / MILLISECOND for earlier, later in pairwise(starts)]
    stage.say("turns in ms", *turns[:40])
    trained = sorted(
        (reply["steps"], ask(each, "weights")["digest"]) for each, reply in zip(pair, replies, strict=True)
    )
    lender.end(pair)

    ask(bare, "build")
    alone: list[int] = []
    wrong = 0
    for steps, digest in trained:
        alone = max(alone, ask(bare, "train-to", steps, within=SECONDS + PROMPTLY)["ends"], key=len)
        wrong += ask(bare, "weights")["digest"] != digest
    row = none_wrong("trainings whose weights differ from those with no slice", wrong, len(pair))
    row.more |= {"steps of one": trained[0][0], "of the other": trained[1][0]}
    yield row

    assert turns, f"they did not take turns: {swaps}"
    rate_alone = (len(alone) - 1) * SECOND / (alone[-1] - alone[0])
    rate = sum(starts[0] < end <= starts[-1] for own in ends for end in own) * SECOND / (starts[-1] - starts[0])
    more = {"% of alone": 100 * rate / rate_alone, "turns": len(turns), "ms a turn": median(turns)}
    more |= {"swaps in": swaps.ins, "MiB each": held / MiB}
    samples = {f"ends of {n}": [(end - start) / MILLISECOND for end in own] for n, own in enumerate(ends)}
    samples["ends alone"] = [(end - alone[0]) / MILLISECOND for end in alone]
    met = rate >= 0.9 * rate_alone and min(len(turns), swaps.ins) >= LEAST_TURNS
    yield Row("both together, and one alone", "steps/s", rate, rate_alone, None, "at least 90%", met, more, samples)


CASES = [case("trainings", in_turns, 90)]
