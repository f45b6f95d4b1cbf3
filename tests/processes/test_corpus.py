"""Programs in many languages are moved at seeded random moments, and compared with their plain runs.

HARVESTER_TEST_SEED chooses other moments.
"""

import pytest

from harness.moving_processes import check_moves, runner_for
from harness.process_corpus import PROGRAMS, prepare

QUICK = [name for name, program in PROGRAMS.items() if program.is_quick]


def _check(name, tmp_path, moves):
    (folder := tmp_path / "project").mkdir()
    check_moves(runner_for(prepare(name, folder), folder, tmp_path), name, moves)


@pytest.mark.parametrize("name", QUICK)
def test_a_program_is_unchanged_by_a_few_moves(name, tmp_path):
    _check(name, tmp_path, moves=4)


@pytest.mark.full
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_unchanged_by_many_moves(name, tmp_path):
    _check(name, tmp_path, moves=10)
