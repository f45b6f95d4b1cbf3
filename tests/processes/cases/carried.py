"""Each case sets up one kind of state, yields while the job is moved twice, and checks that state."""

import array
import ctypes
import fcntl
import mmap
import os
import resource
import select
import signal
import socket
import sqlite3
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from asking import ask, call, exit_code_of, fork, libc

CASES = []
case = CASES.append
PAGE = 4096


def read_all(source):
    return b"".join(iter(lambda: os.read(source, 1 << 20), b""))


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def identity(path):
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_ctime_ns, status.st_mtime_ns


@case
def sessions_and_groups_whose_leaders_have_ended():
    gate, opener = os.pipe()
    reports, report = os.pipe()

    def member():
        os.read(gate, 1)
        os.write(report, b"%d %d %d\n" % (os.getppid(), os.getpgrp(), os.getsid(0)))

    def leader(lead):
        lead()
        fork(member)

    session = fork(lambda: leader(os.setsid))
    group = fork(lambda: leader(os.setpgrp))
    assert exit_code_of(session) == exit_code_of(group) == 0
    yield
    os.write(opener, b"go")
    with open(reports) as lines:
        assert {lines.readline(), lines.readline()} == {f"1 {session} {session}\n", f"1 {group} 0\n"}


@case
def zombies_and_the_next_id():
    exited = fork(lambda: 7)
    killed = fork(lambda: os.kill(os.getpid(), signal.SIGUSR2))
    os.waitid(os.P_PID, killed, os.WEXITED | os.WNOWAIT)
    yield
    assert (exit_code_of(exited), exit_code_of(killed)) == (7, -signal.SIGUSR2)
    assert (later := fork(int)) > killed and exit_code_of(later) == 0


@case
def a_child_that_the_job_has_stopped():
    child = fork(lambda: os.kill(os.getpid(), signal.SIGSTOP) or 5)
    os.waitpid(child, os.WUNTRACED)
    yield
    assert os.waitpid(child, os.WNOHANG) == (0, 0)
    os.kill(child, signal.SIGCONT)
    assert exit_code_of(child) == 5


@case
def pending_signals_in_their_order():
    wanted = [signal.SIGRTMIN + 1, signal.SIGUSR1]
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    signal.raise_signal(signal.SIGUSR1)
    for _ in range(40):
        signal.raise_signal(signal.SIGRTMIN + 1)
    yield
    taken = [info.si_signo for info in iter(lambda: signal.sigtimedwait(wanted, 0), None)]
    assert taken == [signal.SIGUSR1] + 40 * [signal.SIGRTMIN + 1]


@case
def timers():
    signal.setitimer(signal.ITIMER_VIRTUAL, 1000, 7)
    ids = [ctypes.c_int() for _ in range(3)]
    for each in ids:
        call(222, time.CLOCK_MONOTONIC, 0, ctypes.byref(each))
    call(226, ids[1].value)
    call(223, ids[2].value, 0, struct.pack("4q", 9, 0, 1000, 0), 0)
    descriptor = call(283, time.CLOCK_MONOTONIC, 0)
    call(286, descriptor, 0, struct.pack("4q", 1000, 0, 0, 1), 0)
    select.select([descriptor], [], [])
    yield
    left_s, interval_s = signal.getitimer(signal.ITIMER_VIRTUAL)
    assert 0 < left_s < 1001 and interval_s == 7
    setting = (ctypes.c_long * 4)()
    call(224, ids[2].value, setting)
    assert setting[0] == 9 and 0 < setting[2] < 1000
    assert os.read(descriptor, 8) == struct.pack("Q", 1)
    call(287, descriptor, setting)
    assert setting[0] == 1000 and 0 < setting[2] < 1000


@case
def clocks_never_go_back():
    def read():
        times = os.times()
        used = resource.getrusage(resource.RUSAGE_SELF)
        of_thread = time.clock_gettime(time.pthread_getcpuclockid(threading.get_ident()))
        cpu = time.process_time(), time.thread_time(), of_thread, used.ru_utime + used.ru_stime
        return *cpu, times.user + times.system, times.children_user, times.elapsed, time.monotonic()

    def burn():
        while time.process_time() < 0.3:
            sum(range(10_000))

    exit_code_of(fork(burn))
    burn()
    before = read()
    yield
    assert all(then <= now < then + 200 for then, now in zip(before, read(), strict=True)), (before, read())
    assert exit_code_of(fork(lambda: int(time.process_time() > 0.2))) == 0


@case
def limits_and_settings():
    resource.setrlimit(resource.RLIMIT_CORE, (3, 4))
    os.umask(0o027)
    libc.prctl(15, b"renamed")
    yield
    assert resource.getrlimit(resource.RLIMIT_CORE) == (3, 4) and os.umask(0o022) == 0o027
    with open("/proc/self/comm") as name:
        assert name.read() == "renamed\n"
    assert os.path.samefile("/proc/self/exe", sys.executable)


