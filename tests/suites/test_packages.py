"""The .deb, the tarball and `cargo install`, each on a host where the checkout is hidden."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BIN, WORKLOAD
from harness.engines import Host, tools
from harness.engines.checks import PROBE, assert_limited

EXECUTABLES = ("gpuslice", "gpuslice-runtime", "gpuslice-hook")

pytestmark = [
    pytest.mark.xdist_group("packages"),
    pytest.mark.simulated("it builds the packages"),
    pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo"),
    pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt-get and dpkg"),
]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([tools.CHECKOUT / "packaging/dist.sh", folder], check=True)
    return folder


@pytest.fixture
def host(machine):
    """What is installed into its /usr ends with the test."""
    shutil.copy(WORKLOAD, machine.folder / "workload")
    with Host(machine, private=["/usr"]) as host:
        yield host


def assert_runs_the_main_job(host, folder):
    for hidden in (BIN, tools.CHECKOUT, Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")):
        host.call(["sh", "-c", '[ ! -d "$0" ] || mount -t tmpfs tmpfs "$0"', hidden])
    env = {"GPUSLICE_CONFIG": str(host.machine.config)}
    run = [f"{folder}/gpuslice", "run", "--memory", "2Gi", "--", host.folder / "workload", *PROBE[1:]]
    assert_limited(host.call(run, env))
    diff = host.call(
        [f"{folder}/gpuslice", "install", "docker", "--dry-run", "--engine-config", host.folder / "d.json"]
    )
    assert f"{folder}/gpuslice-runtime" in diff.stdout


def test_the_deb_runs_a_limited_container(host, dist):
    host.call(["dpkg", "--log=/dev/null", "--no-triggers", "--install", *dist.glob("*.deb")])
    assert_runs_the_main_job(host, "/usr/bin")
    listed = host.call(["dpkg", "--listfiles", "gpuslice"]).stdout.split()
    assert {"/usr/share/man/man1/gpuslice.1.gz", "/usr/share/bash-completion/completions/gpuslice"} <= set(listed)

    # The snippet for deploying by hand fits the package, and the doctor finds it in the usual place.
    host.call(["install", "-D", "/usr/share/doc/gpuslice/configs/docker/daemon.json", "/etc/docker/daemon.json"])
    doctor = host.call(
        ["/usr/bin/gpuslice", "doctor", "--engine=docker", "--json"], {"GPUSLICE_CONFIG": str(host.machine.config)}
    )
    statuses = {finding["check"]: finding["status"] for finding in json.loads(doctor.stdout)}
    assert (statuses["docker"], statuses["container"]) == ("ok", "ok")


def test_the_tarball_runs_a_limited_container(host, dist):
    host.call(["tar", "-C", "/usr/local", "--strip-components=1", "--no-overwrite-dir", "-xf", *dist.glob("*.tar.gz")])
    assert_runs_the_main_job(host, "/usr/local/bin")


@pytest.mark.skipif(not shutil.which("runc"), reason="needs runc")
@pytest.mark.parametrize("name", EXECUTABLES)
def test_the_packaged_executables_start_on_glibc_2_31(dist, tmp_path, name):
    subprocess.run(["dpkg-deb", "--extract", *dist.glob("*.deb"), tmp_path], check=True)
    libraries = tools.debian("glibc-2.31") / "lib/x86_64-linux-gnu"
    loader = [libraries / "ld-2.31.so", "--inhibit-cache", "--library-path", libraries]
    env = {"LD_BIND_NOW": "1", "PATH": os.environ["PATH"], "GPUSLICE_CONFIG": os.devnull}
    version = subprocess.check_output([*loader, tmp_path / "usr/bin" / name, "--version"], env=env, text=True)
    assert ("runc" if name == "gpuslice-runtime" else name) in version


def test_cargo_install_from_git_runs_a_limited_container(host, tmp_path):
    """It installs the last commit. Other crates are taken as `make build` left them, and ours are not optimised."""
    if not (tools.CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    built = tmp_path / "target/release"
    built.mkdir(parents=True)
    subprocess.run(["cp", "-a", *(BIN / name for name in (".fingerprint", "build", "deps")), built], check=True)
    cargo = ["cargo", "install", "--locked", "--git", tools.CHECKOUT.as_uri(), "gpuslice"]
    quick = [f"--config=profile.release.package.gpuslice{part}.opt-level=0" for part in ("", "-node", "-hook", "-shim")]
    subprocess.run([*cargo, "--root", host.folder / "cargo", "--target-dir", built.parent, *quick], check=True)
    shutil.rmtree(built.parent)
    assert_runs_the_main_job(host, host.folder / "cargo/bin")


@pytest.mark.may_skip("rustup target add aarch64")
def test_a_build_for_aarch64_is_refused_with_the_reason(tmp_path):
    target = "--target=aarch64-unknown-linux-gnu"
    if not Path(subprocess.check_output(["rustc", "--print=target-libdir", target], text=True).strip()).exists():
        pytest.skip("needs `rustup target add aarch64-unknown-linux-gnu`")
    command = ["cargo", "check", "--package=gpuslice", target, f"--target-dir={tmp_path}"]
    result = subprocess.run(command, cwd=tools.CHECKOUT, capture_output=True, text=True, check=False)
    assert result.returncode != 0 and "gpuslice builds for x86_64 Linux only" in result.stderr, result.stderr
