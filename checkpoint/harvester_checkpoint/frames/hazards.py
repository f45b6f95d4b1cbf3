"""Finds what a process holds outside its objects, and a checkpoint therefore cannot carry."""

import contextlib
import ctypes
import gc
import io
import os
import signal
import stat
import sys
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import EXTENSION_SUFFIXES

from harvester_checkpoint import control, runtime
from harvester_checkpoint.frames.libraries import parts
from harvester_checkpoint.frames.refusal import SAVE_THE_PROCESS, Lasting, Unsavable
from harvester_checkpoint.runtime import descriptors

_STANDARD_STREAMS = 3


def threads(harmless: Collection[int]) -> Iterator[Unsavable]:
    threading = sys.modules.get("threading")
    names = {thread.ident: thread.name for thread in threading.enumerate()} if threading else {}
    for thread in sys._current_frames().keys() - harmless:
        yield Unsavable(
            f"the thread {names.get(thread, thread)} is running",
            f"let it end before the long loop; {SAVE_THE_PROCESS}",
        )


def children() -> Iterator[Unsavable]:
    if _has_child() or any(
        map(_was_started_by_the_job, os.listdir("/proc") if sys.platform == "linux" else ())
    ):
        yield Unsavable("it has a child process", f"wait for that before the long loop; {SAVE_THE_PROCESS}")


def _was_started_by_the_job(process: str) -> bool:
    """Recognises the job's processes by their variables, since one in the background is no longer a child."""
    if not process.isdigit() or int(process) in (os.getpid(), os.getppid()):
        return False
    with contextlib.suppress(OSError), open(f"/proc/{process}/environ", "rb") as variables:
        return os.fsencode(f"{control.VARIABLE}={os.getenv(control.VARIABLE)}") in variables.read().split(
            b"\0"
        )
    return False


def timers() -> Iterator[Unsavable]:
    if sys.platform != "win32":
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            if signal.getitimer(timer)[0]:
                yield Unsavable("an alarm is set", "use `remote-run --time` for a limit")
    if (tracing := sys.modules.get("_tracemalloc")) and tracing.is_tracing():
        yield Unsavable("tracemalloc is running", "turn it off")


def open_descriptors(
    from_imports: dict[int, tuple[int, int]], carried_folders: tuple[str, ...]
) -> Iterator[Unsavable]:
    """Finds the descriptors that cannot be reopened. Those of file objects are saved with the objects."""
    of_files = {
        each.fileno(): each for each in gc.get_objects() if type(each) is io.FileIO and not each.closed
    }
    for number, identity in descriptors.all_open().items():
        path = descriptors.path_of(number)
        mode = os.fstat(number).st_mode
        flags = _flags(number, of_files.get(number))
        is_written = stat.S_ISREG(mode) and flags & (os.O_WRONLY | os.O_RDWR)
        is_carried = path.startswith(carried_folders)
        if path.startswith(("/dev/nvidia", "/dev/kfd")):
            yield Unsavable("it uses a GPU, whose memory cannot be read", "use harvester.state()")
        elif number < _STANDARD_STREAMS or (from_imports.get(number) == identity and not is_written):
            continue
        elif stat.S_ISSOCK(mode):
            yield Unsavable("a socket is open", "close it before the long loop")
        elif number not in of_files:
            yield Unsavable(
                f"descriptor {number} is open, on {path or 'a pipe'}", "close it before the long loop"
            )
        elif is_written and not is_carried:
            yield Unsavable(f"{path} is open for writing, outside the job's folder", "write inside that")


def redirections(at_start: dict[int, tuple[int, int]]) -> Iterator[Unsavable]:
    for number in range(_STANDARD_STREAMS):
        if descriptors.all_open().get(number) != at_start.get(number):
            yield Unsavable(f"descriptor {number} has been redirected", "replace sys.stdout instead")


def compiled_code(is_understood: Collection[str], importers: dict[str, str]) -> Iterator[Unsavable]:
    """Finds extension modules that no adapter covers.

    Their C variables may hold state that cannot be seen.
    """
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package in is_understood or package in sys.stdlib_module_names:
            continue
        if name.endswith("__mypyc"):
            continue  # This holds the code of other compiled modules, which are judged by their own names.
        file = parts.namespace_of(module).get("__file__")
        if (
            isinstance(file, str)
            and file.endswith(tuple(EXTENSION_SUFFIXES))
            and not _lies_in(file, is_understood)
        ):
            importer = importers.get(name, package).partition(".")[0]
            if importer != package:
                package += f", which {importer} imports,"
            yield Lasting(
                f"the library {package} has compiled code, which may keep a state of its own",
                f"use harvester.state(), or give it an adapter; {SAVE_THE_PROCESS}",
            )


def c_libraries(opened: dict[str, str], is_steady: Callable[[str], bool]) -> Iterator[Unsavable]:
    """Finds the C libraries that have been opened with `ctypes`. They keep their state once let go of."""
    adapted_classes = (target for target in runtime.adapters if isinstance(target, type))
    adapted_packages = {
        base.__module__.partition(".")[0] for each in adapted_classes for base in each.__mro__
    }
    for package, library in opened.items():
        # A library that the script itself has opened is listed under no package.
        is_covered = (
            (is_steady(package) or package in adapted_packages) if package else bool(runtime.adapters)
        )
        if not is_covered:
            yield Lasting(
                f"{package or 'it'} has opened {library} with ctypes, which may keep a state of its own",
                f"use harvester.state(), or give it an adapter; {SAVE_THE_PROCESS}",
            )


def _lies_in(file: str, packages: Collection[str]) -> bool:
    """Returns whether a file is inside one of these packages.

    Some modules have a name outside their package.
    """
    folders = (getattr(sys.modules.get(package), "__path__", ()) for package in packages)
    pythons_own = os.path.join(os.path.dirname(os.__file__), "lib-dynload")
    return any(file.startswith(folder + os.sep) for path in (*folders, [pythons_own]) for folder in path)


if sys.platform == "win32":

    class _Process(ctypes.Structure):
        _fields_ = (
            ("size", ctypes.c_uint32),
            ("before", ctypes.c_uint32 * 7),
            ("parent", ctypes.c_uint32),
            ("after", ctypes.c_uint32 * 2),
            ("program", ctypes.c_wchar * 260),
            ("padding", ctypes.c_uint32),
        )

    def _has_child() -> bool:
        """Returns whether this process has a child other than its console."""
        kernel = ctypes.WinDLL("kernel32")
        process = _Process(ctypes.sizeof(_Process))
        parents = []
        listing = ctypes.c_void_p(kernel.CreateToolhelp32Snapshot(2, 0))
        step = kernel.Process32FirstW
        while step(listing, ctypes.byref(process)):
            if process.program.lower() != "conhost.exe":
                parents.append(process.parent)
            step = kernel.Process32NextW
        kernel.CloseHandle(listing)
        return os.getpid() in parents

    def _flags(number: int, file: io.FileIO | None) -> int:
        return os.O_WRONLY if file and file.writable() else os.O_RDONLY

else:
    import fcntl

    def _has_child() -> bool:
        if sys.platform == "darwin":  # Before Python 3.13 it has no `waitid`.
            found = (ctypes.c_int * 2)()
            ctypes.CDLL("/usr/lib/libproc.dylib").proc_listchildpids(os.getpid(), found, ctypes.sizeof(found))
            return any(found)
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return True
        return False

    def _flags(number: int, file: io.FileIO | None) -> int:
        return fcntl.fcntl(number, fcntl.F_GETFL)
