"""A container gets the parts of the driver that it asks for, where their loaders look."""

import json

import pytest

from harness import driver_files, oci
from harness.driver_files import BASE, GRAPHICS, USUAL, opened

pytestmark = pytest.mark.simulated("it adds files to the driver")
VULKAN, EGL = "/etc/vulkan/icd.d/nvidia_icd.json", "/usr/share/glvnd/egl_vendor.d/10_nvidia.json"
OPENCL = "/etc/OpenCL/vendors/nvidia.icd"


def asking(machine, capabilities):
    bundle = machine.bundle(memory="1Gi")
    bundle.add_program("cat")
    if capabilities is not None:
        oci.set_variables(bundle, NVIDIA_DRIVER_CAPABILITIES=capabilities)
    return bundle


def test_graphics_come_on_request_and_all_else_always(machine):
    driver_files.complete(machine)
    base = [*BASE, "libcuda.so", "libnvidia-ml.so", "libnvidia-opticalflow.so"]
    graphics = [*GRAPHICS, "libGLX_indirect.so.0"]

    for capabilities in (None, "compute,utility"):
        assert opened(asking(machine, capabilities), *base, *graphics) == base
    for capabilities in ("all", "graphics", '"Compute, Display"'):
        assert opened(asking(machine, capabilities), *base, *graphics) == base + graphics


def test_each_loader_finds_a_manifest_with_no_path_of_the_hosts(machine):
    driver_files.complete(machine)
    bundle = asking(machine, "all")
    bundle.start()

    def read(path):
        return bundle.call("exec", bundle.id, "cat", path).stdout

    assert json.loads(read(VULKAN))["ICD"] == {"library_path": "libGLX_nvidia.so.0", "api_version": "1.4.312"}
    assert json.loads(read(EGL))["ICD"] == {"library_path": "libEGL_nvidia.so.0"}
    assert (read(OPENCL), read("/usr/share/nvidia/nvoptix.bin")) == ("libnvidia-opencl.so.1\n", "weights")
    assert asking(machine, None).run("cat", VULKAN, EGL, OPENCL, check=False).stdout == "libnvidia-opencl.so.1\n"


def test_a_manifest_of_the_images_is_not_doubled_and_an_empty_one_is_replaced(machine):
    driver_files.complete(machine)
    bundle = asking(machine, "all")
    driver_files.write(bundle.rootfs / "usr/share/vulkan/icd.d/nvidia_icd.json", "{}")
    driver_files.write(bundle.rootfs / OPENCL[1:], "")

    assert bundle.run("cat", VULKAN, OPENCL, check=False).stdout == "libnvidia-opencl.so.1\n"


def test_gpuslice_run_has_the_manifests_and_leaves_the_host_without(machine):
    driver_files.complete(machine)
    paths = [VULKAN, "/etc/glvnd/egl_vendor.d/10_nvidia.json"]

    shown = machine.gpuslice("run", "--memory", "1Gi", "--", "cat", *paths, env={"NVIDIA_DRIVER_CAPABILITIES": "all"})

    assert "libGLX_nvidia" in shown.stdout and "libEGL_nvidia" in shown.stdout
    assert machine.call(["ls", "-d", *paths, EGL, f"/{USUAL}/libcuda.so.1"], check=False).stdout == ""


def test_graphics_that_are_installed_later_reach_the_next_container(machine):
    assert opened(asking(machine, "all"), *GRAPHICS) == []
    driver_files.complete(machine)
    assert opened(asking(machine, "all"), *GRAPHICS) == list(GRAPHICS)


def test_no_capability_gives_a_node_through_which_memory_goes_uncounted(machine):
    driver_files.complete(machine)
    nodes = oci.driver_root(machine) / "dev"
    (nodes / "dri").mkdir()
    for name in ("dri/renderD128", "nvidia-modeset"):
        (nodes / name).symlink_to("/dev/zero")
    bundle = asking(machine, "all")
    bundle.add_program("ls")

    assert not {"dri", "nvidia-modeset"} & set(bundle.run("ls", "/dev").stdout.split())


def test_a_misspelt_capability_is_refused_by_name(machine):
    result = asking(machine, "compute,grahpics").run(check=False)

    assert result.returncode != 0 and "grahpics" in result.stderr and "which is no capability" in result.stderr
    assert machine.json("ps") == []
