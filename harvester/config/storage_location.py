"""Says where a coordinator keeps its database and its files, and remembers that from one start to the next.

So a start that leaves out a flag cannot fall back on an old copy, and `harvester backup` needs no flags.
"""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from harvester.config.database_url import DatabaseUrl
from harvester.host.versioned_file import VersionedFile


class _Stored(Struct):
    database: str | None = None
    data: str | None = None


class StorageLocation(NamedTuple):
    """With both settings None, everything is in the member's folder."""

    member_folder: Path
    database: DatabaseUrl | None = None
    data: Path | None = None

    @classmethod
    def remembered(cls, member_folder: Path) -> "StorageLocation":
        stored = cls(member_folder)._file.read() or _Stored()
        database = DatabaseUrl.parse(stored.database) if stored.database else None
        return cls(member_folder, database, Path(stored.data) if stored.data else None)

    @property
    def own_folder(self) -> Path:
        """This is the coordinator's part of the member's folder, which no other machine sees."""
        return self.member_folder / "coordinator"

    @property
    def files(self) -> Path:
        """This folder holds the chunks and the output."""
        return self.data or self.own_folder

    def changed(self, database: DatabaseUrl | None, data: Path | None) -> "StorageLocation":
        """Returns the location with those of the two settings that are given."""
        if data and data.resolve() == self.own_folder.resolve():
            return StorageLocation(self.member_folder, database or self.database)
        return StorageLocation(self.member_folder, database or self.database, data or self.data)

    def remember(self) -> None:
        if self != self.remembered(self.member_folder):
            database = self.database.with_password if self.database else None
            self._file.write(_Stored(database, str(self.data) if self.data else None))

    @property
    def _file(self) -> VersionedFile[_Stored]:
        remedy = "remove it, and give --database and --data again"
        return VersionedFile(self.own_folder / "storage.json", _Stored, remedy=remedy)
