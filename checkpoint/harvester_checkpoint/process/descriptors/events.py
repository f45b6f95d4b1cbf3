"""Saves and restores the descriptors that deliver events: eventfd, timerfd, signalfd, pidfd and inotify."""

import contextlib
import fcntl
import os
import re
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator

assert sys.platform == "linux"

from harvester_checkpoint.process.descriptors.fetching import fetch
from harvester_checkpoint.process.descriptors.pipes import count_of
from harvester_checkpoint.process.errors import Postponed, Refused, blaming
from harvester_checkpoint.process.image.records import (
    EventCounter,
    Inotify,
    ProcessDescriptor,
    SignalDescriptor,
    TimerDescriptor,
    Watch,
)
from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.calls import Call, call, query
from harvester_checkpoint.process.tasks import attributes, threads
from harvester_checkpoint.process.tasks.halt import HaltedProcess
from harvester_checkpoint.process.tasks.remote import Remote

Saved = EventCounter | TimerDescriptor | SignalDescriptor | ProcessDescriptor | Inotify

_EFD_SEMAPHORE = 1
_SETTING = struct.Struct("4q")
_ABSOLUTE = 1
_TFD_IOC_SET_TICKS = 0x40085400
_INOTIFY_IOC_SETNEXTWD = 0x40044900
_INOTIFY = "anon_inode:inotify"
_READING_EVENTS = 0x31
"""These are IN_ACCESS, IN_CLOSE_NOWRITE and IN_OPEN."""
_IN_DONT_FOLLOW = 0x02000000
_WATCH = re.compile(r"^inotify wd:(\w+) ino:(\w+) sdev:\w+ mask:(\w+)", re.MULTILINE)
_NS_PER_S = 10**9


def save(descriptor: int, link: str, path_of: Callable[[int], str | None]) -> Saved | None:
    """Returns None for a descriptor of another kind. `path_of` finds a file by its inode's number."""
    info = procfs.fields(_info(descriptor))
    match link:
        case "anon_inode:[eventfd]":
            return _save_counter(descriptor, info)
        case "anon_inode:[timerfd]":
            return _save_timer(descriptor)
        case "anon_inode:[signalfd]":
            return SignalDescriptor(int(info["sigmask"], 16))
    if link == _INOTIFY:
        return _save_watches(descriptor, path_of)
    if "Pid" not in info:
        return None
    if int(info["Pid"]) <= 0:
        raise Postponed("has a descriptor of a process that has ended")
    return ProcessDescriptor(int(info["Pid"]))


def make(saved: Saved, flags: int) -> int:
    match saved:
        case EventCounter():
            descriptor = call(Call.EVENTFD2, 0, _EFD_SEMAPHORE if saved.is_semaphore else 0)
            os.write(descriptor, struct.pack("Q", saved.value))
            return descriptor
        case TimerDescriptor():
            return call(Call.TIMERFD_CREATE, saved.clock, 0)
        case SignalDescriptor():
            return call(Call.SIGNALFD4, -1, struct.pack("Q", saved.mask), 8, 0)
        case ProcessDescriptor():
            return call(Call.PIDFD_OPEN, saved.pid, flags & os.O_EXCL)  # That flag marks a thread's.
        case Inotify():
            return call(Call.INOTIFY_INIT1, 0)


def start(saved: Saved, descriptor: int) -> None:
    """Sets a timer, or adds watches. This comes last, so that restoring the job causes no events."""
    if isinstance(saved, TimerDescriptor):
        _start_timer(saved, descriptor)
    elif isinstance(saved, Inotify):
        for number, path, mask in sorted(saved.watches):
            fcntl.ioctl(descriptor, _INOTIFY_IOC_SETNEXTWD, number)
            call(Call.INOTIFY_ADD_WATCH, descriptor, os.fsencode(path), mask | _IN_DONT_FOLLOW)


@contextlib.contextmanager
def unnoticed_by_inotify(processes: Iterable[HaltedProcess]) -> Iterator[None]:
    """Makes sure that no events wait, and afterwards drops those that reading the job's files has caused."""
    with contextlib.ExitStack() as cleanup:
        for process in (each for each in processes if each.threads):
            with blaming(process.pid):
                for copy in _inotify_descriptors(process):
                    cleanup.callback(os.close, copy)
                    if count_of(copy):
                        raise Postponed("has inotify events that it has not read")
                    if any(int(mask, 16) & _READING_EVENTS for *_, mask in _WATCH.findall(_info(copy))):
                        cleanup.callback(_drop_events, copy)
        yield


def _inotify_descriptors(process: HaltedProcess) -> list[int]:
    first = process.threads[0]
    table = f"/proc/{first}/fd"
    numbers = [int(number) for number in os.listdir(table) if os.readlink(f"{table}/{number}") == _INOTIFY]
    if not numbers:
        return []
    attributes.check(first, process.parent_thread, process.threads)
    with contextlib.closing(Remote(first)) as remote, threads.borrow(remote, [first]):
        return list(fetch(remote, numbers))


def _drop_events(descriptor: int) -> None:
    while size := count_of(descriptor):
        os.read(descriptor, size)


def _info(descriptor: int) -> str:
    return procfs.read(f"/proc/self/fdinfo/{descriptor}")


def _save_counter(descriptor: int, info: dict[str, str]) -> EventCounter:
    count = int(info["eventfd-count"], 16)
    if "eventfd-semaphore" in info:
        return EventCounter(count, info["eventfd-semaphore"] != "0")
    # Before Linux 6.5 only a read shows the mode: it takes 1 from a semaphore, and all from any other.
    os.write(descriptor, struct.pack("Q", 2))
    (taken,) = struct.unpack("Q", os.read(descriptor, 8))
    if taken == 1:
        os.read(descriptor, 8)
    else:
        os.write(descriptor, struct.pack("Q", count))
    return EventCounter(count, is_semaphore=taken == 1)


def _save_timer(descriptor: int) -> TimerDescriptor:
    before = None
    while True:  # A tick in between would be saved as both past and still to come.
        setting = query(_SETTING.size, Call.TIMERFD_GETTIME, descriptor)
        info = procfs.fields(_info(descriptor))
        if info["ticks"] == before or any(_SETTING.unpack(setting)[:2]):
            return TimerDescriptor(
                int(info["clockid"]), setting, int(info["ticks"]), int(info["settime flags"], 8)
            )
        before = info["ticks"]


def _start_timer(saved: TimerDescriptor, descriptor: int) -> None:
    *interval, left_s, left_ns = _SETTING.unpack(saved.setting)
    due_ns = left_s * _NS_PER_S + left_ns
    if due_ns and saved.flags & _ABSOLUTE:
        due_ns += time.clock_gettime_ns(saved.clock)
    call(
        Call.TIMERFD_SETTIME, descriptor, saved.flags, _SETTING.pack(*interval, *divmod(due_ns, _NS_PER_S)), 0
    )
    if saved.ticks:
        fcntl.ioctl(descriptor, _TFD_IOC_SET_TICKS, struct.pack("Q", saved.ticks))


def _save_watches(descriptor: int, path_of: Callable[[int], str | None]) -> Inotify:
    watches = []
    for number, inode, mask in _WATCH.findall(_info(descriptor)):
        if (path := path_of(int(inode, 16))) is None:
            raise Refused("watches a file outside the job's own folders with inotify")
        watches.append(Watch(int(number, 16), path, int(mask, 16)))
    return Inotify(tuple(watches))
