"""Writes a stream of a task's output to a file in its folder too.

The agent writes it as it takes the output in, so a checkpoint's log always ends where its output does.
"""

import os
import posixpath
from contextlib import AbstractContextManager
from typing import BinaryIO

from harvester_agent.runner.task_files.guest_folder import GuestFolder
from harvester_agent.runner.task_files.scratch import ERRORS_OF_THE_TASK


class LogCopy(AbstractContextManager["LogCopy"]):
    def __init__(self, folder: GuestFolder, place: str) -> None:
        self._folder = folder
        self._place = place
        self._file: BinaryIO | None = None
        self._is_blocked = False
        """The job has put something other than a file in the log's place."""

    def __enter__(self) -> "LogCopy":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def start(self, *, truncates: bool) -> None:
        """Opens the file. For a task that resumes, `write` does so, once its files have been put back."""
        try:
            self._folder.make_folders(posixpath.dirname(self._place))
            descriptor = self._folder.open(self._place, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        except OSError as error:
            if error.errno not in ERRORS_OF_THE_TASK:
                raise
            self._is_blocked = True  # The output still reaches the user through its stream.
            return
        self._file = open(descriptor, "ab")  # noqa: SIM115
        if truncates:
            self._file.truncate(0)

    def write(self, data: bytes) -> None:
        if not (self._file or self._is_blocked):
            self.start(truncates=False)
        if self._file:
            self._file.write(data)
            self._file.flush()
