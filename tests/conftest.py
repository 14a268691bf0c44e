"""The fixtures that every suite gets."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import Machine
from harness.results import Results


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, metavar="FILE", help="add each test's outcome and figures to a JSON file")


def pytest_configure(config: pytest.Config) -> None:
    is_xdist_worker = hasattr(config, "workerinput")
    if (file := config.getoption("results")) and not is_xdist_worker:
        config.pluginmanager.register(Results(file))


@pytest.fixture
def new_machine(request: pytest.FixtureRequest) -> Iterator[Callable[..., Machine]]:
    """Makes machines, from options of `gpuslice-sim new`. All that runs on them ends with the test."""
    if os.geteuid() != 0:
        pytest.skip("needs root, as runc does")
    if not shutil.which("runc"):
        pytest.skip("needs runc in PATH")
    with ExitStack() as stack:

        def new(*options: str) -> Machine:
            # Not under pytest's own folder, which only root may enter: some containers run as other users.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-test-")))
            folder.chmod(0o755)
            whole_card = request.node.get_closest_marker("whole_card") is not None
            return stack.enter_context(Machine(folder, *options, whole_card=whole_card))

        yield new


@pytest.fixture
def machine(new_machine: Callable[..., Machine]) -> Machine:
    return new_machine()
