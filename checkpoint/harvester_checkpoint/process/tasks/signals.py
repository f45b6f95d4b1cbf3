"""Saves and restores a process's signal handlers, its pending signals, and the timers that send signals."""

import re
import signal
import struct
import sys
from collections.abc import Iterator, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Postponed, Refused
from harvester_checkpoint.process.image.records import PosixTimer, Signals
from harvester_checkpoint.process.kernel import procfs, ptrace
from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.tasks.remote import Output, Remote
from harvester_checkpoint.process.tasks.threads import BorrowedThread, Ranges

_ACTION = struct.Struct("QQQQ")
"""A `sigaction` holds the handler, the flags, the code that a handler returns to, and a mask."""
_DEFAULT_ACTION = bytes(_ACTION.size)
_SA_NODEFER = 0x40000000
_MASK_BYTES = 8
_SETTING_BYTES = 32
_SETTING_INTERVAL = slice(0, 16)
_SETTING_TIME_LEFT = slice(16, 32)
_INTERVAL_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_TIMER = re.compile(r"ID: (\d+)\nsignal: (\d+)/(\w+)\nnotify: (\w+)/(\w+)\.(\d+)\nClockID: (-?\d+)")
_EVENT = struct.Struct("Qiii44x")
_NOTIFY = {"signal": 0, "none": 1, "thread": 2}
_NOTIFY_THREAD_BY_ID = 4
_CREATING_THREADS_CLOCK = -2
_TIMER_ID_MAX = 20_000
"""A timer gets its id again by using up all the ids below it, which takes time."""
_FRAME_RIP_OFFSET = 176
_FRAME_MASK_OFFSET = 304
_STACK_SEARCHED_BYTES = 128 << 10


def save(remote: Remote, tids: Sequence[int], status: dict[str, str]) -> Signals:
    # SIGCHLD's flags matter even where it has no handler.
    changed = int(status["SigCgt"], 16) | int(status["SigIgn"], 16) | 1 << signal.SIGCHLD - 1
    actions = tuple(
        (number, remote.query(_ACTION.size, Call.RT_SIGACTION, number, 0, Output, _MASK_BYTES))
        for number in range(1, signal.NSIG)
        if changed >> number - 1 & 1
    )
    pending = _pending(remote.pid, tids)
    while True:  # A timer that fires in between would be saved as both pending and still to come.
        interval_timers = tuple(
            remote.query(_SETTING_BYTES, Call.GETITIMER, which, Output) for which in _INTERVAL_TIMERS
        )
        posix_timers = tuple(_posix_timers(remote, tids))
        before = pending
        pending = _pending(remote.pid, tids)
        if len(pending) == len(before):
            return Signals(actions, pending, interval_timers, posix_timers)


def check_handlers_return_outside(
    remote: Remote, thread: BorrowedThread, signals: Signals, ranges: Ranges
) -> None:
    """Postpones the save if a running handler will return into code that the next machine replaces.

    Its frame is found on the stack by the address that handlers return to. An old frame may lie there too,
    but only a live one has a mask that blocks less than the thread does now.
    """
    actions = [_ACTION.unpack(action) for _, action in signals.actions]
    handlers = [(flags, restorer) for handler, flags, restorer, _ in actions if handler > signal.SIG_IGN]
    may_block_nothing = any(flags & _SA_NODEFER for flags, _ in handlers)
    if not handlers or not (thread.signal_mask or may_block_nothing):
        return
    try:
        stack = remote.read(thread.registers.rsp - 8, _STACK_SEARCHED_BYTES)
    except OSError:
        return
    for restorer in {restorer for _, restorer in handlers}:
        for frame in re.finditer(re.escape(struct.pack("Q", restorer)), stack[: -_FRAME_MASK_OFFSET - 8]):
            (rip,) = struct.unpack_from("Q", stack, frame.start() + _FRAME_RIP_OFFSET)
            (mask,) = struct.unpack_from("Q", stack, frame.start() + _FRAME_MASK_OFFSET)
            is_live = not mask & ~thread.signal_mask and (mask != thread.signal_mask or may_block_nothing)
            if is_live and any(start <= rip < end for start, end in ranges):
                raise Postponed("is handling a signal that came while it read a clock")


def restore(remote: Remote, signals: Signals) -> None:
    """Restores handlers and pending signals, and makes the timers. `start_timers` sets those."""
    # This also discards the signals that making the process's children has caused.
    remote.call(Call.RT_SIGACTION, signal.SIGCHLD, _DEFAULT_ACTION, 0, _MASK_BYTES)
    for number, action in signals.actions:
        remote.call(Call.RT_SIGACTION, number, action, 0, _MASK_BYTES)
    for tid, info in signals.pending:
        if tid:
            remote.call(Call.RT_TGSIGQUEUEINFO, remote.pid, tid, _number_of(info), info, tid=tid)
        else:
            remote.call(Call.RT_SIGQUEUEINFO, remote.pid, _number_of(info), info)
    for timer in sorted(signals.posix_timers):
        while (made := _create_timer(remote, timer)) < min(timer.id, _TIMER_ID_MAX):
            remote.call(Call.TIMER_DELETE, made)


def start_timers(remote: Remote, signals: Signals) -> None:
    for which, setting in zip(_INTERVAL_TIMERS, signals.interval_timers, strict=True):
        if any(setting):
            # A periodic timer shows no time left while its signal is pending.
            is_running = any(setting[_SETTING_TIME_LEFT])
            remote.call(Call.SETITIMER, which, setting if is_running else setting[_SETTING_INTERVAL] * 2, 0)
    for timer in signals.posix_timers:
        remote.call(Call.TIMER_SETTIME, timer.id, 0, timer.setting, 0)


def _pending(pid: int, tids: Sequence[int]) -> tuple[tuple[int, bytes], ...]:
    """Lists the pending signals, without the agent's SIGSTOP."""
    found = [(0, info) for info in ptrace.pending_signals(pid, of_process=True)]
    found += ((tid, info) for tid in tids for info in ptrace.pending_signals(tid, of_process=False))
    return tuple((tid, info) for tid, info in found if _number_of(info) != signal.SIGSTOP)


def _number_of(info: bytes) -> int:
    return int.from_bytes(info[:4], "little")


def _posix_timers(remote: Remote, tids: Sequence[int]) -> Iterator[PosixTimer]:
    listing = procfs.read(f"/proc/{remote.pid}/timers")
    for timer_id, number, value, how, whom, target, clock in _TIMER.findall(listing):
        if int(timer_id) > _TIMER_ID_MAX:
            raise Refused(f"has made over {_TIMER_ID_MAX:,} timers")
        if int(clock) == _CREATING_THREADS_CLOCK and len(tids) > 1:
            raise Refused("has a timer on the cpu time of one of its threads")
        if whom == "tid" and int(target) not in tids:
            raise Postponed("has a timer for a thread that has ended")
        notify = _NOTIFY[how] | (_NOTIFY_THREAD_BY_ID if whom == "tid" else 0)
        event = _EVENT.pack(int(value, 16), int(number), notify, int(target))
        setting = remote.query(_SETTING_BYTES, Call.TIMER_GETTIME, int(timer_id), Output)
        yield PosixTimer(int(timer_id), int(clock), event, setting)


def _create_timer(remote: Remote, timer: PosixTimer) -> int:
    return int.from_bytes(remote.query(4, Call.TIMER_CREATE, timer.clock, timer.event, Output), "little")
