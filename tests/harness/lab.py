"""A pool of real processes in a scratch folder. It is driven by the commands that users type."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from harness.relay import Relay
from harness.screen import Screen
from harness.waiting import DEADLINE_S, until
from harvester.config.agent import DESKTOP_SENSORS
from harvester.errors import HarvesterError
from harvester.host import paths
from harvester.host.service import LIFELINE
from harvester.ipc import messages as local
from harvester.ipc.client import ask_agent
from harvester.membership import enrolment, other_sites
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import Role, home_id
from harvester.protocol import messages
from harvester_agent.runner import workspace
from harvester_checkpoint.store import disk

BIN = Path(sys.executable).parent
_NOT_INHERITED = ("DISPLAY", "WAYLAND_DISPLAY", "XDG_", "DBUS_", "PYTHONPATH", "VIRTUAL_ENV")
_NOT_INHERITED += ("CONDA", "MAMBA", "PIXI_")
WITH_OWN_MOUNTS = ("unshare", "--mount", *(("--user", "--map-root-user") if os.getuid() else ()))
"""Root needs no user namespace. In one, it would have no guest account, and could save no processes."""


def with_own_disk(folder, size="64m"):
    """A `harvester` that has a small file system of its own at this folder."""
    folder.mkdir(parents=True, exist_ok=True)
    mount = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    return (*WITH_OWN_MOUNTS, "sh", "-c", mount, folder, BIN / "harvester")


def _machine_of(guest):
    """A process that has moved still has the variables of its first machine."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{guest.pid}/root{guest.info['environ']['HARVESTER_MACHINE_FILE']}").read_text()


class Command:
    """A process whose output can be read while it runs."""

    def __init__(self, argv, stem, **options):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            defaults = {"stdin": subprocess.PIPE, "stdout": out, "stderr": err}
            self.process = subprocess.Popen(argv, **defaults | options)

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def code(self):
        return self.process.wait(DEADLINE_S)

    def finish(self, code=0):
        assert self.code == code, self.err
        return self

    def refusal(self):
        """The one line with which it failed."""
        assert self.code != 0
        assert self.err.count("\n") == 1 and not self.out, self.err
        return self.err

    def send(self, number):
        self.process.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        self.send(number)
        return self.code


class Member:
    def __init__(self, lab, name):
        self.lab, self.name = lab, name
        self.folder = MemberFolder(lab.root / "homes" / name)
        self.env = {"HARVESTER_HOME": str(self.folder.path)}
        self.daemon = self.screen = self.watcher = None
        self.daemon_argv = None

    def start(self, *argv, **options):
        options = {"cwd": self.lab.project} | options | {"env": self.env | options.get("env", {})}
        return self.lab.start(self.name, *argv, **options)

    def harvester(self, *args, **options):
        return self.start(BIN / "harvester", *args, **options)

    def remote_run(self, *args, **options):
        return self.start(BIN / "remote-run", *args, **options)

    def do(self, *args, **options):
        return self.harvester(*args, **options).finish().out

    def json(self, *args):
        return json.loads(self.do(*args, "--json"))

    def submit(self, *args, **options):
        return self.remote_run("-d", *args, **options).finish().out.strip()

    def start_daemon(self, *argv, **options):
        """With no arguments, as it was last started."""
        self.daemon_argv = argv or self.daemon_argv
        self.daemon = self.start(*self.daemon_argv, env={LIFELINE: "1"}, cwd=self.lab.root, **options)

    def ask(self, request, expected):
        with connect(self.folder.membership().endpoint) as channel:
            return channel.call(request, expected)

    def ask_agent(self, request, expected=local.Status):
        return ask_agent(request, expected, paths.socket_of(self.folder.path))

    def status(self):
        return self.ask_agent(local.GetStatus()).view

    def sensors(self):
        return set(self.ask_agent(local.RunChecks(), local.Findings).findings[0].detail.split(", "))

    def behind_relay(self, bytes_per_s=None, link=None):
        relay = Relay(self.folder.membership().endpoint.address.port, bytes_per_s, link)
        self.lab.cleanup.callback(relay.close)
        self.folder.save(replace(self.folder.membership(), address=relay.address))
        return relay

    def guests(self):
        """Every process of every job on this agent, found without its help."""
        return [process for process in self.lab.guests() if _machine_of(process) == self.name]


