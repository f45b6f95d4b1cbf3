"""The records of an image, which describe everything about a job but its bulk data.

Images are stored, so a new field needs a default, and any other change needs a new VERSION and a migration.
A `part` is a position in the image's list of parts. A `file` is one in `Job.files`, and a `description` one
in `Job.descriptions`.
"""

from typing import NamedTuple

VERSION = 1

Extents = tuple[tuple[int, int], ...]
"""These are the offsets and sizes of the pieces of a file that are not holes. A part holds them in order."""


# Files


class NamedFile(NamedTuple):
    """A file or folder that is found again by its path: one of the job's own, or of /proc, /sys or /dev."""

    path: str


class ShareFile(NamedTuple):
    """A file in a folder that the admin has shared. It is checked, and does not travel."""

    path: str
    size: int
    first_bytes_digest: bytes | None
    """This is None if the job may write to the file."""


class SystemFile(NamedTuple):
    """A file that the job cannot write, such as a library. It must have the same bytes after a move."""

    path: str
    size: int
    digest: bytes
    part: int | None
    """This is None for a large file of the job's environment, which every machine installs alike."""


class DeletedFile(NamedTuple):
    """A file that has no name any more, or never had one, such as anonymous shared memory."""

    path: str
    size: int
    extents: Extents
    part: int
    mode: int = 0o600
    modified_ns: int | None = None
    seals: int = 0


class SystemVSegment(NamedTuple):
    id: int
    key: int
    size: int
    mode: int
    is_removed: bool
    extents: Extents
    part: int


Source = NamedFile | ShareFile | SystemFile | DeletedFile | SystemVSegment


class SpecialFile(NamedTuple):
    """A FIFO or a socket in one of the job's folders, which the agent does not save."""

    path: str
    mode: int
    modified_ns: int


class FileAttributes(NamedTuple):
    path: str
    mode: int
    extended: tuple[tuple[str, bytes], ...]


class Identity(NamedTuple):
    """The numbers by which programs recognise a file, and notice that it has changed."""

    device: int
    inode: int
    changed_ns: int


class KnownFile(NamedTuple):
    """Says which identity each generation of processes knows a file by."""

    place: str | int
    """This is a path, or the position of a file that has none."""
    identities: tuple[Identity, ...]
    """There is one for each of `Job.generations`."""


# Open file descriptions


class AgentStream(NamedTuple):
    """The job's standard input or output, or a control pipe. The next agent provides its own."""

    stream: int
    is_reopened: bool
    """The job has opened it again, by a path such as /dev/stdout."""
    position: int = 0


class OpenFile(NamedTuple):
    file: int
    position: int
    is_at_end: bool = False
    """A folder or a file of the kernel's has been read to its end, which is elsewhere on another machine."""


class Pipe(NamedTuple):
    capacity: int
    content: bytes
    path: str | None = None
    """A FIFO has a path."""


class PipeEnd(NamedTuple):
    pipe: int
    awaits_writer: bool = False
    """This end of a FIFO has never had a writer, so it does not yet report a hang-up."""


class SocketOption(NamedTuple):
    level: int
    name: int
    value: bytes


class Message(NamedTuple):
    data: bytes
    descriptions: tuple[int, ...] = ()


class UnixName(NamedTuple):
    address: bytes
    folder: str = "/"
    """A relative address is bound from this folder."""
    has_file: bool = False


class UnixSocket(NamedTuple):
    type: int
    options: tuple[SocketOption, ...]
    name: UnixName | None = None
    peer: int | None = None
    """This is the description at the other end."""
    closed_peer: UnixName | None = None
    """If the other end has been closed, this is its name, which may be empty."""
    backlog: int | None = None
    """This many connections may wait to be accepted. It is None unless the socket listens."""
    waiting: tuple[int, ...] = ()
    """These descriptions have connected to it, and have not been accepted."""
    queue: tuple[Message, ...] = ()
    shutdown: int = 0
    was_reset: bool = False
    """The other end was closed with data unread, so an error waits here."""


Address = tuple[str, int]


class InternetSocket(NamedTuple):
    family: int
    type: int
    options: tuple[SocketOption, ...]
    local: Address
    remote: Address | None = None
    peer: int | None = None
    """This is the description at the other end of a connection, unless that has been closed."""
    backlog: int | None = None
    unread: bytes = b""
    """This includes what the peer has written and not yet sent."""
    has_shut_writing: bool = False
    has_shut_reading: bool = False
    is_reset: bool = False
    """The connection has been reset, or was made from outside the job. A resume finds it reset."""


class EventCounter(NamedTuple):
    value: int
    is_semaphore: bool


class TimerDescriptor(NamedTuple):
    clock: int
    setting: bytes
    """This is an `itimerspec` with the time that is left."""
    ticks: int
    flags: int
    """These are the flags with which it was set."""


class SignalDescriptor(NamedTuple):
    mask: int


class ProcessDescriptor(NamedTuple):
    pid: int


class EpollEntry(NamedTuple):
    """One watched descriptor, and the first thread of a process that holds both, and so can add it again."""

    tid: int
    epoll: int
    target: int
    events: int
    data: int


class Epoll(NamedTuple):
    entries: tuple[EpollEntry, ...]


class Watch(NamedTuple):
    number: int
    path: str
    mask: int


