"""Records the traces that lib-inject/tests/replay.rs replays: record.py WORKLOAD OUT.

It needs an idle GPU, gcc, PyTorch and nvidia-ml-py. After each step it adds the line `figure PROCESS CARD STEP`:
NVML's figure for the process, and for the whole card above its idle level, in bytes.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pynvml

MIB = 1 << 20
BLOCK = 96 * MIB
ROUTES = ("alloc", "pitch", "default-pool", "pool", "vmm", "vmm-released", "array", "mipmap", "graph", "module")
OTHER_ROUTES = ("stack", "pinned", "host-vmm", "context")

# Takes one statement a line and answers as the workload does.
PYTHON = "import sys\nfor line in sys.stdin:\n exec(line); print('{\"error\": 0}', flush=True)"
TRAINING = (
    "import torch, torchvision; model = torchvision.models.resnet18().cuda()",
    "model(torch.randn(32, 3, 224, 224, device='cuda')).sum().backward(); torch.cuda.synchronize()",
    "big = torch.ones(300 << 20, dtype=torch.uint8, device='cuda'); torch.cuda.synchronize()",
    "del big, model; torch.cuda.synchronize(); torch.cuda.empty_cache()",
)


def record(recorder: Path, trace: Path, command: Sequence[str], steps: Sequence[str], **variables: str) -> None:
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(card).used
    trace.write_text(f"# {pynvml.nvmlDeviceGetName(card)}, driver {pynvml.nvmlSystemGetDriverVersion()}\n")
    env = os.environ | variables | {"LD_PRELOAD": str(recorder), "TRACE": str(trace)}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        assert program.stdin and program.stdout
        reply: dict[str, int] = {}
        for step in steps:
            print(step.format_map(reply), file=program.stdin, flush=True)
            answer = json.loads(program.stdout.readline())
            if answer.get("error") != 0:
                sys.exit(f"{trace.name}: {step}: {answer}")
            reply |= answer
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            own = sum(process.usedGpuMemory for process in processes if process.pid == program.pid)
            with trace.open("a") as file:
                print("figure", own, pynvml.nvmlDeviceGetMemoryInfo(card).used - idle, step[:40], file=file)


def main() -> None:
    workload, out = [sys.argv[1]], Path(sys.argv[2]).resolve()
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as folder:
        recorder = Path(folder, "record.so")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", recorder, Path(__file__).with_name("record.c")], check=True)

        takes = [f"take alloc {2 * MIB + 1}", *(f"take {route} {BLOCK}" for route in (*ROUTES, *OTHER_ROUTES))]
        record(recorder, out / "routes.trace", workload, ["context 0", *takes, "info", "free-all", "trim"])
        managed = ["context 0", f"take managed {BLOCK}", "free-all"]
        record(recorder, out / "managed.trace", workload, managed)
        exported = ["context 0", f"take exported {BLOCK}", f"import {{descriptor}} {BLOCK}", "free 1", "free 2"]
        record(recorder, out / "exported.trace", workload, exported)
        for name, setting in (("native", "backend:native"), ("expandable", "expandable_segments:True")):
            python = [sys.executable, "-c", PYTHON]
            record(recorder, out / f"torch-{name}.trace", python, TRAINING, PYTORCH_CUDA_ALLOC_CONF=setting)


if __name__ == "__main__":
    main()
