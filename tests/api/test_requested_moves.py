"""What `harvester migrate` is told, from its request until the job runs elsewhere or the move has failed."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from harvester.cli import jobs as commands
from harvester.errors import HarvesterError, RequestError
from harvester.model import AttemptEnd, Availability, CheckpointMode, EndReason, MigrationMode, Role, State
from harvester.protocol import messages
from harvester.protocol.messages import AttemptReport, MoveProgress, MoveStage

REFUSAL = "it has a connection to another machine"


class Scene:
    """A savable job that runs on the machine `desk`, while `other` is free."""

    def __init__(self, site, user, source, **options):
        self.user = user
        self.source = source
        self.job = user.submit(**options)
        self.key = source.start()
        self.report()
        self.destination = site.enrol("other", Role.AGENT)
        self.destination.report()

    def report(self, state=State.RUNNING, savable=True, refusals=0):
        why = REFUSAL if refusals else ""
        return self.source.report(AttemptReport(self.key, state, True, savable, refusals, why, restored=True))

    def leave(self):
        self.source.leave_saved(self.key, has_memory=True)

    def load(self, agent=None):
        agent = agent or self.destination
        agent.report(AttemptReport(agent.start(), State.RUNNING, True, restored=True))

    def migrate(self, **options):
        self.planned = self.user.ask(messages.Migrate(self.job, **options))
        return self.planned

    def progress(self):
        return self.user.ask(messages.WatchMove(self.job, self.planned.attempt, self.planned.after_event))


@pytest.fixture
def scene(site, ada, agent):
    return Scene(site, ada, agent)


@pytest.fixture
def run_migrate(scene, monkeypatch):
    """Runs the command against the site. Each time that it waits for news, the next step is taken."""

    def run(*steps, to=None, waits=False):
        remaining = list(steps)

        def call(request, _reply):
            if isinstance(request, messages.WatchMove) and request.seen:
                remaining.pop(0)()
            return scene.user.ask(request)

        monkeypatch.setattr(commands, "connect_home", lambda **_: nullcontext(SimpleNamespace(call=call)))
        commands.migrate.callback(scene.job, to, MigrationMode.AUTO, waits)
        assert not remaining, "the command did not wait for every step"

    return run


def test_a_job_has_arrived_only_once_it_has_loaded_its_checkpoint(scene):
    assert scene.migrate() == messages.MovePlanned(scene.job, 1, 1, "other", last_save_failed=False)
    assert scene.progress().stage is MoveStage.SAVING
    scene.leave()
    successor = scene.destination.start()
    assert scene.progress().stage is MoveStage.SAVED
    scene.destination.report(AttemptReport(successor, State.RUNNING, True, restored=True))
    assert scene.progress() == MoveProgress(MoveStage.ARRIVED, "other")
    scene.destination.finish(successor)
    assert scene.progress() == MoveProgress(MoveStage.ARRIVED, "other")


def test_a_move_fails_if_its_destination_closes(scene):
    scene.migrate()
    scene.destination.availability = Availability.OWNER
    scene.destination.report()
    assert scene.progress().failure == "the move is called off: its destination no longer takes guests"


def test_a_move_fails_if_the_job_ends_first(scene):
    scene.migrate()
    scene.source.finish(scene.key)
    assert scene.progress() == MoveProgress(MoveStage.FAILED, failure="it ended first, and is done")


def test_a_job_that_starts_again_elsewhere_has_not_moved(scene):
    scene.migrate()
    scene.source.report(AttemptReport(scene.key, State.MOVING, True, ending=AttemptEnd(EndReason.OWNER)))
    scene.load()
    assert scene.progress().failure.startswith("left desk unsaved")


def test_a_move_fails_if_the_checkpoint_is_given_up(scene):
    scene.migrate()
    scene.leave()
    ending = AttemptEnd(EndReason.BAD_CHECKPOINT, detail="a chunk is damaged")
    scene.destination.report(AttemptReport(scene.destination.start(), State.MOVING, True, ending=ending))
    assert scene.progress().failure.startswith("the checkpoint did not load on other (a chunk is damaged)")
    scene.load(scene.source)
    assert "did not load" in scene.progress().failure


def test_a_job_that_comes_back_to_its_machine_has_not_moved(scene):
    scene.migrate()
    scene.leave()
    ending = AttemptEnd(EndReason.UNLOADABLE, detail="a library differs")
    scene.destination.report(AttemptReport(scene.destination.start(), State.MOVING, True, ending=ending))
    scene.load(scene.source)
    assert "did not load on other (a library differs)" in scene.progress().failure


def test_a_frozen_job_whose_save_was_refused_is_refused_until_it_runs(scene):
    scene.report(State.SUSPENDED, refusals=1)
    with pytest.raises(RequestError, match=REFUSAL):
        scene.migrate()
    scene.report(refusals=1)
    assert scene.migrate().last_save_failed


@pytest.mark.parametrize(("refusals", "cause"), [(0, "desk cannot save other programs"), (1, REFUSAL)])
def test_a_job_with_no_checkpoint_method_is_refused_with_the_cause(scene, refusals, cause):
    scene.report(savable=False, refusals=refusals)
    with pytest.raises(RequestError, match=f"would lose its work: .*{cause}"):
        scene.migrate()


def test_a_folder_is_not_moved_by_precopy(site, ada, agent):
    scene = Scene(site, ada, agent, saving=CheckpointMode.FOLDER)
    with pytest.raises(RequestError, match="only by disk"):
        scene.migrate(way=MigrationMode.PRECOPY)


def test_the_command_waits_only_if_it_is_asked_to(scene, run_migrate):
    run_migrate()
    run_migrate(scene.leave, scene.load, waits=True)


def test_the_command_fails_if_the_job_goes_to_another_machine_than_the_one_named(site, scene, run_migrate):
    third = site.enrol("third", Role.AGENT)
    third.report()

    def leave_for_the_third():
        scene.leave()
        scene.destination.availability = Availability.LOST
        scene.destination.report()
        scene.load(third)

    scene.source.availability = Availability.OWNER
    with pytest.raises(HarvesterError, match="went to third, since other did not take it"):
        run_migrate(leave_for_the_third, to="other", waits=True)


def test_after_a_refusal_the_command_reports_a_new_save_even_without_waiting(scene, run_migrate):
    scene.report(refusals=1)
    with pytest.raises(HarvesterError, match=f"did not move: could not be saved on desk: {REFUSAL}"):
        run_migrate(lambda: scene.report(refusals=2))
    run_migrate(scene.leave)
