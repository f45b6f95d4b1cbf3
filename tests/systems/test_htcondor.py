"""Runs the same submit files through Debian's HTCondor and through Harvester, and compares what they do."""

import contextlib
import re
import shutil

import pytest

from harness.htcondor import HTCondor
from harness.lab import Lab
from harness.submit_files import ARGUMENTS, FILES
from harness.waiting import until
from harvester.batch_files.htcondor.quoting import split_arguments

pytestmark = pytest.mark.full

REPORT = """\
    #!/bin/sh
    printf '[%s]\\n' "$@"
    echo "A=$A B=$B FROM_LOGIN=$FROM_LOGIN $BATCH_SYSTEM $OMP_NUM_THREADS $JULIA_NUM_THREADS"
    [ "$_CONDOR_SCRATCH_DIR" = "$PWD" ] && [ "$TMPDIR" = "$PWD" ] && echo "in its scratch folder"
    find . -type f ! -name '.*' ! -name '_condor_*' | sort
    cat
    echo "to stderr" >&2
    mkdir -p out/deep extra
    echo "$1" | tee "made-$1" out/deep/result extra/note >/dev/null
"""
DATA = {"report.sh": REPORT, "data/a.txt": "a\n", "data/sub/b.txt": "b\n", "more/c.txt": "c\n"}
HEAD = "executable = report.sh\nshould_transfer_files = YES\n"
TAIL = "output = out.$(Process)\nerror = err.$(Process)\nlog = job.log\n"
PROJECTS = {
    "a sweep": {
        "job.sub": f"""{HEAD}{TAIL}
            Universe = vanilla
            arguments = "$(name) '$(rest)' ""$INT(Process,%02d)"\""
            environment = "A='x y' B=$(Row)"
            getenv = FROM_*
            transfer_input_files = data, more/
            input = data/a.txt
            request_memory = 100 MB
            request_disk = 1MB
            +ProjectName = "Tutorial"
            queue name, rest from list.txt
        """,
        "list.txt": "one, 1 2\ntwo 3,4\n",
    },
    "folders and remaps": {
        "job.sub": f"""{HEAD}{TAIL}
            arguments = $(Process)
            environment = A=1 2;B=3
            initialdir = run$(Process)
            transfer_input_files = ../data/sub, own.txt
            transfer_output_files = made-$(Process), out/deep/result, extra/, out
            transfer_output_remaps = "made-$(Process) = ../all/$(Process).txt; result = renamed"
            queue 2
        """,
        "run0/own.txt": "0",
        "run1/own.txt": "1",
        "all/keep": "",
    },
    "preserved paths": {
        "job.sub": f"""{HEAD}{TAIL}
            arguments = x
            preserve_relative_paths = true
            transfer_input_files = data/sub/b.txt, more
            transfer_output_files = out/deep/result, extra/
            queue
        """,
    },
    "a shared file system": {
        "job.sub": f"""{TAIL}
            executable = /bin/sh
            arguments = "-c 'cat $(file) > more/$Fn(file).copy; exit $(Process)'"
            queue file matching files data/*.txt data/sub/*
        """,
    },
    "retries": {
        "job.sub": f"""{TAIL}
            executable = exit.sh
            should_transfer_files = YES
            max_retries = 1
            retry_until = 7
            queue arguments in 0 3 7
        """,
        "exit.sh": "#!/bin/sh\necho $1 > code-$1\nexit $1\n",
    },
    "its own checkpoints": {
        "job.sub": f"""{TAIL}
            executable = count.sh
            checkpoint_exit_code = 85
            transfer_checkpoint_files = count
            transfer_output_files = count
            should_transfer_files = YES
            queue
        """,
        "count.sh": """\
            #!/bin/sh
            echo step >> count; wc -l < count
            [ $(wc -l < count) = 3 ] || exit 85
        """,
    },
}


@pytest.fixture(scope="module")
def condor(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("condor"))) as lab, HTCondor(lab).running() as pool:
        yield pool


def test_the_arguments_that_the_reader_is_held_to_are_htcondors(condor):
    condor.write({name: content.encode() for name, content in FILES.items()})
    for text, expected in ARGUMENTS:
        ending = "" if re.search("(?im)^ *queue", text) else "\nqueue"
        condor.write({"job.sub": f"executable = x.sh\n{text}{ending}\n".encode()})
        condor.do("A=1 condor_submit -dry-run ads job.sub")
        jobs, arguments = [], None
        for ad in filter(str.strip, (condor.project / "ads").read_text().split("\n\n")):
            # An ad shows only what differs from the first.
            if found := re.search(r'(?m)^(Args|Arguments)="(.*)"$', ad):
                raw = found[2].replace('\\"', '"')
                is_old = found[1] == "Args"
                arguments = raw.split() if is_old else split_arguments('"' + raw.replace('"', '""') + '"')
            jobs.append(arguments)
        assert jobs == expected, text


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "job.log")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def exit_codes_in(folder):
    """Returns each job's last exit code by the user logs."""
    text = "".join(log.read_text() for log in folder.rglob("job.log"))
    return dict(re.findall(r"(?m)^005 \(\d+\.(\d+)\.000\).*\n.*\(return value (\d+)\)", text))


@pytest.mark.parametrize("name", PROJECTS)
def test_a_project_gives_what_it_gives_under_htcondor(condor, pool, name):
    pool.write(DATA | PROJECTS[name])
    theirs, ours = (condor.project / f"{name} {side}" for side in ("theirs", "ours"))
    shutil.copytree(pool.project, theirs)
    condor.write({})
    wait = "for log in $(find . -name job.log); do condor_wait -wait 120 $log || exit; done"
    condor.do(f"cd '{theirs.name}' && FROM_LOGIN=yes condor_submit job.sub && {wait}")

    submit = pool.admin.harvester("submit", "job.sub", env={"FROM_LOGIN": "yes"})
    codes = exit_codes_in(theirs)
    submit.finish(next((int(codes[job]) for job in sorted(codes) if codes[job] != "0"), 0))
    assert files_in(pool.project) == files_in(theirs)
    assert codes and exit_codes_in(pool.project) == codes

    shutil.copytree(pool.project, ours)
    condor.write({})
    assert "All jobs done" in condor.do(f"cd '{ours.name}' && {wait}")


def test_condor_wait_waits_for_a_job_until_it_is_cancelled(condor, pool):
    pool.write({"job.sub": "executable = /bin/true\nlog = job.log\nhold = true\nqueue 2\n"})
    job = pool.admin.do("submit", "-d", "job.sub").strip()

    def wait():
        condor.write({"cancelled.log": pool.read("job.log")})
        return condor.run("condor_wait -status -wait 1 cancelled.log")

    before = wait()
    assert before.returncode == 1 and before.stdout.count("submitted") == 2
    pool.admin.do("cancel", job)
    until(lambda: pool.read("job.log").count("aborted") == 2, "both tasks to be aborted in the log")
    assert wait().returncode == 0
