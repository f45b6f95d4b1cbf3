"""What a container image costs a job, once its machine has unpacked it."""

import time
from statistics import median
from typing import Any

from harness import images
from harness.lab import Lab
from harvester.client.dependencies.images import pinning
from harvester.client.input_files import InputSelection
from harvester.client.submission import submit
from harvester.client.watch import follow
from harvester.membership.connect import connect
from harvester.model import JobSpec
from harvester_checkpoint.store.blobs import Blob

_TOP_FOLDERS = ("boot", "media", "mnt", "opt", "root", "run", "sbin", "srv", "usr", "var")
_TRIALS = 100


def cached_image_ms(lab: Lab) -> float:
    """What a cached image adds to a job in a sandbox, from its submission to its result.

    The image lacks the top of the job's folder, so its root has to be rebuilt, which is the slower case.
    """
    image = images.Image(images.programs("true"), images.tar(*map(images.folder, _TOP_FOLDERS)))
    (archive := lab.root / "image.tar").write_bytes(image.oci_archive())
    lab.server("walled")
    plain, with_image = (InputSelection(lab.project, lab.admin.folder, ["true"], []) for _ in range(2))
    environment = pinning.pin(str(archive), with_image, lab.root / "images")
    with connect(lab.admin.folder.membership().endpoint) as channel:

        def job_ms(inputs: InputSelection, **options: Any) -> float:
            spec = JobSpec(("true",), Blob(0, ()), folder="/projects/trial", **options)
            began = time.perf_counter()
            *_, end = follow(channel, submit(channel, spec, inputs, None).job)
            assert end.job.exit_code == 0
            return (time.perf_counter() - began) * 1000

        return median(job_ms(with_image, environment=environment) - job_ms(plain) for _ in range(_TRIALS))
