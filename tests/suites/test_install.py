"""`gpuslice install` and `uninstall` on files. The editors' unit tests cover the contents, and engines/ the daemons."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from harness import BIN

DAEMON_JSON = "etc/docker/daemon.json"
ENGINES = {
    "docker": (DAEMON_JSON, "systemctl reload docker"),
    "containerd": ("etc/containerd/config.toml", "systemctl restart containerd"),
    "k3s": ("var/lib/rancher/k3s/agent/etc/containerd/config.toml.tmpl", "systemctl restart k3s"),
    "rke2": ("var/lib/rancher/rke2/agent/etc/containerd/config.toml.tmpl", "systemctl restart rke2-server"),
    "podman": ("usr/share/containers/oci/hooks.d/gpuslice.json", "podman run"),
    "cri-o": ("etc/crio/crio.conf.d/99-gpuslice.conf", "systemctl restart crio"),
}


def gpuslice(*args, check=True):
    env = {name: value for name, value in os.environ.items() if name != "GPUSLICE_CONFIG"}
    result = subprocess.run([BIN / "gpuslice", *args], env=env, capture_output=True, text=True, check=False)
    assert not check or result.returncode == 0, result.stderr
    return result


class Root:
    """A host's files, in a folder."""

    def __init__(self, path):
        self.path = path
        for name in ("gpuslice-runtime", "gpuslice-hook"):
            self.write(f"usr/bin/{name}", "").chmod(0o755)

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def install(self, *args, check=True):
        return gpuslice("install", "--root", self.path, "--bin-dir", "/usr/bin", *args, check=check)

    def uninstall(self, *args):
        return gpuslice("uninstall", "--root", self.path, *args)

    def files(self):
        files = (file for file in self.path.rglob("*") if file.is_file())
        return {str(file.relative_to(self.path)): (file.stat().st_ino, file.read_bytes()) for file in files}


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path)


@pytest.mark.parametrize("engine", ENGINES)
def test_install_says_what_comes_next_and_changes_nothing_the_second_time(root, engine):
    config, next_step = ENGINES[engine]
    assert next_step in root.install(engine).stdout
    assert "/usr/bin/gpuslice-" in (root.path / config).read_text()
    files = root.files()
    assert "Nothing to change" in root.install(engine).stdout
    assert root.files() == files

    root.uninstall(engine)
    assert b"gpuslice" not in root.files().get(config, (0, b""))[1]


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
def test_a_dry_run_writes_nothing_and_prints_the_diff_that_install_makes(root, tmp_path_factory):
    config = root.write(DAEMON_JSON, '{\n  "debug": true\n}')
    copy = Path(shutil.copy(config, tmp_path_factory.mktemp("copy")))
    files = root.files()
    diff = root.install("docker", "--dry-run").stdout
    assert root.files() == files
    root.install("docker")
    subprocess.run(["patch", copy], input=diff, text=True, check=True)
    assert copy.read_text() == config.read_text()


def test_a_dry_run_can_say_by_its_status_whether_anything_would_change(root):
    def status():
        return root.install("docker", "--dry-run", "--exit-code", check=False).returncode

    assert status() == 3
    root.install("docker")
    assert status() == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_a_later_install_keeps_the_engines_own_config_until_another_is_named(root, engine):
    root.write("srv/my config.toml", "")
    root.install(engine, "--config", "/srv/my config.toml")

    assert "Nothing to change" in root.install(engine).stdout
    assert "Nothing to change" not in root.install(engine, "--config", "/etc/gpuslice/config.toml").stdout


def test_what_could_not_run_is_mended_or_refused(root):
    config = root.write("srv/config.toml", "")
    root.install("docker", "--config", "/srv/config.toml")
    (launcher := root.path / "etc/docker/gpuslice-runtime.sh").chmod(0o644)
    root.install("docker")
    assert os.access(launcher, os.X_OK)

    for setting in ("preload = ['/absent']", "runtime = '/absent'"):
        config.write_text(setting)
        assert "/absent" in root.install("docker", check=False).stderr
    (root.path / "usr/bin/gpuslice-hook").chmod(0o644)
    assert "no executable /usr/bin/gpuslice-hook" in root.install("docker", check=False).stderr


