"""PyTorch's kinds of round. Each keeps what it starts from on the card."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing
from rounds import Round

DEVICE = "cuda"


def repeat_to_the_bit() -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Of their bits, and taken on the card, which so stays busy."""
    return int(torch.stack([tensor.detach().flatten().view(torch.int64).sum() for tensor in tensors]).sum())


def training() -> Round:
    """Two steps of ResNet-18. Now and then it empties its cache, so that swaps also meet allocations and frees."""
    from torchvision.models import resnet18

    with torch.device(DEVICE):
        model, images, labels = resnet18(), torch.randn(32, 3, 128, 128), torch.randint(1000, (32,))
    weights = list(model.parameters())
    start = [weight.detach().clone() for weight in weights]
    numbers = itertools.count(1)

    def one() -> int:
        with torch.no_grad():
            for weight, first in zip(weights, start, strict=True):
                weight.copy_(first)
        optimizer = torch.optim.SGD(weights, lr=0.01, momentum=0.9)
        for _ in range(2):
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        if next(numbers) % 8 == 0:
            torch.cuda.empty_cache()
        return checksum(weights)

    return one


def graph() -> Round:
    # At this gain a small error grows from layer to layer.
    start, weight = torch.randn(2048, 2048, device=DEVICE), torch.randn(2048, 2048, device=DEVICE) / 20

    def layers() -> torch.Tensor:
        state = start
        for _ in range(8):
            state = torch.tanh(state @ weight)
        return state

    # cuBLAS cannot start during a capture.
    layers()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        result = layers()

    def one() -> int:
        result.zero_()
        captured.replay()
        # This also keeps the inputs alive: the graph holds only their addresses.
        return checksum([start, weight, result])

    return one


def _partner(parent: Connection) -> None:
    shared = parent.recv()
    own = torch.arange(len(shared), device=shared.device)
    with contextlib.suppress(EOFError):
        while parent.recv():
            shared.mul_(6364136223846793005).bitwise_xor_(own)
            torch.cuda.synchronize()
            parent.send(True)


def two_processes() -> Round:
    """They take turns on a tensor of 128 MiB that they share, and each has one of its own."""
    own = torch.randint(1 << 62, (16 << 20,), device=DEVICE)
    shared = torch.empty_like(own)
    spawn = torch.multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    spawn.Process(target=_partner, args=(theirs,), daemon=True).start()
    theirs.close()
    ours.send(shared)

    def one() -> int:
        shared.zero_()
        for _ in range(2):
            shared.add_(own)
            torch.cuda.synchronize()
            ours.send(True)
            ours.recv()
        return checksum([shared])

    return one


KINDS: dict[str, Callable[[], Round]] = {"training": training, "graph": graph, "ipc": two_processes}
