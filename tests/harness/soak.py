"""Two sites of real processes, mixed work with known answers, and one fault after another.

Each fault is struck while a job is at work on its victim, and lasts until the pool has shown its effect.
"""

import os
import signal
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from random import Random
from typing import NamedTuple

import psutil

from harness.lab import BIN
from harness.screen import Screen
from harness.small_disk import SmallDisk
from harness.waiting import until
from harvester.errors import HarvesterError
from harvester.model import home_id
from harvester.protocol import messages
from harvester_agent.runner import workspace

FAULTS = ("agents_disk_full", "owner", "agent_killed", "coordinator_killed", "link_cut", "homes_disk_full")
"""The first always comes first, since its job keeps off that machine for a minute."""
PROGRAMS = {
    "witness.py": """
        import os, sys, time
        total = 0
        for step in range(20):
            while step == 10 and not os.path.exists(sys.argv[1]):
                time.sleep(0.05)
            total = (31 * total + step) % 1009
            print(total)
            with open("witness.txt", "a") as file:
                print(step, file=file)
    """,
    "cube.py": "import os\nprint(int(os.environ['HARVESTER_TASK']) ** 3)",
    "caller.py": """
        import os, random, sys, time, harvester
        block, count = random.randbytes(200_000), 0
        with harvester.Executor(1) as pool:
            while not os.path.exists(sys.argv[1]):
                calls = pool.map(lambda n, block: time.sleep(0.01) or block[n] * n, range(30), [block] * 30)
                assert list(calls) == [block[n] * n for n in range(30)]
                count += 30
                time.sleep(0.5)
        print(count)
    """,
}
SWEEP = """
    sleep 0.02; echo $(({} * 7))
    [ $(({} % 10)) != 0 ] || echo {} > {}.txt
    [ $(({} % 100)) != 1 ] || exit 3
"""
WITNESSED = "".join(
    f"{sum(step * 31 ** (last - step) for step in range(last + 1)) % 1009}\n" for last in range(20)
)


class Answer(NamedTuple):
    tasks: dict[str, int]
    code: int
    stdout: str
    files: dict[str, str]


class Workload:
    """Submits jobs whose answers are known, and checks them."""

    def __init__(self, lab, seed):
        self.lab, self.dice, self.tasks = lab, Random(seed), 0
        self._answers, self._shared = {}, lab.shared_folder()
        lab.write(PROGRAMS)

    def _check_answers(self):
        answers, self._answers = self._answers, {}
        for (site, job), answer in answers.items():
            self._check(site, job, answer)

    def _new_gate(self):
        return self._shared / self.dice.randbytes(8).hex()

    def _submit_mixed_work(self, site, sizes=(290, 320)):
        first, size = self.dice.randrange(10**6), self.dice.randint(*sizes)
        labels, small = range(first, first + size), range(first, first + 3)
        self._submit(
            site, ("--array", f"{first}-{small[-1]}", "cube.py"), 3, "".join(f"{n**3}\n" for n in small)
        )
        self._submit(
            site,
            ("--replicas", "2", "sh", "-c", f"echo {first} | tee made"),
            1,
            f"{first}\n",
            {"made": f"{first}\n"},
        )
        return self._submit(
            site,
            ("--array", f"{first}-{labels[-1]}", "sh", "-c", SWEEP),
            size,
            "".join(f"{7 * n}\n" for n in labels),
            {f"{n}.txt": f"{n}\n" for n in labels if n % 10 == 0},
            failed=sum(n % 100 == 1 for n in labels),
        )

    def _submit(self, site, command, count, stdout, files=(), failed=0):
        tasks = {"done": count - failed} | ({"failed": failed} if failed else {})
        self._answers[site, job := site.submit(*command)] = Answer(
            tasks, 3 * bool(failed), stdout, dict(files)
        )
        return job

    def _check(self, site, job, answer):
        (folder := self.lab.root / "results" / job).mkdir(parents=True)
        code = site.harvester("wait", job, cwd=folder).code
        files = {path.name: path.read_text() for path in folder.iterdir()}
        assert Answer(self.lab.job(job, site).tasks, code, site.do("logs", job), files) == answer, job
        self.tasks += sum(answer.tasks.values())


