"""A private pool of two machines on this one, and a computation that moves from the first to the second."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from Xlib import XK, X, error
from Xlib.display import Display
from Xlib.ext import xtest

from harvester_agent.runner.host_config import NO_PROCESS_METHOD

BIN = Path(sys.executable).parent
EXAMPLES = Path(__file__).parent.parent / "examples"
PRIMES_BELOW = {
    "primes.sh": {10**6: 78_498, 5 * 10**6: 348_513, 10**7: 664_579},
    "primes.py": {10**8: 5_761_455, 5 * 10**8: 26_355_867, 10**9: 50_847_534},
}
"""These are published values of the prime-counting function, which each example must arrive at."""


class Pool:
    def __init__(self, stack: ExitStack) -> None:
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="harvester-demo-")))
        self._stack = stack

    def environment(self, member: str) -> dict[str, str]:
        return {**os.environ, "HARVESTER_HOME": str(self.root / member), "HARVESTER_LIFELINE": "1"}

    def ask(self, member: str, *words: str) -> str:
        command = [BIN / "harvester", *words]
        done = subprocess.run(command, env=self.environment(member), capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    def start(self, member: str, *words: str) -> Path:
        """Returns the daemon's log. It stops when its stdin closes."""
        log = self.root / f"{member}.log"
        with log.open("w") as file:
            command = [BIN / "harvester", *words]
            daemon = subprocess.Popen(
                command, env=self.environment(member), stdin=subprocess.PIPE, stderr=file
            )
        self._stack.enter_context(daemon)
        return log

    def add_machine(self, name: str, token: str, *flags: str) -> Path:
        self.ask(name, "join", token)
        log = self.start(name, "agent", "--name", name, "--cpus", "1", "--save-after", "500ms", *flags)
        wait_for(lambda: "connected" in log.read_text(), log)
        return log


def say(line: str) -> None:
    print(f"\n== {line}", flush=True)


def wait_for(condition: Callable[[], bool], log: Path) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"A daemon did not start:\n{log.read_text()}")
        time.sleep(0.05)


def x_display() -> Display | None:
    if not os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return None
    try:
        display = Display()
    except error.DisplayError:
        return None
    return display if display.has_extension("XTEST") and display.has_extension("MIT-SCREEN-SAVER") else None


def bring_the_owner_back(pool: Pool, display: Display | None) -> None:
    if display is None:
        say("The desktop's owner is back. With no X display to watch, they run `harvester pause`.")
        pool.ask("desktop", "pause")
        return
    say("The desktop's owner is back, and presses Shift.")
    for kind in (X.KeyPress, X.KeyRelease):
        xtest.fake_input(display, kind, display.keysym_to_keycode(XK.XK_Shift_L))
    display.sync()


def run_example(pool: Pool, example: str, token: str, display: Display | None) -> Path:
    project = pool.root / "project"
    project.mkdir()
    shutil.copy(EXAMPLES / example, project)
    words = ["sh", example] if example.endswith(".sh") else [example]
    say(f"remote-run {' '.join(words)}")
    command = [BIN / "remote-run", *words]
    options = {"cwd": project, "env": pool.environment("admin"), "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **options) as run:
        for number, line in enumerate(run.stdout or (), 1):
            print(line, end="", flush=True)
            if number == 2:
                bring_the_owner_back(pool, display)
                pool.add_machine("spare", token, "--dedicated")
    if run.returncode:
        sys.exit(f"remote-run exited with {run.returncode}")
    return project / "primes.csv"


def main() -> None:
    display = x_display()
    with ExitStack() as stack:
        pool = Pool(stack)
        say("Starting a private pool." + (" Keep your hands off the keyboard and mouse." if display else ""))
        log = pool.start("admin", "coordinator", "--listen", "127.0.0.1:0")
        wait_for(lambda: "listening" in log.read_text(), log)
        token = pool.ask("admin", "invite", "--role", "agent").strip()
        watching = ("--sensors", "x11", "--idle-after", "5s", "--max-load", "1000")
        log = pool.add_machine("desktop", token, *(watching if display else ("--dedicated",)))

        # Where processes cannot be saved, as on macOS or without bubblewrap, a Python script still moves.
        example = "primes.py" if NO_PROCESS_METHOD in log.read_text() else "primes.sh"
        table = run_example(pool, example, token, display)

        say("harvester show last")
        print(pool.ask("admin", "show", "last"), end="")
        route = [
            attempt["machine"]
            for attempt in json.loads(pool.ask("admin", "show", "last", "--json"))["attempts"]
        ]
        rows = [tuple(map(int, line.split(","))) for line in table.read_text().splitlines()[1:]]
    if route[0] != "desktop" or route[-1] != "spare":
        sys.exit(f"The job did not move: it ran on {route}.")
    if len(rows) != 10 or not PRIMES_BELOW[example].items() <= set(rows):
        sys.exit(f"The result is wrong: {rows}")
    say("The job moved from desktop to spare, and primes.csv agrees with the published counts.")


if __name__ == "__main__":
    main()
