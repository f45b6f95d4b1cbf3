"""The programs in tests/processes/corpus, which tests move as whole process trees.

Each prints its progress for about two seconds and exits with 0. On one machine, its standard output and the
files that it leaves in its folder are the same in every run. Its standard error is not compared.
"""

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from harness.systems import CHECKOUT, SYSTEMS

CORPUS = CHECKOUT / "tests/processes/corpus"


@dataclass(frozen=True)
class Program:
    """This says how to build and run one program. Both commands run in a copy of its folder."""

    language: str
    command: tuple[str, ...]
    build: tuple[str, ...] = ()
    # A quick program is cheap and needs nothing that only `scripts/test --full` installs.
    is_quick: bool = False


def _compiled(language: str, compiler: str, source: str, *flags: str) -> Program:
    return Program(language, ("./main",), (compiler, "-O2", "-o", "main", source, *flags))


def _python(interpreter: str | Path) -> Program:
    return Program("Python", (str(interpreter), "main.py"))


def _quick(program: Program) -> Program:
    return replace(program, is_quick=True)


_C = _compiled("C", "cc", "main.c", "-pthread", "-lm", "-lrt")
_JAVA = Program("Java", ("java", "-Xmx128m", "-cp", ".", "Main"), ("javac", "Main.java"))
_NODE = Program("JavaScript", ("node", "main.js"))
_PERL = Program("Perl", ("perl", "main.pl"))
_R = Program("R", ("Rscript", "main.R"))
_SH = Program("shell", ("sh", "main.sh"))
_BASH = Program("shell", ("bash", "main.sh"))
_OWN_PYTHON = _python(sys.executable)
_PYTHON_314 = _python(SYSTEMS / "python-3.14/bin/python")
_PYTHON_WITH_LIBRARIES = _python(SYSTEMS / "workloads/bin/python")

PROGRAMS: dict[str, Program] = {
    "awk_walks": Program("awk", ("awk", "-f", "main.awk")),
    "bash_job_control": _BASH,
    "bash_substitution": _BASH,
    "c_clocks": _C,
    "c_cpu_budget": _C,
    "c_deleted_scratch": _C,
    "c_event_loop": _quick(_C),
    "c_heat": _C,
    "c_inotify": _C,
    "c_locks": _C,
    "c_pthreads": _C,
    "c_sessions": _C,
    "c_shared_memory": _C,
    "c_signals": _C,
    "c_sockets": _C,
    "c_static": _compiled("C", "cc", "main.c", "-static", "-frounding-math", "-lm"),
    "cpp_task_queue": _compiled("C++", "g++", "main.cpp", "-std=c++17", "-pthread"),
    "fortran_openmp": _compiled("Fortran", "gfortran", "main.f90", "-fopenmp"),
    "fortran_scratch": _compiled("Fortran", "gfortran", "main.f90"),
    "java_garbage": _JAVA,
    "java_threads": _JAVA,
    "make_parallel": Program("make", ("make", "-j3"), is_quick=True),
    "node_children": _NODE,
    "node_timers": _NODE,
    "node_workers": _NODE,
    "perl_filters": _PERL,
    "perl_fork": _PERL,
    "python314_asyncio": _PYTHON_314,
    "python314_interpreters": _PYTHON_314,
    "python314_shared_state": _PYTHON_314,
    "python314_start_methods": _PYTHON_314,
    "python314_threads": _PYTHON_314,
    "python_asyncio_tcp": _quick(_OWN_PYTHON),
    "python_asyncio_unix": _OWN_PYTHON,
    "python_files": _OWN_PYTHON,
    "python_forkserver": _OWN_PYTHON,
    "python_h5py": _PYTHON_WITH_LIBRARIES,
    "python_jax": _PYTHON_WITH_LIBRARIES,
    "python_joblib": _PYTHON_WITH_LIBRARIES,
    "python_manager": _OWN_PYTHON,
    "python_numba": _PYTHON_WITH_LIBRARIES,
    "python_numpy_memmap": _PYTHON_WITH_LIBRARIES,
    "python_pandas_sklearn": _PYTHON_WITH_LIBRARIES,
    "python_pool_fork": _OWN_PYTHON,
    "python_shared_memory": _OWN_PYTHON,
    "python_spawn_queues": _OWN_PYTHON,
    "python_sqlite_journal": _OWN_PYTHON,
    "python_sqlite_wal": _OWN_PYTHON,
    "python_subprocess": _OWN_PYTHON,
    "python_threads": _OWN_PYTHON,
    "python_torch_tensorboard": _PYTHON_WITH_LIBRARIES,
    "python_torch_workers": _PYTHON_WITH_LIBRARIES,
    "python_xgboost": _PYTHON_WITH_LIBRARIES,
    "r_bootstrap": _R,
    "r_mclapply": _R,
    "sh_archive": _SH,
    "sh_fifos": _SH,
    "sh_pipeline": _SH,
    "sh_tail_follow": _SH,
    "sh_timeout": _SH,
    "sh_wrapper": _SH,
    "sh_xargs": _SH,
}


def prepare(name: str, folder: Path) -> list[str]:
    """Copies a program into an empty folder and builds it. Returns the command to run in that folder."""
    program = PROGRAMS[name]
    shutil.copytree(CORPUS / name, folder, dirs_exist_ok=True)
    if program.build:
        subprocess.run(program.build, cwd=folder, check=True)
    executable, *arguments = program.command
    if executable.startswith("./"):
        return [executable, *arguments]  # It stays relative, so that the folder can move.
    interpreter = shutil.which(executable)
    assert interpreter, f"{executable} is missing; scripts/test --full installs it"
    return [interpreter, *arguments]
