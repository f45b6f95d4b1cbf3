"""`JobRequest`, which is what every front end builds from its user's options."""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from harvester.errors import HarvesterError
from harvester.formatting.text import clip, suggestion
from harvester.jobs.arrays import PLACEHOLDER
from harvester.jobs.options import OPTIONS, Option
from harvester.model import (
    COMMAND_BYTES_MAX,
    LONG_TEXT_MAX,
    NOTIFY_MAX,
    PARENTS_MAX,
    RESOURCES_MAX,
    TAGS_MAX,
    Array,
    Calls,
    CheckpointMode,
    Condition,
    Gang,
    JobKind,
    JobSpec,
    MigrationMode,
    Probe,
    Service,
    Single,
    Sweep,
    TimeWarning,
)
from harvester_checkpoint.store.blobs import Blob

_UNITS_OF_BARE_NUMBERS = {"memory": "B", "time": "s"}


class InvalidRequest(HarvesterError):
    """The options of a job contradict each other."""


class JobRequest(Struct, frozen=True, kw_only=True):
    """A job's options, each parsed and all checked against each other. An invalid request cannot be made."""

    name: str | None = None
    on: str | None = None
    """This may be "auto", which the front end resolves."""
    cpus: int = 1
    gpus: int = 0
    memory_bytes: int = 0
    time_s: float | None = None
    require: str | None = None
    retries: int = 0
    inputs: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    python: str | None = None
    extras: tuple[str, ...] = ()
    image: str | None = None
    saving: CheckpointMode = CheckpointMode.AUTO
    checkpoint_every_s: float | None = None
    checkpoint_signal: str | None = None
    migrate: MigrationMode = MigrationMode.AUTO
    network: bool = False
    listens: bool = False
    queue: str = "default"
    priority: int = 0
    after: tuple[str, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    stay: bool = False
    notify: tuple[str, ...] = ()
    nodes: int = 1
    sweep: Sweep | None = None
    replicas: int = 1
    takes_calls: bool = False
    """The job's work is an executor's calls."""
    at_once: int = 0
    service: bool = False
    copies: int | None = None
    probe: Probe | None = None
    runs_entrypoint: bool = False
    """The image's entrypoint is put before each task's own command. Only a plan's job can ask for this."""
    # The rest have no option of `remote-run`. The fields of `JobSpec` say what they mean.
    number: int | None = None
    conditions: tuple[Condition, ...] = ()
    any_condition: bool = False
    not_before: float | None = None
    inputs_open_s: float = 0.0
    held: bool = False
    time_warning: TimeWarning | None = None
    restart_code: int | None = None
    may_ask_to_restart: bool = False
    may_exceed_memory: bool = False
    success_code: int = 0
    final_codes: tuple[int, ...] = ()
    tags: tuple[tuple[str, str], ...] = ()
    entry_points: tuple[tuple[str, str], ...] = ()
    submitted_as: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise InvalidRequest(problem)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object], allowed: Collection[str]) -> "JobRequest":
        """Reads the keyword arguments of a Python call, and raises as a Python function would."""
        for name in keywords.keys() - allowed:
            raise TypeError(f"there is no option {name!r} here; {suggestion(name, allowed)}")
        given = (option for option in OPTIONS if keywords.get(option.name) is not None)
        fields: dict[str, Any] = {
            option.field: _read_keyword(option, keywords[option.name]) for option in given
        }
        try:
            return cls(**fields)
        except InvalidRequest as error:
            raise ValueError(str(error).replace("--", "")) from None

    def replace(self, **changes: Any) -> "JobRequest":
        """Returns a changed copy, which is checked like a new request."""
        return JobRequest(**asdict(self) | changes)

    @property
    def env(self) -> dict[str, str]:
        return dict(self.variables)

    @property
    def kind(self) -> JobKind:
        if self.service:
            return Service(self.copies or 1, self.probe)
        if self.takes_calls:
            return Calls(self.at_once)
        if self.sweep:
            sweep = replace(self.sweep, variables=variables_to_fill(self.env))
            return Array(sweep, self.replicas, self.at_once)
        if self.replicas > 1:
            return Array(None, self.replicas, self.at_once)
        return Gang(self.nodes) if self.nodes > 1 else Single()

    def to_spec(self, command: tuple[str, ...], default_name: str) -> JobSpec:
        """Returns the part of the specification that the options decide. Its inputs are still empty."""
        return JobSpec(
            command=command,
            inputs=Blob(0, ()),
            kind=self.kind,
            name=clip(default_name if self.name is None else self.name, LONG_TEXT_MAX),
            cpus=self.cpus,
            memory_bytes=self.memory_bytes,
            time_s=self.time_s,
            on=None if self.on == "auto" else self.on,
            require=self.require,
            env=self.env,
            python=self.python,
            saving=self.saving,
            checkpoint_every_s=self.checkpoint_every_s,
            checkpoint_signal=self.checkpoint_signal or "SIGTERM",
            retries=self.retries,
            stay=self.stay,
            gpus=self.gpus,
            network=self.network,
            migrate=self.migrate,
            queue=self.queue,
            priority=self.priority,
            resources=dict(self.resources),
            after=self.after,
            listens=self.listens,
            number=self.number,
            conditions=self.conditions,
            any_condition=self.any_condition,
            not_before=self.not_before,
            inputs_open_s=self.inputs_open_s,
            held=self.held,
            time_warning=self.time_warning,
            restart_code=self.restart_code,
            may_ask_to_restart=self.may_ask_to_restart,
            may_exceed_memory=self.may_exceed_memory,
            success_code=self.success_code,
            final_codes=self.final_codes,
            entry_points=dict(self.entry_points),
            submitted_as=tuple(clip(word, COMMAND_BYTES_MAX) for word in self.submitted_as),
            tags={name: clip(value, LONG_TEXT_MAX) for name, value in self.tags},
        )

    def _problems(self) -> Iterator[str]:
        is_precopied = self.migrate is MigrationMode.PRECOPY
        if self.checkpoint_signal and self.saving is not CheckpointMode.FILES:
            yield "--checkpoint-signal needs --checkpoint files"
        if conflict := self.saving.conflict_with(gpus=self.gpus, nodes=self.nodes):
            yield conflict
        if is_precopied and not self.saving.has_runtime:
            yield f"--migrate precopy copies a running job's memory, which --checkpoint {self.saving} cannot"
        if self.extras and (self.python or self.image):
            yield "--extra cannot go with --python or --image, which install nothing"
        if self.time_s == 0:
            yield "--time must be more than 0; leave it out for no limit"
        if len(self.after) > PARENTS_MAX or len(self.resources) > RESOURCES_MAX:
            yield f"a job takes up to {PARENTS_MAX} of --after, and {RESOURCES_MAX} of --resource"
        if len(self.conditions) > PARENTS_MAX or len(self.tags) > TAGS_MAX:
            yield f"a job takes up to {PARENTS_MAX} conditions, and {TAGS_MAX} tags"
        if len(self.notify) > NOTIFY_MAX:
            yield f"a job takes up to {NOTIFY_MAX} of --notify"
        if len(dict(self.resources)) < len(self.resources):
            yield "--resource names one twice; write NAME=2 for two of it"
        if self.nodes > 1 and is_precopied:
            yield "a parallel job can be saved only with --checkpoint files"
        if self.nodes > 1 and (self.sweep or self.replicas > 1):
            yield "--nodes cannot go with --array, --each, --grid or --replicas"
        yield from self._problems_of_a_service()
        env = self.env
        for name, value in self.variables:
            if env[name] != value:
                yield f"--env sets {name} twice, to different values; keep one of them"

    def _problems_of_a_service(self) -> Iterator[str]:
        if not self.service:
            if self.copies or self.probe:
                yield f"--{'copies' if self.copies else 'probe'} needs --service"
            return
        if self.sweep or self.replicas > 1 or self.nodes > 1 or self.at_once or self.takes_calls:
            yield (
                "--service cannot go with --array, --each, --grid, --at-once, --replicas or --nodes; "
                "--copies runs it on several machines"
            )
        if self.time_s or self.retries:
            flag = "--time" if self.time_s else "--retries"
            yield f"{flag} cannot go with --service, which is restarted until it is cancelled"
        if self.stay:
            yield "--stay cannot go with --service, whose frozen copies are replaced"
        if self.on == "auto":
            yield "--on auto cannot go with --service, which runs in the pool"


def _read_keyword(option: Option, value: object) -> object:
    """Reads a Python value as the text that would follow the option's flag."""
    if option.parse is None or isinstance(value, bool):
        if option.parse is None and isinstance(value, bool):
            return value
        raise ValueError(f"{option.name} cannot be {value!r}")
    if isinstance(value, Mapping):
        texts = [f"{key}={each}" for key, each in value.items()]
    elif isinstance(value, list | tuple):
        texts = [str(each) for each in value]
    else:
        unit = _UNITS_OF_BARE_NUMBERS.get(option.name, "") if isinstance(value, int | float) else ""
        texts = [f"{value}{unit}"]
    if not option.repeats and len(texts) != 1:
        raise ValueError(f"{option.name} takes one value, and was given {len(texts)}")
    try:
        values = tuple(map(option.parse, texts))
    except HarvesterError as error:
        raise ValueError(f"invalid value for {option.name}: {error}") from None
    return values if option.repeats else values[0]


def variables_to_fill(env: Mapping[str, str]) -> tuple[str, ...]:
    """Names the variables that hold placeholders. One that is passed on from the user's shell holds none."""
    return tuple(
        name for name, value in env.items() if PLACEHOLDER.search(value) and value != os.environ.get(name)
    )
