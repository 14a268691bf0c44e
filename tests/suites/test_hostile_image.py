"""An image cannot reach the host through the hook."""

import os
from pathlib import Path

import pytest

from harness import GiB, oci

FOLDERS = ["etc/ld.so.conf.d", "etc/.gpuslice", "etc/.gpuslice-driver", "etc"]
FILES = ["etc/ld.so.preload", "etc/ld-nix.so.preload", "etc/ld.so.cache"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def is_limited(bundle):
    return oci.is_held_to(bundle.start(), 2 * GiB)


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


@pytest.mark.parametrize("path", FILES + FOLDERS)
@pytest.mark.parametrize("climbs", [False, True], ids=["absolute", "climbing"])
def test_a_symlink_to_a_host_path_leads_nowhere_and_the_limit_holds(machine, host_folder, path, climbs):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("cat")
    target = host_folder if path in FOLDERS else host_folder / "secret"
    vacated(bundle, path).symlink_to(f"{'../' * 12}{target}" if climbs else target)

    assert is_limited(bundle)
    assert "secret" not in bundle.call("exec", bundle.id, "cat", "/etc/ld.so.preload").stdout


@pytest.mark.parametrize("path", [*FILES, "etc/ld.so.conf.d"])
@pytest.mark.parametrize(
    "make",
    [os.mkfifo, lambda path: path.symlink_to("/dev/zero"), lambda path: path.symlink_to("/proc/1/environ")],
    ids=["fifo", "endless-device", "kernel-file"],
)
def test_what_is_not_a_plain_file_is_not_read(machine, path, make):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("cat")
    make(vacated(bundle, path))

    assert is_limited(bundle)
    listed = bundle.call("exec", bundle.id, "cat", "/etc/ld.so.preload").stdout.split()
    assert listed and all(entry.startswith("/etc/.gpuslice/") for entry in listed)


def huge(path):
    path.touch()
    os.truncate(path, 1 << 40)


@pytest.mark.parametrize(
    ("path", "make", "words"),
    [
        ("etc/ld.so.preload", huge, "larger than 64 KiB"),
        ("etc/ld.so.cache", huge, "larger than 8192 KiB"),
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


def test_a_volume_that_a_symlink_puts_over_a_tmpfs_gets_no_file(machine, host_folder):
    bundle = machine.bundle(memory="2Gi")
    (bundle.rootfs / "volume").mkdir()
    for name in ("etc", "scratch"):
        vacated(bundle, name).symlink_to("/volume")
    bundle.spec["mounts"].append({"destination": "/scratch", "type": "tmpfs", "source": "tmpfs"})
    oci.bind(bundle, host_folder, "/volume")

    assert is_limited(bundle)


@pytest.mark.parametrize("make", [os.mkfifo, huge, None], ids=["fifo", "huge", "symlink"])
@pytest.mark.parametrize("path", ["etc/ld.so.conf.d/0-000-gpuslice.conf", "bin/program"])
def test_the_other_paths_that_the_hook_touches_lead_nowhere(machine, host_folder, path, make):
    bundle = machine.bundle(memory="2Gi")
    target = bundle.rootfs / path
    target.parent.mkdir(exist_ok=True)
    make(target) if make else target.symlink_to(host_folder / "secret")

    if path == "bin/program":
        # The hook reads the program, to see whether it will load the limiter. The runtime then fails to start it.
        assert bundle.run(f"/{path}", check=False).returncode != 0
        assert f"/{path}" in bundle.log.read_text() + bundle.run(check=False).stderr
    else:
        assert is_limited(bundle)


@pytest.mark.parametrize("make", [os.mkfifo, huge, None], ids=["fifo", "huge", "symlink"])
@pytest.mark.parametrize("path", [".gpuslice", ".gpuslice-driver"])
def test_nor_do_the_folders_that_it_uses_where_dev_is_not_the_containers_own(machine, host_folder, path, make):
    bundle = machine.bundle(memory="2Gi")
    oci.bind_dev(machine, bundle)
    make(bundle.rootfs / path) if make else (bundle.rootfs / path).symlink_to(host_folder)

    if make:
        assert bundle.run(check=False).returncode != 0 and path in oci.logged_errors(bundle)
    else:
        assert is_limited(bundle)


def test_an_escape_in_a_symlink_stays_text_in_the_hooks_message(machine):
    bundle = machine.bundle(memory="2Gi")
    (bundle.rootfs / "\x1b[2J").symlink_to("/proc/sys")
    vacated(bundle, "etc").symlink_to("/\x1b[2J/missing")

    assert bundle.run(check=False).returncode != 0
    assert "u{1b}[2J" in oci.logged_errors(bundle) and "\x1b" not in oci.logged_errors(bundle)


def test_the_images_environment_does_not_reach_the_hook(machine):
    bundle = machine.bundle(memory="2Gi")
    trace = machine.folder / "loader-trace"
    # Any program on the host that got these would write the trace, or fail to read its config.
    oci.set_variables(bundle, LD_DEBUG="files", LD_DEBUG_OUTPUT=trace, GPUSLICE_CONFIG="/missing", LD_PRELOAD="./x.so")
    bundle.write()

    assert oci.create(machine, bundle).returncode == 0
    assert list(machine.folder.glob("loader-trace*")) == []
