"""Parallel jobs, with real processes that talk to each other."""

import pytest

from harness import programs
from harness.verifying import SCIENCE
from harness.waiting import until

TALKING = """
import os, signal, socket, sys, time
from gate import gate

rank, peers = int(os.environ["HARVESTER_RANK"]), os.environ["HARVESTER_PEERS"].split(",")
host, port = peers[0].rsplit(":", 1)
signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w").write("kept"), os._exit(85)))
if rank == 0:
    line = socket.create_server((host, int(port))).accept()[0]
while rank:
    try:
        line = socket.create_connection((host, int(port)))
        break
    except ConnectionRefusedError:
        time.sleep(0.02)
line.sendall(bytes([rank]))
print("rank", rank, "of", os.environ["HARVESTER_SIZE"], "hears", line.recv(1)[0], os.path.exists("saved"))
gate()
open(f"from-{rank}", "w").close()
if sys.argv[1:]:
    sys.exit(3) if rank else time.sleep(600)
"""
ALL_REDUCE = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([10.0 + dist.get_rank()])
dist.all_reduce(total)
print(dist.get_rank(), total.item())
dist.destroy_process_group()
"""


def test_ranks_talk_freeze_together_and_start_again_from_their_checkpoint(lab):
    agents = [lab.server(name, "--allow-network", "--grace", "1s") for name in "ab"]
    lab.server("c", "--allow-network", "--no-gangs")
    programs.install(lab, TALKING)
    assert "it has 2 that would do" in lab.admin.remote_run("-d", "--nodes", "3", "true").finish().err
    assert lab.admin.json("why", "last")["machines"]["c"] == "it takes no parallel jobs or Dask workers"

    failed = lab.admin.remote_run("--nodes", "2", "job.py", "fail").finish(3)
    assert failed.out == "rank 0 of 2 hears 1 False\nrank 1 of 2 hears 0 False\n" and "rank 1:" in failed.err

    job = lab.admin.submit("--nodes", "2", "--checkpoint", "files", "--env", "HOLD_ON=a,b", "job.py")
    until(lambda: lab.admin.do("logs", job).count("False") == 2)
    lab.admin.do("hold", job)
    lab.await_job(job, "held")
    lab.admin.do("release", job)
    until(lambda: lab.admin.do("logs", job).count("True") == 2)

    agents[0].do("pause")
    until(lambda: not lab.guests() and "all ranks start again, from their last" in lab.admin.do("why", job))
    agents[0].do("resume")
    until(lambda: lab.job(job).tasks == {"running": 2} and len(lab.guests()) == 2)
    for agent in agents:
        lab.open_gate(agent)
    lab.admin.do("wait", job)
    assert lab.admin.do("logs", "--rank", "1", job) == "rank 1 of 2 hears 0 False\nrank 1 of 2 hears 0 True\n"
    assert {"from-0", "from-1", "saved"} <= set(programs.files_in(lab.project))


def test_one_owner_freezes_every_rank(lab):
    first, _ = (lab.server(name, "--allow-network") for name in "ab")
    job = lab.admin.submit("--nodes", "2", "sleep", "600")
    guests = until(lambda: len(found := lab.guests()) == 2 and found)
    first.do("pause")
    until(lambda: programs.are_frozen(guests) and lab.job(job).tasks == {"suspended": 2})
    first.do("resume")
    until(
        lambda: (
            lab.job(job).tasks == {"running": 2} and not any(programs.are_frozen([each]) for each in guests)
        )
    )


@pytest.mark.full
def test_an_all_reduce_of_torch_across_two_agents(lab):
    for name in "ab":
        lab.server(name, "--allow-network", "--share", SCIENCE.parents[1].resolve())
    lab.write({"job.py": ALL_REDUCE})
    python = SCIENCE.parent.resolve() / "python"
    assert (
        lab.admin.remote_run("--nodes", "2", "--python", python, "job.py").finish().out == "0 21.0\n1 21.0\n"
    )
