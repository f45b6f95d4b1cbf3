"""A batch worker reports what each command has changed and undoes it, with inotify and without."""

import contextlib
import itertools
import os
import random
import stat
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from harvester.jobs import changes
from harvester.model import AttemptKey
from harvester_agent.runner.batch import file_watch
from harvester_agent.runner.batch.workdir_diff import WorkdirDiffer
from harvester_agent.runner.batch.workdir_reset import WorkdirReset
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_checkpoint.store.manifest import Folder

PROJECT = """
    mkdir -p data/deep empty; echo aaa > a; echo bbb > b; echo ccc > data/c; echo ddd > data/deep/d
    echo one > twin; ln twin data/twin; ln -s a link; cp -p a same
    touch -h -d 2020-01-01 * data/* data/deep/*
"""
MAP = (
    "import mmap, os; f = open('data/c', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close(); "
    "m[0]; m[0] = 120; os._exit(0)"
)
EDITS = {
    "nothing": "true",
    "reading": "cat a data/deep/d; ls -R",
    "a new file": "echo new > data/deep/new",
    "a new file in a folder that keeps its date": "echo new > data/new; touch -d 2020-01-01 data",
    "a pipe in a folder that keeps its date": "mkfifo data/deep/pipe; touch -d 2020-01-01 data/deep",
    "the same size and date": "touch -r a $TMP/date; echo xxx > a; touch -r $TMP/date a",
    "a mapping": f'{sys.executable} -I -S -c "{MAP}"',
    "truncating unopened": f"{sys.executable} -I -S -c \"import os; os.truncate('b', 1)\"",
    "a date": "touch -h b link",
    "a mode": "chmod 700 data/c data/deep",
    "deleting": "rm a data/c link",
    "deleting a folder": "rm -r data",
    "renaming": "mv a data/z",
    "swapping": "mv a z; mv b a; mv z b",
    "swapping equal files": "mv a z; mv same a; mv z same",
    "an equal copy": "cp -p b z; mv z b",
    "replacing": "echo zzz > z; mv z data/c",
    "moving a folder": "mv data/deep empty/",
    "moving a folder and back": "mv data z; echo more >> z/deep/d; mv z data",
    "an equal folder": "cp -a data/deep z; rm -r data/deep; mv z data/deep",
    "a link for a folder": "mv data $TMP/data; ln -s $TMP/data data",
    "a folder for a file": "rm a; mkdir -p a/inner; echo new > a/inner/new",
    "a file for a link": "rm link; echo new > link",
    "a link for a file": "ln -sf a b",
    "a pipe for a file": "rm b; mkfifo b data/pipe",
    "deep new folders": "mkdir -p empty/1/2/3/4; echo new > empty/1/2/3/4/new",
    "a new hard link": "mkdir -p new/er; ln a new/er/a",
    "joining two files": "ln -f a b",
    "a hard link that is gone": "mkdir z; ln data/c z/c; echo more >> z/c; rm -r z",
    "a hard link outside": "ln b $TMP/b; echo more >> $TMP/b",
    "one of two hard links": "echo two > twin",
    "parting hard links": "cp -p twin z; mv z twin",
    "new scratch and home folders": "rm -r $TMP $HOME; mkdir $TMP $HOME",
    "a scratch file": "echo new > $TMP/new",
    "the home": "mkdir $HOME/.cache $HOME/out; echo new > $HOME/out/new",
    "beside an alias": "echo new > tools/bin/new; rm .venv",
    "the folder itself": 'cp -a "$PWD" $TMP/z; rm -r "$PWD"; mv $TMP/z "$PWD"; echo more >> "$PWD/a"',
}