class Inotify(NamedTuple):
    watches: tuple[Watch, ...]


Target = (
    AgentStream
    | OpenFile
    | PipeEnd
    | UnixSocket
    | InternetSocket
    | EventCounter
    | TimerDescriptor
    | SignalDescriptor
    | ProcessDescriptor
    | Epoll
    | Inotify
)


class Lock(NamedTuple):
    kind: str
    """This is FLOCK, OFDLCK or POSIX, as /proc calls them."""
    is_exclusive: bool
    start: int
    length: int


class Description(NamedTuple):
    """An open file description, which any number of descriptors in any number of processes may share."""

    target: Target
    flags: int
    locks: tuple[Lock, ...] = ()


class Descriptor(NamedTuple):
    number: int
    description: int
    closes_on_exec: bool
    locks: tuple[Lock, ...] = ()
    """These are POSIX locks, which belong to a process."""


# Memory


class Mapping(NamedTuple):
    start: int
    end: int
    protection: int
    flags: tuple[str, ...] = ()
    file: int | None = None
    offset: int = 0
    is_shared: bool = False
    key: int = 0


class Pages(NamedTuple):
    """Some pages of one window of an address space. Bit N of each mask stands for the window's page N."""

    address: int
    part: int
    serial: int
    """This random number stays with the part from one image to the next."""
    stored: int
    """The part holds these pages, in order."""
    current: int
    """These stored pages are up to date. The others have changed since, or have been unmapped."""


class Memory(NamedTuple):
    mappings: tuple[Mapping, ...]
    pages: tuple[Pages, ...]
    guards: Extents
    """These ranges fault on any access, though they lie inside a mapping."""
    layout: tuple[int, ...]
    """These are the addresses of `prctl_mm_map`, from the start of the code to the end of the variables."""
    auxiliary_vector: bytes
    keys: tuple[int, ...]
    """The process has allocated these protection keys."""


class Shims(NamedTuple):
    vdso_address: int
    """The process calls the vDSO here, which is where its first machine put that."""
    vdso: int
    """This is a position in `Job.vdsos`."""
    generation: int
    """The process ran its program after this many moves of the job."""
    patches: tuple[tuple[int, bytes], ...] = ()
    """At these addresses the saved memory has jumps to shims, in place of these bytes."""


# Threads and processes


class CpuTime(NamedTuple):
    user_us: int = 0
    system_us: int = 0


class VectorRegisters(NamedTuple):
    fixed_area: bytes
    components: tuple[tuple[int, bytes], ...]


class Thread(NamedTuple):
    tid: int
    name: bytes
    registers: bytes
    vector_registers: VectorRegisters
    signal_mask: int
    signal_stack: bytes
    address_cleared_at_exit: int
    robust_list: tuple[int, int]
    rseq: tuple[int, int, int]
    signal_at_parents_death: int
    timer_slack_ns: int
    cpu_time: CpuTime


class PosixTimer(NamedTuple):
    id: int
    clock: int
    event: bytes
    """This is a `sigevent`."""
    setting: bytes


class Signals(NamedTuple):
    actions: tuple[tuple[int, bytes], ...]
    pending: tuple[tuple[int, bytes], ...]
    """Each is a thread's id, or 0 for the whole process, with a `siginfo`."""
    interval_timers: tuple[bytes, ...]
    posix_timers: tuple[PosixTimer, ...]


class Attributes(NamedTuple):
    umask: int
    personality: int
    limits: tuple[tuple[int, int], ...]
    adopts_orphans: bool
    is_dumpable: bool
    has_no_huge_pages: bool
    memory_barriers: tuple[int, ...]
    """The process has registered for these commands of `membarrier`."""
    may_use_matrix_registers: bool


class Program(NamedTuple):
    """The state of a process that is alive."""

    executable: int
    folder: int
    threads: tuple[Thread, ...]
    memory: Memory
    descriptors: tuple[Descriptor, ...]
    signals: Signals
    attributes: Attributes
    shims: Shims
    cpu_time: CpuTime
    childrens_cpu_time: CpuTime
    is_stopped: bool
    """The job itself has stopped it with a signal."""


class Zombie(NamedTuple):
    wait_status: int


class Kin(NamedTuple):
    """A process's place in the tree. A group or a session of 0 is the one that the job was started in."""

    pid: int
    parent: int
    parent_thread: int
    group: int
    session: int


class Process(NamedTuple):
    kin: Kin
    state: Program | Zombie


class Clocks(NamedTuple):
    monotonic_ns: int
    since_boot_ns: int
    time_of_day_ns: int


class Generation(NamedTuple):
    """The processes that ran their programs after this number of moves."""

    number: int
    ticks: int
    """This is what `times` returned to them."""


class Job(NamedTuple):
    version: int
    processes: tuple[Process, ...]
    """Each comes after its parent."""
    last_pid: int
    clocks: Clocks
    files: tuple[Source, ...]
    special_files: tuple[SpecialFile, ...]
    descriptions: tuple[Description, ...]
    pipes: tuple[Pipe, ...]
    moves: int
    generations: tuple[Generation, ...]
    known_files: tuple[KnownFile, ...]
    vdsos: tuple[bytes, ...]
    xsave_bytes: int
    file_attributes: tuple[FileAttributes, ...] = ()
