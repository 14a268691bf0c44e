"""Borrowers leave the card and come back with their data, and cannot tell."""

import time

import pytest

from harness import REAL, SLACK, MiB, eventually
from harness.borrowing import UNIT
from harness.busy_swaps import STRIPES
from harness.rates import SECOND
from harness.shares import assert_shares
from harness.swap_data import (
    DATA,
    LIMIT,
    RESIDUE,
    ROOM_FOR_ONE,
    Data,
    await_space,
    await_state,
    lending,
    peak,
    slice_file,
    with_data,
    workload_pid,
)

# Those with an address. `test_swap_frameworks.py` suspends each route by itself, the others too.
ROUTES = ["alloc", "default-pool", "pool", "vmm", "vmm-released", "graph", "managed"]
OTHER_ROUTES = ["pitch", "unmapped", "exported", "array", "mipmap", "module", "stack", "pinned", "host-vmm"]
TWO_CARDS = pytest.mark.simulated("it needs two cards")


@pytest.mark.whole_card
def test_five_borrowers_on_room_for_one_keep_their_data(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_ONE)
        tenants, blocks = zip(*(with_data(lender, f"model{number}") for number in range(5)), strict=True)

        for _ in range(3):
            for data in blocks:
                assert data.is_whole()
                data.change()

        assert min(min(lender.swaps([tenant])) for tenant in tenants) >= 3
        assert sum(sum(lender.on_card(tenant)) for tenant in tenants) <= ROOM_FOR_ONE
        assert peak(lender) <= ROOM_FOR_ONE
        assert [lender.gpu(tenant)["state"] for tenant in tenants] == [*["swapped"] * 4, "running"]


@pytest.mark.whole_card
def test_five_that_are_asked_at_once_all_answer(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_ONE)
        blocks = [with_data(lender, f"model{number}")[1] for number in range(5)]

        for _ in range(3):
            for data in blocks:
                data.ask()
            assert [data.answer() for data in blocks] == [True] * 5
        assert peak(lender) <= ROOM_FOR_ONE