class Lab:
    def __init__(self, root):
        self.root = root
        self.project = root / "project"
        self.project.mkdir()
        (root / "logs").mkdir()
        self.cleanup = contextlib.ExitStack()
        self.admin = Member(self, "admin")
        self.agents, self.sites = {}, {}
        self.env = {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            # Nothing may be fetched from outside. Port 9 on loopback refuses at once.
            "UV_DEFAULT_INDEX": "http://127.0.0.1:9",
            "UV_PYTHON_INSTALL_MIRROR": "http://127.0.0.1:9",
            "CONDA_CHANNEL_ALIAS": "http://127.0.0.1:9",
            "UV_HTTP_RETRIES": "0",
            "UV_CACHE_DIR": str(root / "uv"),
            "DBUS_SYSTEM_BUS_ADDRESS": f"unix:path={root}/none",
        }
        self._numbers = itertools.count()
        self._commands = []

    def start(self, label, *argv, env=None, **options):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        stem = self.root / "logs" / f"{next(self._numbers):03}-{label}"
        # The agent hands LANGUAGE on to its guests, so it marks every process of this lab.
        environment = inherited | {"LANGUAGE": str(self.root)} | self.env | (env or {})
        self._commands.append(command := Command(list(map(str, argv)), stem, env=environment, **options))
        return command

    def write(self, files):
        for name, content in files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            (self.project / name).write_bytes(data)

    def read(self, name):
        return (self.project / name).read_text()

    @property
    def port(self):
        return self.admin.folder.membership().endpoint.address.port

    def coordinator(self, *flags, program=(BIN / "harvester",)):
        self.admin.start_daemon(*program, "coordinator", "--listen", "127.0.0.1:0", *flags)
        self.await_coordinator()

    def site(self, name, *flags, via=None, program=(BIN / "harvester",)):
        """One more coordinator."""
        site = self.sites[name] = self.enrol(name, Role.COORDINATOR, via)
        site.start_daemon(*program, "coordinator", "--listen", "127.0.0.1:0", *flags)
        self.await_coordinator(site)
        return site

    def await_coordinator(self, site=None):
        daemon = (site or self.admin).daemon
        until(lambda: "listening" in daemon.err or daemon.process.poll() is not None, "the coordinator")
        assert daemon.process.poll() is None, daemon.err

    def restart_coordinator(self):
        self.admin.start_daemon()
        self.await_coordinator()

    def enrol(self, name, role=Role.USER, via=None):
        member, admin = Member(self, name), self.admin.folder
        invite = partial(enrolment.invite, admin.membership(), Role(role), name, 600)
        enrolment.join(member.folder, other_sites.at(admin, via or admin.membership().name, invite))
        return member

    def run_agent(self, agent, *flags, state="available", program=(BIN / "harvester",), **options):
        self.agents[agent.name] = agent
        agent.start_daemon(*program, "agent", "--cpus", "1", *flags, **options)
        self.await_machine(agent.name, state)
        return agent

    def server(self, name, *flags, via=None, **options):
        """An agent whose owner returns only by `harvester pause`."""
        return self.run_agent(
            self.enrol(name, Role.AGENT, via), "--dedicated", "--save-after", "0", *flags, **options
        )

    def desktop(self, name, *flags, **options):
        agent = self.enrol(name, Role.AGENT)
        agent.screen = Screen()
        self.cleanup.callback(agent.screen.close)
        agent.env["DISPLAY"] = agent.screen.name
        quick = ("--idle-after", "2s", "--save-after", "200ms", "--max-load", "1000")
        sensors = () if "--sensors" in flags else ("--sensors", "x11")  # Repeats of that flag add up.
        return self.run_agent(agent, *quick, *sensors, *flags, **options)

    def watched(self, name, login, *flags, sensors="logins"):
        """An agent outside any login, and the watcher of one login."""
        agent = self.enrol(name, Role.AGENT)
        agent.watcher = agent.harvester("watch", env=login.env)
        quick = ("--idle-after", "2s", "--save-after", "200ms", "--max-load", "1000", "--sensors", sensors)
        self.run_agent(agent, *quick, *flags, state=None)
        until(lambda: agent.sensors().intersection(DESKTOP_SENSORS), "the watcher")
        self.await_machine(name, "available")
        return agent

    def machine(self, name):
        machines = self.admin.ask(messages.ListMachines(), messages.Machines).machines
        return next((machine for machine in machines if machine.name == name), None)

    def await_machine(self, name, state):
        return until(
            lambda: (seen := self.machine(name)) and state in (None, seen.state) and seen,
            f"{name} to be {state}",
        )

    def job(self, job="last", at=None):
        return (at or self.admin).ask(messages.Watch(job), messages.Progress).job

    def await_job(self, job, *states, at=None):
        def look():
            with contextlib.suppress(HarvesterError):  # An attached job may not be submitted yet.
                return (seen := self.job(job, at)).state in states and seen

        return until(look, f"job {job} to be {' or '.join(states)}")

    def await_output(self, job, text, **patience):
        """Polling with commands would starve the guests, which run at idle priority."""
        logs = self.admin.harvester("logs", "-f", job)
        until(lambda: text in logs.out, f"job {job} to print {text!r}", **patience)
        logs.stop(signal.SIGKILL)

    def await_refusal(self, job, machine, text):
        ask = messages.AskWhy(job)
        until(lambda: text in self.admin.ask(ask, messages.Why).why.machines.get(machine, ""), text)

    def await_checkpoints(self, job, count=1):
        until(lambda: (tried := self.job(job).attempts) and tried[-1].checkpoints >= count, "a checkpoint")

    def route(self, job="last", at=None):
        return [(attempt.machine, attempt.ended_by) for attempt in self.job(job, at).attempts]

    def guests(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (variables := process.info["environ"] or {}).get("LANGUAGE") == str(self.root)
            and "HARVESTER_JOB" in variables
        ]

    def followers(self):
        """The background processes that this lab's commands have started to deliver batch jobs."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("LANGUAGE") == str(self.root)
            and "harvester.client.batch_jobs" in (process.info["cmdline"] or ())
        ]

    def kill_followers(self):
        """Goes on until there is none, since a follower and a driver each restart the other."""

        def are_gone():
            for process in (found := self.followers()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not found

        until(are_gone, "the followers to die")

    def type_until_it_moves(self, desktop, job="last"):
        """After a single key press, the owner may count as gone again before a slow save has ended."""
        until(lambda: desktop.screen.press_key() or len(self.route(job)) > 1, "the job to move")

    def open_gate(self, agent):
        """Lets a job from `programs` go on."""
        guest = until(agent.guests, "a guest")[0]
        Path(f"/proc/{guest.pid}/root{guest.info['environ']['TMPDIR']}/go").touch()

    def without_programs(self, name):
        """A `harvester` on whose PATH this program is missing."""
        (folder := self.root / f"without-{name}").mkdir(exist_ok=True)
        for other in {"bwrap", "slirp4netns", "sh", "chmod", "rm"} - {name} - set(os.listdir(folder)):
            (folder / other).symlink_to(shutil.which(other))
        return ("env", f"PATH={folder}", BIN / "harvester")

    def with_blocked(self, name):
        """A `harvester` for which this program always fails, as `bwrap` does under Ubuntu's AppArmor."""
        (folder := self.root / f"blocked-{name}").mkdir(exist_ok=True)
        (folder / name).write_text("#!/bin/sh\necho 'setting up uid map: Permission denied' >&2; exit 1\n")
        (folder / name).chmod(0o755)
        return ("env", f"PATH={folder}:{self.env['PATH']}", BIN / "harvester")

    def shared_folder(self):
        """One that agents started with `--share FOLDER:rw` let guests write to."""
        (folder := self.root / "shared").mkdir(exist_ok=True)
        return folder

    def transcript(self):
        logs = sorted((self.root / "logs").glob("*.err"))
        return "".join(
            f"--- {log.stem}\n{text}" for log in logs if (text := log.read_text(errors="replace")[-3000:])
        )

    def close(self):
        for command in reversed(self._commands):
            command.process.kill()
            command.process.wait()
            for pipe in filter(None, (command.process.stdin, command.process.stdout)):
                pipe.close()
        self.kill_followers()
        self.cleanup.close()
        until(lambda: not self.guests(), "every guest to die with its agent")
        for site in (self.admin, *self.sites.values()):
            with contextlib.suppress(HarvesterError):
                home = home_id(site.folder.membership().coordinator_key)
                for leftover in workspace.ROOT.glob(f"harvester-{home}-*"):
                    disk.remove(leftover)
