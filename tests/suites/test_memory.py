"""What is charged to a slice, and for how long. `test_routes.py` takes each route up to the limit."""

import pytest

from harness import OUT_OF_MEMORY, REAL, SLACK, GiB, MiB, eventually
from harness.rates import MILLISECOND, SECOND, now


def about(size):
    return pytest.approx(size, abs=SLACK)


@pytest.fixture
def tenant(machine):
    """A slice of 2 GiB with a context. It has room for one block of 1 GiB, and not for two."""
    return machine.run(memory="2Gi").with_context()


@pytest.mark.parametrize("route", ["alloc", "pitch", "vmm", "array", "mipmap", "module", "stack", "context"])
def test_a_block_is_charged_at_what_the_card_gives_it(machine, tenant, route):
    charged, used = machine.charged(tenant), machine.used()

    tenant.take(256 * MiB, route)

    assert machine.used() - used >= 200 * MiB
    assert machine.charged(tenant) - charged == about(machine.used() - used)


def test_managed_memory_is_charged_until_it_is_freed(machine, tenant):
    before = machine.charged(tenant)
    block = tenant.take(256 * MiB, "managed")
    assert machine.charged(tenant) == about(before + 256 * MiB)

    tenant.do("free", block)
    assert machine.charged(tenant) == about(before)


@pytest.mark.parametrize("route", ["default-pool", "pool", "graph"])
def test_a_pool_is_charged_at_what_it_reserves_until_it_is_trimmed(machine, tenant, route):
    before = machine.charged(tenant)

    tenant.do("free", tenant.take(1 * GiB, route))
    assert machine.charged(tenant) >= before + 1 * GiB
    assert machine.charged(tenant) == about(machine.used())

    tenant.do("trim")
    assert machine.charged(tenant) == about(before)


def test_a_handle_released_while_mapped_is_charged_until_it_is_unmapped(tenant):
    block = tenant.take(1 * GiB, "vmm-released")
    assert not tenant.can_take(1 * GiB)

    tenant.do("free", block)
    assert tenant.can_take(1 * GiB)


def test_exported_memory_is_charged_until_its_descriptor_is_closed(tenant):
    block = tenant.take(1 * GiB, "exported")
    assert not tenant.can_take(1 * GiB)

    tenant.do("free", block)
    assert tenant.can_take(1 * GiB)


def test_exported_memory_is_charged_once_until_the_last_reference_is_gone(machine):
    # Two contexts and one block of 2 GiB fit.
    parent = machine.run(memory="4Gi").with_context()
    exported = parent.do("take", "exported", 2 * GiB)
    parent.do("inherit", exported["descriptor"])
    child = parent.spawn().with_context()

    parent.do("free", exported["block"])
    assert not parent.can_take(2 * GiB), "the child holds the descriptor"

    mapping = child.do("import", exported["descriptor"], 2 * GiB)["block"]
    parent.do("free", parent.take(512 * MiB))
    child.do("close", exported["descriptor"])
    assert not parent.can_take(2 * GiB), "the child has it mapped"

    child.do("free", mapping)
    assert parent.can_take(2 * GiB)


def test_exported_memory_is_charged_after_its_maker_has_gone(machine):
    first = machine.run(memory="4Gi").with_context()
    context = machine.charged(first)
    maker = first.spawn().with_context()
    maker.do("inherit", maker.do("take", "exported", 2 * GiB)["descriptor"])
    heir = maker.spawn()
    heir.do("status")
    # Or it would end when its parent's pipe closes.
    heir.send("at", now() + 3600 * SECOND, "status")

    maker.kill()

    assert not first.can_take(2 * GiB)
    assert machine.charged(first) == about(context + 2 * GiB)


@pytest.mark.parametrize("route", ["pinned", "host-vmm"])
def test_host_memory_is_not_charged(machine, route):
    tenant = machine.run(memory="1Gi").with_context()
    before = machine.charged(tenant)

    tenant.take(768 * MiB, route)

    assert machine.charged(tenant) == about(before)
    assert not tenant.can_take(768 * MiB), "on the card, the same block does not fit"


def test_of_16_processes_that_race_for_the_last_block_exactly_one_gets_it(machine):
    parent = machine.run(memory="12Gi")
    racers = [parent.spawn().with_context() for _ in range(16)]
    info = racers[0].do("info")
    assert info["total"] == 12 * GiB, "it would be the card that refuses"
    racers[0].take(info["free"] - 384 * MiB)

    for _ in range(5):
        start = now() + 100 * MILLISECOND
        for racer in racers:
            racer.send("at", start, "take", "alloc", 256 * MiB)
        replies = {racer: racer.receive() for racer in racers}

        assert sorted(reply["error"] for reply in replies.values()) == [0] + [OUT_OF_MEMORY] * 15
        winner = next(racer for racer in racers if replies[racer]["error"] == 0)
        winner.do("free", replies[winner]["block"])


