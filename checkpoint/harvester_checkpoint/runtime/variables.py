"""Finds the script's own variables, and the objects that they lead to."""

import gc
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType

_OBJECTS_MAX = 20_000
_MEMBERS_MAX = 200
"""Only this many members of a container are looked at, so that a large heap does not delay a save."""
_ATOMS = {int, float, complex, bool, str, bytes, type(None)}
_NOT_ENTERED = (type, ModuleType, CodeType, FrameType)

_IS_A_FUNCTION = 1
"""This flag of a code object is `inspect.CO_OPTIMIZED`."""
_ONLY_THE_FRAMES = 3
"""`of_frame` counts this many references to a frame's copy of its variables if the script holds none."""

Named = tuple[str, object]


def is_own(file: object, work_folder: str) -> bool:
    """Returns whether a file is the job's own code, and not a library's."""
    if file == getattr(sys.modules["__main__"], "__file__", "<string>"):
        return True
    return isinstance(file, str) and file.startswith(work_folder) and "site-packages" not in file


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def of_frame(frame: FrameType) -> dict[str, object]:
    """Returns a frame's variables.

    Before Python 3.13, a function's frame keeps the copy that it makes of them. That is emptied here, since
    it would keep a file open after the script has let go of it.
    """
    scope = frame.f_locals
    found = dict(scope)
    is_a_copy = type(scope) is dict and frame.f_code.co_flags & _IS_A_FUNCTION
    if is_a_copy and frame.f_trace is None and sys.getrefcount(scope) <= _ONLY_THE_FRAMES:
        scope.clear()
    return found


def of_script(work_folder: str) -> list[Named]:
    """Returns the variables of the job's own modules, and of its functions that this thread is running."""
    frames = (frame for frame in stack(sys._getframe()) if is_own(frame.f_code.co_filename, work_folder))
    modules = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    scopes = [of_frame(frame) for frame in frames]
    scopes += (scope for scope in modules if is_own(scope.get("__file__"), work_folder))
    named = (each for scope in scopes for each in list(scope.items()))
    return [(name, value) for name, value in named if not str(name).startswith("__")]


def reachable(roots: Iterable[Named], not_entered: Collection[int] = ()) -> Iterator[Named]:
    """Yields the objects nearest to the roots, each with its root's name. No module or class is entered."""
    pending = deque(roots)
    seen = set(not_entered)
    while pending and len(seen) < _OBJECTS_MAX:
        name, value = pending.popleft()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        yield name, value
        if len(pending) < _OBJECTS_MAX:
            pending += ((name, part) for part in _parts(value) if type(part) not in _ATOMS)


def _parts(value: object) -> Iterable[object]:
    if issubclass(type(value), _NOT_ENTERED):
        return ()
    if type(value) is FunctionType:
        return (*(value.__closure__ or ()), *(value.__defaults__ or ()))
    if type(value) is BuiltinFunctionType:
        return (value.__self__,)
    if type(value) is dict:
        return () if "__builtins__" in value else [*islice(value.values(), _MEMBERS_MAX)]
    if type(value) in (list, tuple, set, frozenset, deque):
        return [*islice(value, _MEMBERS_MAX)]  # type: ignore[call-overload]
    return gc.get_referents(value)[:_MEMBERS_MAX]
