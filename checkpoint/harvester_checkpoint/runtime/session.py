"""One process's dealings with its agent: resuming at `state()`, and saving at a safe point."""

import atexit
import mmap
import os
import threading
from types import FrameType, SimpleNamespace

from harvester_checkpoint import control
from harvester_checkpoint.runtime import files, generators, hazards, libraries
from harvester_checkpoint.runtime.aliases import Aliases
from harvester_checkpoint.runtime.definitions import Definitions
from harvester_checkpoint.runtime.emptying import EmptyingGuard
from harvester_checkpoint.runtime.line import Line


class Session:
    def __init__(self, line: Line, caller: FrameType, defaults: SimpleNamespace) -> None:
        self._say, self._memory, self._work = line.say, line.memory, line.brief.work
        self._owner = (os.getpid(), threading.get_ident())
        self._definitions = Definitions(caller)
        self._guard = EmptyingGuard(self._work)
        self._values = defaults
        self._aliases = Aliases(caller, vars(defaults))
        self._first_folder = ""
        self._refusal = ""
        self._passed, self._count_to = 0, line.brief.count_to
        self.is_counting = True
        if self._count_to:
            atexit.register(self._say_count)
        with open(line.flag, "r+b") as flag:
            self.flag = mmap.mmap(flag.fileno(), 1)
        libraries.use(line.brief.libraries)

    def begin(self) -> SimpleNamespace:
        files.flush_all()  # What the top of the script wrote must land before the files are put back.
        if self._say(control.HELLO):
            try:
                self._load()
                files.flush_all()
            except Exception as error:
                self._say(control.UNLOADABLE, f"{type(error).__name__}: {error}")
                os._exit(1)
            self._say(control.RESUMED)
        self._guard.watch()
        return self._values

    def refuse_from_now(self, reason: str) -> None:
        self._refusal = reason

    def pass_safepoint(self) -> None:
        if (os.getpid(), threading.get_ident()) != self._owner:
            return
        if not self._passed:
            self._first_folder = os.getcwd()
            self._guard.reach_first_safepoint()
        self._passed += 1
        self.is_counting = self._passed < self._count_to
        if self._passed == self._count_to:
            self._say_count()
        if not self.flag[0]:
            return
        self.flag[0] = 0
        try:
            self._dump()
        except Exception as error:
            self._say(control.REFUSED, str(error))
        else:
            self._say(control.SAVED)

    def _say_count(self) -> None:
        if os.getpid() == self._owner[0]:
            self._say(control.COUNTED, str(self._passed))

    def _dump(self) -> None:
        from harvester_checkpoint.runtime import pickling

        if self._refusal:
            raise RuntimeError(self._refusal)
        hazards.check(self._first_folder, self._work, os.path.realpath(os.environ.get("TMPDIR", "/tmp")))
        files.flush_all()
        positions = files.writer_positions(self._work)
        surroundings = {
            "aliases": self._aliases.capture(),
            "generators": generators.capture(),
            "positions": positions,
            "emptying": self._guard.capture(positions),
        }
        with open(self._memory, "wb") as file:
            pickling.dump(self._values, surroundings, file, self._definitions, self._work)
        files.flush_all()

    def _load(self) -> None:
        from harvester_checkpoint.runtime import pickling

        opened_by_top = files.open_writers(self._work)
        with open(self._memory, "rb") as file:
            self._values, surroundings = pickling.load(file, self._definitions)
        files.seek_writers(opened_by_top, surroundings["positions"])
        generators.restore(surroundings["generators"])
        self._guard.restore(surroundings["emptying"], files.writer_positions(self._work))
        self._aliases.restore(surroundings["aliases"])
