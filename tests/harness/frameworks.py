"""The commands that start the tenants in `tests/frameworks`."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# PyTorch's, with their values of `PYTORCH_CUDA_ALLOC_CONF`.
ALLOCATORS = {
    "native": "backend:native",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}


def missing(*packages: str) -> list[str]:
    return [package for package in packages if find_spec(package) is None]


def tenant(framework: str) -> list[str]:
    return [sys.executable, str(Path(__file__).parents[1] / "frameworks" / f"on_{framework}.py")]


def require(framework: str, *also_needed: str) -> list[str]:
    """A tenant's command, for a test that is skipped where it could not run."""
    if absent := missing(framework, *also_needed):
        pytest.skip(f"needs the Python packages {absent}")
    return tenant(framework)
