"""`harvester verify` with the process method, on commands of any kind."""

import json
import socket
import subprocess

import pytest

from harness.verifying import Bench

LOOP = "for i in 1 2 3 4 5 6; do echo $i >> $TMPDIR/count; sleep 0.05; done; cat $TMPDIR/count | tee result"


def _verify(tmp_path, files, *arguments):
    (bench := Bench(tmp_path)).write(files)
    ran = bench.run("--json", "--moves", 2, *arguments)
    assert ran.stdout, ran.stderr
    found = json.loads(ran.stdout)
    assert ran.returncode == (found["verdict"] != "identical")
    return found


def test_a_shell_script_is_moved_by_default(tmp_path):
    found = _verify(tmp_path, {"job.sh": LOOP}, "sh", "job.sh")
    expected = {
        "verdict": "identical",
        "moves": 2,
        "reason": "",
        "stdout": "1\n2\n3\n4\n5\n6\n",
        "method": "process",
    }
    assert found == expected


def test_an_image_is_refused_with_another_way_to_try_a_move(tmp_path):
    ran = Bench(tmp_path).run("--image", "image.tar", "true")
    assert ran.returncode != 0 and "cannot take --image" in ran.stderr and "harvester migrate" in ran.stderr


@pytest.mark.full
def test_the_folder_method_suits_only_a_job_that_picks_up_from_its_files(tmp_path):
    resumes = "for i in 1 2 3 4 5 6; do [ -e $i ] || { sleep 0.1; touch $i; }; done; ls"
    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    found = _verify(tmp_path / "a", {"job.sh": resumes}, "--checkpoint", "folder", "sh", "job.sh")
    assert (found["verdict"], found["method"]) == ("identical", "folder")
    found = _verify(tmp_path / "b", {"job.sh": LOOP}, "--checkpoint", "folder", "sh", "job.sh")
    assert found["verdict"] == "different"


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "verdict"),
    [("sleep 0.3; exit 3", "failed"), ("date +%N", "unrepeatable"), ("missing", "failed")],
)
def test_a_job_that_fails_or_varies_by_itself_is_called_so(tmp_path, command, verdict):
    assert _verify(tmp_path, {}, "sh", "-c", command)["verdict"] == verdict


@pytest.mark.full
@pytest.mark.parametrize(
    ("keeps_state", "expected"), [(False, ("refused", None)), (True, ("identical", "state"))]
)
def test_a_connection_to_the_outside_refuses_unless_the_script_names_its_state(
    tmp_path, keeps_state, expected
):
    script = f"""
        import socket, sys, time, types, harvester
        link = socket.socket(socket.AF_UNIX)
        link.connect("\\0" + sys.argv[1])
        state = {"harvester.state" if keeps_state else "types.SimpleNamespace"}(step=0)
        while state.step < 100:
            time.sleep(0.02)
            state.step += 1
            harvester.safepoint()
        print(state.step)
    """
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"\0{tmp_path.name}")
        server.listen(50)
        found = _verify(tmp_path, {"job.py": script}, "job.py", tmp_path.name)
    assert (found["verdict"], found["method"]) == expected, found["reason"]
    assert keeps_state or "to a program outside the job" in found["reason"]


@pytest.mark.full
def test_a_thread_that_is_always_reading_the_clock_is_moved(tmp_path):
    source = """
        #include <stdio.h>
        #include <time.h>
        int main(void) {
            struct timespec last = {0}, now;
            for (long turn = 0; turn < 40000000; turn++, last = now) {
                clock_gettime(CLOCK_MONOTONIC, &now);
                if (now.tv_sec * 1000000000 + now.tv_nsec < last.tv_sec * 1000000000 + last.tv_nsec)
                    return 1;
            }
            puts("steady");
        }
    """
    (bench := Bench(tmp_path)).write({"main.c": source})
    subprocess.run(["cc", "-o", "main", "main.c"], cwd=bench.project, check=True)
    assert bench.run("--moves", 10, "./main").stdout == "identical after 10 moves\n"
