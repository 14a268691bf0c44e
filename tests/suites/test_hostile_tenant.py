"""A tenant's names, its request and its use of the files that it is given cannot hurt the host or a neighbour."""

import fcntl
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import BIN, GiB, MiB, oci
from harness.daemon import Daemon

# The address space in which a bad `config.json` must be refused. Reading on would pass it.
MEMORY_CAP = 192 * MiB


def is_limited(bundle):
    return oci.is_held_to(bundle.start(), 2 * GiB)


def test_names_with_paths_and_escapes_stay_text(machine):
    hostile = "../../escape\n\x1b]0;title\x07"
    bundle = machine.bundle(memory="2Gi")
    for key in ("sandbox-id", "sandbox-name", "sandbox-namespace", "container-name", "container-type"):
        bundle.spec["annotations"][f"io.kubernetes.cri.{key}"] = hostile
    bundle.start()

    assert machine.slice(hostile)["pod"]["name"] == hostile
    for text in (machine.gpuslice("ps").stdout, machine.gpuslice("inspect", hostile).stdout):
        assert "escape\\n" in text and "\x1b" not in text
    assert list(machine.folder.rglob("escape*")) == []


def scribble(file):
    os.pwrite(file.fileno(), b"\xff" * (os.fstat(file.fileno()).st_size - 16), 16)


def lock(file):
    fcntl.lockf(file, fcntl.LOCK_EX)
    fcntl.flock(file, fcntl.LOCK_EX)


@pytest.mark.parametrize(
    "abuse",
    [
        lambda file: file.truncate(0),
        lambda file: file.truncate(1 << 50),
        lock,
        lambda file: (scribble(file), lock(file)),
    ],
    ids=["emptied", "grown", "locked", "scribbled"],
)
def test_no_use_of_its_ledger_stops_the_hosts_commands_or_a_neighbour(machine, abuse):
    bundle, neighbour, daemon = machine.bundle(memory="2Gi"), machine.run(memory="2Gi").with_context(), Daemon(machine)
    with open(f"/proc/{bundle.start().host_pid()}/root/dev/gpuslice/ledger", "r+b") as ledger:
        abuse(ledger)

        assert is_limited(machine.bundle(memory="2Gi"))
        assert machine.json("inspect", bundle.id)["gpus"][0]["memory_limit_bytes"] == 2 * GiB
        assert len(machine.gpuslice("ps").stdout.splitlines()) == 4
        machine.gpuslice("update", bundle.id, "--memory", "3Gi")
        assert "3 GiB" in machine.gpuslice("events").stdout
        assert daemon.value("slice_memory_limit_bytes", slice=bundle.id) == 3 * GiB
        assert neighbour.can_take(1 * GiB)


