"""Makes a job of a Jupyter notebook."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

from harvester.client.dependencies import imports
from harvester.client.dependencies.usage import Usage
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError

_MAGIC = re.compile(r"(?m)^([ \t]*)(\w+ *= *)?[%!].*(\\\n.*)*")
_START = """
import sys
sys.path[:] = filter(None, sys.path)
try:
    from harvester.sandbox.notebook import main
except ImportError as error:
    sys.exit("running a notebook takes nbclient and ipykernel in the job's Python: %s" % error)
main(sys.argv[1])
"""
"""This keeps the job's folder off the path, as `-P` would. An image's Python may be too old for that flag."""


class Notebook:
    def __init__(self, selection: InputSelection) -> None:
        """Reads the notebook that is the selection's command, and puts the command that executes it there."""
        name, *arguments = selection.command
        if arguments:
            raise HarvesterError(
                f"a notebook takes no arguments, and {name} was given {arguments[0]}; put remote-run's "
                "options before it, and pass values with --env"
            )
        assert selection.program is not None
        self._file = Path(selection.program.source)
        self._root = selection.root
        try:
            content = json.loads(self._file.read_bytes())
            self._kernel = dict(content.get("metadata", {}).get("kernelspec", {}))
            self._cells = [
                "".join(cell["source"]) for cell in content["cells"] if cell["cell_type"] == "code"
            ]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise HarvesterError(f"{name} is not a notebook of format 4: {error}") from None
        selection.command = ("python", "-c", _START, name)

    def add_to(self, usage: Usage) -> Usage:
        if str(self._kernel.get("language", "python")).lower() != "python":
            return usage._replace(requirements=("nbclient",))
        code = (_MAGIC.sub(r"\1pass", cell).encode(errors="replace") for cell in self._cells)
        names = [name for cell in code for name in imports.names_in(cell)]
        used = imports.Imports(names, [self._file.parent, self._root], ())
        return usage._replace(
            interpreter=self._python_of_kernel() or usage.interpreter,
            requirements=("nbclient", "ipykernel"),
            modules=tuple(sorted(used.third_party)),
        )

    def _python_of_kernel(self) -> str | None:
        """Returns the Python of a kernel that the user has installed under a name of its own."""
        name = str(self._kernel.get("name", "python3"))
        folders = (
            os.environ.get("JUPYTER_DATA_DIR"),
            platformdirs.user_data_dir("jupyter"),
            "~/Library/Jupyter",
        )
        for folder in filter(None, folders) if name != "python3" else ():
            with suppress(OSError, ValueError, LookupError, TypeError):
                python = json.loads(Path(folder, "kernels", name, "kernel.json").expanduser().read_bytes())[
                    "argv"
                ][0]
                if os.path.isabs(python) and os.path.isfile(python):
                    return str(python)
        return None
