"""What a job inherits from its parents."""

from harvester.estate import Estate, by_path
from harvester_checkpoint import manifest
from harvester_checkpoint.blobs import digest_of, split_bytes
from harvester_checkpoint.manifest import File, Folder, Link, Manifest


def file(path, text):
    return File(path, split_bytes(text, digest_of))


def test_only_what_a_parent_made_is_laid_over_and_clashes_land_beside():
    given = [file(b"job.py", b"old"), file(b"data", b"raw"), Folder(b"out")]
    estate = Estate([file(b"job.py", b"new"), file(b"data", b"raw"), Link(b"out", b"/etc"), Folder(b"model")])
    estate.inherit(
        "p1", by_path(given), [given[0], file(b"data", b"clean"), Folder(b"out"), file(b"out/a.txt", b"1")]
    )
    estate.inherit(
        "p2", {}, [Folder(b"out"), file(b"out/a.txt", b"2"), file(b"data", b"clean"), file(b"model", b"m")]
    )
    assert estate.entries == (
        file(b"job.py", b"new"),
        file(b"data", b"clean"),
        Folder(b"out"),
        Folder(b"model"),
        file(b"out/a.txt", b"1"),
        file(b"out/a.harvester-p2.txt", b"2"),
        file(b"model.harvester-p2", b"m"),
    )
    kept = {}
    blob = manifest.dump(
        Manifest(estate.entries), lambda data: kept.setdefault(digest_of(data), data) and digest_of(data)
    )
    assert manifest.load(blob, kept.get).entries == estate.entries
