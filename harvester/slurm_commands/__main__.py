"""Runs the command that the first argument names, and reports a failure as Slurm would."""

import gc

gc.disable()  # Collecting while modules load takes a tenth of sbatch's time, and frees next to nothing.

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from harvester.errors import HarvesterError
from harvester.host.terminal import STDERR, STDOUT, write
from harvester.slurm_commands.arguments import Answered, UnknownJob, complain
from harvester_checkpoint.store.blobs import StoreError

_PIPE_CLOSED = 128 + 13


def main(command: str, words: Sequence[str]) -> int:
    try:
        module = import_module(f"harvester.slurm_commands.{command}")
        gc.freeze()
        gc.enable()
        return int(module.run(words))
    except Answered as answer:
        write(STDOUT, f"{answer}\n".encode())
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return _PIPE_CLOSED
    except UnknownJob:
        write(STDERR, b"slurm_load_jobs error: Invalid job id specified\n")
    except (HarvesterError, StoreError, OSError) as error:
        complain(command, str(error))
    return 1


if __name__ == "__main__":
    os._exit(main(sys.argv[1], sys.argv[2:]))  # Nothing is buffered, and an orderly exit is slow.
