"""Makes system calls by number. Conda's Python lacks several wrappers, and others exist in no Python."""

import ctypes
import os
import sys

assert sys.platform == "linux"

PAGE_BYTES = 4096


class Call:
    """The numbers of system calls on x86-64."""

    READ = 0
    WRITE = 1
    CLOSE = 3
    STAT = 4
    FSTAT = 5
    LSTAT = 6
    POLL = 7
    MMAP = 9
    MPROTECT = 10
    MUNMAP = 11
    BRK = 12
    RT_SIGACTION = 13
    IOCTL = 16
    READV = 19
    WRITEV = 20
    MREMAP = 25
    MINCORE = 27
    MADVISE = 28
    SHMGET = 29
    SHMAT = 30
    SHMCTL = 31
    NANOSLEEP = 35
    GETITIMER = 36
    SETITIMER = 38
    SENDFILE = 40
    SOCKET = 41
    ACCEPT = 43
    SENDTO = 44
    RECVFROM = 45
    SENDMSG = 46
    RECVMSG = 47
    CLONE = 56
    FORK = 57
    EXECVE = 59
    EXIT = 60
    WAIT4 = 61
    SHMDT = 67
    FCNTL = 72
    FCHDIR = 81
    UMASK = 95
    GETTIMEOFDAY = 96
    GETRUSAGE = 98
    TIMES = 100
    PTRACE = 101
    SETPGID = 109
    SETSID = 112
    CAPSET = 126
    RT_SIGTIMEDWAIT = 128
    RT_SIGQUEUEINFO = 129
    SIGALTSTACK = 131
    PERSONALITY = 135
    PRCTL = 157
    ARCH_PRCTL = 158
    MOUNT = 165
    TIME = 201
    FUTEX = 202
    GETDENTS64 = 217
    SET_TID_ADDRESS = 218
    RESTART_SYSCALL = 219
    TIMER_CREATE = 222
    TIMER_SETTIME = 223
    TIMER_GETTIME = 224
    TIMER_DELETE = 226
    CLOCK_GETTIME = 228
    CLOCK_GETRES = 229
    CLOCK_NANOSLEEP = 230
    EXIT_GROUP = 231
    EPOLL_WAIT = 232
    EPOLL_CTL = 233
    INOTIFY_ADD_WATCH = 254
    NEWFSTATAT = 262
    UNSHARE = 272
    SET_ROBUST_LIST = 273
    GET_ROBUST_LIST = 274
    TEE = 276
    EPOLL_PWAIT = 281
    TIMERFD_CREATE = 283
    TIMERFD_SETTIME = 286
    TIMERFD_GETTIME = 287
    ACCEPT4 = 288
    SIGNALFD4 = 289
    EVENTFD2 = 290
    EPOLL_CREATE1 = 291
    DUP3 = 292
    INOTIFY_INIT1 = 294
    RT_TGSIGQUEUEINFO = 297
    SETNS = 308
    GETCPU = 309
    PROCESS_VM_READV = 310
    PROCESS_VM_WRITEV = 311
    KCMP = 312
    GETRANDOM = 318
    MEMFD_CREATE = 319
    USERFAULTFD = 323
    MEMBARRIER = 324
    MLOCK2 = 325
    COPY_FILE_RANGE = 326
    PKEY_MPROTECT = 329
    PKEY_ALLOC = 330
    STATX = 332
    RSEQ = 334
    FSOPEN = 430
    FSCONFIG = 431
    FSMOUNT = 432
    PIDFD_OPEN = 434
    EPOLL_PWAIT2 = 441


class Shared:
    """The kinds of object of which `kcmp` can say whether two tasks share one."""

    FILE = 0
    MEMORY = 1
    DESCRIPTOR_TABLE = 2
    FOLDERS = 3
    EPOLL_TARGET = 7


_MFD_CLOEXEC_ALLOW_SEALING = 3

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long


def call(number: int, *arguments: object) -> int:
    """Makes a system call in this process. An argument that is not an integer is passed by its address."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = _syscall(number, *words)
    if result == -1:
        raise error_of(number, ctypes.get_errno())
    return result


def error_of(number: int, code: int) -> OSError:
    name = next(name for name, value in vars(Call).items() if value == number)
    return OSError(code, f"{name.lower()} failed: {os.strerror(code)}")


def query(size: int, number: int, *arguments: object) -> bytes:
    """Makes a system call whose last argument is a buffer of this size, and returns what it wrote there."""
    buffer = ctypes.create_string_buffer(size)
    call(number, *arguments, buffer)
    return buffer.raw


def is_shared(kind: int, task: int, other_task: int, index: int = 0, other_index: object = 0) -> bool:
    return call(Call.KCMP, task, other_task, kind, index, other_index) == 0


def file_in_memory(name: str) -> int:
    return call(Call.MEMFD_CREATE, os.fsencode(name), _MFD_CLOEXEC_ALLOW_SEALING)
