"""A fault in the config fails only the containers that would have had a slice, and stops no stop."""

import shutil

import pytest

from harness import TIMEOUT, oci

FAULTS = {
    "syntax": lambda text: f"[placement\n{text}",
    "unknown-key": lambda text: f'{text}state_dri = "x"\n',
    "wrong-type": lambda text: f"{text}log_level = 3\n",
}
each_fault = pytest.mark.parametrize("fault", FAULTS)


def damage(machine, change):
    """Returns the text that the config had."""
    text = machine.config.read_text()
    machine.config.write_text(change(text))
    machine.cleanup.callback(machine.config.write_text, text)
    return text


def own_runtime(machine, name):
    """runc with a root of its own, so that no other runtime knows its containers."""
    return oci.script(machine.folder / name, f'shift 2; exec {shutil.which("runc")} --root "$0.root" "$@"')


@each_fault
@pytest.mark.parametrize("way", ["shim", "hook"])
@pytest.mark.simulated("it grants a simulated card's nodes")
def test_only_a_container_that_asks_for_a_slice_or_has_a_gpu_fails(machine, fault, way):
    plain, asking, granted = machine.bundle(), machine.bundle(memory="1Gi"), machine.bundle()
    oci.grant_nodes(machine, granted, 0)
    if way == "hook":
        for bundle in (plain, asking, granted):
            oci.without_shim(machine, bundle)
    damage(machine, FAULTS[fault])

    assert plain.run("/bin/workload", "status").stdout
    for bundle in (asking, granted):
        result = bundle.run("/bin/workload", "status", check=False)
        assert not result.stdout and f"{machine.config}: line " in result.stderr + oci.logged_errors(bundle)


@each_fault
def test_a_slice_is_stopped_and_released(machine, fault):
    bundle = machine.bundle(memory="1Gi")
    bundle.write()
    assert oci.create(machine, bundle).returncode == 0
    bundle.call("start", bundle.id)
    text = damage(machine, FAULTS[fault])

    bundle.call("delete", "--force", bundle.id)

    assert bundle.call("state", bundle.id, check=False).returncode != 0
    assert "hook" not in bundle.log.read_text()
    machine.config.write_text(text)
    assert oci.leftovers(machine) == []


@pytest.mark.parametrize(
    "change",
    [
        FAULTS["syntax"],
        lambda text: text.replace("runtime =", "runtime"),
        lambda text: text.replace("/first", "/missing"),
        lambda text: text.replace("/first", "/second"),
        lambda text: "\0" * len(text),
    ],
    ids=["syntax", "its-own-line", "missing", "another", "zeros"],
)
@pytest.mark.parametrize("request_", [{}, {"memory": "1Gi"}], ids=["plain", "slice"])
def test_a_container_is_stopped_by_the_runtime_that_made_it(machine, change, request_):
    machine.configure(runtime=own_runtime(machine, "first"))
    own_runtime(machine, "second")
    bundle = machine.bundle(**request_)
    container = bundle.start()
    damage(machine, change)

    bundle.call("kill", bundle.id, "KILL")

    assert container.process.wait(TIMEOUT) == 137


@pytest.mark.parametrize("newer", [0, 1])
def test_containers_of_the_default_runtime_are_stopped_after_the_config_names_another(machine, newer):
    bundles = [machine.bundle() for _ in range(1 + newer)]
    containers = [bundles[0].start()]
    machine.configure(runtime=own_runtime(machine, "second"))
    containers += [bundle.start() for bundle in bundles[1:]]

    for bundle, container in zip(bundles, containers, strict=True):
        bundle.call("kill", bundle.id, "KILL")
        assert container.process.wait(TIMEOUT) == 137


def test_a_list_of_runtimes_that_another_user_could_write_is_not_followed(machine):
    machine.configure(runtime=oci.script(machine.folder / "first", "echo first"))
    bundle = machine.bundle()
    bundle.run()
    damage(machine, lambda text: text.replace("runtime =", "runtime"))
    assert bundle.call("kill", bundle.id).stdout == "first\n"

    shutil.chown(f"{bundle.runc_root}.gpuslice", 1000)

    assert bundle.call("kill", bundle.id, check=False).stdout == ""


def test_a_runtime_that_has_gone_missing_is_not_replaced_by_the_default_that_made_older_containers(machine):
    machine.bundle().start()
    machine.configure(runtime=(sandbox := oci.script(machine.folder / "sandbox", f'exec {shutil.which("runc")} "$@"')))
    machine.bundle().start()
    sandbox.unlink()

    result = machine.bundle().run("/bin/workload", "status", check=False)

    assert not result.stdout and str(sandbox) in result.stderr
