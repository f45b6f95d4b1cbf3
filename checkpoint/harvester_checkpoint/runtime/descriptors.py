"""Asks the operating system about this process's file descriptors."""

import os
import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt

    C_LIBRARY: str | None = "ucrtbase"
    _DESCRIPTORS_LOOKED_AT = 256
    _BASIC_INFORMATION_WORDS = 14
    _GRANTED_ACCESS = 1
    _FILE_WRITE_DATA = 2

    def adopt(handle: int) -> int:
        """Returns a file descriptor for a Windows handle that the agent passed to this process."""
        os.set_handle_inheritable(handle, False)
        return msvcrt.open_osfhandle(handle, os.O_BINARY | os.O_NOINHERIT)

    def _perhaps_open() -> list[int]:
        return [*range(_DESCRIPTORS_LOOKED_AT)]

    def path_of(descriptor: int) -> str:
        """Returns the path of a descriptor's file. It is empty for a pipe or a console."""
        found = ctypes.create_unicode_buffer(1 << 15)
        ctypes.WinDLL("kernel32").GetFinalPathNameByHandleW(
            msvcrt.get_osfhandle(descriptor), found, len(found), 0
        )
        return found.value.removeprefix("\\\\?\\")

    def writes_in_place(descriptor: int) -> bool:
        """Returns whether a descriptor may write anywhere in its file, and not only append to it."""
        information = (ctypes.c_uint32 * _BASIC_INFORMATION_WORDS)()
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        ctypes.WinDLL("ntdll").NtQueryObject(handle, 0, information, ctypes.sizeof(information), None)
        return bool(information[_GRANTED_ACCESS] & _FILE_WRITE_DATA)

else:
    C_LIBRARY: str | None = None

    def adopt(handle: int) -> int:
        return handle  # It stays inheritable, for a script that replaces itself with another.

    def _perhaps_open() -> list[int]:
        return [*map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"))]

    def path_of(descriptor: int) -> str:
        if sys.platform == "darwin":
            import fcntl

            try:
                return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
            except OSError:
                return ""
        return os.readlink(f"/proc/self/fd/{descriptor}")

    def writes_in_place(descriptor: int) -> bool:
        import fcntl

        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        return bool(flags & (os.O_WRONLY | os.O_RDWR)) and not flags & os.O_APPEND


def all_open() -> dict[int, tuple[int, int]]:
    """Returns the open descriptors, each with its file's device and inode, since numbers are soon reused."""
    found = {}
    for descriptor in _perhaps_open():
        try:
            status = os.fstat(descriptor)
        except OSError:
            continue
        found[descriptor] = status.st_dev, status.st_ino
    return found


def path_to_twin(descriptor: int) -> str:
    """Returns a path that opens the same file again, with a position of its own."""
    return f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else path_of(descriptor)
