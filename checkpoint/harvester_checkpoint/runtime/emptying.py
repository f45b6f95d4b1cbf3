"""Stops a resumed script from emptying a file that it has been filling.

Code between `state()` and the loop runs again after every move, and `open(path, "w")` there would discard
the work so far. Such a file shows itself on the first run: it is emptied before the first safe point, and
not again. A file that the loop rewrites time after time is no danger.
"""

import os
import sys
from typing import Any


class EmptyingGuard:
    def __init__(self, work_folder: str) -> None:
        self._prefix = work_folder + os.sep
        self._at_start = True
        self._resumed = False
        self.emptied_once: set[str] = set()

    def protect(self, paths: set[str]) -> None:
        self._resumed = True
        self.emptied_once = paths

    def watch(self) -> None:
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            opens_afresh = event == "open" and arguments[2] & os.O_TRUNC
            if opens_afresh and not isinstance(arguments[0], int):
                self._emptying(os.path.abspath(os.fsdecode(arguments[0])))

        sys.addaudithook(audit)

    def reach_first_safepoint(self) -> bool:
        """True if it takes one more turn of the loop to tell which files the loop rewrites."""
        self._at_start = False
        return bool(self.emptied_once) and not self._resumed

    def _emptying(self, path: str) -> None:
        if not path.startswith(self._prefix):
            return
        if not self._at_start:
            self.emptied_once.discard(path)
        elif not self._resumed:
            self.emptied_once.add(path)
        elif path in self.emptied_once and os.path.exists(path):
            raise RuntimeError(
                f"this would empty {path.removeprefix(self._prefix)}, which holds what the job wrote before "
                'it moved; open it above harvester.state(), or keep it in the state, or open it with "a"'
            )
