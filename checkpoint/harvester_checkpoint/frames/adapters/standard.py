"""Saves the objects of the standard library that `pickle` refuses, or would get wrong."""

import _thread
import contextvars
import functools
import gc
import itertools
import os
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from harvester_checkpoint.frames import memory
from harvester_checkpoint.frames.adapters import Adapter
from harvester_checkpoint.frames.heap import caches
from harvester_checkpoint.frames.heap.instances import blank
from harvester_checkpoint.frames.heap.recipe import Recipe, call_method, call_with_keywords, finally_
from harvester_checkpoint.frames.refusal import SAVE_THE_PROCESS, Unsavable

_DIALECT = (
    "delimiter",
    "doublequote",
    "escapechar",
    "lineterminator",
    "quotechar",
    "quoting",
    "skipinitialspace",
    "strict",
)
_OLD_VALUE_IN_TOKEN = 32
_OUTER_IN_DECIMAL_MANAGER = 24


def _lock(lock: Any) -> Recipe:
    return Recipe(_thread.allocate_lock, (), [(call_method, "acquire")] if lock.locked() else [])


def _reentrant_lock(lock: Any) -> Recipe:
    count = int(_thread.RLock.__repr__(lock).partition("count=")[2].split()[0])
    return Recipe(blank, (_thread.RLock, type(lock)), [(call_method, "acquire")] * count)


def _ended_thread() -> object:
    handle = import_module("_thread").start_joinable_thread(int)
    handle.join()
    return handle


def _random(generator: object) -> Recipe:
    base = sys.modules["_random"].Random
    return Recipe(blank, (base, type(generator)), [(base.setstate, base.getstate(generator))])


def _match(match: Any) -> Recipe:
    for start, name in itertools.product((match.pos, match.start()), ("search", "match", "fullmatch")):
        again = getattr(match.re, name)(match.string, start, match.endpos)
        if again and (again.regs, again.lastindex) == (match.regs, match.lastindex):
            return Recipe(call_method, (match.re, name, match.string, start, match.endpos))
    raise Unsavable("a match that cannot be found again")


def _csv_reader(reader: Any) -> Recipe:
    lines = next(each for each in gc.get_referents(reader) if hasattr(type(each), "__next__"))
    return Recipe(_reader, (lines, reader.dialect, reader.line_num))


def _reader(lines: Any, dialect: object, line_number: int) -> object:
    reader = import_module("_csv").reader(itertools.chain(itertools.repeat("", line_number), lines), dialect)
    for _ in range(line_number):
        next(reader)
    return reader


def _csv_writer(writer: Any) -> Recipe:
    write = next(each for each in gc.get_referents(writer) if callable(each) and not isinstance(each, type))
    return Recipe(sys.modules["_csv"].writer, (SimpleNamespace(write=write), writer.dialect))


def _csv_dialect(dialect: Any) -> Recipe:
    return Recipe(call_with_keywords, (type(dialect), {name: getattr(dialect, name) for name in _DIALECT}))


def _context_variable(variable: contextvars.ContextVar[Any]) -> Recipe:
    try:
        default = {"default": contextvars.Context().run(variable.get)}
    except LookupError:
        default = {}
    return Recipe(call_with_keywords, (contextvars.ContextVar, default, variable.name))


def _token(token: contextvars.Token[Any]) -> Recipe:
    had = () if token.old_value is token.MISSING else (token.old_value,)
    return Recipe(_token_for, (token.var, had, repr(token).startswith("<Token used")))


def _token_for(variable: contextvars.ContextVar[Any], had: tuple[object, ...], is_used: bool) -> object:
    as_it_was = variable.set(had[0] if had else None)
    token = variable.set(None)
    if not had:
        memory.word(id(token) + _OLD_VALUE_IN_TOKEN).value = 0
    if is_used:
        variable.reset(token)
    variable.reset(as_it_was)
    return token


