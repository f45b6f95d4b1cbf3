"""A seeded mutation fuzzer: `python -m harness.fuzzing PARSER ROUNDS FOLDER`."""

import gzip
import io
import resource
import sys
import time
from pathlib import Path
from random import Random

import msgspec
import psutil

from harness import dags, slurm_scripts, submit_files
from harvester.batch_files.dagman import macros
from harvester.batch_files.dagman.progress import DagProgress
from harvester.batch_files.htcondor.reader import read_submit_file
from harvester.batch_files.htcondor.submitter import LocalFiles, Submitter
from harvester.client import array_input
from harvester.errors import HarvesterError
from harvester.formatting.text import decode_typed
from harvester.membership.tokens import Token
from harvester.model import (
    Array,
    AttemptEnd,
    AttemptKey,
    Availability,
    Call,
    EndReason,
    ItemResult,
    JobSpec,
    MachineInfo,
    Role,
    Snapshot,
    State,
    Sweep,
)
from harvester.protocol import codec, compression, messages
from harvester.protocol.address import Addresses
from harvester_checkpoint import control
from harvester_checkpoint.process.errors import Unloadable
from harvester_checkpoint.process.image import codec as image_codec
from harvester_checkpoint.process.image import records
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import Blob, StoreError, digest_of, split_bytes
from harvester_checkpoint.store.images import ImageChunker
from harvester_checkpoint.store.manifest import File, Folder, Link, Manifest, Part
from harvester_coordinator.gossip import packets  # noqa: F401  (Its packets are requests too.)
from harvester_simulator import swf

MEMORY_BYTES_MAX = 256 << 20
INPUT_CPU_S_MAX = 2.0
# Lengths and depths that claim far more than there is, and values at the edges.
SPLICES = [
    *(bytes([marker]) + b"\xff" * 4 for marker in (0xC6, 0xC9, 0xDB, 0xDD, 0xDF)),
    *(
        b"\xdd\x7f\xff\xff\xff",
        b"\xdd\x04\0\0\0" * 50,
        b"\x91" * 100_000,
        b"\x81\xa1a" * 50_000,
        b"\xcf" + b"\xff" * 8,
    ),
    *(
        b"\xcb\x7f\xf8" + bytes(6),
        b"\xd6\xff\xff\xff\xff\xff",
        b"\xed\xa0\x80",
        b"\0",
        b"/../",
        b'"',
        b"\r",
        b"\n",
    ),
    *(b"9" * 5000, b"-1", b" nan ", b" 1e999 ", b"\xd9\xa3", b"; MaxProcs: ", b"\xc2\xb2"),
]
BLOB, RUN = Blob(5, (bytes(32),)), AttemptKey("0" * 16, "a" * 8, 0, 1)


def message_samples():
    spec = JobSpec(("a", "{}"), BLOB, env={"A": "b"}, time_s=1.5, kind=Array(Sweep(((1, 5, 1),), ("",))))
    snapshot, machine = Snapshot(1, BLOB, {"stdout": 1}), MachineInfo("a", 1, 1, "linux", "x86_64", "3.11")
    run = messages.AttemptReport(
        RUN, State.RUNNING, True, ending=AttemptEnd(EndReason.EXIT, 0, result=snapshot)
    )
    squeezed, sizes = compression.compress([bytes(1 << 16)])
    samples = (
        messages.Submit("a" * 32, spec),
        messages.Report("b" * 16, 1, machine, Availability.AVAILABLE, "", 1, 1, (run,)),
        messages.GetBatch(RUN, 1, [ItemResult(1, inline={"stdout": b"x"}, files=BLOB)], 1),
        messages.SubmitCalls("a", 0, [Call(b"x", (BLOB,))], 1),
        messages.PutChunks(RUN, squeezed, sizes=sizes),
        messages.Orders("b", 1, 1.0, start=(messages.Assignment(RUN, spec, "ada", snapshot),)),
    )
    return [codec.encode(1, each) for each in samples]