@case
def affinity_is_that_of_the_new_machine():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    yield
    assert os.sched_getaffinity(0) == os.sched_getaffinity(1)


@case
def files_keep_their_identities_and_new_ones_get_others():
    names = [f"known-{number}" for number in range(30)]
    for name in names:
        open(name, "w").close()
    known = [identity(name) for name in names]
    gone = set()
    for name in names:
        with open(f"/dev/shm/{name}", "w") as file:
            gone.add(identity(file.fileno())[:2])
    for name in names:
        os.remove(f"/dev/shm/{name}")
    yield
    assert [identity(name) for name in names] == known
    for name in names:
        with open(f"/dev/shm/{name}", "w") as file:
            assert identity(file.fileno()) == identity(file.name)
            assert identity(file.name)[:2] not in gone and identity(file.name)[0] == known[0][0]


@case
def sqlite_with_a_rollback_journal():
    database = sqlite3.connect("journal.db", isolation_level=None)
    database.execute("create table numbers (n)")
    yield
    database.execute("insert into numbers values (1)")
    assert database.execute("select * from numbers").fetchall() == [(1,)]


@case
def deleted_sparse_and_sealed_files():
    deleted = tempfile.TemporaryFile()
    os.pwrite(deleted.fileno(), b"far", 1 << 32)
    sealed = os.memfd_create("sealed", os.MFD_ALLOW_SEALING)
    os.write(sealed, b"kept")
    view = mmap.mmap(sealed, 4)
    fcntl.fcntl(sealed, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    yield
    status = os.fstat(deleted.fileno())
    assert (status.st_size, status.st_nlink) == ((1 << 32) + 3, 0) and status.st_blocks < 100
    assert os.pread(deleted.fileno(), 9, 1 << 32) == b"far"
    view[:1] = b"w"
    assert os.pread(sealed, 9, 0) == b"wept" and fcntl.fcntl(sealed, fcntl.F_GET_SEALS) == fcntl.F_SEAL_GROW


@case
def a_library_that_was_deleted_while_mapped():
    with open("library", "wb") as file:
        file.write(b"a" * PAGE + b"b" * PAGE)
    descriptor = os.open("library", os.O_RDONLY)
    address = libc.mmap(0, 3 * PAGE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
    os.close(descriptor)
    os.remove("library")
    ctypes.memset(address, ord("c"), 1)
    yield
    assert ctypes.string_at(address, 2 * PAGE) == b"c" + b"a" * (PAGE - 1) + b"b" * PAGE


@case
def shared_offsets_and_locks():
    file = os.open("locked", os.O_RDWR | os.O_CREAT)
    os.write(file, b"0123456789")
    other = os.dup(file)
    os.lseek(other, 3, os.SEEK_SET)
    fcntl.lockf(file, fcntl.LOCK_EX, 2, 5)
    whole = os.open("flocked", os.O_RDWR | os.O_CREAT)
    fcntl.flock(whole, fcntl.LOCK_EX)
    yield
    assert os.read(file, 2) + os.read(other, 2) == b"3456"

    def is_free(take):
        return exit_code_of(fork(take)) == 0

    assert is_free(lambda: fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 5, 0))
    assert not is_free(lambda: fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 6))
    assert not is_free(lambda: fcntl.flock(os.open("flocked", os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB))


@case
def long_writes_that_wait_for_their_reader_are_not_cut_short():
    data = os.urandom(1 << 19)
    pieces = [data[:100], data[100:400_000], data[400_000:]]
    with open("/tmp/to-send", "wb") as file:
        file.write(data)
    ways = [
        lambda sink: os.write(sink.fileno(), data),
        lambda sink: os.writev(sink.fileno(), pieces),
        lambda sink: sink.sendmsg(pieces),
        lambda sink: os.sendfile(sink.fileno(), os.open("/tmp/to-send", os.O_RDONLY), 0, len(data)),
    ]
    pairs = [socket.socketpair() for _ in ways]

    def write_in_every_way():
        with ThreadPoolExecutor(len(ways)) as threads:
            counts = threads.map(lambda way, pair: way(pair[1]), ways, pairs)
            return int(list(counts) != len(ways) * [len(data)])

    child = fork(write_in_every_way)
    for source, sink in pairs:
        select.select([source], [], [])
        sink.close()
    yield
    with ThreadPoolExecutor(len(ways)) as threads:
        assert list(threads.map(lambda pair: read_all(pair[0].fileno()), pairs)) == len(ways) * [data]
    assert exit_code_of(child) == 0


@case
def a_read_that_waits_for_all_of_its_data_is_not_cut_short():
    near, far = socket.socketpair()
    near.send(b"first")
    child = fork(lambda: int(far.recv(10, socket.MSG_WAITALL) != b"firstlater"))
    while select.select([far], [], [], 0)[0]:
        time.sleep(0.01)
    yield
    near.send(b"later")
    assert exit_code_of(child) == 0


@case
def a_process_whose_main_thread_has_ended():
    gate, opener = os.pipe()

    def end_main_thread():
        threading.Thread(target=lambda: os._exit(len(os.read(gate, 9)))).start()
        libc.syscall(60, 0)

    child = fork(end_main_thread)
    yield
    os.write(opener, b"four")
    assert exit_code_of(child) == 4


@case
def a_socket_whose_peer_left_data_unread():
    near, far = socket.socketpair()
    near.send(b"never read")
    far.send(b"last words")
    far.close()
    yield
    assert near.recv(99) == b"last words" and libc.read(near.fileno(), bytes(1), 1) == -1


@case
def an_epoll_entry_that_has_fired_once_and_for_all():
    near, far = socket.socketpair()
    poller = select.epoll()
    poller.register(near, select.EPOLLOUT | select.EPOLLONESHOT)
    assert poller.poll(0)
    yield
    far.shutdown(socket.SHUT_RDWR)
    assert not poller.poll(0)


@case
def attributes_of_files():
    os.mkdir("sticky")
    os.chmod("sticky", 0o1770)
    yield
    assert stat.S_IMODE(os.stat("sticky").st_mode) == 0o1770


@case
def init_is_not_taken_for_a_python_program():
    yield
    with open("/proc/1/comm") as name, open("/proc/1/cmdline") as words:
        assert "python" not in name.read() + words.read()


@case
def waits_go_on_without_an_error():
    gate, opener = os.pipe()
    poller = select.epoll()
    poller.register(gate, select.EPOLLIN)
    child = fork(lambda: libc.epoll_wait(poller.fileno(), ctypes.create_string_buffer(12), 1, -1) & 0xFF)
    sleeper = fork(lambda: libc.usleep(600_000_000) & 0xFF)
    time.sleep(0.05)
    for number in (signal.SIGSTOP, signal.SIGCONT):  # After this the kernel no longer shows which call it is.
        os.kill(sleeper, number)
        os.waitpid(sleeper, os.WUNTRACED | os.WCONTINUED)
    yield
    os.write(opener, b"x")
    os.kill(sleeper, signal.SIGKILL)
    assert (exit_code_of(child), exit_code_of(sleeper)) == (1, -signal.SIGKILL)


@case
def fifos_open_or_not():
    os.mkfifo("/tmp/unopened", 0o640)
    os.mkfifo("/tmp/awaited")
    reader = os.open("/tmp/awaited", os.O_RDONLY | os.O_NONBLOCK)
    yield
    assert os.stat("/tmp/unopened").st_mode == stat.S_IFIFO | 0o640
    assert not select.select([reader], [], [], 0)[0]


@case
def descriptors_in_flight():
    near, far = socket.socketpair()
    source, sink = os.pipe()
    os.write(sink, b"through the pipe")
    near.send(b"before")
    socket.send_fds(near, [b"with"], [source])
    near.send(b"after")
    near.shutdown(socket.SHUT_WR)
    os.close(source)
    yield
    assert socket.recv_fds(far, 6, 1)[:2] == (b"before", [])
    data, (received,), _, _ = socket.recv_fds(far, 99, 1)
    assert (data, os.read(received, 99), read_all(far.fileno())) == (b"with", b"through the pipe", b"after")
    far.send(b"back")
    assert near.recv(9) == b"back"


@case
def messages_keep_their_boundaries():
    pairs = [socket.socketpair(socket.AF_UNIX, kind) for kind in (socket.SOCK_DGRAM, socket.SOCK_SEQPACKET)]
    for near, _ in pairs:
        near.send(b"one")
        near.send(b"two")
    pairs[1][0].close()
    yield
    assert [far.recv(99) for _, far in pairs for _ in range(2)] == 2 * [b"one", b"two"]
    assert pairs[1][1].recv(9) == b""


@case
def named_unix_sockets():
    def listen(name):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(name)
        listener.listen(5)
        return listener

    def connect(name):
        client = socket.socket(socket.AF_UNIX)
        client.connect(name)
        return client

    names = ("relative.sock", "/tmp/absolute.sock", b"\0abstract %d" % time.time_ns())
    listeners = [listen(name) for name in names]
    clients = [connect(name) for name in names]
    accepted = [listener.accept()[0] for listener in listeners]
    waiting = [connect(name) for name in names]
    unconnected = socket.socket(socket.AF_UNIX)
    unconnected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("2q", 3, 0))
    unconnected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 20_000)
    yield
    assert (
        [each.getpeername() for each in clients] == [each.getsockname() for each in accepted] == list(names)
    )
    for listener, client in zip(listeners, waiting, strict=True):
        client.send(b"x")
        assert listener.accept()[0].recv(1) == b"x"
    unconnected.connect(names[0])
    assert unconnected.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16) == struct.pack("2q", 3, 0)
    assert unconnected.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) == 40_000
    os.remove(names[0])


