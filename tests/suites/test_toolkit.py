"""Beside NVIDIA's toolkit, a slice gets its cards and driver from the shim, and nothing that the toolkit would refuse."""

import os
import stat

import pytest

from harness import GiB, oci, toolkit
from harness.pods import Pod, seen

pytestmark = pytest.mark.simulated("it needs two cards, and a driver folder of its own")


def cards(workload):
    return [device["uuid"] for device in workload.do("devices")["devices"]]


def variable(bundle, name="NVIDIA_VISIBLE_DEVICES"):
    return dict(entry.split("=", 1) for entry in oci.edited(bundle)["process"]["env"])[name]


def destinations(bundle):
    return [mount["destination"] for mount in oci.edited(bundle)["mounts"]]


def grant_mounts(bundle):
    return [place.removeprefix(f"{toolkit.MOUNTS}/") for place in destinations(bundle) if toolkit.MOUNTS in place]


def add_hook(machine, bundle, config):
    """As `docker run --gpus` does. It fails if it runs."""
    program = oci.script(machine.folder / "nvidia-container-runtime-hook", "exit 1")
    (machine.folder / "hook.toml").write_text(config)
    variables = [f"NVIDIA_CTK_CONFIG_FILE_PATH={machine.folder}/hook.toml"]
    bundle.spec["hooks"] = {"prestart": [{"path": str(program), "env": variables}]}


@pytest.mark.parametrize(("visible", "card"), [("1", 1), ("nvidia.com/gpu=1", 1), ("all", 0)])
def test_the_toolkit_adds_nothing_to_a_slice(machine, visible, card):
    toolkit.install(machine)
    bundle = machine.bundle(memory="2Gi")
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES=visible)

    assert oci.is_held_to(toolkit.create(machine, bundle), 2 * GiB)
    assert (oci.limits(machine), toolkit.added(bundle)) == ([{card: 2 * GiB}], [])


@pytest.mark.parametrize("variables", [{}, {"NVIDIA_VISIBLE_DEVICES": "all"}])
@pytest.mark.parametrize("has_toolkit", [False, True])
def test_the_variable_holds_the_slices_uuids_where_no_toolkit_would_act_on_them(machine, variables, has_toolkit):
    if has_toolkit:
        toolkit.install(machine, toolkit.IGNORES_VARIABLE)
    bundle = machine.bundle(memory="2Gi", devices="1,0")
    oci.set_variables(bundle, **variables)
    toolkit.create(machine, bundle)

    assert (variable(bundle), toolkit.added(bundle)) == (f"{machine.cards[1].uuid},{machine.cards[0].uuid}", [])


def test_a_container_with_no_request_is_left_to_the_toolkit(machine):
    toolkit.install(machine)
    bundle = machine.bundle()
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES="1")
    toolkit.create(machine, bundle)

    assert (oci.limits(machine), toolkit.added(bundle)) == ([], ["nvidia.com/gpu=1"])


def test_an_image_older_than_the_variable_counts_as_asking_for_every_card(machine):
    toolkit.install(machine)
    machine.configure(default_request={"memory": "2Gi"})
    bundle = machine.bundle()
    oci.set_variables(bundle, CUDA_VERSION="8.0")

    assert (seen(toolkit.create(machine, bundle)), toolkit.added(bundle)) == ([2 * GiB], [])


@pytest.mark.parametrize("mode", ["cdi", "auto", "legacy"])
def test_a_pod_runs_behind_the_toolkit_as_the_gpu_operator_sets_it_up(machine, mode):
    toolkit.install(machine, mode=mode, kind=toolkit.OPERATORS_KIND)
    pod = Pod(machine, {"memory": "2Gi"})
    toolkit.create(machine, pod.sandbox())
    app = pod.container("app", NVIDIA_VISIBLE_DEVICES="all")

    assert oci.is_held_to(toolkit.create(machine, app), 2 * GiB)
    assert (variable(app), toolkit.added(app)) == ("void", [])


@pytest.mark.parametrize("limit", [{"CUDA_DEVICE_MEMORY_LIMIT": "2g"}, {"GPUSLICE_MEMORY": "2Gi"}, {}])
def test_a_variable_that_the_toolkit_ignores_grants_a_pod_no_card(machine, limit):
    toolkit.install(machine, toolkit.IGNORES_VARIABLE)
    machine.configure(default_request={"memory": "1Gi"})
    app = Pod(machine, {}).container("app", NVIDIA_VISIBLE_DEVICES="0,1", **limit)
    toolkit.create(machine, app)

    assert (oci.limits(machine), toolkit.added(app)) == ([], [])
    assert not oci.edited(app)["linux"].get("devices")


