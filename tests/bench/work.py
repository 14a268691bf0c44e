"""Keeping tenants busy, and taking their rates."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.stage import Load, Side, Stage
from harness import Session, Workload
from harness.rates import MILLISECOND, SECOND, now, rate

# A capped tenant that has been idle runs free until its credit is spent. The less of the card it gets, the longer.
SETTLE = 1500 * MILLISECOND
PARTLY_BUSY_SETTLE = 5 * SECOND
SIDE_BY_SIDE_SETTLE = 9 * SECOND
PEER_SETTLE = 3 * SECOND
UNCAPPED_SETTLE = 500 * MILLISECOND
# How long a tenant may take over its last batches.
DRAIN_SECONDS = 15


@dataclass(frozen=True)
class Shape:
    name: str
    title: str
    # The command that keeps a tenant busy, all but the time at which to stop.
    command: tuple[object, ...]
    # The Python package that a PyTorch job needs. The workload's own kernels have none.
    package: str = ""


SHORT = Shape("18us", "18 µs kernels", ("work", "kernels", 18_000, 200))
MEDIUM = Shape("1ms", "1 ms kernels", ("work", "kernels", MILLISECOND, 4))
LONG = Shape("40ms", "40 ms kernels", ("work", "kernels", 40 * MILLISECOND, 1))
GRAPH = Shape("graph", "a CUDA graph", ("work", "graph", 100_000, 100))
TINY = Shape("tiny", "requests of 0.4 ms", ("requests", 400_000, 20 * MILLISECOND))
RESNET = Shape("resnet", "ResNet-50 training", ("work", "resnet"), "torchvision")
SMALL_RESNET = Shape("resnet-small", "ResNet-50, small batches", ("work", "resnet-small"), "torchvision")
MATMUL = Shape("matmul", "bf16 matrix products", ("work", "matmul"), "torch")
GPT2 = Shape("gpt2", "GPT-2 decoding", ("work", "gpt2"), "transformers")


def warmed(tenants: Sequence[Workload]) -> Sequence[Workload]:
    """Gives each a context and the kernel, all at once."""
    commands = (("context", 0), ("launch", 0, 1), ("sync",))
    for tenant in tenants:
        for command in commands:
            tenant.send(*command)
    replies = [tenant.receive() for tenant in tenants for _ in commands]
    assert all(reply.get("error") == 0 for reply in replies), replies
    return tenants


def ready(stage: Stage, side: Side, shape: Shape, **request: object) -> Session:
    if shape.package:
        return stage.torch(side, shape.name, shape.package)
    tenant = stage.tenant(side, **request)
    warmed([tenant])
    return tenant


def ends_of(tenant: Workload) -> list[int]:
    reply = tenant.receive(DRAIN_SECONDS)
    assert reply.get("error") == 0, reply
    return list(reply["ends"])


def together(
    stage: Stage, tenants: Sequence[Workload], shape: Shape, settle: int = SETTLE, window: int = 0
) -> tuple[list[float], Load]:
    """Each tenant's rate while all of them work, and the card's load."""
    start = now() + settle
    stop = start + (window or stage.window)
    for tenant in tenants:
        tenant.send(*shape.command, stop)
    load = stage.load(start, stop)
    return [rate(ends_of(tenant), start, stop) for tenant in tenants], load


def rate_alone(stage: Stage, shape: Shape) -> float:
    """With no limiter and no neighbour. It is measured once in a run."""
    if shape.name not in stage.alone:
        tenant = ready(stage, "bare", shape)
        (alone,), load = together(
            stage, [tenant], shape, SETTLE if shape.package else UNCAPPED_SETTLE, stage.window // 2
        )
        stage.alone[shape.name] = alone, load
        print(f"  alone, {shape.title}: {alone:.1f} batches a second", flush=True)
    return stage.alone[shape.name][0]
