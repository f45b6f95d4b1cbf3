"""An agent's handling of a task's scratch folder and logs, which no link or path may lead out of."""

import os

import pytest

from harvester.model.task_setup import Scratch, TaskSetup
from harvester_agent.runner.task_files import scratch
from harvester_agent.runner.task_files.guest_folder import GuestFolder
from harvester_agent.runner.task_files.log_copy import LogCopy


@pytest.fixture
def folders(tmp_path):
    for name in ("work", f"tmp/{scratch.FOLDER}", "outside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "outside/file").write_text("untouched")
    yield tmp_path / "work", tmp_path / "tmp" / scratch.FOLDER
    assert [(each.name, each.read_text()) for each in (tmp_path / "outside").iterdir()] == [
        ("file", "untouched")
    ]


def collect(folders, **fields):
    work, made = folders
    setup = TaskSetup(("true",), scratch=Scratch(**fields))
    return scratch.collect(setup, GuestFolder(made.parent), GuestFolder(work))


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def test_named_outputs_land_under_their_last_names_or_their_remaps(folders):
    work, made = folders
    for name in ("deep/a", "whole/b", "whole/c", "parts/d", "e", "unnamed"):
        (made / name).parent.mkdir(exist_ok=True)
        (made / name).write_text(name)
    (made / "link").symlink_to("e")
    remaps = (("e", "new/f"), ("whole/c", "other/c"))
    assert collect(folders, outputs=("deep/a", "whole", "parts/", "e", "link"), remaps=remaps) == []
    assert names_in(work) == ["a", "d", "link", "new/f", "other/c", "whole/b"]
    assert (work / "link").read_text() == "e"


def test_no_output_is_taken_from_outside_or_put_there(folders):
    work, made = folders
    (made / "stray").symlink_to("../../outside/file")
    (made / "a").touch()
    (made / "b").touch()
    (work / "way").symlink_to("../outside")
    outputs = ("stray", "../../outside/file", "a", "b")
    assert len(collect(folders, outputs=outputs, remaps=(("a", "way/file"), ("b", "../outside/file")))) == 4
    assert collect(folders) == []
    assert sorted(os.listdir(work)) == ["a", "b", "way"]


@pytest.mark.parametrize("pair", [("way/file", "x"), ("../outside/file", "x"), ("own", "../../outside/file")])
def test_no_input_is_taken_from_outside_or_put_there(folders, pair):
    work, made = folders
    (work / "way").symlink_to("../outside")
    (work / "own").touch()
    with pytest.raises(OSError, match="job's folder"):
        scratch.fill(Scratch((pair,)), GuestFolder(work), GuestFolder(made.parent))
    assert os.listdir(made) == []


@pytest.mark.parametrize("place", ["link", "way/file", "second-name", "pipe", "../outside/file"])
def test_a_log_is_written_only_to_a_plain_file_of_the_job(folders, place):
    work, _ = folders
    (work / "link").symlink_to("../outside/file")
    (work / "way").symlink_to("../outside")
    (work / "second-name").hardlink_to(work / "../outside/file")
    os.mkfifo(work / "pipe")
    for each in (place, "logs/plain"):
        with LogCopy(GuestFolder(work), each) as log:
            log.start(truncates=True)
            log.write(b"said")
    assert (work / "logs/plain").read_text() == "said"
