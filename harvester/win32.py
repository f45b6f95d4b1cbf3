"""What every call into Windows needs. Handles fit in 32 bits, so they pass as plain numbers."""

import ctypes
import sys

assert sys.platform == "win32"

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def checked(result: int) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
