"""Tab, in a real bash on a terminal."""

import os
import pty
import select

import pytest

from harness.waiting import until


@pytest.mark.full
def test_bash_completes_commands_options_jobs_machines_and_files(lab):
    lab.server("desk-one")
    lab.write({"train_model.py": ""})
    job = lab.admin.submit("true")
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    lab.admin.start(
        "bash", "--norc", "-i", env={"TERM": "dumb", "HISTFILE": ""}, start_new_session=True, **streams
    )
    seen = bytearray()

    def expect(keys, text):
        seen.clear()
        os.write(screen, keys.encode())

        def is_shown():
            if select.select([screen], [], [], 0)[0]:
                seen.extend(os.read(screen, 1 << 16))
            return text.encode() in seen

        until(is_shown, text)

    expect('eval "$(harvester completion bash)"; echo loaded $?\n', "loaded 0")
    expect(f"harvester canc\tlast {job[:3]}\t\n", f"job {job} is ")
    expect("harvester drain de\t\n", "desk-one is draining")
    expect(
        "remote-run --checkpoint fol\t--on d\t--repl\t1 tra\t",
        "folder --on desk-one --replicas 1 train_model.py",
    )
    os.close(screen)
    os.close(terminal)
