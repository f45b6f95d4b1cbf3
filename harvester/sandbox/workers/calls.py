"""Makes an executor's calls, one after another. `harvester.executor.serialization` describes what arrives."""

import contextlib
import os
import sys
import time

from harvester.sandbox.workers import PARTS_FOLDER
from harvester.sandbox.workers.agent_pipe import AgentPipe

if sys.platform == "linux":
    import fcntl
    import termios

_SMALL_VALUE_BYTES = 4096


def main() -> None:
    pipe = AgentPipe()
    (libraries, version, *folders) = sys.argv[1:]
    if version != (own := "{}.{}".format(*sys.version_info)):
        sys.exit(f"functions from Python {version} cannot run in Python {own}")
    sys.path[:] = [*map(os.path.abspath, folders), *sys.path, libraries]
    del sys.argv[1:]
    # This needs cloudpickle, which has only now come onto the path.
    from harvester.sandbox.workers.caller import Caller

    caller = Caller()
    outputs = [os.dup(1), os.dup(2)]  # A call may redirect the originals.
    pipe.reply()
    while True:
        deadline, calls = pipe.receive()
        for number, (envelope, names) in enumerate(calls, 1):
            parts = [os.path.join(pipe.folder, PARTS_FOLDER, name) for name in names]
            status, value = caller.call(envelope, parts)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):  # The call may have closed or replaced it.
                    stream.flush()
            may_go_on = number < len(calls) and not caller.is_spent and len(value) <= _SMALL_VALUE_BYTES
            goes_on = may_go_on and _has_all_output_been_read(outputs) and time.monotonic() < deadline
            pipe.reply(status, value, is_last=caller.is_spent, goes_on=goes_on)
            if caller.is_spent:
                os._exit(0)
            del value
            if not goes_on:
                break


def _has_all_output_been_read(outputs: list[int]) -> bool:
    """Until it has, the agent could not tell it from the next call's. Only Linux lets a writer ask."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return not any(any(fcntl.ioctl(each, termios.FIONREAD, bytes(4))) for each in outputs)
    return False
