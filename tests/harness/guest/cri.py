"""The guest's CRI, called as a kubelet with the systemd cgroup driver calls it. curl carries gRPC's messages."""

import base64
from collections.abc import Mapping
from typing import Any

from cri_api.v1 import api_pb2 as api

from harness.common import eventually, unique_name
from harness.guest.containers import COMMAND, Container
from harness.guest.disk import IMAGE
from harness.guest.qemu import Guest

_CURL = (
    "curl --silent --show-error --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock "
    "--header content-type:application/grpc --data-binary @- --dump-header /run/cri.headers"
)
_CONTEXT = {"namespace_options": {"network": api.NODE, "pid": api.CONTAINER}}


def _call(guest: Guest, method: str, service: str = "RuntimeService", **fields: object) -> Any:
    message = getattr(api, f"{method}Request")(**fields).SerializeToString()
    # A frame starts with a byte for compression, and four of length.
    frame = base64.b64encode(len(message).to_bytes(5) + message).decode()
    reply = guest.sh(
        f"base64 -d <<<{frame} | {_CURL} http://localhost/runtime.v1.{service}/{method} | base64\n"
        "grep -q '^grpc-status: 0' /run/cri.headers || { cat /run/cri.headers; false; }"
    )
    return getattr(api, f"{method}Response").FromString(base64.b64decode(reply)[5:])


class Pod:
    def __init__(self, guest: Guest, annotations: Mapping[str, str]) -> None:
        self._guest = guest
        guest.sh("ctr --namespace k8s.io images import --local /opt/test/workload.tar")
        # CRI learns of an import a moment later.
        eventually(lambda: IMAGE in self._images(), "CRI knows the image")
        name = unique_name()
        self._config = {
            "metadata": {"name": name, "uid": name, "namespace": "tests"},
            "annotations": annotations,
            "linux": {"cgroup_parent": "/kubepods.slice", "security_context": _CONTEXT},
        }
        self._id = _call(guest, "RunPodSandbox", config=self._config, runtime_handler="gpuslice").pod_sandbox_id

    def _images(self) -> set[str]:
        return {tag for image in _call(self._guest, "ListImages", "ImageService").images for tag in image.repo_tags}

    def start(self) -> Container:
        container = Container(self._guest)
        config = {
            "metadata": {"name": unique_name()},
            "image": {"image": IMAGE},
            "command": COMMAND,
            "mounts": [{"host_path": container.pipes, "container_path": "/pipes"}],
            "linux": {"security_context": _CONTEXT},
        }
        pod = {"pod_sandbox_id": self._id, "sandbox_config": self._config}
        container.id = _call(self._guest, "CreateContainer", config=config, **pod).container_id
        _call(self._guest, "StartContainer", container_id=container.id)
        return container

    def remove(self) -> None:
        _call(self._guest, "RemovePodSandbox", pod_sandbox_id=self._id)
