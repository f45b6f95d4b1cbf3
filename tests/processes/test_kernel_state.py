"""Each kind of state that the kernel keeps for a job is either restored exactly, or refuses the save."""

import json
import os
import re
import socket

import pytest

from harness.moving_processes import asking_program, run_asking


def test_every_kind_of_state_that_is_carried_is_as_it_was_after_two_moves(tmp_path):
    output = run_asking(tmp_path, "carried.py")
    assert output == "done done\ndone done\n", output


def _check_refusals(output, expected):
    answers = json.loads(output)
    assert answers.pop("afterwards") == "done"
    assert {name: re.sub(r"\d+", "N", answer) for name, answer in answers.items()} == expected


def test_other_state_refuses_with_the_process_and_the_cause_and_leaves_the_job_unharmed(tmp_path):
    runner, observer = asking_program(tmp_path, "refused.py", "lasting")
    output = re.sub(r"its process python\S* \(pid \d+\)", "P", observer.run(runner))
    expected = {
        "terminal": "P uses a terminal (/dev/ptmx)",
        "io_uring": "P uses io_uring",
        "own_namespaces": "P has made namespaces of its own",
        "seccomp": "P filters its system calls with seccomp",
        "semaphores": "it has System V semaphores",
        "message_queue": "it has a System V message queue",
        "posix_queue": "it has a POSIX message queue",
        "signal_driven_input": "P has a descriptor that signals when it is ready (O_ASYNC)",
        "lease": "P holds a lease on a file",
        "watch_outside": "P watches a file outside the job's own folders with inotify",
        "debugger": "P is being traced by a debugger",
    }
    _check_refusals(output, expected)


@pytest.mark.full
def test_state_that_usually_passes_is_refused_if_it_lasts(tmp_path):
    output = re.sub(r"its process python\S* \(pid \d+\)", "P", run_asking(tmp_path, "refused.py", "passing"))
    expected = {
        "ended_main_thread": "P runs on after its main thread has ended",
        "long_listing": "P is part of the way through reading /tmp",
        "unread_datagram": "P has a UDP socket in which messages wait",
        "netlink": "P has a socket of the family AF_NETLINK",
    }
    _check_refusals(output, expected)


def test_state_that_passes_is_waited_out(tmp_path):
    script = """
        import socket, threading
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.bind(("127.0.0.1", 0))
        udp.sendto(b"x", udp.getsockname())
        threading.Timer(0.3, lambda: print(udp.recv(1))).start()
        print(ask())
    """
    assert run_asking(tmp_path, script) == "b'x'\ndone\n"


def test_a_connection_to_a_program_outside_refuses_and_still_works(tmp_path):
    script = """
        import socket, sys
        link = socket.socket(socket.AF_UNIX)
        link.connect("\\0" + sys.argv[1])
        print(ask())
        link.send(b"unharmed")
    """
    with socket.socket(socket.AF_UNIX) as server:
        name = f"harvester-test-{os.getpid()}"
        server.bind(f"\0{name}")
        server.listen()
        runner, observer = asking_program(tmp_path, script, name)
        runner.has_network = True
        assert "to a program outside the job" in observer.run(runner)
        assert server.accept()[0].recv(99) == b"unharmed"
