"""Keeps the user logs of HTCondor's jobs. It is one of the `listeners`."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from msgspec.structs import replace

from harvester.batch_files.htcondor.user_log import UserLogs
from harvester.client.batch_jobs.listeners import Listener, TaskEnded, TaskStarted
from harvester.client.batch_jobs.records import FollowedJob
from harvester.errors import HarvesterError
from harvester.model import EndReason, State


@contextmanager
def submitting(data: str) -> Iterator[str]:
    """Writes the submit events before a task can start, and resolves the links that the user has made."""
    logs = UserLogs.decode(data)
    real_path = cache(os.path.realpath)
    logs = replace(logs, paths=[path and real_path(path) for path in logs.paths])
    try:
        _append(logs, logs.submitted)
        yield logs.encode()
    except BaseException:
        with suppress(HarvesterError):
            _append(logs, lambda position, at: logs.aborted(position, at, "it could not be submitted"))
        raise


def _append(logs: UserLogs, event: Callable[[int, float], bytes]) -> None:
    now = time.time()
    events = defaultdict(list)
    for position, path in enumerate(logs.paths):
        if path:
            events[path].append(event(position, now))
    for path, texts in events.items():
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as file:
                file.write(b"".join(texts))
        except OSError as error:
            raise HarvesterError(f"cannot write the log {path}: {error.strerror}; name another") from None


def listener_for(job: FollowedJob) -> Listener:
    logs = UserLogs.decode(job.listener_data)

    def listen(event: TaskStarted | TaskEnded) -> Iterator[tuple[str, bytes]]:
        if path := logs.paths[event.position]:
            yield path, _text_of(event, logs)

    return listen


def _text_of(event: TaskStarted | TaskEnded, logs: UserLogs) -> bytes:
    if isinstance(event, TaskStarted):
        return logs.executing(event.position, event.at, event.machine)
    # A task that exits with 0 has failed if another code means success. It must not read as a success.
    if event.by is EndReason.EXIT and (event.exit_code or event.state is State.DONE):
        return logs.terminated(event.position, event.at, event.exit_code or 0, event.cpu_s or 0)
    return logs.aborted(event.position, event.at, event.reason)