def read_message(data, _):
    codec.header(data)
    message = codec.decode(data, messages.Reply if b"Orders" in data[:24] else messages.Request)
    if isinstance(message, messages.PutChunks):
        compression.decompress(message.chunks, message.sizes)


def manifest_samples():
    entries = (Folder(b"a"), File(b"a/b", BLOB), Link(b"a/c", b"b"))
    return [
        msgspec.msgpack.encode(Manifest(entries, BLOB, (Part(BLOB),), entries, attachments={"part": BLOB}))
    ]


def read_manifest(data, _):
    chunks = {}
    blob = split_bytes(data, lambda chunk: chunks.update({digest_of(chunk): chunk}) or digest_of(chunk))
    listed = manifest.load(blob, chunks.__getitem__)
    listed.chunks()
    assert not any(b".." in entry.path.split(b"/") or entry.path[:1] == b"/" for entry in listed.entries)


TOKEN = Token(bytes(32), bytes(range(32)), bytes(32), Role.AGENT, Addresses.parse("host:7,[::1]:8"))


def read_token(data, _):
    assert Token.parse(data.decode(errors="surrogateescape")) == TOKEN, (
        "a damaged token was taken for another"
    )


TRACE = b"; MaxProcs: 8\n" + b"".join(
    b"%d %d 0 60 2 -1 -1 2 100 -1 1 3 1 1 1 1 -1 -1\n" % (n, n) for n in range(1, 4)
)


def read_trace(data, folder):
    (path := folder / ("log.swf.gz" if data[:1] == b"\x1f" else "log.swf")).write_bytes(data)
    swf.read(path)


def read_rows(data, _):
    array_input.read_each(io.BytesIO(data), ["{a}", "{b}"], {})


def image_samples():
    registers = records.VectorRegisters(b"x", ((2, b"y"),))
    thread = records.Thread(
        2, b"job", b"r", registers, 0, b"s", 0, (0, 0), (0, 0, 0), 0, 1, records.CpuTime()
    )
    memory = records.Memory(
        (records.Mapping(0, 1, 3, ("gd",), 0),), (records.Pages(0, 1, 7, 3, 1),), (), (1,), b"", ()
    )
    program = records.Program(
        *(0, 0, (thread,), memory, (records.Descriptor(0, 0, False),), records.Signals((), (), (), ())),
        records.Attributes(0, 0, ((1, 1),), False, True, False, (), False),
        *(records.Shims(0, 0, 0), records.CpuTime(), records.CpuTime(), False),
    )
    processes = [records.Process(records.Kin(2, 1, 1, 0, 0), each) for each in (program, records.Zombie(0))]
    connection = records.InternetSocket(2, 1, (), ("127.0.0.1", 1), ("127.0.0.1", 2))
    job = records.Job(
        *(records.VERSION, tuple(processes), 2, records.Clocks(1, 1, 1), (records.NamedFile("/a"),), ()),
        *((records.Description(connection, 2),), (), 0, (), (records.KnownFile(0, ()),), (b"v",), 832),
    )
    return [image_codec.encode(job)]


def read_image(data, _):
    job = image_codec.decode(data)
    assert image_codec.decode(image_codec.encode(job)) == job


def stream_samples():
    index = b'[[1, ""], [0, "L2E="]]'
    return [
        control.record(1, 0, 2)
        + b"ab"
        + control.record(control.INDEX, 0, len(index))
        + index
        + control.record(control.END, 0, 0)
    ]


def read_stream(data, _):
    chunker = ImageChunker(digest_of, 1 << 20, [Part(BLOB)])
    source = io.BytesIO(data)
    while chunker.take(source.readinto):
        pass
    assert sum(part.blob.size for part in chunker.parts()) <= 1 << 20


def read_and_run_dag(data, _):
    progress = DagProgress(dags.read(data, **dags.SAMPLE_PARTS))
    while node := progress.take_ready():
        macros.submit_macros(node, progress, 1)
        progress.end_step(node.name, 0)
    assert progress.exit_code is not None


