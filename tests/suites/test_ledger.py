"""The ledger under many deaths and many processes, against the card's own account."""

import random
import resource

import pytest

from harness import REAL, SLACK, GiB, KiB, MiB

# What a real driver keeps for a process with no context: see docs/internals/driver.md.
UNSEEN = 24 * KiB


@pytest.mark.simulated("only the simulated card keeps an exact account")
def test_1000_kills_of_allocating_processes_leave_the_ledger_equal_to_the_cards_account(machine):
    limit, kept = 4 * GiB, 512 * MiB
    # It has no context, whose managed pages the ledger counts before the card does.
    survivor = machine.run(memory="4Gi")
    survivor.do("device", 0)
    survivor.take(kept, "unmapped")
    choose = random.Random(1)

    for _ in range(500):
        victims = [survivor.spawn() for _ in range(2)]
        for victim in victims:
            victim.send("context", 0)
            victim.send("take", "alloc", choose.randrange(1, 64 * MiB))
            victim.send("start-churning", 1, choose.randrange(2 * MiB, 64 * MiB))
        # Most die while they churn, and some while they still make their context.
        for victim in victims:
            for _ in range(choose.choice([0, 1, 3, 3, 3, 3])):
                assert victim.receive()["error"] == 0
            victim.kill()
        if choose.random() < 0.1:
            assert machine.charged(survivor) == machine.used() == kept

    assert machine.charged(survivor) == machine.used() == kept
    assert max(card["memory_peak_bytes"] for card in machine.account()["cards"]) <= limit
    survivor.take(limit - kept, "unmapped")


@pytest.mark.whole_card
def test_1000_processes_in_a_slice_are_each_counted_and_held_to_one_limit(machine, record_property):
    bundle = machine.bundle(memory="3600Mi")
    # The parent keeps two pipes to each child.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    bundle.spec["process"]["rlimits"] = [{"type": "RLIMIT_NOFILE", "soft": min(most, 4096), "hard": min(most, 4096)}]
    parent = bundle.start()
    crowd = [parent.spawn() for _ in range(1000)]

    for size, granted in [(2 * MiB, 1000), (2 * MiB, 800)]:
        for process in crowd:
            process.send("device", 0)
            process.send("take", "unmapped", size)
        errors = [[process.receive()["error"] for _ in range(2)][1] for process in crowd]
        assert (errors.count(0), errors.count(2)) == (granted, 1000 - granted)

    assert sum(process["memory_used_bytes"] > 0 for process in machine.slice(parent.id)["processes"]) == 1000
    record_property("card_mib", machine.used() / MiB)
    assert (
        machine.charged(parent) == 3600 * MiB == pytest.approx(machine.used(), abs=SLACK + 1000 * UNSEEN if REAL else 0)
    )

    for process in crowd:
        process.kill()
    parent.do("device", 0)
    parent.take(3600 * MiB, "unmapped")
