"""What the .deb's scripts do on installation, upgrade and removal. The packages hold the executables of `make build`."""

import shutil
import subprocess

import pytest

from harness import BIN, eventually
from harness.engines import Host, tools
from harness.systemd import Systemd

ENABLED = "/etc/systemd/system/multi-user.target.wants/gpuslice.service"

pytestmark = [
    pytest.mark.xdist_group("deb_scripts"),
    pytest.mark.simulated("no GPU takes part"),
    pytest.mark.skipif(not shutil.which("deb-systemd-helper"), reason="needs dpkg and init-system-helpers"),
]


@pytest.fixture(scope="module")
def debs(tmp_path_factory):
    """A version and the next."""
    out, stage = tmp_path_factory.mktemp("debs"), tmp_path_factory.mktemp("stage")
    stage.chmod(0o755)
    programs = [BIN / name for name in ("gpuslice", "gpuslice-runtime", "gpuslice-hook")]
    subprocess.run(["install", "-D", "-t", stage / "usr/bin", *programs], check=True)
    for version in ("1", "2"):
        subprocess.run(
            ["env", "DPKG_DEB_COMPRESSOR_LEVEL=1", tools.CHECKOUT / "packaging/deb.sh", stage, version, out], check=True
        )
    return sorted(out.iterdir())


@pytest.fixture
def host(machine):
    with Host(machine, private=["/usr"]) as host:
        # A container's image forbids all services with this.
        host.path("/usr/sbin/policy-rc.d").unlink(missing_ok=True)
        yield host


def dpkg(host, *args, check=True):
    env = {"GPUSLICE_CONFIG": str(host.machine.config)}
    return host.call(["dpkg", "--log=/dev/null", "--no-triggers", *args], env, check=check)


def test_the_unit_is_enabled_and_started_restarted_by_an_upgrade_and_stopped_by_removal(host, debs):
    systemd = Systemd(host)
    dpkg(host, "--install", debs[0])
    assert host.path(ENABLED).is_symlink() and systemd.jobs() == ["restart"]
    dpkg(host, "--install", debs[1])
    assert systemd.jobs() == ["restart", "restart"]
    dpkg(host, "--purge", "gpuslice")
    assert not host.path(ENABLED).is_symlink() and systemd.jobs() == ["restart", "restart", "stop"]


def test_an_upgrade_leaves_the_unit_off_if_the_operator_turned_it_off(host, debs):
    systemd = Systemd(host)
    dpkg(host, "--install", debs[0])
    host.path(ENABLED).unlink()
    dpkg(host, "--install", debs[1])
    assert not host.path(ENABLED).is_symlink() and systemd.jobs() == ["restart"]


def test_where_systemd_does_not_run_as_in_a_chroot_the_unit_is_only_enabled(host, debs):
    systemd = Systemd(host, booted=False)
    assert dpkg(host, "--install", debs[0]).stderr == ""
    assert host.path(ENABLED).is_symlink()
    assert dpkg(host, "--purge", "gpuslice").stderr == ""
    assert systemd.jobs() == []


@pytest.mark.parametrize("engine", ["docker", "containerd", "podman", "cri-o"])
def test_removal_is_refused_with_the_cure_while_an_engine_names_gpuslice_and_an_upgrade_is_not(host, debs, engine):
    systemd = Systemd(host)
    dpkg(host, "--install", debs[0])
    # With a config of its own, the engine names a script that names the shim.
    own_config = ["--config", host.machine.config] if engine == "containerd" else []
    host.call(["/usr/bin/gpuslice", "install", engine, *own_config])

    refused = dpkg(host, "--remove", "gpuslice", check=False)
    assert refused.returncode != 0 and host.path("/usr/bin/gpuslice-runtime").exists()
    assert "stop" not in systemd.jobs()
    dpkg(host, "--install", debs[1])

    (cure,) = (line for line in refused.stderr.splitlines() if f"gpuslice uninstall {engine}" in line)
    host.call(cure.split(",")[0].split())
    dpkg(host, "--remove", "gpuslice")
    assert not host.path("/usr/bin/gpuslice-runtime").exists()


def test_an_engine_that_names_another_copy_of_gpuslice_does_not_hold_the_package(host, debs):
    dpkg(host, "--install", debs[0])
    host.call([BIN / "gpuslice", "install", "docker"])
    dpkg(host, "--remove", "gpuslice")


def test_removal_is_refused_while_a_slice_runs(host, debs):
    dpkg(host, "--install", debs[0])
    run = ["/usr/bin/gpuslice", "run", "--memory", "1Gi", "cat"]
    job = host.machine.start(host.enter(run, {"GPUSLICE_CONFIG": str(host.machine.config)}))
    eventually(lambda: host.json("ps"), "the slice is there")
    refused = dpkg(host, "--remove", "gpuslice", check=False)
    assert refused.returncode != 0 and "gpuslice ps" in refused.stderr
    assert job.end() == 0
    dpkg(host, "--remove", "gpuslice")
