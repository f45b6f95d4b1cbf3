"""Turns the options `--grid NAME=A,B,C` into the rows of an array, with one row for each combination."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import product

from harvester.client.array_input import LIST_BYTES_MAX, ParsedArray, check_filled, placeholders
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, some_of
from harvester.formatting.units import format_size
from harvester.host.terminal import notice
from harvester.jobs import arrays
from harvester.jobs.request import variables_to_fill
from harvester.model import Sweep

_NAME = re.compile(r"\w[\w.-]{0,63}")
_RANGE = re.compile(r"\d+(-|\.\.)\d+")
_NAMES_MAX = 100

_Axes = dict[str, list[str]]


def read_grid(options: Sequence[str], command: Sequence[str], env: Mapping[str, str]) -> ParsedArray:
    """Returns every combination of the values. The last name changes fastest, as in nested loops."""
    variables = variables_to_fill(env)
    try:
        axes = _read_axes(options)
        _check_names(axes, [*command, *(env[name] for name in variables)])
        size = _checked_size(axes)
        check_filled(command, env, {name: max(values, key=len) for name, values in axes.items()})
    except HarvesterError as error:
        raise HarvesterError(f"--grid: {error}") from None
    return ParsedArray(
        Sweep(((1, size, 1),), tuple(axes), variables), arrays.pages_of(product(*axes.values()))
    )


def _read_axes(options: Sequence[str]) -> _Axes:
    if len(options) > _NAMES_MAX:
        raise HarvesterError(f"a grid has at most {_NAMES_MAX} names; put the rows in a file for --each")
    axes: _Axes = {}
    for option in options:
        name, has_values, listed = (part.strip() for part in option.partition("="))
        if not (has_values and _NAME.fullmatch(name)):
            raise HarvesterError(
                f"{clip(option, 40)!r} is not a name with its values; write it like rate=0.1,0.5"
            )
        if name in axes:
            raise HarvesterError(f"{name} is given twice; list all of its values in one --grid")
        axes[name] = _read_values(name, listed)
    return axes


def _read_values(name: str, listed: str) -> list[str]:
    values = [value.strip() for value in listed.split(",")]
    if not all(values):
        raise HarvesterError(f"{name} has an empty value; write it like {name}=A,B,C")
    value, times = Counter(values).most_common(1)[0]
    if times > 1:
        raise HarvesterError(f"{name} has the value {clip(value, 40)} twice; keep one of them")
    if _RANGE.fullmatch(listed):
        notice(f"--grid: {name}={listed} is one value, and not a range; for a range, list its values")
    return values


def _check_names(axes: _Axes, templates: Sequence[str]) -> None:
    choices = some_of([f"{{{name}}}" for name in axes])
    named = list(placeholders(templates))
    folded = [name.casefold() for name in axes]
    for name, is_sure in named:
        if name in axes:
            continue
        is_misspelled = get_close_matches(name.casefold().partition(":")[0], folded, cutoff=0.8)
        if is_sure or is_misspelled or (not name and "{}" in templates):
            raise HarvesterError(
                f"{{{name}}} is not among its names, which are {choices}; "
                f"for the braces themselves, write {{{{{name}}}}}"
            )
        if name.isidentifier():
            notice(f"{{{name}}} is not a name of the grid, so it is passed on as it is")
    used = {name for name, _ in named}
    for name in axes:
        if name not in used:
            raise HarvesterError(f"nothing uses {name}; put {{{name}}} in an argument or in --env")


def _checked_size(axes: _Axes) -> int:
    """Counts the combinations, and refuses too many of them before any is made."""
    size = math.prod(map(len, axes.values()))
    if size > arrays.ITEMS_MAX:
        raise HarvesterError(f"{arrays.TOO_MANY}, and that is {size:,}; give fewer values")
    size_bytes = sum(len(",".join(values).encode()) * (size // len(values)) for values in axes.values())
    if size_bytes > LIST_BYTES_MAX:
        raise HarvesterError(
            f"its {size:,} rows are over the limit of {format_size(LIST_BYTES_MAX)}; "
            "give fewer or shorter values"
        )
    return size
