"""Finds and removes what a job can set on a file, but no manifest records.

These are extended attributes, ACLs, and the setuid, setgid and sticky bits. A file that is used again must
not carry them to the next job.
"""

import errno
import os
import stat
import sys

from harvester_checkpoint.store.trees import ScannedFile

_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX
_SET_BY_JOBS = ("user.", "system.posix_acl_")


def has_extra_attributes(found: ScannedFile) -> bool:
    return bool(found.status.st_mode & _SPECIAL_BITS) or has_extended_attributes(found)


def has_extended_attributes(found: ScannedFile) -> bool:
    """An ACL counts as one. Where that cannot be known, the answer is True."""
    if sys.platform == "linux":
        try:
            return any(name != "security.selinux" for name in _names(found))
        except OSError:
            return True
    return True


def remove_extra_attributes(found: ScannedFile) -> None:
    """Works only on Linux. None of the job's processes may be running."""
    if sys.platform == "linux" and not found.is_link:
        for name in _names(found):
            if name.startswith(_SET_BY_JOBS):
                os.removexattr(found.source, name, follow_symlinks=False)
        if found.status.st_mode & _SPECIAL_BITS:
            os.chmod(found.source, stat.S_IMODE(found.status.st_mode) & ~_SPECIAL_BITS)


def _names(found: ScannedFile) -> list[str]:
    if sys.platform == "linux":
        try:
            return os.listxattr(found.source, follow_symlinks=False)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
    return []
