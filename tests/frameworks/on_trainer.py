"""A PyTorch tenant that trains ResNet-50 so that its weights repeat to the bit."""

import hashlib
import time
from collections.abc import Callable

import torch
from protocol import Reply, Tenant, serve
from torch_rounds import repeat_to_the_bit
from torchvision.models import resnet50

DEVICE = "cuda"
BATCH, SIDE = 64, 224


class Trainer(Tenant):
    def build(self) -> Reply:
        repeat_to_the_bit()
        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.model = resnet50()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001, momentum=0.9)
        self.steps = 0
        return self.train_to("3")

    def _step(self) -> None:
        # New data at each step, so that the weights never settle.
        images = torch.randn(BATCH, 3, SIDE, SIDE, device=DEVICE)
        labels = torch.randint(1000, (BATCH,), device=DEVICE)
        self.optimizer.zero_grad()
        torch.nn.functional.cross_entropy(self.model(images), labels).backward()
        self.optimizer.step()
        self.steps += 1

    def _train(self, goes_on: Callable[[], bool]) -> Reply:
        """Keeps the next step queued, and reports when each but the last ended."""
        running, queued = torch.cuda.Event(), torch.cuda.Event()
        ends = []
        while goes_on():
            self._step()
            queued.record()
            running.synchronize()
            ends.append(time.monotonic_ns())
            running, queued = queued, running
        torch.cuda.synchronize()
        # The first wait was for nothing.
        return {"ends": ends[1:], "steps": self.steps}

    def train_to(self, steps: str) -> Reply:
        return self._train(lambda: self.steps < int(steps))

    def train_until(self, until: str) -> Reply:
        return self._train(lambda: time.monotonic_ns() < int(until))

    def weights(self) -> Reply:
        flat = torch.cat([weight.detach().flatten() for weight in self.model.parameters()])
        assert flat.isfinite().all(), "the training has diverged"
        return {"digest": hashlib.sha256(flat.cpu().numpy()).hexdigest()}


if __name__ == "__main__":
    serve(Trainer())
