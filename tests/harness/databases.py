"""A site's database on each back end, with the same means to open it and to change it behind its back."""

import contextlib
import sqlite3

from harness.waiting import DEADLINE_S
from harvester.config.database_url import DatabaseUrl
from harvester_coordinator.storage.database import SiteRecord
from harvester_coordinator.storage.postgres import PostgresDatabase
from harvester_coordinator.storage.sqlite import SqliteDatabase

SITE_RECORD = SiteRecord("127.0.0.1:1")


class SqliteSite(contextlib.ExitStack):
    def __init__(self, path):
        super().__init__()
        self._path = path
        self.database = self.open(create=True)
        self.database.store(SITE_RECORD)
        self.database.commit()

    def open(self, **options):
        return self.enter_context(contextlib.closing(SqliteDatabase(self._path, **options)))

    def execute(self, statement):
        with contextlib.closing(sqlite3.connect(self._path)) as connection:
            connection.executescript(statement)

    def set_format(self, version):
        self.execute(f"PRAGMA user_version = {version}")


class PostgresSite(contextlib.ExitStack):
    def __init__(self, server):
        super().__init__()
        self._server = server
        self.url = server.new_schema()
        self.database = self.open()
        self.database.create("site")
        self.database.store(SITE_RECORD)
        self.database.commit()
        self.database.complete()

    def open(self, url=None, patience_s=DEADLINE_S):
        database = PostgresDatabase(DatabaseUrl.parse(url or self.url), patience_s=patience_s)
        return self.enter_context(contextlib.closing(database))

    def execute(self, statement):
        return self._server.ask(statement, self.url)

    def set_format(self, version):
        self.execute(f"UPDATE harvester SET format = {version}")
