"""A pod's bundles, with what containerd's CRI plugin or CRI-O would write."""

from collections.abc import Mapping

from harness import oci
from harness.bundle import Bundle
from harness.common import unique_name
from harness.machine import Machine
from harness.workload import Workload

CONTAINERD = [f"io.kubernetes.cri.{key}" for key in ("container-type", "sandbox-id", "sandbox-namespace")]
CONTAINERD += ["io.kubernetes.cri.sandbox-name", "io.kubernetes.cri.container-name"]
CRI_O = ["io.kubernetes.cri-o.ContainerType", "io.kubernetes.cri-o.SandboxID", "io.kubernetes.pod.namespace"]
CRI_O += ["io.kubernetes.pod.name", "io.kubernetes.container.name"]


class Pod:
    def __init__(self, machine: Machine, request: Mapping[str, object], dialect: list[str] = CONTAINERD) -> None:
        self.machine, self.request, self.dialect, self.id = machine, request, dialect, unique_name()

    def _bundle(self, name: str, kind: str, container: str) -> Bundle:
        bundle = self.machine.bundle(name, **self.request)
        bundle.spec["annotations"] |= dict(zip(self.dialect, [kind, self.id, "team", "train", container], strict=True))
        return bundle

    def sandbox(self) -> Bundle:
        return self._bundle(self.id, "sandbox", "POD")

    def container(self, name: str, **variables: object) -> Bundle:
        bundle = self._bundle("", "container", name)
        oci.set_variables(bundle, **variables)
        return bundle


def seen(workload: Workload) -> list[int]:
    return [device["total"] for device in workload.do("devices")["devices"]]


def reserved(machine: Machine) -> int:
    return sum(card["memory_reserved_bytes"] for card in machine.json("gpus"))
