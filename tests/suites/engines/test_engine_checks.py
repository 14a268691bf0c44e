"""After `install`, and in `doctor`, the engine's own program reads the config."""

import json
import os

import pytest

from harness.common import BIN
from harness.engines import Container, Containerd, tools
from harness.engines.checks import ANNOTATION, PROBE, assert_limited

V2 = 'plugins."io.containerd.grpc.v1.cri".containerd'
V3 = 'plugins."io.containerd.cri.v1.runtime".containerd'
NVIDIA_AS_DEFAULT = f"""version = 2
[{V2}]
default_runtime_name = "nvidia"
[{V2}.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
"""


def gpuslice(host, programs, *args):
    """With the engine's programs in `PATH`, as on a host that has them."""
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "GPUSLICE_CONFIG": str(host.machine.config)}
    return host.call([BIN / "gpuslice", *args], env, check=False)


def install(daemon):
    return gpuslice(daemon.host, daemon.programs, "install", "containerd", "--engine-config", daemon.config)


def finding(host, programs, engine, config):
    findings = json.loads(
        gpuslice(host, programs, "doctor", "--json", "--engine", engine, "--engine-config", config).stdout
    )
    (found,) = (each for each in findings if each["check"] == engine)
    return found


def with_drop_in(daemon, text):
    daemon.config.write_text(
        f'imports = ["conf.d/*.toml"]\n{daemon.config.read_text()}'.replace("conf.d", f"{daemon.folder}/conf.d")
    )
    (daemon.folder / "conf.d").mkdir()
    (drop_in := daemon.folder / "conf.d/99-nvidia.toml").write_text(text)
    return drop_in


def assert_cri_runs_slices_and_keeps_its_default(daemon, cri_class):
    assert finding(daemon.host, daemon.programs, "containerd", daemon.config)["status"] == "ok"
    daemon.start()
    cri = cri_class(daemon.host, daemon)
    assert_limited(cri.run(Container(annotations=ANNOTATION), *PROBE))
    assert cri.pod({}, handler="nvidia").id and cri.pod({}, handler="").id


def test_cri_starts_with_a_version_2_drop_in_under_a_version_3_config(host, cri_class):
    daemon = Containerd(host)
    drop_in = with_drop_in(daemon, NVIDIA_AS_DEFAULT)
    main = daemon.config.read_text()
    assert "containerd accepts the config" in install(daemon).stdout
    assert_cri_runs_slices_and_keeps_its_default(daemon, cri_class)

    host.gpuslice("uninstall", "containerd", "--engine-config", daemon.config)
    assert (daemon.config.read_text(), drop_in.read_text()) == (main, NVIDIA_AS_DEFAULT)


def test_a_handler_that_hides_a_later_drop_ins_is_a_fault_that_install_mends(host, cri_class):
    daemon = Containerd(host)
    daemon.install()
    with_drop_in(daemon, NVIDIA_AS_DEFAULT)
    # With no containerd to ask, too.
    found = finding(host, host.folder, "containerd", daemon.config)
    assert found["status"] == "fault" and "CRI may not start" in found["detail"]

    assert install(daemon).returncode == 0
    assert_cri_runs_slices_and_keeps_its_default(daemon, cri_class)


@pytest.mark.parametrize(
    ("release", "text", "words"),
    [
        (1, f'[{V2}]\ndefault_runtime_name = "gone"\n', "its default handler, gone,"),
        (2, f'[{V3}]\ndefault_runtime_name = "gone"\n', "its default handler, gone,"),
        (2, "[debug]\nuid = 'root'\n", "failed to unmarshal"),
    ],
)
def test_what_containerd_objects_to_is_rolled_back_and_is_a_fault(host, release, text, words):
    daemon = Containerd(host, release)
    daemon.config.write_text(before := daemon.config.read_text() + text)
    result = install(daemon)
    assert result.returncode == 1 and "rolled back" in result.stderr and words in result.stderr
    assert daemon.config.read_text() == before and not (daemon.folder / "gpuslice-runtime.sh").exists()

    daemon.install()
    found = finding(host, daemon.programs, "containerd", daemon.config)
    assert found["status"] == "fault" and words in found["detail"]
    assert words in install(daemon).stderr


@pytest.mark.parametrize("cri", [True, False], ids=["cri", "no-cri"])
@pytest.mark.parametrize("release", [1, 2])
def test_containerd_accepts_a_sound_config(host, release, cri):
    assert "containerd accepts the config" in install(Containerd(host, release, cri)).stdout


def test_what_dockerd_objects_to_is_rolled_back(host):
    programs, config = tools.debian("docker") / "usr/sbin", host.folder / "daemon.json"
    config.write_text(before := '{"degub": true}')
    config.chmod(0o640)
    result = gpuslice(host, programs, "install", "docker", "--engine-config", config)
    assert result.returncode == 1 and "rolled back" in result.stderr and "degub" in result.stderr
    assert (config.read_text(), config.stat().st_mode & 0o777) == (before, 0o640)

    config.write_text('{"debug": true}')
    assert "dockerd accepts" in gpuslice(host, programs, "install", "docker", "--engine-config", config).stdout


def test_a_dockerd_that_cannot_validate_is_not_asked(host):
    (dockerd := host.folder / "dockerd").write_text('#!/bin/sh\n[ "$1" = --help ] || exit 125\necho --version\n')
    dockerd.chmod(0o755)
    result = gpuslice(host, host.folder, "install", "docker", "--engine-config", host.folder / "daemon.json")
    assert result.returncode == 0 and "accepts" not in result.stdout
