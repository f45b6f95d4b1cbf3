"""Real submitit and Hydra, unchanged, through Slurm's commands."""

import tempfile
from pathlib import Path

import pytest

from harness.slurm_commands import SlurmUser
from harness.systems import SYSTEMS
from harness.waiting import until

pytestmark = pytest.mark.full

PYTHON = SYSTEMS / "submitit/bin/python"
_FILES_OF_A_JOB = ("submitted.pkl", "0_result.pkl", "0_log.out", "0_log.err")
_WORK = """\
import os, time
import submitit

def add(a, b):
    print("adding", a, b)
    return a + b

def fail():
    raise ValueError("as planned")

def rank():
    return submitit.JobEnvironment().global_rank

def wait_for(path):
    print("waiting", flush=True)
    while not os.path.exists(path):
        time.sleep(0.1)
    return open(os.environ["HARVESTER_MACHINE_FILE"]).read()

class Counter(submitit.helpers.Checkpointable):
    runs = 0

    def __call__(self):
        self.runs += 1
        while self.runs < 2:
            time.sleep(0.1)
        return self.runs
"""
_START = """\
import sys, time
import submitit, work

executor = submitit.AutoExecutor(folder=sys.argv[1])
assert executor.cluster == "slurm"
executor.update_parameters(timeout_min=10, slurm_partition="dev")
"""


@pytest.fixture
def ada(lab):
    assert PYTHON.exists(), "scripts/test --full makes it"
    lab.server("a", "--cpus", "2", "--share", f"{lab.shared_folder()}")
    earlier_jobs = {f"logs/{number}_{end}": "old" for number in range(9000, 9300) for end in _FILES_OF_A_JOB}
    lab.write({"work.py": _WORK, **earlier_jobs})
    return SlurmUser(lab.admin)


@pytest.fixture
def far():
    """A folder that has no more than /tmp in common with the project's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def start(ada, body, folder="logs"):
    ada.member.lab.write({"main.py": _START + body})
    return ada.start(PYTHON, "-u", "main.py", folder)


def test_results_exceptions_arrays_and_several_tasks(ada):
    body = """
job = executor.submit(work.add, 5, 7)
failing = executor.submit(work.fail)
mapped = executor.map_array(work.add, [1, 2, 3], [10, 20, 30])
with executor.batch():
    batched = [executor.submit(lambda n=n: n * n) for n in (2, 3)]
executor.update_parameters(tasks_per_node=2)
several = executor.submit(work.rank)
print(job.result(), job.stdout().count("adding 5 7"), "as planned" in str(failing.exception()))
print([each.result() for each in (*mapped, *batched)], several.results())
"""
    assert start(ada, body).finish().out == "12 1 True\n[11, 22, 33, 4, 9] [0, 1]\n"


def test_a_folder_far_from_the_current_one_with_a_folder_for_each_job(ada, far):
    body = """
jobs = [executor.submit(work.add, 1, 1), *executor.map_array(work.add, [1, 2], [5, 5])]
print([(job.result(), job.stdout().count("adding")) for job in jobs])
"""
    assert start(ada, body, f"{far}/%j").finish().out == "[(2, 1), (6, 1), (7, 1)]\n"
    assert not list(far.rglob("*.harvester-*"))
    assert not list(ada.member.lab.project.glob(".harvester*"))


def test_a_log_grows_until_the_job_is_cancelled(ada):
    body = """
job = executor.submit(work.wait_for, "never")
while "waiting" not in (job.stdout() or ""):
    time.sleep(0.1)
job.cancel()
while not job.done(force_check=True):
    time.sleep(0.3)
print(job.state, job.stdout().count("waiting"))
"""
    assert start(ada, body).finish().out == "CANCELLED 1\n"


def test_a_job_that_runs_out_of_time_is_checkpointed_and_requeued(ada):
    body = """
executor.update_parameters(timeout_min=1, slurm_signal_delay_s=30)
job = executor.submit(work.Counter())
print(job.result(), job.stdout().count("Requeued job"))
"""
    assert start(ada, body).finish().out == "2 1\n"


def test_a_job_goes_on_through_an_eviction(lab, ada, far):
    gate = lab.shared_folder() / "go"
    body = f"""
job = executor.submit(work.wait_for, "{gate}")
states = set()
while not job.done(force_check=True):
    states.add(job.state)
    time.sleep(0.3)
print(job.result(), job.stdout().count("waiting"), states <= {{"PENDING", "RUNNING"}})
"""
    program = start(ada, body, far)
    log = far / "1_0_log.out"
    until(lambda: log.exists() and "waiting" in log.read_text(), "the function to start")
    lab.server("b", "--share", f"{lab.shared_folder()}")
    lab.agents["a"].do("pause")
    until(lambda: lab.route() == [("a", "owner"), ("b", None)], "the job to move")
    gate.touch()
    assert program.finish().out == "b 1 True\n"


def test_hydra_launches_a_sweep(lab, ada):
    app = """\
import hydra

@hydra.main(version_base=None)
def main(config):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    open(f"{folder}/square", "w").write(str(config.x ** 2))

if __name__ == "__main__":
    main()
"""
    lab.write({"app.py": app})
    ada.do(PYTHON, "app.py", "--multirun", "hydra/launcher=submitit_slurm", "+x=2,3")
    assert sorted(path.read_text() for path in lab.project.glob("multirun/*/*/*/square")) == ["4", "9"]
