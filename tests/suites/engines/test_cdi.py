"""`--device gpuslice.dev/gpu=N` on a Docker and a Podman that have no other entry for gpuslice."""

import json
import shutil

import pytest

from harness import driver_files
from harness.common import BIN, GiB, eventually
from harness.engines import Container, Docker, Podman
from harness.engines.checks import ANNOTATION, LIMIT, PROBE, VARIABLE, assert_limited, assert_released, replies, traces

SPEC = "/etc/cdi/gpuslice.json"


def bare_docker(host):
    docker = Docker(host, set_up=False)
    docker.gpu_flags = list
    return docker


def bare_podman(host):
    podman = Podman(host)
    host.gpuslice("uninstall", "podman", "--engine-config", podman.config)
    podman.gpu_flags = list
    return podman


@pytest.fixture(params=[bare_docker, bare_podman], ids=["docker", "podman"])
def engine(request, host):
    """It runs before the spec and its folder are there."""
    engine = request.param(host)
    assert "To reload" not in host.gpuslice("install", "cdi").stdout
    return engine


def on(*devices, flags=(), **fields):
    return Container(flags=[*(f"--device=gpuslice.dev/gpu={device}" for device in devices), *flags], **fields)


def refusal(engine, container):
    result = engine.run(container, "echo", "started", check=False)
    assert result.returncode != 0 and "started" not in result.stdout
    assert engine.host.json("ps") == []
    return result.stderr


def cards_of(engine, container):
    """Those of the one slice that the container gets."""
    engine.start(container)
    (only,) = engine.host.json("ps")
    assert_limited(engine.exec(container, *PROBE))
    engine.kill(container)
    engine.remove(container)
    return [gpu["uuid"] for gpu in only["gpus"]]


def uuids(host):
    return [gpu["uuid"] for gpu in host.json("gpus")]


def finding(host):
    findings = json.loads(host.gpuslice("doctor", "--json", "--engine=cdi", check=False).stdout)
    return next(each for each in findings if each["check"] == "cdi")


def test_a_device_gives_the_driver_and_a_limit_that_ends_with_the_container(engine, host):
    assert_limited(engine.run(on(0, env=VARIABLE), *PROBE))
    before = traces(host)
    assert_limited(engine.run(on(1, annotations=ANNOTATION, read_only=True, flags=["--user=1000"]), *PROBE))
    listing = engine.run(on(1, env={**VARIABLE, "NVIDIA_VISIBLE_DEVICES": "all"}), "sh", "-c", "env; nvidia-smi -L")
    assert [uuid in listing.stdout for uuid in uuids(host)] == [False, True]
    assert "NVIDIA_VISIBLE_DEVICES=void" in listing.stdout
    assert_released(host, before)


def test_several_devices_make_one_slice(engine, host):
    first, second = uuids(host)
    assert cards_of(engine, on(1, 0, env=VARIABLE)) == [first, second]
    assert cards_of(engine, on("all", 1, env=VARIABLE)) == [first, second]
    assert cards_of(engine, on(second, 1, env=VARIABLE)) == [second]


def test_with_no_request_a_container_gets_the_default_or_is_refused(engine, host):
    assert "makes no request" in refusal(engine, on(0))
    host.machine.configure(max_request={"priority": "normal"})
    assert "makes no request" in refusal(engine, on(0))
    host.machine.configure(default_request={"memory": "2Gi"})
    assert_limited(engine.run(on(0), *PROBE))
    assert "makes no request" in refusal(engine, on(0, flags=["--privileged"]))


def test_what_cannot_be_limited_does_not_start(engine, host):
    assert "memory" in refusal(engine, on(0, env={"GPUSLICE_MEMORY": "20g"}))
    settings = host.machine.config.read_text()
    host.machine.config.write_text(settings + "[oops\n")
    assert "line" in engine.run(on(0), "true", check=False).stderr
    host.machine.config.write_text(settings)

    (programs := host.folder / "bin").mkdir()
    for name in ("gpuslice-runtime", "gpuslice-hook"):
        (programs / name).symlink_to(BIN / name)
    host.gpuslice("install", "cdi", "--bin-dir", programs)
    shutil.rmtree(programs)
    assert "gpuslice-hook" in refusal(engine, on(0, env=VARIABLE))


def test_the_hosts_dev_is_refused_and_gets_none_of_the_drivers_files(engine, host):
    assert "makes no request" in refusal(engine, on(0, flags=["--volume=/dev:/dev"]))
    assert "a /dev of the container's own" in refusal(engine, on(0, env=VARIABLE, flags=["--volume=/dev:/dev"]))
    assert list(host.path("/dev").glob("gpuslice-driver/*")) == []


def test_a_container_that_also_passes_through_the_shim_is_limited_once(docker, host):
    host.gpuslice("install", "cdi")
    docker.start(container := on(1, env=VARIABLE))
    assert host.reserved() == LIMIT
    preloaded = docker.exec(container, "cat", "/etc/ld.so.preload").stdout.split()
    assert len(preloaded) == len(set(preloaded))
    assert_limited(docker.exec(container, *PROBE))
    docker.remove(container)
    assert "makes no request" in refusal(docker, on(0))


