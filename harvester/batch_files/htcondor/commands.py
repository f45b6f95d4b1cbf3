"""Says which submit commands there are, and looks their values up under any of their names."""

from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from itertools import starmap
from typing import TypeVar

from harvester.batch_files.htcondor import classads
from harvester.batch_files.htcondor.macros import Column, Definition, Macros, Reading, blaming, rows_of
from harvester.batch_files.plan import Line, Refused
from harvester.errors import HarvesterError
from harvester.formatting.text import clip

T = TypeVar("T")
D = TypeVar("D")

_WORK_A_CHARACTER = 4
"""Each task gets its own copy of what is made of a command, which is larger than the text."""

OF_A_JOB = (
    *("universe", "docker_image", "container_image", "getenv", "requirements", "machine_count"),
    *("request_cpus", "request_memory", "request_gpus", "concurrency_limits", "max_materialize"),
    *("max_retries", "retry_until", "success_exit_code", "checkpoint_exit_code", "on_exit_remove"),
    *("on_exit_hold", "periodic_release", "periodic_hold", "periodic_remove", "hold", "deferral_time"),
    *("allowed_execute_duration", "allowed_job_duration", "notification", "notify_user"),
)
"""Tasks that differ in one of these cannot be in one array."""
_OF_A_TASK = (
    *("executable", "shell", "arguments", "environment", "initialdir", "input", "output", "error", "log"),
    *("should_transfer_files", "when_to_transfer_output", "transfer_executable", "preserve_relative_paths"),
    *("transfer_input_files", "transfer_output_files", "transfer_output_remaps", "batch_name", "priority"),
    "docker_override_entrypoint",
)
_ALWAYS_MET = (
    *("stream_output", "stream_error", "stream_input", "transfer_checkpoint_files", "allow_crlf_script"),
    *("skip_filechecks", "transfer_container", "copy_to_spool"),
)
"""Harvester does what these ask for in any case."""

_OTHER_SPELLINGS = {
    "initial_dir": "initialdir",
    "iwd": "initialdir",
    "job_iwd": "initialdir",
    "cmd": "executable",
    "args": "arguments",
    "env": "environment",
    "stdin": "input",
    "stdout": "output",
    "stderr": "error",
    "userlog": "log",
    "prio": "priority",
    "jobprio": "priority",
    "jobbatchname": "batch_name",
    "jobmaxretries": "max_retries",
    "my.jobprio": "priority",
    "my.jobbatchname": "batch_name",
    "my.singularityimage": "container_image",
    "my.apptainerimage": "container_image",
    "my.successcheckpointexitcode": "checkpoint_exit_code",
    "my.transferinput": "transfer_input_files",
    "my.transferoutput": "transfer_output_files",
}
_HAVE_ATTRIBUTES = (
    *("request_cpus", "request_memory", "request_gpus", "docker_image", "container_image", "requirements"),
    *("on_exit_remove", "on_exit_hold", "periodic_release", "periodic_hold", "periodic_remove"),
    *("allowed_execute_duration", "allowed_job_duration", "concurrency_limits", "deferral_time"),
)
_NAMES = (
    {name: name for name in (*OF_A_JOB, *_OF_A_TASK, *_ALWAYS_MET)}
    | {name.replace("_", ""): name for name in (*_HAVE_ATTRIBUTES, *_OF_A_TASK, "notify_user")}
    | {f"my.{name.replace('_', '')}": name for name in _HAVE_ATTRIBUTES}
    | _OTHER_SPELLINGS
)
"""Maps each spelling, in lower case, to the command that it stands for."""


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: text for text, names in table.items() for name in names.split()}


_PASSED_OVER = _by_name(
    {
        "Harvester sets no disk aside": "request_disk requestdisk",
        "it only chooses among machines": (
            "rank preferences image_size require_gpus gpus_minimum_capability gpus_maximum_capability "
            "gpus_minimum_memory gpus_minimum_runtime cuda_version match_list_length"
        ),
        "Harvester shares the pool by its own users and groups": (
            "accounting_group accounting_group_user nice_user"
        ),
        "it only tunes HTCondor's own daemons": (
            "max_idle materialize_max_idle job_lease_duration keep_claim_idle leave_in_queue "
            "job_machine_attrs job_machine_attrs_history_length job_ad_information_attrs submit_event_notes "
            "description batch_id email_attributes max_job_retirement_time job_max_vacate_time "
            "want_graceful_removal coresize core_size next_job_start_delay max_transfer_input_mb "
            "max_transfer_output_mb deferral_window deferral_prep_time periodic_hold_reason "
            "periodic_hold_subcode on_exit_hold_reason buffer_size on_exit_hold_subcode docker_pull_policy "
            "run_as_owner load_profile want_io_proxy ulog_execute_attrs periodic_vacate "
            "retry_request_memory"
        ),
        "a job that is stopped gets SIGTERM": "kill_sig remove_kill_sig hold_kill_sig kill_sig_timeout",
        "the job has no network": "docker_network_type",
        "all that travels is encrypted": "encrypt_input_files encrypt_output_files",
    }
)
_REFUSED = _by_name(
    {
        "start the job from cron or a systemd timer": (
            "cron_minute cron_hour cron_day_of_month cron_month cron_day_of_week"
        ),
        "let the outputs come back, and copy them from here": (
            "output_destination output_directory checkpoint_destination"
        ),
        "use initialdir, or cd in the job's script": "remote_initialdir container_target_dir",
        "list the files in transfer_input_files": "public_input_files transfer_plugins jar_files",
        "a job gets no credentials and no network, so fetch its inputs first": (
            "x509userproxy use_x509userproxy use_oauth_services use_scitokens scitokens_file"
        ),
        "do that in the job's script": "my.precmd my.postcmd stack_size",
        "write the submit command that sets this attribute": (
            "my.cmd my.args my.arguments my.env my.environment my.iwd my.in my.out my.err my.jobuniverse "
            "my.transferoutputremaps my.shouldtransferfiles"
        ),
        "remove it": (
            "noop_job log_xml transfer_input transfer_output transfer_error container_service_names "
            "concurrency_limits_expr grid_resource encrypt_execute_directory"
        ),
    }
)
_DEFAULTS = _by_name(
    {
        "true": "transfer_input transfer_output transfer_error",
        "false": "noop_job log_xml use_x509userproxy use_scitokens encrypt_execute_directory",
    }
)
"""A command that would be refused does no harm with this value."""


