"""Unpacking an image's layers, and planning the mounts that show the result."""

import bz2
import gzip
import lzma
import os
import stat
import sys
import tarfile
from pathlib import Path

import pytest
import zstandard

from harness.images import DATE, digest_of, entry, file, folder, hard_link, link, tar
from harvester.sandbox.layers.unpacking import BadImage, Limits, unpack
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation import image_mounts
from harvester_agent.runner import image_launch

ADDED = ("dev", "etc", "harvester", "home", "proc", "sys", "tmp")


def unpacked(tmp_path, *layers, limits=None):
    (root := tmp_path / "root").mkdir()
    paths = [tmp_path / digest_of(layer).removeprefix("sha256:") for layer in layers]
    for path, layer in zip(paths, layers, strict=True):
        path.write_bytes(layer)
    unpack(str(root), list(map(str, paths)), limits or Limits(64 << 20, 0))
    return root


def names_in(root):
    names = (path.relative_to(root).as_posix() for path in root.rglob("*"))
    return sorted(name for name in names if not name.startswith(ADDED))


@pytest.fixture
def outside(tmp_path):
    """A folder beside the image's, which must stay as it is."""
    (place := tmp_path / "outside").mkdir()
    (place / "kept").write_text("kept")

    def state():
        return {each: (each.lstat().st_ctime_ns, each.lstat().st_nlink) for each in (place, *place.iterdir())}

    before = state()
    yield place
    assert state() == before and (place / "kept").read_text() == "kept"


def in_two_frames(data):
    return zstandard.compress(data[:700]) + zstandard.compress(data[700:])


@pytest.mark.parametrize("compress", [bytes, gzip.compress, in_two_frames, lzma.compress, bz2.compress])
def test_a_layer_keeps_contents_dates_and_links_under_any_compression(tmp_path, compress):
    data = b"start" + bytes(3 << 20)
    layer = tar(folder("./"), folder("./a"), file("./a/é", data), hard_link("b", "a/é"), link("c", "/a/é"))
    root = unpacked(tmp_path, compress(layer), compress(b""), compress(tar()))
    assert (root / "b").read_bytes() == data and (root / "b").samefile(root / "a/é")
    assert os.readlink(root / "c") == "/a/é"
    assert {(root / name).lstat().st_mtime for name in "abc"} == {DATE}


def test_whiteouts_hide_only_what_lower_layers_hold(tmp_path):
    lower = tar(*map(file, ("a/gone", "a/stays", "b/old", "b/inner/old", "c/deep/file", "d")))
    upper = tar(
        *map(
            file, ("a/.wh.gone", "b/inner/new", "b/.wh..wh..opq", "b/new", ".wh.c", "d", ".wh.d", ".wh.none")
        )
    )
    expected = ["a", "a/stays", "b", "b/inner", "b/inner/new", "b/new", "d"]
    assert names_in(unpacked(tmp_path, lower, upper)) == expected


def test_an_upper_layer_replaces_entries_of_any_kind_and_writes_through_links_to_folders(tmp_path):
    lower = tar(file("a/x"), file("b"), file("usr/lib/old", "old"), hard_link("c", "usr/lib/old"))
    links = tar(link("lib", "usr/lib"), link("lib64", "/usr/lib"), folder("closed", 0o000))
    upper = tar(file("a"), folder("b"), file("lib/old", "new"), file("lib64/more"), file("closed/inner"))
    root = unpacked(tmp_path, lower, links, upper)
    assert (root / "a").is_file() and (root / "b").is_dir() and (root / "closed/inner").exists()
    assert (root / "usr/lib/old").read_text() == "new" and (root / "c").read_text() == "old"
    assert (root / "usr/lib/more").exists()


def test_devices_and_set_id_bits_and_the_right_of_others_to_write_are_dropped(tmp_path):
    special = (
        entry(f"a/{kind.decode()}", kind) for kind in (tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)
    )
    root = unpacked(tmp_path, tar(folder("a", 0o3777), *special, file("a/su", mode=0o6777)))
    assert {name: stat.S_IMODE((root / name).stat().st_mode) for name in names_in(root)} == {
        "a": 0o755,
        "a/su": 0o755,
    }


@pytest.mark.parametrize("is_absolute", [True, False])
def test_links_and_absolute_paths_stay_inside_the_image(tmp_path, outside, is_absolute):
    out = str(outside) if is_absolute else "../outside"
    lower = tar(*(link(name, out) for name in ("a", "b", "c", "etc")), link("d", f"{out}/kept"), folder("e"))
    upper = tar(
        *(file("a/kept", "changed"), file("a/.wh.kept"), file("b/.wh..wh..opq"), folder("c", 0o700)),
        *(file("d", "changed"), file(f"{outside}/new"), link("e", out)),
    )
    root = unpacked(tmp_path, lower, upper)
    assert (root / str(outside / "new").lstrip("/")).exists() and (root / "d").read_text() == "changed"


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([file("a/../../outside/new")], "leads out of the image"),
        ([hard_link("a", "../outside/kept")], "leads out of the image"),
        ([link("a", "../outside"), hard_link("b", "a/kept")], "which is not in the image"),
        ([file(".wh...")], "names no file"),
        ([link("a", "b"), link("b", "a"), file("a/c")], "levels of symbolic links"),
        ([file("a"), file("a/b")], "malformed"),
        ([file(300 * "a")], "too long"),
    ],
)
def test_a_hostile_entry_is_refused_with_the_reason(tmp_path, outside, entries, reason):
    with pytest.raises(BadImage, match=reason):
        unpacked(tmp_path, tar(*entries))


