"""Makes sure that no worker is in the middle of something when a `harvester.state()` job is saved.

Threads do not move, so whatever one has taken on and not finished would be lost.
"""

import sys
import threading
import time
from types import FrameType, SimpleNamespace
from typing import Any

from harvester_checkpoint.runtime import variables

_PATIENCE_S = 1.0
_LOOK_S = 0.005
_QUEUES = ("queue", "_queue", "multiprocessing.queues")
_RESULTS = {"concurrent.futures._base": ("Future", "done"), "multiprocessing.pool": ("ApplyResult", "ready")}


def await_idle(values: SimpleNamespace, work_folder: str) -> None:
    """Gives busy threads a moment to finish, and raises if any work is still outstanding."""
    _check_results(work_folder)
    deadline = time.monotonic() + _PATIENCE_S
    while busy := _busy_thread(values, work_folder):
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"the thread {busy.name} is in the middle of its work, which would be lost; "
                "wait for it before each safe point"
            )
        time.sleep(_LOOK_S)


def _check_results(work_folder: str) -> None:
    for module, (kind, is_finished) in _RESULTS.items():
        if module in sys.modules:
            for name, value in variables.reachable(variables.of_script(work_folder)):
                is_a_task = issubclass(type(value), getattr(sys.modules[module], kind))
                if is_a_task and not getattr(value, is_finished)():
                    raise RuntimeError(
                        f"`{name}` holds a task that a worker has not finished; "
                        "wait for its result before each safe point"
                    )


def _busy_thread(values: SimpleNamespace, work_folder: str) -> threading.Thread | None:
    for thread in threading.enumerate():
        if thread is threading.current_thread():
            continue
        frames = [*variables.stack(sys._current_frames().get(thread.ident or 0))]
        own = [frame for frame in frames if variables.is_own(frame.f_code.co_filename, work_folder)]
        if any(_place(frame) == ("concurrent.futures.thread", "run") for frame in frames) and own:
            return thread
        if not own or _is_waiting(frames[: frames.index(own[0])]):
            continue
        if not thread.daemon or _shares_work(own, values):
            return thread
    return None


def _is_waiting(library_frames: list[FrameType]) -> bool:
    """Returns whether the script's call into a library, whose frames these are, is waiting for work."""
    if not library_frames:
        return False
    called = library_frames[-1]
    module, function = _place(called)
    target: Any = variables.of_frame(called).get("self")
    if module in _QUEUES and function == "get":
        is_blocked = module != "queue" or _place(library_frames[0]) == ("threading", "wait")
        return is_blocked and bool(target.empty())
    return module == "threading" and function in ("wait", "wait_for", "join")


def _shares_work(frames: list[FrameType], values: SimpleNamespace) -> bool:
    """Returns whether these frames use the state or a queue. A thread that only logs, say, uses neither."""
    in_state = {id(values), *(id(value) for _, value in variables.reachable(vars(values).items()))}
    used: list[variables.Named] = []
    for frame in frames:
        used += variables.of_frame(frame).items()
        used += ((name, frame.f_globals.get(name)) for name in frame.f_code.co_names)
    reached = (value for _, value in variables.reachable(used))
    return any(id(value) in in_state or type(value).__module__ in _QUEUES for value in reached)


def _place(frame: FrameType) -> tuple[object, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name
