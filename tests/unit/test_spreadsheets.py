"""CSV holds no formula, and keeps its numbers."""

import pytest

from harvester.formatting.spreadsheets import csv_text


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        ("-0.5", "-0.5"),
        ("-1e-3", "-1e-3"),
        (-2, "-2"),
        (None, ""),
        ("a-b", "a-b"),
        ("a,b", '"a,b"'),
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-1+A1", "'-1+A1"),
        ("x;=A1", "x;'=A1"),
        ("\t=A1\x1b", "\\t=A1\\x1b"),
    ],
)
def test_a_cell_is_never_a_formula(cell, written):
    assert csv_text([(1, cell)]) == f"1,{written}\n"
