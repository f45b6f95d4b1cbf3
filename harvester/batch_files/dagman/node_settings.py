"""Reads the commands that set something for one node, or for `ALL_NODES`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from harvester.batch_files.dagman.graph import Node, Script
from harvester.batch_files.dagman.statements import Words
from harvester.batch_files.plan import Refused
from harvester.formatting.text import clip

_VARIABLE = re.compile(r'(\+?[\w.]++)\s*+=\s*+"((?:[^"\\]|\\.)*+)"\s*', re.ASCII)
_ESCAPE = re.compile(r'\\(["\\])')
_MISSING_MACROS = ("$EXIT_CODES", "$EXIT_CODE_COUNTS", "$JOB_ABORT_COUNT", "$FUTILE_COUNT")
_DEBUG_STREAMS = {"STDOUT": ("stdout",), "STDERR": ("stderr",), "ALL": ("stdout", "stderr")}


@dataclass(frozen=True)
class Setting:
    """A change to the node that is named `target`."""

    target: str
    fields: dict[str, object] = field(default_factory=dict)
    """These are new values for the node's fields."""
    macros: dict[str, str] = field(default_factory=dict)
    appends: bool | None = None
    """None leaves it to the DAG's configuration whether the macros are appended or prepended."""

    def apply(self, node: Node, *, appends_by_default: bool) -> None:
        vars(node).update(self.fields)
        appends = appends_by_default if self.appends is None else self.appends
        for name, value in self.macros.items():
            node.prepended.pop(name, None)
            node.appended.pop(name, None)
            (node.appended if appends else node.prepended)[name] = value


def _read_vars(words: Words) -> Setting:
    target = words.take()
    appends = True if words.takes("APPEND") else False if words.takes("PREPEND") else None
    text = words.take_rest()
    macros: dict[str, str] = {}
    position = 0
    while position < len(text) or not macros:
        if not (found := _VARIABLE.match(text, position)):
            raise words.refusal(f"{clip(text[position:], 40)!r} is no name with a value in double quotes")
        if found[1].lower().startswith("queue"):
            raise Refused(words.line, "a variable's name cannot begin with queue; choose another")
        macros[found[1]] = _ESCAPE.sub(r"\1", found[2])
        position = found.end()
    return Setting(target, macros=macros, appends=appends)


def _read_script(words: Words) -> Setting:
    """Reads a script. One for `HOLD` never runs, so it sets no field."""
    defer_code, defer_s = (words.take_integer(), words.take_integer(0)) if words.takes("DEFER") else (None, 0)
    debug_file = words.take() if words.takes("DEBUG") else ""
    debug_streams = _DEBUG_STREAMS[words.take_one_of(*_DEBUG_STREAMS)] if debug_file else ()
    moment = words.take_one_of("PRE", "POST", "HOLD")
    target = words.take()
    script = Script(
        line=words.line,
        program=words.take(),
        arguments=tuple(words.take_rest().split()),
        defer_code=defer_code,
        defer_s=defer_s,
        debug_file=debug_file,
        debug_streams=debug_streams,
    )
    for word in (each for each in script.arguments if each.upper() in _MISSING_MACROS):
        raise Refused(words.line, f"{word} is not supported; use $RETURN, $FAILED_COUNT or the node's log")
    return Setting(target, {} if moment == "HOLD" else {moment.lower(): script})


def _read_retry(words: Words) -> Setting:
    target = words.take()
    retries = words.take_integer(0)
    unless_exit = words.take_integer() if words.takes("UNLESS-EXIT") else None
    return Setting(target, {"retries": retries, "unless_exit": unless_exit})


def _read_abort(words: Words) -> Setting:
    target = words.take()
    abort_code = words.take_integer()
    abort_return = words.take_integer(0) if words.takes("RETURN") else None
    if abort_return is not None and abort_return > 255:
        raise words.refusal("an exit code is at most 255")
    return Setting(target, {"abort_code": abort_code, "abort_return": abort_return})


SETTINGS: dict[str, tuple[str, Callable[[Words], Setting]]] = {
    "VARS": ('NODE [PREPEND|APPEND] name="value" ...', _read_vars),
    "SCRIPT": ("[DEFER CODE SECONDS] [DEBUG FILE STREAM] PRE|POST NODE PROGRAM [ARGUMENTS]", _read_script),
    "RETRY": ("NODE COUNT [UNLESS-EXIT CODE]", _read_retry),
    "ABORT-DAG-ON": ("NODE CODE [RETURN CODE]", _read_abort),
    "PRE_SKIP": ("NODE CODE", lambda words: Setting(words.take(), {"pre_skip_code": words.take_integer(1)})),
    "PRIORITY": ("NODE NUMBER", lambda words: Setting(words.take(), {"priority": words.take_integer()})),
    "CATEGORY": ("NODE NAME", lambda words: Setting(words.take(), {"category": words.take()})),
    "DONE": ("NODE", lambda words: Setting(words.take(), {"is_done": True})),
}
"""For each keyword, this has its usage and its reader."""
