"""Two coordinators of one site in PostgreSQL, and the soak's work for them to carry through a fault."""

import contextlib
import shutil
import socket
import sys

from harness.lab import BIN, Member
from harness.relay import Relay
from harness.soak import WITNESSED, Workload
from harness.waiting import until


class Coordinators:
    """`first` leads at the start, and reaches the database through `relay`."""

    def __init__(self, lab, postgres):
        self.postgres, self.url, self.data = postgres, postgres.new_database(), lab.root / "data"
        self.relay = Relay(postgres.port)
        lab.cleanup.callback(self.relay.close)
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
            self.addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]
        self.first, self.second = lab.admin, Member(lab, "standby")
        self._start(self.first, self.addresses[0], postgres.through(self.relay, self.url))
        self.await_terms(self.first, 1)
        shutil.copytree(self.first.folder.path, self.second.folder.path)
        self._start(self.second, self.addresses[1], self.url)
        self.await_standby(self.second)

    def epoch(self):
        return self.postgres.ask("SELECT epoch FROM lease", self.url)[0][0]

    def terms(self, coordinator):
        """How many times it has begun to lead."""
        assert coordinator.daemon.process.poll() is None, coordinator.daemon.err
        return coordinator.daemon.err.count("members call")

    def await_terms(self, coordinator, count):
        until(lambda: self.terms(coordinator) == count, f"{coordinator.name} to lead")

    def await_standby(self, coordinator):
        def latest():
            return coordinator.daemon.err.rpartition("listening on")[2].partition("\n")[0]

        until(lambda: latest().endswith("as a standby"), f"{coordinator.name} to stand by")

    def _start(self, coordinator, address, url):
        flags = ("--database", url, "--data", self.data, "--advertise", ",".join(self.addresses))
        coordinator.start_daemon(BIN / "harvester", "coordinator", "--listen", address, *flags)


class Trial(Workload):
    def __init__(self, lab):
        super().__init__(lab, seed=0)
        self._agents = [lab.server(name, "--cpus", "3", "--share", self._shared) for name in "ab"]
        self._user = lab.enrol("ada")

    @contextlib.contextmanager
    def under_load(self):
        """Strike the fault inside this. Afterwards it checks every answer, and that nothing ran again."""
        lab, user, gate = self.lab, self._user, self._new_gate()
        (lab.project / "witness.txt").unlink(missing_ok=True)
        attached = user.remote_run("--on", "a", "witness.py", gate)
        until(lambda: attached.out.count("\n") == 10, "the attached job to be halfway")
        witness = lab.job(at=user).id
        caller = user.start(sys.executable, "caller.py", gate)
        until(lambda: (job := lab.job(at=user)).id != witness and job.tasks.get("done"), "the first calls")
        array = self._submit_mixed_work(user, sizes=(100, 110))
        until(lambda: lab.job(array, user).tasks.get("done"), "the array to be under way")
        yield
        self._submit(user, ("echo", "afterwards"), 1, "afterwards\n")
        gate.touch()
        assert attached.finish().out == WITNESSED
        assert lab.read("witness.txt") == "".join(f"{step}\n" for step in range(20))
        assert lab.route(witness, user) == [("a", "exit")]
        assert int(caller.finish().out) >= 30
        self._check_answers()
        assert all(agent.daemon.process.poll() is None for agent in self._agents)
