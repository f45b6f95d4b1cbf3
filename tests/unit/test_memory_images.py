"""How an image of memory gets from a job into chunks and back, and how chunks are compressed."""

import io
import os
import random
import tempfile
from pathlib import Path

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from harvester.protocol import compression
from harvester.protocol.codec import Malformed
from harvester_checkpoint import control
from harvester_checkpoint.runtime.image import Image
from harvester_checkpoint.runtime.image_writer import ImageWriter
from harvester_checkpoint.store.blobs import CHUNK_BYTES, StoreError, digest_of
from harvester_checkpoint.store.images import ImageAssembler, ImageChunker

BLOCKS = [random.Random(seed).randbytes(CHUNK_BYTES) for seed in range(3)]
contents = st.builds(
    lambda blocks, tail: b"".join(BLOCKS[each] for each in blocks) + tail,
    st.lists(st.integers(0, 2), max_size=3),
    st.binary(max_size=3),
)
images = st.lists(st.tuples(contents, st.sampled_from([None, 0, 16])), min_size=1, max_size=4)


def take_in(stream, chunks, most=1 << 30, on_chunk=lambda _: None):
    def keep(view):
        chunks[digest_of(view)] = bytes(view)
        return digest_of(view)

    intake, file = ImageChunker(keep, most, (), on_chunk), io.BytesIO(stream)
    while intake.take(lambda buffer: file.readinto(buffer[: max(5, len(buffer) // 2)])):
        pass
    return intake.parts()


def written_to_pipe(image, image_pipe):
    image_pipe.touch()
    with ImageWriter(str(image_pipe)) as writer:
        for data, skew in image:
            if skew is None:
                writer.begin()
                writer.write(data[:7])
                writer.write(data[7:])
            else:
                writer.defer_for_mapping(memoryview(data), like=skew)
        writer.finish(may_fork=False)
    return image_pipe.read_bytes()


@settings(max_examples=40)
@given(st.lists(st.tuples(images, st.integers(0, 4)), min_size=1, max_size=3))
def test_a_folder_comes_to_hold_each_image_in_turn_though_its_supply_breaks_off(rounds):
    def supply(wanted, most=None):
        yield from ((digest, chunks[digest]) for digest in [*wanted][:most])
        if most is not None:
            raise StoreError

    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "image")).mkdir()
        chunks, assembly = {}, ImageAssembler()
        for image, most in rounds:
            parts = take_in(written_to_pipe(image, Path(name, "image-pipe")), chunks)
            with pytest.raises(StoreError):
                assembly.mend(folder, parts, lambda wanted, most=most: supply(wanted, most))
            assembly.mend(folder, parts, supply)
            assert len(os.listdir(folder)) == len(image)
            with Image(str(folder)) as loaded:
                for number, (data, skew) in enumerate(image):
                    assert loaded.read((number, skew or 0, len(data))) == data
                    assert (folder / str(number)).stat().st_size == (skew or 0) + len(data)


@settings(max_examples=40)
@given(images, images, images, st.integers(0, 8))
def test_chunks_that_are_written_early_never_spoil_the_image_that_is_wanted(before, early, after, count):
    def supply(wanted):
        return [(digest, chunks[digest]) for digest in wanted]

    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "image")).mkdir()
        pipe = Path(name, "image-pipe")
        chunks = {}
        arrivals = []
        assembly = ImageAssembler()
        assembly.mend(folder, take_in(written_to_pipe(before, pipe), chunks), supply)
        take_in(written_to_pipe(early, pipe), chunks, on_chunk=arrivals.append)
        for image in (before, after):
            assembly.add(folder, arrivals[:count], supply)
            assembly.mend(folder, take_in(written_to_pipe(image, pipe), chunks), supply)
            files = {int(file.name): file.read_bytes() for file in folder.iterdir()}
            assert files == {number: bytes(skew or 0) + data for number, (data, skew) in enumerate(image)}


def test_what_was_written_early_is_not_fetched_again_and_a_machines_file_is_not_offered(tmp_path):
    library = control.record(control.MACHINES_FILE, 0, 0) + control.record(0, 0, 7) + b"library"
    memory = control.record(1, 16, CHUNK_BYTES + 1) + BLOCKS[0] + b"!"
    chunks = {}
    arrivals = []
    asked = []

    def supply(wanted):
        asked.append(set(wanted))
        return [(digest, chunks[digest]) for digest in wanted]

    parts = take_in(library + memory + END, chunks, on_chunk=arrivals.append)
    assembly = ImageAssembler()
    assembly.add(tmp_path, arrivals, supply)
    assembly.mend(tmp_path, parts[::-1], supply)
    assert asked == [{digest_of(BLOCKS[0]), digest_of(b"!")}, {digest_of(b"library")}]


def test_parts_that_change_places_are_not_fetched_again(tmp_path):
    (folder := tmp_path / "image").mkdir()
    chunks, assembly, asked = {}, ImageAssembler(), []
    for image in ([BLOCKS[0] + BLOCKS[1], BLOCKS[2]], [b"new", BLOCKS[2], BLOCKS[0] + b"!"]):
        parts = take_in(written_to_pipe([(data, 16) for data in image], tmp_path / "image-pipe"), chunks)
        assembly.mend(folder, parts, lambda wanted: asked.append(wanted) or [(d, chunks[d]) for d in wanted])
    assert asked[1].keys() == {digest_of(b"new"), digest_of(b"!")}


END = control.record(control.END, 0, 0)


@pytest.mark.parametrize(
    "stream",
    [
        control.record(0, 0, 5) + b"abc",
        control.record(1, 0, 0) + END,
        control.record(0, 0, 0) * 2 + END,
        control.record(control.MORE, 0, 0) + END,
        control.record(0, control.PAGE_BYTES, 0) + END,
        control.record(0, 0, 101) + bytes(101) + END,
        control.record(0, 0, 0) + END + END,
        END,
    ],
)
def test_a_malformed_image_is_refused(stream):
    with pytest.raises(StoreError):
        take_in(stream, {}, most=100)


def test_only_what_shrinks_is_compressed():
    chunks = [BLOCKS[0], bytes(CHUNK_BYTES // 2), b"", b"small" * 9]
    squeezed, sizes = compression.compress(chunks)
    assert [after is before for before, after in zip(chunks, squeezed, strict=True)] == [
        True,
        False,
        True,
        True,
    ]
    assert compression.decompress(squeezed, sizes) == chunks


@pytest.mark.parametrize(
    ("chunks", "sizes"),
    [
        ([zstandard.compress(bytes(50 << 20))], [CHUNK_BYTES]),
        ([zstandard.compress(bytes(CHUNK_BYTES))] * 3, [CHUNK_BYTES] * 3),
        ([zstandard.compress(bytes(999))[:-2]], [999]),
        ([b"junk"], [999]),
        ([b"one"], [3, 3]),
    ],
)
def test_a_false_size_is_refused(chunks, sizes):
    with pytest.raises(Malformed):
        compression.decompress(chunks, sizes)
