"""Who gets room on which card, who waits, and how room comes back."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import TIMEOUT, GiB, eventually, oci

pytestmark = pytest.mark.simulated("it needs cards of known sizes, with no other users")


def running(machine, **request):
    tenant = machine.run(**request)
    tenant.do("status")
    return tenant


def waiting(machine, **request):
    tenant = machine.run(wait="10m", **request)
    eventually(lambda: "waits" in tenant.stderr, "the request waits")
    return tenant


def reserved(machine):
    return [card["memory_reserved_bytes"] // GiB for card in machine.json("gpus")]


def test_of_64_containers_created_at_once_exactly_those_that_fit_start(machine):
    shared = machine.bundle()
    bundles = [machine.bundle(memory="3Gi") for _ in range(64)]
    for bundle in bundles:
        bundle.spec["root"]["path"] = str(shared.rootfs)
        bundle.write()

    with ThreadPoolExecutor(len(bundles)) as pool:
        results = list(pool.map(lambda bundle: oci.create(machine, bundle), bundles))

    created = {bundle.id for bundle, result in zip(bundles, results, strict=True) if result.returncode == 0}
    assert len(created) == 16 // 3 + 24 // 3
    assert all("no GPU has 3 GiB free" in result.stderr for result in results if result.returncode)
    assert ({entry["id"] for entry in machine.json("ps")}, reserved(machine)) == (created, [15, 24])


def test_with_no_room_a_request_fails_with_each_cards_free_figure(machine):
    running(machine, memory="20Gi")
    running(machine, memory="6Gi")

    assert machine.refusal(memory="12Gi") == (
        "gpuslice: no GPU has 12 GiB free (GPU 0 has 10 GiB, GPU 1 has 4 GiB); ask for less, or set wait=5m\n"
    )


@pytest.mark.parametrize(("strategy", "expected"), [("binpack", [12, 0]), ("spread", [6, 12])])
def test_the_strategy_chooses_the_card(machine, strategy, expected):
    machine.configure(placement={"strategy": strategy})

    for _ in range(sum(expected) // 6):
        running(machine, memory="6Gi")

    assert reserved(machine) == expected


def test_headroom_is_never_reserved_and_overcommit_multiplies_the_rest(new_machine):
    machine = new_machine("--cards", "16Gi")
    machine.configure(placement={"headroom": "4Gi", "overcommit": 1.5})
    assert "write 12 GiB or less" in machine.refusal(memory="13Gi")

    running(machine, memory="12Gi")

    assert "GPU 0 has 6 GiB" in machine.refusal(memory="7Gi")
    running(machine, memory="6Gi")


def test_overcommit_uses_real_room_first(machine):
    machine.configure(placement={"overcommit": 3})

    tenants = [machine.run(memory="4Gi").with_context() for _ in range(6)]

    assert reserved(machine) == [16, 8]
    assert all(tenant.can_take(3 * GiB) for tenant in tenants)


def test_running_out_on_an_overcommitted_card_is_an_event(new_machine):
    machine = new_machine("--cards", "16Gi")
    machine.configure(placement={"overcommit": 3})
    first, second = (machine.run(memory="12Gi").with_context() for _ in range(2))
    first.take(11 * GiB)

    assert not second.can_take(8 * GiB)

    (event,) = (event for event in machine.json_lines("events") if event["kind"] == "out_of_memory")
    assert event["id"] == second.id and "the card itself" in event["message"]


def test_what_the_driver_keeps_is_not_reserved_and_quarters_still_fit(new_machine):
    machine = new_machine("--cards", "16Gi", "--reserved", "600Mi")

    for _ in range(4):
        running(machine, memory="25%").with_context()

    assert reserved(machine) == [16]
    assert "no GPU has" in machine.refusal(memory="576Mi")


def test_the_default_request_fills_in_and_covers_a_container_that_only_has_a_gpu(machine):
    machine.configure(default_request={"memory": "2Gi", "compute": 50})
    granted, plain = machine.bundle(), machine.bundle()
    oci.grant_nodes(machine, granted, 1)

    running(machine, compute=10)
    granted.start()
    plain.start()

    gpus = [entry["gpus"][0] for entry in machine.json("ps")]
    assert [(gpu["memory_limit_bytes"], gpu["compute_limit_percent"]) for gpu in gpus] == [(2 * GiB, 10), (2 * GiB, 50)]


def test_a_request_above_the_most_or_with_no_limit_is_refused(machine):
    machine.configure(max_request={"memory": "4Gi"})

    assert "max_request; write 4 GiB or less" in machine.refusal(memory="5Gi")
    assert "max_request" in machine.refusal(compute=10)
    running(machine, memory="4Gi")


def test_a_count_of_two_reserves_on_both_cards_or_on_neither(machine):
    running(machine, memory="10Gi", count=2)
    assert reserved(machine) == [10, 10]

    assert "no 2 GPUs have 8 GiB free" in machine.refusal(memory="8Gi", count=2)
    assert reserved(machine) == [10, 10]


def test_memory_held_outside_any_slice_counts_as_taken_from_the_moment_it_is_taken(machine):
    machine.json("gpus")
    outsider = machine.outside({"CUDA_VISIBLE_DEVICES": machine.cards[0].uuid}).with_context()
    outsider.take(12 * GiB)

    running(machine, memory="8Gi")

    assert reserved(machine) == [0, 8]


def test_a_named_card_that_an_outsider_has_just_filled_is_refused_and_free_once_it_has_gone(machine):
    machine.json("gpus")
    outsider = machine.outside({"CUDA_VISIBLE_DEVICES": machine.cards[0].uuid}).with_context()
    outsider.take(12 * GiB)

    result = machine.gpuslice("run", "--devices", 0, "--memory", "8Gi", "--", "echo", "started", check=False)
    assert (result.stdout, oci.leftovers(machine)) == ("", [])
    assert result.stderr.startswith("gpuslice: no GPU has 8 GiB free (GPU 0 has 3.5 GiB after 12.4 GiB used outside")

    outsider.end()
    running(machine, memory="8Gi", devices=0)


def test_what_a_slice_uses_is_not_counted_twice_and_one_with_no_limit_counts_as_outside(machine):
    running(machine, memory="8Gi", devices=0).with_context().take(7 * GiB)
    running(machine, compute=50, devices=1).with_context().take(7 * GiB)

    assert [card["memory_outside_bytes"] // GiB for card in machine.json("gpus")] == [0, 7]
    running(machine, memory="8Gi", devices=0)


def test_what_a_tenant_wipes_from_its_ledger_is_not_counted_beside_its_reservation(new_machine):
    machine = new_machine("--cards", "16Gi")
    machine.outside().with_context().take(1 * GiB)
    bundle = machine.bundle(memory="8Gi")
    tenant = bundle.start().with_context()
    tenant.take(7 * GiB)

    with open(f"/proc/{tenant.host_pid()}/root/dev/gpuslice/ledger", "r+b") as ledger:
        ledger.write(bytes(os.fstat(ledger.fileno()).st_size))

    assert [card["memory_outside_bytes"] // GiB for card in machine.json("gpus")] == [1]
    running(machine, memory="6Gi")


def test_waiting_requests_are_served_in_order_of_arrival(new_machine):
    machine = new_machine("--cards", "16Gi")
    holder = running(machine, memory="12Gi")
    large = waiting(machine, memory="14Gi")
    small = waiting(machine, memory="3Gi")
    assert "kept for a request that waits" in machine.refusal(memory="1Gi")

    holder.end()
    large.do("status")
    assert [entry["id"] for entry in machine.json("ps")] == [large.id]
    large.end()
    small.do("status")


def test_requests_that_each_wait_for_two_cards_do_not_deadlock(machine):
    holders = [running(machine, memory="12Gi", devices=0), running(machine, memory="20Gi", devices=1)]
    waiters = [waiting(machine, memory="14Gi", devices=order) for order in ("0,1", "1,0")]

    for tenant in holders + waiters:
        tenant.do("status")
        assert tenant.end() == 0


def test_a_waiter_holds_up_no_card_that_it_cannot_use(machine):
    running(machine, memory="20Gi")
    waiting(machine, memory="20Gi")

    running(machine, memory="16Gi")


def test_a_wait_ends_with_the_figures_and_what_can_never_fit_does_not_wait(machine):
    running(machine, memory="20Gi")

    assert "GPU 1 has 4 GiB) after waiting 300ms" in machine.refusal(memory="20Gi", wait="300ms")
    assert "more than GPU 1 has" in machine.refusal(memory="30Gi", wait="1h")


def test_an_interrupted_wait_leaves_nothing(machine):
    holder = running(machine, memory="24Gi")
    waiter = waiting(machine, memory="24Gi")

    waiter.process.send_signal(signal.SIGTERM)

    assert (waiter.process.wait(TIMEOUT), holder.end(), oci.leftovers(machine)) == (128 + signal.SIGTERM, 0, [])


def test_a_killed_waiter_blocks_nobody(new_machine):
    machine = new_machine("--cards", "16Gi")
    running(machine, memory="12Gi")
    waiter = machine.bundle(memory="14Gi", wait="10m").launch()
    eventually(lambda: "waits" in waiter.stderr, "the request waits")

    waiter.process.kill()
    waiter.process.wait()

    running(machine, memory="4Gi")


def test_the_room_of_a_container_that_is_simply_gone_is_reclaimed(machine):
    bundle = machine.bundle(memory="24Gi")
    bundle.write()
    assert oci.create(machine, bundle).returncode == 0

    os.kill(machine.slice(bundle.id)["containers"][0]["host_pid"], signal.SIGKILL)

    tenant = machine.run(memory="24Gi", wait="1m")
    assert (tenant.end(), oci.leftovers(machine)) == (0, [])


def test_the_room_of_a_runtime_that_died_before_the_hook_is_reclaimed(machine):
    machine.configure(runtime=oci.script(machine.folder / "next", "kill -9 $$"))
    machine.bundle(memory="24Gi").run(check=False)
    assert oci.leftovers(machine) != []

    assert (machine.json("ps"), oci.leftovers(machine)) == ([], [])
