"""Loads the image in the folder that it is given, and exits without running any of the job's lines.

The job is still alive in the same folders, so this process may not change the job's files.
"""

import os
import sys

from harvester_checkpoint import control
from harvester_checkpoint.frames import clocks, job, resume
from harvester_checkpoint.runtime.agent_channel import AgentChannel

_COPY_BYTES = 1 << 20
_LOADER = "harvester_checkpoint.frames.heap.streams"
_CHANGES = ("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.mkdir", "os.link", "os.symlink")


class _TrialChannel(AgentChannel):
    """Takes the agent's place. Each message is left in the folder, as a file of that name."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.flag = os.path.join(folder, control.FLAG_FILE)
        self.image = os.path.join(folder, control.IMAGE_FOLDER)
        with open(self.flag, "wb") as flag:
            flag.write(b"\0")
        with open(os.path.join(folder, control.CONFIG_FILE), "rb") as file:
            self.config = control.RuntimeConfig.decode(file.read())
        self.config.count_to = 0

    def say(self, word: str, why: str = "", paused_s: float = 0) -> bool:
        with open(os.path.join(self._folder, word), "w", encoding="utf-8", errors="replace") as file:
            file.write(why)
        return True

    def guard_files(self, event: str, arguments: tuple[object, ...]) -> None:
        """Raises from an audit hook if a file of the job's would change.

        The loader may open the job's open files again, since it neither empties nor writes them.
        """
        if event == "open":
            flags = arguments[2] if isinstance(arguments[2], int) else 0
            if not flags & (os.O_WRONLY | os.O_RDWR) or sys._getframe(1).f_globals.get("__name__") == _LOADER:
                return
        elif event not in _CHANGES:
            return
        for path in arguments[: 2 if event == "os.rename" else 1]:
            if isinstance(path, str | bytes | os.PathLike):
                real = os.path.realpath(os.fsdecode(path))
                is_made_already = event == "os.mkdir" and os.path.exists(real)
                if real.startswith(self.config.work + os.sep) and not is_made_already:
                    raise PermissionError(f"loading it on trial would change {os.path.basename(real)}")


def _split(records: str, image: str) -> None:
    """Writes each part of an image to its own file, as the agent does."""
    os.mkdir(image)
    with open(records, "rb") as source:
        current = 0
        while (header := control.read_record(source.read(control.RECORD_BYTES)))[0] != control.END:
            part, skew, size = header
            current = current if part == control.MORE else part
            with open(os.path.join(image, str(current)), "ab") as target:
                target.write(bytes(skew))
                for start in range(0, size, _COPY_BYTES):
                    target.write(source.read(min(size - start, _COPY_BYTES)))
    os.remove(records)


if __name__ == "__main__":
    channel = _TrialChannel(sys.argv[1])
    _split(os.path.join(sys.argv[1], control.IMAGE_PIPE), channel.image)
    sys.addaudithook(channel.guard_files)
    keep_alive = sys.modules["__main__"]  # The script's own module is about to take its place.
    clocks.take_over()
    job.current = job.Job(channel)
    resume.load(job.current)
    os._exit(0)  # The job's `atexit` calls and finalizers must not run.
