"""A command in a time namespace with an offset leaves nothing that misleads the others."""

import json
import time

import pytest

from harness import BIN, WORKLOAD, GiB, eventually

pytestmark = pytest.mark.simulated("they fill a card of a known size")


@pytest.fixture
def machine(new_machine):
    return new_machine("--cards", "16Gi")


@pytest.fixture(params=["ahead", "behind"])
def shifted(request, machine):
    """`gpuslice`, with a clock that is wrong by a day, or by most of the time since the boot."""
    offset = 100_000 if request.param == "ahead" else 1 - int(time.clock_gettime(time.CLOCK_BOOTTIME))
    unshare = ["unshare", "--time", "--fork", "--kill-child", f"--boottime={offset}"]
    if machine.call([*unshare, "true"], check=False).returncode != 0:
        pytest.skip("needs time namespaces")
    return [*unshare, BIN / "gpuslice"]


def test_the_figure_of_outside_use_is_not_frozen(machine, shifted):
    machine.call([*shifted, "gpus"])
    outsider = machine.outside().with_context()
    block = outsider.take(12 * GiB)
    assert "used outside any limit" in machine.refusal(memory="8Gi")

    outsider.do("free", block)

    assert json.loads(machine.call([*shifted, "gpus", "--json"]).stdout)[0]["memory_outside_bytes"] < 1 * GiB


def test_a_survey_from_the_future_is_not_taken_for_a_fresh_one(machine):
    machine.gpuslice("gpus")
    survey = machine.folder / "state/survey/cards.json"
    survey.write_text(json.dumps(json.loads(survey.read_text()) | {"taken": 1 << 60}))

    machine.outside().with_context().take(12 * GiB)

    assert "used outside any limit" in machine.refusal(memory="8Gi")


def test_a_reservation_that_only_its_runtime_holds_is_not_taken_for_dead(machine, shifted):
    runtime = machine.folder / "runtime"
    runtime.write_text("#!/bin/sh\necho {}\nexec cat\n")
    runtime.chmod(0o755)
    machine.configure(runtime=runtime)
    bundle = machine.bundle(memory="12Gi")
    bundle.launch().receive()

    assert bundle.id in machine.call([*shifted, "ps"]).stdout
    assert [entry["id"] for entry in machine.json("ps")] == [bundle.id]


def test_waiters_keep_their_order_and_their_time(machine, shifted):
    holder = machine.run(memory="12Gi").with_context()
    waiters = []
    for gpuslice in ([BIN / "gpuslice"], shifted, [BIN / "gpuslice"]):
        waiters.append(machine.start([*gpuslice, "run", "--memory", "14Gi", "--wait", "10m", WORKLOAD]))
        eventually(lambda: "waits" in waiters[-1].stderr, "the request waits")

    for tenant in (holder, *waiters):
        tenant.do("status")
        assert tenant.end() == 0
