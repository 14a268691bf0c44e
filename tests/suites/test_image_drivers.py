"""An image's own copies of the driver, and what it requires of the host's."""

import json
import shutil
import struct

import pytest

from harness import GiB, driver_files, oci
from harness.driver_files import USUAL, add_libcuda, write
from harness.programs import need

COMPAT = "usr/local/cuda/compat"
on_535 = pytest.mark.simulated("it needs an old driver")


@pytest.mark.parametrize("folder", [USUAL, "usr/local/nvidia/lib64"])
@pytest.mark.parametrize("kind", ["empty", "empty-with-no-link", "older"])
def test_an_old_libcuda_in_the_library_path_is_passed_over_and_kept(machine, folder, kind):
    bundle = machine.bundle(memory="2Gi")
    old = add_libcuda(bundle, folder, "470.57.02")
    if kind != "older":
        old = old.rename(old.with_name("libcuda.so.1")) if kind == "empty-with-no-link" else old
        old.write_bytes(b"")
    size = old.stat().st_size
    oci.set_variables(bundle, LD_LIBRARY_PATH=f"/nowhere:/{folder}")

    assert oci.is_held_to(bundle.start(), 2 * GiB)
    assert old.stat().st_size == size


@pytest.mark.parametrize("folder", [COMPAT, "usr/local/cuda-11.4/compat"])
def test_an_older_compat_driver_loses_after_ldconfig_too(machine, folder):
    bundle = machine.bundle(memory="2Gi")
    # On Ubuntu, that name is a script.
    bundle.add_program(shutil.which("ldconfig.real") or "ldconfig", "ldconfig")
    add_libcuda(bundle, folder, "470.57.02")
    write(bundle.rootfs / "etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n")
    write(bundle.rootfs / "etc/ld.so.conf.d/00-cuda-compat.conf", f"/{folder}\n")
    bundle.start()

    bundle.call("exec", bundle.id, "ldconfig")

    assert oci.is_held_to(bundle.exec(), 2 * GiB)


@pytest.mark.simulated("it needs a driver whose libraries the test adds")
def test_mesas_glx_is_not_covered_through_its_link(machine):
    driver_files.complete(machine)
    bundle = machine.bundle(memory="1Gi")
    bundle.add_program("cat")
    write(bundle.rootfs / USUAL / "libGLX_mesa.so.0", "Mesa")
    (bundle.rootfs / USUAL / "libGLX_indirect.so.0").symlink_to("libGLX_mesa.so.0")
    oci.set_variables(bundle, NVIDIA_DRIVER_CAPABILITIES="all")
    bundle.start()

    assert bundle.call("exec", bundle.id, "cat", f"/{USUAL}/libGLX_mesa.so.0").stdout == "Mesa"


def with_compat(machine, branches=None):
    """Its compat driver is the simulated libcuda with a mark at its end."""
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("tail")
    file = add_libcuda(bundle, COMPAT, "580.95.05", driver_files.libraries(machine) / "libcuda.so.1")
    if branches:
        name, text = b"NVIDIA Corporation\0", json.dumps({"format": 1, "CUDA version": "13.1", "driver": branches})
        note = machine.folder / "note"
        note.write_bytes(struct.pack("III", len(name), len(text) + 1, 1) + name + b"\0" + text.encode() + b"\0")
        machine.call([need("objcopy"), f"--add-section=.note.cuda.fwd_compatibility={note}", file])
    file.write_bytes(file.read_bytes() + b"compat")
    return bundle


def uses_compat(bundle):
    tenant = bundle.start()
    assert oci.is_held_to(tenant, 2 * GiB)
    (loaded,) = {path for path in tenant.do("status")["mapped"] if "libcuda" in path}
    marks = {
        bundle.call("exec", bundle.id, "sh", "-c", f"tail -c6 {path} | grep -c compat", check=False).stdout
        for path in (loaded, f"/{USUAL}/libcuda.so")
    }
    assert marks in ({"0\n"}, {"1\n"})
    return marks == {"1\n"}


@on_535
@pytest.mark.parametrize(("branches", "used"), [(None, True), ([535, 570], True), ([550, 570], False)])
def test_a_newer_compat_driver_is_used_and_limited_if_it_fits_the_hosts(new_machine, branches, used):
    bundle = with_compat(new_machine("--driver-version", "535.183.01"), branches)
    for program in ("sh", "grep"):
        bundle.add_program(program)

    assert uses_compat(bundle) == used


@on_535
def test_a_compat_driver_meets_the_requirement_of_its_cuda(new_machine):
    bundle = with_compat(new_machine("--driver-version", "535.183.01"), [535])
    oci.set_variables(bundle, NVIDIA_REQUIRE_CUDA="cuda>=13.1")

    assert oci.is_held_to(bundle.start(), 2 * GiB)


@on_535
def test_a_compat_driver_is_no_way_to_write_to_the_image(new_machine):
    bundle = with_compat(new_machine("--driver-version", "535.183.01"))
    bundle.add_program("sh")
    bundle.start()

    written = bundle.call("exec", bundle.id, "sh", "-c", "echo >>/dev/gpuslice-driver/lib/libcuda.so.1", check=False)

    assert "Read-only" in written.stderr


def requiring(machine, **variables):
    bundle = machine.bundle(memory="1Gi")
    oci.set_variables(bundle, **variables)
    return bundle.run("workload", "status", check=False)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("NVIDIA_REQUIRE_CUDA", "cuda>=99.0", "this host has driver="),
        ("NVIDIA_REQUIRE_DRIVER", "driver>=470,driver<471", "this host has driver="),
        ("NVIDIA_REQUIRE_ARCH", "arch<5.0", ", arch="),
        ("NVIDIA_REQUIRE_BRAND", "brand=nvs", ", brand="),
        ("NVIDIA_REQUIRE_CUDA", "12.4", "which is no requirement"),
    ],
)
def test_a_requirement_that_is_not_met_is_refused_by_name_unless_disabled(machine, name, text, words):
    refused = requiring(machine, **{name: text})

    assert refused.returncode != 0 and refused.stdout == "" and machine.json("ps") == []
    assert all(part in refused.stderr for part in (name, text, words, "NVIDIA_DISABLE_REQUIRE"))
    assert requiring(machine, **{name: text}, NVIDIA_DISABLE_REQUIRE="true").returncode == 0


def test_one_alternative_of_a_requirement_is_enough(machine):
    assert requiring(machine, NVIDIA_REQUIRE_CUDA="cuda>=99.0 driver>=470,driver<471 cuda>=11.8").returncode == 0
