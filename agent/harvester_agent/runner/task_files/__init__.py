"""Carries out the part of a `TaskSetup` that concerns files: its stdin, its logs and its scratch folder."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property

from msgspec.structs import replace

from harvester.formatting.text import clip, some_of
from harvester.jobs import changes
from harvester.model import LONG_TEXT_MAX, STREAMS, AttemptEnd, EndReason, Stream
from harvester.model.task_setup import TaskSetup
from harvester_agent.runner.staging import Stager
from harvester_agent.runner.task_files import scratch
from harvester_agent.runner.task_files.guest_folder import GuestFolder
from harvester_agent.runner.task_files.log_copy import LogCopy
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store.blobs import join
from harvester_checkpoint.store.manifest import File


class TaskFiles:
    """Serves one task after another in a workspace. No process of a task may run while it is called."""

    def __init__(self, workspace: Workspace, stager: Stager, success_code: int) -> None:
        self._success_code = success_code
        self._failure_code = 2 if success_code == 1 else 1
        self._workspace = workspace
        self._stager = stager
        self._stdin = ""
        self._open_logs = ExitStack()
        self._logs: dict[Stream, LogCopy] = {}

    def begin(self, setup: TaskSetup, *, is_new: bool = True, needs_inputs: bool = True) -> AttemptEnd | None:
        """Gets the files ready, or returns the task's end if they cannot be had.

        A task that resumes is not new, and only some checkpoint methods start it among its inputs again.
        """
        work = GuestFolder(self._workspace.work)
        places = dict(zip(STREAMS, (setup.stdout, "" if setup.joins_streams else setup.stderr), strict=True))
        try:
            self._logs = {
                stream: self._open_logs.enter_context(LogCopy(work, place))
                for stream, place in places.items()
                if place and not os.path.isabs(place)
            }
            for log in self._logs.values() if is_new else ():
                log.start(truncates=not setup.appends)
            self._provide_stdin(setup.stdin)
            if setup.scratch and needs_inputs:
                scratch.fill(setup.scratch, work, GuestFolder(self._workspace.temporary))
        except OSError as error:
            if error.errno not in scratch.ERRORS_OF_THE_TASK:
                raise
            detail = f"it could not start, because of {error.filename}: {error.strerror}"
            return AttemptEnd(EndReason.EXIT, self._failure_code, clip(detail, LONG_TEXT_MAX))
        return None

    def log_of(self, stream: Stream) -> Callable[[bytes], None] | None:
        """Returns the function that adds to the present task's log of a stream, if it has one."""
        return self._logs[stream].write if stream in self._logs else None

    def finish(self, setup: TaskSetup, ending: AttemptEnd) -> AttemptEnd:
        """Moves the task's outputs among the job's files. A task that lacks one has failed."""
        if not (setup.scratch and ending.by.has_result):
            return ending
        has_succeeded = ending.by is EndReason.EXIT and ending.exit_code == self._success_code
        if setup.scratch.only_on_success and not has_succeeded:
            return ending
        workspace = self._workspace
        lost = scratch.collect(setup, GuestFolder(workspace.temporary), GuestFolder(workspace.work))
        if not lost or ending.by is not EndReason.EXIT:
            return ending
        detail = "; ".join(filter(None, (ending.detail, f"outputs are missing: {some_of(lost)}")))
        code = self._failure_code if has_succeeded else ending.exit_code
        return replace(ending, exit_code=code, detail=clip(detail, LONG_TEXT_MAX))

    def close(self) -> None:
        """Closes the present task's logs."""
        self._open_logs.close()
        self._logs = {}

    @cached_property
    def _inputs(self) -> changes.Tree:
        return changes.by_path(self._stager.inputs.entries)

    def _provide_stdin(self, place: str) -> None:
        """This reads the job's inputs and not its folder, since a task that resumes may have changed that."""
        if place == self._stdin:
            return
        entry = self._inputs.get(os.fsencode(place))
        if place and not isinstance(entry, File):
            raise scratch.no_such_file(place)
        with open(self._workspace.stdin, "wb") as file:
            file.writelines(join(entry.blob, self._stager.read) if isinstance(entry, File) else ())
        self._stdin = place
