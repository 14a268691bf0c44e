"""Podman with `hooks.d` and no shim. The GPU comes through CDI, as it does from NVIDIA's toolkit."""

import json
import os
from pathlib import Path

from harness.engines import tools
from harness.engines.base import Result
from harness.engines.docker import DockerLike
from harness.engines.host import Host

_LIBRARIES = "usr/lib/x86_64-linux-gnu"


class Podman(DockerLike):
    def __init__(self, host: Host) -> None:
        super().__init__(host, host.folder / "podman")
        self._programs = tools.debian("podman")
        self.config = self.folder / "hooks.d/gpuslice.json"
        # conmon starts podman again to clean up, so the libraries' folder cannot come from one process's variables.
        host.path("/etc/ld.so.conf.d/zz-podman.conf").write_text(f"{self._programs / _LIBRARIES}\n")
        host.call(["ldconfig", "-X", "--ignore-aux-cache", "-C", "/etc/ld.so.cache"])
        containers = host.path("/etc/containers")
        containers.mkdir(exist_ok=True)
        (containers / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        (containers / "containers.conf").write_text(f"""
            [containers]
            default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
            seccomp_profile = "{self._programs}/usr/share/containers/seccomp.json"
            [engine]
            runtime = "runc"
            cgroup_manager = "cgroupfs"
            events_logger = "file"
            conmon_path = ["{self._programs}/usr/bin/conmon"]
            hooks_dir = ["{self.config.parent}"]
        """)
        (containers / "storage.conf").write_text(f"""
            [storage]
            driver = "overlay"
            graphroot = "{self.folder}/data"
            runroot = "/run/test-podman"
        """)
        host.path("/run/cdi").mkdir(exist_ok=True)
        host.path("/run/cdi/nvidia.json").write_text(json.dumps(_cdi_spec(host)))
        host.gpuslice("install", "podman", "--engine-config", self.config)

    def cli(self, *args: object, check: bool = True) -> Result:
        return self.host.call([self._programs / "usr/bin/podman", *args], check=check)

    def gpu_flags(self) -> list[str]:
        return ["--device=nvidia.com/gpu=nvidia0"]


def _cdi_spec(host: Host) -> dict[str, object]:
    """A device for each card, named as its node is."""
    root = host.folder / host.machine.settings.get("driver_root", "/")

    def node(path: Path) -> dict[str, object]:
        number = path.stat().st_rdev
        return {"path": f"/dev/{path.name}", "type": "c", "major": os.major(number), "minor": os.minor(number)}

    libraries = [root / _LIBRARIES / name for name in ("libcuda.so.1", "libnvidia-ml.so.1")]
    return {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [
            {"name": card.name, "containerEdits": {"deviceNodes": [node(card)]}}
            for card in sorted(root.glob("dev/nvidia[0-9]*"))
        ],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [node(root / "dev" / name) for name in ("nvidiactl", "nvidia-uvm")],
            "mounts": [
                {"hostPath": str(path), "containerPath": f"/{_LIBRARIES}/{path.name}", "options": ["ro", "bind"]}
                for path in libraries
            ],
        },
    }
