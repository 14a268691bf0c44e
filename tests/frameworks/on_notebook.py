"""A PyTorch tenant that holds some tensors, and now and then runs a cell."""

import torch
from protocol import Reply, Tenant, serve

DEVICE = "cuda"
TENSOR_BYTES = 64 << 20


class Notebook(Tenant):
    def open(self, seed: str, size: str) -> Reply:
        count = int(size) // TENSOR_BYTES
        # No two words of a tensor are alike, nor two tensors of any notebooks.
        self.offsets = [(int(seed) * count + index) * 1009 for index in range(count)]
        self.tensors = [self._pattern() + offset for offset in self.offsets]
        self.cells = 0
        return self.cell()

    def _pattern(self) -> torch.Tensor:
        return torch.arange(TENSOR_BYTES // 4, dtype=torch.int32, device=DEVICE) * 97

    def cell(self) -> Reply:
        """Changes and checks every word of every tensor, and multiplies two matrices."""
        self.cells += 1
        pattern = self._pattern()
        wrong = [
            (tensor.add_(1) != pattern + (offset + self.cells)).any()
            for tensor, offset in zip(self.tensors, self.offsets, strict=True)
        ]
        ones = torch.ones(1024, 1024, device=DEVICE)
        wrong.append((ones @ ones != 1024).any())
        return {"wrong": int(torch.stack(wrong).sum())}


if __name__ == "__main__":
    serve(Notebook())
