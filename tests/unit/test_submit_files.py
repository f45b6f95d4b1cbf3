"""What the reader makes of submit files. A test of real HTCondor checks `ARGUMENTS` too."""

import re
from pathlib import Path

import pytest

from harness.submit_files import ARGUMENTS, FILES
from harvester.batch_files.htcondor.reader import read_submit_file
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.batch_files.htcondor.user_log import UserLogs
from harvester.batch_files.plan import Refused
from harvester.jobs import requirement
from harvester.model import MachineInfo
from harvester.protocol.messages import Offer


def offer(url):
    return Offer([], ["MATLAB"], ["desk"], {}, has_lmod=False, may_notify=url == "mailto:ada@lab.org")


@pytest.fixture
def read(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    def read(text, encode=str.encode, **options):
        ending = "" if re.search("(?im)^ *queue", text) else "\nqueue"
        (tmp_path / "job.sub").write_bytes(encode(f"executable = x.sh\n{text}{ending}\n"))
        variables = {"A": "1", "HOME": "/home/ada", "LAB_X": "x", "LAB_KEY": "k"}
        submitter = Submitter(tmp_path, variables, ask_pool=offer)
        return read_submit_file(Path("job.sub"), submitter, 1, **options)

    return read


def arguments_of(plans):
    return [list(task.command[1:]) for plan in plans for task in plan.tasks]


@pytest.mark.parametrize(("text", "expected"), ARGUMENTS)
def test_each_task_gets_its_arguments(read, text, expected):
    assert arguments_of(read(text)) == expected


def test_a_file_from_windows_reads_the_same(read):
    def as_on_windows(text):
        return text.replace("\n", "\r\n").replace(" = ", "\t=\t").encode("utf-8-sig")

    for text, expected in ARGUMENTS:
        assert arguments_of(read(text, as_on_windows)) == expected


def test_macros_from_outside_come_before_or_after_the_files_own(read):
    plans = read(
        "a = own\nb = own\narguments = $(a) $(b) $(c)", macros=[("a", "1"), ("C", "3")], appended=[("b", "2")]
    )
    assert arguments_of(plans) == [["own", "2", "3"]]


def test_a_row_never_keeps_the_values_of_the_one_before(read):
    (plan,) = read("arguments = [$(a)][$(b)]\nqueue a, b from (\n1 2\n3\n)")
    assert arguments_of([plan]) == [["[1][2]"], ["[3][]"]]
    assert "item 2 of the list has an empty value" in plan.notices[0]


def test_a_space_before_a_comma_separates_as_in_htcondor_with_a_notice(read):
    (plan,) = read("arguments = [$(b)]\nqueue a, b from (1 ,2)")
    assert arguments_of([plan]) == [["[,2]"]] and "starts with a comma" in plan.notices[0]


@pytest.mark.parametrize(
    ("rows", "chosen", "expected", "notice"),
    [
        ("\ufeff1,2\r\n3,4\r\n\r\n", "", ["1/2", "3/4"], ""),
        ("\n# sizes\n1,2\n \n,\n3,4", "", ["1/2", "3/4"], "are skipped"),
        ("# a,b\n1,2\n3,4", "[1:]", ["1/2", "3/4"], ""),
        ("A,B\n1,2", "[1:]", ["1/2"], ""),
        ("A,B\n1,2", "", ["A/B", "1/2"], "looks like a header"),
        ("1,2,", "", ["1/2,"], "b holds a comma"),
        ("#ff0000,2", "", ["#ff0000/2"], "starts with #"),
    ],
)
def test_a_list_is_read_as_users_save_it(read, tmp_path, rows, chosen, expected, notice):
    (tmp_path / "list").write_bytes(rows.encode())
    (plan,) = read(f"arguments = $(a)/$(b)\nqueue a, b from {chosen} list")
    assert [word for (word,) in arguments_of([plan])] == expected
    assert [notice in each for each in plan.notices] == ([True] if notice else [])


def test_quotes_that_do_not_hold_a_value_together_get_a_notice(read):
    (plan,) = read('queue a, b from ("x y",2)')
    assert "split inside its quotes" in plan.notices[0]


def test_each_task_draws_its_own_random_number(read):
    drawn = {int(word) for (word,) in arguments_of(read("arguments = $RANDOM_INTEGER(0,8,4)\nqueue 200"))}
    assert drawn == {0, 4, 8}


def test_an_expression_in_double_dollars_knows_the_jobs_numbers(read):
    assert arguments_of(read("arguments = $$([$(Process) + 1]) $$([ProcId * 2])\nqueue 2")) == [
        ["1", "0"],
        ["2", "2"],
    ]


def test_tasks_that_ask_for_the_same_make_one_array(read):
    text = "arguments = $(Cluster).$(Process)\nrequest_cpus = $(n:1)\nlog = l\nqueue n in 1 2 1 2 1\nqueue 2"
    small, large = read(text, next_number=iter([8]).__next__)
    assert (small.request.number, small.request.cpus) == (1, 1)
    assert small.request.sweep.spans == ((0, 3, 2), (5, 2, 1))
    assert (large.request.number, large.request.cpus) == (8, 2)
    assert arguments_of([large]) == [["1.1"], ["1.3"]]
    assert UserLogs.decode(large.listener_data).submitted(1, 0).startswith(b"000 (001.003.000) ")


def test_another_executable_starts_another_cluster(read):
    plans = read("arguments = $(JobId)\nqueue\nexecutable = /bin/echo\nqueue", next_number=lambda: 5)
    assert arguments_of(plans) == [["1.0"], ["5.0"]]
    assert [plan.request.number for plan in plans] == [1, 5]


RETRY_ON_HOLD = (
    "on_exit_hold = (ExitBySignal == True) || (ExitCode != 0)\n"
    "periodic_release = (NumJobStarts < 5) && ((CurrentTime - EnteredCurrentStatus) > 600)"
)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("request_memory = 1.5 GB\nrequest_cpus = 1+1", {"memory_bytes": 1536 << 20, "cpus": 2}),
        ("RequestMemory = 1MB\n+RequestGPUs = 2", {"memory_bytes": 128 << 20, "gpus": 2}),
        ("request_memory = 20 MB", {"memory_bytes": 128 << 20, "may_exceed_memory": True}),
        ("request_cpus = 2\nrequest_memory = 256 * RequestCpus", {"memory_bytes": 512 << 20}),
        (
            "request_memory = ifThenElse(MemoryUsage =!= undefined, MemoryUsage, 1024)",
            {"memory_bytes": 1 << 30},
        ),
        ("max_retries = 3", {"retries": 3, "final_codes": ()}),
        ("max_retries = 3\nretry_until = 4\nsuccess_exit_code = 2", {"final_codes": (4,), "success_code": 2}),
        ("retry_until = ExitCode == 3 || ExitCode == 9", {"retries": 2, "final_codes": (3, 9)}),
        ("on_exit_remove = (ExitBySignal == False && ExitCode == 0) || NumJobStarts >= 3", {"retries": 2}),
        ("on_exit_remove = ExitCode =?= 0", {"retries": 1000}),
        ("on_exit_hold = ExitCode != 0", {"retries": 0}),
        (RETRY_ON_HOLD, {"retries": 4, "final_codes": ()}),
        ("periodic_remove = JobStatus == 2 && time() - EnteredCurrentStatus >= 2 * 3600", {"time_s": 7200}),
        ("periodic_remove = JobStatus == 5 && time() - EnteredCurrentStatus > 60", {"time_s": None}),
        ("allowed_execute_duration = 60\nallowed_job_duration = 90", {"time_s": 60}),
        ("checkpoint_exit_code = 85\ntransfer_checkpoint_files = state", {"restart_code": 85}),
        ('hold = True\npriority = 5000\nbatch_name = "a b"', {"held": True, "priority": 1000, "name": "a b"}),
        ("max_materialize = 3\nqueue 9", {"at_once": 3}),
        ("concurrency_limits = Matlab:2, db", {"resources": (("MATLAB", 2),)}),
        ("notification = Complete\nnotify_user = ada@lab.org", {"notify": ("mailto:ada@lab.org",)}),
        ("notification = Complete\nnotify_user = ada@elsewhere.org", {"notify": ()}),
        ('requirements = Machine == "node7.example.org"', {"require": None}),
        ("notify_user = ada@lab.org", {"notify": ()}),
        ("universe = docker\ndocker_image = python:3", {"image": "python:3"}),
        ('+SingularityImage = "docker://r-base"', {"image": "r-base"}),
    ],
)
def test_commands_become_the_request(read, text, fields):
    (plan,) = read(text)
    assert {name: getattr(plan.request, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("text", "is_met"),
    [
        ('(OpSys == "LINUX") && (Arch == "X86_64") && HasCHTCStaging', True),
        ('TARGET.OpSys == "WINDOWS" || Arch =?= "aarch64"', False),
        ("Memory >= 4 * 1024 && 2 <= Cpus", True),
        ("Memory > 4096", False),
        ('Machine == "Desk.lab.org"', True),
        ('!(Machine == "desk") && OpSysMajorVer == 9', False),
        ('Cpus > 1 && (OpSys == "WINDOWS" || regexp("x", Site))', True),
    ],
)
def test_requirements_choose_machines(read, text, is_met):
    (plan,) = read(f"requirements = {text}")
    machine = MachineInfo("desk", 2, 4 << 30, "linux", "x86_64", "3.11")
    assert requirement.is_met(plan.request.require, machine) is is_met


def test_variables_come_from_both_syntaxes_and_from_getenv(read):
    (old,) = read('should_transfer_files = YES\nenvironment = A=1 2; B="x"\ngetenv = LAB_*, !*KEY')
    assert old.tasks[0].variables == {"A": "1 2", "B": '"x"'}
    assert {"A", "LAB_X", "LAB_KEY"} & set(old.request.env) == {"LAB_X"}
    (new,) = read('should_transfer_files = YES\nenvironment = "A=\'1 2\' B=""x"" C="\ngetenv = True')
    assert new.tasks[0].variables == {"A": "1 2", "B": '"x"', "C": ""}
    assert {"A", "HOME"} & set(new.request.env) == {"A"}


@pytest.mark.parametrize(
    ("text", "has_scratch"),
    [
        ("", False),
        ("should_transfer_files = YES", True),
        ("should_transfer_files = IF_NEEDED\ntransfer_input_files = d/a.txt\narguments = a.txt", True),
        ("transfer_input_files = d/a.txt\narguments = d/a.txt", False),
        ('transfer_output_files = ""', True),
        ("universe = local\nshould_transfer_files = YES", False),
    ],
)
def test_a_file_shows_whether_it_was_written_for_a_shared_file_system(read, tmp_path, text, has_scratch):
    (plan,) = read(text)
    assert (plan.tasks[0].scratch is not None) is has_scratch
    assert plan.folder == (None if has_scratch else tmp_path)


@pytest.mark.parametrize(
    ("text", "is_held_back"), [("", False), ("success_exit_code = 0", True)], ids=["no code", "a code"]
)
def test_on_success_holds_outputs_back_only_with_a_success_code(read, text, is_held_back):
    (plan,) = read(f"when_to_transfer_output = ON_SUCCESS\n{text}")
    assert plan.tasks[0].scratch.only_on_success is is_held_back
    assert bool(plan.notices) is not is_held_back


@pytest.mark.parametrize(
    ("text", "runs_it", "command"),
    [
        ("docker_image = a", True, ("./x.sh", "-v", "1")),
        ("docker_image = a\ndocker_override_entrypoint = true", False, ("./x.sh", "-v", "1")),
        ("container_image = docker://a", False, ("./x.sh", "-v", "1")),
        ("container_image = docker://a\nexecutable =", True, ("-v", "1")),
    ],
)
def test_an_entrypoint_is_run_where_htcondor_would_run_it(read, text, runs_it, command):
    (plan,) = read(f"{text}\narguments = -v 1")
    assert (plan.request.runs_entrypoint, plan.tasks[0].command, plan.notices) == (runs_it, command, ())


def test_paths_start_from_initialdir_but_the_executable_does_not(read, tmp_path):
    (plan,) = read(
        f"initialdir = d\noutput = o\ntransfer_input_files = ../rows, sub, sub/, file://{tmp_path}/d/b%20c.txt\n"
        'transfer_output_remaps = "a\\;b = out/c; o = p"'
    )
    (task,) = plan.tasks
    inputs = [(str(Path(path).resolve().relative_to(tmp_path)), name) for path, name in task.scratch.inputs]
    assert inputs == [
        ("rows", "rows"),
        ("d/sub", "sub"),
        ("d/sub", ""),
        ("d/b c.txt", "b c.txt"),
        ("x.sh", "x.sh"),
    ]
    assert task.scratch.remaps[0] == ("a;b", f"{tmp_path}/d/out/c")
    assert (task.command, task.stdout) == (("./x.sh",), f"{tmp_path}/d/p")


def test_a_script_from_windows_is_sent_as_one_that_runs(read, tmp_path):
    (tmp_path / "x.sh").write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\necho\r\n")
    assert read("should_transfer_files = YES")[0].rewritten == {tmp_path / "x.sh": b"#!/bin/sh\necho\n"}


def test_each_line_that_is_passed_over_gets_one_notice(read):
    text = """request_memroy = 1GB
        +ProjectName = "$(project)"
        project = x
        request_disk = 1GB
        requirements = OSGVO_OS_STRING == "RHEL 9"
        stream_output = true
        queue 2
        queue
        output = late"""
    (plan,) = read(text)
    notices = dict(re.fullmatch(r"job.sub, line (\d+): (.*)", each).groups() for each in plan.notices)
    assert len(plan.notices) == 5 and set(notices) == {"2", "3", "5", "6", "10"}
    assert notices["2"].endswith("did you mean request_memory?")
    assert "OSGVO_OS_STRING" in notices["6"]


DOUBLING = "".join(f"m{n + 1} = $(m{n})$(m{n})\n" for n in range(35))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("hello world", 2, "NAME = VALUE"),
        ("queue 2 # two", 2, "no comment after it"),
        ("queue 100001", 2, "up to 100,000"),
        ("queue a from ls |", 2, "runs no command"),
        ("include : make.sh |", 2, "runs no command"),
        ("include : job.sub", 2, "includes itself"),
        ("queue a from nothing", 2, "cannot read 'nothing'"),
        ("queue a in (\n1", 2, "no end"),
        ("if true", 2, "add endif"),
        ("if 1 + 1 == 2\nendif", 2, "simple condition"),
        ("a = $(b)\nb = $(a)\narguments = $(a)", 4, "leads back to itself"),
        (f"m0 = ha\n{DOUBLING}arguments = $(m35)", 38, "too much text"),
        ('arguments = a "b c"', 2, "bare double quote"),
        ('arguments = "a \'b"', 2, "not closed"),
        ("arguments = $$(OpSys)", 2, "depends on the machine"),
        ("arguments = $INT(nothing)", 2, "does not give a number"),
        ("request_memory = 2 GB # more", 2, "not a size"),
        ("request_cpus = 1 / 0", 2, "has no value"),
        ("universe = parallel", 2, "--nodes"),
        ("container_image = osdf:///x.sif", 2, "docker://NAME"),
        ('+SingularityImage = "/cvmfs/singularity.opensciencegrid.org/a/b:1"', 2, "docker://a/b:1"),
        ("transfer_input_files = rows, https://example.org/x", 2, "download"),
        ("transfer_input_files = rows inc", 2, "commas separate"),
        ("transfer_output_files = ../x", 2, "outside"),
        ("should_transfer_files = NO\ntransfer_input_files = rows", 3, "YES"),
        ("initialdir = run$(Process)", 2, "no folder 'run0'"),
        ("executable = rows", 2, "#!/bin/bash"),
        ("executable = nothing", 2, "cannot read the executable"),
        ("on_exit_remove = false", 2, "only after a failure"),
        ("on_exit_remove = RemoteUserCpu > 5", 2, "remoteusercpu"),
        ("cron_hour = 3", 2, "cron"),
        ('+PreCmd = "a.sh"', 2, "script"),
        ("queue\nexecutable = /bin/true\nqueue", 4, "second cluster"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(read, text, line, cause):
    with pytest.raises(Refused) as refusal:
        read(text)
    assert str(refusal.value).startswith(f"job.sub, line {line}: ") and cause in str(refusal.value)


def test_an_input_that_a_parent_will_make_need_not_exist_in_a_preview(tmp_path):
    text = "executable = /bin/cat\ninput = a\ntransfer_input_files = b\nqueue"
    (plan,) = read_submit_file(Path("job.sub"), Submitter(tmp_path, {}, awaits_inputs=True), 1, text=text)
    assert [name for _, name in plan.tasks[0].scratch.inputs] == ["a", "b"]


def test_a_file_that_queues_nothing_is_refused(read):
    with pytest.raises(Refused, match="queues no job"):
        read("queue x matching *.nothing")
