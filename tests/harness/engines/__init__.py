"""Real container engines, each with its own files, sockets and namespaces.

with Host(machine) as host:
    docker = Docker(host)  # started, and set up by `gpuslice install`
    docker.run(Container(env={"GPUSLICE_MEMORY": "2g"}), "workload", "context 0", "info")
"""

from harness.engines.base import Container, Engine
from harness.engines.containerd import Containerd, Ctr
from harness.engines.docker import Docker
from harness.engines.host import Host
from harness.engines.images import Image
from harness.engines.podman import Podman

__all__ = ["Container", "Containerd", "Ctr", "Docker", "Engine", "Host", "Image", "Podman"]
