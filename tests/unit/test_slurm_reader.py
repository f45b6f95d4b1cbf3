"""The reader of Slurm scripts. `tests/pool/test_real_slurm.py` checks these meanings against Slurm itself."""

import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.slurm_scripts import FOLDER, NOW, NUMBER, SAMPLES, plan_of, plan_with
from harvester.batch_files.plan import Refused
from harvester.batch_files.slurm.context import Pool
from harvester.batch_files.slurm.options import SBATCH_OPTIONS, Takes, Treatment
from harvester.batch_files.slurm.resources import check_fits, read_resources
from harvester.batch_files.slurm.script import read_script
from harvester.batch_files.slurm.settings import Settings
from harvester.client.batch_jobs.reading import BatchFile
from harvester.jobs import requirement
from harvester.jobs.arrays import Labels
from harvester.model import Condition, Milestone, Signal, SignalTarget, TimeWarning

MIB = 1 << 20


def variables_of(plan, task=0):
    return plan.request.env | plan.tasks[task].variables


@pytest.mark.parametrize(
    "directive",
    [
        "--job-name=a#b",
        "--job-name a",
        "-J a",
        "-Ja",
        "--job=a",
        "\t-J\t'a'  # it's",
        '-J b -HJ "a"',
        "-J \\a",
    ],
)
def test_each_form_of_an_option_is_read(directive):
    assert plan_with(directive).request.name == "a"


def test_the_command_line_overrides_variables_which_override_the_script():
    variables = {"SBATCH_JOB_NAME": "variable", "SBATCH_TIMELIMIT": "2", "SBATCH_MEM_PER_CPU": "100"}
    request = plan_with("-J a -t 1 -c 2 --mem=1G", "-c 3", words="-J line", variables=variables).request
    assert (request.name, request.time_s, request.cpus, request.memory_bytes) == ("line", 120, 3, 300 * MIB)


def test_directives_end_at_the_first_command_and_the_user_is_told():
    plan = plan_of("#!/bin/sh\n\n # note\n##SBATCH -c 9\n#SBATCH -c 2\n #SBATCH -c 3\ntrue\n#SBATCH -c 4\n")
    assert plan.request.cpus == 2
    (notice,) = plan.notices
    assert notice.startswith("job.sh, line 6: this #SBATCH is only a comment, and so are 1 more")


@pytest.mark.parametrize("line", ["sbatch next.sh", "id=$(sbatch next.sh)", "test -e done || sbatch $0"])
def test_the_user_is_told_at_submission_that_a_job_cannot_submit_another(line):
    (notice,) = plan_of(f"#!/bin/sh\n# Run: cd x; sbatch job.sh\necho use sbatch here\n{line}\n").notices
    assert notice.startswith("job.sh, line 4: sbatch fails inside a job")


@pytest.mark.parametrize(
    ("directive", "refusal"),
    [
        ("-n 4", "line 2: --ntasks=4: no machine has 4 cpus"),
        ("-n 1 -c 8", "--cpus-per-task=8: no machine has 8 cpus"),
        ("-c 2 --mem-per-cpu=3G", "--mem-per-cpu=3G: no machine has 6 GiB of memory"),
        ("--gres=gpu:1", "--gres=gpu:1: no machine has 1 GPU"),
    ],
)
def test_a_job_that_is_too_large_for_every_machine_is_refused_by_its_line(directive, refusal):
    def check(*machines):
        settings = Settings(read_script(f"#!/bin/sh\n#SBATCH {directive}\n".encode(), "job.sh").settings)
        check_fits(settings, read_resources(settings), machines)

    small = SimpleNamespace(cpus=2, memory_bytes=4 << 30, gpus=0)
    with pytest.raises(Refused, match=refusal):
        check(small)
    check(small, SimpleNamespace(cpus=8, memory_bytes=6 << 30, gpus=1))
    check()


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_a_script_saved_on_another_system_gives_the_same_plan(line_end):
    for sample in SAMPLES:
        assert plan_of(b"\xef\xbb\xbf" + sample.replace(b"\n", line_end)) == plan_of(sample)


def test_a_script_runs_under_its_first_line_with_its_arguments():
    plan = plan_of(b"#! /usr/bin/env -S python3 -u \n# caf\xe9\n", "sub/fit.py 'a b' -c")
    assert plan.tasks[0].command[-5:] == (
        "/usr/bin/env",
        "-S python3 -u",
        f"{FOLDER}/sub/fit.py",
        "a b",
        "-c",
    )
    assert plan.rewritten[FOLDER / "sub/fit.py"].endswith(b"caf\xe9\n")
    assert (plan.request.name, plan.request.cpus) == ("fit.py", 1)


