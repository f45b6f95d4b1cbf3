"""What a job finds in a file that several of its parents have appended to."""

import pytest

from harvester.jobs import changes
from harvester.jobs.appended_files import Contents
from harvester.jobs.merge_trees import starting_tree
from harvester.model.parents import Delivery, DependencyOutput
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import CHUNK_BYTES, digest_of, split_bytes
from harvester_checkpoint.store.manifest import File, Manifest, Redirections

APPENDING = Redirections(["all"], [])
LOGGING = Redirections([], [], emptied_logs=frozenset([b"all"]))
SILENT = Redirections([], [])
DELIVERED = Delivery.INTO_THE_INPUTS
LONG = b"x" * (CHUNK_BYTES - 2) + b"\n"


def found_after(own, parents, redirections=APPENDING):
    """Each parent is what it found, what it left, and perhaps its delivery. None stands for a refusal."""
    chunks = {}

    def keep(data):
        chunks[digest_of(data)] = data
        return digest_of(data)

    def tree(text, mtime_ns=0):
        return (File(b"all", split_bytes(text, keep), mtime_ns=mtime_ns),) if text else ()

    outputs = []
    for index, (found, left, *delivery) in enumerate(parents, 1):
        inputs = Manifest(tree(found), root=b"/lab", redirections=redirections)
        made = tree(left, index * 1000)
        result = Manifest(made, obsolete=changes.obsolete_in(inputs.entries, changes.by_path(made)))
        blobs = manifest.dump(inputs, keep), manifest.dump(result, keep)
        outputs.append(DependencyOutput(f"{index:08}", *blobs, *delivery))
    contents = Contents(lambda digest, _: chunks[digest], keep)
    inputs = Manifest(tree(own), root=b"/lab")
    start = starting_tree(inputs, outputs, lambda blob: manifest.load(blob, chunks.get), contents)
    blob = start.entries[b"all"].blob
    return None if start.unjoined else contents.read(blob, 0, blob.size)


@pytest.mark.parametrize(
    ("own", "parents", "expected"),
    [
        (b"", [(b"", b"a\n"), (b"", b"b\n")], b"a\nb\n"),
        (b"", [(b"", b"a\n"), (b"", b"a\n")], b"a\na\n"),
        (b"a\n", [(b"", b"a\n", DELIVERED), (b"", b"a\n")], b"a\na\n"),
        (b"a\n", [(b"", b"a\n", DELIVERED), (b"a\n", b"a\na\n")], b"a\na\n"),
        (b"-\nb\n", [(b"", b"-\na\n"), (b"", b"-\nb\n")], b"-\na\n-\nb\n"),
        (b"a\n", [(b"", b"a\n", Delivery.SOMEWHERE), (b"", b"b\n", Delivery.SOMEWHERE)], b"a\nb\n"),
        (b"mine\n", [(b"", b"a\n", DELIVERED), (b"", b"b\n")], b"mine\nb\n"),
        (b"a ", [(b"", b"a ", DELIVERED), (b"", b"b ")], b"a b "),
        (b"c a ", [(b"", b"a "), (b"", b"b "), (b"", b"c ")], None),
        (LONG, [(LONG, LONG + b"aaa\n"), (LONG, LONG + b"b\n")], LONG + b"aaa\nb\n"),
        (b"h\n", [(b"h\n", b"a\n"), (b"h\n", b"b\n")], None),
    ],
    ids=[
        "new file",
        "equal lines",
        "one delivered",
        "one found the other's",
        "delivered unannounced",
        "delivered while submitting",
        "edited by the user",
        "no line ends",
        "no line ends and partly delivered",
        "across chunks",
        "rewritten",
    ],
)
def test_each_addition_is_found_once_or_the_job_is_refused(own, parents, expected):
    assert found_after(own, parents) == expected


def test_lines_that_any_program_adds_to_a_text_file_are_joined():
    assert found_after(b"h\n", [(b"h\n", b"h\na\n"), (b"h\n", b"h\nb\n")], SILENT) == b"h\na\nb\n"


@pytest.mark.parametrize(
    ("found", "own", "first"),
    [(b"old\n", b"old\n", ()), (b"old\n", b"one\n", (DELIVERED,)), (b"", b"one\ntw", ())],
)
def test_a_shared_log_has_the_output_of_each_job_and_none_of_an_earlier_run(found, own, first):
    assert found_after(own, [(found, b"one\n", *first), (found, b"two\n")], LOGGING) == b"one\ntwo\n"
