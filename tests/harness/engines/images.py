"""Images made of local files, as archives that Docker, containerd and Podman all import."""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from harness.bundle import glibc
from harness.common import WORKLOAD
from harness.engines import tools

# A file's content: a host file to copy, bytes, or the target of a symbolic link.
Files = Mapping[str, Path | bytes | PurePosixPath]

_APPLETS = ("sh", "cat", "echo", "env", "grep", "ls", "sleep", "touch", "true")


@dataclass(frozen=True)
class Image:
    name: str
    files: Files
    env: Mapping[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()

    @property
    def reference(self) -> str:
        return f"localhost/{self.name}:test"

    def write(self, folder: Path) -> Path:
        layer = _tar(self.files)
        settings = {"Env": [f"{key}={value}" for key, value in {"PATH": "/usr/bin:/bin", **self.env}.items()]}
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {**settings, "Cmd": list(self.command)},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [self.reference], "Layers": ["layer.tar"]}]
        parts = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
        archive = folder / f"{self.name}.tar"
        archive.write_bytes(_tar({**parts, "layer.tar": layer}))
        return archive


def busybox() -> Files:
    """A static shell, and no libc."""
    links = {f"bin/{applet}": PurePosixPath("busybox") for applet in _APPLETS}
    return {"bin/busybox": tools.debian("busybox") / "bin/busybox", **links}


def workload() -> Files:
    """`workload`, a shell and the host's glibc, and no file of the driver."""
    return {**busybox(), "bin/workload": WORKLOAD, **{str(library)[1:]: library for library in glibc()}}


def standard() -> Image:
    return Image("workload", workload())


def pause() -> Image:
    """What holds a pod's namespaces."""
    return Image("pause", busybox(), command=("sleep", "1000000"))


def _tar(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
        for name in sorted(folders) + sorted(files):
            entry, content = tarfile.TarInfo(name), files.get(name)
            entry.mode = 0o755
            data = content.read_bytes() if isinstance(content, Path) else content
            if isinstance(data, bytes):
                entry.size = len(data)
            elif data is None:
                entry.type = tarfile.DIRTYPE
            else:
                entry.type, entry.linkname = tarfile.SYMTYPE, str(data)
            archive.addfile(entry, io.BytesIO(data) if isinstance(data, bytes) else None)
    return buffer.getvalue()