def _decimal_manager(outer: object) -> object:
    decimal = import_module("_decimal")
    decimal.setcontext(outer)  # The job's current one is set after all objects are made.
    return decimal.localcontext()


def _key_wrapper(wrapper: Any) -> Recipe:
    compare, *value = (each for each in gc.get_referents(wrapper) if each is not type(wrapper))
    return Recipe(functools.cmp_to_key(compare), value) if value else Recipe(functools.cmp_to_key, (compare,))


def _type_variable(variable: Any) -> Recipe:
    options = {name: getattr(variable, f"__{name}__") for name in ("bound", "covariant", "contravariant")}
    return Recipe(call_with_keywords, (type(variable), options, variable.__name__, *variable.__constraints__))


def _entry(path: Any) -> object:
    return _listing(os.path.dirname(path))[path]


@functools.lru_cache(maxsize=8)
def _listing(folder: Any) -> dict[Any, object]:
    return {entry.path: entry for entry in os.scandir(folder)}


def _ended_listing() -> object:
    """Returns a closed `scandir` iterator. An open one holds a descriptor, and so is never saved."""
    with os.scandir() as listing:
        return listing


def _queue(queue: Any) -> Recipe:
    """Saves a queue. The only way to see its items is to take them out and put them back."""
    items = [queue.get() for _ in range(queue.qsize())]
    for item in items:
        queue.put(item)
    return Recipe(
        blank,
        (sys.modules["_queue"].SimpleQueue, type(queue)),
        [(call_method, "put", item) for item in items],
    )


def _socket(socket: Any) -> Recipe:
    if socket.fileno() != -1:
        raise Unsavable("an open socket", "close it before the long loop")
    return Recipe(blank, (sys.modules["_socket"].socket, type(socket)))


def _database(connection: Any) -> Recipe:
    try:
        connection.total_changes  # noqa: B018
    except connection.ProgrammingError:
        return Recipe(type(connection), (":memory:",), [(finally_, call_method, "close")])
    raise Unsavable("an open SQLite connection", "open it inside the loop, and close it each time")


def _child(process: Any) -> None:
    if process.returncode is None:
        raise Unsavable("a child process", "wait for it before the long loop")


def _pointer(_: object) -> None:
    raise Unsavable("a C library or a pointer", f"give it an adapter; {SAVE_THE_PROCESS}")


ADAPTER = Adapter(
    recipes={
        "_thread.lock": _lock,
        "_thread.RLock": _reentrant_lock,
        "_thread._local": lambda local: Recipe(blank, (_thread._local, type(local))),
        "_thread._ThreadHandle": lambda handle: Recipe(_ended_thread if handle.is_done() else type(handle)),
        "_random.Random": _random,
        "re.Match": _match,
        "_csv.reader": _csv_reader,
        "_csv.writer": _csv_writer,
        "_csv.Dialect": _csv_dialect,
        "_struct.Struct": lambda packer: Recipe(type(packer), (packer.format,)),
        "_contextvars.ContextVar": _context_variable,
        "_contextvars.Token": _token,
        "decimal.ContextManager": lambda manager: Recipe(
            _decimal_manager, (memory.field(manager, _OUTER_IN_DECIMAL_MANAGER),)
        ),
        "functools._lru_cache_wrapper": caches.recipe,
        "functools.KeyWrapper": _key_wrapper,
        "typing.TypeVar": _type_variable,
        **{f"{name}.DirEntry": lambda entry: Recipe(_entry, (entry.path,)) for name in ("posix", "nt")},
        "posix.ScandirIterator": lambda _: Recipe(_ended_listing),
        "_queue.SimpleQueue": _queue,
        "typing.TypeAliasType": lambda alias: Recipe(type(alias), (alias.__name__, alias.__value__)),
        "_socket.socket": _socket,
        "sqlite3.Connection": _database,
        "subprocess.Popen": _child,
        "ctypes.CDLL": _pointer,
    },
    understood=("charset_normalizer", "yaml", "markupsafe", "regex", "psutil", "pydantic_core", "wrapt"),
)