def test_wrap_makes_a_script():
    plan = plan_of(None, "--wrap 'echo a; echo b'")
    (script,) = plan.rewritten.values()
    assert plan.request.name == "wrap" and script.endswith(b"\necho a; echo b\n")
    with pytest.raises(Refused, match="cannot go with a script"):
        plan_of("#!/bin/sh\n", "--wrap ls job.sh")


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("1:30", 2), ("1:30:00", 90), ("1-2", 1560), ("1-2:03", 1563), ("0-0:0:1", 1), ("0", 0)],
)
def test_times(text, minutes):
    assert plan_with(f"-t {text}").request.time_s == (60 * minutes or None)


@pytest.mark.parametrize(
    ("directive", "cpus", "mebibytes", "gpus"),
    [
        ("--mem=500", 1, 500, 0),
        ("--mem=2gb -N 1-4", 1, 2048, 0),
        ("--mem=0", 1, 0, 0),
        ("--mem=1", 1, 64, 0),
        ("-n 3 -c 2 --mem-per-cpu=1G", 6, 6144, 0),
        ("--tasks-per-node=4", 4, 0, 0),
        ("-n 4 -O", 1, 0, 0),
        ("-N 2 -n 1", 1, 0, 0),
        ("--gres=gpu", 1, 0, 1),
        ("--gres=gpu:1080ti:2,gpu:v100,tmp:9G --cpus-per-gpu=2 --mem-per-gpu=100", 6, 300, 3),
        ("--gres=gpu:0", 1, 0, 0),
        ("-G a100:2 --ntasks-per-gpu=2", 4, 0, 2),
        ("-n 2 --gpus-per-task=2", 2, 0, 4),
        ("-n 2 --tres-per-task=cpu=3,gres/gpu=1", 6, 0, 2),
    ],
)
def test_resources(directive, cpus, mebibytes, gpus):
    request = plan_with(directive).request
    assert (request.nodes, request.cpus, request.memory_bytes, request.gpus) == (
        1,
        cpus,
        mebibytes * MIB,
        gpus,
    )


def test_each_task_of_an_array_has_its_own_number_variables_and_logs():
    plan = plan_with("-a 20,3-9:3,6%2 -J fit -e %x/%u_%j_%3a%%.err")
    labels = Labels(plan.request.sweep)
    assert [labels.of(item) for item in range(plan.request.sweep.size)] == [3, 6, 9, 20]
    assert plan.request.at_once == 2
    assert (plan.tasks[1].stdout, plan.tasks[1].stderr) == (
        f"{FOLDER}/slurm-70_6.out",
        f"{FOLDER}/fit/ada_72_006%.err",
    )
    variables = variables_of(plan, 1)
    names = ("JOB_ID", "TASK_ID", "TASK_COUNT", "TASK_MIN", "TASK_MAX", "TASK_STEP")
    assert [variables[f"SLURM_ARRAY_{name}"] for name in names] == ["70", "6", "4", "3", "20", "3"]
    assert variables["SLURM_JOB_ID"] == "72"


def test_streams_are_found_from_the_working_folder():
    plan = plan_with("-D ../other -i in -o /dev/null -e 'a\\\\%j' --open-mode=append")
    (task,) = plan.tasks
    other = FOLDER.parent / "other"
    assert (plan.folder, task.folder, task.appends) == (other, str(other), True)
    assert (task.stdin, task.stdout, task.stderr) == (f"{other}/in", "", f"{other}/a%j")
    assert plan_with("-D sub").folder == FOLDER
    assert plan_with().tasks[0].stderr == f"{FOLDER}/slurm-{NUMBER}.out"


