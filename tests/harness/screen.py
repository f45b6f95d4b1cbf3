"""An X server with a keyboard and a mouse to press."""

import itertools
import os
import subprocess

from Xlib import X
from Xlib.display import Display
from Xlib.ext import xtest

_SHIFT = 50
_numbers = itertools.count()


class Screen:
    def __init__(self, size="64x64x8"):
        # Xvfb would take the lowest free number, where an agent may still look for a dead server.
        number = 1000 + os.getpid() % 400 * 100 + next(_numbers) % 100
        reader, writer = os.pipe()
        self.server = subprocess.Popen(
            [
                "Xvfb",
                f":{number}",
                "-displayfd",
                str(writer),
                "-nolisten",
                "tcp",
                "-noreset",
                "-screen",
                "0",
                size,
            ],
            pass_fds=[writer],
            stderr=subprocess.DEVNULL,
        )
        os.close(writer)
        with open(reader) as announced:
            self.name = f":{int(announced.readline())}"
        self.display = Display(self.name)
        self._x = 0

    def press_key(self):
        xtest.fake_input(self.display, X.KeyPress, _SHIFT)
        xtest.fake_input(self.display, X.KeyRelease, _SHIFT)
        self.display.sync()

    def move_mouse(self):
        self._x = (self._x + 7) % 60
        xtest.fake_input(self.display, X.MotionNotify, x=self._x, y=5)
        self.display.sync()

    def close(self):
        self.server.terminate()
        self.server.wait()
