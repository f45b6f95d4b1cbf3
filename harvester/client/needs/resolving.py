"""Turns a declaration into exact versions, for any platform. What no index has will travel as files."""

import subprocess
import tempfile
import urllib.parse
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harvester import packages, uv
from harvester.client.needs import declared
from harvester.client.needs.declared import Declaration
from harvester.client.needs.interpreters import Interpreter
from harvester.client.needs.local import LocalPackages
from harvester.errors import HarvesterError

_MINOR_VERSIONS = range(11, 20)


def pin(
    declaration: Declaration, own: Interpreter, root: Path, local: LocalPackages
) -> tuple[str, tuple[str, ...]]:
    """The minor version of Python, and the pins."""
    python = _python_for(declaration, own.version, root)
    pins, private = [], []
    with tempfile.TemporaryDirectory(prefix="harvester-") as scratch:
        lock = _lock(declaration, python, own, root, Path(scratch))
        for package in declared.read(lock).get("packages", ()):
            marker = package.get("marker")
            if packages.canonical(package["name"]) == packages.HARVESTER:
                continue
            if not (source := _private_source(package, lock.parent, declaration, root)):
                pins.append(f"{package['name']}=={package['version']}" + (f" ; {marker}" if marker else ""))
            elif not marker or Marker(marker).evaluate({"python_version": python}):
                private += source
    if private:
        flags = ("--no-deps", "--python", own.executable, "--python-version", python)
        _uv(declaration, root, "pip", "install", *flags, "--target", local.fresh_site(), *private)
        for package in packages.installed_in([str(local.site)]).values():
            local.add(package)
    return python, tuple(sorted(pins))


def _python_for(declaration: Declaration, own: str, root: Path) -> str:
    """The project's `.python-version`, or else the submitter's, or else the oldest that is allowed."""
    try:
        allowed = SpecifierSet(declaration.requires_python)
    except InvalidSpecifier:
        raise HarvesterError(f"{declaration.file.name}: requires-python is not like >=3.11") from None
    marked = root / ".python-version"
    named = (
        ".".join(marked.read_text("utf-8-sig", "replace").strip().split(".")[:2]) if marked.exists() else ""
    )
    known = [f"3.{minor}" for minor in range(8, _MINOR_VERSIONS.stop)]
    for version in (named, own, *(f"3.{minor}" for minor in _MINOR_VERSIONS), *reversed(known)):
        if version in known and any(f"{version}.{patch}" in allowed for patch in range(30)):
            return version
    raise HarvesterError(f"{declaration.file.name}: no Python meets requires-python {allowed}")


def _lock(declaration: Declaration, python: str, own: Interpreter, root: Path, scratch: Path) -> Path:
    file, lock = declaration.file, scratch / "pylock.toml"
    if file.name == "pylock.toml":
        return file
    if file.name == "uv.lock":
        _uv(
            declaration,
            root,
            "export",
            "--frozen",
            "--no-dev",
            "--python",
            own.executable,
            "--output-file",
            lock,
        )
        return lock
    lists = {"requirements.in": declaration.lines, "constraints.txt": declaration.constraints}
    for name, lines in lists.items():
        (scratch / name).write_text("\n".join(lines), encoding="utf-8")
    # uv prefers the versions that it finds in its output, so the job gets the submitter's own where they fit.
    preferred = (
        f'{{name = "{each.name}", version = "{each.version}"}}'
        for each in own.installed.values()
        if not each.is_local
    )
    lock.write_text(f'lock-version = "1.0"\ncreated-by = "harvester"\npackages = [{", ".join(preferred)}]\n')
    source = scratch / "requirements.in" if declaration.lines else file
    flags = (
        "--universal",
        "--python",
        own.executable,
        "--python-version",
        python,
        "-c",
        scratch / "constraints.txt",
    )
    _uv(declaration, root, "pip", "compile", *flags, "--output-file", lock, "--", source)
    return lock


def _private_source(package: dict[str, Any], base: Path, declaration: Declaration, root: Path) -> list[str]:
    """What to tell uv to install, if this is not from the site's index."""
    name = package["name"]
    if folder := package.get("directory"):
        return ["--editable", str((base / folder["path"]).resolve())]  # So that the code is as it is now.
    if vcs := package.get("vcs"):
        inner = f"#subdirectory={vcs['subdirectory']}" if "subdirectory" in vcs else ""
        return [f"{name} @ {vcs['type']}+{vcs['url']}@{vcs['commit-id']}{inner}"]
    files = [package[key] for key in ("archive", "sdist") if key in package] + package.get("wheels", [])
    if not files:
        raise HarvesterError(f"{declaration.file.name} does not say where {name} comes from")
    url = files[-1].get("url") or (base / files[-1]["path"]).resolve().as_uri()
    if "archive" in package:
        return [f"{name} @ {url}"]
    place, sites = (
        urllib.parse.urlsplit(url),
        " ".join(value for key, value in uv.variables().items() if key.startswith("UV_")),
    )
    if place.scheme == "file":
        folder = Path(urllib.parse.unquote(place.path)).parent
        is_the_sites = str(folder) in sites or f"file://{folder.parent}" in sites
        return [] if is_the_sites else ["--find-links", str(folder), f"{name}=={package['version']}"]
    if f"//{place.netloc}" in declared.text_of(declaration, root) and place.netloc not in sites:
        return [f"{name} @ {_file_for_this_machine(files)}"]
    return []


def _file_for_this_machine(files: list[dict[str, Any]]) -> str:
    from packaging.tags import sys_tags
    from packaging.utils import parse_wheel_filename

    wheels: dict[object, str] = {}
    for url in (file["url"] for file in files if file["url"].endswith(".whl")):
        wheels |= dict.fromkeys(parse_wheel_filename(urllib.parse.unquote(url.rpartition("/")[2]))[3], url)
    return str(next((wheels[tag] for tag in sys_tags() if tag in wheels), files[0]["url"]))


def _uv(declaration: Declaration, root: Path, *words: str | Path) -> None:
    command = [uv.program(), "--quiet", *words]
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "text": True, "errors": "replace"}
    done = subprocess.run(command, cwd=root, env=uv.variables(), capture_output=True, **options)
    if done.returncode:
        raise HarvesterError(
            f"the packages in {declaration.file.name} cannot be had: {uv.reason(done.stderr)}"
        )
