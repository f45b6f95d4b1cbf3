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


def test_a_timer_that_is_longer_than_the_time_between_checkpoints_still_fires(tmp_path):
    script = """
        import asyncio, signal, threading
        waits = [lambda: asyncio.run(asyncio.sleep(1)), lambda: signal.sigtimedwait([signal.SIGUSR1], 1)]
        threads = [threading.Thread(target=wait) for wait in waits]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            ask("checkpoint")
        print("fired")
    """
    assert run_asking(tmp_path, script) == "fired\n"


@pytest.mark.full
def test_saving_causes_no_inotify_events_and_keeps_extended_attributes(tmp_path):
    script = """
        import select
        open("file", "w").close()
        os.setxattr("file", "user.colour", b"red")
        watcher = call(294, 0)
        os.mkdir("watched")
        call(254, watcher, b"watched", 0xFFF)
        print(ask("checkpoint"), ask(), end=" ")
        print(select.select([watcher], [], [], 0)[0], os.getxattr("file", "user.colour"))
    """
    assert run_asking(tmp_path, script) == "done done [] b'red'\n"


@pytest.mark.full
def test_extended_attributes_and_special_mode_bits_are_kept_among_thousands_of_files(tmp_path):
    script = """
        for number in range(2000):
            open(str(number), "w").close()
        os.makedirs("deep/inside")
        os.chmod("deep/inside", 0o1755)
        os.setxattr("deep/inside", "user.colour", b"red")
        print(ask(), oct(os.stat("deep/inside").st_mode & 0o7777), os.listxattr("deep/inside"))
    """
    assert run_asking(tmp_path, script) == "done 0o1755 ['user.colour']\n"


@pytest.mark.full
def test_a_process_that_is_killed_while_it_is_saved_does_not_hold_up_the_job(tmp_path):
    script = """
        import signal, struct, threading
        def be_killed_in(nanoseconds):
            for _ in range(150):
                threading.Thread(target=time.sleep, args=[600]).start()
            timer = ctypes.c_int()
            call(222, time.CLOCK_MONOTONIC, struct.pack("Qii48x", 0, signal.SIGKILL, 0), ctypes.byref(timer))
            call(223, timer.value, 0, struct.pack("4q", 0, 0, 0, nanoseconds), 0)
            os.write(say_ready, b"x")
            signal.pause()
        ready, say_ready = os.pipe()
        for nanoseconds in range(10**7, 10**8, 10**7):
            child = fork(lambda: be_killed_in(nanoseconds))
            os.read(ready, 1)
            assert (ask("checkpoint"), exit_code_of(child)) == ("done", -signal.SIGKILL)
        print(ask())
    """
    assert run_asking(tmp_path, script) == "done\n"
