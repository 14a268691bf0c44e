"""What the shim and the hook do to a bundle, beside NVIDIA's toolkit too, and what they leave behind."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness import BIN, GiB, eventually, oci

simulated = pytest.mark.simulated("it needs two cards, and a driver folder of its own")


def is_held_to(workload, limit):
    workload.with_context()
    return workload.can_take(limit // 4) and not workload.can_take(limit)


def our_hooks(spec):
    return {stage: sum("gpuslice-hook" in hook["path"] for hook in hooks) for stage, hooks in spec["hooks"].items()}


def variable(spec, name):
    (value,) = (entry.partition("=")[2] for entry in spec["process"]["env"] if entry.startswith(f"{name}="))
    return value


def driver_mounts(spec):
    return [mount["destination"] for mount in spec["mounts"] if "libcuda.so.1" in mount["destination"]]


def test_a_container_that_asks_for_nothing_is_passed_on_untouched(machine):
    bundle = machine.bundle()
    bundle.add_program("ls")
    oci.set_variables(bundle, NVIDIA_VISIBLE_DEVICES="all")

    listing = bundle.run("ls", "/dev", "/etc").stdout

    assert "nvidia" not in listing and "gpuslice" not in listing and "ld.so" not in listing
    assert (bundle.path / "config.json").read_text() == json.dumps(bundle.spec)
    assert list((machine.folder / machine.settings["state_dir"]).glob("*")) == []


def test_other_verbs_reach_the_next_runtime_as_they_came_even_with_a_fault_in_the_config(machine):
    machine.configure(runtime=oci.script(machine.folder / "next", 'printf "%s|" "$@"; exit 7'), state_dri="typo")

    passed = machine.call([BIN / "gpuslice-runtime", "--root", "a b", "kill", "--all", "x", ""], check=False)
    refused = machine.bundle(memory="1Gi").run(check=False)

    assert (passed.returncode, passed.stdout) == (7, "--root|a b|kill|--all|x||")
    assert (refused.stdout, "state_dri" in refused.stderr) == ("", True)


@pytest.mark.parametrize("verb", ["create", "run", "restore"])
def test_each_verb_that_makes_a_container_gets_the_hook_and_keeps_newer_fields(machine, verb):
    machine.configure(runtime=oci.script(machine.folder / "next", "exit 0"))
    bundle = machine.bundle(memory="1Gi")
    bundle.spec["future"] = {"big": 2**64 - 1}
    bundle.spec["mounts"][0]["future"] = ["kept"]
    bundle.spec["process"]["capabilities"]["bounding"] = ["CAP_FUTURE"]
    bundle.write()
    (bundle.path / "config.json").chmod(0o600)

    bundle.call(verb, f"--bundle={bundle.path}", bundle.id)

    spec = oci.edited(bundle)
    assert our_hooks(spec) == {"createRuntime": 1, "poststop": 1}
    assert (spec["future"], spec["mounts"][0]) == (bundle.spec["future"], bundle.spec["mounts"][0])
    assert spec["process"]["capabilities"] == bundle.spec["process"]["capabilities"]
    assert (bundle.path / "config.json").stat().st_mode & 0o777 == 0o600


def test_the_nodes_and_their_rules_are_in_the_spec_and_outlast_an_update(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.start()

    bundle.call("update", "--pids-limit", "100", bundle.id)

    linux = oci.edited(bundle)["linux"]
    allowed = {(rule["major"], rule["minor"]) for rule in linux["resources"]["devices"] if rule["allow"]}
    assert len(linux["devices"]) >= 3
    assert {(device["major"], device["minor"]) for device in linux["devices"]} == allowed
    assert is_held_to(bundle.exec(), 2 * GiB)


def test_creating_twice_on_one_bundle_gives_one_hook_and_one_reservation(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.write()
    assert oci.create(machine, bundle).returncode == 0
    first = oci.edited(bundle)

    assert "already exists" in oci.create(machine, bundle).stderr
    assert len(machine.json("ps")) == 1
    bundle.call("delete", "--force", bundle.id)
    assert oci.create(machine, bundle).returncode == 0

    assert oci.edited(bundle) == first
    assert len(machine.json("ps")) == 1


@simulated
def test_a_bundle_that_is_used_again_follows_its_new_request_and_not_its_old_card(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.run()
    bundle.spec = oci.edited(bundle)
    bundle.spec["annotations"]["gpuslice.dev/memory"] = "20Gi"

    assert [device["uuid"] for device in bundle.start().do("devices")["devices"]] == [machine.cards[1].uuid]


def test_one_id_in_two_roots_is_two_slices(machine):
    first, second = machine.bundle(memory="1Gi"), machine.bundle(memory="2Gi")
    second.runc_root = machine.folder / "another-root"
    second.spec["linux"]["cgroupsPath"], second.id = second.id, first.id
    one, _ = first.start(), second.start()
    assert "several" in machine.gpuslice("inspect", first.id, check=False).stderr

    one.end()

    assert machine.json("inspect", first.id)["gpus"][0]["memory_limit_bytes"] == 2 * GiB


@pytest.mark.parametrize("poststops", [0, 1, 2])
def test_deleting_leaves_nothing_however_often_poststop_runs(machine, poststops):
    # It stands between the shim and runc, and repeats or drops the hook.
    edit = f"s = json.load(open(p)); s['hooks']['poststop'] *= {poststops}; json.dump(s, open(p, 'w'))"
    bundle = machine.bundle(memory="2Gi")
    program = f"import json; p = '{bundle.path}/config.json'; {edit}"
    text = f'case "$*" in *" create "*) python3 -c "{program}";; esac; exec runc "$@"'
    machine.configure(runtime=oci.script(machine.folder / "next", text))
    bundle.write()
    assert oci.create(machine, bundle).returncode == 0
    assert oci.leftovers(machine) != []

    bundle.call("delete", "--force", bundle.id)

    assert oci.leftovers(machine) == []


def test_a_create_that_the_runtime_fails_leaves_nothing(machine):
    bundle = machine.bundle(memory="2Gi")
    oci.bind(bundle, machine.folder / "missing", "/missing")

    assert bundle.run(check=False).returncode != 0
    assert oci.leftovers(machine) == []


def test_a_read_only_rootfs_works_and_stays_read_only(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("touch")
    bundle.spec["root"]["readonly"] = True

    assert is_held_to(bundle.start(), 2 * GiB)
    for path in ("/etc/new", "/dev/gpuslice/new", "/dev/gpuslice/policy", "/etc/ld.so.preload"):
        assert "Read-only" in bundle.call("exec", bundle.id, "touch", path, check=False).stderr


def test_a_rootfs_on_a_read_only_file_system_works(machine):
    bundle = machine.bundle(memory="2Gi")
    for folder in ("proc", "dev", "sys"):
        (bundle.rootfs / folder).mkdir()
    machine.call(["mount", "--bind", "-o", "ro", bundle.rootfs, bundle.rootfs])
    machine.cleanup.callback(machine.call, ["umount", "--lazy", bundle.rootfs])

    assert is_held_to(bundle.start(), 2 * GiB)


def test_a_user_namespace_works(machine):
    bundle = machine.bundle(memory="2Gi")
    mapping = [{"containerID": 0, "hostID": 100_000, "size": 65_536}]
    bundle.spec["linux"] |= {"uidMappings": mapping, "gidMappings": mapping}
    bundle.spec["linux"]["namespaces"].append({"type": "user"})
    machine.call(["chown", "-R", "100000:100000", bundle.rootfs])

    tenant = bundle.start()

    assert is_held_to(tenant, 2 * GiB)
    assert [process["host_pid"] for process in machine.slice(bundle.id)["processes"]] == [tenant.host_pid()]


def test_a_container_in_the_hosts_pid_namespace_is_listed_with_its_pid_twice(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.spec["linux"]["namespaces"].remove({"type": "pid"})
    bundle.start().with_context()

    (process,) = machine.slice(bundle.id)["processes"]

    assert process["host_pid"] == process["container_pid"] == json.loads(bundle.call("state", bundle.id).stdout)["pid"]


def test_a_dev_that_is_not_the_containers_own_gets_no_mount_point(machine):
    dev = machine.folder / "dev"
    (dev / "shm").mkdir(parents=True)
    bundle = machine.bundle(memory="2Gi")
    bundle.spec["mounts"] = [mount for mount in bundle.spec["mounts"] if not mount["destination"].startswith("/dev")]
    oci.bind(bundle, dev, "/dev")
    nodes = oci.driver_root(machine) / "dev" if "driver_root" in machine.settings else "/dev"
    machine.call(["sh", "-c", f"cp -aL /dev/null {nodes}/nvidia[-0-9c]* {dev}"])
    before = sorted(dev.iterdir())

    assert is_held_to(bundle.start(), 2 * GiB)
    assert sorted(dev.iterdir()) == before


def test_the_images_own_preloads_still_load_after_the_limiter(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("cat")
    bundle.add_file(next(bundle.rootfs.rglob("libm.so.6")), "/opt/libtheirs.so")
    (bundle.rootfs / "etc/ld.so.preload").write_text("# the image's\n/opt/libtheirs.so")

    output = bundle.run("cat", "/etc/ld.so.preload", "/proc/self/maps").stdout

    assert output.startswith("/dev/gpuslice/libgpuslice.so\n")
    assert any(line.endswith(" /opt/libtheirs.so") for line in output.splitlines())
    assert (bundle.rootfs / "etc/ld.so.preload").read_text() == "# the image's\n/opt/libtheirs.so"


def test_the_driver_beats_a_stale_one_in_the_image_before_and_after_its_ldconfig(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("ldconfig")
    (bundle.rootfs / "etc/ld.so.conf.d").mkdir()
    (bundle.rootfs / "etc/ld.so.conf").write_text("include /etc/ld.so.conf.d/*.conf\n")
    libm = next(bundle.rootfs.rglob("libm.so.6"))
    shutil.copy(libm, libm.with_name("libcuda.so.1"))

    assert is_held_to(bundle.start().spawn(), 2 * GiB)
    bundle.call("exec", bundle.id, "ldconfig")
    assert bundle.exec().do("devices")["devices"][0]["total"] == 2 * GiB


def test_a_loader_cache_that_is_mounted_from_the_host_is_covered_and_not_changed(machine):
    bundle = machine.bundle(memory="2Gi")
    cache = Path(shutil.copy("/etc/ld.so.cache", machine.folder))
    oci.bind(bundle, cache, "/etc/ld.so.cache")

    assert is_held_to(bundle.start(), 2 * GiB)
    assert cache.read_bytes() == Path("/etc/ld.so.cache").read_bytes()


def test_a_program_that_cannot_load_the_limiter_starts_and_is_shown_as_such(machine):
    static, dynamic = machine.bundle(memory="1Gi"), machine.bundle(memory="1Gi")
    static.add_program("ldconfig")
    if "static" not in machine.call(["ldd", static.rootfs / "bin/ldconfig"], check=False).stdout:
        pytest.skip("needs a statically linked ldconfig")
    static.write("ldconfig")
    dynamic.write()

    assert [oci.create(machine, bundle).returncode for bundle in (static, dynamic)] == [0, 0]

    assert [entry["limiter_unloadable"] for entry in machine.json("ps")] == ["ldconfig is statically linked", None]
    assert "no limiter: ldconfig is statically linked" in machine.gpuslice("ps").stdout


def test_a_slice_made_in_a_private_mount_namespace_is_read_and_shared_from_outside_it(machine):
    pod = {"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.sandbox-id": "box"}
    hidden, plain = machine.bundle(memory="3Gi"), machine.bundle(memory="3Gi")
    hidden.spec["annotations"] |= pod
    plain.spec["annotations"] |= pod
    hidden.runtime = oci.script(machine.folder / "engine", f'exec unshare --mount {BIN}/gpuslice-runtime "$@"')
    first = hidden.start().with_context()
    first.take(1 * GiB)
    assert machine.slice("box")["gpus"][0]["memory_used_bytes"] > 1 * GiB

    second = plain.start().with_context()

    assert not second.can_take(3 * GiB // 2)
    assert (first.end(), second.end()) == (0, 0)
    assert oci.leftovers(machine) == []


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

    assert is_held_to(bundle.start(), 2 * GiB)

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

    assert is_held_to(tenant, 2 * GiB)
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


@simulated
def test_the_inventory_is_kept_until_the_driver_changes(machine):
    survey = machine.folder / machine.settings["state_dir"] / "survey/cards.json"

    def asks_the_driver():
        before = survey.read_text()
        machine.gpuslice("run", "--compute", "50", "--", "true")
        return survey.read_text() != before

    machine.json("gpus")
    assert not asks_the_driver()
    os.utime(next(oci.driver_root(machine).rglob("libnvidia-ml.so.1")), (1, 1))
    assert asks_the_driver()
    (oci.driver_root(machine) / "dev/nvidia9").symlink_to("/dev/null")
    assert asks_the_driver()


def test_an_oversized_config_is_refused(machine):
    bundle = machine.bundle(memory="1Gi")
    bundle.spec["annotations"]["padding"] = "x" * (8 << 20)

    assert "larger than 8 MiB" in bundle.run(check=False).stderr


def test_a_container_whose_state_folder_is_lost_stays_limited_and_ends_cleanly(machine):
    tenant = machine.bundle(memory="2Gi").start()
    state = machine.folder / machine.settings["state_dir"]
    for ledger in state.glob("slices/*/ledger"):
        machine.call(["umount", ledger])
    shutil.rmtree(state)

    assert is_held_to(tenant, 2 * GiB)
    assert is_held_to(neighbour := machine.bundle(memory="2Gi").start(), 2 * GiB)
    assert (tenant.end(), neighbour.end()) == (0, 0)
    eventually(lambda: not oci.leftovers(machine), "nothing is left")
