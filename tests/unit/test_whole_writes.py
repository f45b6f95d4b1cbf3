"""A long `print` of a job that is frozen and thawed meanwhile arrives whole."""

import os
import select
import signal
import subprocess
import sys

from harvester.sandbox import bundle


def test_a_print_that_waits_for_its_reader_is_not_cut_short_by_a_freeze(tmp_path):
    variables = {"PYTHONPATH": str(bundle.install(tmp_path) / bundle.IMPORTABLE), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", "print('x' * 10**6)"], stdout=subprocess.PIPE, env=variables
    ) as job:
        select.select([job.stdout], [], [])
        job.send_signal(signal.SIGSTOP)
        os.waitpid(job.pid, os.WUNTRACED)
        job.send_signal(signal.SIGCONT)
        assert len(job.stdout.read()) == 10**6 + 1
