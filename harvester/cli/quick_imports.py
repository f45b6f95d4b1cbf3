"""Makes a command's imports quicker. They take most of a short command's time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OPTIONAL_FOR_MSGSPEC = "typing_extensions"


@contextmanager
def quick_imports() -> Iterator[None]:
    """Loads msgspec, and keeps the garbage collector away from all that the body imports.

    Modules last as long as the process, so searching them for garbage finds none.
    """
    gc.disable()
    try:
        _import_msgspec_alone()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_msgspec_alone() -> None:
    """Imports msgspec as if its optional back-port of `typing` were absent, since our types need none.

    That module brings in `inspect`, and the two take longer than msgspec itself.
    """
    if _OPTIONAL_FOR_MSGSPEC in sys.modules:
        return
    sys.modules[_OPTIONAL_FOR_MSGSPEC] = None  # type: ignore[assignment]
    try:
        import msgspec  # noqa: F401
    finally:
        del sys.modules[_OPTIONAL_FOR_MSGSPEC]
