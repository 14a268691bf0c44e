"""A framework's job under the operator's hands."""

import pytest

from harness import SLACK, GiB, frameworks
from harness.rates import SECOND, now, rate, sleep_until


@pytest.mark.whole_card
@pytest.mark.real("PyTorch needs all of CUDA")
def test_a_running_pytorch_job_gets_more_time_and_memory_with_no_restart(machine, record_property):
    job = machine.run(*frameworks.require("torch"), memory="2Gi", compute=25)
    job.do("prepare", "vector")
    assert not job.can_take(2 * GiB)

    # Three windows: two of 24 periods of the gate, and one with no cap for the full rate.
    start = now()
    at = [start + int(seconds * SECOND) for seconds in (1.5, 4.47, 5.5, 8.47, 9, 10)]
    job.send("work", "vector", at[5])
    sleep_until(at[1])
    machine.gpuslice("update", job.id, "--compute", 75, "--memory", "4Gi")
    sleep_until(at[3])
    machine.gpuslice("update", job.id, "--compute", 100)
    ends = job.receive()["ends"]
    shares = [100 * rate(ends, *window) / rate(ends, at[4], at[5]) for window in (at[0:2], at[2:4])]
    record_property("shares", shares)

    job.take(2 * GiB)
    (process,) = machine.slice(job.id)["processes"]
    by_nvml = {each["pid"]: each["used"] for card in machine.nvml() for each in card["processes"]}
    record_property("ps", process)
    record_property("nvml", by_nvml)

    # libcuda reads the total only once, so the new limit shows in what is free.
    free = job.do("info")["free"]
    assert free == pytest.approx(4 * GiB - process["memory_used_bytes"], abs=SLACK)
    assert process["host_pid"] == job.host_pid(job.do("status")["pid"])
    assert process["memory_used_bytes"] == pytest.approx(by_nvml[process["host_pid"]], abs=SLACK)
    # How close they are to the caps is the benchmark's matter.
    assert shares[1] > 1.5 * shares[0]