def test_each_backup_is_kept_and_is_as_private_as_the_config(root):
    config = root.write(DAEMON_JSON, '{"debug": true}')
    config.chmod(0o640)
    root.install("docker")
    installed = config.read_text()
    root.uninstall("docker")
    backups = sorted(config.parent.glob("daemon.json.gpuslice-backup-*"))
    assert [backup.read_text() for backup in backups] == ['{"debug": true}', installed]
    assert {file.stat().st_mode & 0o777 for file in config.parent.iterdir()} == {0o640}


def test_a_reader_that_has_the_config_open_never_sees_a_part(root):
    with root.write(DAEMON_JSON, "{}").open() as reader:
        root.install("docker")
        assert reader.read() == "{}"


def test_no_backup_lands_in_a_folder_whose_every_file_is_read(root):
    root.install("cri-o")
    root.uninstall("cri-o")
    assert list((root.path / "etc/crio/crio.conf.d").iterdir()) == []


def test_a_linked_config_stays_a_link_and_is_followed_inside_the_root(root):
    managed = root.write("srv/managed.json", "{}")
    link = root.write(DAEMON_JSON, "")
    link.unlink()
    link.symlink_to("/srv/managed.json")
    root.install("docker")
    assert link.is_symlink()
    assert "gpuslice" in json.loads(managed.read_text())["runtimes"]


def test_an_absolute_import_is_the_hosts_path(root):
    root.write("etc/containerd/config.toml", 'version = 2\nimports = ["/etc/containerd/conf.d/*.toml"]\n')
    imported = root.write("etc/containerd/conf.d/cri.toml", '[plugins."io.containerd.grpc.v1.cri"]\n')
    root.install("containerd")
    assert "runtimes.gpuslice" in imported.read_text()


@pytest.mark.parametrize(
    ("engine", "text", "cause"),
    [
        ("docker", '{\n"debug": tru\n}', "expected ident"),
        ("containerd", "version = 2\nversion = 3\n", "duplicate key"),
        ("k3s", "\n{{ if .X\n", "never closed"),
        ("rke2", "\n{{ if .X\n", "never closed"),
        ("podman", '{\n"version" "1"}', "expected `:`"),
        ("cri-o", "\n[crio\n", "unclosed table"),
    ],
)
def test_a_config_that_cannot_be_parsed_is_left_with_the_line_and_the_cause(root, engine, text, cause):
    config, _ = ENGINES[engine]
    root.write(config, text)
    files = root.files()
    result = root.install(engine, check=False)
    assert result.returncode == 1
    assert f"/{config}, line 2: " in result.stderr and cause in result.stderr
    assert root.files() == files


def test_an_engine_is_not_pointed_at_what_is_missing_or_broken(root):
    root.write("srv/gpuslice.toml", "state_dri = 'x'")
    assert "state_dri" in root.install("docker", "--config", "/srv/gpuslice.toml", check=False).stderr
    assert "no config file /srv/none" in root.install("docker", "--config", "/srv/none", check=False).stderr
    (root.path / "usr/bin/gpuslice-hook").unlink()
    assert "--bin-dir" in root.install("docker", check=False).stderr
    assert not (root.path / DAEMON_JSON).exists()


RKE2 = "var/lib/rancher/rke2/agent/etc/containerd"
K3S = "var/lib/rancher/k3s/agent/etc/containerd"
K0S = "etc/k0s/containerd.toml"
K0S_DROP_IN = "etc/k0s/containerd.d/gpuslice.toml"


def refusal(root, *args):
    files = root.files()
    result = root.install(*args, check=False)
    assert (result.returncode, root.files()) == (1, files)
    return result.stderr


@pytest.mark.parametrize(
    ("file", "text", "args"),
    [
        (f"{RKE2}/config.toml", "version = 3\n", ["containerd"]),
        (f"{RKE2}/config.toml", "version = 3\n", ["k3s"]),
        (f"{RKE2}/config.toml", "version = 2\n", ["containerd", f"--engine-config=/{RKE2}/config.toml"]),
        (f"{K3S}/config.toml", "version = 2\n", ["containerd"]),
        (f"{K3S}/config.toml", "version = 2\n", ["rke2"]),
        ("c.toml", "# File generated by k3s. DO NOT EDIT.\nversion = 3\n", ["containerd", "--engine-config=/c.toml"]),
        (K0S, "# k0s_managed=true\nversion = 2\n", ["containerd"]),
        (K0S, "\n# k0s_managed=true\nversion = 3\n", ["containerd", f"--engine-config=/{K0S}"]),
        (K0S, "version = 3\n", ["containerd"]),
    ],
)
def test_a_file_that_a_distribution_ignores_or_overwrites_is_refused_with_a_command_that_works(root, file, text, args):
    root.write(file, text)
    command = refusal(root, *args).split("`")[1].split()
    assert command[:2] == ["gpuslice", "install"] and "Wrote" in root.install(*command[2:]).stdout


