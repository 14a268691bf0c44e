"""What the black-box suites and the benchmark stand on.

    def test_a_block_past_the_limit_is_refused(machine):
        tenant = machine.run(memory="2Gi").with_context()
        assert tenant.attempt("take", "alloc", 3 * GiB)["error"] == OUT_OF_MEMORY
        assert machine.used() <= 2 * GiB

`GPUSLICE_TEST_DRIVER=real` puts the host's own driver in the place of the simulated one, and `GPUSLICE_TEST_BIN` names
the folder of the executables if it is not `target/release`.
"""

from harness.bundle import Bundle
from harness.common import BIN, OUT_OF_MEMORY, REAL, SLACK, TIMEOUT, UNKNOWN, WORKLOAD, GiB, KiB, MiB, eventually
from harness.machine import Card, Machine
from harness.workload import Session, Workload

__all__ = [
    "BIN",
    "OUT_OF_MEMORY",
    "REAL",
    "SLACK",
    "TIMEOUT",
    "UNKNOWN",
    "WORKLOAD",
    "Bundle",
    "Card",
    "GiB",
    "KiB",
    "Machine",
    "MiB",
    "Session",
    "Workload",
    "eventually",
]
