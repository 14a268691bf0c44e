"""`gpuslice doctor` on a sound host, and on hosts with one fault each."""

import json
import os
import shutil

import pytest

from harness import BIN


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


def only_fault(findings, check):
    (fault,) = (finding for finding in findings if finding["status"] == "fault")
    assert fault["check"] == check, fault
    return fault


def test_a_sound_host_passes_with_a_container_that_is_refused_past_its_limit(machine):
    machine.env |= {"GPUSLICE_CONFIG": os.path.relpath(machine.config), "CUDA_VISIBLE_DEVICES": ""}
    findings = examine(machine)
    assert {finding["status"] for finding in findings} == {"ok"}, findings
    assert {"driver", "devices", "runtime", "docker"} < {finding["check"] for finding in findings}
    assert findings[-1]["check"] == "container" and "refused" in findings[-1]["detail"]
    assert machine.json("ps") == []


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
        ({}, {"memory": "100Mi"}, "no request fits max_request"),
    ],
)
def test_a_default_request_that_would_be_refused_is_a_fault(machine, default, most, words):
    machine.configure(default_request=default, max_request=most)
    assert words in only_fault(examine(machine), "requests")["detail"]


@pytest.mark.parametrize("most", [{"compute": 50}, {"memory": "768Mi", "weight": 50, "priority": "low", "count": 1}])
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