def test_dependencies():
    pool = Pool(namesakes=["ab12"])
    assert plan_with("-d afterok:1:2_3,after:4+5,6,singleton", pool=pool).request.conditions == (
        Condition("1"),
        Condition("2", task=3),
        Condition("4", Milestone.STARTED, delay_s=300),
        Condition("6", Milestone.ENDED),
        Condition("ab12", Milestone.ENDED),
    )
    assert plan_with("-d afternotok:1?afterany:2").request.any_condition


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("now+90", "2030-06-15 13:01:30"),
        ("now+2hours", "2030-06-15 15:00"),
        ("16:00", "2030-06-15 16:00"),
        ("noon", "2030-06-16 12:00"),
        ("4:30PM", "2030-06-15 16:30"),
        ("tomorrow", "2030-06-16"),
        ("01/20", "2031-01-20"),
        ("070130", "2030-07-01"),
        ("2030-07-01T08:15", "2030-07-01 08:15"),
        ("2010-01-20", NOW.isoformat()),
    ],
)
def test_start_times(text, moment):
    assert plan_with(f"--begin={text}").request.not_before == datetime.fromisoformat(moment).timestamp()


def test_signals_holds_and_priorities():
    request = plan_with("--signal=B:10@90 --hold --nice").request
    assert request.time_warning == TimeWarning(Signal("SIGUSR1", SignalTarget.MAIN), 90)
    assert (request.held, request.priority) == (True, -100)
    request = plan_with("--signal=SIGTERM --nice=-99999").request
    assert request.time_warning == TimeWarning(Signal("SIGTERM", SignalTarget.STEPS), 60)
    assert request.priority == 1000


SITE = ("-p big,short", "-L matlab@db:2", "-w n[08-10]", "-x n09", "--mail-type=END --mail-user=a@b.org")


def test_what_the_pool_has_of_a_sites_names_is_used():
    pool = Pool(queues=["short"], resources=["matlab"], machines=["n09", "n10", "n11"], allows_mail=True)
    plan = plan_with(*SITE, "-C network", pool=pool)
    request = plan.request
    assert (request.queue, request.resources, request.notify) == (
        "short",
        (("matlab", 2),),
        ("mailto:a@b.org",),
    )
    assert request.require == "(name == 'n09' or name == 'n10') and (name != 'n09')"
    requirement.parse(request.require)
    assert request.network and not plan.notices


def test_each_name_that_the_pool_lacks_gets_one_notice():
    plan = plan_with(*SITE, "-C skylake", "-A a -A b")
    request = plan.request
    assert (request.queue, request.resources, request.notify, request.require) == ("default", (), (), None)
    assert sorted(int(re.match(r"job.sh, line (\d)", each)[1]) for each in plan.notices) == [*range(2, 9)]


OWN = {
    "A": "1",
    "B": "2",
    "SLURM_X": "3",
    "PATH": "/p",
    "DISPLAY": ":0",
    "HARVESTER_HOME": "/h",
    "C": "\udcff",
}


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("ALL", {"A": "1", "B": "2", "SLURM_X": "3"}),
        ("NONE", {"SLURM_X": "3"}),
        ("A,PATH,UNSET", {"A": "1", "SLURM_X": "3"}),
        ("ALL,A=x=y,PATH=/q", {"A": "x=y", "B": "2", "SLURM_X": "3", "PATH": "/q"}),
    ],
)
def test_exported_variables(listed, expected):
    variables = variables_of(plan_with(f"--export={listed}", variables=OWN))
    assert {name: value for name, value in variables.items() if name in OWN} == expected


SECRETS = {
    "AWS_SECRET_ACCESS_KEY": "wJalrXUtnFEMI",
    "DATABASE_URL": "postgresql://ada:hunter2@db/lab",
    "SLURM_JWT": "eyJhbGciOiJIUzI1NiJ9.e30",
}
NO_SECRETS = {
    "PASS": "2",
    "DATASET_KEY": "cifar100",
    "EOS_TOKEN": "<|endoftext|>",
    "MAX_TOKEN": "1000000",
    "TOKEN_FILE": "/run/token",
}


