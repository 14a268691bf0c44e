"""Stands in for `nvidia-container-runtime`, as a program. It reads the same requests under the same config.

In the mode `cdi` it adds the variables of each device's CDI spec, and in the other modes nothing.
"""

import json
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

_MOUNTS = "/var/run/nvidia-container-devices/"


def _requested(spec: dict[str, Any], config: dict[str, Any]) -> list[str]:
    annotated = [names for key, names in spec["annotations"].items() if key.startswith("cdi.k8s.io/")]
    if annotated:
        return ",".join(annotated).split(",")
    places = [mount["destination"] for mount in spec["mounts"] if mount["source"] == "/dev/null"]
    mounted = [place.removeprefix(_MOUNTS) for place in places if place.startswith(_MOUNTS) and "/imex/" not in place]
    if mounted and config.get("accept-nvidia-visible-devices-as-volume-mounts"):
        return ["=".join(name.removeprefix("cdi/").rsplit("/", 1)) for name in mounted]
    is_privileged = "CAP_SYS_ADMIN" in spec["process"]["capabilities"]["bounding"]
    if not (is_privileged or config.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True)):
        return []
    variables = dict(entry.split("=", 1) for entry in spec["process"]["env"])
    name = config["swarm-resource"] if config.get("swarm-resource") in variables else "NVIDIA_VISIBLE_DEVICES"
    names = variables.get(name, "all" if "CUDA_VERSION" in variables else "void").split(",")
    return [] if "void" in names else names


def _edit(file: Path, config: dict[str, Any]) -> None:
    cdi, spec = config["nvidia-container-runtime"]["modes"]["cdi"], json.loads(file.read_text())
    kinds = [json.loads(path.read_text()) for path in Path(cdi["spec-dirs"][0]).iterdir()]
    known = {f"{kind['kind']}={device['name']}": device for kind in kinds for device in kind["devices"]}
    for name in _requested(spec, config):
        device = known.get(name if "=" in name else f"{cdi['default-kind']}={name}")
        if not device:
            sys.exit(f"unresolvable CDI devices {name}")
        spec["process"]["env"] += device["containerEdits"]["env"]
    # Go leaves out some fields that are zero.
    file.write_text(json.dumps(spec).replace(', "valueTwo": 0,', ","))


def _main() -> None:
    config = tomllib.loads(Path(os.environ["NVIDIA_CTK_CONFIG_FILE_PATH"]).read_text())
    own = config["nvidia-container-runtime"]
    if "create" in sys.argv and own["mode"] == "cdi":
        _edit(Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json"), config)
    os.execv(own["runtimes"][0], ["runc", *sys.argv[1:]])


if __name__ == "__main__":
    _main()
