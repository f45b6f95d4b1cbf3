"""Answers the admin's requests about upgrades, and those of the agents that follow a rollout."""

from harvester.errors import ErrorCode, RequestError
from harvester.membership import releases, selectors
from harvester.model import MachineInfo
from harvester.model.upgrades import MachineUpgradeView, RolloutView, UpgradeState
from harvester.protocol import codec, messages
from harvester.protocol.messages import Reply
from harvester_checkpoint.store.blobs import Blob
from harvester_checkpoint.store.manifest import File
from harvester_coordinator.api import access
from harvester_coordinator.api.access import ADMIN, AGENTS
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer, Deferred
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.rollout import Rollout
from harvester_coordinator.storage.chunks import Scope

routes = Routes()


@routes.add(messages.StartUpgrade, ADMIN)
def start_upgrade(api: Api, member: Member, request: messages.StartUpgrade) -> Answer:
    if (present := api.storage.rollout) and present.release == request.release:
        return _describe(api, present)
    if request.label:
        selectors.select([request.label], [machine.info for machine in api.views.own_machines()])
    scope = access.scope_of(api, member, None)

    def make_durable() -> Blob:
        api.storage.chunks.commit(scope, request.manifest)
        entries = api.storage.chunks.read_manifest(scope.user, request.manifest).entries
        if len(entries) != 1 or not isinstance(entries[0], File):
            raise RequestError("a release is one archive")
        return entries[0].blob

    def begin(archive: Blob) -> Reply:
        rollout = Rollout(
            request.release,
            request.version,
            scope.user,
            request.manifest,
            archive,
            request.label,
            request.batch,
        )
        api.storage.rollout = rollout
        api.storage.store(rollout)
        api.storage.chunks.note_recorded(scope.user, request.manifest)
        detail = f"release {releases.id_of(request.release)[:16]}, for {request.label or 'every machine'}"
        api.audit(member, "upgrade start", request.version, detail)
        return _describe(api, rollout)

    return Deferred(make_durable, begin)


@routes.add(messages.StopUpgrade, ADMIN)
def stop_upgrade(api: Api, member: Member, request: messages.StopUpgrade) -> Answer:
    rollout = _latest(api)
    rollout.stop(f"{member.name} ran `harvester upgrade stop`")
    api.storage.store(rollout)
    api.audit(member, "upgrade stop", rollout.version)
    return _describe(api, rollout)


@routes.add(messages.ShowUpgrade, ADMIN)
def show_upgrade(api: Api, member: Member, request: messages.ShowUpgrade) -> Answer:
    rollout = _latest(api)
    if _review(api, rollout):
        api.storage.store(rollout)
    return _describe(api, rollout)


@routes.add(messages.AskForRelease, AGENTS)
def offer_release(api: Api, member: Member, request: messages.AskForRelease) -> Answer:
    rollout = _rollout_for(api, member)
    return messages.OfferedRelease(rollout.release if rollout else None, codec.PROTOCOL)


@routes.add(messages.ReportUpgrade, AGENTS)
def note_report(api: Api, member: Member, request: messages.ReportUpgrade) -> Answer:
    rollout = _rollout_for(api, member)
    if not rollout or request.release_id != releases.id_of(rollout.release):
        return messages.UpgradeTurn(False)
    name = api.views.machines[member.key].info.name
    has_changed = _review(api, rollout)
    before = rollout.standing_of(member.key)
    may_go_on = rollout.note(member.key, name, request.state, request.detail, api.views.now)
    after = rollout.standing_of(member.key)
    if has_changed or after != before or request.state is UpgradeState.INSTALLING or may_go_on:
        api.storage.store(rollout)
    if after != before and request.state.is_final:
        api.audit(member, f"upgrade {request.state}", rollout.version, request.detail, machine=name)
    return messages.UpgradeTurn(may_go_on)


@routes.add(messages.GetReleaseChunk, AGENTS)
def get_release_chunk(api: Api, member: Member, request: messages.GetReleaseChunk) -> Answer:
    rollout = _rollout_for(api, member)
    if not rollout or request.digest not in rollout.archive.chunks:
        raise RequestError("that chunk is not part of a release for this machine", ErrorCode.DENIED)
    scope = Scope(rollout.uploader)
    return Deferred(lambda: api.storage.chunks.get(scope, [request.digest])[0], messages.ReleaseChunk)


def _review(api: Api, rollout: Rollout) -> bool:
    """Takes account of silent machines and of a revoked admin, and returns whether that changed anything."""
    must_stop = not rollout.stopped and api.registry.was_revoked(rollout.uploader)
    if must_stop:
        rollout.stop("the admin who started it was revoked")
    return rollout.expire(api.views.now) or must_stop


def _latest(api: Api) -> Rollout:
    if not api.storage.rollout:
        raise RequestError("this site has been given no release; `harvester upgrade start` gives it one")
    return api.storage.rollout


def _rollout_for(api: Api, member: Member) -> Rollout | None:
    """A borrowed machine is offered nothing: its upgrades are its own site's business."""
    rollout = api.storage.rollout
    machine = api.views.machines.get(member.key)
    if rollout and machine and not machine.lender and _is_aimed_at(rollout, member.key, machine.info):
        return rollout
    return None


def _is_aimed_at(rollout: Rollout, key: str, info: MachineInfo) -> bool:
    """A machine that has had a turn stays in the rollout, so its outcome is heard whatever its labels."""
    has_had_turn = key in rollout.machines and rollout.machines[key].state is not UpgradeState.WAITING
    return rollout.label is None or has_had_turn or bool(selectors.matching(rollout.label, [info]))


def _describe(api: Api, rollout: Rollout) -> messages.Upgrade:
    site = api.views.site.name
    lost = {each.name for each in api.views.machine_views() if each.site == site and each.state.is_away}
    machines = []
    for machine in sorted(api.views.own_machines(), key=lambda machine: machine.info.name):
        info = machine.info
        if not _is_aimed_at(rollout, machine.id, info):
            continue
        state, detail = rollout.standing_of(machine.id)
        if state is UpgradeState.WAITING and not info.allows_upgrades:
            state = UpgradeState.DECLINED
            detail = "it was not installed with --allow-upgrades"
        elif state is UpgradeState.WAITING and info.name in lost:
            detail = "it is off, or out of touch"
        machines.append(MachineUpgradeView(info.name, info.version, state, detail))
    return messages.Upgrade(
        RolloutView(rollout.version, rollout.label, rollout.batch, rollout.stopped, machines)
    )
