"""A program that installs or activates a conda environment inside a guest's sandbox.

Even unpacking happens there, since an archive chooses the paths of its files. The sandbox shows no module of
Harvester's, so this file imports none. Its last line of output is its result, or the reason for its failure.

Usage: python sandboxed.py PLAN
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rattler import RepoDataRecord

UNSUITABLE_MACHINE = 3
"""The program exits with this if the packages need a newer system than this machine has."""
BAD_PACKAGE = 4

_SYSTEM_VERSIONS = ("__glibc", "__osx")
_IS_WINDOWS = os.name == "nt"
_PRINT_VARIABLES = "import json, os; print(); print(json.dumps(dict(os.environ)))"
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL", "PS1", "PROMPT", "LC_CTYPE")


class Failure(Exception):
    def __init__(self, reason: str, code: int = BAD_PACKAGE) -> None:
        super().__init__(" ".join(reason.split()))
        self.code = code


async def install(prefix: Path, archives: dict[str, str]) -> None:
    """Installs archives, which are given by their paths with their SHA-256."""
    import rattler

    records = [await _record_of(Path(path), sha256) for path, sha256 in archives.items()]
    _check_system(records)
    # py-rattler's cache goes by name and version, so no two builds share one. It lies inside the prefix,
    # where hard links to it work.
    unpacked = prefix / ".unpacked"
    try:
        await rattler.install(records, prefix, unpacked, execute_link_scripts=False, show_progress=False)
    except Exception as error:  # py-rattler's errors have no common base.
        raise Failure(str(error)) from None
    shutil.rmtree(unpacked)
    for record in rattler.PackageRecord.sort_topologically(list(records)):
        _run_link_script(prefix, record.name.source, str(record.version), record.build_number)


async def _record_of(archive: Path, sha256: str) -> "RepoDataRecord":
    from rattler import RepoDataRecord

    try:
        record = await RepoDataRecord.from_package_archive(archive)
    except Exception as error:
        raise Failure(f"{archive.name} is not a conda package: {error}") from None
    if record.sha256 != bytes.fromhex(sha256):
        raise Failure(f"{archive.name} is not the package that was pinned, by its hash")
    return record


def _check_system(records: "list[RepoDataRecord]") -> None:
    from rattler import MatchSpec, PackageRecord, VirtualPackage

    for found in (each.into_generic() for each in VirtualPackage.detect()):
        name = found.name.normalized
        if name not in _SYSTEM_VERSIONS:
            continue
        own = PackageRecord(name, str(found.version), found.build_string, 0, "noarch")
        for record in records:
            for needed in record.depends:
                if needed.split()[0] == name and not MatchSpec(needed).matches(own):
                    reason = f"{record.file_name} needs {needed[2:]}, and it has {found.version}"
                    raise Failure(reason, UNSUITABLE_MACHINE)


def _run_link_script(prefix: Path, name: str, version: str, build_number: int) -> None:
    script = prefix / (f"Scripts/.{name}-post-link.bat" if _IS_WINDOWS else f"bin/.{name}-post-link.sh")
    if not script.exists():
        return
    variables = {"PREFIX": prefix, "PKG_NAME": name, "PKG_VERSION": version, "PKG_BUILDNUM": build_number}
    done = _run_activated(prefix, [_sourcing(script)], {key: str(each) for key, each in variables.items()})
    messages = prefix / ".messages.txt"
    said = done.stdout + (messages.read_text(errors="replace") if messages.exists() else "")
    messages.unlink(missing_ok=True)
    if done.returncode:
        raise Failure(f"the link script of {name} exited with {done.returncode}: {said[-500:]}")


def activate(prefix: Path, variables: dict[str, str], scripts: list[str]) -> dict[str, str]:
    """Returns the variables that activation sets or changes."""
    lines = []
    for number, text in enumerate(scripts):
        script = Path(f"own-{number}.{'bat' if _IS_WINDOWS else 'sh'}").absolute()
        script.write_text(text, encoding="utf-8")
        lines.append(_sourcing(script))
    lines.append(f'"{sys.executable}" -I -S -c "{_PRINT_VARIABLES}"')
    done = _run_activated(prefix, lines, variables)
    try:
        after = json.loads(done.stdout.splitlines()[-1])
        changed = {name: value for name, value in after.items() if os.environ.get(name) != value}
    except (ValueError, IndexError, AttributeError):
        raise Failure(f"an activation script ended the shell: {done.stdout[-500:]}") from None
    return {name: value for name, value in changed.items() if name not in _OF_THE_SHELL}


def _sourcing(script: Path) -> str:
    return f'@call "{script}"' if _IS_WINDOWS else f'. "{script}"'


def _run_activated(
    prefix: Path, lines: list[str], variables: dict[str, str]
) -> "subprocess.CompletedProcess[str]":
    from rattler import shell

    before = shell.ActivationVariables(None, os.get_exec_path(), shell.PathModificationBehavior.Prepend)
    activation = shell.activate(prefix, before, shell.Shell.cmd_exe if _IS_WINDOWS else shell.Shell.bash)
    script = Path("activated.bat" if _IS_WINDOWS else "activated.sh").absolute()
    script.write_text("\n".join((activation.script, *lines, "")), encoding="utf-8")
    program = ["cmd", "/d", "/c"] if _IS_WINDOWS else [shutil.which("bash") or "sh"]
    return subprocess.run(
        [*program, script],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def main(plan: dict[str, Any]) -> int:
    sys.path.append(plan["libraries"])
    prefix = Path(plan["prefix"])
    try:
        if "archives" in plan:
            asyncio.run(install(prefix, plan["archives"]))
        else:
            print(json.dumps(activate(prefix, plan["variables"], plan["scripts"])))
    except Failure as failure:
        print(failure)
        return failure.code
    return 0


if __name__ == "__main__":
    sys.exit(main(json.loads(Path(sys.argv[1]).read_bytes())))