def read_slurm_script(data, _):
    plan = slurm_scripts.plan_of(data)
    submit = messages.Submit("a" * 32, plan.request.to_spec(plan.tasks[0].command, ""))
    codec.decode(codec.encode(1, submit), messages.Request)
    assert all(notice.isprintable() for notice in plan.notices)


def submit_file_samples():
    policy = """
        request_memory = max({2 * 64, MemoryUsage ?: 1})
        requirements = OpSys == "LINUX" && (Memory > 1 || !Site) && Machine =!= "a"
        periodic_remove = time() - JobStartDate > pow(2, 9)
        environment = "A='$RANDOM_CHOICE(a,b)' B=$$([1 + 2])"
        transfer_input_files = rows, d/
        transfer_output_remaps = "a = b; c = d/$EVAL(strcat(1, 2.5))"
        retry_until = ExitCode > 3
    """
    texts = (*(text for text, _ in submit_files.ARGUMENTS), *policy.strip().split("\n"))
    return [
        f"executable = x.sh\n{text}\n{'' if 'queue' in text.lower() else 'queue'}".encode() for text in texts
    ]


class ConfinedFiles(LocalFiles):
    """A damaged pattern must not search the whole machine."""

    def matching(self, pattern, folder):
        return [] if pattern.startswith("/") or ".." in pattern else super().matching(pattern, folder)


def read_submit(data, folder):
    if not (folder / "x.sh").exists():
        (folder / "d/sub").mkdir(parents=True)
        for name, content in submit_files.FILES.items():
            (folder / name).write_text(content)
    submitter = Submitter(folder, {"A": "1"}, ConfinedFiles())
    plans = read_submit_file(Path("job.sub"), submitter, 1, text=decode_typed(data))
    for plan in plans:
        submit = messages.Submit("a" * 32, plan.request.to_spec(plan.tasks[0].command, ""))
        codec.decode(codec.encode(1, submit), messages.Request)
        assert all(notice.isprintable() for notice in plan.notices)


PARSERS = {
    "Slurm scripts": (lambda: slurm_scripts.SAMPLES, read_slurm_script),
    "submit files": (submit_file_samples, read_submit),
    "DAGs": (lambda: [dags.SAMPLE.encode()], read_and_run_dag),
    "process images": (image_samples, read_image),
    "streams of memory": (stream_samples, read_stream),
    "messages": (message_samples, read_message),
    "manifests": (manifest_samples, read_manifest),
    "tokens": (lambda: [str(TOKEN).encode()], read_token),
    "traces": (lambda: [TRACE, gzip.compress(TRACE, mtime=0)], read_trace),
    "rows": (lambda: [b'a,b\n1,"x, y"\n2,z\n'], read_rows),
}


def mutate(sample, dice):
    data = bytearray(sample)
    for _ in range(dice.choice([1, 1, 1, 2, 5])):
        at, length = dice.randrange(len(data) + 1), dice.choice([0, 1, 1, 4, 40])
        other = dice.randrange(len(sample))
        choices = (dice.randbytes(length), dice.choice(SPLICES), b"", sample[other : other + length] * 2)
        data[at : len(data) if dice.random() < 0.05 else at + length] = dice.choice(choices)
    return bytes(data)


def main(name, rounds, folder):
    make_samples, read = PARSERS[name]
    samples, dice, counts = make_samples(), Random(name), [0, 0]
    for sample in samples:
        read(sample, folder)
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES_MAX
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CPU, (200, 200))
    for _ in range(rounds):
        data, began = mutate(dice.choice(samples), dice), time.process_time()
        try:
            read(data, folder)
            counts[0] += 1
        except (HarvesterError, StoreError, Unloadable):
            counts[1] += 1
        except BaseException as error:
            error.add_note(f"on {data[:400]!r}")
            raise
        assert time.process_time() - began < INPUT_CPU_S_MAX, data[:400]
    print(*counts)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