@pytest.mark.whole_card
def test_two_busy_borrowers_take_turns_and_every_route_keeps_its_data(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(9 * UNIT)
        tenant, rival = (lender.borrower(name, 7 * UNIT).with_context() for name in ("routes", "rival"))
        blocks = [Data(tenant, size, route) for route in ROUTES for size in (UNIT // 8, UNIT // 16)]
        blocks += [Data(tenant, size, route) for route in ("alloc", "pool") for size in (512, 4096, 2 * MiB + 512)]
        for route in OTHER_ROUTES:
            tenant.take(UNIT // 8, route)
        for each, size in ((tenant, UNIT), (rival, 6 * UNIT)):
            each.do("start-rounds", each.take(size), size, STRIPES)

        eventually(lambda: all(min(lender.swaps([each])) >= 3 for each in (tenant, rival)), "both have had turns")

        assert [each.do("stop-rounds")["wrong"] for each in (tenant, rival)] == [0, 0]
        assert [data.block for data in blocks if not data.is_whole()] == []
        assert peak(lender) <= 9 * UNIT


def test_a_suspended_borrower_leaves_the_card_with_its_context_and_its_calls_wait(new_machine):
    with lending(new_machine) as lender:
        tenant, data = with_data(lender, "tenant")
        used = lender.gpu(tenant)["memory_used_bytes"]

        lender.gpuslice("suspend", tenant.id)
        data.ask()

        assert not tenant.has_answered(within=0.5)
        shown = lender.gpu(tenant)
        assert (shown["state"], shown["memory_used_bytes"]) == ("suspended", used)
        assert shown["memory_swapped_bytes"] >= used - RESIDUE
        assert sum(lender.on_card(tenant)) <= RESIDUE
        lender.gpuslice("resume", tenant.id)
        assert data.answer()
        assert lender.gpu(tenant)["memory_swapped_bytes"] == 0


@pytest.mark.whole_card
def test_no_more_leaves_than_a_guarantee_needs_and_the_guarantee_never_leaves(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(10 * UNIT)
        tenants = [lender.borrower(name, LIMIT).with_context() for name in ("first", "second")]
        blocks = [Data(tenant, UNIT // 2) for tenant in tenants for _ in range(6)]

        guaranteed = lender.guaranteed("guaranteed", LIMIT).with_context()
        own = Data(guaranteed, DATA)

        assert 0 < sum(lender.gpu(tenant)["memory_swapped_bytes"] for tenant in tenants) < DATA
        assert all(data.is_whole() for data in [*blocks, own, *blocks])
        assert lender.slices([guaranteed])[0]["swap"] is None
        assert peak(lender) <= 10 * UNIT


def test_all_of_a_slices_processes_and_contexts_leave_and_each_comes_back_by_itself(new_machine):
    with lending(new_machine) as lender:
        tenant = lender.borrower("family", 8 * UNIT).with_context()
        blocks = [Data(tenant, UNIT)]
        tenant.do("new-context")
        blocks += [Data(tenant, UNIT), *(Data(tenant.spawn().with_context(), UNIT) for _ in range(2))]

        for _ in range(2):
            lender.gpuslice("suspend", tenant.id)
            assert [used <= 2 * RESIDUE for used in lender.on_card(tenant)] == [True] * 3
            lender.gpuslice("resume", tenant.id)
            assert blocks[-1].is_whole()
            assert sum(used > UNIT for used in lender.on_card(tenant)) == 1
            assert all(data.is_whole() and data.change() for data in blocks)


@TWO_CARDS
def test_two_borrowers_that_each_need_both_cards_take_turns(new_machine):
    with lending(new_machine, "--cards", f"{ROOM_FOR_ONE // MiB}Mi,{ROOM_FOR_ONE // MiB}Mi") as lender:
        lender.machine.configure(placement={"headroom": "0", "min_memory": "32Mi"})
        tenants = [lender.machine.run(devices="all", memory=f"{LIMIT // MiB}Mi", reserve=0) for _ in range(2)]
        # In opposite orders, so that each would hold what the other waits for.
        pairs = [
            [Data(tenant.with_context(ordinal), DATA) for ordinal in order]
            for tenant, order in zip(tenants, ((0, 1), (1, 0)), strict=True)
        ]

        for blocks in [*zip(*pairs, strict=True)] * 2:
            for data in blocks:
                data.ask()
            assert [data.answer() for data in blocks] == [True, True]
        assert min(min(lender.swaps([tenant])) for tenant in tenants) >= 1


@TWO_CARDS
def test_a_block_that_a_peer_maps_stays_and_is_shown_so(new_machine):
    with lending(new_machine) as lender:
        tenant = lender.machine.run(devices="all", memory=f"{LIMIT // MiB}Mi", reserve=0)
        tenant.with_context(1).with_context(0)
        shown, plain = Data(tenant, UNIT, "vmm"), Data(tenant, UNIT, "vmm")
        tenant.do("show-to", shown.block, 1)

        lender.gpuslice("suspend", tenant.id)

        gpus = lender.slices([tenant])[0]["gpus"]
        assert [sum(gpu[f"memory_{what}_bytes"] for gpu in gpus) // UNIT for what in ("fixed", "swapped")] == [1, 1]
        lender.gpuslice("resume", tenant.id)
        assert shown.is_whole() and plain.is_whole()


def test_a_block_comes_back_at_each_of_its_addresses_or_at_none(new_machine):
    with lending(new_machine) as lender:
        tenant = lender.borrower("tenant", LIMIT).with_context()
        data, unmapped = Data(tenant, UNIT, "vmm"), tenant.take(UNIT, "unmapped")
        again = tenant.do("map-again", data.block)["block"]

        lender.gpuslice("suspend", tenant.id)

        assert sum(lender.on_card(tenant)) <= RESIDUE
        lender.gpuslice("resume", tenant.id)
        assert data.is_whole(block=again) and data.change().is_whole(block=again)
        tenant.do("free", unmapped)
        assert lender.gpu(tenant)["memory_used_bytes"] < 2 * UNIT


@pytest.mark.parametrize("route", ["alloc", "vmm", "pool", "context"])
def test_a_swapped_out_borrower_can_free_and_allocate(new_machine, route):
    with lending(new_machine) as lender:
        tenant, data = with_data(lender, "tenant", 2 * UNIT)
        before = lender.gpu(tenant)["memory_used_bytes"]
        lender.gpuslice("update", tenant.id, "--memory", f"{LIMIT // MiB}Mi")

        for _ in range(2):
            lender.gpuslice("suspend", tenant.id)
            lender.gpuslice("resume", tenant.id)
            block = tenant.take(UNIT // 2, route)
            lender.gpuslice("suspend", tenant.id)
            lender.gpuslice("resume", tenant.id)
            tenant.do("free", block)
            tenant.do("trim")

        assert data.is_whole()
        assert lender.gpu(tenant)["memory_used_bytes"] == pytest.approx(before, abs=SLACK if REAL else 0)


def test_a_borrower_that_ends_its_context_while_swapped_out_can_begin_again(new_machine):
    with lending(new_machine) as lender:
        tenant, _ = with_data(lender, "tenant")
        lender.gpuslice("suspend", tenant.id)
        lender.gpuslice("resume", tenant.id)

        tenant.do("reset")

        assert sum(lender.on_card(tenant)) <= (SLACK if REAL else 0)
        data = Data(tenant.with_context(), DATA)
        lender.gpuslice("suspend", tenant.id)
        assert sum(lender.on_card(tenant)) <= RESIDUE
        lender.gpuslice("resume", tenant.id)
        assert data.is_whole()


def test_a_cap_does_not_open_a_swapped_out_borrower_and_holds_once_it_is_back(new_machine):
    with lending(new_machine, *([] if REAL else ["--cards", "16Gi"])) as lender:
        tenant, data = with_data(lender, "capped", compute=30)

        for _ in range(3):
            tenant.do("launch", SECOND // 25, 5)
            lender.gpuslice("suspend", tenant.id)
            # The gate would have opened a few times.
            time.sleep(0.4)
            lender.gpuslice("resume", tenant.id)
            assert data.is_whole()

        if not REAL:
            assert_shares(lender.machine, {tenant.busy(): 30})


@pytest.mark.whole_card
def test_a_borrower_with_unfinished_work_is_not_taken_for_idle(new_machine):
    def idle_since(pid):
        # The first row's `IDLE_SINCE`: see region/src/swap/layout.rs.
        with slice_file(pid, "swap").open("rb") as file:
            file.seek((512 + 2) * 8)
            return int.from_bytes(file.read(8), "little")

    with lending(new_machine) as lender:
        lender.shrink(9 * UNIT)
        busy, _ = with_data(lender, "busy")
        busy_pid = workload_pid(busy)
        # Its last new work is older than the other's.
        busy.do("launch", 600 * SECOND, 1)
        idle, data = with_data(lender, "idle")
        idle_pid, before = workload_pid(idle), time.time_ns()
        data.change()
        eventually(lambda: idle_since(idle_pid) > before, "it is known to be idle since its last work")
        await_space(idle_pid, DATA)

        with_data(lender, "third", 2 * UNIT)

        assert idle_since(busy_pid) == 0
        assert (lender.swaps([busy]).outs, lender.swaps([idle]).outs > 0) == (0, True)
        assert data.is_whole()


@pytest.mark.whole_card
def test_a_borrower_sees_its_own_figures_and_asking_for_them_wakes_nobody(new_machine):
    with lending(new_machine) as lender:
        lender.shrink(ROOM_FOR_ONE)
        tenant, _ = with_data(lender, "asker")
        info, used = tenant.do("info"), lender.gpu(tenant)["memory_used_bytes"]
        assert (info["total"], info["free"]) == (LIMIT, LIMIT - used)
        rival, _ = with_data(lender, "rival")
        await_state(lender, tenant, "swapped")
        swaps = lender.swaps([tenant, rival])

        again, devices = tenant.do("info"), tenant.do("devices")["devices"]
        (card,) = tenant.do("nvml")["cards"]
        time.sleep(0.3)

        assert (again["total"], again["free"]) == (LIMIT, LIMIT - used)
        assert (devices[0]["total"], card["total"]) == (LIMIT, LIMIT)
        assert lender.swaps([tenant, rival]).ins == swaps.ins
        assert lender.gpu(tenant)["state"] == "swapped"


@pytest.mark.simulated("it needs a card that is truly full")
def test_a_borrowers_free_memory_is_its_own_room_though_a_neighbour_fills_the_card(new_machine):
    with lending(new_machine, "--cards", f"{ROOM_FOR_ONE // MiB}Mi") as lender:
        tenant = lender.borrower("asker", LIMIT).with_context()
        free = tenant.do("info")["free"]

        with_data(lender, "neighbour")

        assert tenant.do("info")["free"] == free > DATA


@pytest.mark.simulated("it needs other drivers and cards")
@pytest.mark.parametrize("options", ["--driver-version 550.54.14", "--driver-version 590.44.01", "--turing"])
def test_a_swap_works_in_each_layout_of_the_driver(new_machine, options):
    with lending(new_machine, *options.split()) as lender:
        tenant, data = with_data(lender, "tenant")
        tenant.do("free", tenant.take(2 * MiB, "vmm"))

        lender.gpuslice("suspend", tenant.id)

        assert sum(lender.on_card(tenant)) <= RESIDUE
        lender.gpuslice("resume", tenant.id)
        assert data.is_whole()
        tenant.do("reset")
        assert lender.machine.used() == 0
