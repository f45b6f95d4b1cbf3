"""A member who has the folder of `harvester slurm-path` first on PATH."""

import os

from harness.waiting import until


class SlurmUser:
    def __init__(self, member):
        self.member = member
        self.path = member.do("slurm-path").removesuffix("\n")
        self.env = {"PATH": f"{self.path}{os.pathsep}{member.lab.env['PATH']}"}

    def start(self, *command, env=None, **options):
        return self.member.start(*command, env=self.env | (env or {}), **options)

    def do(self, *command, **options):
        return self.start(*command, **options).finish().out

    def submit(self, *words):
        return int(self.do("sbatch", "--parsable", *words))

    def accounts(self, job, fields="JobID,State,ExitCode"):
        return self.do("sacct", "-XnP", "-j", str(job), "-o", fields).splitlines()

    def await_accounts(self, job, *lines, fields="JobID,State,ExitCode"):
        until(lambda: self.accounts(job, fields) == list(lines), f"sacct to print {lines}")
