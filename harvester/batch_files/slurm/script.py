"""Reads a batch script's `#!` line and its `#SBATCH` directives."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass

from harvester.batch_files.plan import Line, Refused
from harvester.batch_files.slurm.command_line import Setting, parse_options, shown

SCRIPT_BYTES_MAX = 4 << 20
"""This is Slurm's own default limit."""
_DIRECTIVES_MAX = 1000
_DIRECTIVE_LENGTH_MAX = 128 << 10
_DIRECTIVE = re.compile(r"#(?:SBATCH|SLURM(?=\s+-))(.*)")
_LIKE_A_DIRECTIVE = re.compile(r"\s*#SBATCH\s+-")
_FOREIGN_DIRECTIVE = re.compile(r"#(PBS|BSUB)\s+-")
_BURST_BUFFER_DIRECTIVE = re.compile(r"#(DW|BB|BB_LUA)\s+\w+.*=")
_SUBMISSION = re.compile(r"(?:^|[;&|({`]|\b(?:then|else|do)\b)[ \t]*sbatch\s")
_PIECE = re.compile(
    r"""\\(?P<escaped>.?) | "(?P<double>(?:\\.|[^"\\])*)" | '(?P<single>(?:\\.|[^'\\])*)'
    | (?P<space>\s+) | (?P<comment>\#.*) | (?P<plain>[^\\"'\s\#]+) | (?P<unmatched>.)""",
    re.VERBOSE | re.ASCII,
)


@dataclass(frozen=True)
class Script:
    content: bytes
    """This has no byte order mark, and Unix line ends."""
    interpreter: tuple[str, ...]
    """This is the program of the `#!` line, and its one argument if it has one."""
    settings: list[Setting]
    foreign_directive: Line | None
    """This is the first line for PBS or LSF. Slurm translates those unless it is given `--ignore-pbs`."""
    notices: list[str]


def read_script(content: bytes, name: str) -> Script:
    """`name` is what messages call the script."""
    content = _as_unix_text(content, name)
    first, *lines = content.decode(errors="surrogateescape").split("\n")
    interpreter = _interpreter_in(first, Line(name, 1))
    settings: list[Setting] = []
    ignored: list[int] = []
    foreign = None
    is_header = True
    for number, text in enumerate(lines, 2):
        if is_header and (directive := _DIRECTIVE.match(text)):
            settings += _read_directive(directive[1], Line(name, number))
            if len(settings) > _DIRECTIVES_MAX:
                raise Refused(
                    Line(name, number), f"a script takes up to {_DIRECTIVES_MAX} options; remove some"
                )
        elif is_header and _BURST_BUFFER_DIRECTIVE.match(text):
            raise Refused(
                Line(name, number), "the pool has no burst buffers; keep the files in the job's folder"
            )
        elif _LIKE_A_DIRECTIVE.match(text):
            ignored.append(number)
        elif not foreign and _FOREIGN_DIRECTIVE.match(text):
            foreign = Line(name, number)
        elif text.strip() and not text.lstrip().startswith("#"):
            is_header = False
    notices = _notices_of(ignored, name) + _notices_of_submissions(lines, name)
    return Script(content, interpreter, settings, foreign, notices)


def _as_unix_text(content: bytes, name: str) -> bytes:
    if len(content) > SCRIPT_BYTES_MAX:
        raise Refused(
            Line(name), f"a script has at most {SCRIPT_BYTES_MAX >> 20} MiB; keep data in other files"
        )
    if b"\0" in content:
        raise Refused(Line(name), "it holds a NUL, as a program or UTF-16 does; give a script saved as UTF-8")
    content = content.removeprefix(BOM_UTF8)
    return content.replace(b"\r\n" if b"\n" in content else b"\r", b"\n")


def _interpreter_in(text: str, line: Line) -> tuple[str, ...]:
    """Splits a `#!` line as Linux does, which makes one argument of all that follows the program."""
    words = tuple(text[2:].strip().split(None, 1))
    if not (text.startswith("#!") and words and "".join(words).replace("\t", " ").isprintable()):
        raise Refused(line, "a batch script must start with #! and its interpreter, such as #!/bin/bash")
    return words


def _read_directive(text: str, line: Line) -> list[Setting]:
    if len(text) > _DIRECTIVE_LENGTH_MAX:
        raise Refused(line, f"a directive has at most {_DIRECTIVE_LENGTH_MAX >> 10} KiB; shorten it")
    settings, rest = parse_options(_words_of(text, line), line)
    if rest and rest[0].lower() in ("hetjob", "packjob"):
        raise Refused(line, "a heterogeneous job cannot be run; submit each part as a job of its own")
    if rest:
        raise Refused(
            line,
            f"'{shown(rest[0].partition('=')[0])}' is not an option; "
            "put a value that holds spaces in quotes, and # before a comment",
        )
    return settings


def _words_of(text: str, line: Line) -> list[str]:
    """Splits a directive as Slurm does. Unlike in a shell, a `#` starts a comment even inside a word."""
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(text):
        kind = piece.lastgroup or ""
        if kind == "unmatched":
            raise Refused(line, f"a {piece[0]} is never closed; close it, or put a backslash before it")
        if kind == "space":
            words.append([])
        elif kind in ("double", "single"):
            words[-1].append(re.sub(r"\\(.)", r"\1", piece[kind]))
        elif kind != "comment":
            words[-1].append(piece[kind])
    return ["".join(pieces) for pieces in words if pieces]


def _notices_of(ignored: list[int], name: str) -> list[str]:
    if not ignored:
        return []
    others = f", and so are {len(ignored) - 1} more" if len(ignored) > 1 else ""
    return [
        f"{Line(name, ignored[0])}: this #SBATCH is only a comment{others}: "
        "as in Slurm, a directive must start its line, and come before the first command"
    ]


def _notices_of_submissions(lines: list[str], name: str) -> list[str]:
    """This is no refusal, since the job may never reach the line, as in a script that submits itself."""
    for number, text in enumerate(lines, 2):
        if "sbatch" in text and _SUBMISSION.search(text.partition("#")[0]):
            return [
                f"{Line(name, number)}: sbatch fails inside a job, which cannot reach its pool; "
                "submit that job from here, with --dependency if it must wait for this one"
            ]
    return []
