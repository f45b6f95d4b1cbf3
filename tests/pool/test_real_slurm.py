"""The same batch scripts under Debian's Slurm and under Harvester, which must leave the same files."""

import contextlib
import json
import os
import re
import shutil
import textwrap

import pytest

from harness.lab import BIN, Lab
from harness.real_slurm import WITH_LMOD, real_slurm
from harvester.batch_files.slurm.options import SBATCH_OPTIONS

pytestmark = pytest.mark.full

SUBMITTERS = {"SAMPLE": "two words", "BRACES": "{task} $HOME", "LINES": "a\nb"}
SHOW_VARIABLES = """
env | sort | grep -E '^(SLURM|ENVIRONMENT|SAMPLE|BRACES|OWN)' |
    grep -vE '^SLURM_(CONF|WORKING_CLUSTER|TOPOLOGY_.*|MEM_PER_CPU=100$)' |
    sed -E 's/^(SLURM.*(JOB_?ID|_PID|NODENAME|NODELIST|HOST|PARTITION))=.+/\\1 is set/'
"""
"""Slurm's own settings, and its default for memory, are left out."""
OPTIONS = (
    "",
    "-n 4 --mem=500",
    "-N 1-2 -c 2 --mem-per-cpu=1gb -t 0:30 --open-mode=append",
    "--ntasks-per-node 3 --mem=150000K --account=lab --job-name='two words'",
    "-n2 --tasks-per-node=3 --hint=nomultithread -m cyclic --ntasks-per-core=1",
    "--mincpus=3 --export=NONE",
    "-O -n 4 --export=SAMPLE,OWN=1=2",
    """--export=ALL,SAMPLE=new,OWN=\\"a,b\\" --signal=B:USR1@30 --nice --requeue --comment=note""",
    "--array=3-9:3%2 --output=%a.out",
    "--array=10,1,04 --output=%a.out",
)
CASES = {
    f"variables with {options or 'no options'}": {
        "job.sh": f"#!/bin/bash\n#SBATCH -o out\n#SBATCH {options}\n{SHOW_VARIABLES}"
    }
    for options in OPTIONS
} | {
    "a tutorial's job": {
        "job.sh": """\
            #!/bin/bash -l
            # Says hello.
            #SBATCH -J hello          # the name
            #SBATCH\t--time=0-00:05
            #SBATCH -p short
            #SBATCH --mail-type=ALL --mail-user=someone@example.org
            ##SBATCH --gres=gpu:1

            printf '[%s]' "$@" "$LINES" "$SLURM_JOB_NAME"
            #SBATCH --output=ignored
            echo warning >&2
            cd "$SLURM_SUBMIT_DIR"
            srun python3 fit.py >results.txt
            exit 3
        """,
        "fit.py": "import os\nprint(sum(range(100)), os.environ['SLURM_PROCID'])\n",
    },
    "an array with patterns and inputs": {
        "job.sh": """\
            #!/bin/sh
            #SBATCH --array=1-2 -J sum
            #SBATCH --chdir=work -i data/%a.txt
            #SBATCH -o logs/%x_%A_%3a.out -e logs/%u.%a.%n.%t.%s%%.err
            awk '{ total += $1 } END { print total }'
            echo "$BRACES" "$1" >"task$SLURM_ARRAY_TASK_ID"
            basename "$PWD" >&2
            exit $((SLURM_ARRAY_TASK_ID - 1))
        """,
        "work/data/1.txt": "1\n2\n",
        "work/data/2.txt": "30\n",
        "work/logs/keep": "",
    },
    "Python, adding to a log": {
        "job.sh": """\
            #!/usr/bin/env python3
            #SBATCH --open-mode=append -o all.log
            import os, sys
            print(sys.argv[1:], os.environ["SAMPLE"], repr(sys.stdin.read()))
            os.remove("old")
        """,
        "all.log": "before\n",
        "old": "",
    },
    "a log that is replaced, and one that is dropped": {
        "job.sh": "#!/bin/bash -e\n#SBATCH -o /dev/null -e err\necho out\necho err >&2\nfalse\necho on >&2\n",
        "err": "a longer text from before\n",
    },
}
ARGUMENTS = ("a b", "", "--time=9", "{task}")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with real_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_pool(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("pool"))) as lab:
        lab.coordinator()
        lab.server("a", "--cpus", "4")
        yield lab


