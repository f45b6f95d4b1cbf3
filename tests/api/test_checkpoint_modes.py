"""What `--checkpoint` means for a submission, and for the machines that its job may get."""

import pytest

from harvester.errors import RequestError
from harvester.model import SAVES_PROCESSES, Array, Calls, CheckpointMode, Gang, JobSpec, Role, Sweep
from harvester.protocol import messages

PROCESS = CheckpointMode.PROCESS


def machine(site, name, *capabilities):
    agent = site.enrol(name, Role.AGENT)
    agent.capabilities = capabilities
    agent.report()
    return agent


def submit(user, command="./solver", **options):
    return user.ask(messages.Submit("ab" * 16, JobSpec((command,), user.upload({}), **options)))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"saving": CheckpointMode.FRAMES}, "only a Python script"),
        ({"saving": PROCESS, "gpus": 1}, "cannot save a GPU's memory"),
        ({"saving": PROCESS, "kind": Gang(2)}, "only with --checkpoint files, not process"),
        ({"saving": CheckpointMode.FOLDER, "kind": Gang(2)}, "only with --checkpoint files, not folder"),
    ],
)
def test_a_mode_that_cannot_work_is_refused(ada, options, complaint):
    with pytest.raises(RequestError, match=complaint):
        submit(ada, **options)
    assert ada.ask(messages.ListJobs()).jobs == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"on": "plain"}, "it is not a Python script, and plain cannot save other programs"),
        ({"on": "plain", "kind": Array(Sweep(((1, 3, 1),)))}, "plain cannot save other programs"),
        ({"gpus": 1}, "it uses a GPU and is not a Python script"),
        ({"command": "job.py", "kind": Gang(2)}, "only with --checkpoint files"),
        ({"saving": CheckpointMode.FORCE}, "force is for a Python script"),
    ],
)
def test_a_job_that_cannot_be_saved_is_told_why(site, ada, options, cause):
    machine(site, "plain")
    machine(site, "able", SAVES_PROCESSES)
    assert cause in submit(ada, **options).why_unsavable


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"on": "absent"},
        {"on": "plain", "command": "job.py"},
        {"on": "plain", "command": "job.py", "saving": CheckpointMode.FRAMES},
        {"on": "plain", "saving": CheckpointMode.OFF},
        {"on": "plain", "saving": CheckpointMode.FOLDER},
        {"on": "plain", "kind": Calls()},
        {"gpus": 1, "command": "job.py"},
        {"kind": Gang(2), "saving": CheckpointMode.FILES},
        {"kind": Gang(2), "saving": CheckpointMode.OFF},
    ],
)
def test_a_job_that_may_be_saved_or_need_not_be_is_told_nothing(site, ada, options):
    machine(site, "plain")
    machine(site, "able", SAVES_PROCESSES)
    assert submit(ada, **options).why_unsavable == ""


def test_a_job_with_the_process_mode_waits_for_a_machine_that_has_it_and_blocks_no_other(site, ada):
    plain = machine(site, "plain")
    submitted = submit(ada, saving=PROCESS)
    assert "no machine can save processes" in submitted.obstacle
    assert submitted.why_unsavable == ""
    refusals = ada.ask(messages.AskWhy(submitted.job)).why.machines
    assert refusals == {"plain": "the job has --checkpoint process, and this cannot save processes"}
    other = ada.submit()
    assert plain.start().job == other
    assert machine(site, "able", SAVES_PROCESSES).start().job == submitted.job


@pytest.mark.parametrize("able", ["first", "second"])
def test_a_program_that_is_not_python_prefers_a_machine_that_can_save_it(site, ada, able):
    for name in ("first", "second"):
        machine(site, name, *([SAVES_PROCESSES] if name == able else []))
    job = submit(ada).job
    assert site.views.tasks_of(job)[0].live.machine_name == able


@pytest.mark.parametrize(
    ("capabilities", "refusal"),
    [
        ([("OS release", "debian 13")], "OS release debian 12, and this has debian 13"),
        ([], "OS release debian 12, which this lacks"),
        (
            [("OS release", "debian 12"), ("instruction set", "sse2"), ("instruction set", "avx")],
            "instruction set avx2, fma, which this lacks",
        ),
    ],
)
def test_why_names_only_what_a_machine_lacks_for_a_checkpoint(site, ada, agent, capabilities, refusal):
    job = ada.submit()
    instruction_sets = [("instruction set", name) for name in ("sse2", "avx", "avx2", "fma")]
    agent.leave_saved(agent.start(), requires=(("OS release", "debian 12"), *instruction_sets))
    machine(site, "other", *capabilities)
    assert ada.ask(messages.AskWhy(job)).why.machines["other"] == f"the checkpoint needs {refusal}"


@pytest.mark.parametrize("options", [{}, {"kind": Array(Sweep(((1, 1, 1),)))}], ids=["single", "array"])
def test_the_method_of_the_last_checkpoint_is_shown_even_after_the_task_has_ended(ada, agent, options):
    job = ada.submit(**options)
    attempt = agent.start()
    assert ada.ask(messages.Watch(job)).job.checkpoint_method is None
    agent.leave_saved(attempt, method="process")
    agent.leave_saved(agent.start(), method="state")
    agent.finish(agent.start())
    view = ada.ask(messages.Watch(job)).job
    assert (view.tasks, view.checkpoint_method) == ({"done": 1}, "state")
