"""Executes a notebook inside a job, prints what its cells print, and writes their outputs into it."""

import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager, NoSuchKernel
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

_START_S_MAX = 365 * 86400
"""The job may be frozen for any time while its kernel starts. A kernel that dies is still noticed."""
_WRITE_EVERY_S = 10.0
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _OwnPython(KernelSpecManager):  # type: ignore[misc]
    """Runs a Python notebook on the job's Python, whatever its author's kernel was called."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=[*command, "--HistoryManager.enabled=False"], language="python")


class _Client(NotebookClient):  # type: ignore[misc]
    def output(self, outs: list[Any], msg: dict[str, Any], display_id: str | None, cell_index: int) -> Any:
        if msg["msg_type"] == "stream":
            stream = sys.stderr if msg["content"]["name"] == "stderr" else sys.stdout
            stream.write(msg["content"]["text"])
        return super().output(outs, msg, display_id, cell_index)


class _Execution:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._notebook = nbformat.reads(file.read_text(encoding="utf-8-sig"), as_version=4)
        self._written_at = time.monotonic()

    def run(self) -> None:
        for cell in self._notebook.cells:
            if cell.cell_type == "code":  # After a failure, old outputs must not pass for new ones.
                cell.update(outputs=[], execution_count=None)
        client = _Client(
            self._notebook,
            self._kernel_manager(),
            startup_timeout=_START_S_MAX,
            iopub_timeout=_START_S_MAX,
            on_cell_executed=self._write_if_due,
            on_notebook_start=self._stop_on_sigterm,
            resources={"metadata": {"path": str(self._file.parent)}},
        )
        try:
            client.execute(cleanup_kc=True)
        finally:
            self._write()

    def _kernel_manager(self) -> AsyncKernelManager:
        kernel = self._notebook.metadata.get("kernelspec", {})
        is_python = kernel.get("language", "python").lower() == "python"
        manager = AsyncKernelManager(kernel_name=kernel.get("name", "python3"))
        if is_python:
            manager.kernel_spec_manager = _OwnPython()
        if sys.platform != "win32":  # No other account on the machine can reach a socket in the job's /tmp.
            manager.transport = "ipc"
            manager.ip = os.path.join(tempfile.mkdtemp(), "k")
        return manager

    def _stop_on_sigterm(self, **_: object) -> None:
        def stop(number: int, _: object) -> None:
            self._write()
            os._exit(128 + number)

        signal.signal(signal.SIGTERM, stop)

    def _write_if_due(self, **_: object) -> None:
        if time.monotonic() > self._written_at + _WRITE_EVERY_S:
            self._write()

    def _write(self) -> None:
        """Replaces the file in one step, since one that is cut short would come back over the user's own."""
        # Output may hold half of a surrogate pair, for which this writes JSON's own escape.
        content = f"{nbformat.writes(self._notebook)}\n".encode(errors="backslashreplace")
        scratch = self._file.with_name(".harvester-notebook.part")
        scratch.write_bytes(content)
        scratch.chmod(self._file.stat().st_mode)
        scratch.replace(self._file)
        self._written_at = time.monotonic()


def main(name: str) -> None:
    try:
        _Execution(Path(name)).run()
    except (CellExecutionError, DeadKernelError) as error:
        sys.exit(f"{name}: {_COLOUR.sub('', str(error)).strip()}")
    except NoSuchKernel as error:
        sys.exit(f"{name} needs the kernel {error.name}, which the job's environment lacks")
