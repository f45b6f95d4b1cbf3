"""Fills a real pool with people and jobs, and photographs its web page. scripts/screenshot runs this."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from harness.lab import Lab, Member
from harness.web import Web, chromium

DESKTOPS = ("bench-1", "bench-2", "imaging", "library", "office-12", "office-14")
SERVERS = ("rack-1", "rack-2", "rack-3")
QUIET_DESKTOP = ("--cpus", "4", "--idle-after", "2s")
PAUSE_S = 12
TRAIN = """
    import math, time
    kept = []
    for epoch in range(1, 10_000):
        kept.append(bytearray(b"x") * 400_000)
        sum(n * n for n in range(200_000))
        line = f"epoch {epoch}  loss {2.3 * math.exp(-epoch / 60) + 0.1:.4f}"
        print(line, flush=True)
        with open("metrics.csv", "a") as metrics:
            print(line, file=metrics)
        time.sleep(1)
"""


def fill(lab: Lab) -> Member:
    """Has three users submit jobs over a minute or so, and returns a desktop whose owner is back."""
    lab.coordinator()
    ada, ben, chen = map(lab.enrol, ("ada", "ben", "chen"))
    desktops = {name: lab.desktop(name, *QUIET_DESKTOP) for name in DESKTOPS}
    for name in SERVERS:
        lab.server(name, "--cpus", "4")
    lab.write({"train.py": TRAIN})
    training = ada.submit("--name", "train resnet-50", "--cpus", "2", "train.py")
    lab.await_output(training, "epoch 3")
    ben.remote_run("--name", "check the reference genome", "true").finish()
    chen.remote_run("--name", "fit the spectra", "false").finish(1)
    ben.submit("--name", "align 120 samples", "--array", "1-120", "--at-once", "6", "sleep", "25")
    time.sleep(PAUSE_S)
    chen.submit("--name", "relax the lattice", "--cpus", "4", "sleep", "1000")
    ada.harvester("migrate", training, "--wait").finish()
    time.sleep(PAUSE_S)
    chen.submit("--name", "sample the posterior", "--cpus", "3", "sleep", "1000")
    ada.submit("--name", "fine-tune on a GPU", "--gpus", "1", "train.py")
    time.sleep(PAUSE_S)
    in_use = {attempt.machine for attempt in lab.job(training).attempts}
    away = [name for name in reversed(DESKTOPS) if name not in in_use]
    desktops[away[0]].do("pause")
    lab.admin.do("drain", away[1])
    for _ in range(PAUSE_S):
        desktops[away[2]].screen.press_key()
        time.sleep(1)
    return desktops[away[2]]


def photograph(target: Path) -> None:
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Lab(Path(root))) as lab:
        desktop = fill(lab)
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 600})
            page.goto(Web(lab.admin).url)
            page.wait_for_selector(".chart")
            desktop.screen.press_key()
            page.wait_for_selector(".map [data-state=owner]")
            page.screenshot(path=target, full_page=True)


if __name__ == "__main__":
    photograph(Path(sys.argv[1]))
