"""Takes attempts through an agent's cache in the test's own process. They have folders, but run nothing."""

import itertools
import math
import os
from functools import partial

from harvester.jobs import data_hints
from harvester.model import AttemptKey, JobSpec
from harvester.protocol.messages import Assignment
from harvester.protocol.transfer import Transfer
from harvester_agent.runner.cache.data_cache import DataCache
from harvester_agent.runner.cache.downloads import Downloads
from harvester_agent.runner.cache.user_cache import UserCache
from harvester_agent.runner.chunk_packs import PackedChunkStore
from harvester_agent.runner.staging import Stager
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store import disk, manifest
from harvester_checkpoint.store.blobs import StoreError, digest_of, split_bytes

MIB = 1 << 20
_numbers = itertools.count()


class Home(Transfer):
    """Serves one job's files, and counts what was fetched."""

    def __init__(self, files):
        self.chunks = {}
        self.fetched_bytes = 0
        self.before_each_chunk = lambda: None
        self.listed = self.listing_of(files)
        self.inputs = self.add(self.listed)

    def listing_of(self, files):
        entries = (
            manifest.File(name.encode(), split_bytes(data, self._keep)) for name, data in files.items()
        )
        return manifest.Manifest(tuple(entries))

    def add(self, listed):
        return manifest.dump(listed, self._keep)

    def fetch(self, chunks):
        for digest in chunks:
            self.before_each_chunk()
            if digest not in self.chunks:
                raise StoreError("the home has no such chunk")
            self.fetched_bytes += len(self.chunks[digest])
            yield digest, self.chunks[digest]

    def _keep(self, data):
        self.chunks[digest := digest_of(data)] = data
        return digest


class Machine:
    def __init__(self, folder, size_bytes=1024 * MIB, workspaces=None, reserve_bytes=0):
        self.folder = folder
        self.workspaces = workspaces or folder
        self.hints = {}
        self.cache = DataCache(folder / "data", self.workspaces, size_bytes, reserve_bytes, self._note_hints)

    def cached_files(self):
        return [path for path in self.cache.folder.rglob("*") if path.is_file()]

    def cached_bytes(self):
        return sum(path.stat().st_size for path in self.cached_files())

    def start(self, files=None, **options):
        return Attempt(self, Home(files or {}), **options).start()

    def run(self, files, **options):
        """Runs a job that checks its inputs, and returns the whole mebibytes that it fetched."""
        attempt = self.start(files, **options)
        assert {name: (attempt.work / name).read_bytes() for name in files} == files
        attempt.end()
        return attempt.home.fetched_bytes // MIB

    def _note_hints(self, hints):
        self.hints = hints


class Attempt:
    def __init__(self, machine, home, user="ann", site=b"site", **options):
        key = AttemptKey(site.hex(), f"{next(_numbers):08x}", 0, 1)
        spec = JobSpec(("job",), home.inputs, data=data_hints.sample(home.listed.chunks()), **options)
        assignment = Assignment(key, spec, "the same name", user_key=user)
        self.assignment = assignment
        self.home = home
        self.cache = UserCache(machine.cache, assignment, site, lambda: None)
        self.workspace = Workspace(key, root=machine.workspaces)
        self.work = self.workspace.work
        self.store_folder = machine.folder / f"store-{key}"
        self.stager = Stager(PackedChunkStore(self.store_folder), self.workspace, 1 << 40, self.cache)
        self.stager.repair = partial(self.stager.fetch_damaged, home)
        self.downloads = Downloads(self.cache, self.workspace, assignment, 1 << 40)

    def start(self):
        self.stager.fetch_files(self.assignment, self.home)
        self.cache.announce_inputs()
        self.workspace.create()
        self.stager.unpack(str(self.work), "own")
        self.downloads.provide()
        return self

    def write_at_home(self, files):
        for name, data in files.items():
            (self.workspace.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.workspace.home / name).write_bytes(data)
        return self

    def files_at_home(self):
        home = self.workspace.home
        return {os.path.relpath(path, home): path.read_bytes() for path in home.rglob("*") if path.is_file()}

    def end(self, *, is_killed=False):
        if not is_killed:
            self.stager.pack_result(self.assignment.key.job, math.inf, {})
            self.downloads.keep(lambda: False)
        self.stager.give_files_back()
        self.workspace.remove()
        disk.remove(self.store_folder)
        self.cache.close()
