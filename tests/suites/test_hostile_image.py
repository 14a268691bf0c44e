"""An image, an ID or a tenant's use of its ledger cannot reach the host through the hook or the commands."""

import fcntl
import os
from pathlib import Path

import pytest

from harness import GiB, oci

TOUCHED = ["etc/ld.so.preload", "etc/ld.so.cache", "etc/ld.so.conf.d", "etc"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def is_limited(bundle):
    return bundle.start().do("devices")["devices"][0]["total"] == 2 * GiB


@pytest.fixture
def host_folder(machine):
    """Stands for the host's own files, and must come through unchanged."""
    folder = machine.folder / "host"
    folder.mkdir()
    (folder / "secret").write_text("/secret-of-the-host.so\n")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def vacated(bundle, path):
    target = bundle.rootfs / path
    if target.is_dir():
        target.rmdir()
    return target


@pytest.mark.parametrize("path", TOUCHED)
@pytest.mark.parametrize("climbs", [False, True], ids=["absolute", "climbing"])
def test_a_symlink_to_a_host_path_leads_nowhere_and_the_limit_holds(machine, host_folder, path, climbs):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("cat")
    target = host_folder if path in ("etc", "etc/ld.so.conf.d") else host_folder / "secret"
    vacated(bundle, path).symlink_to(f"{'../' * 12}{target}" if climbs else target)

    assert is_limited(bundle)
    assert "secret" not in bundle.call("exec", bundle.id, "cat", "/etc/ld.so.preload").stdout


@pytest.mark.parametrize("path", TOUCHED[:3])
@pytest.mark.parametrize(
    "make",
    [os.mkfifo, lambda path: path.symlink_to("/dev/zero"), lambda path: path.symlink_to("/proc/1/environ")],
    ids=["fifo", "endless-device", "kernel-file"],
)
def test_what_is_not_a_plain_file_is_not_read(machine, path, make):
    bundle = machine.bundle(memory="2Gi")
    make(vacated(bundle, path))

    assert is_limited(bundle)


def huge(path):
    path.touch()
    os.truncate(path, 1 << 40)


@pytest.mark.parametrize(
    ("path", "make", "words"),
    [
        ("etc/ld.so.preload", huge, "larger than"),
        ("etc/ld.so.cache", huge, "larger than"),
        ("etc/ld.so.preload", Path.mkdir, "is a folder"),
        ("etc", Path.touch, "not a folder"),
        ("etc", lambda path: path.symlink_to("etc"), "symbolic links"),
        ("etc", lambda path: path.symlink_to("/proc/sys"), "no file can be made"),
    ],
    ids=["huge-list", "huge-cache", "list-is-a-folder", "etc-is-a-file", "loop", "etc-in-proc"],
)
def test_an_image_that_cannot_take_the_limiter_does_not_start(machine, path, make, words):
    bundle = machine.bundle(memory="2Gi")
    make(vacated(bundle, path))

    assert bundle.run(check=False).returncode != 0
    assert words in oci.logged_errors(bundle)
    assert oci.leftovers(machine) == []


@pytest.mark.parametrize("propagation", ["rprivate", "rshared"])
def test_a_volume_at_etc_gets_no_file_and_no_mount_on_the_host(machine, host_folder, propagation):
    machine.call(["mount", "--bind", "--make-shared", host_folder, host_folder])
    machine.cleanup.callback(machine.call, ["umount", "--recursive", "--lazy", host_folder])
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("cat")
    bundle.spec["linux"]["rootfsPropagation"] = propagation
    (bundle.rootfs / "etc").rmdir()
    (bundle.rootfs / "etc").symlink_to("/volume")
    oci.bind(bundle, host_folder, "/volume", propagation)
    machine.cleanup.callback(machine.call, ["umount", "--recursive", "--lazy", bundle.rootfs], check=False)

    assert is_limited(bundle)
    assert bundle.call("exec", bundle.id, "cat", "/etc/secret").stdout == (host_folder / "secret").read_text()
    assert Path("/proc/self/mounts").read_text().count(f" {host_folder}") == 1


def test_the_images_environment_does_not_reach_the_hook(machine):
    bundle = machine.bundle(memory="2Gi")
    trace = machine.folder / "loader-trace"
    # Any program on the host that got these would write the trace, or fail to read its config.
    oci.set_variables(bundle, LD_DEBUG="files", LD_DEBUG_OUTPUT=trace, GPUSLICE_CONFIG="/missing", LD_PRELOAD="./x.so")
    bundle.write()

    assert oci.create(machine, bundle).returncode == 0
    assert list(machine.folder.glob("loader-trace*")) == []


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
    bundle = machine.bundle(memory="2Gi")
    with open(f"/proc/{bundle.start().host_pid()}/root/dev/gpuslice/ledger", "r+b") as ledger:
        abuse(ledger)

        assert is_limited(machine.bundle(memory="2Gi"))
        assert machine.json("inspect", bundle.id)["gpus"][0]["memory_limit_bytes"] == 2 * GiB
        assert len(machine.gpuslice("ps").stdout.splitlines()) == 3


def test_a_tenant_cannot_write_more_than_its_ledger_holds(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("dd")
    bundle.start()

    command = ["dd", "if=/dev/zero", "of=/dev/gpuslice/ledger", "bs=1M", "count=16"]

    assert "No space left" in bundle.call("exec", bundle.id, *command, check=False).stderr
    assert machine.slice(bundle.id)["ledger_damaged"]
