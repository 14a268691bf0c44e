"""GPUs that the engine granted are limited, through the shim or by the hook alone."""

import pytest

from harness import GiB, oci

simulated = pytest.mark.simulated("it needs two cards, and a driver folder of its own")


@simulated
def test_a_cuda_image_with_all_baked_in_gets_one_card(machine):
    bundle = machine.bundle(memory="2Gi")
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES="all")

    assert len(bundle.start().do("devices")["devices"]) == 1


@simulated
def test_the_card_that_cdi_gave_is_limited_and_nothing_is_added_twice(machine):
    bundle = machine.bundle(memory="2Gi")
    oci.grant_nodes(machine, bundle, 1)

    assert oci.is_held_to(bundle.start(), 2 * GiB)

    spec = oci.edited(bundle)
    paths = [device["path"] for device in spec["linux"]["devices"]]
    assert oci.limits(machine) == [{1: 2 * GiB}]
    assert (len(paths), spec["mounts"]) == (len(set(paths)), bundle.spec["mounts"])


@simulated
def test_a_granted_card_that_the_request_leaves_out_is_taken_away(machine):
    bundle = machine.bundle(memory="2Gi", devices=1)
    oci.grant_nodes(machine, bundle, 0, 1)

    assert [device["uuid"] for device in bundle.start().do("devices")["devices"]] == [machine.cards[1].uuid]


@simulated
@pytest.mark.parametrize("stage", ["createRuntime", "prestart"])
def test_the_hook_alone_limits_the_card_that_the_container_has(machine, stage):
    bundle = machine.bundle(memory="2Gi")
    oci.grant_nodes(machine, bundle, 1)
    oci.without_shim(machine, bundle, stage)
    tenant = bundle.start()

    assert oci.is_held_to(tenant, 2 * GiB)
    assert oci.limits(machine) == [{1: 2 * GiB}]
    tenant.end()
    assert oci.leftovers(machine) == []


@simulated
@pytest.mark.parametrize(
    ("cards", "words"), [([], "has no GPU"), ([0], "cannot add it"), ([0, 1], "cannot take it away")]
)
def test_the_hook_alone_refuses_what_only_the_shim_could_do(machine, cards, words):
    bundle = machine.bundle(memory="2Gi", devices=1)
    oci.grant_nodes(machine, bundle, *cards)
    oci.without_shim(machine, bundle)

    assert bundle.run(check=False).returncode != 0
    assert words in oci.logged_errors(bundle)
    assert oci.leftovers(machine) == []


@simulated
def test_a_hook_that_is_entered_twice_reserves_and_mounts_once(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("cat")
    oci.grant_nodes(machine, bundle, 0)
    oci.without_shim(machine, bundle)
    bundle.spec["hooks"]["prestart"] = [oci.hook_entry(machine)]
    bundle.start()

    assert len(machine.json("ps")) == 1
    assert bundle.call("exec", bundle.id, "cat", "/proc/mounts").stdout.count(" /dev/gpuslice ") == 1
