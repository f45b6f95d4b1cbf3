"""Tells from its content which system a batch file was written for."""

import codecs
import re
from enum import StrEnum

from harvester.batch_files.plan import Line, Refused

_HEAD_BYTES = 1 << 20
"""This much of a file's start is enough to tell its kind."""

_SLURM = re.compile(rb"\A#!(?!.*condor_submit)|^#SBATCH\b", re.MULTILINE)
_DAG = re.compile(
    rb"^[ \t]*((JOB|NODE|FINAL|SPLICE|SUBDAG)[ \t]+[^=\s]\S*[ \t]+[^=\s]|INCLUDE[ \t]+[^:=\s]+[ \t]*$)",
    re.MULTILINE | re.IGNORECASE,
)
_HTCONDOR = re.compile(
    rb"^[ \t]*(queue\b(?![ \t]*=)|(executable|universe)[ \t]*=)", re.MULTILINE | re.IGNORECASE
)


class Kind(StrEnum):
    SLURM = "Slurm script"
    HTCONDOR = "HTCondor submit file"
    DAG = "DAG"


def kind_of(content: bytes, file: str) -> Kind:
    """Takes a shell script for a Slurm script, whether it has `#SBATCH` lines or not."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Refused(Line(file), "it is UTF-16 text; save it as UTF-8")
    text = content[:_HEAD_BYTES].removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n").lstrip()
    if not text:
        raise Refused(Line(file), "it is empty; name a Slurm script, an HTCondor submit file or a DAG")
    if b"\0" in text.partition(b"\n")[0]:
        raise Refused(Line(file), "it is not UTF-8 text; to run a program, use `remote-run`")
    for kind, pattern in ((Kind.SLURM, _SLURM), (Kind.DAG, _DAG), (Kind.HTCONDOR, _HTCONDOR)):
        if pattern.search(text):
            return kind
    return Kind.DAG if file.lower().endswith(".dag") else Kind.SLURM