class Soak(Workload):
    def __init__(self, lab, seed):
        super().__init__(lab, seed)
        self.shown = Counter()
        self.spared = set()
        """Daemons that are no longer killed, so that a leak of theirs would show."""
        self._relays = {}
        self._homes_disk = SmallDisk(lab, lab.admin.folder.make("coordinator"), "256m")
        self._agents_disk = SmallDisk(lab, workspace.ROOT)
        lab.coordinator("--lost-after", "5s", program=(*self._homes_disk.enter, BIN / "harvester"))
        self._sites = [lab.admin, lab.site("east", "--lost-after", "5s")]
        self._home_of = {"desk": lab.admin, "small": lab.admin, "far": self._sites[1]}
        self._screen = Screen()
        lab.cleanup.callback(self._screen.close)
        for name in self._home_of:
            self._start_agent(name)

    def round(self):
        """Every fault once, and about 2,000 tasks. Then it checks every answer."""
        caller = self.lab.admin.start(sys.executable, "caller.py", stop := self._new_gate())
        for fault in (FAULTS[0], *self.dice.sample(FAULTS[1:], len(FAULTS) - 1)):
            self._step(fault)
        stop.touch()
        self.tasks += int(caller.finish().out)
        self._check_answers()

    def memory_bytes(self):
        daemons = {each.name: each.daemon for each in (*self._sites, *self.lab.agents.values())}
        return {name: psutil.Process(daemons[name].process.pid).memory_info().rss for name in self.spared}

    def forget_all(self):
        for site in self._sites:
            for job in site.json("jobs"):
                site.ask(messages.Forget(job["id"]), messages.Done)

    def check_nothing_is_left(self):
        lab = self.lab
        until(lambda: not lab.guests(), "every guest to end")
        homes = [home_id(site.folder.membership().coordinator_key) for site in self._sites]
        for agent in lab.agents.values():
            process, runs = psutil.Process(agent.daemon.process.pid), agent.folder.path / "agent/runs"
            until(lambda: not (os.listdir(runs) or process.children()), f"{agent.name} to clear up")  # noqa: B023
            until(lambda: process.num_fds() < 60 and process.num_threads() < 25, "its threads to end")  # noqa: B023
        roots = (workspace.ROOT, self._agents_disk.path)
        until(
            lambda: (
                not [each for root in roots for home in homes for each in root.glob(f"harvester-{home}-*")]
            )
        )
        for site, data in zip(self._sites, (self._homes_disk.path, None), strict=True):
            data = data or site.folder.path / "coordinator"
            site.daemon.stop()
            site.start_daemon(*site.daemon_argv, "--keep-for", "1s")
            until(lambda: not [*data.glob("chunks/*/*"), *data.glob("output/*")], "chunks to go")  # noqa: B023
            site.daemon.stop()
            with closing(sqlite3.connect(":memory:")) as records:
                records.deserialize(
                    (image := (data / "pool.db").read_bytes())[:18] + b"\1\1" + image[20:]
                )  # No WAL.
                for table in ("jobs", "tasks", "tallies", "calls", "outcomes"):
                    assert not records.execute(f"SELECT * FROM {table}").fetchall(), table

    def _start_agent(self, name):
        agent = self.lab.enrol(name, "agent", via=self._home_of[name].name)
        self._relays[name] = agent.behind_relay()
        flags = ["--cpus", "2", "--share", self._shared, "--save-after", "100ms", "--grace", "2s"]
        if name == "desk":
            agent.env["DISPLAY"] = self._screen.name
            flags += ["--sensors", "x11", "--idle-after", "1s", "--max-load", "1000"]
        else:
            flags.append("--dedicated")
        self.lab.run_agent(
            agent, *flags, program=(*self._agents_disk.enter * (name == "small"), BIN / "harvester")
        )

    def _step(self, fault):
        lab, dice = self.lab, self.dice
        unspared = [name for name, home in self._home_of.items() if not self.spared & {name, home.name}]
        chosen = {"owner": "desk", "agents_disk_full": "small", "homes_disk_full": "desk"}
        victim = chosen.get(fault) or dice.choice(unspared if "killed" in fault else list(self._home_of))
        site, gate = self._home_of[victim], self._new_gate()
        steps = "".join(f"{step}\n" for step in range(20))
        witness = self._submit(
            site, ("--on", victim, "witness.py", gate), 1, WITNESSED, {"witness.txt": steps}
        )
        lab.await_job(witness, "running", at=site)
        array = self._submit_mixed_work(site)
        until(lambda: lab.job(array, site).tasks.get("done"), "the array to be under way")
        getattr(self, f"_{fault}")(lab.agents[victim], site, witness)
        self.shown[fault] += 1
        gate.touch()

    def _await_ending(self, site, job, *ways, meanwhile=lambda: None):
        until(
            lambda: meanwhile() or any(by in ways for _, by in self.lab.route(job, site)), f"an end by {ways}"
        )

    def _owner(self, agent, site, witness):
        self._await_ending(site, witness, "owner", meanwhile=self._screen.press_key)

    def _agent_killed(self, agent, site, witness):
        assert agent.guests() and agent.daemon.stop(signal.SIGKILL) == -signal.SIGKILL
        until(lambda: not agent.guests(), "its guests to die with it")
        agent.start_daemon()
        self._await_ending(site, witness, "lost")

    def _coordinator_killed(self, agent, site, witness):
        assert site.daemon.stop(signal.SIGKILL) == -signal.SIGKILL and agent.guests()
        site.start_daemon()
        self.lab.await_coordinator(site)

    def _link_cut(self, agent, site, witness):
        self._relays[agent.name].cut()
        self._await_ending(site, witness, "lost")
        self._relays[agent.name].mend()

    def _agents_disk_full(self, agent, site, witness):
        ask = messages.AskWhy(witness)
        with self._agents_disk.full() as fill:
            until(lambda: fill() or "disk" in agent.status().reason + str(site.ask(ask, messages.Why).why))

    def _homes_disk_full(self, agent, site, witness):
        def is_refused():
            fill()
            try:
                site.ask(messages.PutChunks(None, [self.dice.randbytes(1 << 16)]), messages.Done)
            except HarvesterError as error:
                return "trouble with its disk" in str(error)

        with self._homes_disk.full() as fill:
            until(is_refused, "the coordinator to run out of disk")
            complaints = site.daemon.err.count("disk trouble")
            until(lambda: is_refused() and site.daemon.err.count("disk trouble") > complaints + 20)
