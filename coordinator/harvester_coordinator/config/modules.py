"""Reads the modules that the admin has described in a site's `config.toml`."""

import re

from harvester.config.config_file import ConfigFile, Keys
from harvester.errors import HarvesterError
from harvester.model.modules import Module

_NAME = re.compile(r"\w[\w.+/-]{0,199}", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def read(file: ConfigFile) -> dict[str, Module]:
    return {name: _module(file, ("modules", name)) for name in file.table(("modules",))}


def _module(file: ConfigFile, table: Keys) -> Module:
    if not _NAME.fullmatch(table[-1]):
        raise file.complaint(table, 'a module is named like [modules.gcc] or [modules."gcc/12.2"]')
    for key in file.table(table).keys() - {"prepend", "set"}:
        problem = "a module has only `prepend` and `set`; put a name that holds a dot in quotes"
        raise file.complaint((*table, key), problem)
    return Module(
        folders={keys[-1]: _folders(file, keys) for keys in _variables(file, (*table, "prepend"))},
        variables={keys[-1]: file.parse(keys, _value) for keys in _variables(file, (*table, "set"))},
    )


def _variables(file: ConfigFile, table: Keys) -> list[Keys]:
    for name in file.table(table):
        if not _VARIABLE.fullmatch(name):
            raise file.complaint((*table, name), "a variable's name has only letters, digits and underscores")
    return [(*table, name) for name in file.table(table)]


def _folders(file: ConfigFile, keys: Keys) -> tuple[str, ...]:
    value = file.value(keys)
    folders = tuple(":".join(map(str, value if isinstance(value, list) else [value])).split(":"))
    if not all(folder.startswith("/") and folder.isprintable() for folder in folders):
        raise file.complaint(keys, 'it needs a full path such as "/opt/gcc/bin", or a list of them')
    return folders


def _value(text: str) -> str:
    if not text.isprintable():
        raise HarvesterError("a value is one line of text")
    return text
