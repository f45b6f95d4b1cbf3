"""Parallel jobs, with real processes that talk to each other."""

import pytest

from harness import namespaces, programs
from harness.lab import BIN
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
ON_ANY_PORT = """
import os, random, socket, time

def call(place):
    while True:
        try:
            return socket.create_connection(place)
        except ConnectionRefusedError:
            time.sleep(0.02)

first, second = (peer.rsplit(":", 1) for peer in os.environ["HARVESTER_PEERS"].split(","))
data = random.Random(0).randbytes(8 << 20)
if os.environ["HARVESTER_RANK"] == "0":
    line = socket.create_server((first[0], int(first[1]))).accept()[0]
    ports = line.makefile().readline().split()
    received = [call((second[0], int(port))).makefile("rb").read() for port in ports]
    print(first[0] != second[0], [each == data for each in received])
else:
    listeners = [socket.create_server(place) for place in (("", 0), (second[0], 5555))]
    call((first[0], int(first[1]))).sendall(b"%d 5555\\n" % listeners[0].getsockname()[1])
    for listener in listeners:
        with listener.accept()[0] as line:
            line.sendall(data)  # The rank ends before the last of this has left.
"""
ALL_REDUCE = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([10.0 + dist.get_rank()])
dist.all_reduce(total)
print(dist.get_rank(), total.item())
dist.destroy_process_group()
"""


@pytest.mark.full
def test_ranks_talk_freeze_together_and_start_again_from_their_checkpoint(lab):
    agents = [lab.server(name, "--allow-network", "--grace", "1s") for name in "ab"]
    lab.server("c", "--allow-network", "--no-gangs")
    programs.install(lab, TALKING)
    assert "it has 2 that would do" in lab.admin.remote_run("-d", "--nodes", "3", "true").finish().err
    assert lab.admin.json("why", "last")["machines"]["c"] == "it takes no parallel jobs or Dask workers"

    failed = lab.admin.remote_run("--nodes", "2", "job.py", "fail").finish(3)
    assert failed.out == "rank 0 of 2 hears 1 False\nrank 1 of 2 hears 0 False\n" and "rank 1:" in failed.err
    (lab.project / "saved").unlink(missing_ok=True)  # Rank 0 may have written it when it was told to end.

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
def test_ranks_on_two_machines_listen_on_any_port_and_lose_no_last_bytes(tmp_path):
    namespaces.in_own_network(__file__, tmp_path)


def on_two_machines(lab):
    far = namespaces.far_namespace(lab, 1)
    lab.admin.start_daemon(BIN / "harvester", "coordinator", "--listen", "10.0.1.1:0")
    lab.await_coordinator()
    lab.server("near", "--allow-network")
    lab.server(
        "far", "--allow-network", program=(*far, *namespaces.AS_AN_ORDINARY_ACCOUNT, BIN / "harvester")
    )
    lab.write({"job.py": ON_ANY_PORT})
    assert lab.admin.remote_run("--nodes", "2", "job.py").finish().out == "True [True, True]\n"


@pytest.mark.full
def test_an_all_reduce_of_torch_across_two_agents(lab):
    for name in "ab":
        lab.server(name, "--allow-network", "--share", SCIENCE.parents[1].resolve())
    lab.write({"job.py": ALL_REDUCE})
    python = SCIENCE.parent.resolve() / "python"
    assert (
        lab.admin.remote_run("--nodes", "2", "--python", python, "job.py").finish().out == "0 21.0\n1 21.0\n"
    )


if __name__ == "__main__":
    namespaces.play(on_two_machines)
