"""Defines the messages of the local socket. A caller's first message says what the connection is for."""

from msgspec import Struct

from harvester.ipc.limits import AdminLimits
from harvester.model import LongText, Seconds, ShortText
from harvester.model.views import Finding, StatusView

PROTOCOL = 2


class Message(Struct, frozen=True, tag=True):
    pass


class ToAgent(Message, frozen=True):
    pass


class FromAgent(Message, frozen=True):
    pass


class Refused(FromAgent, frozen=True):
    message: str


# The owner sends these. Each is answered with a status, once it has been acted on.


class GetStatus(ToAgent, frozen=True):
    pass


class SubscribeStatus(ToAgent, frozen=True):
    """Asks for a status now, at each change, and at least every `FOLLOW_S`."""


FOLLOW_S = 20.0


class Pause(ToAgent, frozen=True):
    duration_s: Seconds | None


class Resume(ToAgent, frozen=True):
    pass


class Clear(ToAgent, frozen=True):
    """Sends every guest away now."""


class SetRule(ToAgent, frozen=True):
    name: ShortText
    value: LongText


class ResetRules(ToAgent, frozen=True):
    pass


class Status(FromAgent, frozen=True):
    view: StatusView
    is_paused: bool
    """This is true if a person has paused the machine, so that resuming would end the pause."""
    cpus: int
    memory_bytes: int
    """Like `cpus`, this is the whole machine's, and not only what is lent."""
    chosen_rules: tuple[str, ...] = ()
    """The owner has set these rules, which override `config.toml`."""
    limits: AdminLimits = AdminLimits()


class ListPrograms(ToAgent, frozen=True):
    """Asks for `Programs`, which the tray offers for the rule on busy programs."""


class Programs(FromAgent, frozen=True):
    names: tuple[str, ...]
    """These are the caller's own programs that use the most memory."""


class RunChecks(ToAgent, frozen=True):
    """Asks the agent to run the checks of `harvester doctor`, and to answer with `Findings`."""


class Findings(FromAgent, frozen=True):
    findings: list[Finding]


# A login's watcher sends these. It cannot say "idle": it reports input, and that its sensor still works.


class RegisterWatcher(ToAgent, frozen=True):
    """Starts a watcher's connection. The agent answers with `SensorConfig`, at once and at each change."""

    login: ShortText | None
    """This is the system's name for the login, if it is known.

    It counts only among the caller's own logins.
    """


class SensorConfig(FromAgent, frozen=True):
    """Tells a watcher which sensors to use, and whether guests are running so that it must watch closely."""

    closely: bool
    idle_after_s: Seconds
    sensors: tuple[str, ...]
    """These are the sensors to use, if `--sensors` names any."""
    keep_awake: bool = False
    """The watcher must ask its desktop not to suspend the machine for idleness."""
    is_resting: bool = False
    """The sensors need no timers, since the agent sends this message again whenever it wants them to look."""


class KeepingAwake(ToAgent, frozen=True):
    """Says whether a watcher's desktop has agreed not to suspend the machine for idleness."""

    is_held: bool


class InputSeen(ToAgent, frozen=True):
    ago_s: Seconds
    kind: LongText


class SensorStatus(ToAgent, frozen=True):
    sensor: ShortText
    trouble: LongText | None
