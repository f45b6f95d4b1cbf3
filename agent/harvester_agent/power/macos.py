"""Keeps macOS awake. Sleep comes unannounced there, and at shutdown launchd sends SIGTERM."""

import contextlib
import os
import subprocess


class MacPower:
    def __init__(self) -> None:
        self._caffeinate: subprocess.Popen[bytes] | None = None

    def keep_awake(self, is_wanted: bool) -> None:
        if is_wanted and not self._caffeinate:
            with contextlib.suppress(OSError):  # The next call tries again.
                self._caffeinate = subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
        elif self._caffeinate and not is_wanted:
            self._caffeinate.terminate()
            self._caffeinate.wait()
            self._caffeinate = None

    def delay_sleep(self, is_wanted: bool) -> None:
        pass

    def suspend(self) -> None:
        """Does nothing, since macOS sleeps by its own timer once the last assertion has ended."""

    def close(self) -> None:
        pass
