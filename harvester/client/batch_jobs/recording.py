"""Notes that a job is to be followed, before it is submitted."""

import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs import background
from harvester.client.batch_jobs.records import FollowedJob, Records, Stamp, TaskLogs
from harvester.errors import HarvesterError, Unreachable
from harvester.host import locks
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store.manifest import Redirections

_SCRIPT_BYTES_MAX = 1 << 20
_WORDS_READ_MAX = 8
_WORD = r"""((?:"[^"\n]*"|'[^'\n]*'|[^\s"';&|<>()])+)"""
_APPENDS = re.compile(rf"(?:>>|\btee\s+(?:-i?ai?|--append)\s)\s*{_WORD}")
_OVERWRITES = re.compile(rf"(?:(?<!>)>(?!>)|\btee\s+(?!-))\s*{_WORD}")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_ASSIGNMENT = re.compile(rf"(?<![^\s;&|({{])(\w+)={_WORD}")
_VARIABLE = re.compile(r"\$(?:\{[^}]*\}|\w+|$)")
"""A word ends at a parenthesis, so a `$` at its end begins a command substitution."""
_VARIABLES_FILLED_MAX = 6
_SPELLINGS_MAX = 16
_SPELLING_LENGTH_MAX = 1024


@contextmanager
def recorded(
    pool: MemberFolder, plan: JobPlan, root: Path, far_folders: dict[str, str], rewritten: Sequence[str]
) -> Iterator[str]:
    """Records a job, yields the key with which the body is to submit it, and sees that a follower runs.

    The plan must have its number. `pool` is the member's folder, or else that of a private pool inside
    `waiting.in_private_pool`. If the body is cut short, the job may have been accepted all the
    same, so the follower asks the coordinator.
    """
    assert plan.request.number is not None
    tasks, stale_logs = _logs_of(plan)
    job = FollowedJob(
        number=plan.request.number,
        key=os.urandom(16).hex(),
        root=str(root.resolve()),
        tasks=tasks,
        submitted_ns=time.time_ns(),
        far_folders=far_folders,
        rewritten=list(rewritten),
        sweep=plan.request.sweep,
        stale_logs=stale_logs,
        redirections=redirections_of(plan),
        listener=plan.listener,
        listener_data=plan.listener_data,
    )
    records = Records(pool)
    with locks.once_free(submission_lock(pool), shared=True):
        records.add(job)
        try:
            yield job.key
        except Unreachable:
            raise
        except (HarvesterError, OSError):
            records.remove(job.number)
            raise
        finally:
            if records.is_followed(job.number):
                background.ensure_running(pool)


def submission_lock(pool: MemberFolder) -> Path:
    """Commands share this lock while they submit. Without one, a job that cannot be found never will be."""
    return pool.make() / "submitting.lock"


def redirections_of(plan: JobPlan) -> Redirections | None:
    return None if plan.tasks[0].scratch else redirections_in(_script_of(plan))


def redirections_in(script: str) -> Redirections:
    """Finds the files that a shell script redirects to. A result shows what they hold, but not how."""
    assigned: dict[str, list[str]] = {}
    for name, value in dict.fromkeys(_ASSIGNMENT.findall(script)):
        assigned.setdefault(name, []).append(value)

    def patterns(redirection: re.Pattern[str]) -> list[str]:
        words = (each for word in set(redirection.findall(script)) for each in _spellings(word, assigned))
        names = {_VARIABLE.sub("*", re.sub("[\"']", "", word)).rpartition("/")[2] for word in words}
        return sorted(name for name in names if name.strip("*"))  # A lone variable would match every file.

    return Redirections(patterns(_APPENDS), patterns(_OVERWRITES))


def _spellings(word: str, assigned: dict[str, list[str]]) -> list[str]:
    """Fills in each value that the script gives to a word's variables. Any other variable stays."""

    def filled(word: str) -> list[str]:
        for variable in _VARIABLE.finditer(word) if len(word) <= _SPELLING_LENGTH_MAX else ():
            if values := assigned.get(variable[0].strip("${}")):
                pieces = (_VARIABLE.sub(_in_braces, value) for value in values[:_SPELLINGS_MAX])
                return [word[: variable.start()] + piece + word[variable.end() :] for piece in pieces]
        return [word]

    words = [word]
    for _ in range(_VARIABLES_FILLED_MAX):
        words = [each for word in words for each in filled(word)][:_SPELLINGS_MAX]
    return words


def _in_braces(variable: re.Match[str]) -> str:
    """Keeps a variable's name apart from any letters that come to follow it."""
    return "${" + variable[0].strip("${}") + "}"


def _script_of(plan: JobPlan) -> str:
    """Returns the first task's command, with the text of the scripts that it names."""
    setup = plan.tasks[0]
    texts = [*setup.command, *(data.decode(errors="replace") for data in plan.rewritten.values())]
    for word in setup.command[:_WORDS_READ_MAX]:
        with suppress(OSError, ValueError):
            path = Path(setup.folder, word)
            if path.is_file() and path.stat().st_size <= _SCRIPT_BYTES_MAX:
                data = path.read_bytes()
                texts.append("" if b"\0" in data else data.decode(errors="replace"))
    return _COMMENT.sub("", "\n".join(texts))


def _logs_of(plan: JobPlan) -> tuple[list[TaskLogs], dict[str, Stamp]]:
    """Follows the links that the user has made to the logs, so that any later one is known to be a job's."""
    real_folder = cache(os.path.realpath)
    stamps: dict[str, Stamp] = {}

    @cache
    def resolve(path: str) -> str:
        if not path or (path.startswith("/dev/") and not path.startswith("/dev/shm/")):
            return ""
        folder, name = os.path.split(path)
        path = os.path.join(real_folder(folder), name)
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                path = os.path.realpath(path)
                status = os.lstat(path)
        except OSError:
            return path
        if stat.S_ISCHR(status.st_mode):  # A link may lead to /dev/null.
            return ""
        stamps[path] = status.st_size, status.st_mtime_ns
        return path

    tasks = [TaskLogs(resolve(setup.stdout), resolve(setup.stderr)) for setup in plan.tasks]
    emptied = {
        resolve(path) for each in plan.tasks if not each.appends for path in (each.stdout, each.stderr)
    }
    return tasks, {path: stamp for path, stamp in stamps.items() if path in emptied}
