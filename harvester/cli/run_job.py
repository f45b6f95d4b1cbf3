"""Does the work of `remote-run` as far as the job's submission."""

import os
import shlex
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from harvester.cli import attached, entry
from harvester.client.delivery.leftovers import clear_up
from harvester.client.dependencies import discover
from harvester.client.input_files import InputSelection
from harvester.client.submission import spec_for, submit
from harvester.errors import HarvesterError
from harvester.host.terminal import notice, print_line
from harvester.jobs.request import JobRequest
from harvester.membership.connect import connect
from harvester.membership.member import HOW_TO_GET_A_POOL, MemberFolder
from harvester.model import JobSpec, check_command, check_saving

_HOW_TO_DETACH = "start a job with `remote-run -d`, and use `harvester logs -f` and `harvester wait`"


def run_job(
    command: tuple[str, ...],
    request: JobRequest,
    *,
    detach: bool = False,
    stdin: IO[bytes] | None = None,
    pages: dict[str, bytes] | None = None,
    has_read_stdin: bool = False,
) -> int:
    """Runs a command in a copy of this folder, and returns the exit code. `pages` hold an array's rows."""
    check_command(command, request.env)
    folder = MemberFolder.for_commands()
    if detach:
        attached.check_can_detach(folder)
    if not folder.has_joined and (request.after or request.nodes > 1 or request.replicas > 1):
        raise HarvesterError(f"--after, --nodes and --replicas need a pool; {HOW_TO_GET_A_POOL}")
    if not folder.has_joined and request.notify:
        raise HarvesterError(f"--notify needs a pool whose admin has allowed it; {HOW_TO_GET_A_POOL}")
    if not folder.has_joined and request.service:
        raise HarvesterError(f"--service needs a pool; {HOW_TO_GET_A_POOL}")

    entry.resume_following(folder)
    clear_up(Path.cwd(), folder)
    selection = InputSelection(Path.cwd(), folder, command, request.inputs, request.image)
    selection.attachments = pages or {}
    environment = discover.find(request, selection, folder)
    spec = spec_for(request, selection, environment, shlex.join(command))
    check_saving(spec)
    if stdin is None and not has_read_stdin and _has_piped_input():
        notice("the job's standard input is empty; `--stdin -` passes yours on")
    attached.on_hangup(sys.exit)  # Exiting this way lets us clear up.
    if not folder.has_joined:
        attached.tell_of_private_pool()
    is_private = not folder.has_joined or (request.on == "auto" and _stays_here(spec, detach, request.notify))
    if not detach:
        return _run_attached(folder, spec, selection, stdin, is_private, request.notify)
    with connect(folder.membership().endpoint) as channel:
        submitted = submit(channel, spec, selection, stdin, notify=request.notify)
    print_line(submitted.job)
    attached.warn_if_unsavable(submitted)
    if submitted.obstacle:
        waiting = f"a copy of job {submitted.job}" if spec.copies > 1 else f"job {submitted.job}"
        notice(f"{waiting} stays queued: {submitted.obstacle}")
    return 0


def _stays_here(spec: JobSpec, detach: bool, notify: tuple[str, ...]) -> bool:
    from harvester.client.own_machine import why_not_here

    if notify:
        reason: str | None = "only the pool's coordinator sends notices"
    else:
        reason = "a job that runs here ends with this command" if detach else why_not_here(spec)
    notice(f"it goes to the pool, since {reason}" if reason else "this machine is quiet, so it runs here")
    return not reason


def _run_attached(
    folder: MemberFolder,
    spec: JobSpec,
    selection: InputSelection,
    stdin: IO[bytes] | None,
    is_private: bool,
    notify: tuple[str, ...],
) -> int:
    with attached.open_pool(folder, is_private=is_private) as pool:
        channel, _, private = pool
        interrupt = attached.CancelOnInterrupt(channel.endpoint, _HOW_TO_DETACH)
        submitted = submit(channel, spec, selection, stdin, before_submitting=interrupt.listen, notify=notify)
        interrupt.attach(submitted.job)
        attached.on_hangup(interrupt.cancel if private else partial(_leave_running, submitted.job))
        if not private:  # A private pool has no other machine to move to.
            attached.warn_if_unsavable(submitted)
        from harvester.cli.follow_job import follow_job  # This loads while the job starts.

        return follow_job(pool, submitted.job, interrupt, selection.root, folder)


def _has_piped_input() -> bool:
    if sys.platform != "win32":
        import fcntl
        import termios

        with suppress(OSError):
            return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def _leave_running(job: str, exit_code: int) -> None:
    notice(f"job {job} stays in the pool; `harvester wait {job}` brings back its files")
    sys.exit(exit_code)
