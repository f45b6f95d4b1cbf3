"""Finds what a job's policy expressions amount to: a number of retries, and a limit on time.

The expressions are tried on each way in which a job can end, so any spelling of a common rule is understood.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from harvester.batch_files.htcondor import classads
from harvester.batch_files.htcondor.classads import Attribute, Constant, Expression, Operation, Value
from harvester.batch_files.htcondor.commands import Settings
from harvester.batch_files.htcondor.macros import blaming
from harvester.batch_files.plan import Refused
from harvester.errors import HarvesterError
from harvester.formatting.text import clip

RETRIES_MAX = 1000
_DEFAULT_RETRIES = 2
"""HTCondor assumes this where `retry_until` or `success_exit_code` comes without `max_retries`."""
_EXIT_CODES = range(256)
_WORK_A_CHARACTER = 20_000
"""A rule is evaluated some thousands of times."""
_LONGEST_S = 10 * 365 * 86400
_RUNNING, _HELD = 2, 5
_HELD_BY_POLICY = 3
_STARTS = ("numjobstarts", "numjobcompletions", "numshadowstarts", "jobruncount", "numholds")
_START_TIMES = (
    *("enteredcurrentstatus", "jobcurrentstartdate", "jobstartdate", "jobcurrentstartexecutingdate"),
    "shadowbday",
)


class Retries(NamedTuple):
    most: int = 0
    success_code: int = 0
    final_codes: tuple[int, ...] = ()


def whole_number(least: int, most: int, text: str) -> int:
    if not least <= (number := int(classads.number_of(text))) <= most:
        raise HarvesterError(f"{clip(text, 80)} is out of range; write a number from {least} to {most}")
    return number


exit_code = partial(whole_number, 0, 255)


def retries_of(settings: Settings) -> Retries:
    success = settings.get("success_exit_code", exit_code, 0)
    counted = [name for name in ("max_retries", "retry_until", "success_exit_code") if settings.text(name)]
    on_exit = [name for name in ("on_exit_remove", "on_exit_hold") if settings.text(name)]
    if settings.text("periodic_release") and "on_exit_hold" not in on_exit:
        settings.pass_over("periodic_release", "a job here is not held when it fails or is evicted")
    if not counted and not on_exit:
        return Retries()
    most = settings.get("max_retries", partial(whole_number, 0, 1 << 31), _DEFAULT_RETRIES)
    is_last = _rule_for_last_run(settings, most if counted else None, success)
    line = settings.line([*on_exit, *counted][0])
    bound = min(most, RETRIES_MAX) if counted and "on_exit_hold" not in on_exit else RETRIES_MAX
    with blaming(line):
        rules = "".join(map(settings.text, (*counted, *on_exit, "periodic_release")))
        settings.reading.charge(_WORK_A_CHARACTER * (10 + len(rules)))
        needed = {code: _first(partial(is_last, code), bound) for code in _EXIT_CODES}
    counts = set(needed.values()) - {0}
    if needed[success] or len(counts) > 1:
        raise Refused(
            line,
            "a job can be run again only after a failure, and as often for one exit code as for another; "
            "say that with max_retries and retry_until",
        )
    if RETRIES_MAX in counts:
        settings.reading.notice(line, f"a job that keeps failing is given up after {RETRIES_MAX} retries")
    if "on_exit_hold" in on_exit:
        settings.reading.notice(
            settings.line("on_exit_hold"), "a job is never left on hold; it ends with its exit code"
        )
    final = tuple(code for code, count in needed.items() if counts and not count and code != success)
    return Retries(max(counts, default=0), success, final)


def _rule_for_last_run(settings: Settings, most: int | None, success: int) -> Callable[[int, int], bool]:
    """Returns a function that says whether a job stays ended, given its exit code and its retries so far."""

    def ended(code: int, retries: int) -> dict[str, Value]:
        """As in a shell, a code over 128 stands for a signal."""
        is_signal = 128 < code < 160
        return {
            **dict.fromkeys(_STARTS, retries + 1),
            "exitbysignal": is_signal,
            "exitcode": None if is_signal else code,
            "exitstatus": code,
            "exitsignal": code - 128 if is_signal else None,
            "jobmaxretries": most,
            "jobsuccessexitcode": success,
        }

    def of_an_exit(text: str) -> Expression:
        expression = classads.parse(text)
        if unknown := set(classads.attributes_in(expression)) - set(ended(0, 0)):
            raise HarvesterError(
                f"Harvester cannot decide by {min(unknown)} whether to run a job again; "
                "use ExitCode, ExitBySignal and NumJobStarts, or max_retries"
            )
        return expression

    until = settings.get("retry_until", of_an_exit, Constant(False))
    if not any(classads.attributes_in(until)) and type(classads.evaluate(until, {})) is int:
        until = Operation("=?=", (Attribute("exitcode"), until))
    remove = settings.get("on_exit_remove", of_an_exit, Constant(most is None))
    hold = settings.get("on_exit_hold", classads.parse, Constant(False))
    release = settings.get("periodic_release", classads.parse, Constant(False))
    long_held = {"jobstatus": _HELD, "holdreasoncode": _HELD_BY_POLICY, "currenttime": _LONGEST_S}
    long_held["enteredcurrentstatus"] = 0

    def is_last(code: int, retries: int) -> bool:
        job = ended(code, retries)
        if classads.evaluate(hold, job):
            return not classads.evaluate(release, job | long_held)
        if most is None:
            return classads.evaluate(remove, job) not in (False, 0)
        is_over = retries >= most or code == success
        return is_over or bool(classads.evaluate(until, job) or classads.evaluate(remove, job))

    return is_last


def _first(is_met: Callable[[int], bool], most: int) -> int:
    """Returns the least number for which a rule holds, or else `most`. Once met, it is taken to stay met."""
    return 0 if is_met(0) else bisect_left(range(most), True, key=is_met)


def time_limit_of(settings: Settings) -> float | None:
    limits = []
    for command in ("allowed_job_duration", "allowed_execute_duration"):
        if not (limit_s := settings.get(command, partial(whole_number, 0, 1 << 32), 0)):
            continue
        if command == "allowed_execute_duration" and settings.text("checkpoint_exit_code"):
            settings.pass_over(command, "the time between a job's checkpoints is not limited")
        else:
            limits.append(limit_s)
    for command in filter(settings.text, ("periodic_remove", "periodic_hold")):
        if (limit_s := settings.get(command, _running_time_allowed_by, 0)) < _LONGEST_S:
            limits.append(limit_s)
        else:
            settings.pass_over(command, "it sets no limit on running time")
    return min(limits, default=None)


def _running_time_allowed_by(text: str) -> int:
    expression = classads.parse(text)

    def is_stopped_after(seconds: int) -> bool:
        job = {"jobstatus": _RUNNING, "numjobstarts": 1} | dict.fromkeys(_START_TIMES, 0)
        job |= dict.fromkeys(("currenttime", "servertime", "remotewallclocktime"), seconds)
        return bool(classads.evaluate(expression, job))

    if is_stopped_after(0):
        raise HarvesterError("this would stop the job as soon as it starts; correct it or remove it")
    return _first(is_stopped_after, _LONGEST_S)
