"""Stand-ins for the driver's files that the simulator lacks, and for an image's own copies of the driver."""

import json
import shutil
from pathlib import Path

from harness import oci
from harness.bundle import Bundle
from harness.machine import Machine
from harness.programs import build

VERSION = "580.178.04"
USUAL = "usr/lib/x86_64-linux-gnu"
# Each with the name of its file before the version.
GRAPHICS = {
    "libGLX_nvidia.so.0": "libGLX_nvidia.so",
    "libEGL_nvidia.so.0": "libEGL_nvidia.so",
    "libnvoptix.so.1": "libnvoptix.so",
    f"libnvidia-glcore.so.{VERSION}": "libnvidia-glcore.so",
}
BASE = {"libnvidia-opencl.so.1": "libnvidia-opencl.so", "libnvidia-opticalflow.so.1": "libnvidia-opticalflow.so"}
OPENS = """
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **names) {
    while (*++names) if (dlopen(*names, RTLD_NOW)) puts(*names);
}
"""


def libraries(machine: Machine) -> Path:
    return oci.driver_root(machine) / USUAL


def complete(machine: Machine, folder: Path | None = None, share: Path | None = None) -> None:
    """Gives a simulated driver libraries for graphics and OpenCL, and a manifest that has the host's path in it."""
    folder, share = folder or libraries(machine), share or oci.driver_root(machine) / "usr/share"
    for soname, stem in (GRAPHICS | BASE).items():
        file = build(folder / f"{stem}.{VERSION}", "", "-shared", "-nostdlib", f"-Wl,-soname,{soname}")
        if file.name != soname:
            (folder / soname).symlink_to(file.name)
    icd = {"library_path": str(folder / "libGLX_nvidia.so.0"), "api_version": "1.4.312"}
    write(share / "vulkan/icd.d/nvidia_icd.x86_64.json", json.dumps({"file_format_version": "1.0.1", "ICD": icd}))
    write(share / "nvidia/nvoptix.bin", "weights")


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def opened(bundle: Bundle, *names: str) -> list[str]:
    """Runs the container, and gives the libraries that it can load."""
    build(bundle.rootfs / "bin/opens", OPENS, "-ldl")
    return bundle.run("opens", *names).stdout.split()


def add_libcuda(bundle: Bundle, folder: str, version: str, source: Path | None = None) -> Path:
    """Puts a libcuda in the image: a copy of `source`, or one that has no CUDA in it."""
    file = bundle.rootfs / folder / f"libcuda.so.{version}"
    file.parent.mkdir(parents=True, exist_ok=True)
    if source:
        shutil.copy(source, file)
    else:
        build(file, "", "-shared", "-Wl,-soname,libcuda.so.1")
    file.with_name("libcuda.so.1").symlink_to(file.name)
    return file
