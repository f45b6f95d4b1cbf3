"""`remote-run`: ship this folder, run a command in the pool, and behave as if it had run here."""

import os
import re
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import click

from harvester import __version__, messages
from harvester.channel import Channel
from harvester.cli import entry
from harvester.cli.jobs import exit_code_of
from harvester.cli.options import DURATION, NAME, SIZE, TEXT, Parsed, check_text
from harvester.client.calling import connect
from harvester.client.compiled import platform_of
from harvester.client.delivery import bring_back
from harvester.client.following import Narrator, follow, of_other_ranks
from harvester.client.needs import project_of
from harvester.client.printing import OutputPrinter
from harvester.client.submission import submit
from harvester.client.survey import Survey
from harvester.errors import HarvesterError
from harvester.member import HOW_TO_GET_A_POOL, MemberFolder
from harvester.model import (
    NODES_MAX,
    PARENTS_MAX,
    RESOURCES_MAX,
    SENTENCE_LENGTH_MAX,
    Environment,
    JobSpec,
    Saving,
    Way,
    check_command,
    is_python,
)
from harvester.terminal import notice, print_line
from harvester.text import check_name, clip
from harvester.wire import Endpoint
from harvester_checkpoint.blobs import Blob

_SIGNAL = re.compile("SIG(HUP|INT|QUIT|ABRT|USR1|USR2|ALRM|TERM|TSTP|URG|XCPU|WINCH)")


def _machine(text: str) -> str | None:
    return None if text == "*" else check_name(text)


def _requirement(text: str) -> str:
    from harvester import requirement

    requirement.parse(check_text(text))
    return text


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise HarvesterError(f"{name!r} is not set here; set it, or write {name}=VALUE")
    return check_text(name), check_text(value if has_value else os.environ[name])


def _interpreter(text: str) -> str:
    if not 0 < len(path := os.path.abspath(text) if os.path.dirname(text) else text) <= SENTENCE_LENGTH_MAX:
        raise HarvesterError(f"a path has 1 to {SENTENCE_LENGTH_MAX} characters")
    return check_text(path)


def _resource(text: str) -> tuple[str, int]:
    name, has_count, count = (part.strip() for part in text.partition("="))
    if has_count and not (count.isascii() and count.isdecimal() and 0 < len(count.lstrip("0")) < 7):
        raise HarvesterError(f"{count!r} is not a whole number from 1 to 999999")
    return check_name(name), int(count or 1)


def _signal_name(text: str) -> str:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    if not _SIGNAL.fullmatch(name):
        raise HarvesterError(f"{text!r} is not a signal that a program can act on; write it like SIGUSR1")
    return name


