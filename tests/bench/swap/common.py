"""What the cases of swap have in common."""

import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import quantiles

from bench.results import Row
from bench.stage import Case, Skipped, Stage
from harness import REAL, GiB, frameworks
from harness.borrowing import SIM_OPTIONS, Lender

# For a tenant's first answer, while many import PyTorch at once.
IMPORT_SECONDS = 50
# Of each piece of evidence, so much of the end is printed.
EXCERPT = 1500


def case(name: str, measure: Callable[[Stage, Lender], Iterator[Row]], timeout: int) -> Case:
    """It adds the evidence to OUT/swap.log, and after a failure prints the end of each piece."""

    def with_lender(stage: Stage) -> Iterator[Row]:
        # On a host it is under /run. On ext4, each record that is replaced by a rename would be written out.
        stage.machine.state.mkdir(exist_ok=True)
        stage.machine.call(["mount", "-t", "tmpfs", "-o", "mode=755", "gpuslice-bench", stage.machine.state])
        with Lender(stage.machine) as lender:
            try:
                yield from measure(stage, lender)
            except Skipped:
                raise
            except BaseException:
                signal.alarm(0)
                for title, text in _keep_evidence(name, stage, lender).items():
                    print(f"--- {title}\n{text[-EXCERPT:].rstrip()}", flush=True)
                raise
            _keep_evidence(name, stage, lender)

    return Case(f"swap/{name}", with_lender, timeout, sim_options=SIM_OPTIONS)


def _keep_evidence(name: str, stage: Stage, lender: Lender) -> dict[str, str]:
    evidence = lender.evidence()
    with (stage.out / "swap.log").open("a") as log:
        log.writelines(f"--- swap/{name}: {title}\n{text[-200_000:].rstrip()}\n" for title, text in evidence.items())
    return evidence


def require(*packages: str, host_gib: int = 0) -> None:
    if not REAL:
        raise Skipped("frameworks need a real GPU")
    if missing := frameworks.missing(*packages):
        raise Skipped(f"needs the Python packages {missing}")
    available = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    if available < host_gib * GiB:
        raise Skipped(f"needs {host_gib} GiB of the host's memory, and {available // GiB} are available")


def p99(samples: Sequence[float]) -> float:
    return quantiles(samples, n=100, method="inclusive")[98]


def none_wrong(what: str, wrong: int, checked: int) -> Row:
    return Row(what, "", wrong, target="none", met=wrong == 0, more={"of": checked})
