import csv
import re
from functools import cache
from pathlib import Path

WATER = 18.01056
TRYPSIN = re.compile(r"(?<=[KR])(?!P)")


@cache
def residues():
    with open(Path(__file__).parent / "data" / "residues.csv", newline="") as f:
        rows = csv.reader(f)
        next(rows)
        return {code: float(m) for code, m in rows}


def mass(peptide):
    return WATER + sum(map(residues().get, peptide))


def digest(seq, missed=0):
    pieces = list(filter(None, TRYPSIN.split(seq)))
    for width in range(1, missed + 2):
        for i in range(len(pieces) - width + 1):
            peptide = "".join(pieces[i : i + width])
            if 6 <= len(peptide) <= 35:
                yield peptide