@case
def tcp_with_full_buffers_and_a_half_close():
    listener = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(listener.getsockname())
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = listener.accept()[0]
    client.setblocking(False)
    data = os.urandom(1 << 20) * 8
    sent = client.send(data)
    client.shutdown(socket.SHUT_WR)
    addresses = client.getsockname(), client.getpeername()
    with socket.create_connection(listener.getsockname()) as leaving:
        leaving.send(b"last words")
    left = listener.accept()[0]
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    yield
    assert (server.getpeername(), server.getsockname()) == addresses
    assert client.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) and not os.get_blocking(client.fileno())
    assert read_all(server.fileno()) == data[:sent] and read_all(left.fileno()) == b"last words"
    server.send(b"reply")
    assert select.select([client], [], [], 10)[0] and client.recv(9) == b"reply"
    with socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
    udp.sendto(b"x", udp.getsockname())
    assert udp.recv(1) == b"x"


@case
def event_descriptors():
    counter = os.eventfd(3)
    semaphore = os.eventfd(3, os.EFD_SEMAPHORE)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN + 2])
    signals = call(289, -1, struct.pack("Q", 1 << signal.SIGRTMIN + 1), 8, 0)
    poller = select.epoll()
    poller.register(signals, select.EPOLLIN)
    gate, opener = os.pipe()
    child = fork(lambda: len(os.read(gate, 1)))
    handle = os.pidfd_open(child)
    os.mkdir("watched")
    watcher = call(294, 0)
    numbers = [call(254, watcher, name, 0x100) for name in (b"/dev/shm", b"watched")]
    call(255, watcher, numbers[0])
    os.read(watcher, 99)
    yield
    assert (os.eventfd_read(counter), os.eventfd_read(semaphore)) == (3, 1)
    signal.raise_signal(signal.SIGRTMIN + 2)
    assert poller.poll(10) == [(signals, select.EPOLLIN)]
    os.write(opener, b"x")
    assert os.waitid(os.P_PIDFD, handle, os.WEXITED).si_status == 1
    open("watched/new", "w").close()
    assert struct.unpack_from("iI", os.read(watcher, 99)) == (numbers[1], 0x100)


