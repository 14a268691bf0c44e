"""A PyTorch tenant. It makes no context until a command needs one."""

import contextlib
import importlib
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing
from protocol import Reply, Tenant, serve
from rounds import Round
from torch_rounds import KINDS, repeat_to_the_bit

DEVICE = "cuda"

# One batch of work, queued and not waited for.
Step = Callable[[], torch.Tensor]


def resnet_training(batch: int = 32) -> Step:
    from torchvision.models import resnet50

    torch.manual_seed(0)
    model = resnet50().to(DEVICE)
    images, labels = torch.randn(batch, 3, 224, 224).to(DEVICE), torch.randint(1000, (batch,)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def matrix_products() -> Step:
    left, right, product = (torch.randn(8192, 8192, dtype=torch.bfloat16, device=DEVICE) for _ in range(3))

    def step() -> torch.Tensor:
        for _ in range(3):
            torch.matmul(left, right, out=product)
        return product

    return step


def vector_sums() -> Step:
    """Bound by memory, so its rate does not follow the card's clocks."""
    vector = torch.zeros(64 << 20, device=DEVICE)

    def step() -> torch.Tensor:
        for _ in range(16):
            vector.add_(1)
        return vector

    return step


def gpt2_decoding() -> Step:
    """One token at a time, with random weights. The CPU sets its pace."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).eval().to(DEVICE)
    token, cache, length = 0, None, 0

    def step() -> torch.Tensor:
        nonlocal token, cache, length
        with torch.inference_mode():
            output = model(input_ids=torch.tensor([[token]], device=DEVICE), past_key_values=cache, use_cache=True)
        token, length = int(output.logits[0, -1].argmax()), (length + 1) % 64
        cache = output.past_key_values if length else None
        return output.logits

    return step


JOBS: dict[str, Callable[[], Step]] = {
    "resnet": lambda: resnet_training(batch=96),
    "resnet-small": resnet_training,
    "matmul": matrix_products,
    "vector": vector_sums,
    "gpt2": gpt2_decoding,
}


def add_one(parent: Connection) -> None:
    shared = parent.recv()
    shared.add_(1)
    torch.cuda.synchronize()
    parent.send("added")
    # Keeps the tensor open for as long as the parent lives.
    parent.poll(None)


class TorchTenant(Tenant):
    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[str, Step] = {}

    def allocate(self, size: int) -> object:
        return torch.ones(size, dtype=torch.uint8, device=DEVICE)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.cuda.OutOfMemoryError)

    def new_round(self, kind: str) -> Round:
        repeat_to_the_bit()
        torch.manual_seed(0)
        return KINDS[kind]()

    def free_all(self) -> Reply:
        super().free_all()
        torch.cuda.empty_cache()
        return {}

    def status(self) -> Reply:
        return {"pid": os.getpid()}

    def context(self, _ordinal: str) -> Reply:
        torch.ones(1, device=DEVICE).item()
        return {}

    def info(self) -> Reply:
        free, total = torch.cuda.mem_get_info()
        return {"free": free, "total": total, "property": torch.cuda.get_device_properties(0).total_memory}

    def allocator(self) -> Reply:
        backend = torch.cuda.get_allocator_backend()
        expandable = backend == "native" and any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        return {"allocator": "expandable" if expandable else backend}

    def add_up(self, count: str) -> Reply:
        return {"sum": int(torch.arange(int(count), device=DEVICE).sum())}

    def share(self, size: str) -> Reply:
        """Has a child process add 1 to a tensor of ones, and reports its last element."""
        shared = torch.ones(int(size), dtype=torch.uint8, device=DEVICE)
        torch.cuda.synchronize()
        spawn = torch.multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        spawn.Process(target=add_one, args=(theirs,), daemon=True).start()
        theirs.close()
        ours.send(shared)
        ours.recv()
        self.blocks += [shared, ours]
        return {"element": int(shared[-1])}

    def train(self, steps: str) -> Reply:
        """ResNet-50 from a fixed seed, with the settings that make its losses repeat to the bit."""
        repeat_to_the_bit()
        step = resnet_training(batch=16)
        return {"losses": [step().item() for _ in range(int(steps))]}

    def load(self) -> Reply:
        """Imports ahead of time what the jobs need, which takes seconds."""
        for module in ("torchvision.models", "transformers.models.gpt2.modeling_gpt2"):
            # A job that needs it will say so.
            with contextlib.suppress(Exception):
                importlib.import_module(module)
        return {}

    def prepare(self, job: str) -> Reply:
        """Builds a job and runs it until its kernels are chosen and loaded."""
        self.steps[job] = JOBS[job]()
        for _ in range(5):
            self.steps[job]()
        torch.cuda.synchronize()
        return {"prepared": job}

    def work(self, job: str, until: str) -> Reply:
        """Repeats a prepared job with the next batch always queued, and reports when each batch ended."""
        step = self.steps[job]
        running, queued = torch.cuda.Event(), torch.cuda.Event()
        ends = []
        step()
        running.record()
        while time.monotonic_ns() < int(until):
            step()
            queued.record()
            running.synchronize()
            ends.append(time.monotonic_ns())
            running, queued = queued, running
        running.synchronize()
        return {"ends": ends}


if __name__ == "__main__":
    serve(TorchTenant())
