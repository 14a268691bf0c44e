"""The manual's commands, as its pages have them, against a real Docker."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from contextlib import suppress
from pathlib import Path, PurePosixPath

import pytest

from harness.common import BIN, eventually
from harness.engines import Docker, Host, Image, images, tools
from harness.terminal import Terminal

DOCS = tools.CHECKOUT / "docs"
# Commands that change nothing, and whose output comes right once the containers have caught up.
WATCHING = ("docker logs", "docker exec small nvidia-smi", "sudo gpuslice gpus", "sudo gpuslice ps")
# What differs from run to run, in this order: UUIDs, IDs, PIDs, in `top` the histories and the refusals, and times.
VARYING = (r"GPU-[0-9a-f-]+", r"\b[0-9a-f]{12,64}\b", r"\b\d+:\d+\b", "[▁-█]+", r"(?<= 100) +\d+", r"\b[\d.]+m?s\b")

pytestmark = pytest.mark.skipif(not DOCS.exists(), reason="needs the whole checkout")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def steps(page):
    """Each command of the page's `console` blocks, with the output that the page shows for it."""
    return re.findall(
        r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*?)(?=\$ |\Z)", "".join(blocks(page, "console")), re.MULTILINE
    )


def shows(output, expected):
    """Whether each line that the page shows was printed. On the page, `…` stands for anything."""

    def lines(text):
        return [" ".join(line.split()) for line in re.sub("|".join(VARYING), "*", text).splitlines()]

    patterns = (".*".join(map(re.escape, line.split("…"))) for line in lines(expected) if line)
    return all(any(re.fullmatch(pattern, line) for line in lines(output)) for pattern in patterns)


def python_image():
    """Stands in for `python:3-slim`: this host's Python, with as much of its library as `ctypes` and `signal` need."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    extensions = [*library.glob("lib-dynload/_ctypes.*"), *library.glob("lib-dynload/_struct.*")]
    linked = subprocess.run(["ldd", python, *extensions], capture_output=True, text=True, check=True).stdout
    files = [python, *extensions, *map(Path, re.findall(r"(/\S+) \(0x", linked))]
    files += [
        file
        for pattern in ("*.py", "collections/*.py", "ctypes/*.py", "encodings/*.py")
        for file in library.glob(pattern)
    ]
    copies = {str(file)[1:]: file for file in files}
    return Image("python", {**images.workload(), **copies, "bin/python": PurePosixPath(python)})


class Reader:
    """Somebody at a shell in a built checkout, on a host with Docker and no gpuslice."""

    def __init__(self, host):
        self.host = host
        self.docker = Docker(host, set_up=False)
        self.docker.cli("tag", self.docker.load(python_image()), "python:3-slim")
        self.folder = host.folder / "checkout"
        (self.folder / "target").mkdir(parents=True)
        (self.folder / "target/release").symlink_to(BIN)
        (self.folder / "leak.py").write_text(*blocks("getting-started.md", "python"))
        (self.folder / "model.py").write_text(*blocks("guides/many-models.md", "python"))
        path = f"{tools.debian('docker')}/usr/bin:/usr/local/bin:{os.environ['PATH']}"
        self.env = {"PATH": path, "DOCKER_HOST": self.docker.address}

    def shell(self, command):
        # The test is root already, and the real sudo would drop `env`.
        return ["bash", "-c", f'sudo() {{ "$@"; }}; cd {self.folder}; exec 2>&1; {command}']

    def follow(self, command, expected):
        print(f"$ {command}")
        if command == "sudo systemctl reload docker":
            self.docker.reload()
        elif command == "sudo gpuslice top":
            terminal = Terminal(self.host.machine, self.host.enter(self.shell(command), self.env), 110, 20)
            self.wait_for(terminal.screen, expected)
            terminal.press("q")
            terminal.wait_for("status 0")
        elif command.startswith(WATCHING):
            self.wait_for(lambda: self.host.call(self.shell(command), self.env).stdout, expected)
        else:
            result = self.host.call(self.shell(command), self.env, check=False)
            print(result.stdout)
            assert (result.returncode != 0) == ("Error" in expected)
            assert shows(result.stdout, expected)

    def wait_for(self, read, expected):
        with suppress(TimeoutError):
            eventually(lambda: shows(read(), expected), "the output is the page's")
        print(output := read())
        assert shows(output, expected)


@pytest.fixture
def reader(new_machine, request):
    machine = new_machine(*getattr(request, "param", ()))
    for program in ("apt-get", "unshare", "nsenter", "ip", "tmux"):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    with Host(machine, private=["/usr/local/bin"]) as host:
        yield Reader(host)


def test_getting_started_prints_what_the_page_shows(reader):
    walk = steps("getting-started.md")
    assert len(walk) == (DOCS / "getting-started.md").read_text().count("\n$ ")
    for command, expected in walk:
        reader.follow(command, expected)


@pytest.mark.simulated("the guide's sizes are for a small card")
@pytest.mark.parametrize("reader", [["--cards", "1536Mi"]], indirect=True, ids=["small card"])
def test_the_guide_to_many_models_prints_what_the_page_shows(reader):
    page, machine = "guides/many-models.md", reader.host.machine
    reader.host.gpuslice("install", "docker")
    reader.docker.reload()
    reader.env |= {"PATH": f"{BIN}:{reader.env['PATH']}", "GPUSLICE_CONFIG": str(machine.config)}
    walk = steps(page)
    assert len(walk) == (DOCS / page).read_text().count("\n$ ")
    for command, expected in walk:
        reader.follow(command, expected)

    machine.configure(**tomllib.loads(*blocks(page, "toml")))
    reader.follow("docker run --rm --runtime gpuslice -e GPUSLICE_MEMORY=1g python:3-slim python -V", "")
    reader.follow("sudo gpuslice events", "… placed …: 1 GiB (0 B reserved) on GPU 0")


def test_the_guides_compose_file_gives_each_replica_a_slice(reader):
    host, docker = reader.host, reader.docker
    host.gpuslice("install", "docker")
    docker.reload()
    (reader.folder / "compose.yaml").write_text(*blocks("guides/docker.md", "yaml"))
    # The test's Docker makes no networks.
    (reader.folder / "compose.override.yaml").write_text("services: {worker: {network_mode: none}}\n")

    def held():
        gpus = [gpu for each in host.json("ps") for gpu in each["gpus"] if gpu["refusals"]]
        return [(gpu["memory_limit_bytes"], gpu["compute_limit_percent"]) for gpu in gpus]

    reader.follow(f"{tools.compose()} up --detach", "")
    eventually(lambda: held() == [(4 << 30, 25)] * 2, "both replicas are held at their limits")
    reader.follow(f"{tools.compose()} down --timeout 0", "")
    assert host.reserved() == 0
