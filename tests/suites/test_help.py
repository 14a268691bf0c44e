"""Shell completions and manual pages."""

import subprocess

from harness import BIN


def test_bash_completes_commands_and_engines():
    script = subprocess.check_output([BIN / "gpuslice", "completions", "bash"], text=True)
    script += 'COMP_WORDS=(gpuslice install c); COMP_CWORD=2; _gpuslice gpuslice c install; echo "${COMPREPLY[@]}"'
    result = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["containerd", "cri-o", "cdi"]


def test_there_is_a_manual_page_for_each_command(tmp_path):
    subprocess.run([BIN / "gpuslice", "man", tmp_path], check=True)
    assert "gpuslice\\-install(1)" in (tmp_path / "gpuslice.1").read_text()
    assert "dry\\-run" in (tmp_path / "gpuslice-install.1").read_text()