def test_a_hard_link_to_a_link_does_not_reach_what_that_leads_to(tmp_path, outside):
    root = unpacked(tmp_path, tar(link("a", outside / "kept"), hard_link("b", "a")))
    assert (root / "b").is_symlink()


@pytest.mark.parametrize("entries", [[file("large", bytes(2 << 20))], [file(f"{n}") for n in range(300)]])
def test_a_layer_that_unpacks_to_too_much_is_refused(tmp_path, entries):
    with pytest.raises(BadImage, match="max-disk"):
        unpacked(tmp_path, gzip.compress(tar(*entries)), limits=Limits(1 << 20, 0))


def test_the_owners_reserve_of_disk_is_kept(tmp_path):
    with pytest.raises(OSError, match="owner's reserve"):
        unpacked(tmp_path, tar(file("a")), limits=Limits(1 << 20, sys.maxsize))


WHOLE = tar(file("a", 2000 * "a"), file("b"))


@pytest.mark.parametrize(
    "layer", [WHOLE[:1000], gzip.compress(WHOLE)[:-9], WHOLE[:2600] + b"!" + WHOLE[2601:], b"no archive"]
)
def test_a_damaged_layer_is_never_taken_for_a_shorter_one(tmp_path, layer):
    with pytest.raises(BadImage, match="malformed"):
        unpacked(tmp_path, layer)


def test_a_layer_may_end_with_the_last_byte_of_its_last_file(tmp_path):
    assert (unpacked(tmp_path, WHOLE[: 512 + 2000]) / "a").read_text() == 2000 * "a"


def test_a_layer_is_not_unpacked_under_anothers_digest(tmp_path):
    (layer := tmp_path / digest_of(WHOLE).removeprefix("sha256:")).write_bytes(tar(file("a")))
    with pytest.raises(BadImage, match="does not match its digest"):
        unpack(str(tmp_path), [str(layer)], Limits(1 << 20, 0))
    assert not (tmp_path / "a").exists()


def mounts_for(root, *folders):
    planned = image_mounts.plan(root, Path("/seen"), list(map(Path, folders)), [Path("/etc/hosts")])
    return " ".join(planned.words).replace(str(root), "IMAGE")


def test_an_image_with_all_of_its_mount_points_takes_one_mount(tmp_path):
    root = unpacked(tmp_path, tar(file("bin/sh")))
    assert mounts_for(root, "/proc", "/tmp", "/tmp/deep/project") == "--ro-bind IMAGE /seen"


def test_a_folder_is_rebuilt_without_the_link_that_lies_on_the_way_to_a_mount_point(tmp_path):
    root = unpacked(tmp_path, tar(link("home/ada", "/etc"), folder("home/bob")))
    rebuilt = "--tmpfs /seen/home --ro-bind IMAGE/home/bob /seen/home/bob"
    assert mounts_for(root, "/home/ada/project") == f"--ro-bind IMAGE /seen {rebuilt}"


def test_a_folder_too_full_to_be_rebuilt_fails_the_job_and_not_the_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(image_mounts, "_MOUNTS_MAX", 10)
    root = unpacked(tmp_path, tar(*(file(f"home/{number}") for number in range(10))))
    with pytest.raises(AttemptAborted) as raised:
        mounts_for(root, "/home/ada")
    assert raised.value.ending.by == "environment"


def test_a_job_with_a_gpu_gets_the_drivers_libraries_and_no_others(tmp_path):
    for name in ("libcuda.so.550.1", "libnvidia-ml.so.1", "libc.so.6", "libcudart.so.12"):
        (tmp_path / name).touch()
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.550.1")
    mounts = [each for each in image_launch.gpu_driver([tmp_path]) if each.source.parent == tmp_path]
    assert {each.target.name: each.source.name for each in mounts} == {
        "libcuda.so.1": "libcuda.so.550.1",
        "libcuda.so.550.1": "libcuda.so.550.1",
        "libnvidia-ml.so.1": "libnvidia-ml.so.1",
    }
    variables = image_launch.with_gpu_driver({"LD_LIBRARY_PATH": "/own"})
    assert variables["LD_LIBRARY_PATH"] == f"/own:{mounts[0].target.parent}"
