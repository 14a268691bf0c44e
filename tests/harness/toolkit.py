"""NVIDIA's runtime after the shim: the real one that `GPUSLICE_TEST_TOOLKIT` names, or else a stand-in.

It is laid out as the GPU operator does it. Its CDI specs give no device, only a variable that tells a test of each.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from harness import oci
from harness.bundle import Bundle
from harness.machine import Machine
from harness.workload import Session

IGNORES_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"
ACCEPTS_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts = true"
OPERATORS_KIND = "management.nvidia.com/gpu"
MOUNTS = "/var/run/nvidia-container-devices"

_STAND_IN = f"{sys.executable} -IS {Path(__file__).with_name('toolkit_runtime.py')}"
_PROGRAM = os.environ.get("GPUSLICE_TEST_TOOLKIT") or _STAND_IN


def install(machine: Machine, *settings: str, mode: str = "cdi", kind: str = "nvidia.com/gpu") -> Path:
    """Makes it the next runtime, and returns its config file. `settings` are the first lines of that."""
    folder = machine.folder / "toolkit"
    config, specs = folder / ".config/nvidia-container-runtime/config.toml", folder / "cdi"
    config.parent.mkdir(parents=True)
    specs.mkdir()
    cards = [name for index, card in enumerate(machine.cards) for name in (str(index), card.uuid)]
    kinds = {"nvidia.com/gpu": ["all", *cards], OPERATORS_KIND: ["all"], "example.com/fpga": ["0"]}
    for index, (each, names) in enumerate(kinds.items()):
        devices = [
            {"name": name, "containerEdits": {"env": [f"ADDED_{index}_{place}={each}={name}"]}}
            for place, name in enumerate(names)
        ]
        (specs / f"{index}.json").write_text(json.dumps({"cdiVersion": "0.5.0", "kind": each, "devices": devices}))
    hook = oci.script(folder / "nvidia-container-runtime-hook", "exit 0")
    lines = [
        *settings,
        "features.disable-cuda-compat-lib-hook = true",
        f'[nvidia-container-runtime]\nmode = "{mode}"\nruntimes = ["{shutil.which("runc")}"]',
        f'[nvidia-container-runtime.modes.cdi]\ndefault-kind = "{kind}"\nspec-dirs = ["{specs}"]',
        f'[nvidia-container-runtime-hook]\npath = "{hook}"',
    ]
    config.write_text("\n".join(lines) + "\n")
    text = f'NVIDIA_CTK_CONFIG_FILE_PATH={config} exec {_PROGRAM} "$@"'
    machine.configure(runtime=oci.script(folder / "nvidia-container-runtime", text))
    return config


def create(machine: Machine, bundle: Bundle) -> Session:
    """Creates the container as an engine does, since the toolkit acts on no other verb. Returns a workload in it."""
    bundle.write()
    ended = oci.create(machine, bundle)
    assert ended.returncode == 0, ended.stderr
    return bundle.exec()


def added(bundle: Bundle) -> list[str]:
    """The CDI devices that the toolkit gave the container."""
    return [entry.partition("=")[2] for entry in oci.edited(bundle)["process"]["env"] if entry.startswith("ADDED_")]
