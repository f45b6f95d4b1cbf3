"""With a real NVIDIA GPU that nothing else is using: `pytest -m gpu`."""

import sys

import pytest

from harness.waiting import until

pytestmark = pytest.mark.gpu

COMPUTE = """
import ctypes, sys, time
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
works = cuda.cuInit(0) == cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
works = works and cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(1 << 30)) == 0
print("computing" if works else "no GPU", flush=True)
time.sleep(float(sys.argv[1]))
"""


@pytest.mark.parametrize("isolation", ["bubblewrap", "account", "landlock"])
def test_only_a_job_that_asks_gets_a_gpu_and_not_while_the_owner_uses_it(lab, isolation):
    lab.server("a", "--isolation", isolation)
    lab.write({"job.py": COMPUTE})
    assert lab.machine("a").gpus == 1
    own = ("--python", sys.executable)
    assert lab.admin.remote_run(*own, "--gpus", "1", "job.py", "3").finish().out == "computing\n"
    assert lab.route() == [("a", "exit")]
    unasked = lab.admin.remote_run(*own, "env", "-u", "CUDA_VISIBLE_DEVICES", "python", "job.py", "0")
    assert unasked.finish().out == "no GPU\n"

    owner = lab.admin.start(sys.executable, "job.py", "600")
    until(lambda: owner.out)
    job = lab.admin.submit(*own, "--gpus", "1", "job.py", "600")
    lab.await_refusal(job, "a", "has 0 that nobody is using")
    owner.stop()
    lab.await_output(job, "computing")

    lab.admin.start(sys.executable, "job.py", "600")
    until(lambda: lab.route(job)[-1] == ("a", "owner"))
