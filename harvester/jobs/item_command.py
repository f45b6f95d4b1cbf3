"""Builds an item's own command, from the job's command and the item's row, or from the item's setup."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import msgspec

from harvester.errors import HarvesterError
from harvester.jobs import arrays
from harvester.model import JobSpec
from harvester.protocol.transfer import Transfer
from harvester_checkpoint.store.blobs import StoreError
from harvester_checkpoint.store.manifest import Manifest

if TYPE_CHECKING:
    from harvester.model.task_setup import TaskSetup

_PAGE_BYTES_MAX = 512 << 20
_SETUPS = "setups"
_SETUPS_A_PAGE = 512
_Value = TypeVar("_Value")


class ItemCommand(NamedTuple):
    command: tuple[str, ...]
    label: str | None = None
    """An array's task has this number. Any other task has none."""
    values: Mapping[str, str] = {}
    """These replace the placeholders, by name."""
    variables: tuple[str, ...] = ()
    """These variables hold placeholders."""
    setup: "TaskSetup | None" = None

    def environment(self, shared: Mapping[str, str]) -> dict[str, str]:
        """Returns this task's variables, given those that all of the job's tasks share."""
        environment = dict(shared)
        for name in environment.keys() & self.variables:
            (environment[name],) = arrays.fill([shared[name]], self.values)
        if self.setup:
            environment |= self.setup.variables
        if self.label is not None:
            environment["HARVESTER_TASK"] = self.label
        return environment


class _Pages(Generic[_Value]):
    """Reads the attachments that hold one value for each item, and keeps the last one that it has read."""

    def __init__(self, inputs: Manifest, kind: str, size: int, page_type: type[list[_Value]]) -> None:
        self._attachments = inputs.attachments
        self._kind = kind
        self._size = size
        self._page_type = page_type
        self._name = ""
        self._page: list[_Value] = []

    def of(self, item: int, transfer: Transfer) -> _Value | None:
        if (blob := self._attachments.get(name := f"{self._kind}/{item // self._size}")) is None:
            return None
        try:
            if name != self._name and blob.size <= _PAGE_BYTES_MAX:
                self._page = msgspec.msgpack.decode(b"".join(transfer.read(blob)), type=self._page_type)
                self._name = name
            return (self._page if name == self._name else [])[item % self._size]
        except (ValueError, IndexError) as error:
            raise StoreError(f"its {self._kind} are malformed: {error}") from error


class Rows:
    def __init__(self, inputs: Manifest) -> None:
        self._pages = _Pages(inputs, arrays.ROWS, arrays.ROWS_A_PAGE, list[list[str]])

    def of(self, item: int, transfer: Transfer) -> list[str]:
        """Returns an item's row, which is empty if the job has no rows."""
        return self._pages.of(item, transfer) or []


class Setups(_Pages["TaskSetup"]):
    """Gives each item's own setup, if the job has such. A job that is no array has that of item 0."""

    def __init__(self, inputs: Manifest) -> None:
        from harvester.model.task_setup import TaskSetup  # `remote-run` reads rows, but no setups.

        super().__init__(inputs, _SETUPS, _SETUPS_A_PAGE, list[TaskSetup])


def pages_of_setups(setups: Iterable["TaskSetup"]) -> dict[str, bytes]:
    try:
        return arrays.pages_of(setups, _SETUPS, _SETUPS_A_PAGE)
    except UnicodeError:
        raise HarvesterError("a command, variable or path of the job is not UTF-8 text; rename it") from None


class ItemCommands:
    def __init__(self, spec: JobSpec, inputs: Manifest) -> None:
        self._spec = spec
        self._labels = arrays.Labels(spec.sweep)
        self._rows = Rows(inputs)
        self._setups = Setups(inputs)

    def of(self, item: int | None, transfer: Transfer) -> ItemCommand:
        sweep = self._spec.sweep
        label = str(self._labels.of(item)) if sweep and item is not None else None
        if setup := self._setups.of(item or 0, transfer):
            return ItemCommand(setup.command, label, setup=setup)
        if sweep is None or item is None or label is None:
            return ItemCommand(self._spec.command)
        values = dict(zip(sweep.columns, self._rows.of(item, transfer), strict=False)) or {"": label}
        return ItemCommand(tuple(arrays.fill(self._spec.command, values)), label, values, sweep.variables)
