"""What containerd itself makes of a config that `gpuslice install` has edited."""

import pytest

from harness.engines import Container, Containerd
from harness.engines.checks import ANNOTATION, PROBE, assert_limited

CRI = {1: "io.containerd.grpc.v1.cri", 2: "io.containerd.cri.v1.runtime"}
each_release = pytest.mark.parametrize("release", [1, 2], ids=["1.7-version-2", "2.x-version-3"])


def handlers(daemon, release):
    return daemon.dump()["plugins"][CRI[release]]["containerd"]["runtimes"]


def runc_like(release, name, option):
    table = f'plugins."{CRI[release]}".containerd.runtimes.{name}'
    return f'# About {name}.\n[{table}]\nruntime_type = "io.containerd.runc.v2"\n[{table}.options]\n{option}\n'


@each_release
def test_the_handler_copies_the_default_handlers_options(host, release):
    daemon = Containerd(host, release)
    daemon.config.write_text(daemon.config.read_text() + runc_like(release, "runc", "SystemdCgroup = true"))
    daemon.install()
    ours = handlers(daemon, release)["gpuslice"]
    assert (ours["runtime_type"], ours["options"]["SystemdCgroup"]) == ("io.containerd.runc.v2", True)


@each_release
def test_imports_comments_and_other_runtimes_are_kept(host, cri_class, release):
    daemon = Containerd(host, release)
    main = f'# The main file.\nimports = ["{daemon.folder}/conf.d/*.toml"]\n{daemon.config.read_text()}'
    # As NVIDIA's toolkit does, the import repeats the settings that it would otherwise hide.
    imported = daemon.config.read_text() + runc_like(release, "runc", "") + runc_like(release, "other", "IoUid = 0")
    daemon.config.write_text(main)
    (daemon.folder / "conf.d").mkdir()
    (daemon.folder / "conf.d/other.toml").write_text(imported)

    daemon.install()
    assert set(handlers(daemon, release)) == {"runc", "other", "gpuslice"}
    daemon.start()
    assert_limited(cri_class(host, daemon).run(Container(annotations=ANNOTATION), *PROBE))

    host.gpuslice("uninstall", "containerd", "--engine-config", daemon.config)
    assert (daemon.config.read_text(), (daemon.folder / "conf.d/other.toml").read_text()) == (main, imported)


@each_release
def test_pods_of_the_built_in_handler_still_run(host, cri_class, release):
    daemon = Containerd(host, release)
    daemon.install()
    daemon.start()
    cri = cri_class(host, daemon)
    container = cri.pod(ANNOTATION, handler="").start(Container())
    assert "nvidia" not in cri.exec_in(container, "ls", "/dev").stdout