def test_a_container_that_also_has_podmans_hook_is_limited_once(podman, host):
    host.gpuslice("install", "cdi")
    podman.gpu_flags = list
    assert cards_of(podman, on(1, env=VARIABLE)) == uuids(host)[1:]
    assert "makes no request" in refusal(podman, on(0))


def swap_nodes(host):
    """Leaves the spec of a boot at which the two cards had each other's nodes."""
    spec = host.path(SPEC)
    spec.write_text(spec.read_text().replace("nvidia2", "\0").replace("nvidia3", "nvidia2").replace("\0", "nvidia3"))


def upgrade_driver(host):
    """The old library stays, so that the runtime can still mount it."""
    (link,) = host.folder.glob("driver/usr/lib/*/libcuda.so.1")
    old = link.resolve()
    old.rename(kept := old.with_name("libcuda.so.570.10"))
    shutil.copy(kept, old)
    host.path(SPEC).write_text(host.path(SPEC).read_text().replace(old.name, kept.name))


@pytest.mark.parametrize("shim", [False, True], ids=["hook", "shim"])
def test_a_stale_spec_is_refused_and_is_a_fault_until_it_is_refreshed(host, shim):
    docker = Docker(host) if shim else bare_docker(host)
    for change, words in ((swap_nodes, "the cards have changed"), (upgrade_driver, "the driver has changed")):
        host.gpuslice("install", "cdi")
        change(host)
        eventually(lambda: docker.run(on(0, env=VARIABLE), "true", check=False).returncode, "dockerd has read the spec")
        assert words in refusal(docker, on(0, env=VARIABLE))
        assert (finding(host)["status"], finding(host)["cure"]) == ("fault", "gpuslice install cdi")

        # As the unit runs it, with no config named.
        host.call([BIN / "gpuslice", "install", "cdi", "--refresh"])
        assert finding(host)["status"] == "ok"
        assert replies(docker.run(on(0, env=VARIABLE), *PROBE))[1]["total"] == 2 * GiB


def test_libraries_that_come_later_need_a_new_spec_and_an_images_requirements_hold(host):
    docker = bare_docker(host)
    host.gpuslice("install", "cdi")
    driver_files.complete(host.machine)
    assert "the driver has changed" in refusal(docker, on(0, env=VARIABLE))
    host.gpuslice("install", "cdi")
    shown = docker.run(on(0, env=VARIABLE), "ls", "/etc/.gpuslice-driver").stdout.split()
    assert {*driver_files.GRAPHICS, *driver_files.BASE} <= set(shown)
    assert "cuda>=99.0" in refusal(docker, on(0, env={**VARIABLE, "NVIDIA_REQUIRE_CUDA": "cuda>=99.0"}))


def test_the_spec_holds_nothing_that_a_reboot_changes(host):
    docker, spec = bare_docker(host), host.path(SPEC)
    host.gpuslice("install", "cdi")
    written = spec.read_text()
    shutil.rmtree(host.machine.state)
    assert "major" not in written and str(host.machine.state) not in written
    assert_limited(docker.run(on(0, env=VARIABLE), *PROBE))
    assert "Nothing to change" in host.gpuslice("install", "cdi", "--refresh").stdout


def test_a_refresh_makes_the_node_that_a_boot_leaves_out(host):
    docker, driver = bare_docker(host), host.folder / "driver"
    (uvm := driver / "dev/nvidia-uvm").unlink()
    (modprobe := driver / "usr/bin/nvidia-modprobe").write_text(f"#!/bin/sh\n/bin/mknod -m 666 {uvm} c 1 5\n")
    modprobe.chmod(0o755)
    host.gpuslice("install", "cdi")
    uvm.unlink()
    assert "nvidia-uvm" in refusal(docker, on(0, env=VARIABLE))
    host.call([BIN / "gpuslice", "install", "cdi", "--refresh"])
    assert_limited(docker.run(on(0, env=VARIABLE), *PROBE))


def test_the_spec_keeps_the_package_installed_until_uninstall(host):
    assert host.gpuslice("install", "cdi", "--refresh").stdout == "" and not host.path(SPEC).exists()
    host.gpuslice("install", "cdi")
    assert "gpuslice uninstall cdi" in host.gpuslice("check-removal", "--bin-dir", BIN, check=False).stderr
    host.gpuslice("uninstall", "cdi")
    host.gpuslice("check-removal", "--bin-dir", BIN)
    assert list(host.path("/etc/cdi").glob("*.json")) == []


def test_another_vendors_spec_is_left_alone(host):
    (theirs := host.folder / "nvidia.json").write_text(text := '{"kind": "nvidia.com/gpu"}')
    for verb in ("install", "uninstall"):
        assert "is left as it is" in host.gpuslice(verb, "cdi", "--engine-config", theirs, check=False).stderr
    assert theirs.read_text() == text