def leave_on_the_card(machine, size):
    """Has a program outside any slice take the rest of the card that CUDA lists first."""
    outsider = machine.outside().with_context()
    outsider.take(outsider.do("info")["free"] - size)


@pytest.mark.simulated("it fills the card")
def test_usage_ends_where_it_began_after_a_million_allocations_some_refused_by_the_driver(machine):
    tenant = machine.run(memory="4Gi", devices=machine.first_in_cuda.uuid).with_context()
    assert machine.charged(tenant) == about(machine.used())
    leave_on_the_card(machine, 256 * MiB)
    charged, used = machine.charged(tenant), machine.used()

    for _ in range(10):
        assert tenant.do("churn", 2 * MiB, 90_000)["refused"] == 0
        assert tenant.do("churn", 512 * MiB, 10_000)["refused"] == 10_000

    assert (machine.charged(tenant), machine.used()) == (charged, used)


def test_reused_handles_and_addresses_leave_no_stale_charge(machine, tenant):
    before = machine.charged(tenant)

    for size in (512, 2, 256, 64, 1024, 2):
        for route in ("alloc", "vmm"):
            block = tenant.take(size * MiB, route)
            assert machine.charged(tenant) == about(before + size * MiB)
            tenant.do("free", block)

    assert machine.charged(tenant) == pytest.approx(before, abs=2 * MiB if REAL else 0)


def test_destroying_a_context_gives_back_the_blocks_in_it_once(machine, tenant):
    before = machine.charged(tenant)
    tenant.take(1 * GiB)

    tenant.do("reset")
    assert machine.charged(tenant) == about(0)

    tenant.with_context()
    assert machine.charged(tenant) == about(before)
    assert [tenant.can_take(1 * GiB) for _ in range(2)] == [True, False]


def test_a_block_shared_with_a_child_by_ipc_is_charged_once(machine):
    parent = machine.run(memory="4Gi").with_context()
    child = parent.spawn().with_context()
    block = parent.take(2 * GiB)
    before = machine.charged(parent)

    opened = child.do("ipc-open", parent.do("ipc-handle", block)["handle"])["block"]
    assert machine.charged(parent) == about(before)
    child.do("write", opened, 7)
    assert parent.do("read", block)["byte"] == 7

    child.do("free", opened)
    assert machine.charged(parent) == about(before)
    parent.do("free", block)
    assert machine.charged(parent) == about(before - 2 * GiB)


@pytest.mark.simulated("it needs two cards")
def test_a_thread_that_never_set_a_device_is_charged_on_the_card_that_it_names(machine):
    tenant = machine.run(devices="all", memory="2Gi").with_context(0)
    second = tenant.do("devices")["devices"][1]["uuid"]
    tenant.do("device", 1)

    tenant.do("thread", "take", "unmapped", 1792 * MiB)

    charged = {gpu["uuid"]: gpu["memory_used_bytes"] for gpu in machine.slice(tenant.id)["gpus"]}
    assert charged.pop(second) == about(1792 * MiB)
    assert max(charged.values()) < 1 * GiB
    assert tenant.attempt("thread", "take", "unmapped", 512 * MiB)["error"] == OUT_OF_MEMORY


def test_cuda_and_nvml_show_the_slice(machine, tenant):
    tenant.take(512 * MiB)
    free = 2 * GiB - machine.charged(tenant)

    by_cuda, (by_nvml,) = tenant.do("info"), tenant.do("nvml")["cards"]

    assert tenant.do("devices")["devices"][0]["total"] == by_cuda["total"] == by_nvml["total"] == 2 * GiB
    assert (by_cuda["free"], by_nvml["free"]) == (about(free), about(free))
    assert tenant.can_take(by_cuda["free"] - SLACK)


@pytest.mark.simulated("it fills the card")
def test_free_memory_is_never_more_than_the_card_really_has(machine):
    tenant = machine.run(memory="4Gi", devices=machine.first_in_cuda.uuid).with_context()
    leave_on_the_card(machine, 256 * MiB)

    info = tenant.do("info")

    assert info["total"] == 4 * GiB
    assert 256 * MiB - SLACK <= info["free"] <= 256 * MiB


def test_a_container_that_leaks_leaves_its_three_neighbours_their_memory(machine):
    leaker, *neighbours = (machine.run(memory="3Gi", devices=0).with_context() for _ in range(4))

    assert leaker.attempt("fill", "alloc", 64 * MiB, 100)["error"] == OUT_OF_MEMORY

    assert all(neighbour.can_take(2 * GiB) for neighbour in neighbours)
    assert machine.used() <= 4 * (3 * GiB + SLACK)


def test_a_refusal_is_explained_but_does_not_flood_the_log(tenant):
    assert tenant.do("churn", 3 * GiB, 1000)["refused"] == 1000

    lines = eventually(tenant.stderr.splitlines, "the refusal is logged")
    assert "refused 3 GiB" in lines[0] and "2 GiB" in lines[0]
    assert len(lines) < 100
