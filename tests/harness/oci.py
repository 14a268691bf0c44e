"""What engines and NVIDIA's toolkit put into a bundle, for tests that play their part."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from harness.bundle import Bundle
from harness.common import BIN, TIMEOUT
from harness.machine import Machine
from harness.workload import Workload


def set_variables(bundle: Bundle, **variables: object) -> None:
    bundle.spec["process"]["env"] += [f"{name}={value}" for name, value in variables.items()]


def bind(bundle: Bundle, source: Path | str, destination: Path | str, *options: str) -> None:
    mount = {"source": str(source), "destination": str(destination), "type": "bind", "options": ["rbind", *options]}
    bundle.spec["mounts"].append(mount)


def driver_root(machine: Machine) -> Path:
    return Path(machine.folder / machine.settings["driver_root"])


def bind_dev(machine: Machine, bundle: Bundle) -> Path:
    """Gives the bundle a `/dev` that is a folder of the host, and returns that."""
    dev = machine.folder / "dev"
    (dev / "shm").mkdir(parents=True)
    bundle.spec["mounts"] = [mount for mount in bundle.spec["mounts"] if not mount["destination"].startswith("/dev")]
    bind(bundle, dev, "/dev")
    nodes = driver_root(machine) / "dev" if "driver_root" in machine.settings else "/dev"
    machine.call(["sh", "-c", f"cp -aL /dev/null {nodes}/nvidia[-0-9c]* {dev}"])
    return dev


def card_node(machine: Machine, index: int) -> str:
    """The path of a simulated card's node in a container."""
    return f"/dev/nvidia{machine.account()['cards'][index]['minor']}"


def grant_nodes(machine: Machine, bundle: Bundle, *indices: int) -> None:
    """Gives the bundle simulated cards as CDI does: their nodes, the rules for them, and the driver's libraries."""
    linux = bundle.spec["linux"]
    for path in ["/dev/nvidiactl", "/dev/nvidia-uvm", *(card_node(machine, index) for index in indices)]:
        device = (driver_root(machine) / path.lstrip("/")).stat().st_rdev
        numbers = {"type": "c", "major": os.major(device), "minor": os.minor(device)}
        linux.setdefault("devices", []).append({"path": path, "fileMode": 0o666, **numbers})
        linux["resources"]["devices"].append({"allow": True, "access": "rwm", **numbers})
    for library in driver_root(machine).glob("usr/lib/*/lib*.so.1"):
        bind(bundle, library, Path("/") / library.relative_to(driver_root(machine)), "ro")
    set_variables(bundle, NVIDIA_VISIBLE_DEVICES="void")


def hook_entry(machine: Machine) -> dict[str, Any]:
    """The hook as `hooks.d` adds it."""
    return {"path": str(BIN / "gpuslice-hook"), "args": ["gpuslice-hook"], "env": [f"GPUSLICE_CONFIG={machine.config}"]}


def without_shim(machine: Machine, bundle: Bundle, stage: str = "createRuntime") -> None:
    bundle.runtime = "runc"
    bundle.spec["hooks"] = {stage: [hook_entry(machine)], "poststop": [hook_entry(machine)]}


def script(path: Path, text: str) -> Path:
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def create(machine: Machine, bundle: Bundle) -> subprocess.CompletedProcess[str]:
    """Creates the container and does not start it. Its streams stay open, so they are no pipes of ours."""
    command = [str(word) for word in bundle.command("create", "--bundle", bundle.path, bundle.id)]
    null = subprocess.DEVNULL
    ended = subprocess.run(command, env=machine.env, stdin=null, stdout=null, stderr=null, timeout=TIMEOUT, check=False)
    return subprocess.CompletedProcess(command, ended.returncode, "", logged_errors(bundle))


def logged_errors(bundle: Bundle) -> str:
    """What an engine would show its user."""
    entries = map(json.loads, bundle.log.read_text().splitlines() if bundle.log.exists() else [])
    return "\n".join(entry["msg"] for entry in entries if entry["level"] == "error")


def edited(bundle: Bundle) -> dict[str, Any]:
    """The bundle's `config.json` as the next runtime got it."""
    return dict(json.loads((bundle.path / "config.json").read_text()))


def is_held_to(workload: Workload, limit: int) -> bool:
    """It is shown the limit, is granted a block within it, and is refused one that would pass it."""
    shown = workload.with_context().do("info")["total"]
    return shown == limit and workload.can_take(limit // 16) and not workload.can_take(limit)


def limits(machine: Machine) -> list[dict[int, int | None]]:
    """Each slice's memory limits, by NVML index."""
    return [{gpu["nvml_index"]: gpu["memory_limit_bytes"] for gpu in entry["gpus"]} for entry in machine.json("ps")]


def leftovers(machine: Machine) -> list[str]:
    """The files and mounts that the machine has for slices or bundles. Looking runs no command, which would tidy up."""
    state = machine.folder / machine.settings["state_dir"]
    files = [
        str(path) for folder in ("slices", "queue", "run/bundles", "run/runtime") for path in state.glob(f"{folder}/*")
    ]
    return files + [
        line for line in Path("/proc/self/mounts").read_text().splitlines() if f" {machine.folder}/" in line
    ]
