"""Restores the temporary files that an older checkpoint may hold. In a new one the agent saves those."""

import marshal
import os
import stat
from io import BufferedIOBase

NONE = marshal.dumps(None)
"""This ends the list of files."""


def restore(folder: str, file: BufferedIOBase) -> None:
    while entry := marshal.load(file):
        name, mode, changed_ns, content = entry
        path = os.path.join(folder, name)
        if stat.S_ISDIR(mode):
            os.makedirs(path, exist_ok=True)
        elif stat.S_ISLNK(mode):
            os.symlink(os.fsdecode(content), path)
        else:
            with open(path, "wb") as target:
                target.write(content)
            os.chmod(path, stat.S_IMODE(mode))
            os.utime(path, ns=(changed_ns, changed_ns))
