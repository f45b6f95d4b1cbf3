"""What the watcher and the tray share: each lives as long as its login, and follows the installed program."""

import os
import sys
import time

RETRY_S = 1.0

_PROGRAM = os.stat(sys.prefix)


def rest() -> None:
    """Between calls to the agent. After an upgrade it starts afresh, and after an uninstall it exits."""
    was_there = os.path.exists(sys.prefix)
    time.sleep(RETRY_S)
    if not os.path.exists(sys.prefix):
        if not was_there:
            os._exit(0)
    elif sys.platform != "win32" and not os.path.samestat(os.stat(sys.prefix), _PROGRAM):
        os.execv(sys.executable, sys.orig_argv)
