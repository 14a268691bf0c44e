"""`gpuslice doctor` on a sound host, and on hosts with one fault each."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness import BIN, eventually


def examine(machine, engine="docker", program=(BIN / "gpuslice",)):
    """The findings by check. Only the test's own engine config is read, so the host's engines do not matter."""
    config = machine.folder / f"{engine}.conf"
    if not config.exists():
        machine.gpuslice("install", engine, "--engine-config", config)
    command = [*program, "doctor", "--json", "--engine", engine, "--engine-config", config]
    result = machine.call(command, check=False)
    findings = json.loads(result.stdout)
    assert result.returncode == any(finding["status"] == "fault" for finding in findings)
    return findings


def assert_nothing_is_left(machine):
    assert machine.json("ps") == []
    eventually(lambda: not machine.daemons(), "the daemon has ended")
    assert str(machine.state) not in Path("/proc/self/mounts").read_text()


def only_fault(findings, check):
    (fault,) = (finding for finding in findings if finding["status"] == "fault")
    assert fault["check"] == check, fault
    return fault


def test_a_sound_host_passes_with_a_container_that_is_refused_past_its_limit_and_one_that_swaps(machine):
    machine.env |= {"GPUSLICE_CONFIG": os.path.relpath(machine.config), "CUDA_VISIBLE_DEVICES": ""}
    findings = examine(machine)
    assert {finding["status"] for finding in findings} == {"ok"}, findings
    assert {"driver", "devices", "runtime", "docker"} < {finding["check"] for finding in findings}
    container, swap = findings[-2:]
    assert container["check"] == "container" and "refused" in container["detail"]
    assert swap["check"] == "swap" and "whole" in swap["detail"]
    assert_nothing_is_left(machine)
    kinds = [event["kind"] for event in machine.json_lines("events") if event["id"].startswith("doctor-")]
    assert "swapped_out" in kinds and kinds[-1] == "released"


@pytest.mark.simulated("it needs other drivers, and a host with one card")
@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        (["--driver-version", "535.183.01"], {}, "swap is not available: driver 535.183.01"),
        ([], {"placement": {"overcommit": 2}}, "swap is not available: with overcommit"),
        ([], {"swap": {"max": 0}}, "swap is not available: this host has no swap space"),
        ([], {"swap": {"max": "256Mi"}}, "not tried: it needs 1 GiB of swap space"),
        ([], {"max_request": {"memory": "576Mi"}}, "not tried: max_request"),
    ],
)
def test_a_host_that_cannot_swap_passes_and_is_told_why(new_machine, options, settings, words):
    machine = new_machine(*options)
    machine.configure(**settings)
    *others, swap = examine(machine)
    assert {finding["status"] for finding in others} == {"ok"}, others
    assert swap["status"] == "skipped" and words in swap["detail"]


@pytest.mark.simulated("it needs a faulty driver")
def test_a_borrower_that_cannot_leave_the_card_is_a_warning_with_the_limiters_reason(new_machine):
    machine = new_machine("--bad-copies")
    swap = examine(machine)[-1]
    assert swap["status"] == "warning" and "did not leave" in swap["detail"] and "came back changed" in swap["detail"]
    assert_nothing_is_left(machine)


@pytest.mark.simulated("it needs cards that one small borrower fills")
@pytest.mark.parametrize(("cards", "status"), [("1280Mi", "skipped"), ("1280Mi,4Gi", "ok")])
def test_no_tenant_is_swapped_out_for_its_containers(new_machine, cards, status):
    machine = new_machine("--cards", cards)
    tenant = machine.run(memory="1Gi", reserve=0, devices=0).with_context()
    assert [finding["status"] for finding in examine(machine)[-2:]] == [status] * 2
    assert machine.slice(tenant.id)["swap"]["swap_outs"] == 0


def test_one_that_is_killed_beside_its_borrower_leaves_nothing(machine):
    command = [BIN / "gpuslice", "doctor", "--engine=docker", "--engine-config", machine.folder / "none"]
    doctor = machine.start(command).process
    eventually(lambda: any(event["id"].startswith("doctor-") for event in machine.json_lines("events")), "it borrows")
    doctor.kill()
    eventually(lambda: machine.json("ps") == [], "the borrower has ended")
    assert_nothing_is_left(machine)


@pytest.mark.simulated("it needs a faulty driver")
@pytest.mark.parametrize(
    ("options", "check", "cure"),
    [
        (["--nvml", "missing"], "driver", "install the driver"),
        (["--driver-version", "470.10"], "driver", "allow_unchecked_driver"),
        (["--no-uvm"], "devices", "nvidia-modprobe"),
        (["--mig", "0", "--mig", "1"], "gpu", "MIG"),
    ],
)
def test_a_fault_of_the_driver_comes_with_its_cure(new_machine, options, check, cure):
    findings = examine(new_machine(*options))
    assert cure in only_fault(findings, check)["cure"]
    assert findings[-1]["status"] == "skipped"


@pytest.mark.simulated("it needs a host with one card")
def test_a_full_card_is_named_as_such(new_machine):
    machine = new_machine("--cards", "16Gi")
    machine.bundle(memory="100%").start()
    assert "has room" in only_fault(examine(machine), "container")["cure"]


def test_a_missing_next_runtime_comes_with_its_cure(machine):
    machine.gpuslice("install", "docker", "--engine-config", machine.folder / "docker.conf")
    machine.configure(runtime="/no/such/runc")
    faults = [finding for finding in examine(machine) if finding["status"] == "fault"]
    assert faults[0]["check"] == "runtime" and "/no/such/runc" in faults[0]["detail"] and faults[0]["cure"]


def test_a_broken_config_is_named_with_its_line(machine):
    machine.config.write_text("\nstate_dri = 'x'\n")
    result = machine.gpuslice("doctor", "--engine=docker", "--engine-config", machine.folder / "none", check=False)
    assert result.returncode == 1
    fault, cure = result.stdout.splitlines()[:2]
    assert fault.split()[:2] == ["FAULT", "config"] and "line 2" in fault and "cure: " in cure


@pytest.mark.parametrize(
    ("default", "most", "words"),
    [
        ({"memory": "8Gi"}, {"memory": "4Gi"}, "default_request is refused: memory=8Gi"),
        ({"compute": 80}, {"compute": 50}, "default_request is refused: compute=80"),
        ({"priority": "high"}, {"priority": "normal"}, "default_request is refused: priority=high"),
        ({"memory": "9Ti"}, {}, "default_request is refused: memory=9Ti"),
        ({"memory": "8Gi", "reserve": "4Gi"}, {"reserve": "1Gi"}, "default_request is refused: a reserve of 4 GiB"),
        ({}, {"memory": "100Mi"}, "no request fits max_request"),
    ],
)
def test_a_default_request_that_would_be_refused_is_a_fault(machine, default, most, words):
    machine.configure(default_request=default, max_request=most)
    assert words in only_fault(examine(machine), "requests")["detail"]


@pytest.mark.parametrize(
    "most", [{"compute": 50}, {"reserve": 0}, {"memory": "768Mi", "weight": 50, "priority": "low", "count": 1}]
)
def test_a_valid_max_request_passes_with_a_container_that_keeps_to_it(machine, most):
    machine.configure(max_request=most)
    findings = examine(machine)
    assert {finding["status"] for finding in findings} == {"ok"}, findings


def test_a_missing_capability_is_explained(machine):
    findings = examine(machine, program=["setpriv", "--bounding-set=-sys_admin", BIN / "gpuslice"])
    assert "CAP_SYS_ADMIN (to mount" in only_fault(findings, "privileges")["detail"]


def test_an_executable_that_was_copied_alone_is_noticed(machine):
    alone = shutil.copy(BIN / "gpuslice", machine.folder)
    assert "gpuslice-runtime" in only_fault(examine(machine, program=[alone]), "executables")["detail"]


@pytest.mark.parametrize("text", ["{}", '{"runtimes": {"gpuslice": {"path": "/moved/gpuslice-runtime"}}}'])
def test_the_cure_for_an_engine_that_cannot_reach_gpuslice_works(machine, text):
    (machine.folder / "docker.conf").write_text(text)
    command, reload = only_fault(examine(machine), "docker")["cure"].split(", then ")
    assert reload == "systemctl reload docker"
    machine.gpuslice(*command.split()[1:])
    assert {finding["status"] for finding in examine(machine)} == {"ok"}


def test_a_handler_that_drops_annotations_is_a_fault(machine):
    config = machine.folder / "containerd.conf"
    machine.gpuslice("install", "containerd", "--engine-config", config)
    config.write_text(config.read_text().replace('pod_annotations = ["gpuslice.dev/*", ', "pod_annotations = ["))
    assert "pod_annotations" in only_fault(examine(machine, engine="containerd"), "containerd")["detail"]


def test_a_hook_that_is_never_run_does_not_pass(machine):
    """A next runtime that drops hooks leaves the container with no limiter."""
    runtime = machine.folder / "no-hooks"
    runtime.write_text(
        '#!/bin/sh\nfor word; do\n  [ ! -f "$word/config.json" ] || sed -i \'s/"hooks"/"none"/\' "$word/config.json"\ndone\n'
        'exec runc "$@"\n'
    )
    runtime.chmod(0o755)
    machine.configure(runtime=runtime)
    assert only_fault(examine(machine), "container")["cure"]
