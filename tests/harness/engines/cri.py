"""containerd's CRI, called as the kubelet calls it."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc
from cri_api.v1 import api_pb2 as api
from cri_api.v1.api_pb2_grpc import ImageServiceStub, RuntimeServiceStub

from harness.common import TIMEOUT, eventually, unique_name
from harness.engines.base import IDLE, Container, Engine, Result
from harness.engines.containerd import Containerd
from harness.engines.host import Host
from harness.engines.images import Image, pause

_NAMESPACES = api.NamespaceOption(network=api.NODE, pid=api.CONTAINER)


def _message(kind: str, **fields: object) -> Any:
    """A message of the API. Those within it are written as dicts."""
    return getattr(api, kind)(**fields)


class Pod:
    def __init__(self, cri: "Cri", annotations: Mapping[str, str], handler: str = "gpuslice") -> None:
        self._cri = cri
        name = unique_name()
        self._config = _message(
            "PodSandboxConfig",
            metadata={"name": name, "uid": name, "namespace": "tests"},
            annotations=annotations,
            log_directory=str(cri.folder / "logs"),
            linux={"cgroup_parent": cri.host.cgroup, "security_context": {"namespace_options": _NAMESPACES}},
        )
        self.id: str = cri.call("RunPodSandbox", config=self._config, runtime_handler=handler).pod_sandbox_id

    def start(self, container: Container, command: Sequence[str] = IDLE, attempt: int = 0) -> str:
        """Starts a container in the pod, and returns its ID."""
        config = _message(
            "ContainerConfig",
            metadata={"name": container.name, "attempt": attempt},
            image={"image": self._cri.load(container.image)},
            command=command,
            envs=[{"key": key, "value": value} for key, value in container.env.items()],
            log_path=f"{container.name}.log",
            linux={"security_context": {"namespace_options": _NAMESPACES, "readonly_rootfs": container.read_only}},
        )
        created = self._cri.call("CreateContainer", pod_sandbox_id=self.id, config=config, sandbox_config=self._config)
        self._cri.call("StartContainer", container_id=created.container_id)
        return str(created.container_id)

    def remove(self) -> None:
        self._cri.remove_pod(self.id)


class Cri(Engine):
    """As an `Engine`, it gives each container a pod of its own, which carries the annotations."""

    def __init__(self, host: Host, daemon: Containerd | None = None) -> None:
        if daemon is None:
            daemon = Containerd(host)
            daemon.install()
            daemon.start()
        super().__init__(host, daemon.folder)
        self.daemon = daemon
        channel = grpc.insecure_channel(f"unix://{daemon.socket}", [("grpc.default_authority", "localhost")])
        self._runtime, self._images = RuntimeServiceStub(channel), ImageServiceStub(channel)  # type: ignore[no-untyped-call]
        self._running: dict[str, tuple[Pod, str]] = {}
        self._wait_for(pause())

    def call(self, method: str, **fields: object) -> Any:
        return getattr(self._runtime, method)(_message(f"{method}Request", **fields), timeout=TIMEOUT)

    def _wait_for(self, image: Image) -> None:
        """CRI learns of an import a moment later, and would try to pull an image that it does not know."""

        def is_known() -> bool:
            try:
                return bool(
                    self._images.ImageStatus(_message("ImageStatusRequest", image={"image": image.reference})).image.id
                )
            except grpc.RpcError as error:
                assert error.code() != grpc.StatusCode.UNIMPLEMENTED, (self.folder / "log").read_text()[-3000:]
                return False

        eventually(is_known, f"CRI knows {image.reference}")

    def import_archive(self, archive: Path) -> None:
        self.daemon.import_archive(archive)

    def load(self, image: Image) -> str:
        reference = super().load(image)
        self._wait_for(image)
        return reference

    def pod(self, annotations: Mapping[str, str], handler: str = "gpuslice") -> Pod:
        return Pod(self, annotations, handler)

    def exec_in(self, container_id: str, *command: str) -> Result:
        reply = self.call("ExecSync", container_id=container_id, cmd=command)
        assert reply.exit_code == 0, reply
        return subprocess.CompletedProcess(command, 0, reply.stdout.decode(), reply.stderr.decode())

    def _wait(self, container_id: str) -> Any:
        def exited() -> Any:
            status = self.call("ContainerStatus", container_id=container_id).status
            return status if status.state == api.CONTAINER_EXITED else None

        return eventually(exited, "the container has exited")

    def run(self, container: Container, *command: str, check: bool = True) -> Result:
        try:
            pod = self.pod(container.annotations)
            status = self._wait(pod.start(container, command))
            pod.remove()
        except grpc.RpcError as error:
            assert not check, error.details()
            self.remove_all()
            return subprocess.CompletedProcess(command, 1, "", error.details())
        streams = {"stdout": "", "stderr": ""}
        for line in Path(status.log_path).read_text().splitlines(keepends=True):
            _time, stream, _tag, text = line.split(" ", 3)
            streams[stream] += text
        assert not check or status.exit_code == 0, streams
        return subprocess.CompletedProcess(command, status.exit_code, streams["stdout"], streams["stderr"])

    def start(self, container: Container) -> None:
        pod = self.pod(container.annotations)
        self._running[container.name] = pod, pod.start(container)

    def _id(self, container: Container) -> str:
        return self._running[container.name][1]

    def exec(self, container: Container, *command: str) -> Result:
        return self.exec_in(self._id(container), *command)

    def stop(self, container: Container) -> None:
        self.call("StopContainer", container_id=self._id(container), timeout=10)

    def restart(self, container: Container) -> None:
        """The kubelet makes a new container in the same pod."""
        self.stop(container)
        pod, _ = self._running[container.name]
        self._running[container.name] = pod, pod.start(container, attempt=1)

    def kill(self, container: Container) -> None:
        self.call("StopContainer", container_id=self._id(container), timeout=0)

    def pause(self, container: Container) -> None:
        """CRI has no such call, so it is done beneath it."""
        self.daemon.ctr("tasks", "pause", self._id(container))

    def resume(self, container: Container) -> None:
        self.daemon.ctr("tasks", "resume", self._id(container))

    def remove(self, container: Container) -> None:
        self._running.pop(container.name)[0].remove()

    def remove_pod(self, pod_id: str) -> None:
        self.call("StopPodSandbox", pod_sandbox_id=pod_id)
        self.call("RemovePodSandbox", pod_sandbox_id=pod_id)

    def remove_all(self) -> None:
        for pod in self.call("ListPodSandbox").items:
            self.remove_pod(pod.id)
