"""The shim takes runc's verbs, edits a bundle once, and leaves nothing behind."""

import json
import os

import pytest

from harness import BIN, GiB, oci

simulated = pytest.mark.simulated("it needs two cards, and a driver folder of its own")


def our_hooks(spec):
    return {stage: sum("gpuslice-hook" in hook["path"] for hook in hooks) for stage, hooks in spec["hooks"].items()}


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


def test_a_delete_under_a_faulty_config_works_and_does_not_fall_back_on_the_default_state_folder(machine):
    bundle = machine.bundle(memory="1Gi")
    bundle.write()
    assert oci.create(machine, bundle).returncode == 0
    machine.configure(state_dri="typo")

    trace = machine.call(["strace", "-e", "trace=%file", *bundle.command("delete", "--force", bundle.id)]).stderr

    assert "/run/gpuslice" not in trace and "execve" in trace
    assert bundle.call("state", bundle.id, check=False).returncode != 0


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
    assert oci.is_held_to(bundle.exec(), 2 * GiB)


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
