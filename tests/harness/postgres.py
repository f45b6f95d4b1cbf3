"""A real PostgreSQL server on loopback, which stops by itself when the process that started it ends."""

import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from harness.waiting import until

_UNTIL_INPUT_ENDS = '"$@" </dev/null & read -r _; kill -CONT $!; kill -QUIT $!; wait'


def _program(name):
    installed = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    found = installed[-1] if installed else shutil.which(name)
    assert found, "PostgreSQL is not installed; scripts/test installs it"
    return str(found)


def _not_as_root():
    """PostgreSQL refuses to run as root. Returns options for `Popen`, and words to put before a command."""
    if os.getuid() != 0:
        return {}, ()
    if Path("/proc/self/uid_map").read_text().split()[2] == "1":  # This user namespace has no other account.
        return {}, ("unshare", "--user", "--map-user=1")
    return {"user": 65534, "group": 65534, "extra_groups": []}, ()


class Postgres:
    def __init__(self):
        self.password = secrets.token_hex(12)
        self._names = (f"site{number}" for number in itertools.count(1))
        self._account, self._prefix = _not_as_root()
        # No other account can enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="harvester-postgres-"))
        self._keeper = None
        (self._folder / "password").write_text(self.password)
        if self._account:
            for path in (self._folder, self._folder / "password"):
                os.chown(path, self._account["user"], self._account["group"])
        options = "--username postgres --pwfile password --auth scram-sha-256 --encoding UTF8 --no-locale"
        subprocess.run(
            [*self._prefix, _program("initdb"), "--no-sync", *options.split(), "data"],
            cwd=self._folder,
            check=True,
            stdout=subprocess.DEVNULL,
            **self._account,
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.start()
        self.ask(f"CREATE ROLE harvester LOGIN PASSWORD '{self.password}'")

    def new_database(self, options=""):
        """Returns the URL of an empty database, for a user who owns it and has no other rights."""
        name = next(self._names)
        self.ask(f"CREATE DATABASE {name} OWNER harvester {options}")
        return self._url("harvester", name)

    def new_schema(self):
        """Returns a URL that serves as an empty database does, and is much quicker to make."""
        name = next(self._names)
        self.ask(f"CREATE SCHEMA {name} AUTHORIZATION harvester")
        return f"{self._url('harvester', 'postgres')}?options=-csearch_path%3D{name}"

    def through(self, relay, url):
        """Returns the URL by which a database is reached through a `Relay` to this server's port."""
        return url.replace(f"127.0.0.1:{self.port}", relay.address)

    def ask(self, statement, url=None):
        """Runs a statement in a database, or as the superuser, and returns its rows."""
        url = url or self._url("postgres", "postgres")
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def start(self):
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        command = [*self._prefix, _program("postgres"), "-D", "data", *(f"--{each}" for each in settings)]
        with (self._folder / "log").open("ab") as log:
            self._keeper = subprocess.Popen(
                ["sh", "-c", _UNTIL_INPUT_ENDS, "sh", *command],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                **self._account,
            )
        until(self._answers, "PostgreSQL to start")

    def stop(self):
        """Stops the server as a crash would, so that its next start recovers from its log."""
        if self._keeper:
            self._signal(signal.SIGCONT)
            self._keeper.communicate()
            self._keeper = None

    def restart(self):
        self.stop()
        self.start()

    def pause(self):
        self._signal(signal.SIGSTOP)

    def resume(self):
        self._signal(signal.SIGCONT)

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def _url(self, user, database):
        return f"postgresql://{user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def _signal(self, number):
        for process in psutil.Process(self._keeper.pid).children(recursive=True):
            try:
                process.send_signal(number)
            except psutil.NoSuchProcess:
                continue

    def _answers(self):
        try:
            return self.ask("SELECT 1")
        except psycopg.OperationalError:
            assert "Address already in use" not in (log := (self._folder / "log").read_text()), log
            return False