def test_a_tenant_cannot_write_more_than_its_ledger_holds(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("dd")
    bundle.start()

    command = ["dd", "if=/dev/zero", "of=/dev/gpuslice/ledger", "bs=1M", "count=16"]

    assert "No space left" in bundle.call("exec", bundle.id, *command, check=False).stderr
    assert machine.slice(bundle.id)["ledger_damaged"]


@pytest.mark.parametrize("name", ["../../escape", "a\n\x1b]0;title\x07"], ids=["path", "escape"])
def test_a_container_id_stays_text(machine, name):
    bundle = machine.bundle(memory="2Gi")
    bundle.write()
    # runc would refuse these. This runtime takes any ID, and holds the reservation until its input ends.
    machine.configure(runtime=oci.script(machine.folder / "runtime", '[ "$7" = run ] && echo {} && exec cat'))
    runtime = machine.start(bundle.command("run", "--bundle", bundle.path, name))
    runtime.receive()

    assert machine.slice(name)["containers"][0]["id"] == name
    again = machine.call(bundle.command("run", "--bundle", bundle.path, name), check=False)
    assert "already exists" in again.stderr
    for text in (again.stderr, *(machine.gpuslice(*words).stdout for words in (["ps"], ["inspect", name], ["events"]))):
        assert "\x1b" not in text and "a\n" not in text and name[-6:-1] in text
    runtime.end()
    assert machine.json("ps") == [] and oci.leftovers(machine) == []
    assert list(machine.folder.rglob("escape*")) == []


@contextmanager
def leased(path):
    """Any process with the owner's user ID may do this. Whoever opens the file then waits, by default for 45 s."""
    earlier = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with open(path, "rb") as file:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
        # Had anyone waited that long, the lease would be broken by now.
        assert "BREAKING" in Path(f"/proc/self/fdinfo/{file.fileno()}").read_text()
    signal.signal(signal.SIGIO, earlier)


@pytest.mark.parametrize("name", ["ledger", "policy", "libgpuslice.so"])
def test_a_lease_on_one_of_its_files_holds_up_nobody(machine, name):
    bundle = machine.bundle(memory="2Gi")
    bundle.write()
    # Until it is started, none of its processes has these files open, which a lease needs.
    assert oci.create(machine, bundle).returncode == 0
    pid = machine.slice(bundle.id)["containers"][0]["host_pid"]

    with leased(f"/proc/{pid}/root/dev/gpuslice/{name}"):
        assert is_limited(machine.bundle(memory="2Gi"))
        assert len(machine.json("ps")) == 2
        update = machine.gpuslice("update", bundle.id, "--memory", "3Gi", check=False)
        assert "lease" in update.stderr if name == "policy" else update.returncode == 0

    assert machine.slice(bundle.id)["gpus"][0]["memory_limit_bytes"] == (2 if name == "policy" else 3) * GiB
    assert any(event["kind"] == "changed" for event in machine.json_lines("events")) == (name != "policy")


def test_a_ledger_with_a_flood_of_locks_costs_a_command_little_time(machine):
    bundle = machine.bundle(memory="2Gi")
    with open(f"/proc/{bundle.start().host_pid()}/root/dev/gpuslice/ledger", "r+b") as ledger:
        # Every slot and share now looks taken, and the question about each walks all the locks.
        scribble(ledger)
        assert not machine.slice(bundle.id)["ledger_damaged"]
        for number in range(15_000):
            fcntl.lockf(ledger, fcntl.LOCK_SH, 1, (1 << 40) + 2 * number)

        assert "ledger is damaged" in machine.call(["prlimit", "--cpu=2", BIN / "gpuslice", "ps"]).stdout


def test_a_container_id_past_its_limit_is_refused(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.write()

    assert "longer than 1024 bytes" in bundle.call("create", "--bundle", bundle.path, "x" * 1025, check=False).stderr


def sandbox(machine, **annotations):
    bundle = machine.pod_container("team/job/pause", compute=10)
    bundle.spec["annotations"] |= {"io.kubernetes.cri.container-type": "sandbox", **annotations}
    return bundle


def endless_config(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.write()
    os.truncate(bundle.path / "config.json", 1 << 40)
    return bundle, "larger than 8 MiB"


def deep_config(machine):
    bundle = machine.bundle(memory="2Gi")
    (bundle.path / "config.json").write_text('{"a":' + "[" * 4 * MiB)
    return bundle, "recursion limit"


def written(bundle, words):
    bundle.write()
    return bundle, words


def long_value(machine):
    return written(machine.bundle(memory="1Gi," * MiB), "at most 4096 bytes")


def long_pod_name(machine):
    return written(sandbox(machine, **{"io.kubernetes.cri.sandbox-name": "x" * 4 * MiB}), "longer than 1024 bytes")


def long_container_name(machine):
    return written(sandbox(machine, **{"gpuslice.dev/compute." + "x" * 4 * MiB: "1"}), "longer than 1024 bytes")


def many_slices(machine):
    return written(sandbox(machine, **{f"gpuslice.dev/compute.{n}": "1" for n in range(100_000)}), "at most 64")


def many_variables(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.spec["process"]["env"] += ["NVIDIA_VISIBLE_DEVICES=all"] * 100_000
    return written(bundle, "may take 120")


@pytest.mark.parametrize(
    "make", [endless_config, deep_config, long_value, long_pod_name, long_container_name, many_slices, many_variables]
)
def test_a_config_past_a_limit_is_refused_in_little_memory_and_time(machine, make):
    bundle, words = make(machine)
    # The query of the driver is made beforehand, since the driver's libraries want more than the cap.
    machine.gpuslice("gpus")
    # CPU time, unlike the clock's, does not grow on a busy host.
    capped = ["prlimit", f"--as={MEMORY_CAP}", "--cpu=10"]

    result = machine.call([*capped, *bundle.command("create", "--bundle", bundle.path, bundle.id)], check=False)

    assert result.returncode == 1 and words in result.stderr and len(result.stderr) < 500, result.stderr[:1000]
    assert oci.leftovers(machine) == []
