"""A stand-in for `systemctl` in a host's private namespaces, which knows only gpuslice's unit."""

from pathlib import Path

from harness.common import BIN
from harness.engines.host import Host

_SCRIPT = """#!/bin/sh
case " $* " in
*" show "*) cat /run/stand-in/properties ;;
*" is-enabled "*)
    [ -L /etc/systemd/system/multi-user.target.wants/gpuslice.service ] || { echo disabled; exit 1; }
    echo enabled ;;
*" preset "*) ln -sf /usr/lib/systemd/system/gpuslice.service /etc/systemd/system/multi-user.target.wants/ ;;
*" is-active "*) exit 3 ;;
*" restart "*) echo restart >>/run/stand-in/jobs ;;
*" stop "*) echo stop >>/run/stand-in/jobs ;;
*" start "*)
    echo start >>/run/stand-in/jobs
    setsid sh /run/stand-in/unit </dev/null >/dev/null 2>&1 & ;;
esac
"""


class Systemd:
    def __init__(self, host: Host, booted: bool = True) -> None:
        self._folder = host.path("/run/stand-in")
        self._folder.mkdir()
        (self._folder / "systemctl").write_text(_SCRIPT)
        (self._folder / "systemctl").chmod(0o755)
        (self._folder / "properties").write_text("LoadState=not-found\n")
        for name in ("jobs", "unit"):
            (self._folder / name).touch()
        host.call(["sh", "-ec", 'mount --bind /run/stand-in/systemctl "$(command -v systemctl)"'])
        host.path("/etc/systemd/system/multi-user.target.wants").mkdir(parents=True, exist_ok=True)
        if booted:
            host.path("/run/systemd/system").mkdir(parents=True)

    def add_unit(self, config: Path, works: bool = True) -> None:
        """The unit's environment names `config`."""
        (self._folder / "properties").write_text(f"Environment=GPUSLICE_CONFIG={config}\nLoadState=loaded\n")
        (self._folder / "unit").write_text(f"GPUSLICE_CONFIG={config} exec {BIN}/gpuslice serve" if works else "")

    def jobs(self) -> list[str]:
        """Each start, restart and stop that was asked for."""
        return (self._folder / "jobs").read_text().split()