@click.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)
@click.option("-d", "--detach", is_flag=True, help="Print only the job's id, and leave it running.")
@click.option("--name", type=TEXT, help="What listings call the job. Default: its command.")
@click.option("--on", type=Parsed("name", _machine), help="A machine, '*' for any, or auto: here, if quiet.")
@click.option("--cpus", type=click.IntRange(1, 1_000_000), metavar="N", help="Cpus to set aside for it.")
@click.option("--gpus", type=click.IntRange(0, 1000), metavar="N", help="GPUs to set aside for it.")
@click.option("--memory", "memory_bytes", type=SIZE, help="Memory to set aside for it, and its limit.")
@click.option("--time", "time_s", type=DURATION, help="A limit on its running time, over all moves.")
@click.option("--require", type=Parsed("expr", _requirement), help='Such as "memory >= 16G and dedicated".')
@click.option(
    "--retries", type=click.IntRange(0, 1000), metavar="N", help="How often to try again after a failure."
)
@click.option(
    "--input", "inputs", metavar="PATH", multiple=True, help="Send this too, whatever would leave it out."
)
@click.option("--stdin", type=click.File("rb"), metavar="FILE|-", help="Its standard input. Default: empty.")
@click.option(
    "--env", type=Parsed("key[=value]", _variable), multiple=True, help="Pass a variable on, or set one."
)
@click.option(
    "--python", type=Parsed("path", _interpreter), help="Use this interpreter there, and install nothing."
)
@click.option(
    "--checkpoint", type=click.Choice([way.value for way in Saving]), default="auto", help="How it is saved."
)
@click.option(
    "--checkpoint-every", "checkpoint_every_s", type=DURATION, help="Default: adapts. 0 means only to move."
)
@click.option("--checkpoint-signal", type=Parsed("name", _signal_name), help="For `files`. Default: SIGTERM.")
@click.option("--migrate", type=click.Choice(Way, case_sensitive=False), help="How it travels.")
@click.option("--network", is_flag=True, help="Let it reach the network, on a machine that allows that.")
@click.option("--queue", type=NAME, help="Default: the queue called default.")
@click.option(
    "--priority", type=click.IntRange(-1000, 1000), metavar="N", help="Higher goes first among your jobs."
)
@click.option(
    "--after", type=NAME, multiple=True, metavar="ID", help="Start once that job is done, with its files."
)
@click.option(
    "--nodes", type=click.IntRange(1, NODES_MAX), metavar="N", help="Run a rank on each of N machines."
)
@click.option(
    "--resource", "resources", type=Parsed("name[=n]", _resource), multiple=True, help="Such as a licence."
)
@click.option("--stay", is_flag=True, help="If it cannot be saved, wait frozen for the owner to leave.")
@click.argument("command", nargs=-1, required=True, type=TEXT, metavar="SCRIPT.py|COMMAND [ARGS]...")
@click.version_option(__version__)
def remote_run(
    command: tuple[str, ...],
    detach: bool,
    name: str | None,
    inputs: tuple[str, ...],
    stdin: IO[bytes] | None,
    env: tuple[tuple[str, str], ...],
    checkpoint: str,
    **wishes: Any,
) -> int:
    """Run a script or a command on an idle machine, in a copy of this folder, and bring back its files.

    Options end at the first word that is not one. The exit code is the job's, or 125 if remote-run failed.
    """
    _check(wishes, checkpoint)
    wishes["resources"] = dict(wishes["resources"])
    folder = MemberFolder.for_commands()
    if detach and not folder.has_joined:
        raise HarvesterError(f"-d needs a pool that outlives this command; {HOW_TO_GET_A_POOL}")
    if not folder.has_joined and (wishes["after"] or (wishes["nodes"] or 1) > 1):
        raise HarvesterError(f"--after and --nodes need a pool; {HOW_TO_GET_A_POOL}")
    check_command(command, dict(env))
    if may_stay := wishes["on"] == "auto":
        wishes["on"] = None
    survey = Survey(Path.cwd(), folder, command, inputs)
    environment = None if wishes["python"] else _find_environment(survey, folder)
    spec = JobSpec(
        command=survey.command,
        inputs=Blob(0, ()),
        name=clip(name or shlex.join(command), SENTENCE_LENGTH_MAX),
        env=dict(env),
        saving=Saving(checkpoint),
        environment=environment,
        os=sys.platform,
        folder=folder_name
        if (folder_name := str(survey.root)).isprintable() and len(folder_name) < SENTENCE_LENGTH_MAX
        else "",
        platform=platform_of(survey.program, (*survey.found.values(), *survey.packages.values())),
        **{key: value for key, value in wishes.items() if value is not None},
    )
    if stdin is None and _has_piped_input():
        notice("the job's standard input is empty; `--stdin -` passes yours on")
    _on_hangup(sys.exit)  # So that we clear up.
    if not folder.has_joined:
        notice(f"no pool is joined, so this runs here, in a private pool; for more, {HOW_TO_GET_A_POOL}")
    is_private = not folder.has_joined or (may_stay and _stays_here(spec, detach))
    if not detach:
        return _run_attached(folder, spec, survey, stdin, is_private)
    with connect(folder.membership().endpoint) as channel:
        submitted = submit(channel, spec, survey, stdin)
    print_line(submitted.job)
    if submitted.obstacle:
        notice(f"job {submitted.job} stays queued: {submitted.obstacle}")
    return 0


def _check(wishes: dict[str, Any], checkpoint: str) -> None:
    if wishes["checkpoint_signal"] and checkpoint != Saving.FILES:
        raise click.UsageError("--checkpoint-signal needs --checkpoint files")
    if wishes["migrate"] is Way.PRECOPY and not Saving(checkpoint).has_runtime:
        raise click.UsageError(
            f"--migrate precopy saves a job as it runs, which --checkpoint {checkpoint} cannot"
        )
    if wishes["time_s"] == 0:
        raise click.UsageError("--time must be more than 0; leave it out for no limit")
    if len(wishes["after"]) > PARENTS_MAX or len(wishes["resources"]) > RESOURCES_MAX:
        raise click.UsageError(
            f"a job takes up to {PARENTS_MAX} of --after, and {RESOURCES_MAX} of --resource"
        )
    if len(dict(wishes["resources"])) < len(wishes["resources"]):
        raise click.UsageError("--resource names one twice; write NAME=2 for two of it")
    if (wishes["nodes"] or 1) > 1 and (checkpoint == Saving.FORCE or wishes["migrate"] is Way.PRECOPY):
        raise click.UsageError("a parallel job can be saved only with --checkpoint files")