def test_an_annotated_pod_gets_its_driver_behind_a_toolkit_that_ignores_the_variable(machine):
    toolkit.install(machine, toolkit.IGNORES_VARIABLE)
    pod = Pod(machine, {"memory": "2Gi"})
    pod.sandbox().start()
    app = pod.container("app", NVIDIA_VISIBLE_DEVICES="0,1")

    assert (seen(toolkit.create(machine, app)), toolkit.added(app)) == ([2 * GiB], [])


def test_the_variable_counts_with_sys_admin_as_it_does_for_the_toolkit(machine):
    toolkit.install(machine, toolkit.IGNORES_VARIABLE)
    app = Pod(machine, {}).container("app", NVIDIA_VISIBLE_DEVICES="1", CUDA_DEVICE_MEMORY_LIMIT="2g")
    app.spec["process"]["capabilities"]["bounding"] = [
        "CAP_SYS_ADMIN",
        *app.spec["process"]["capabilities"]["bounding"],
    ]
    toolkit.create(machine, app)

    assert (oci.limits(machine), toolkit.added(app)) == ([{1: 2 * GiB}], [])


def test_run_and_doctor_work_with_the_toolkit_next(machine):
    toolkit.install(machine)

    assert oci.is_held_to(machine.run(memory="2Gi"), 2 * GiB)
    assert seen(machine.bundle(memory="3Gi").start()) == [3 * GiB]
    result = machine.gpuslice("doctor", check=False)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", ["UUID", "cdi/nvidia.com/gpu/1"])
def test_the_card_that_the_device_plugin_names_by_a_mount_is_limited(machine, name):
    toolkit.install(machine, toolkit.IGNORES_VARIABLE, toolkit.ACCEPTS_MOUNTS)
    app = Pod(machine, {}).container("app", CUDA_DEVICE_MEMORY_LIMIT="2g", NVIDIA_VISIBLE_DEVICES=toolkit.MOUNTS)
    oci.bind(app, "/dev/null", f"{toolkit.MOUNTS}/{name.replace('UUID', machine.cards[1].uuid)}")

    assert (cards(toolkit.create(machine, app)), toolkit.added(app)) == ([machine.cards[1].uuid], [])


def test_a_mount_that_the_toolkit_ignores_grants_no_card(machine):
    toolkit.install(machine)
    app = Pod(machine, {}).container("app", CUDA_DEVICE_MEMORY_LIMIT="2g")
    oci.bind(app, "/dev/null", f"{toolkit.MOUNTS}/1")
    toolkit.create(machine, app)

    assert oci.limits(machine) == []


@pytest.mark.parametrize("other", ["imex/0", "cdi/example.com/fpga/0"])
def test_a_mount_that_names_another_kind_of_device_is_no_gpu_and_is_kept(machine, other):
    bundle = machine.bundle(memory="2Gi")
    for name in (other, "1"):
        oci.bind(bundle, "/dev/null", f"{toolkit.MOUNTS}/{name}")

    assert (cards(bundle.start()), grant_mounts(bundle)) == ([machine.cards[1].uuid], [other])


def test_a_container_that_asks_for_an_imex_channel_gets_its_driver_from_the_toolkit(machine):
    toolkit.install(machine, toolkit.ACCEPTS_MOUNTS, mode="legacy")
    bundle = machine.bundle(memory="2Gi", count=1, devices=1)
    for name in ("imex/0", "0", "1"):
        oci.bind(bundle, "/dev/null", f"{toolkit.MOUNTS}/{name}")
    toolkit.create(machine, bundle)

    assert (grant_mounts(bundle), variable(bundle)) == (["imex/0", machine.cards[1].uuid], machine.cards[1].uuid)
    assert not any("libcuda" in place for place in destinations(bundle))


def test_the_capability_display_leaves_nothing_to_the_toolkit(machine):
    toolkit.install(machine)
    bundle = machine.bundle(memory="2Gi")
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES="all", NVIDIA_DRIVER_CAPABILITIES="graphics,display")
    toolkit.create(machine, bundle)

    assert variable(bundle) == "void"


