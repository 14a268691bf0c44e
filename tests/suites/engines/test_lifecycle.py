"""A limited container through every verb of every engine."""

import contextlib
import os
import signal

import pytest

from harness.common import descendants, eventually
from harness.engines import Container
from harness.engines.checks import ANNOTATION, LIMIT, PROBE, VARIABLE, assert_limited, assert_released, replies, traces
from harness.engines.podman import Podman


def test_the_limit_holds_through_every_verb_and_nothing_is_left_behind(engine, host):
    assert_limited(engine.run(Container(annotations=ANNOTATION), *PROBE))
    eventually(lambda: host.json("ps") == [], "the first container is gone")
    # What the first container leaves is the host's own: the limiter, the inventory, the events.
    before = traces(host)

    container = Container(annotations=ANNOTATION)
    engine.start(container)
    assert traces(host) > before
    assert_limited(engine.exec(container, *PROBE))
    engine.pause(container)
    assert host.reserved() == LIMIT
    engine.resume(container)
    assert_limited(engine.exec(container, *PROBE))
    engine.restart(container)
    assert_limited(engine.exec(container, *PROBE))
    assert host.reserved() == LIMIT
    engine.remove(container)
    assert_released(host, before)

    for end in (engine.stop, engine.kill):
        container = Container(annotations=ANNOTATION)
        engine.start(container)
        end(container)
        engine.remove(container)
        assert_released(host, before)


@pytest.mark.parametrize("engine", ["docker", "ctr", "podman"], indirect=True)
def test_a_paused_borrower_is_suspended_until_it_is_resumed(engine, host):
    def state():
        (entry,) = host.json("ps")
        return entry["gpus"][0]["state"]

    # The hook alone hears of no pause.
    if isinstance(engine, Podman):
        engine.use_shim()
    container = Container(env=VARIABLE | {"GPUSLICE_RESERVE": "0"})
    engine.start(container)
    engine.pause(container)
    assert (state(), host.reserved()) == ("suspended", 0)

    engine.resume(container)

    assert state() == "running"
    assert_limited(engine.exec(container, *PROBE))
    engine.remove(container)


@pytest.mark.parametrize("engine", ["docker", "ctr", "podman"], indirect=True)
def test_a_variable_asks_for_a_slice_which_a_stopped_container_gives_back(engine, host):
    container = Container(env=VARIABLE)
    engine.start(container)
    assert_limited(engine.exec(container, "env", "-i", "/bin/workload", *PROBE[1:]))
    engine.stop(container)
    eventually(lambda: host.reserved() == 0, "the slice is released")


def test_a_bad_request_shows_its_reason_in_the_engines_own_error(engine, host):
    for value, reason in [("3000", "3000Mi"), ("900Gi", "900 GiB")]:
        result = engine.run(Container(annotations={"gpuslice.dev/memory": value}), "echo", "started", check=False)
        assert result.returncode != 0 and not result.stdout
        assert "gpuslice" in result.stderr and reason in result.stderr
    assert host.json("ps") == []


def test_a_container_that_asks_for_nothing_gets_nothing(engine):
    result = engine.run(Container(), "sh", "-c", "ls /dev /etc; env")
    assert not any(word in (result.stdout + result.stderr).lower() for word in ("gpuslice", "ld.so.preload"))


def test_a_container_whose_program_is_missing_keeps_no_slice(engine, host):
    assert engine.run(Container(annotations=ANNOTATION), "/no/such/program", check=False).returncode != 0
    eventually(lambda: host.reserved() == 0, "the slice is released")


def test_the_gpu_stays_after_docker_update(docker, host):
    container = Container(env=VARIABLE)
    docker.start(container)
    docker.cli("update", "--cpu-shares=512", container.name)
    assert_limited(docker.exec(container, *PROBE))
    # The simulated card's node has no driver, so an open that the cgroup allows fails in another way than one it denies.
    opened = docker.exec(container, "sh", "-c", "cat /dev/nvidia[0-9]* 2>&1; true").stdout
    assert "No such device or address" in opened


def test_docker_can_still_stop_a_container_after_uninstall(docker, host):
    container = Container(env=VARIABLE)
    docker.start(container)
    host.gpuslice("uninstall", "docker", "--engine-config", docker.config)
    assert "runtimes" not in docker.config.read_text()
    docker.stop(container)
    eventually(lambda: host.reserved() == 0, "the slice is released")


def test_podman_with_both_the_shim_and_the_hook_reserves_once(podman, host):
    """Here the hook is called twice at create, and twice at poststop."""
    podman.use_shim()
    container = Container(env=VARIABLE)
    podman.start(container)
    assert_limited(podman.exec(container, *PROBE))
    assert podman.exec(container, "grep", "-c", "libgpuslice", "/etc/ld.so.preload").stdout == "1\n"
    assert host.reserved() == LIMIT
    podman.remove(container)
    assert host.reserved() == 0


def test_a_slice_is_reclaimed_when_poststop_never_comes(podman, host):
    podman.start(Container(env=VARIABLE))
    assert host.reserved() == LIMIT
    # conmon, which would clean up, comes before the container's processes.
    for pid in descendants(host.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: host.reserved() == 0, "the slice is reclaimed")


def test_a_slice_outlasts_a_restart_of_containerd(ctr, host):
    container = Container(env=VARIABLE)
    ctr.start(container)
    ctr.daemon.restart()
    assert replies(ctr.exec(container, *PROBE))[1]["total"] == host.reserved() == LIMIT
    ctr.remove(container)
    assert host.reserved() == 0
