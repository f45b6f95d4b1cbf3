"""Defines the protocol between a job's runtime and its agent.

The agent asks for a checkpoint by setting a byte of FLAG_FILE. A job that uses `harvester.state()` has
that file mapped, so a safe point costs one read of memory. A job that is saved by its frames reads the flag
when it gets SIGNAL.

The job sends messages over an inherited pipe, one line of JSON each, and waits for an answer on another. The
runtime is always the agent's own copy, so this protocol needs no version.

A job's saved memory is called an image, and has numbered parts. The job writes them to IMAGE_PIPE as records,
and finds them in IMAGE_FOLDER after a move. Before it sends HELLO, a process reads only part 0.

The engine of the process method speaks the same protocol from the job's init, with a flag of its own.
"""

import os

VARIABLE = "HARVESTER_CONTROL"
"""This variable holds `PID:IN:OUT:FOLDER`: the one process that may be saved, its pipes, and its files.

Where the id is not known beforehand, PID is CHILD_OF and the parent's. On Windows the pipes are handles.
"""
CHILD_OF = "<"

IMAGE_ROOT = "/harvester/root"
"""The sandbox of a job in a container image has the job's root here, until its first program enters it."""

FLAG_FILE = "flag"
SAVE_IN_PLACE = 1
"""The flag is set to this to ask for a checkpoint, during which the job does not compute."""
MAY_FORK = 2
"""The flag is set to this if a forked copy may write the checkpoint while the job carries on."""
GIVE_UP = 3
"""The flag is set to this during a save for which the machine cannot spare the memory."""
ENGINES_FLAG = 1
"""The engine's flag is the byte at this offset. It holds ASKED and any of the three bits after that."""
ASKED = 1
RUNS_ON = 2
IS_A_ROUND = 4
"""This is a round of pre-copy, so the next request will come soon."""
HAS_EARLIER_IMAGE = 8
"""The agent still has the parts of the engine's last image, so the new one may include them."""
IMAGE_PIPE = "image-pipe"
IMAGE_FOLDER = "memory"
CONFIG_FILE = "config"
SIGNAL = "SIGURG"
"""This signal was chosen because a process that has no handler for it ignores it."""

SAVED_EXIT_CODE = 85
"""A program exits with this code to say that it has saved its own files."""

FRAMES = "frames"
FORCED_FRAMES = "force"

WATCHING = "watching"
"""The job can be saved by its frames."""
HELLO = "hello"
"""The job has reached `harvester.state()`, or has imported its libraries again and is ready for its frames.

The answer is true if files and memory have been put back."""
RESUMED = "resumed"
UNLOADABLE = "unloadable"
SAVING = "saving"
"""Until the job's next message, the time and memory that it uses count as the cost of saving."""
POSTPONED = "postponed"
"""The job could not be saved at this safe point. It runs on, and will try at another."""
SAVED = "saved"
"""Memory is written and files are flushed. The answer comes when the job may go on."""
FORKED = "forked"
"""Files are flushed, and the memory is still being written, from a copy."""
REFUSED = "refused"
IS_FROZEN = "frozen?"
"""The engine has found stopped processes. The answer is true if the agent may have stopped them."""
STARTED = "started"
"""In a trial, the engine has started the job. It awaits no answer."""
BROKEN = "broken"
"""The engine could not start, or has died."""
RAISED = "raised"
"""The script has ended with an exception."""
COUNTED = "counted"
"""The job reports how many safe points it has passed: at `count_to`, before SAVED, and at its end."""

_WHY_LENGTH_MAX = 700

RECORD_BYTES = 14
PAGE_BYTES = 4096
MACHINES_FILE = 0xFFFFFFFC
"""In place of a part's number, this says that the next part is a copy of a file of the machine's."""
MORE = 0xFFFFFFFE
"""In place of a part's number, this says that the record continues the previous part."""
INDEX = 0xFFFFFFFD
"""In place of a part's number, this says that the record lists the image's parts in their order, as JSON.

Each is a number, and in base64 the path of a file of the machine's that it is a copy of, if any. The parts of
the last image have the first numbers. Without this record, the image consists of the parts that were written.
"""
END = 0xFFFFFFFF
"""In place of a part's number, this says that the image is complete."""


def message(word: str, why: str = "", paused_s: float = 0) -> bytes:
    """Returns a message's line of JSON. The `json` module would take longer to import than a job to start."""
    escaped = "".join(
        f"\\u{ord(each):04x}" if each < " " or each in '"\\' else each for each in why[:_WHY_LENGTH_MAX]
    )
    return f'\n["{word}", "{escaped}", {paused_s:.6f}]\n'.encode(errors="replace")


def record(part: int, skew: int, size: int) -> bytes:
    """Returns the header for `size` bytes of a part. The part's file starts with `skew` unused bytes."""
    return part.to_bytes(4) + skew.to_bytes(2) + size.to_bytes(8)


def read_record(data: bytes) -> tuple[int, int, int]:
    return int.from_bytes(data[:4]), int.from_bytes(data[4:6]), int.from_bytes(data[6:])


class RuntimeConfig:
    """The settings that a job's runtime reads as it starts. Their file can be parsed without an import."""

    def __init__(
        self,
        work: str,
        home: str,
        temporary: str,
        libraries: str,
        frames: str = "",
        save_limit_s: float = 0,
        count_to: int = 0,
        greets: bool = True,
    ) -> None:
        self.work = work
        self.home = home
        self.temporary = temporary
        self.libraries = libraries
        """This folder holds the agent's own cloudpickle and dill."""
        self.frames = frames
        """This is FRAMES or FORCED_FRAMES if the job may be saved by its frames, and otherwise empty."""
        self.save_limit_s = save_limit_s
        self.count_to = count_to
        self.greets = greets
        """Under the engine, `harvester.state()` sends no HELLO unless it has a state to load."""

    def encode(self) -> bytes:
        return os.fsencode("\0".join(map(str, vars(self).values())))

    @classmethod
    def decode(cls, data: bytes) -> "RuntimeConfig":
        work, home, temporary, libraries, frames, save_limit_s, count_to, greets = os.fsdecode(data).split(
            "\0"
        )
        return cls(
            os.path.realpath(work),
            os.path.realpath(home),
            os.path.realpath(temporary),
            libraries,
            frames,
            float(save_limit_s),
            int(count_to),
            greets == str(True),
        )