@pytest.mark.parametrize(
    ("lines", "sent", "told"),
    [
        ("true", [], "AWS_SECRET_ACCESS_KEY, DATABASE_URL"),
        ('psql "${DATABASE_URL}" $MY_SLURM_JWT', ["DATABASE_URL"], "AWS_SECRET_ACCESS_KEY"),
        ("#SBATCH --export=NONE", [], "SLURM_JWT"),
        ("#SBATCH --export=DATABASE_URL,SLURM_JWT", ["DATABASE_URL", "SLURM_JWT"], None),
        ("#SBATCH --export=ALL,A=1", list(SECRETS), "line 2: --export sends AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_a_secret_travels_only_if_it_is_asked_for(lines, sent, told):
    plan = plan_of(f"#!/bin/sh\n{lines}\n", variables=SECRETS)
    assert [name for name in SECRETS if name in variables_of(plan)] == sent
    assert [told in notice for notice in plan.notices] == ([True] if told else [])
    assert not any(value in notice for value in SECRETS.values() for notice in plan.notices)


def test_a_parameter_that_is_only_named_like_a_secret_travels():
    plan = plan_of("#!/bin/sh\ntrue\n", variables=NO_SECRETS)
    assert NO_SECRETS.items() <= variables_of(plan).items() and not plan.notices


def test_a_file_of_variables(tmp_path):
    (tmp_path / "variables").write_bytes(b"A=a,\nb\0")
    variables = variables_of(plan_with(f"--export-file={tmp_path}/variables", variables=OWN))
    assert variables["A"] == "a,\nb" and "B" not in variables


@pytest.mark.parametrize(
    "directive", ["--export=NONE,A=secret", "--export=A=1, B=secret", "--exprot=A=secret"]
)
def test_a_refusal_shows_no_exported_value(directive):
    with pytest.raises(Refused) as refusal:
        plan_with(directive)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("directive", "cure"),
    [
        ("--tim=4", "write --time or --time-min"),
        ("--partiton=a", "did you mean --partition"),
        ("-z", "no option -z"),
        ("--hold=yes", "takes no value"),
        ("--mem", "needs a value"),
        ("-J two words", "in quotes"),
        ("-J 'open", "never closed"),
        ("hetjob", "a job of its own"),
        ("--mem=1.5G", "1500M"),
        ("--mem=1G --mem-per-cpu=1G", "keep one of them"),
        ("-t 1h", "1:30:00"),
        ("-n 0", "from 1 to"),
        ("-c $CPUS", "not a whole number"),
        ("-a 0-4000000000", "at most 100,000 tasks"),
        ("-a 5-1", "goes upwards"),
        ("-a 1-$N", "not indices"),
        ("-d afterok:", "not a job's number"),
        ("-d afterok:1,afterok:2?afterok:3", "either commas"),
        ("--gpus=-1", "not a number of GPUs"),
        ("--signal=STOP", "USR1@60"),
        ("--begin=25:00", "no such day or hour"),
        ("-w n[1-999999][1-999999]", "name fewer"),
        ("--container=/bundle", "--image"),
        ("--mail-type=sometimes", "END, FAIL"),
    ],
)
def test_a_refusal_has_its_line_and_a_cure(directive, cure):
    with pytest.raises(Refused, match=f"^job.sh, line 3: .*{re.escape(cure)}"):
        plan_with("-J a", directive)


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("echo\n", "line 1: a batch script must start with #!"),
        ("#!/bin/sh\n".encode("utf-16"), "saved as UTF-8"),
        ("#!/bin/sh\n#PBS -l walltime=1:00:00\n", "line 2: .*--ignore-pbs"),
        ("#!/bin/sh\n#DW jobdw capacity=1GB\n", "line 2: .*burst buffers"),
    ],
)
def test_another_kind_of_file_is_refused(script, problem):
    with pytest.raises(Refused, match=problem):
        plan_of(script)


def test_harvester_submit_does_not_run_a_script_that_asks_only_for_a_test(tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --test-only\n")
    with pytest.raises(Refused, match=r"line 2: --test-only: .*--dry-run"):
        BatchFile(str(tmp_path / "job.sh"), ()).plans()


def test_lines_for_pbs_can_be_ignored():
    assert plan_of("#!/bin/sh\n#PBS -N other\n#SBATCH --ignore-pbs\n").request.name == "job.sh"


@pytest.mark.parametrize("treatment", Treatment)
def test_the_manual_lists_every_option_under_its_treatment(treatment):
    manual = (Path(__file__).parents[2] / "docs/slurm.md").read_text()
    section = manual.partition(f"### {treatment.value.capitalize()}\n")[2].partition("\n##")[0]
    first_column = " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
    names = {option.name for option in SBATCH_OPTIONS if option.treatment is treatment}
    assert set(re.findall("`--([a-z-]+)`", first_column)) == names


def test_each_option_that_is_passed_over_gets_one_notice():
    for option in SBATCH_OPTIONS:
        if option.treatment is Treatment.PASSED_OVER:
            written = f"--{option.name}" + ("=1" if option.takes is Takes.VALUE else "")
            assert plan_with(written).notices == (
                f"job.sh, line 2: {written} is passed over: {option.reason}",
            )
