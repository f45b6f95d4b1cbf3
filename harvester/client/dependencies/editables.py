"""Finds the sources of a package that is installed in editable mode."""

import ast
import os
import re
from pathlib import Path

from harvester.client.dependencies import scratch_cache
from harvester.client.dependencies.local import EditablePackage
from harvester.host.packages import Package
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

_SCRIPT = "#!/usr/bin/env python\nimport sys\nfrom {module} import {first}\nsys.exit({function}())\n"


def locate(package: Package, scratch: Path) -> EditablePackage | None:
    """Follows the `.pth` file, the link or setuptools' table of modules that points to a package's sources.

    It returns None for a package that is imported in some other way.
    """
    found = EditablePackage({package.info.name: str(package.info)})
    recorded = [file.path for file in package.record()]
    hooks = [package.site / path for path in recorded if "/" not in path]
    if package.is_linked:
        found.folders.append(str(package.site))
    for hook in hooks:
        if hook.suffix == ".pth":
            found.folders += filter(os.path.isabs, os.fsdecode(hook.read_bytes()).splitlines())
        elif hook.name.endswith("_finder.py"):
            _add_mapped_modules(hook, found)
    if not (found.folders or any(hook.name.endswith("_finder.py") for hook in hooks)):
        return None
    for script in package.distribution.entry_points.select(group="console_scripts"):
        text = _SCRIPT.format(module=script.module, first=script.attr.partition(".")[0], function=script.attr)
        found.files[f"bin/{Path(script.name).name}"] = str(_stored_script(text.encode(), scratch))
    for path in recorded:
        if re.match(r"(\.\./)+bin/", path) and (file := package.site / path).is_file():
            found.files.setdefault(f"bin/{file.name}", str(_with_portable_interpreter(file, scratch)))
    return found


def _add_mapped_modules(finder: Path, found: EditablePackage) -> None:
    table = re.search(r"(?m)^MAPPING\b[^=]*= *(\{.*\})$", finder.read_text(encoding="utf-8"))
    for name, source in ast.literal_eval(table[1]).items() if table else ():
        if Path(source).name == name:
            found.modules.append((os.path.dirname(source), name))
        else:
            found.files[name.replace(".", "/")] = source


def _with_portable_interpreter(script: Path, scratch: Path) -> Path:
    content = script.read_bytes()
    portable = re.sub(rb"\A#![^\n]*python[^\n]*", b"#!/usr/bin/env python", content)
    return script if portable == content else _stored_script(portable, scratch)


def _stored_script(content: bytes, scratch: Path) -> Path:
    entry = scratch_cache.prepare(scratch / "commands") / digest_of(content)[:16].hex()
    entry.mkdir(exist_ok=True)
    os.utime(entry)
    if not (script := entry / "script").exists():
        disk.write_atomically(script, content, durable=False)
    script.chmod(0o755)
    return script
