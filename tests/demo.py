"""Tenants share a card and swap: the host's own if it has one, and else a simulated one. `make demo` runs this as root.

It uses nothing of the harness, so that it runs on Python 3.8.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

BIN = Path(os.environ.get("GPUSLICE_TEST_BIN") or Path(__file__).resolve().parents[1] / "target/release")
MiB = 1 << 20
SECOND = 10**9
KERNEL_NS = 5_000_000
OUT_OF_MEMORY = 2


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def gpuslice(*args: str) -> None:
    print("$ gpuslice", *args, flush=True)
    subprocess.run([BIN / "gpuslice", *args], check=True)


class Tenant:
    """The test workload in a container with a slice."""

    def __init__(self, cleanup: ExitStack, name: str, *request: str) -> None:
        self.name = name
        args = ["run", "--name", name, "--devices", "0", *request, "--"]
        print("$ gpuslice", *args, "gpuslice-workload", flush=True)
        command = [str(BIN / "gpuslice"), *args, str(BIN / "gpuslice-workload")]
        # It ends when its stdin is closed.
        self._process = cleanup.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        self.do("context", 0)
        # The kernel is loaded now, while the slice has room for it.
        self.do("launch", 0, 1)

    def send(self, *words: object) -> None:
        print(*words, file=self._process.stdin, flush=True)

    def receive(self, expected: int = 0) -> Any:
        assert self._process.stdout
        reply = json.loads(self._process.stdout.readline() or '{"fault": "it has ended"}')
        if reply.get("error") != expected:
            sys.exit(f"demo: {self.name} answered {reply}, where CUDA's code {expected} was expected")
        return reply

    def do(self, *words: object, expected: int = 0) -> Any:
        self.send(*words)
        return self.receive(expected)


def show_shares(tenants: list[Tenant]) -> None:
    """Keeps all of them busy. A cap lets a tenant that was idle run free at first, so the start is not counted."""
    start = time.monotonic_ns() + 2 * SECOND
    stop = start + 3 * SECOND
    for tenant in tenants:
        tenant.send("work", "kernels", KERNEL_NS, 4, stop)
    for tenant in tenants:
        batches = sum(start <= end < stop for end in tenant.receive()["ends"])
        percent = round(100 * batches * 4 * KERNEL_NS / (stop - start))
        print(f"{tenant.name}  {'#' * (percent // 2):.<50} {percent}% of the card's time", flush=True)


def choose_driver(cleanup: ExitStack) -> str:
    os.environ.pop("GPUSLICE_CONFIG", None)
    if shutil.which("nvidia-smi"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
        if listed.stdout.startswith("GPU "):
            return "this host's real GPU"
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-demo-"))
    subprocess.run([str(BIN / "gpuslice-sim"), "new", folder], check=True)
    os.environ["GPUSLICE_CONFIG"] = f"{folder}/config.toml"
    return "the SIMULATED driver, as nvidia-smi finds no GPU here"


def show_limits(cleanup: ExitStack) -> None:
    say("Two containers get slices of one card, and each takes its slice for the whole card")
    small = Tenant(cleanup, "demo-small", "--memory", "1Gi", "--compute", "20")
    large = Tenant(cleanup, "demo-large", "--memory", "2Gi", "--compute", "60")
    for tenant in (small, large):
        info = tenant.do("info")
        print(f"{tenant.name}: cuMemGetInfo says {info['free'] // MiB} MiB free of {info['total'] // MiB} MiB")

    say("One leaks memory, and its neighbour is not disturbed")
    blocks = small.do("fill", "alloc", 128 * MiB, 16, expected=OUT_OF_MEMORY)["blocks"]
    print(f"{small.name}: got {blocks} blocks of 128 MiB, then CUDA_ERROR_OUT_OF_MEMORY")
    large.do("take", "alloc", 1024 * MiB)
    print(f"{large.name}: got 1024 MiB")

    say("Both launch kernels as fast as they can, for five seconds")
    show_shares([small, large])
    gpuslice("ps")

    say("The limits change, with no restart")
    gpuslice("update", large.name, "--compute", "30")
    gpuslice("update", small.name, "--compute", "50", "--memory", "2Gi")
    small.do("take", "alloc", 1024 * MiB)
    print(f"{small.name}: got 1024 MiB more")
    show_shares([small, large])


def first_card() -> Any:
    return json.loads(subprocess.check_output([BIN / "gpuslice", "gpus", "--json"]))[0]


def why_no_swap() -> str:
    card = first_card()
    if card["slices"] or card["memory_free_bytes"] < 3 * 1024 * MiB:
        return "it would reserve most of GPU 0, which others use"
    if card["host_swap_max_bytes"] - card["host_swap_used_bytes"] < 3 * 1024 * MiB:
        return "it needs 3 GiB of swap space"
    borrow = [str(BIN / "gpuslice"), "run", "--devices=0", "--memory=1Gi", "--reserve=0", "--", "true"]
    tried = subprocess.run(borrow, capture_output=True, text=True, check=False)
    return tried.stderr.strip() if tried.returncode else ""


def show_swap(cleanup: ExitStack) -> None:
    if why := why_no_swap():
        say(f"Swap is left out: {why}")
        return
    say("A server is guaranteed all of the card but 1.75 GiB, which is room for one model")
    Tenant(cleanup, "demo-server", "--memory", f"{first_card()['memory_free_bytes'] // MiB - 1792}Mi")

    say("Three models borrow that room, and each is swapped out when the next one needs it")
    models = []
    for number, letter in enumerate("abc", 1):
        model = Tenant(cleanup, f"demo-model-{letter}", "--memory", "1Gi", "--reserve", "0")
        block = model.do("take", "alloc", 448 * MiB)["block"]
        model.do("write", block, number)
        print(f"{model.name}: got 448 MiB, and wrote {number}")
        models.append((model, block, number))

    say("Each is asked in turn, and wakes with its data")
    for model, block, number in models:
        reply = model.do("read", block)
        if reply["byte"] != number:
            sys.exit(f"demo: {model.name} wrote {number} and read {reply['byte']}")
        print(f"{model.name}: read {reply['byte']} after {reply['ns'] // 10**6} ms", flush=True)
    gpuslice("ps")
    gpuslice("gpus")


def demo(cleanup: ExitStack) -> None:
    driver = choose_driver(cleanup)
    say(f"This runs on {driver}")
    gpuslice("gpus")
    for show in (show_limits, show_swap):
        with ExitStack() as tenants:
            show(tenants)
    say(f"That was {driver}")


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("demo: it starts containers, so run it as root")
    try:
        with ExitStack() as stack:
            demo(stack)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
