"""Checkpoints of memory add only what has changed, and a moved job takes no more memory than before."""

import pytest

from harness.moving_processes import asking_program, run_asking


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 12))])
def test_memory_that_changes_in_any_way_between_checkpoints_is_right_after_a_move(tmp_path, seed):
    assert run_asking(tmp_path, "changing_memory.py", seed, 4 if seed else 2) == "right\n"


@pytest.mark.parametrize("advice", ["MADV_NOHUGEPAGE", pytest.param("MADV_HUGEPAGE", marks=pytest.mark.full)])
def test_scattered_changes_cost_only_their_pages_and_the_image_does_not_grow_for_ever(tmp_path, advice):
    script = f"""
        import mmap, random
        memory = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
        memory.madvise(mmap.{advice})
        for _ in range(64):
            memory.write(os.urandom(1 << 20))
        for share in [0.01, 0.01, *6 * [0.2]]:
            ask("checkpoint")
            for page in random.sample(range(16384), int(16384 * share)):
                memory[page * 4096] ^= 1
        before = hash(memory[:])
        print(ask("move"), hash(memory[:]) == before)
    """
    runner, observer = asking_program(tmp_path, script)
    assert observer.run(runner) == "done True\n"
    first, second, *_ = observer.stats
    assert first.new_bytes > 64 << 20 and second.new_bytes < 0.05 * first.size_bytes
    assert max(stats.size_bytes for stats in observer.stats) < 1.8 * first.size_bytes


@pytest.mark.full
def test_pages_that_are_written_while_they_are_sent_are_sent_again(tmp_path):
    script = """
        import mmap, threading
        memory = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
        memory.write(b"\\1" * len(memory))
        def sweep():
            for value in range(2, 256):
                for page in range(0, len(memory), 4 * 4096):
                    assert memory[page] == value - 1
                    memory[page] = value
                time.sleep(0.01)
            print("right")
        (thread := threading.Thread(target=sweep)).start()
        print(ask("checkpoint"), ask("round"), ask("move"))
        thread.join()
    """
    assert sorted(run_asking(tmp_path, script).splitlines()) == ["done done done", "right"]


def test_forked_workers_go_on_sharing_their_parents_memory(tmp_path):
    script = """
        import mmap
        def private_mib():
            with open("/proc/self/smaps_rollup") as lines:
                return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) >> 10
        memory = mmap.mmap(-1, 32 << 20, mmap.MAP_PRIVATE)
        memory.write(b"p" * len(memory))
        memory.madvise(mmap.MADV_DONTNEED, 8192, 4096)
        gate, opener = os.pipe()
        gate_back, opener_back = os.pipe()
        def work():
            memory[0] = ord("c")
            os.read(gate, 1)
            print(private_mib() < 16)
            os.write(opener_back, b"x")
            os.read(gate, 1)
            print(memory[0:16384:4096], private_mib() < 16)
        worker = fork(work)
        memory[4096] = memory[8192] = ord("n")
        ask("checkpoint")
        os.write(opener, b"x")
        os.read(gate_back, 1)
        ask()
        os.write(opener, b"x")
        exit_code_of(worker)
        print(memory[0:16384:4096])
    """
    assert run_asking(tmp_path, script) == "True\nb'cp\\x00p' True\nb'pnnp'\n"


@pytest.mark.full
def test_huge_pages_outlast_a_checkpoint_and_a_move(tmp_path):
    script = """
        import mmap, threading
        def huge_mib():
            with open("/proc/self/smaps_rollup") as lines:
                return next(int(line.split()[1]) for line in lines if line.startswith("AnonHugePages")) >> 10
        memory = mmap.mmap(-1, 128 << 20, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        for _ in range(128):
            memory.write(os.urandom(1 << 20))
        def scribble():
            while True:
                for page in range(0, len(memory), 1 << 20):
                    memory[page] ^= 1
                time.sleep(0.001)
        threading.Thread(target=scribble, daemon=True).start()
        sizes = [huge_mib()]
        for what in ("checkpoint", "checkpoint", "move"):
            ask(what)
            sizes.append(huge_mib())
        print(min(sizes) >= 100 or sizes)
    """
    assert run_asking(tmp_path, script) == "True\n"
