"""Writes CSV in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from harvester.formatting.text import printable

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_FORMULA_START = re.compile(r"""(^|;)(?=[ "]*[=+@-])""")
"""In many countries a spreadsheet splits at semicolons, so a cell may begin after one too."""


def csv_text(rows: Iterable[Sequence[str | float | None]]) -> str:
    """Returns the rows as lines of CSV. None gives an empty cell."""
    text = io.StringIO()
    cells = ([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """Puts an apostrophe before what would be taken for a formula. A number with a sign stays a number."""
    if _NUMBER.fullmatch(cell):
        return cell
    return _FORMULA_START.sub(r"\1'", cell if cell.isprintable() else printable(cell))