@case
def shared_memory_stays_shared():
    anonymous = mmap.mmap(-1, 1 << 33, mmap.MAP_SHARED | 0x4000)
    anonymous[-1] = 1
    segment = libc.shmget(0, 10_000, 0o600)
    attached = (ctypes.c_char * 2).from_address(libc.shmat(segment, None, 0))
    libc.shmctl(segment, 0, None)
    attached[0] = b"a"
    gate, opener = os.pipe()

    def write_to_both():
        os.read(gate, 1)
        anonymous[0] = 2
        attached[1] = b"b"

    child = fork(write_to_both)
    yield
    os.write(opener, b"x")
    assert exit_code_of(child) == 0
    assert (anonymous[0], anonymous[-1], attached.raw) == (2, 1, b"ab")


@case
def memory_that_is_closed_or_only_read():
    closed = mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE)
    closed[0] = 9
    libc.mprotect(ctypes.c_void_p(address := address_of(closed)), PAGE, 0)
    zeros = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
    zeros[0] = 1
    assert sum(zeros[::PAGE]) == 1
    yield
    libc.mprotect(ctypes.c_void_p(address), PAGE, mmap.PROT_READ)
    residency = array.array("B", bytes(len(zeros) // PAGE))
    call(27, address_of(zeros), len(zeros), residency.buffer_info()[0])
    assert closed[0] == 9 and sum(zeros[::PAGE]) == 1 and sum(residency) < 1000


@case
def a_program_that_is_started_between_two_moves():
    yield "each"
    script = """
import os, sys
before = os.stat(".").st_ino
print(flush=True)
sys.stdin.read(1)
sys.exit(os.stat(".").st_ino != before)
"""
    child = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    yield
    child.communicate(b"x")
    assert child.returncode == 0


def advance(name, steps):
    try:
        return next(steps, None)
    except Exception:
        print(name, traceback.format_exc())


running = {each.__name__: each() for each in CASES}
waits_for = {name: advance(name, steps) for name, steps in running.items()}
for move in range(2):
    print(ask("checkpoint"), ask("move"))
    for name, steps in running.items():
        if move or waits_for[name] == "each":
            advance(name, steps)
