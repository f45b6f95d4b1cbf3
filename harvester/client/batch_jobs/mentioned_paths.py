"""Finds the paths that a job's scripts spell out, such as `../data/x`, so that those files can travel too."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from harvester.client.exclusions import ENVIRONMENT_MARKS

_WORD = re.compile(
    r"(?P<cd>\b(?:cd|pushd)[ \t]+[\"']?)?(?:\$\{?\w+\}?\"?/(?=\.\.)|(?<![\w./$~}+@-]))"
    r"(?P<path>[\w.][\w./+@-]*)(?P<more>[$*?\[{])?"
)
"""In `$NAME/../x`, the variable is taken for the starting folder. `more` begins a part that is not known."""
_COMMENT = re.compile(r"(?m)(^|[ \t])#.*")
_SCRIPTS = (".sh", ".bash", ".py", ".R", ".r", ".m", ".jl", ".pl")
_SCRIPT_BYTES_MAX = 256 << 10
_SCRIPTS_MAX = 50


def mentioned_by(
    command: Iterable[str], folder: Path, rewritten: Mapping[Path, bytes], *, inside_too: bool
) -> list[Path]:
    """Lists the paths outside the folder that a command names, or a script that it leads to.

    With `inside_too`, it lists those inside as well. A path outside that does not exist is listed if its
    folder does, since it may be an output.
    """
    words = list(command)
    scripts = [folder / word for word in words if "\n" not in word]
    texts = [" ".join(words), *(_text_of(script, rewritten) for script in scripts[:_SCRIPTS_MAX])]
    read = set(scripts)
    mentioned: dict[Path, None] = {}
    while texts:
        for path in _paths_in(texts.pop(), folder, inside_too=inside_too):
            if path.suffix in _SCRIPTS and path not in read and len(read) < _SCRIPTS_MAX:
                read.add(path)
                texts.append(_text_of(path, rewritten))
            if not path.is_relative_to(folder) or (inside_too and os.path.exists(path)):
                mentioned |= dict.fromkeys(_with_modules_beside(path, folder))
    return [path for path in mentioned if not is_in_an_environment(path)]


def without_comments(script: str) -> str:
    return _COMMENT.sub("", script)


def _paths_in(text: str, folder: Path, *, inside_too: bool) -> Iterator[Path]:
    spellings = [str(folder), *(("~", "$HOME", "${HOME}") if folder == Path.home().resolve() else ())]
    for spelling in spellings:
        text = text.replace(f"{spelling}/", "./")
    for change_of_folder, word, more in dict.fromkeys(_WORD.findall(without_comments(text))):
        if not (inside_too or ".." in word or word.endswith(_SCRIPTS)):
            continue
        path = Path(os.path.normpath(folder / word))
        is_surely_a_path = change_of_folder or "/" in word
        if path == folder or (folder.is_relative_to(path) and (more or not change_of_folder)):
            continue
        if more and not word.endswith("/"):
            if is_surely_a_path:
                yield from (path, *sorted(path.parent.glob(f"{path.name}*")))
        elif os.path.isfile(path) or (is_surely_a_path and os.path.isdir(path.parent)):
            yield path


def _with_modules_beside(path: Path, folder: Path) -> list[Path]:
    """A Python script imports from its own folder. The job's own folder may be a whole home, though."""
    if path.suffix != ".py" or not os.path.isfile(path):
        return [path]
    if path.parent != folder:
        return sorted(path.parent.glob("*.py"))
    from harvester.client.dependencies.imports import names_in

    modules = (folder / f"{name}.py" for name in names_in(path.read_bytes()))
    return [path, *filter(os.path.isfile, modules)]


def _text_of(script: Path, rewritten: Mapping[Path, bytes]) -> str:
    content = rewritten.get(script, b"")
    if not content and os.path.isfile(script):
        with suppress(OSError), open(script, "rb") as file:
            content = file.read(_SCRIPT_BYTES_MAX)
    is_a_script = content.startswith(b"#!") or script.suffix in _SCRIPTS or script in rewritten
    return content[:_SCRIPT_BYTES_MAX].decode(errors="replace") if is_a_script else ""


def is_in_an_environment(path: Path) -> bool:
    """An environment is pinned and built anew, so none of its files travels."""
    return any(os.path.exists(top / mark) for top in (path, *path.parents) for mark in ENVIRONMENT_MARKS)