class Worker:
    def __init__(self, root, aliases=(".venv",)):
        self.workspace = workspace = Workspace(AttemptKey("home", "0123456789abcdef", 0, 1), root=root)
        workspace.create()
        self.run(PROJECT)
        store = ChunkStore(root / "chunks")
        entries = self.entries(store.put)
        self.aliases = aliases
        for alias in aliases:
            workspace.add_alias(Path(alias), root)
        self.given = changes.by_path(entries)
        time.sleep(0.01)  # A file's status is trusted only once the file system's clock has moved on.
        self.reset = WorkdirReset(workspace, WorkdirDiffer(workspace, store, entries), store.get)
        self.reset.note_mount_points()

    def run(self, script):
        places = {"TMP": str(self.workspace.temporary), "HOME": str(self.workspace.home)}
        subprocess.run(
            ["sh", "-c", script],
            cwd=self.workspace.work,
            env=os.environ | places,
            capture_output=True,
            timeout=60,
        )

    def entries(self, *keep):
        found = self.workspace.walk(lambda found: not self.workspace.is_a_cache(found))
        return trees.with_hard_links((each, trees.describe(each, *keep)) for each in found)

    def read_unheard(self):
        """Reads every file, and hides those events from the watch. Returns what it had heard before, too."""
        watch = self.reset._watch
        touched = watch.take_touched()
        tree = changes.by_path(self.entries())
        watch.take_touched()
        return tree, touched

    def check(self, script):
        self.run(script)
        left, touched = self.read_unheard()
        with mock.patch.object(
            self.reset._watch, "take_touched", wraps=self.reset._watch.take_touched
        ) as take:
            take.side_effect = itertools.chain([touched], itertools.repeat(mock.DEFAULT))
            difference = self.reset.take_and_undo()
        assert not self.reset.has_failed, script
        assert outline(changes.updated(self.given, difference)) == outline(left), script
        assert self.read_unheard()[0] == self.given, script
        assert not os.listdir(self.workspace.temporary), script
        assert all((self.workspace.work / each).is_symlink() for each in self.aliases), script
        return touched


def outline(tree):
    """Leaves out the dates of folders, and which links remain of those that a command has parted."""
    return {
        path: entry.mode if isinstance(entry, Folder) else changes.without_link_group(entry)
        for path, entry in tree.items()
    }


@pytest.fixture(params=["watched", "with an alias in a folder", "over the limits"])
def worker(request, tmp_path, monkeypatch):
    if request.param == "over the limits":
        monkeypatch.setattr(file_watch, "_allowed", lambda _: 3)
    aliases = [".venv"] if request.param == "watched" else [".venv", "tools/bin/python"]
    with contextlib.closing((worker := Worker(tmp_path, aliases)).reset):
        assert worker.reset._watch.is_open == (request.param != "over the limits")
        yield worker


def test_each_kind_of_change_is_reported_and_undone_whatever_came_before(worker):
    scripts = [*EDITS.values(), *random.Random(1).sample(list(EDITS.values()), len(EDITS))]
    for script in scripts:
        worker.check(script)


@pytest.mark.full
def test_random_mixtures_of_changes_are_reported_and_undone(worker):
    choose = random.Random(2).sample
    scripts = [script for script in EDITS.values() if "mkfifo" not in script]  # Opening a pipe would block.
    for _ in range(200):
        worker.check("\n".join(choose(scripts, 3)))


def test_only_what_a_command_has_touched_is_looked_at(tmp_path):
    with contextlib.closing((worker := Worker(tmp_path)).reset):
        assert worker.check("true") == set()
        assert worker.check("echo more >> a; cat b") == {"a", "b"}
        assert worker.check("mkdir -p data/new/er") == {"data", "data/new"}
        assert worker.check("true") == set()


@pytest.mark.parametrize(("uid", "is_watched"), [(999, True), (1000, False)])
def test_a_persons_account_keeps_most_of_its_watches(monkeypatch, uid, is_watched):
    monkeypatch.setattr(os, "getuid", lambda: uid)
    limit = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text())
    with contextlib.closing(file_watch.FileWatch()) as watch:
        assert watch._reserve(limit // 4) == is_watched


def test_a_change_is_found_after_so_many_events_that_the_kernel_drops_some(tmp_path):
    queue_length = Path("/proc/sys/fs/inotify/max_queued_events").read_text().strip()
    flood = f"n=0; while [ $n -lt {queue_length} ]; do : < a; : < b; n=$((n + 2)); done"
    with contextlib.closing((worker := Worker(tmp_path)).reset):
        assert worker.check(f"{flood}; echo zzz > z; mv z data/c") is None
        assert worker.check("echo more >> data/c") == {"data/c"}


@pytest.mark.parametrize("path", ["a", "data", "."])
def test_what_no_manifest_records_does_not_reach_the_next_command(worker, path):
    worker.check(f"chmod g+s {path}")
    assert not (worker.workspace.work / path).stat().st_mode & stat.S_ISGID
    worker.check(f"{sys.executable} -I -S -c \"import os; os.setxattr('{path}', 'user.done', b'yes')\"")
    assert "user.done" not in os.listxattr(worker.workspace.work / path)


@pytest.mark.parametrize("path", ["a", "link", "data", ".", "../home", "../tmp"])
def test_a_changed_group_does_not_reach_the_next_command(worker, path):
    assert os.getuid() == 0, "this takes root"
    group = (worker.workspace.work / path).lstat().st_gid
    worker.check(f"chgrp -h {group + 1} {path}")
    assert (worker.workspace.work / path).lstat().st_gid == group
