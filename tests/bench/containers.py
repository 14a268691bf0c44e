"""What the shim, the hook and the preloaded limiter add to runc."""

from collections.abc import Iterator
from functools import partial

from bench.interleave import Samples, excess, in_turns, ratio, time_command
from bench.results import Row
from bench.stage import Case, Side, Stage
from harness import Bundle


def bundles(stage: Stage, **request: object) -> dict[Side, Bundle]:
    bare, sliced = stage.machine.bundle(), stage.machine.bundle("", **request)
    bare.runtime = "runc"
    for bundle in (bare, sliced):
        bundle.add_program("true")
    return {"bare": bare, "gpuslice": sliced}


def start(stage: Stage) -> Iterator[Row]:
    def run(bundle: Bundle, _round: int) -> float:
        # The shim edits config.json, and an engine writes it anew for each container.
        bundle.write("true")
        return time_command(stage.machine, bundle.command("run", "--bundle", bundle.path, bundle.id))

    def lives(**request: object) -> Samples:
        return in_turns(60, {side: partial(run, bundle) for side, bundle in bundles(stage, **request).items()})

    # On a host these are all under /run. On ext4, each file that is replaced by a rename would be written out.
    for folder in (stage.machine.folder / name for name in ("state", "bundles", "runc")):
        folder.mkdir(exist_ok=True)
        stage.machine.call(["mount", "-t", "tmpfs", "-o", "mode=755", "gpuslice-bench", folder])
    yield ratio("a container's whole life, with `true` in it", "ms", lives(memory="2Gi"), 1.25)
    yield ratio("the same with only a cap, for which NVML is not started", "ms", lives(compute=50), 1.25)
    # A pod's memory, and a request that has a card to choose, take this path too.
    waiting = lives(memory="2Gi", wait="1m")
    yield ratio("a memory limit with `wait`, for which NVML is asked before runc starts", "ms", waiting, 1.25)


def running(stage: Stage) -> Iterator[Row]:
    made = bundles(stage, memory="2Gi")
    sessions = {side: bundle.start() for side, bundle in made.items()}

    def state(side: Side, _round: int) -> float:
        return time_command(stage.machine, made[side].command("state", made[side].id))

    def program(side: Side, _round: int) -> float:
        return float(sessions[side].do("run-many", 20, "/bin/true")["ns"] / 20 / 1e3)

    yield excess(
        "a verb that is passed on (`state`)", "ms", in_turns(40, {side: partial(state, side) for side in made}), 2
    )
    yield ratio(
        "a program that uses no GPU (`true`)", "µs", in_turns(40, {side: partial(program, side) for side in made}), 1.15
    )


CASES = [Case("containers/start", start), Case("containers/running", running)]