def start_afresh(lab, files):
    shutil.rmtree(lab.project)
    lab.project.mkdir()
    lab.write(files)


def files_in(folder, number):
    """The job's number is taken out of the names."""
    return {
        re.sub(rf"(?<=[-_]){number}(?=[._])", "N", str(path.relative_to(folder))): path.read_text()
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("case", CASES)
def test_a_script_leaves_the_same_files_and_exit_code(slurm, shared_pool, case):
    lab = shared_pool
    start_afresh(lab, CASES[case])
    number = slurm.submit("job.sh", *ARGUMENTS, cwd=lab.project, env=os.environ | SUBMITTERS)
    expected = slurm.wait(number), files_in(lab.project, number)
    assert expected[1] != {name: textwrap.dedent(text) for name, text in CASES[case].items()}

    start_afresh(lab, CASES[case])
    command = lab.admin.harvester("submit", "job.sh", *ARGUMENTS, env=SUBMITTERS)
    assert (command.code, files_in(lab.project, lab.job().number)) == expected, command.err


def test_every_option_of_the_real_sbatch_is_known(slurm):
    listed = re.findall(r"^ +(?:-(\w),? +)?--([a-z-]+)", slurm.run("sbatch", "--help").stdout, re.MULTILINE)
    letters = {option.name: option.letter for option in SBATCH_OPTIONS}
    assert len(listed) > 80
    assert [name for letter, name in listed if name not in letters or letter not in ("", letters[name])] == []


def test_modules_come_from_the_admin_and_from_a_machines_lmod(bare_lab):
    lab = bare_lab
    software = lab.shared_folder()
    for name in ("solver", "mesher"):
        (software / name).mkdir()
        (software / name / name).write_text(f"#!/bin/sh\necho {name}\n")
        (software / name / name).chmod(0o755)
    (software / "mesher" / "1.lua").write_text(f'prepend_path("PATH", "{software}/mesher")')
    lab.admin.folder.path.mkdir(parents=True, exist_ok=True)
    (lab.admin.folder.path / "config.toml").write_text(
        f'[modules.solver]\nprepend.PATH = "{software}/solver"\n'
    )
    lab.coordinator()
    lab.server("a", "--share", software, program=(*WITH_LMOD, BIN / "harvester"))
    script = f"""\
        #!/bin/bash -l
        #SBATCH -o out -e err
        set -e
        source /etc/profile.d/modules.sh
        module purge
        module use {software}
        module load solver/3 mesher gcc/12 cuda
        solver
        srun bash -c 'module unload solver; mesher; command -v solver || echo gone'
    """
    lab.write({"job.sh": script})
    command = lab.admin.harvester("submit", "job.sh", env={"TOKEN": "s3cret"}).finish()
    assert lab.read("out") == "solver\nmesher\ngone\n"
    assert (command.err + lab.read("err")).count("loaded") == 1 and "gcc/12" in lab.read("err")
    shown = lab.admin.do("show", "last", "--json") + lab.admin.do("jobs") + lab.transcript()
    assert "s3cret" not in shown


def test_a_script_finds_the_pools_queues_licences_and_machines(bare_lab):
    lab = bare_lab
    lab.admin.folder.path.mkdir(parents=True, exist_ok=True)
    settings = '[queues.short]\nmax-time = "1h"\n[resources]\nmatlab = 2\n'
    (lab.admin.folder.path / "config.toml").write_text(settings)
    lab.coordinator(
        "--notify-allow", "mailto:*@lab.org", "--mail-server", "mailto://127.0.0.1:9?from=pool@lab.org"
    )
    lab.server("a")
    directives = "-p big,short -L matlab:2 -w a --mail-type=END --mail-user=ada@lab.org --mem=900T"
    lab.write({"job.sh": f"#!/bin/sh\n#SBATCH {directives}\n"})
    preview = json.loads(lab.admin.do("submit", "--dry-run", "--json", "job.sh"))
    (job,) = preview["jobs"]
    assert (job["queue"], job["resources"], job["notify"]) == (
        "short",
        [["matlab", 2]],
        ["mailto:ada@lab.org"],
    )
    assert (job["require"], preview["notices"]) == ("(name == 'a')", [])
    assert "stays queued" in lab.admin.harvester("submit", "-d", "job.sh").finish().err
    assert lab.job().queue == "short"
