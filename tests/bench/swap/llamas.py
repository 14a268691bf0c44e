"""Models of 16 GiB: five on a card with room for one, and one beside the driver's own checkpoint."""

import itertools
import time
from collections.abc import Iterator
from statistics import median

from bench.interleave import milliseconds
from bench.results import Row
from bench.stage import Stage
from bench.swap.common import IMPORT_SECONDS, case, none_wrong, require
from harness import MiB, Session, frameworks
from harness.borrowing import UNIT, Lender, Swaps, ask, ask_all

MODELS = 5
LIMIT, ROOM = 20 * UNIT, 24 * UNIT
ROUNDS = 3
# Long enough for an idle tenant to be copied out ahead of need.
PAUSE_SECONDS = 2
MOST = 1.25
# For a step that may pin a whole model.
PIN_SECONDS = 25


class Questions:
    """Each is new, and its answer is kept until a model with no slice gives its own."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._answers: dict[int, dict[int, str]] = {}

    def timed(self, llama: Session, seed: int) -> float:
        number, began = next(self._numbers), time.perf_counter()
        self._answers.setdefault(seed, {})[number] = ask(llama, "ask", number, within=PIN_SECONDS)["logits"]
        return (time.perf_counter() - began) * 1e3

    def compared(self, bare: Session) -> Row:
        same = []
        for seed, answers in self._answers.items():
            ask(bare, "build", seed)
            same += [ask(bare, "ask", number)["logits"] == logits for number, logits in answers.items()]
        return none_wrong("answers whose logits differ from those with no slice", same.count(False), len(same))


def first_token(what: str, times: list[float], copies: list[float], warm: list[float], swaps: Swaps) -> Row:
    ratio = (median(times) - median(warm)) / median(copies)
    more = {"pinned copy": median(copies), "warm": median(warm), "ratio": ratio, "slowest": max(times)}
    more |= {"answers": len(times), "swaps out": swaps.outs, "swaps in": swaps.ins}
    target, met = f"at most {MOST} times the copy, plus the warm time", ratio <= MOST and min(swaps) >= len(times)
    samples = {"first token": times, "pinned copy": copies, "warm": warm}
    return Row(what, "ms", median(times), target=target, met=met, more=more, samples=samples)


def in_turn(stage: Stage, lender: Lender) -> Iterator[Row]:
    require("torch", "transformers", host_gib=100)
    command = frameworks.tenant("llama")
    bare, copier = lender.bare("bare", *command), lender.bare("copier", *frameworks.tenant("driver"))
    ask(copier, "pin", UNIT)
    lender.shrink(ROOM)
    llamas = [lender.borrower(f"llama{seed}", LIMIT, *command) for seed in range(MODELS)]
    ask_all(llamas, "load", within=IMPORT_SECONDS)
    stage.say("PyTorch is loaded")
    builds = []
    for seed, llama in enumerate(llamas):
        builds.append(milliseconds(lambda: ask(llama, "build", seed, within=PIN_SECONDS)))  # noqa: B023
        stage.say(f"{llama.id} is built")
    held = min(entry["gpus"][0]["memory_used_bytes"] for entry in lender.slices(llamas))
    assert 2 * held > ROOM, f"two models of {held // MiB} MiB would fit"
    questions = Questions()

    def back_to_back() -> list[float]:
        times = [questions.timed(llama, seed) for seed, llama in enumerate(llamas)]
        stage.say("first tokens in ms", *times)
        return times

    first = back_to_back()
    more = {"slowest": max(first), "slowest build": max(builds), "MiB a model": held / MiB}
    samples = {"first token": first, "build": builds}
    yield Row("the first round, which may pin", "ms", median(first), more=more, samples=samples)

    before, copies, times = lender.swaps(llamas), [], []
    for _ in range(ROUNDS):
        copies.append(ask(copier, "copy", held)["ns"] / 1e6)
        times += back_to_back()
    between = lender.swaps(llamas)
    warm = [questions.timed(llamas[-1], MODELS - 1) for _ in range(7)]
    yield first_token("first token, asked back to back", times, copies, warm, between.since(before))

    times = []
    for seed, llama in enumerate(llamas):
        time.sleep(PAUSE_SECONDS)
        times.append(questions.timed(llama, seed))
    swaps = lender.swaps(llamas).since(between)
    yield first_token(f"first token, with {PAUSE_SECONDS} s between questions", times, copies, warm, swaps)

    # Only now, since what it holds is not there to be lent.
    ask(bare, "load")
    yield questions.compared(bare)


def beside_checkpoint(stage: Stage, lender: Lender) -> Iterator[Row]:
    require("torch", "transformers", host_gib=45)
    command, questions = frameworks.tenant("llama"), Questions()
    bare, llama = lender.bare("bare", *command), lender.borrower("llama", LIMIT, *command)
    driver = lender.bare("driver", *frameworks.tenant("driver"))
    ask_all([bare, llama], "build", 0, within=IMPORT_SECONDS)
    stage.say("both are built")

    def suspend() -> float:
        return milliseconds(lambda: lender.gpuslice("suspend", llama.id, within=PIN_SECONDS))

    def resume() -> float:
        return milliseconds(lambda: lender.gpuslice("resume", llama.id)) + questions.timed(llama, 0)

    first_out = suspend()
    (left,) = lender.on_card(llama)
    resume()
    outs, ins = map(list, zip(*((suspend(), resume()) for _ in range(ROUNDS)), strict=True))
    swaps = lender.swaps([llama])
    stage.say("`suspend` in ms", first_out, *outs)
    stage.say("first tokens in ms", *ins)
    assert min(swaps) > ROUNDS, f"it was not swapped each time: {swaps}"
    yield Row("on the card while suspended", "MiB", left / MiB, target="under 64", met=left < 64 * MiB)

    checkpoint = milliseconds(lambda: ask(driver, "checkpoint", bare.process.pid, within=2 * PIN_SECONDS))
    more = {"the driver's checkpoint": checkpoint, "the first time, which pins": first_out}
    yield Row("off the card, by `suspend`", "ms", median(outs), more=more, samples={"gpuslice": outs})
    restore = milliseconds(lambda: ask(driver, "restore", bare.process.pid, within=PIN_SECONDS))
    restore += questions.timed(bare, 0)
    more = {"the driver's checkpoint": restore, "times as fast": restore / median(ins)}
    yield Row("first token after `resume`, onto free room", "ms", median(ins), more=more, samples={"gpuslice": ins})
    yield questions.compared(bare)


CASES = [case("llamas/turns", in_turn, 110), case("llamas/checkpoint", beside_checkpoint, 70)]
