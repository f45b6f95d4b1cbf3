"""The files among which a job starts, when it comes after others."""

from functools import partial

import pytest

from harvester.client import numbers
from harvester.jobs.appended_files import Contents
from harvester.jobs.arrays import parse_sweep
from harvester.jobs.changes import as_obsolete
from harvester.jobs.merge_trees import starting_tree
from harvester.model import Array, Condition, Milestone
from harvester.protocol import messages
from harvester_checkpoint.store.blobs import digest_of, split_bytes
from harvester_checkpoint.store.manifest import File, Folder, Manifest

NOTHING_READ = Contents(pytest.fail, pytest.fail)
HERE = "/home/ada/project"


def entries_of(files):
    return tuple(
        Folder(path.encode()) if data is None else File(path.encode(), split_bytes(data, digest_of))
        for path, data in files.items()
    )


def contents_of(entries):
    return {entry.path.decode(): getattr(entry, "blob", None) for entry in entries}


def assert_starts_among(site, ada, job, files):
    record = site.views.jobs[job]
    assert not record.is_waiting
    load = partial(site.storage.chunks.read_manifest, ada.key.hex())
    start = starting_tree(load(record.spec.inputs), record.ordered_parent_outputs, load, NOTHING_READ)
    assert contents_of(start.entries.values()) == contents_of(entries_of(files))


def test_a_child_has_the_files_of_a_failed_grandparent_past_a_parent_that_never_ran(site, ada, agent):
    grandparent = ada.submit()
    parent = ada.submit(held=True, conditions=(Condition(grandparent, Milestone.ENDED),))
    child = ada.submit({"own": b"1"}, conditions=(Condition(parent, Milestone.ENDED),))
    agent.finish(agent.start(), {"partial": b"2"}, exit_code=1)
    ada.ask(messages.Cancel(parent))
    assert_starts_among(site, ada, child, {"own": b"1", "partial": b"2"})


@pytest.mark.parametrize("condition", [Condition("1", task=5), Condition("2")], ids=["label", "own number"])
def test_a_child_of_a_task_that_has_already_ended_has_that_tasks_files(site, ada, agent, condition):
    number = numbers.reserve(ada, 3)
    ada.submit(kind=Array(parse_sweep("5-6"), at_once=1), number=number)
    agent.finish(agent.start(), {"five": b"5"})
    child = ada.submit(conditions=(condition,))
    assert_starts_among(site, ada, child, {"five": b"5"})


@pytest.mark.parametrize(
    ("reserves", "expected"),
    [
        ("after the delivery", {"edited": b"mine"}),
        ("before the delivery", {"edited": b"mine", "absent": b"2"}),
        ("never", {"edited": b"mine", "absent": b"2"}),
    ],
)
def test_a_delivered_result_does_not_undo_later_edits(site, ada, agent, reserves, expected):
    parent = ada.submit()
    agent.finish(agent.start(), {"edited": b"1", "absent": b"2"})
    number = numbers.reserve(ada) if reserves == "before the delivery" else None
    ada.ask(messages.Received(parent, is_in_place=True))
    number = numbers.reserve(ada) if reserves == "after the delivery" else number
    child = ada.submit({"edited": b"mine"}, number=number, after=(parent,))
    assert_starts_among(site, ada, child, expected)


def test_a_parent_that_still_runs_does_not_undo_edits_to_its_own_parents_files(site, ada, agent):
    grandparent = ada.submit()
    parent = ada.submit(after=(grandparent,))
    agent.finish(agent.start(), {"table": b"first"})
    ada.ask(messages.Received(grandparent, is_in_place=True))
    child = ada.submit({"table": b"mine"}, after=(parent,))
    agent.finish(agent.start(), {"table": b"first", "fit": b"3"})
    assert_starts_among(site, ada, child, {"table": b"mine", "fit": b"3"})


@pytest.mark.parametrize(
    ("folder", "prefix", "own_prefix", "beside"),
    [("/home/ada", "project/", "", {"project": None}), (f"{HERE}/step", "", "step/", {})],
    ids=["from above", "from below"],
)
def test_a_parents_files_keep_their_paths_if_it_came_from_another_folder(folder, prefix, own_prefix, beside):
    given = entries_of({**beside, f"{prefix}old": b"1"})
    outside = {"elsewhere": b"9"} if beside else {}
    made = entries_of({**beside, f"{prefix}new": b"2", **outside})
    inputs, result = split_bytes(b"inputs"), split_bytes(b"result")
    manifests = {
        inputs: Manifest(given, root=folder.encode()),
        result: Manifest(made, obsolete=(as_obsolete(given[-1]),)),
    }
    own_folder = {"step": None} if own_prefix else {}
    own = entries_of({**own_folder, f"{own_prefix}old": b"1"})
    output = messages.DependencyOutput("aaaaaaaa", inputs, result)
    start = starting_tree(Manifest(own, root=HERE.encode()), [output], manifests.get, NOTHING_READ)
    assert contents_of(start.entries.values()) == contents_of(
        entries_of({**own_folder, f"{own_prefix}new": b"2"})
    )
