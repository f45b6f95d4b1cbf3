"""Keeps the passwords of package indexes on the submitter's machine.

A project's packaging files often hold one, as in `--extra-index-url https://user:password@host/simple`. The
job needs those files but not the password, since its packages are pinned before it is submitted. So such a
file travels as a copy without the password, and the user's own file is never changed.
"""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from harvester.membership.member import MemberFolder
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of
from harvester_checkpoint.store.trees import ScannedFile

_FILE_BYTES_MAX = 32 << 20
_LIST_BYTES_MAX = 64 << 10
_EXPLICIT_BYTES_MAX = 1 << 20

_ENDINGS = (
    *(".txt", ".in", ".pip", ".py", ".toml", ".lock", ".conf", ".ini", ".cfg", ".yml", ".yaml", "rc"),
    *("Pipfile", "direct_url.json", "METADATA", "PKG-INFO"),
)
"""Most files are passed over by this quick test alone."""
_PACKAGING_FILE = re.compile(
    r"(^|/)(\.?pip\.(conf|ini)|\.?(uv|pdm|poetry|pixi|hatch|pyproject|auth)\.toml|pylock\.([^/]+\.)?toml"
    r"|(uv|poetry|pdm|pixi|Pipfile|[^/]+\.py)\.lock|Pipfile|setup\.cfg|tox\.ini|\.pypirc|\.?(conda|mamba)rc"
    r"|\.pixi/config\.toml|conda[^/]*\.lock"
    r"|(environment|conda)[^/]*\.ya?ml|[^/]*(requirements|constraints)([^/]*|/[^/]+)\.(txt|in|pip|lock)"
    r"|[^/]+-info/(direct_url\.json|METADATA|PKG-INFO|requires\.txt))$"
)
# A login that only names variables, such as `${USER}:${TOKEN}`, is no secret.
_LOGIN_IN_URL = re.compile(r"(https?://)(?!([^\s/:@]*:)?\$\{\w+\}:?@)[^\s/\"]+@")
# conda takes a token from the start of an address's path. A forum's `/t/TITLE/NUMBER` is none.
_TOKEN_IN_URL = re.compile(r"(https?://[^\s/\"]+)/t/(?!\$)[^\s/\"]+(?=/(?!\d+\b))")
_PASSWORD_SETTING = re.compile(r"(?m)^([ \t]*password[ \t]*[=:][ \t]*)(?![ \t]|[\"']?\$\{)[^\r\n]+")
_HAS_PASSWORD_KEYS = (
    *("pyproject.toml", "pdm.toml", ".pdm.toml", "poetry.toml", "auth.toml"),
    *("Pipfile", "Pipfile.lock"),
)
_BYTE_ORDER_MARK = "(\ufeff|\xef\xbb\xbf)?"
_REQUIREMENT_LINE = re.compile(
    rf"(?m)^{_BYTE_ORDER_MARK}[# \t]*"
    r"(-[ife]|--[a-z-]+[ =]|[\w.,\[\]-]+ *@ *(?=\S+://)|(git|hg)\+|(uv )?pip[ -]|\S+\.whl\b"
    r"|https?://\S+/(noarch|[a-z]+-\w+)/[^\s/]+\.(conda|tar\.bz2)\b).*"
)
_SCRIPT_BLOCK = re.compile(rf"(?m)^{_BYTE_ORDER_MARK}# /// script\s*\n(#.*\n)*?# ///")

# Most submissions need none of the patterns below, so they are compiled on first use.
_MAY_INCLUDE = r"(requirements|constraints)([^/]*|/[^/]+)\.(txt|in|pip|lock)$|environment[^/]*\.ya?ml$"
_INCLUDE = (
    r"(?m)^[^\w\n]*?(?:-[rc]|--requirement|--constraint)(?:[ \t=]|\\\r?\n)*"
    r"""(?:"([^"\n]+)"|'([^'\n]+)'|(\S+))"""
)
_STRING = r'"""(?:\\[\s\S]|[^\\])*?"{3,5}|"(?:\\.|[^\\"\n])*"' + r"|'{3}[\s\S]*?'{3,5}|'[^'\n]*'"
_PASSWORD_KEY = (
    r"""(?P<key>(?<![\w-])["']?password["']?[ \t]*[=:][ \t]*)(?!["']\$\{\w+\}["'])"""
    rf"(?:{_STRING}|\w[^\s,}}]*)"
)
_TOKEN = rf"(?m)^[ \t]*\[+ *(?P<table>[\w.-]+)|{_PASSWORD_KEY}|(?P<comment>#.*)|{_STRING}"
"""This matches whole strings of TOML or JSON too, so that nothing inside one is taken for a key."""
_JOBS_OWN_TABLE = r"tool\.(?!(pdm|poetry|uv|hatch|pixi|rye)(\.|$))"


def without_logins(text: str) -> str:
    """Removes the user and password, and a conda channel's token, from each web address in the text."""
    return _TOKEN_IN_URL.sub(r"\1", _LOGIN_IN_URL.sub(r"\1", text))


def included_by(file: Path, text: str) -> Iterator[Path]:
    """Yields the files that a requirements file with this text names by `-r` or `-c`."""
    for spellings in re.findall(_INCLUDE, text) if "-r" in text or "-c" in text else ():
        name = os.path.expandvars("".join(spellings))
        yield file.parent / re.sub("^file:(//)?", "", name)


