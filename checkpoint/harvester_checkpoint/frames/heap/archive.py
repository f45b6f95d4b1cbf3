"""Writes objects to an image and reads them back. One part has instructions, and others raw memory."""

import io
import marshal
import pickle
from collections.abc import Callable
from typing import Any

from harvester_checkpoint.frames import clocks
from harvester_checkpoint.frames.heap import extents
from harvester_checkpoint.frames.heap.recipe import take_last_steps
from harvester_checkpoint.frames.heap.recipe_chooser import RecipeChooser, describe
from harvester_checkpoint.frames.heap.writer import Writer
from harvester_checkpoint.frames.libraries.baseline import Baseline
from harvester_checkpoint.frames.refusal import NotHere, Unsavable
from harvester_checkpoint.runtime.image import Image, Place
from harvester_checkpoint.runtime.image_writer import ImageWriter


def prepare(
    root: object,
    chooser: RecipeChooser,
    numbers: set[type],
    dropped: list[str] | None,
    check: Callable[[], None],
) -> Writer:
    """Walks the objects, as many times as it takes, and returns a writer that holds their instructions.

    If `dropped` is a list, what cannot be saved is named there and left out. `check` is called now and then,
    and may raise to stop.
    """
    findings = chooser.findings
    drop: Callable[[Unsavable], None] | None = None
    while True:
        writer = Writer(chooser, numbers, drop)
        known = len(findings.hashed_by_address), len(findings.builtins)
        try:
            writer.write(root, check)
        except Unsavable as refusal:
            fallback = next(filter(chooser.can_pickle_itself, reversed(writer.trail)), None)
            if fallback is not None and not isinstance(refusal, NotHere):
                findings.picklable.add(type(fallback))
            elif dropped is None:
                raise
            else:
                drop = lambda refusal: dropped.append(str(refusal).partition(";")[0])  # noqa: E731
            continue
        if not findings.addresses and (addresses := writer.objects_kept_by_address()):
            findings.addresses = addresses
        elif known == (len(findings.hashed_by_address), len(findings.builtins)):
            break
    try:
        writer.check_addresses()
    except Unsavable as refusal:
        if dropped is None:
            raise
        dropped.append(refusal.what)
    return writer


def write(prepared: Writer, image_writer: ImageWriter, part: int) -> None:
    image_writer.defer(
        marshal.dumps(extents.write(prepared.extents, image_writer)), prepared.text, reserved=part
    )


def read(image: Image, part: int, baseline: Baseline) -> Any:
    regions: dict[Place, memoryview] = {}

    class Loader(pickle.Unpickler):
        def persistent_load(self, data: bytes) -> object:
            if type(key := marshal.loads(data)) is int:
                return extents.Stored(image, places[key], regions)
            path, description = key
            found = baseline.find(path)
            is_a_stand_in = clocks.stands_in(path) or path[-1] == "cpu_count"
            if description not in ("", describe(found)) and not is_a_stand_in:
                raise LookupError(f"{path[0]} has {describe(found)} here, where it had {description}")
            return found

    with image.open(part) as file:
        places = marshal.load(file)
        text = file.read()
    root = Loader(io.BytesIO(text)).load()
    take_last_steps()
    return root
