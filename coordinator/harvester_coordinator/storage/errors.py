"""The ways in which a database can fail, whichever back end it has."""


class StorageError(Exception):
    """The database could not do what was asked. All changes stay pending, for the next try."""


class Unreachable(StorageError):
    """The database's server does not answer at present."""


class CommitRefused(StorageError):
    """Another coordinator has taken the database over, so this one must stop writing to it."""