@pytest.mark.parametrize(
    ("annotation", "visible"), [("imex/0", "all"), (None, "nvidia.com/gpu.noncoherent=0"), ("1", "0")]
)
def test_a_card_that_the_toolkit_would_give_gets_the_default_request(machine, annotation, visible):
    toolkit.install(machine, mode="auto")
    machine.configure(default_request={"memory": "2Gi"})
    bundle = machine.bundle()
    if annotation:
        bundle.spec.setdefault("annotations", {})["cdi.k8s.io/a"] = annotation
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES=visible)
    tenant = toolkit.create(machine, bundle)

    assert cards(tenant) == [machine.cards[0].uuid]
    assert oci.is_held_to(tenant, 2 * GiB)


@pytest.mark.parametrize("way", ["annotation", "variable", "swarm"])
def test_of_the_devices_that_it_is_asked_for_the_toolkit_adds_all_but_gpus(machine, way):
    toolkit.install(machine, 'swarm-resource = "DOCKER_RESOURCE_GPU"')
    bundle, names = machine.bundle(memory="2Gi"), "example.com/fpga=0,nvidia.com/gpu=1"
    if way == "annotation":
        bundle.spec["annotations"] |= {"cdi.k8s.io/a": names, "cdi.k8s.io/b": "nvidia.com/gpu=1"}
    else:
        oci.set_variables(bundle, **{"DOCKER_RESOURCE_GPU" if way == "swarm" else "NVIDIA_VISIBLE_DEVICES": names})

    assert cards(toolkit.create(machine, bundle)) == [machine.cards[1].uuid]
    assert toolkit.added(bundle) == ["example.com/fpga=0"]


def test_a_bundle_that_is_used_again_has_its_cdi_annotation_back(machine):
    toolkit.install(machine)
    bundle = machine.bundle(memory="2Gi")
    bundle.spec["annotations"]["cdi.k8s.io/a"] = "nvidia.com/gpu=1"
    toolkit.create(machine, bundle).end()
    bundle.call("delete", "--force", bundle.id)
    bundle.spec = oci.edited(bundle)

    assert (cards(toolkit.create(machine, bundle)), toolkit.added(bundle)) == ([machine.cards[1].uuid], [])


def test_a_config_of_the_toolkits_that_cannot_be_read_refuses_a_slice(machine):
    config = toolkit.install(machine, "accept-nvidia-visible-devices-envvar-when-unprivileged = fals")

    assert f"the config of NVIDIA's toolkit, {config}" in machine.bundle(memory="2Gi").run(check=False).stderr


@pytest.mark.parametrize(("visible", "indices"), [("1", [1]), ("all", [0, 1])])
def test_the_cards_of_dockers_gpus_option_are_limited_and_nvidias_hook_does_not_run(machine, visible, indices):
    bundle = machine.bundle(memory="2Gi")
    add_hook(machine, bundle, "")
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES=visible)

    assert seen(bundle.start()) == [2 * GiB] * len(indices)
    assert oci.limits(machine) == [dict.fromkeys(indices, 2 * GiB)]


def test_a_variable_that_nvidias_hook_ignores_adds_no_card_to_a_slice(machine):
    bundle = machine.bundle(memory="2Gi")
    add_hook(machine, bundle, toolkit.IGNORES_VARIABLE)
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES="0,1")

    assert seen(bundle.start()) == [2 * GiB]


def test_the_dri_nodes_of_cards_outside_the_slice_are_taken_away(machine):
    root, bundle = oci.driver_root(machine), machine.bundle(memory="2Gi", devices=1)
    bundle.add_program("ls")
    oci.grant_nodes(machine, bundle, 0, 1)
    (root / "dev/dri/by-path").mkdir(parents=True)
    # The third is another maker's.
    for index, minor in enumerate([*(card["minor"] for card in machine.account()["cards"]), None]):
        address = f"0000:0{index}:00.0"
        if minor is not None:
            (folder := root / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)
            (folder / "information").write_text(f"Bus Location: \t {address}\nDevice Minor: \t {minor}\n")
        for kind, name, number in [("card", f"card{index}", index), ("render", f"renderD{128 + index}", 128 + index)]:
            os.mknod(root / "dev/dri" / name, stat.S_IFCHR, os.makedev(226, number))
            (root / f"dev/dri/by-path/pci-{address}-{kind}").symlink_to(f"../{name}")
            numbers = {"type": "c", "major": 226, "minor": number}
            bundle.spec["linux"]["devices"].append({"path": f"/dev/dri/{name}", **numbers})
            bundle.spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm", **numbers})

    assert bundle.run("ls", "/dev/dri").stdout.split() == ["card1", "card2", "renderD129", "renderD130"]
    rules = oci.edited(bundle)["linux"]["resources"]["devices"]
    assert [rule["minor"] for rule in rules if rule.get("major") == 226] == [1, 129, 2, 130]
