"""Finds and removes what a job can set on a file, but no manifest records.

These are extended attributes, ACLs, the setuid, setgid and sticky bits, and another group. A file that is
used again must not carry them to the next job.
"""

import errno
import os
import stat
import sys

from harvester_checkpoint.store.trees import ScannedFile

_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX
_SET_BY_JOBS = ("user.", "system.posix_acl_")


def has_extra_attributes(found: ScannedFile, folder: os.stat_result) -> bool:
    """`folder` is the status of a folder that has the owner and the group which a job's files are given."""
    is_owned = (found.status.st_uid, found.status.st_gid) == (folder.st_uid, folder.st_gid)
    return not is_owned or bool(found.status.st_mode & _SPECIAL_BITS) or has_extended_attributes(found)


def has_extended_attributes(found: ScannedFile) -> bool:
    """An ACL counts as one. Where that cannot be known, the answer is True."""
    if sys.platform == "linux":
        try:
            return any(name != "security.selinux" for name in _names(found))
        except OSError:
            return True
    return True


def remove_extra_attributes(found: ScannedFile, folder: os.stat_result) -> None:
    """Gives back the group of `folder`, and on Linux removes the rest. No process of the job may run."""
    # A job may have made a hard link to another account's file, whose group must stay as it is.
    if (
        sys.platform != "win32"
        and found.status.st_uid == folder.st_uid
        and found.status.st_gid != folder.st_gid
    ):
        os.lchown(found.source, -1, folder.st_gid)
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