def boolean(text: str) -> bool:
    if (word := text.lower()) in ("true", "yes", "t", "false", "no", "f"):
        return word[0] in "ty"
    if not isinstance(value := classads.evaluate(classads.parse(text), {}), int):
        raise HarvesterError(f"{clip(text, 80)!r} is neither true nor false; write one of those")
    return bool(value)


class Commands:
    """The commands that are in force at one `queue` statement. An empty value counts as none."""

    def __init__(self, macros: Macros, queue_line: Line) -> None:
        self.count = macros.count
        self.reading = macros.reading
        self.queue_line = queue_line
        self._macros = macros
        keys = filter(_NAMES.__contains__, (*macros.definitions, *macros.live))
        # An attribute overrides its command, and a command's own name overrides its other spellings.
        ranked = sorted(keys, key=lambda key: (key.startswith("my."), _NAMES[key] == key))
        self._keys = {_NAMES[key]: key for key in ranked}
        self._check_others()

    def _check_others(self) -> None:
        for key in (*self._macros.definitions, *self._macros.live):
            name, _, line = self._macros.definitions.get(key) or (key, "", self.queue_line)
            if key == "output_directory" and key in self.reading.used:
                continue  # Files that are older than this command use its name for a macro.
            if key in _REFUSED:
                with blaming(line):
                    text = self._macros.text(f"$({key})").lower()
                if text not in ("", _DEFAULTS.get(key)):
                    raise Refused(line, f"{name} is not supported; {_REFUSED[key]}")
            elif key in _PASSED_OVER:
                self.reading.notice(line, f"{name} is passed over, since {_PASSED_OVER[key]}")
            elif key.startswith("my.") and key not in _NAMES:
                self.reading.notice(line, f"{name} is passed over, since it is a site's own attribute")

    def line(self, command: str) -> Line:
        key = self._keys.get(command, "")
        is_defined = key in self._macros.definitions and key not in self._macros.live
        return self._macros.definitions[key].line if is_defined else self.queue_line

    def column(self, command: str) -> Column:
        if not (key := self._keys.get(command)):
            return ""
        with blaming(self.line(command)):
            value = self._macros.value(key) or ""
        tidy = _without_quotes if key.startswith("my.") else str.strip
        return tidy(value) if isinstance(value, str) else list(map(tidy, value))

    def each(self, command: str, read: Callable[..., T], *others: Column) -> list[T]:
        """Returns what `read` makes of each task's value, and of its values in the other columns."""
        columns = [self.column(command), *others]
        with blaming(self.line(command)):
            own = columns[0]
            size = len(own) * self.count if isinstance(own, str) else sum(map(len, own))
            self.reading.charge(_WORK_A_CHARACTER * size)
            if all(isinstance(each, str) for each in columns):
                return [read(*columns)] * self.count
            return list(starmap(read, rows_of(columns, self.count)))

    def same_for_all(self, command: str, read: Callable[[str], T]) -> T:
        values = self.each(command, read)
        if values.count(values[0]) < len(values):
            raise Refused(self.line(command), f"{command} differs between jobs; use a queue for each value")
        return values[0]


def _without_quotes(text: str) -> str:
    """Returns an attribute's text as its command would be written. An empty list keeps its quotes."""
    text = text.strip()
    is_quoted = len(text) > 2 and text[0] == text[-1] == '"' and text.count('"') == 2
    return text[1:-1] if is_quoted else text


class Settings:
    """The values that the commands in `OF_A_JOB` have for one job."""

    def __init__(self, commands: Commands, values: dict[str, str]) -> None:
        self.reading = commands.reading
        self.line = commands.line
        self._values = values

    def text(self, command: str) -> str:
        return self._values.get(command, "")

    def get(self, command: str, read: Callable[[str], T], default: D) -> T | D:
        with blaming(self.line(command)):
            return read(text) if (text := self.text(command)) else default

    def pass_over(self, command: str, reason: str) -> None:
        self.reading.notice(self.line(command), f"{command} is passed over, since {reason}")


def unused(definitions: Iterable[tuple[str, Definition]], reading: Reading) -> Iterator[tuple[Line, str]]:
    """Yields a notice for each line that is no command, and that nothing uses as a macro."""
    known = [*OF_A_JOB, *_OF_A_TASK, *_ALWAYS_MET, *_PASSED_OVER, *_REFUSED]
    strays = [
        each
        for key, each in definitions
        if each.line.number and key not in reading.used and not key.startswith("my.")
        if key not in _NAMES and key not in known
    ]
    for stray in strays[:20]:
        close = get_close_matches(stray.name.lower()[:80], known, n=1, cutoff=0.75)
        hint = f"did you mean {close[0]}?" if close else "is it a typo?"
        yield stray.line, f"{clip(stray.name, 80)} is passed over, since nothing uses it; {hint}"
    if strays[20:]:
        yield strays[20].line, f"nothing uses this line either, nor {len(strays) - 21} later ones"
