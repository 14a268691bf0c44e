"""Limits and figures follow the card, whatever number it goes by."""

import os

import pytest

from harness import SLACK, GiB, oci

pytestmark = pytest.mark.simulated("it needs several cards, or a card with a fault")


@pytest.mark.parametrize(
    ("visible", "ordinals"),
    [("1", [1]), ("1,0", [1, 0]), ("{prefix_of_1}", [1]), ("0,7,1", [0]), ("", [])],
    ids=["second", "swapped", "uuid-prefix", "invalid-item", "empty"],
)
@pytest.mark.parametrize("set_by", ["engine", "program"])
def test_each_limit_stays_on_its_card(machine, visible, ordinals, set_by):
    limits = {machine.cards[0].uuid: 2 * GiB, machine.cards[1].uuid: 4 * GiB}
    order = [device["uuid"] for device in machine.outside().do("devices")["devices"]]
    visible = visible.format(prefix_of_1=order[1][:12])
    if set_by == "engine":
        tenant = machine.run(devices="0,1", memory="2Gi,4Gi", env={"CUDA_VISIBLE_DEVICES": visible})
    else:
        tenant = machine.run(devices="0,1", memory="2Gi,4Gi").spawn("env", f"CUDA_VISIBLE_DEVICES={visible}")
    expected = [order[ordinal] for ordinal in ordinals]

    seen = tenant.attempt("devices").get("devices", [])

    assert [(device["uuid"], device["total"]) for device in seen] == [(uuid, limits[uuid]) for uuid in expected]
    for ordinal, uuid in enumerate(expected):
        tenant.with_context(ordinal).take(limits[uuid] - 1 * GiB)
        assert not tenant.can_take(1 * GiB)
    for card in machine.cards:
        assert machine.used(card) <= limits[card.uuid]
        assert (machine.used(card) > 0) == (card.uuid in expected)


def test_the_ordinals_shown_are_those_that_cuda_gives_the_program(machine):
    tenant = machine.run(devices="0,1", memory="2Gi", env={"CUDA_VISIBLE_DEVICES": "1,0"})
    by_cuda = {device["uuid"]: ordinal for ordinal, device in enumerate(tenant.do("devices")["devices"])}

    assert {gpu["uuid"]: gpu["cuda_ordinal"] for gpu in machine.slice(tenant.id)["gpus"]} == by_cuda


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_card_gets_its_own_node_limit_and_figures_when_its_three_numbers_differ(new_machine, index):
    machine = new_machine("--cards", "16Gi,24Gi,32Gi")
    truth = machine.account()["cards"][index]
    assert len({truth["nvml_index"], truth["cuda_ordinal"], truth["minor"]}) == 3
    bundle = machine.bundle(devices=index, memory="25%")
    bundle.add_program("ls")

    tenant = bundle.start().with_context()
    tenant.take(1 * GiB)

    nodes = bundle.call("exec", bundle.id, "ls", "/dev").stdout.split()
    assert [node for node in nodes if node.removeprefix("nvidia").isdigit()] == [f"nvidia{truth['minor']}"]
    assert tenant.do("devices")["devices"] == [{"uuid": truth["uuid"], "total": truth["memory_total_bytes"] // 4}]
    (gpu,) = machine.slice(bundle.id)["gpus"]
    assert (gpu["uuid"], gpu["nvml_index"], gpu["cuda_ordinal"]) == (truth["uuid"], index, 0)
    assert gpu["memory_used_bytes"] == pytest.approx(machine.used(machine.cards[index]), abs=SLACK)
    assert machine.used() == machine.used(machine.cards[index])


def test_one_limit_holds_on_each_of_two_cards(machine):
    tenant = machine.run(devices="all", memory="2Gi")

    for ordinal in (0, 1):
        tenant.with_context(ordinal)
        assert [tenant.can_take(1 * GiB) for _ in range(2)] == [True, False]


def test_limits_for_only_some_of_the_cards_are_refused(new_machine):
    machine = new_machine("--cards", "16Gi,24Gi,32Gi")

    message = machine.refusal(devices="all", memory="2Gi,4Gi")

    assert "memory" in message and "3" in message


def test_a_mig_card_is_refused_by_name_and_its_neighbour_still_works(new_machine):
    machine = new_machine("--mig", "0")

    assert "MIG" in machine.refusal(devices=0, memory="2Gi")
    (device,) = machine.run(memory="2Gi").do("devices")["devices"]
    assert device == {"uuid": machine.account()["cards"][1]["uuid"], "total": 2 * GiB}


def test_a_card_whose_memory_nvml_does_not_report_is_refused_by_name(new_machine):
    machine = new_machine("--no-memory-figure", "0")

    message = machine.refusal(devices=0, memory="2Gi")

    assert "GPU 0" in message and "memory" in message


def test_a_missing_uvm_node_is_explained(new_machine):
    message = new_machine("--no-uvm").refusal(memory="2Gi")

    assert "nvidia-uvm" in message and "modprobe" in message


def test_the_nodes_are_linked_by_number_so_that_systemd_keeps_their_rules(machine):
    nodes = oci.driver_root(machine) / "dev"
    (nodes / "char").mkdir()

    machine.run(memory="2Gi").do("status")

    links = {link.name: link.stat().st_rdev for link in (nodes / "char").iterdir()}
    assert (nodes / "nvidiactl").stat().st_rdev in links.values() and len(links) >= 3
    assert all(name == f"{os.major(device)}:{os.minor(device)}" for name, device in links.items())