def test_the_hosts_own_containerd_beside_a_distribution_can_be_named(root):
    root.write(f"{RKE2}/config.toml", "version = 3\n")
    assert "Wrote" in root.install("containerd", "--engine-config=/etc/containerd/config.toml").stdout


@pytest.mark.parametrize(("version", "plugin"), [(2, "io.containerd.grpc.v1.cri"), (3, "io.containerd.cri.v1.runtime")])
def test_a_drop_in_for_k0s_has_the_version_of_k0s_and_keeps_the_package_installed(root, version, plugin):
    root.write(K0S, f"# k0s_managed=true\nversion = {version}\n")
    root.install("containerd", f"--engine-config=/{K0S_DROP_IN}")
    written = tomllib.loads((root.path / K0S_DROP_IN).read_text())
    assert written["version"] == version and "gpuslice" in written["plugins"][plugin]["containerd"]["runtimes"]
    assert "Nothing to change" in root.install("containerd", f"--engine-config=/{K0S_DROP_IN}").stdout
    assert K0S_DROP_IN in gpuslice("check-removal", "--bin-dir=/usr/bin", "--root", root.path, check=False).stderr


@pytest.mark.parametrize("engine", ["k3s", "rke2"])
@pytest.mark.parametrize("setting", ["data-dir: /srv/data # big\n", "\ufeff---\r\n'data-dir': \"/srv/data/\"\r\n"])
def test_the_template_goes_below_the_last_data_dir(root, engine, setting):
    root.write(f"etc/rancher/{engine}/config.yaml", "data-dir: /old\nnode-label:\n  - data-dir=x\n")
    root.write(f"etc/rancher/{engine}/config.yaml.d/50-disk.yaml", setting)
    rendered = root.write("srv/data/agent/etc/containerd/config.toml", "version = 3\n")
    root.install(engine)
    assert "runtimes.gpuslice" in rendered.with_name("config-v3.toml.tmpl").read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.toml.tmpl", '[plugins.opt]\npath = "{{ .NodeConfig.Containerd.Opt }}"\n[plugins.cri]\n'),
        ("config.toml.tmpl", "# version = 2\nversion = 1\n"),
        ("config.toml", "[plugins.cri]\n"),
    ],
)
def test_a_template_that_gives_config_version_1_is_refused(root, name, text):
    root.write(f"{RKE2}/{name}", text)
    assert f"{name} is in config version 1" in refusal(root, "rke2")


@pytest.mark.parametrize(("version", "plugin"), [(2, "grpc.v1.cri"), (3, "cri.v1.runtime")])
def test_a_whole_template_gets_the_handler_in_the_version_that_it_states(root, version, plugin):
    template = root.write(f"{RKE2}/config.toml.tmpl", f"{{{{- /* ours */ -}}}}\nversion={version} # new\n")
    root.install("rke2")
    assert f'{plugin}".containerd.runtimes.gpuslice]' in template.read_text()


@pytest.mark.parametrize("name", ["config.toml.tmpl", "mine.tmpl"])
def test_a_template_that_would_not_be_read_is_refused(root, name):
    root.write(f"{K3S}/config-v3.toml.tmpl", '{{ template "base" . }}\n')
    assert "would not read" in refusal(root, "k3s", f"--engine-config=/{K3S}/{name}")


def test_a_version_in_quotes_is_refused_in_an_import_and_in_k0ss_config(root):
    root.write("etc/containerd/config.toml", 'version = 3\nimports = ["more.toml"]\n')
    root.write("etc/containerd/more.toml", '\nversion = "2"\n')
    assert "more.toml, line 2: version" in refusal(root, "containerd")
    root.write(K0S, '# k0s_managed=true\nversion = "3"\n')
    assert "containerd.toml, line 2: version" in refusal(root, "containerd", f"--engine-config=/{K0S_DROP_IN}")
