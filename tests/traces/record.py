"""Records the traces that lib-inject/tests/replay.rs replays: record.py BIN OUT [TRACE...].

BIN is the kit's folder of executables. It needs an idle GPU, gcc, PyTorch and nvidia-ml-py. After each step it adds
the line `figure PROCESS CARD STEP`: NVML's figure for the process, and for the whole card above its idle level,
in bytes.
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
GRAPHICS = ("context", "info", "fill 1", "fill 4", "fill 4", "free-all")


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
            processes += pynvml.nvmlDeviceGetGraphicsRunningProcesses(card)
            own = max((process.usedGpuMemory for process in processes if process.pid == program.pid), default=0)
            with trace.open("a") as file:
                print("figure", own, pynvml.nvmlDeviceGetMemoryInfo(card).used - idle, step[:40], file=file)


def plans(folder: Path) -> dict[str, tuple[Sequence[str], Sequence[str], dict[str, str]]]:
    """Each trace's command, steps and variables."""
    workload, python = [f"{folder}/gpuslice-workload"], [sys.executable, "-c", PYTHON]
    takes = [f"take alloc {2 * MIB + 1}", *(f"take {route} {BLOCK}" for route in (*ROUTES, *OTHER_ROUTES))]
    exported = ["context 0", f"take exported {BLOCK}", f"import {{descriptor}} {BLOCK}", "free 1", "free 2"]
    return {
        "routes": (workload, ["context 0", *takes, "info", "free-all", "trim"], {}),
        "managed": (workload, ["context 0", f"take managed {BLOCK}", "free-all"], {}),
        "exported": (workload, exported, {}),
        "torch-native": (python, TRAINING, {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}),
        "torch-expandable": (python, TRAINING, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        "vulkan": ([f"{folder}/gpuslice-vulkan"], GRAPHICS, {}),
        "vulkan-compute": ([f"{folder}/gpuslice-vulkan", "compute"], GRAPHICS, {}),
        "egl": ([f"{folder}/gpuslice-egl"], GRAPHICS, {}),
    }


def main() -> None:
    known, out = plans(Path(sys.argv[1])), Path(sys.argv[2]).resolve()
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as folder:
        recorder = Path(folder, "record.so")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", recorder, Path(__file__).with_name("record.c")], check=True)
        for name in sys.argv[3:] or known:
            command, steps, variables = known[name]
            record(recorder, out / f"{name}.trace", command, steps, **variables)


if __name__ == "__main__":
    main()
