"""Whose a GPU is. NVML is stood in for; the processes that it names are real."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from harvester_agent.sensors.gpus import Gpus, devices_for


def test_a_gpu_is_the_owners_if_a_stranger_computes_or_it_is_busy_unlent(monkeypatch):
    orphan = subprocess.run(["sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!"], capture_output=True)
    stranger = int(orphan.stdout)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as guest:
        use = [([], 3), ([], 80), ([stranger], 0), ([guest.pid], 99)]
        nvml = SimpleNamespace(
            NVMLError=OSError,
            nvmlInit=lambda: None,
            nvmlDeviceGetCount=lambda: len(use),
            nvmlDeviceGetHandleByIndex=lambda index: index,
            nvmlDeviceGetUUID=lambda index: f"GPU-{index}",
            nvmlDeviceGetMinorNumber=lambda index: 7 - index,
            nvmlDeviceGetComputeRunningProcesses=lambda index: [
                SimpleNamespace(pid=pid) for pid in use[index][0]
            ],
            nvmlDeviceGetUtilizationRates=lambda index: SimpleNamespace(gpu=use[index][1]),
        )
        monkeypatch.setitem(sys.modules, "pynvml", nvml)
        gpus = Gpus(driver=Path(os.devnull))
        unlent, lent = gpus.in_the_owners_use(()), gpus.in_the_owners_use(range(4))
    os.kill(stranger, signal.SIGKILL)
    assert (unlent, lent) == ({1, 2, 3}, {2})
    assert [device.name for device in devices_for(gpus.all[1:2]) if device.name[-1].isdigit()] == ["nvidia6"]
