"""Where this system keeps things."""

import sys
from pathlib import Path


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