def withhold(
    files: dict[str, ScannedFile],
    member: MemberFolder,
    spared: Collection[str] = (),
    project: Path | None = None,
) -> dict[str, str]:
    """Replaces each file that holds an index's password by a copy without it, unless its path is `spared`.

    What the `project`'s requirements.txt includes is cleaned even if that file itself does not travel.
    Returns where the originals of the replaced files are, by their paths in `files`.
    """
    lists = [Path(found.source) for path, found in files.items() if _may_include(path)]
    requirements = _with_included([*lists, project / "requirements.txt"] if project else lists)
    originals = {}
    for path, found in files.items():
        clean = without_logins if _identity(found.status) in requirements else _cleaner_for(found)
        if clean is None or not found.is_file or path in spared:
            continue
        content = Path(found.source).read_bytes()
        encoding = _encoding_of(content)
        text = content.decode(encoding, "replace")
        cleaned = clean(text)
        if cleaned != text:
            originals[path] = found.source
            files[path] = _copy_of(found, cleaned.encode(encoding), member)
    return originals


def _encoding_of(content: bytes, otherwise: str = "latin-1") -> str:
    # PowerShell's `>` writes UTF-16. Latin-1 gives every other file's bytes back as they were.
    return {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(content[:2], otherwise)


def _may_include(path: str) -> bool:
    is_candidate = "requirements" in path or "constraints" in path or "environment" in path
    return is_candidate and bool(re.search(_MAY_INCLUDE, path) and _PACKAGING_FILE.search(path))


def _identity(status: os.stat_result) -> tuple[int, ...]:
    # Some network file systems give all files the same inode number.
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _with_included(lists: Iterable[Path]) -> set[tuple[int, ...]]:
    """Returns the identities of these requirements files and of all that they include, at any depth.

    Names would not do, since a file may be included through a link.
    """
    pending = list(lists)
    visited = set()
    identities = set()
    while pending:
        file = pending.pop()
        if not os.path.isfile(file) or not os.access(file, os.R_OK):
            continue
        status = file.stat()
        place = (file.parent.resolve(), file.name)
        if place in visited or status.st_size > _FILE_BYTES_MAX:
            continue
        visited.add(place)
        identities.add(_identity(status))
        content = file.read_bytes()
        pending += included_by(file, content.decode(_encoding_of(content, "utf-8"), "replace"))
        if file.is_symlink():  # Tools differ on which of the two folders a relative name starts from.
            pending.append(file.resolve())
    return identities


def _cleaner_for(found: ScannedFile) -> Callable[[str], str] | None:
    """Chooses how much of a file may be altered. A password in code or in data is the job's own business."""
    size = found.status.st_size
    if size > _FILE_BYTES_MAX or not found.path.endswith(_ENDINGS):
        return None
    if found.name in _HAS_PASSWORD_KEYS:
        return _without_passwords
    if found.name == ".pypirc":
        return lambda text: _PASSWORD_SETTING.sub(r'\1""', without_logins(text))
    if _PACKAGING_FILE.search(found.path):
        return without_logins
    if found.name.endswith((".txt", ".in", ".lock")) and (size <= _LIST_BYTES_MAX or _is_explicit(found)):
        return _with_clean_requirement_lines
    if found.name.endswith(".py"):
        return _with_clean_script_block
    return None


def _is_explicit(found: ScannedFile) -> bool:
    """Tells whether this is a list of conda packages by their addresses, which may have any name."""
    if not (found.is_file and found.is_readable) or found.status.st_size > _EXPLICIT_BYTES_MAX:
        return False
    with open(found.source, "rb") as file:
        return b"@EXPLICIT" in file.read(4096).replace(b"\0", b"")


def _without_passwords(text: str) -> str:
    """Removes the logins from TOML or JSON, and empties the `password` keys of packaging tools."""
    table = ""

    def cleaned(token: re.Match[str]) -> str:
        nonlocal table
        table = token["table"] or table
        if token["comment"]:
            return re.sub(_PASSWORD_KEY, r'\g<key>""', token[0])
        if token["key"] and not re.match(_JOBS_OWN_TABLE, table):
            return token["key"] + '""'
        return token[0]

    return without_logins(re.sub(_TOKEN, cleaned, text) if "password" in text else text)


def _with_clean_requirement_lines(text: str) -> str:
    if not (_LOGIN_IN_URL.search(text) or _TOKEN_IN_URL.search(text)):
        return text
    return _REQUIREMENT_LINE.sub(lambda line: without_logins(line[0]), text)


def _with_clean_script_block(text: str) -> str:
    if "# /// script" not in text:
        return text
    return _SCRIPT_BLOCK.sub(lambda block: _without_passwords(block[0]), text)


def _copy_of(found: ScannedFile, content: bytes, member: MemberFolder) -> ScannedFile:
    """Stores the content with the file's mode and date, under a name that other submissions can share."""
    mode = stat.S_IMODE(found.status.st_mode) | stat.S_IRUSR
    mtime_ns = found.status.st_mtime_ns
    copy = member.make("redacted") / digest_of(f"{mode} {mtime_ns} ".encode() + content)[:16].hex()
    if not copy.exists():
        scratch = disk.scratch_beside(copy)
        scratch.write_bytes(content)
        os.utime(scratch, ns=(mtime_ns, mtime_ns))
        scratch.chmod(mode)
        scratch.replace(copy)
    return ScannedFile(found.path, str(copy), copy.stat())
