"""GPUs that the engine or NVIDIA's toolkit granted are limited, through the shim or by the hook alone."""

import pytest

from harness import GiB, oci

simulated = pytest.mark.simulated("it needs two cards, and a driver folder of its own")


def driver_mounts(spec):
    return [mount["destination"] for mount in spec["mounts"] if "libcuda.so.1" in mount["destination"]]


def variable(spec, name):
    (value,) = (entry.partition("=")[2] for entry in spec["process"]["env"] if entry.startswith(f"{name}="))
    return value


@simulated
def test_a_cuda_image_with_all_baked_in_gets_one_card(machine):
    bundle = machine.bundle(memory="2Gi")
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES="all")

    assert len(bundle.start().do("devices")["devices"]) == 1


@simulated
@pytest.mark.parametrize(("visible", "cards"), [("1", [1]), ("all", [0, 1])])
def test_beside_nvidias_hook_its_cards_are_limited_and_the_driver_is_left_to_it(machine, visible, cards):
    bundle = machine.bundle(memory="2Gi")
    hook = {"path": str(oci.script(machine.folder / "nvidia-container-runtime-hook", "exit 0"))}
    bundle.spec["hooks"] = {"prestart": [hook]}
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES=visible)
    bundle.start()

    spec = oci.edited(bundle)
    assert oci.limits(machine) == [dict.fromkeys(cards, 2 * GiB)]
    assert (spec["hooks"]["prestart"], driver_mounts(spec)) == ([hook], [])
    assert {oci.card_node(machine, index) for index in cards} <= {device["path"] for device in spec["linux"]["devices"]}


@simulated
@pytest.mark.parametrize(("visible", "card"), [("1", 1), ("nvidia.com/gpu=1", 1), ("all", 0)])
def test_nvidias_runtime_comes_next_and_is_told_only_the_slices_card(machine, visible, card):
    oci.chain_to_toolkit(machine)
    bundle = machine.bundle(memory="2Gi")
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES=visible)
    bundle.start()

    spec = oci.edited(bundle)
    assert (machine.folder / "nvidia-container-runtime.ran").exists()
    assert oci.limits(machine) == [{card: 2 * GiB}]
    assert (variable(spec, "NVIDIA_VISIBLE_DEVICES"), driver_mounts(spec)) == (machine.cards[card].uuid, [])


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
def test_the_card_that_the_device_plugin_names_by_a_mount_is_limited(machine):
    oci.chain_to_toolkit(machine)
    bundle = machine.bundle(memory="2Gi")
    named = f"/var/run/nvidia-container-devices/{machine.cards[1].uuid}"
    oci.bind(bundle, "/dev/null", named)
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES="/var/run/nvidia-container-devices")
    bundle.start()

    assert oci.limits(machine) == [{1: 2 * GiB}]
    assert [mount["destination"] for mount in oci.edited(bundle)["mounts"] if "nvidia" in mount["destination"]] == [
        named
    ]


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
