"""What a move by disk would take with none of Harvester's own work, on the same cores and the same disk.

`curve_s` only sends. `pipeline_s` adds what no move can leave out: three machines each hash and write every
chunk, the one in the middle durably, and the last one reads all of it into memory.
"""

import mmap
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import zmq

from harvester_checkpoint.store.blobs import CHUNK_BYTES, digest_of

_QUEUED_FRAMES = 16
_WRITERS = 8


def curve_s(size: int) -> float:
    """Returns the time of one sending from process to process, in frames of a chunk."""
    with _receiving_from(_send, size) as receiver:
        began = time.perf_counter()
        for _ in range(size // CHUNK_BYTES):
            receiver.recv(copy=False)
        return time.perf_counter() - began


def pipeline_s(size: int) -> float:
    with tempfile.TemporaryDirectory() as folder, _receiving_from(_relay, size, Path(folder)) as receiver:
        began = time.perf_counter()
        with open(Path(folder, "image"), "w+b", buffering=0) as image:
            for _ in range(size // CHUNK_BYTES):
                data = receiver.recv(copy=False).buffer
                digest_of(data)
                image.write(data)
            receiver.recv()  # The job may start only once its checkpoint is durable.
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_HUGEPAGE)
            image.seek(0)
            image.readinto(memory)
        return time.perf_counter() - began


@contextmanager
def _receiving_from(sender: Callable[..., None], *arguments: object) -> Iterator[zmq.Socket[bytes]]:
    """Starts a process that sends, and yields once it has said that it is ready."""
    public, secret = zmq.curve_keypair()
    with zmq.Context() as context, context.socket(zmq.PULL) as receiver:
        receiver.rcvhwm = _QUEUED_FRAMES
        receiver.curve_server = True
        receiver.curve_secretkey = secret
        port = receiver.bind_to_random_port("tcp://127.0.0.1")
        spawning = multiprocessing.get_context("spawn")
        process = spawning.Process(target=_connect, args=(port, public, sender, *arguments))
        process.start()
        receiver.recv()
        yield receiver
        process.join()


def _connect(port: int, server_key: bytes, sender: Callable[..., None], *arguments: object) -> None:
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.sndhwm = _QUEUED_FRAMES
        socket.curve_serverkey = server_key
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(f"tcp://127.0.0.1:{port}")
        sender(socket, *arguments)


def _send(socket: zmq.Socket[bytes], size: int, folder: Path | None = None) -> None:
    data = os.urandom(CHUNK_BYTES)
    socket.send(b"")
    for number in range(size // CHUNK_BYTES):
        if folder:
            digest_of(data)
            (folder / f"source-{number}").write_bytes(data)
        socket.send(data, copy=False)


def _relay(socket: zmq.Socket[bytes], size: int, folder: Path) -> None:
    def keep(number: int, data: memoryview) -> None:
        digest_of(data)
        with open(folder / f"home-{number}", "wb", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with _receiving_from(_send, size, folder) as receiver, ThreadPoolExecutor(_WRITERS) as writers:
        socket.send(b"")
        for number in range(size // CHUNK_BYTES):
            frame = receiver.recv(copy=False)
            writers.submit(keep, number, frame.buffer)
            socket.send(frame, copy=False)
    socket.send(b"")