def _find_environment(survey: Survey, folder: MemberFolder) -> Environment | None:
    project = project_of(survey.root)
    if not (project or is_python(survey.command)):
        return None
    from harvester.client.needs import finding

    return finding.find(survey, project or survey.root, folder.make("packages"))


def _stays_here(spec: JobSpec, detach: bool) -> bool:
    from harvester.client.own_machine import why_not_here

    reason = "a job that runs here ends with this command" if detach else why_not_here(spec)
    notice(f"it goes to the pool, since {reason}" if reason else "this machine is quiet, so it runs here")
    return not reason


def _run_attached(
    folder: MemberFolder, spec: JobSpec, survey: Survey, stdin: IO[bytes] | None, is_private: bool
) -> int:
    with ExitStack() as stack:
        private = None
        if is_private:
            from harvester.client.private_pool import PrivatePool

            private = stack.enter_context(PrivatePool(folder.make("cache")))
            folder = private.folder
        endpoint = folder.membership().endpoint
        channel = stack.enter_context(connect(endpoint, persistent=private is None))
        brake = _Brake(endpoint)
        submitted = submit(channel, spec, survey, stdin, before_submitting=brake.listen)
        brake.attach(submitted.job)
        _on_hangup(brake.pull if private else partial(_leave_running, submitted.job))
        narrator, printer = Narrator(from_start=True), OutputPrinter(channel)
        for progress in follow(channel, submitted.job):
            if private:
                private.check(progress)
            _relay(progress, narrator, printer, brake)
        for rank, theirs in of_other_ranks(channel, progress) if not brake.exit_code else ():
            OutputPrinter(channel, rank).catch_up(theirs)
        _bring_back(channel, progress, survey.root, folder)
        return brake.exit_code or exit_code_of(progress.job)


def _has_piped_input() -> bool:
    if sys.platform != "win32":
        import fcntl
        import termios

        with suppress(OSError):
            return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def _on_hangup(act: Callable[[int], None]) -> None:
    """`act` gets the exit code. Under `nohup`, a hangup stays ignored."""
    for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: act(128 + number))


def _leave_running(job: str, exit_code: int) -> None:
    notice(f"job {job} runs on; `harvester wait {job}` brings back its files")
    sys.exit(exit_code)


def _relay(progress: messages.Progress, narrator: Narrator, printer: OutputPrinter, brake: "_Brake") -> None:
    try:
        narrator.tell(progress, in_between=lambda: printer.catch_up(progress))
    except BrokenPipeError:
        printer.mute()
        brake.pull(entry.PIPE_CLOSED)  # As `job | head` would end it here.


def _bring_back(channel: Channel, progress: messages.Progress, root: Path, folder: MemberFolder) -> None:
    try:
        bring_back(channel, progress, root, folder)
    except OSError as error:
        entry.complain(error)
        raise HarvesterError(
            f"not all files came back; try `harvester fetch {progress.job.id} --to DIR`"
        ) from error


class _Brake:
    """Cancels the job on Ctrl-C. We go on following it, so that its last lines and its files come back."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.exit_code = 0
        self._endpoint = endpoint
        self._job: str | None = None

    def listen(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: self.pull(entry.INTERRUPTED))

    def attach(self, job: str) -> None:
        self._job = job
        if self.exit_code:
            self.pull(self.exit_code)

    def pull(self, exit_code: int) -> None:
        self.exit_code = exit_code
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C leaves at once.
        if self._job is None:
            return
        try:
            with connect(self._endpoint) as channel:
                channel.call(messages.Cancel(self._job), messages.Done)
        except HarvesterError as error:
            notice(
                f"job {self._job} is not cancelled, since {error}; run `harvester cancel {self._job}` later"
            )
            sys.exit(exit_code)
        if exit_code == entry.INTERRUPTED:
            notice(
                f"cancelling job {self._job}; to detach instead, start a job with `remote-run -d`, "
                "and use `harvester logs -f` and `harvester wait`"
            )


def main() -> None:
    code = entry.run(remote_run, "remote-run", failure_code=entry.OWN_FAILURE, usage_code=entry.OWN_FAILURE)
    os._exit(code)  # Nothing is buffered or left open, and taking the interpreter down in order is slow.
