"""Images and settings that other GPU tools have tripped over. Docker stands for the shim, Podman for the hook alone."""

import hashlib
import json
from pathlib import Path, PurePosixPath

import pytest

from harness import BIN, eventually, oci
from harness.engines import Container, Image, images, tools
from harness.engines.checks import ANNOTATION, LIMIT, PROBE, VARIABLE, assert_limited, replies

shim_and_hook = pytest.mark.parametrize("engine", ["docker", "podman"], indirect=True)


def test_a_cuda_image_with_all_devices_baked_in_gets_one_card(docker, host):
    container = Container(env=VARIABLE, image=Image("cuda", images.workload(), {"NVIDIA_VISIBLE_DEVICES": "all"}))
    docker.start(container)
    assert len(replies(docker.exec(container, "workload", "devices"))[0]["devices"]) == 1
    assert host.reserved() == LIMIT


def test_ollama_finds_the_driver_and_sees_its_slice(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_file(tools.ollama() / "lib/libstdc++.so.6", "/lib/libstdc++.so.6")
    bundle.add_program(tools.ollama() / "bin/ollama")
    oci.set_variables(bundle, HOME="/tmp")

    server = bundle.launch("ollama", "serve")

    eventually(lambda: "inference compute" in server.stderr or server.process.poll(), "ollama has looked for GPUs")
    assert "library=cuda" in server.stderr and 'total="2.0 GiB"' in server.stderr


def test_a_committed_container_has_nothing_that_passes_for_a_driver_and_takes_a_slice_again(docker):
    cache = Path("/etc/ld.so.cache").read_bytes()
    container = Container(env=VARIABLE, image=Image("cached", {**images.workload(), "etc/ld.so.cache": cache}))
    docker.start(container)
    docker.restart(container)
    docker.exec(container, "nvidia-smi")
    docker.cli("commit", container.name, "committed")
    run = ["run", "--rm", "--network=none", f"--cgroup-parent={docker.host.cgroup}"]
    looks = "command -v nvidia-smi; ls -L /usr/lib/*/libcuda* 2>/dev/null; busybox sha256sum /etc/ld.so.cache"

    seen = docker.cli(*run, "--runtime=runc", "committed", "sh", "-c", looks).stdout

    assert seen.split() == [hashlib.sha256(cache).hexdigest(), "/etc/ld.so.cache"]
    assert_limited(docker.cli(*run, *docker.gpu_flags(), "committed", *PROBE))


def test_a_read_only_rootfs_is_limited(engine):
    assert_limited(engine.run(Container(annotations=ANNOTATION, read_only=True), *PROBE))


@pytest.mark.parametrize("engine", ["ctr", "podman"], indirect=True)
def test_a_container_in_a_user_namespace_is_limited(engine):
    container = Container(env=VARIABLE, flags=["--uidmap=0:100000:65536", "--gidmap=0:100000:65536"])
    engine.start(container)
    assert engine.exec(container, "cat", "/proc/self/uid_map").stdout.split() == ["0", "100000", "65536"]
    assert_limited(engine.exec(container, *PROBE))


@shim_and_hook
def test_a_user_that_is_not_root_is_limited(engine):
    assert_limited(engine.run(Container(env=VARIABLE, flags=["--user=1234:1234"]), *PROBE))


def test_a_privileged_container_is_limited(docker):
    assert_limited(docker.run(Container(env=VARIABLE, flags=["--privileged"]), *PROBE))


@shim_and_hook
def test_the_images_own_preloads_still_load(engine):
    files = images.workload()
    library = next(path for name, path in files.items() if name.endswith("/librt.so.1"))
    image = Image("preloads", {**files, "opt/own.so": library, "etc/ld.so.preload": b"/opt/own.so\n"})
    container = Container(env=VARIABLE, image=image)
    engine.start(container)
    assert "/opt/own.so" in engine.exec(container, "env", "LD_TRACE_LOADED_OBJECTS=1", "workload").stdout
    assert_limited(engine.exec(container, *PROBE))


@pytest.mark.parametrize("engine", ["ctr", "podman"], indirect=True)
@pytest.mark.parametrize(("link", "target"), [("etc", ""), ("etc/ld.so.preload", "file"), ("usr", "")])
def test_a_link_to_a_host_path_leads_nowhere_outside_the_rootfs(engine, host, link, target):
    outside = host.folder / "outside"
    outside.mkdir()
    (outside / "file").write_text("the host's\n")
    # The image has the same path, as it would for a link that its author meant.
    files = {**images.workload(), link: PurePosixPath(outside / target), f"{str(outside)[1:]}/file": b""}
    assert_limited(engine.run(Container(env=VARIABLE, image=Image("links", files)), *PROBE))
    assert {path.name: path.read_text() for path in host.path(outside).iterdir()} == {"file": "the host's\n"}


def test_fields_newer_than_gpuslice_reach_the_next_runtime(ctr, host):
    """No engine here writes such a field yet, so a script before the shim adds one, and one behind it looks."""
    before, behind, seen = (host.folder / name for name in ("before", "behind", "seen.json"))
    # containerd calls a runtime in the container's bundle.
    add_field = """sed -i 's/"linux":{/&"newer":{"kept":[1]},/' config.json"""
    on_create = '#!/bin/sh\ncase " $* " in *" create "*) {};; esac\nexec {} "$@"\n'
    before.write_text(on_create.format(add_field, f"env GPUSLICE_CONFIG={host.machine.config} {BIN}/gpuslice-runtime"))
    behind.write_text(on_create.format(f"cp config.json {seen}", "runc"))
    for script in (before, behind):
        script.chmod(0o755)
    host.machine.configure(runtime=behind)
    assert_limited(ctr.run(Container(env=VARIABLE, flags=[f"--runc-binary={before}"]), *PROBE))
    assert json.loads(seen.read_text())["linux"]["newer"] == {"kept": [1]}
