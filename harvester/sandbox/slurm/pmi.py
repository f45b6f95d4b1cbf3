"""Serves version 1 of PMI, by which the ranks of MPICH, Intel MPI and MVAPICH find each other.

Each task inherits a socket. A request and its answer are each one line of `name=value` words.
"""

import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

_SPACE = "step"
_LINE_BYTES_MAX = 1 << 16


class PmiServer:
    """The server for one step. It costs a task that does not use MPI only an open socket."""

    def __init__(self, tasks: int, on_change: Callable[[], None]) -> None:
        """`on_change` is called, in any thread, when `failure` may have a new answer."""
        self._tasks = tasks
        self._on_change = on_change
        self._connections: dict[int, socket.socket] = {}
        self._values = {"PMI_process_mapping": f"(vector,(0,1,{tasks}))"}
        self._barrier = threading.Barrier(tasks)
        self._joined: set[int] = set()
        self._finished: set[int] = set()
        self._abort: tuple[str, int] | None = None

    def connect(self, rank: int) -> tuple[int, dict[str, str]]:
        """Returns the socket that a task must inherit, and the variables that tell it so."""
        self._connections[rank], theirs = socket.socketpair()
        descriptor = theirs.detach()
        return descriptor, {"PMI_FD": str(descriptor), "PMI_RANK": str(rank), "PMI_SIZE": str(self._tasks)}

    def start(self) -> None:
        for rank in self._connections:
            threading.Thread(target=self._serve, args=(rank,), daemon=True).start()

    def failure(self, ended: Mapping[int, int]) -> tuple[str, int] | None:
        """Given the exit codes so far, says why the other ranks would wait for ever, with a code for that."""
        for rank, code in ended.items():
            if self._joined and rank not in self._joined:
                return f"task {rank} has ended without calling MPI_Init", 1
            if code and rank in self._joined and rank not in self._finished:
                return self._abort or (f"task {rank} has failed before MPI_Finalize", 1)
        return self._abort

    def _serve(self, rank: int) -> None:
        with suppress(OSError), self._connections[rank] as connection, connection.makefile("rb") as lines:
            while line := lines.readline(_LINE_BYTES_MAX):
                words = (word.partition("=") for word in line.decode("latin-1").split())
                if answer := self._answer(rank, {name: value for name, _, value in words}):
                    connection.sendall(f"cmd={answer}\n".encode("latin-1"))

    def _answer(self, rank: int, request: Mapping[str, str]) -> str | None:
        match request:
            case {"cmd": "init", "pmi_version": "1"}:
                self._joined.add(rank)
                self._finished.discard(rank)
                self._on_change()
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case {"cmd": "get_maxes"}:
                return "maxes kvsname_max=256 keylen_max=64 vallen_max=1024"
            case {"cmd": "get_appnum"}:
                return "appnum appnum=0"
            case {"cmd": "get_universe_size"}:
                return f"universe_size size={self._tasks}"
            case {"cmd": "get_my_kvsname"}:
                return f"my_kvsname kvsname={_SPACE}"
            case {"cmd": "put", "key": key, "value": value}:
                self._values[key] = value
                return "put_result rc=0 msg=success"
            case {"cmd": "get", "key": key} if key in self._values:
                return f"get_result rc=0 msg=success value={self._values[key]}"
            case {"cmd": "get"}:
                return "get_result rc=-1 msg=key_not_found value=unknown"
            case {"cmd": "barrier_in"}:
                self._barrier.wait()
                return "barrier_out"
            case {"cmd": "finalize"}:
                self._finished.add(rank)
                return "finalize_ack"
            case {"cmd": "abort"}:
                code = request.get("exitcode", "")
                self._abort = f"task {rank} has called MPI_Abort", int(code) % 256 if code.isdecimal() else 1
            case _:
                problem = (
                    "PMI-2, MPI_Comm_spawn or the like, which srun does not serve; start it with mpiexec"
                )
                self._abort = f"task {rank} needs {problem}", 1
        self._on_change()
        return None
