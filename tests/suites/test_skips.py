"""In CI a skip fails unless a mark foretold it. Each case is a small suite, run under this project's pytest.ini."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SETTINGS = Path(__file__).parents[1] / "pytest.ini"

UNEXPECTED = {
    "test_body.py": "def test(): pytest.skip('no body')",
    "test_mark.py": "@pytest.mark.skipif(True, reason='no mark')\ndef test(): pass",
    "test_fixture.py": "@pytest.fixture\ndef tool(): pytest.skip('no fixture')\ndef test(tool): pass",
    "test_wide.py": "@pytest.fixture(scope='module')\ndef tool(): pytest.skip('no wide')\ndef test(tool): pass",
    "test_teardown.py": "@pytest.fixture\ndef tool(): yield; pytest.skip('no teardown')\ndef test(tool): pass",
    "test_module.py": "pytest.importorskip('absent', reason='no module')",
    "folder/conftest.py": "pytest.skip('no folder', allow_module_level=True)",
    "test_cases.py": "@pytest.mark.parametrize('case', [])\ndef test(case): pass",
    "test_xfail.py": "@pytest.mark.xfail(reason='no cure')\ndef test(): assert False",
    "test_other.py": "@pytest.mark.may_skip('no target')\ndef test(): pytest.skip('no other')",
    "test_driver.py": "@pytest.mark.simulated('it is')\ndef test(): pytest.skip('no runc')",
}
EXPECTED = {
    "test_real.py": "@pytest.mark.real('it needs CUDA')\ndef test(): pass",
    "test_simulated.py": "@pytest.mark.simulated('it needs two cards')\ndef test(): pass",
    "test_host.py": "@pytest.mark.may_skip('aarch64')\ndef test(): pytest.skip('needs the aarch64 target')",
    "test_able_host.py": "@pytest.mark.may_skip('aarch64')\ndef test(): pass",
}


@pytest.fixture(params=["-n0", "-n2"], ids=["alone", "xdist"])
def run(request, tmp_path):
    def run(files, **variables):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"import pytest\n{text}\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith(("CI", "PYTEST", "GPUSLICE"))}
        options = ["-q", "-c", SETTINGS, "-p", "no:cacheprovider", "--continue-on-collection-errors", request.param]
        command = [sys.executable, "-m", "pytest", *options, f"--rootdir={tmp_path}", tmp_path]
        return subprocess.run(command, env=env | variables, capture_output=True, text=True, check=False)

    return run


def summary(result):
    return result.stdout.splitlines()[-1].rpartition(" in ")[0]


def test_in_ci_a_skip_fails_wherever_it_is_made(run):
    result = run(UNEXPECTED, CI="true")

    assert result.returncode == 1 and "skipped" not in summary(result) and "xfailed" not in summary(result)
    for reason in ("body", "mark", "fixture", "wide", "teardown", "module", "folder", "other", "runc"):
        assert f"this was skipped: no {reason}\n" in result.stdout


@pytest.mark.parametrize("name", ["test_module.py", "test_xfail.py"])
def test_in_ci_one_that_pytest_counts_apart_is_enough_to_fail_the_run(run, name):
    assert run({name: UNEXPECTED[name]} | EXPECTED, CI="true").returncode == 1


@pytest.mark.parametrize(
    ("driver", "reason"), [("simulated", "a real GPU: it needs CUDA"), ("real", "simulated driver: it needs two cards")]
)
def test_in_ci_the_other_drivers_tests_and_those_that_may_skip_are_skipped(run, driver, reason):
    result = run(EXPECTED, CI="true", GPUSLICE_TEST_DRIVER=driver)

    assert (result.returncode, summary(result)) == (0, "2 passed, 2 skipped")
    assert reason in result.stdout and "needs the aarch64 target" in result.stdout


def test_outside_ci_a_skip_passes_and_is_named_with_its_reason(run):
    result = run(UNEXPECTED)

    assert result.returncode == 0, result.stdout
    assert all(f": no {reason}\n" in result.stdout for reason in ("body", "fixture", "module"))
