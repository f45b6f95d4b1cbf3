"""Watches a job import its libraries, so that a resumed one can import them in the same way."""

from __future__ import annotations

import gc
import os
import sys

from harvester_checkpoint.frames.libraries import parts
from harvester_checkpoint.frames.libraries.baseline import Baseline
from harvester_checkpoint.runtime import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

    Circumstances = tuple[list[str | int], dict[str, str | None], list[str]]
    """`sys.path` and the variables, as they differ from those at the start, and the imports that are barred.
    """
    Import = tuple[str, Circumstances, bool]
    """A module's name, the circumstances of its import, and whether that succeeded."""

_OURS = "harvester_checkpoint."
_OPENERS = ("ctypes", "numpy.ctypeslib")
"""These modules open C libraries on behalf of their callers."""


class Imports:
    """Logs each outermost import of a library, and adds what it made to the baseline."""

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        """`is_own` recognises the job's own files, which are saved whole and are never run again."""
        self.baseline = Baseline()
        self.log: list[Import] = []
        self.descriptors = descriptors.all_open()
        """These descriptors were open when the process started, or were opened by an import."""
        self.first_path = list(sys.path)
        self.importers: dict[str, str] = {}
        """This names, for each module, the outermost import that brought it in."""
        self.c_libraries: dict[str, str] = {}
        """For each package, this names a C library that it opened after its import. "" is the job itself."""
        self._watches_ctypes = False
        self.depth = 0
        self.trouble = ""
        self.first_variables = dict(os.environ)
        self._is_own = is_own
        self._bootstrap: Any = sys.modules["_frozen_importlib"]
        self._load = self._bootstrap._load_unlocked

    def watch(self) -> None:
        def _load_unlocked(spec: ModuleSpec) -> object:
            if not self._enter(spec):
                return self._load(spec)
            module = None
            try:
                return (module := self._load(spec))
            finally:
                self._leave(succeeded=module is not None)

        # Under that file's name it is left out of tracebacks, as the rest of the import system is.
        _load_unlocked.__code__ = _load_unlocked.__code__.replace(co_filename=self._load.__code__.co_filename)
        self._bootstrap._load_unlocked = _load_unlocked
        self._watch_ctypes()
        self.baseline.add_modules(None)

    def _watch_ctypes(self) -> None:
        """Wraps the opening of a C library, once `ctypes` is imported and before it joins the baseline."""
        library_class = getattr(sys.modules.get("ctypes"), "CDLL", None)
        if library_class is None or self._watches_ctypes:
            return
        self._watches_ctypes = True
        open_library = library_class.__init__

        def __init__(library: object, name: object, *arguments: object, **keywords: object) -> None:
            open_library(library, name, *arguments, **keywords)
            caller = sys._getframe(1)
            while caller.f_back and str(caller.f_globals.get("__name__")).startswith(_OPENERS):
                caller = caller.f_back
            if not self.depth:
                package = str(caller.f_globals.get("__name__")).partition(".")[0]
                is_own = self._is_own(caller.f_code.co_filename)
                self.c_libraries["" if is_own else package] = str(name or "the C library")

        library_class.__init__ = __init__

    def stop(self) -> None:
        self._bootstrap._load_unlocked = self._load
        self.baseline = Baseline()

    def circumstances(self) -> Circumstances:
        """Returns what an import depends on.

        The interpreter's own folders go by number, since they may move.
        """
        first = self.first_variables
        variables = dict(os.environ)
        path = [self.first_path.index(each) if each in self.first_path else str(each) for each in sys.path]
        names = (name for name in {**first, **variables} if variables.get(name) != first.get(name))
        barred = [name for name, module in list(sys.modules.items()) if module is None]
        return path, {name: variables.get(name) for name in names}, barred

    def recreate(self, circumstances: Circumstances) -> None:
        path, changes, barred = circumstances
        modules: dict[str, Any] = sys.modules
        for name in [name for name, module in modules.items() if module is None]:
            del modules[name]
        modules |= dict.fromkeys(barred)
        first = self.first_path
        known = (each for each in path if isinstance(each, str) or each < len(first))
        sys.path[:] = (each if isinstance(each, str) else first[each] for each in known)
        numbered = [each for each in path if isinstance(each, int)]
        sys.path += first[max(numbered, default=len(first)) + 1 :]
        wanted = self.first_variables | changes
        for name in {**os.environ, **wanted}:
            if (value := wanted.get(name)) is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != value:
                os.environ[name] = value

    def for_ourselves(self) -> _OwnImports:
        return _OwnImports(self, self._is_own)

    def repeat(self, log: list[Import]) -> None:
        for name, circumstances, succeeded in log:
            self.recreate(circumstances)
            try:
                __import__(name)
            except Exception:
                if succeeded and not name.startswith(_OURS):
                    raise

    def _enter(self, spec: ModuleSpec) -> bool:
        places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
        if any(self._is_own(place) for place in places):
            return False
        self.depth += 1
        if self.depth == 1:
            self._outermost = spec.name, self.circumstances(), descriptors.all_open()
            gc.freeze()  # This tells what the import makes from what was there before.
        return True

    def _leave(self, *, succeeded: bool) -> None:
        self.depth -= 1
        if self.depth:
            return
        name, circumstances, open_before = self._outermost
        self._watch_ctypes()
        new = set(map(id, gc.get_objects()))
        gc.unfreeze()
        self.log.append((name, circumstances, succeeded))
        self.descriptors |= descriptors.all_open().items() - open_before.items()
        collecting = gc.isenabled()
        tracer = sys.gettrace()
        gc.disable()
        if tracer:
            sys.settrace(None)
        try:
            self.importers |= dict.fromkeys(self.baseline.add_modules(new), name)
        except Exception as error:  # The job's import has succeeded, and must not fail for our sake.
            self.trouble = f"the library {name} could not be examined ({error!r})"
        finally:
            if tracer:
                sys.settrace(tracer)
            if collecting:
                gc.enable()


class _OwnImports:
    """Keeps Python's modules, which we import, apart from any of the job's that have the same names.

    Entering it returns the job's own circumstances.
    """

    def __init__(self, imports: Imports, is_own: Callable[[str], bool]) -> None:
        self._imports = imports
        self._is_own = is_own
        self._set_aside: dict[str, Any] = {}

    def __enter__(self) -> Circumstances:
        circumstances = self._imports.circumstances()
        self._path = sys.path
        folders = (os.path.abspath(each) for each in map(str, sys.path) if os.path.isdir(each))
        files = (name for each in folders if self._is_own(each + os.sep) for name in os.listdir(each))
        self._clashes = {name.removesuffix(".py") for name in files} & sys.stdlib_module_names
        self._set_aside = {name: sys.modules.pop(name) for name in self._clashes if self._is_jobs(name)}
        sys.path = list(self._imports.first_path)
        return circumstances

    def __exit__(self, *_: object) -> None:
        sys.path = self._path
        for name in self._clashes:
            if self._imports.importers.get(name, "").startswith(_OURS):
                sys.modules.pop(name, None)
        sys.modules.update(self._set_aside)

    def _is_jobs(self, name: str) -> bool:
        return self._is_own(str(parts.namespace_of(sys.modules.get(name)).get("__file__")))
