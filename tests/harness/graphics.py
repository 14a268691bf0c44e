"""The tenants in `tests/graphics`, which the GPU kit builds, and containers that hold one and the loaders."""

from dataclasses import dataclass
from pathlib import Path

from harness import oci
from harness.bundle import Bundle
from harness.common import BIN, MiB
from harness.machine import Machine
from harness.workload import Session

# `BLOCK` of tenant.h.
BLOCK = 64 * MiB


@dataclass(frozen=True)
class Tenant:
    name: str
    title: str
    command: tuple[str, ...]
    # The least of `NVIDIA_DRIVER_CAPABILITIES` that it needs.
    capabilities: str

    @property
    def program(self) -> Path:
        return BIN / self.command[0]

    @property
    def missing(self) -> str | None:
        return None if self.program.exists() else f"needs {self.program.name}, which `make gpu-kit` builds"

    def bundle(self, machine: Machine, **request: object) -> Bundle:
        """Its rootfs has glibc and the loaders, and nothing of NVIDIA's."""
        bundle = machine.bundle("", **request)
        bundle.add_file(self.program, f"/bin/{self.program.name}")
        for loader in (BIN.parent / "loaders").iterdir():
            bundle.add_file(loader, f"/usr/lib/x86_64-linux-gnu/{loader.name}")
        oci.set_variables(bundle, NVIDIA_DRIVER_CAPABILITIES=self.capabilities)
        bundle.spec["process"]["args"] = list(self.command)
        return bundle

    def on_host(self, machine: Machine) -> Session:
        # Many hosts have OpenCL's library without the file that names it.
        return machine.start([self.program, *self.command[1:]], {"OCL_ICD_VENDORS": "libnvidia-opencl.so.1"})


VULKAN = Tenant("vulkan", "Vulkan", ("gpuslice-vulkan",), "graphics")
VULKAN_COMPUTE = Tenant("vulkan-compute", "Vulkan, on a compute queue", ("gpuslice-vulkan", "compute"), "graphics")
EGL = Tenant("egl", "OpenGL through EGL", ("gpuslice-egl",), "graphics")
OPENCL = Tenant("opencl", "OpenCL", ("gpuslice-opencl",), "compute")
FLOW = Tenant("flow", "optical flow", ("gpuslice-flow",), "compute,video")
# Optical flow has an engine of its own, which no cap holds.
CAPPED = [VULKAN, VULKAN_COMPUTE, EGL, OPENCL]
ALL = [*CAPPED, FLOW]


def opened(session: Session) -> Session:
    """It has run one batch on the card, with the right result."""
    name = session.do("context")["name"]
    assert "NVIDIA" in name or "Tesla" in name or "Quadro" in name, name
    return session
