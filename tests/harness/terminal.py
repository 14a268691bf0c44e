"""A program in a real terminal: a tmux server of a test's own."""

import shlex
from collections.abc import Sequence

from harness.common import eventually, unique_name
from harness.machine import Machine


class Terminal:
    def __init__(self, machine: Machine, command: Sequence[object], width: int, height: int) -> None:
        """When the command ends, the screen stays, with `status N` on it."""
        self._machine = machine
        self._socket = machine.folder / unique_name()
        script = f"{shlex.join(map(str, command))}; echo status $?; read line"
        self.tmux("new-session", "-d", "-x", width, "-y", height, "sh", "-c", script)
        machine.cleanup.callback(self.tmux, "kill-server", check=False)

    def tmux(self, *words: object, check: bool = True) -> str:
        tmux = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *words]
        return self._machine.call(tmux, {"LC_ALL": "C.UTF-8"}, check).stdout

    def screen(self) -> str:
        return self.tmux("capture-pane", "-p")

    def wait_for(self, *texts: str) -> str:
        """The screen, once it holds each of the texts."""

        def showing() -> str:
            screen = self.screen()
            return screen if all(text in screen for text in texts) else ""

        try:
            return eventually(showing, f"the screen shows {texts}")
        except TimeoutError as error:
            raise TimeoutError(f"{error}; it shows:\n{self.screen()}") from None

    def press(self, *keys: str) -> None:
        self.tmux("send-keys", *keys)

    def resize(self, width: int, height: int) -> None:
        self.tmux("resize-window", "-x", width, "-y", height)

    def variable(self, name: str) -> str:
        """One of tmux's own, such as `alternate_on`."""
        return self.tmux("display-message", "-p", f"#{{{name}}}").strip()
