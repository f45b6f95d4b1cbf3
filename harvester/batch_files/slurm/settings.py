"""The options that are in force for one job, and the notices about them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from harvester.batch_files.plan import Line, Refused
from harvester.batch_files.slurm.command_line import Setting
from harvester.batch_files.slurm.options import SBATCH_OPTIONS, Takes, Treatment
from harvester.errors import HarvesterError
from harvester.formatting.text import check_text

_Parsed = TypeVar("_Parsed")

MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")


class Settings:
    """The last use of each option counts. Only that one is checked, or gets a notice."""

    def __init__(self, *sources: Iterable[Setting]) -> None:
        """Each source, such as the script or the command line, overrides those before it."""
        self._by_name: dict[str, Setting] = {}
        self._notices: dict[str, None] = {}
        for source in sources:
            self._add(list(source))
        for setting in self._by_name.values():
            if setting.option.treatment is Treatment.REFUSED:
                raise self.refusal(setting.option.name, setting.option.reason)
            if setting.option.treatment is Treatment.PASSED_OVER:
                self.pass_over(setting.option.name, setting.option.reason)
            self.read(setting.option.name, _check_characters)

    def _add(self, source: list[Setting]) -> None:
        memory = {each.option.name: each for each in source if each.option.name in MEMORY_OPTIONS}
        if len(memory) > 1:
            first, second, *_ = memory.values()
            raise Refused(second.line, f"{second} cannot go with {first}, as in Slurm; keep one of them")
        for name in MEMORY_OPTIONS if memory else ():
            self._by_name.pop(name, None)
        for setting in source:
            if setting.option.name == "requeue":
                self._by_name.pop("no-requeue", None)
            self._by_name[setting.option.name] = setting

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def text(self, name: str) -> str:
        """Returns an option's value as it was written, or nothing if the option was not given."""
        return self._by_name[name].value if name in self else ""

    def read(self, name: str, parse: Callable[[str], _Parsed]) -> _Parsed | None:
        """Parses an option's value, if it was given. An error of the parser's is given the option's line."""
        if name not in self:
            return None
        try:
            return parse(self.text(name))
        except HarvesterError as error:
            raise self.refusal(name, str(error)) from None

    def line_of(self, *names: str) -> Line | None:
        """Returns the line of the first of these options that was given."""
        return next((self._by_name[name].line for name in names if name in self), None)

    def refusal(self, name: str, problem: str) -> Refused:
        setting = self._by_name[name]
        return Refused(setting.line, f"{setting}: {problem}")

    def pass_over(self, name: str, reason: str) -> None:
        self.note(name, f"is passed over: {reason}")

    def note(self, name: str, remark: str) -> None:
        """Adds a notice, in which the remark follows the option."""
        setting = self._by_name[name]
        self._notices[f"{setting.line}: {setting} {remark}"] = None

    @property
    def notices(self) -> tuple[str, ...]:
        return tuple(self._notices)


def settings_in(variables: Mapping[str, str]) -> Iterator[Setting]:
    """Yields the options that variables such as SBATCH_PARTITION set."""
    for option in SBATCH_OPTIONS:
        if option.variable not in variables:
            continue
        value = variables[option.variable]
        if option.takes is not Takes.NOTHING:
            yield Setting(option, value, Line(f"${option.variable}"))
        elif value.lower() in ("", "yes") or (value.isdecimal() and value.strip("0")):
            yield Setting(option, "", Line(f"${option.variable}"))


def _check_characters(value: str) -> None:
    try:
        check_text(value)
    except HarvesterError:  # Its message would show the value.
        raise HarvesterError("this is not UTF-8 text; save it again as UTF-8") from None
