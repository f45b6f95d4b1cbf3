"""Changes its memory in seeded ways between checkpoints and moves, and checks all of it after each move."""

import ctypes
import mmap
import random
import sys

from asking import ask

PAGE = 4096
rng = random.Random(int(sys.argv[1]))


class Area:
    """Some memory, and the first byte that each of its pages should have."""

    def __init__(self):
        self.expected = bytearray(rng.randrange(600, 5000))
        self.memory = mmap.mmap(-1, len(self.expected) * PAGE, mmap.MAP_PRIVATE)
        if rng.random() < 0.3:
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.write(range(len(self.expected)))

    def write(self, pages):
        value = rng.randrange(1, 256)
        for page in pages:
            self.memory[page * PAGE] = self.expected[page] = value

    def change(self):
        count = len(self.expected)
        first, last = sorted(rng.sample(range(count), 2))
        match rng.randrange(6):
            case 0:
                self.write(rng.sample(range(count), count // 50))
            case 1:
                self.write(range(first, last))
            case 2:
                self.memory.madvise(mmap.MADV_DONTNEED, first * PAGE, (last - first) * PAGE)
                self.expected[first:last] = bytes(last - first)
            case 3:
                count = rng.randrange(600, 6000)
                self.memory.resize(count * PAGE)
                self.expected = self.expected[:count].ljust(count, b"\0")
            case 4:
                with open("/dev/zero", "rb", buffering=0) as zeros:  # Here it is the kernel that writes.
                    zeros.readinto((ctypes.c_char * 1).from_buffer(self.memory, first * PAGE))
                self.expected[first] = 0
            case 5:
                self.check()

    def check(self):
        assert self.memory[::PAGE] == self.expected


areas = [Area() for _ in range(4)]
for _ in range(int(sys.argv[2])):
    for what in [*rng.choices(["checkpoint", "round"], k=rng.randrange(1, 7)), "move"]:
        for _ in range(4):
            rng.choice(areas).change()
        if rng.random() < 0.2:
            areas[rng.randrange(4)] = Area()
        assert ask(what) == "done"
    for area in areas:
        area.check()
print("right")
