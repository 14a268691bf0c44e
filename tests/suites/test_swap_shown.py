"""What `ps`, `inspect`, `gpus` and `events` say of swap, and the demo."""

import os
import re
import shutil
import sys

import pytest

from harness import BIN, MiB, eventually
from harness.engines import tools

# What swapping itself keeps on a card is in no ledger.
OVERHEAD = 32 * MiB


def tables(text):
    """Each table as a list of rows, by the titles of its columns."""
    parts = ([re.split(r"  +", line) for line in part.splitlines()] for part in text.strip().split("\n\n"))
    return [[dict(zip(header, row, strict=False)) for row in rows] for header, *rows in parts]


def test_a_host_where_nobody_borrows_is_shown_no_more_than_before(machine):
    tenant = machine.run(memory="2Gi").with_context()
    entry = machine.slice(tenant.id)
    (gpu,) = entry["gpus"]
    assert entry["swap"] is None and (gpu["state"], gpu["memory_swapped_bytes"]) == ("running", 0)
    assert gpu["memory_reserved_bytes"] == gpu["memory_limit_bytes"]
    assert gpu["memory_fixed_bytes"] == gpu["memory_used_bytes"]
    for command in (["ps"], ["gpus"], ["inspect", tenant.id]):
        assert not re.search("swap|STATE|LENT", machine.gpuslice(*command).stdout, re.IGNORECASE)


def test_a_borrowers_figures_agree_with_the_card_in_each_state(machine):
    tenant = machine.run(memory="2Gi", reserve=0, devices=0).with_context()
    block = tenant.take(256 * MiB)

    def shown(state):
        eventually(lambda: machine.slice(tenant.id)["gpus"][0]["state"] == state, f"it is {state}")
        (gpu,), card = machine.slice(tenant.id)["gpus"], machine.json("gpus")[0]
        on_card = gpu["memory_used_bytes"] - gpu["memory_swapped_bytes"]
        assert on_card == pytest.approx(machine.used(), abs=OVERHEAD)
        assert card["memory_lent_bytes"] == pytest.approx(on_card, abs=OVERHEAD)
        assert (card["memory_swapped_bytes"], card["borrowers"]) == (gpu["memory_swapped_bytes"], 1)
        assert card["memory_reserved_bytes"] == gpu["memory_reserved_bytes"] == 0
        assert card["memory_swapped_bytes"] <= card["host_swap_used_bytes"] <= card["host_swap_max_bytes"]
        assert tables(machine.gpuslice("ps").stdout)[1][0]["STATE"] == state
        return gpu

    before = shown("running")
    machine.gpuslice("suspend", tenant.id)
    out = shown("suspended")
    assert out["memory_used_bytes"] == pytest.approx(before["memory_used_bytes"], abs=OVERHEAD)
    assert out["memory_swapped_bytes"] > 256 * MiB
    assert out["memory_fixed_bytes"] + out["memory_swapped_bytes"] == out["memory_used_bytes"]
    machine.gpuslice("resume", tenant.id)
    shown("swapped")
    tenant.do("read", block)
    assert shown("running")["memory_swapped_bytes"] == 0

    swap = machine.slice(tenant.id)["swap"]
    assert (swap["swap_outs"], swap["swap_ins"]) == (1, 1) and swap["wake_seconds"] == swap["last_wake_seconds"] > 0
    for command in (["ps"], ["inspect", tenant.id]):
        (row,) = next(table for table in tables(machine.gpuslice(*command).stdout) if table and "WAKES" in table[0])
        assert (row["RESERVE"], row["SWAPPED"], row["WAKES"]) == ("0 B", "0 B", "1")
    cards = machine.gpuslice("gpus").stdout
    assert "LENT" in tables(cards)[0][0] and re.search(r"^Swap space: .* of .*iB$", cards, re.MULTILINE)


@pytest.mark.simulated("it needs a card that a small program fills")
def test_ps_says_why_a_borrower_waits_and_the_events_tell_its_story(new_machine):
    machine = new_machine("--cards", "1Gi")
    tenant = machine.run(name="model", memory="1Gi", reserve=0).with_context()
    block = tenant.take(256 * MiB)
    for command in ("suspend", "resume"):
        machine.gpuslice(command, tenant.id)
    outsider = machine.outside().with_context()
    tenant.send("read", block)
    eventually(lambda: tables(machine.gpuslice("ps").stdout)[1][0]["STATE"] == "waiting", "it shows as waiting")
    eventually(lambda: "  waiting  " in machine.gpuslice("events").stdout, "an event says so")

    outsider.end()
    assert tenant.receive()["error"] == 0
    assert machine.slice(tenant.id)["swap"]["wait_seconds"] > 0
    eventually(lambda: "  swapped in  " in machine.gpuslice("events").stdout, "an event says that it woke")
    lines = machine.gpuslice("events").stdout.splitlines()
    assert any("  swapped out  " in line for line in lines)
    assert len({line.index("model: ") for line in lines}) == 1


@pytest.mark.simulated("on a card, the demo uses the host's own config")
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("runc"), reason="needs root and runc")
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the demo would use this host's GPU")
def test_the_demo_swaps_three_models_through_room_for_one(machine):
    shown = machine.call([sys.executable, tools.CHECKOUT / "tests/demo.py"], {"GPUSLICE_TEST_BIN": str(BIN)}).stdout
    assert re.findall(r"demo-model-(\w): read (\d)", shown) == [("a", "1"), ("b", "2"), ("c", "3")]
    assert re.findall(r"demo-model-\w +0 +([a-z]+) ", shown) == ["swapped", "swapped", "running"]
