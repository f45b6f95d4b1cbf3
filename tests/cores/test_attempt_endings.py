"""How the end of a job's process is explained on its machine, and what each ending means at its home."""

import signal

import pytest

from cores.stored_coordinator import StoredCoordinator
from harvester.model import AttemptEnd, EndReason, JobSpec, Snapshot, State
from harvester.protocol.messages import AttemptReport
from harvester_agent.checkpointing.methods import FILES, FRAMES, STATE
from harvester_agent.checkpointing.methods.base import JobExit
from harvester_agent.core.attempt_phases import TRANSITIONS, Phase, Trigger
from harvester_coordinator.core import events
from harvester_coordinator.core.jobs.attempt_end import FAULT_BACKOFF_S
from harvester_coordinator.core.jobs.retry_rules import LOSSES_MAX
from harvester_simulator.guest import NOTHING

SPEC = JobSpec(("job",), NOTHING)


@pytest.mark.parametrize("method", [FILES, STATE, FRAMES])
@pytest.mark.parametrize(
    ("status", "code", "detail"), [(0, 0, ""), (3, 3, ""), (-signal.SIGKILL, 137, "killed by signal 9")]
)
def test_a_plain_exit_has_the_code_that_a_shell_would_show(method, status, code, detail):
    assert method.explain_exit(SPEC, JobExit(status)) == AttemptEnd(EndReason.EXIT, code, detail)


@pytest.mark.parametrize("status", [0, 1, -signal.SIGTERM])
def test_a_program_that_was_asked_to_save_and_did_not_has_no_result(status):
    assert not FILES.has_saved_itself(status)
    assert FILES.explain_exit(SPEC, JobExit(status, was_asked_to_save=True)).by is EndReason.UNSAVED


def test_only_a_program_that_saves_its_own_files_means_anything_by_85():
    assert [method.has_saved_itself(85) for method in (FILES, STATE, FRAMES)] == [True, False, False]


def test_a_script_that_dies_while_its_frames_load_is_not_blamed():
    assert FRAMES.explain_exit(SPEC, JobExit(1, was_loading=True)).by is EndReason.UNLOADABLE


@pytest.mark.parametrize(
    ("job_exit", "raised"),
    [
        (JobExit(1, raised="KeyError at job.py:3"), "KeyError at job.py:3"),
        (JobExit(-signal.SIGSEGV), f"signal {signal.SIGSEGV.value}"),
        (JobExit(-signal.SIGTERM), ""),
        (JobExit(0, raised="KeyError at job.py:3"), ""),
    ],
)
def test_an_exception_or_a_crash_is_reported_because_a_move_may_have_caused_it(job_exit, raised):
    assert FRAMES.explain_exit(SPEC, job_exit).raised == raised


def end_attempt(home, job, by, exit_code=None, state=State.RUNNING):
    key = home.start(job)
    home.report(AttemptReport(key, state, True))
    result = Snapshot(1, NOTHING, {}) if by.has_result else None
    if result:
        home.handle(events.SnapshotCommitted(key, result))
    home.report(AttemptReport(key, state, True, ending=AttemptEnd(by, exit_code, "why", result)))


FINAL_STATES = {
    EndReason.EXIT: State.DONE,
    EndReason.CANCEL: State.CANCELLED,
    EndReason.TIME: State.FAILED,
    EndReason.MEMORY: State.FAILED,
    EndReason.LIMIT: State.FAILED,
    EndReason.ENVIRONMENT: State.FAILED,
    EndReason.BAD_INPUT: State.FAILED,
    EndReason.UNHEALTHY: State.FAILED,
}


@pytest.mark.parametrize("by", EndReason)
def test_an_ending_is_final_only_if_running_again_could_not_help_and_uses_no_retry(by):
    home = StoredCoordinator()
    job = home.submit(retries=1)
    end_attempt(home, job, by, exit_code=0 if by is EndReason.EXIT else None)
    assert home.state.outcome_of(job) == FINAL_STATES.get(by)
    assert home.state.tasks[job][0].retries_used == 0


def test_a_failure_is_retried_as_often_as_was_asked():
    home = StoredCoordinator()
    job = home.submit(retries=2)
    outcomes = []
    for _ in range(3):
        end_attempt(home, job, EndReason.EXIT, exit_code=1)
        outcomes.append(home.state.outcome_of(job))
    assert outcomes == [None, None, State.FAILED]


@pytest.mark.parametrize(("state", "outcome"), [(State.RUNNING, State.FAILED), (State.SUSPENDED, None)])
def test_a_task_is_blamed_for_failing_machines_unless_it_was_frozen(state, outcome):
    home = StoredCoordinator()
    job = home.submit()
    for _ in range(LOSSES_MAX):
        assert home.state.outcome_of(job) is None
        end_attempt(home, job, EndReason.FAULT, state=state)
        home.wait(FAULT_BACKOFF_S + 1)
    assert home.state.outcome_of(job) == outcome


def test_an_attempt_can_reach_every_phase_and_can_end_from_each():
    assert {Phase.FETCHING, *TRANSITIONS.values()} == set(Phase)
    for phase in set(Phase) - {Phase.ENDED}:
        assert TRANSITIONS[phase, Trigger.PROCESSES_GONE] is Phase.ENDED
    assert not [trigger for phase, trigger in TRANSITIONS if phase is Phase.ENDED]
