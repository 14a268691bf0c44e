"""A virtual machine with systemd as PID 1, cgroup v2 alone, Docker, containerd and the simulated driver.

with Guest(folder) as guest:
    guest.sh("dpkg --install /opt/test/gpuslice.deb")
"""

from harness.guest.containers import Container
from harness.guest.qemu import Guest

__all__ = ["Container", "Guest"]
