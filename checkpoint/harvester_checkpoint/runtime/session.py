"""Resumes a job at `harvester.state()`, and saves it at a safe point."""

import atexit
import mmap
import os
import threading
import time
from types import FrameType, SimpleNamespace

from harvester_checkpoint import control, runtime
from harvester_checkpoint.runtime import files, hazards, libraries, random_generators, workers
from harvester_checkpoint.runtime.agent_channel import AgentChannel, CalledOff
from harvester_checkpoint.runtime.aliases import Aliases
from harvester_checkpoint.runtime.definitions import Definitions
from harvester_checkpoint.runtime.emptying import EmptyingGuard
from harvester_checkpoint.runtime.progress import ProgressWatch

_EXTRA_STEPS_MAX = 2
"""A save waits for this many more safe points, to see whether the loop advances an object that is new."""


class Session:
    """The state of the one process and thread that called `harvester.state()`."""

    def __init__(self, channel: AgentChannel, caller: FrameType, defaults: SimpleNamespace) -> None:
        self._channel = channel
        self._say = channel.say
        self._work = channel.config.work
        self._owner = (os.getpid(), threading.get_ident())
        self._definitions = Definitions(caller)
        self._guard = EmptyingGuard(self._work)
        self._values = defaults
        self._aliases = Aliases(caller, vars(defaults))
        self._progress = ProgressWatch(self._work)
        self._extra_steps = 0
        self._first_folder = ""
        self._refusal = ""
        self._passed = 0
        self._count_to = channel.config.count_to
        self.is_counting = True
        if self._count_to:
            atexit.register(self._say_count)
        with open(channel.flag, "r+b") as flag:
            self.flag = mmap.mmap(flag.fileno(), 1)
        libraries.use(channel.config.libraries)

    def begin(self) -> SimpleNamespace:
        files.flush_all()  # What the top of the script wrote must land before the files are put back.
        if self._channel.config.greets and self._say(control.HELLO):
            try:
                self._load()
                files.flush_all()
            except Exception as error:
                self._say(control.UNLOADABLE, f"{type(error).__name__}: {error}")
                os._exit(1)
            self._say(control.RESUMED)
        self._guard.watch()
        self._note_new_objects(is_at_start=True)
        return self._values

    def refuse_from_now(self, reason: str) -> None:
        self._refusal = reason

    def pass_safepoint(self) -> None:
        if (os.getpid(), threading.get_ident()) != self._owner:
            return
        if is_first := not self._passed:
            self._first_folder = os.getcwd()
            self._guard.reach_first_safepoint()
        self._passed += 1
        self.is_counting = self._passed < self._count_to
        if self._passed == self._count_to:
            self._say_count()
        if not self.flag[0]:
            if is_first:
                self._note_new_objects()
            return
        if self._note_new_objects() and self._extra_steps < _EXTRA_STEPS_MAX:
            self._extra_steps += 1
            return
        self._extra_steps = 0
        may_fork = self.flag[0] == control.MAY_FORK
        began = time.monotonic()
        self.flag[0] = 0
        self._say(control.SAVING)
        try:
            word = self._dump(may_fork)
        except (Exception, CalledOff) as error:
            self._say(control.REFUSED, str(error))
        else:
            self._say(word, "", time.monotonic() - began)

    def _note_new_objects(self, *, is_at_start: bool = False) -> bool:
        try:
            return self._progress.note_new(self._values, is_at_start=is_at_start)
        except Exception:  # The job must not fail for our sake. A save looks again, and reports the error.
            return False

    def _say_count(self) -> None:
        if os.getpid() == self._owner[0]:
            self._say(control.COUNTED, str(self._passed))

    def _dump(self, may_fork: bool) -> str:
        runtime.check_python()
        from harvester_checkpoint.runtime import pickling
        from harvester_checkpoint.runtime.image_writer import ImageWriter

        if self._refusal:
            raise RuntimeError(self._refusal)
        workers.await_idle(self._values, self._work)
        streams = files.open_streams()
        temporary = os.path.realpath(os.environ.get("TMPDIR", "/tmp"))
        hazards.check(streams, self._first_folder, self._work, temporary, self._channel.config.home)
        hazards.check_descriptors(streams, self._channel.config.home, self._channel.flag)
        files.flush(streams)
        outside = pickling.Outside(self._aliases.unchanged_variables(), self._progress.advanced(self._values))
        positions = files.writer_positions(streams, self._work)
        surroundings = {
            "aliases": self._aliases.capture(),
            "generators": random_generators.capture(),
            "positions": positions,
            "emptying": self._guard.capture(positions),
        }
        with ImageWriter(self._channel.image_pipe, self._channel.check_save_is_wanted) as image_writer:
            pickling.dump(self._values, surroundings, outside, image_writer, self._definitions, self._work)
            files.flush(streams)
            return image_writer.finish(may_fork=may_fork)

    def _load(self) -> None:
        from harvester_checkpoint.runtime import pickling
        from harvester_checkpoint.runtime.image import Image

        opened_by_top = files.writers_in(files.open_streams(), self._work)
        with Image(self._channel.image) as image:
            self._values, surroundings = pickling.load(image, self._definitions)
        files.seek_writers(opened_by_top, surroundings["positions"])
        random_generators.restore(surroundings["generators"])
        self._guard.restore(
            surroundings["emptying"], files.writer_positions(files.open_streams(), self._work)
        )
        self._aliases.restore(surroundings["aliases"] | surroundings.get("inner aliases", {}))
