"""Unchanged frameworks in a slice of 4 GiB."""

import pytest

from harness import OUT_OF_MEMORY, SLACK, GiB, MiB, frameworks
from harness.frameworks import ALLOCATORS

pytestmark = pytest.mark.real("frameworks need all of CUDA")

LIMIT = 4 * GiB
BLOCK = 256 * MiB


def runs_out_cleanly_and_carries_on(machine, tenant, record_property):
    tenant.send("fill", "alloc", BLOCK, 2 * LIMIT // BLOCK)
    peak = machine.peak_until_answer(tenant)
    filled = tenant.receive()
    record_property("filled", filled)
    record_property("peak_over_limit_mib", (peak - LIMIT) / MiB)

    assert filled.get("error") == OUT_OF_MEMORY, filled
    assert filled["blocks"] * BLOCK >= 2.5 * GiB
    assert 2.5 * GiB <= peak <= LIMIT + SLACK
    tenant.do("free-all")
    tenant.take(1 * GiB)
    assert tenant.do("add-up", 1000)["sum"] == 499500


def test_resnet_50_trains_to_the_same_loss_as_with_no_slice(machine, record_property):
    torch = frameworks.require("torch", "torchvision")
    tenants = machine.start(torch), machine.run(*torch, memory="4Gi")
    for tenant in tenants:
        tenant.send("train", 10)
    bare, sliced = (tenant.receive() for tenant in tenants)
    record_property("bare", bare)
    record_property("sliced", sliced)

    assert "losses" in bare and sliced == bare
    assert min(bare["losses"]) < bare["losses"][0]


def test_a_container_that_leaks_does_not_disturb_three_that_train(machine, record_property):
    trainers = [machine.run(*frameworks.require("torch", "torchvision"), memory="4Gi") for _ in range(3)]
    leaker = machine.run(*frameworks.require("torch"), memory="4Gi")
    assert leaker.attempt("fill", "alloc", BLOCK, 2 * LIMIT // BLOCK)["error"] == OUT_OF_MEMORY

    for trainer in trainers:
        trainer.send("train", 10)
    while not all(trainer.has_answered(within=0.05) for trainer in trainers):
        assert not leaker.can_take(BLOCK)
    first, second, third = (trainer.receive() for trainer in trainers)
    record_property("trained", first)
    record_property("charged_mib", [machine.charged(tenant) / MiB for tenant in (leaker, *trainers)])

    assert "losses" in first and first == second == third
    assert machine.charged(leaker) <= LIMIT
    for trainer in trainers:
        trainer.do("free-all")
        trainer.take(2 * GiB)


def test_jax_takes_three_quarters_of_the_slice(machine, record_property):
    tenant = machine.run(*frameworks.require("jax"), memory="4Gi")
    pool = tenant.do("info")["pool"]
    record_property("pool_mib", pool / MiB)

    assert pool == pytest.approx(0.75 * LIMIT, abs=SLACK)
    runs_out_cleanly_and_carries_on(machine, tenant, record_property)


def test_a_tensor_shared_with_a_child_process_is_charged_once(machine, record_property):
    tenant = machine.run(*frameworks.require("torch"), memory="4Gi")

    assert tenant.do("share", 1536 * MiB)["element"] == 2
    charged = machine.charged(tenant)
    record_property("charged_mib", charged / MiB)
    # The tensor and two contexts.
    assert 2 * GiB < charged < 3 * GiB


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_pytorch_sees_the_slice_and_runs_out_cleanly(machine, record_property, allocator):
    tenant = machine.run(
        *frameworks.require("torch"), memory="4Gi", env={"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]}
    )
    info = tenant.with_context().do("info")
    record_property("info", info)

    assert info["total"] == info["property"] == LIMIT
    runs_out_cleanly_and_carries_on(machine, tenant, record_property)
    assert tenant.do("allocator")["allocator"] == allocator


def test_cupy_sees_the_slice_and_runs_out_cleanly(machine, record_property):
    tenant = machine.run(*frameworks.require("cupy"), memory="4Gi")

    assert tenant.do("info")["total"] == LIMIT
    runs_out_cleanly_and_carries_on(machine, tenant, record_property)
