"""The limiter and the driver reach a container whatever its rootfs and namespaces are like."""

import json
import shutil
from pathlib import Path

import pytest

from harness import BIN, GiB, oci


def test_a_read_only_rootfs_works_and_stays_read_only(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("touch")
    bundle.spec["root"]["readonly"] = True

    assert oci.is_held_to(bundle.start(), 2 * GiB)
    for path in (
        "/etc/new",
        "/dev/gpuslice/new",
        "/dev/gpuslice/policy",
        "/etc/.gpuslice/policy",
        "/etc/ld.so.preload",
    ):
        assert "Read-only" in bundle.call("exec", bundle.id, "touch", path, check=False).stderr


def test_a_rootfs_on_a_read_only_file_system_works(machine):
    bundle = machine.bundle(memory="2Gi")
    for folder in ("proc", "dev", "sys"):
        (bundle.rootfs / folder).mkdir()
    machine.call(["mount", "--bind", "-o", "ro", bundle.rootfs, bundle.rootfs])
    machine.cleanup.callback(machine.call, ["umount", "--lazy", bundle.rootfs])

    assert oci.is_held_to(bundle.start(), 2 * GiB)


def test_a_user_namespace_works(machine):
    bundle = machine.bundle(memory="2Gi")
    mapping = [{"containerID": 0, "hostID": 100_000, "size": 65_536}]
    bundle.spec["linux"] |= {"uidMappings": mapping, "gidMappings": mapping}
    bundle.spec["linux"]["namespaces"].append({"type": "user"})
    machine.call(["chown", "-R", "100000:100000", bundle.rootfs])

    tenant = bundle.start()

    assert oci.is_held_to(tenant, 2 * GiB)
    assert [process["host_pid"] for process in machine.slice(bundle.id)["processes"]] == [tenant.host_pid()]


def test_a_container_in_the_hosts_pid_namespace_is_listed_with_its_pid_twice(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.spec["linux"]["namespaces"].remove({"type": "pid"})
    bundle.start().with_context()

    (process,) = machine.slice(bundle.id)["processes"]

    assert process["host_pid"] == process["container_pid"] == json.loads(bundle.call("state", bundle.id).stdout)["pid"]


def test_a_dev_that_is_not_the_containers_own_gets_no_mount_point(machine):
    bundle = machine.bundle(memory="2Gi")
    dev = oci.bind_dev(machine, bundle)
    before = sorted(dev.iterdir())

    assert oci.is_held_to(bundle.start(), 2 * GiB)
    assert sorted(dev.iterdir()) == before


def test_the_images_own_preloads_still_load_after_the_limiter(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("cat")
    bundle.add_file(next(bundle.rootfs.rglob("libm.so.6")), "/opt/libtheirs.so")
    (bundle.rootfs / "etc/ld.so.preload").write_text("# the image's\n/opt/libtheirs.so")

    output = bundle.run("cat", "/etc/ld.so.preload", "/proc/self/maps").stdout

    assert output.startswith("/etc/.gpuslice/libgpuslice.so\n")
    assert any(line.endswith(" /opt/libtheirs.so") for line in output.splitlines())
    assert (bundle.rootfs / "etc/ld.so.preload").read_text() == "# the image's\n/opt/libtheirs.so"


def test_the_driver_beats_a_stale_one_in_the_image_before_and_after_its_ldconfig(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("ldconfig")
    (bundle.rootfs / "etc/ld.so.conf.d").mkdir()
    (bundle.rootfs / "etc/ld.so.conf").write_text("include /etc/ld.so.conf.d/*.conf\n")
    libm = next(bundle.rootfs.rglob("libm.so.6"))
    shutil.copy(libm, libm.with_name("libcuda.so.1"))

    assert oci.is_held_to(bundle.start().spawn(), 2 * GiB)
    bundle.call("exec", bundle.id, "ldconfig")
    assert bundle.exec().do("devices")["devices"][0]["total"] == 2 * GiB


def test_a_loader_cache_that_is_mounted_from_the_host_is_covered_and_not_changed(machine):
    bundle = machine.bundle(memory="2Gi")
    cache = Path(shutil.copy("/etc/ld.so.cache", machine.folder))
    oci.bind(bundle, cache, "/etc/ld.so.cache")

    assert oci.is_held_to(bundle.start(), 2 * GiB)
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
