"""A rootfs with glibc and no driver files of its own works with only what the shim adds."""

import pytest

from harness import GiB


def test_nvidia_smi_runs_and_shows_the_slice(machine, record_property):
    bundle = machine.bundle(memory="2Gi")
    assert not [file for file in bundle.rootfs.rglob("*") if "nvidia" in file.name or "cuda" in file.name]
    bundle.start()

    table = bundle.call("exec", bundle.id, "nvidia-smi").stdout
    record_property("table", table)
    total = bundle.call("exec", bundle.id, "nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader").stdout

    assert "2048MiB" in table.replace(" ", "")
    assert total == "2048 MiB\n"


@pytest.mark.real("the simulated libcuda compiles nothing, and loads no other library of the driver")
def test_ptx_is_compiled_and_runs(machine, record_property):
    bundle = machine.bundle(memory="2Gi")
    bundle.spec["process"]["env"].append("CUDA_CACHE_DISABLE=1")
    tenant = bundle.start().with_context()

    tenant.do("launch", 1000, 1)
    tenant.do("sync")

    record_property("mapped", sorted(set(tenant.do("status")["mapped"])))
    assert tenant.do("info")["total"] == 2 * GiB
    assert tenant.stderr == ""
