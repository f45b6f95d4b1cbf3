"""What happens to a machine as a whole: it is polled, goes silent, is drained, or is revoked."""

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.units import format_duration
from harvester.model import AttemptEnd, EndReason, history
from harvester_coordinator.core import events
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.placement.known_machines import machine_named
from harvester_coordinator.core.state.site_state import SiteState


def poll_own_machines(state: SiteState) -> list[str]:
    """Asks each of the site's connected machines for a report, and returns those that were asked."""
    asked = []
    for machine in state.own_machines():
        session = state.sessions[machine.id]
        if session.report and not session.expired:
            asked.append(machine.id)
            state.notify_agent(machine.id)
            state.note_machine_news(machine.id)
    return asked


def expire_silent(state: SiteState) -> None:
    """Takes its tasks from each machine that has not reported for a whole lease."""
    lease_s = state.config.lost_after_s
    if state.now - state.all_heard_since < lease_s:
        return
    state.all_heard_since = state.now
    for machine, session in state.sessions.items():
        if session.expired:
            continue
        if state.now - session.heard_at < lease_s:
            state.all_heard_since = min(state.all_heard_since, session.heard_at)
            continue
        session.expired = True
        state.edit(state.machines[machine]).last_contact = state.last_contact(state.machines[machine])
        state.mark_machine_dirty(machine)
        ending = AttemptEnd(EndReason.LOST, detail=f"silent for {format_duration(lease_s)}")
        for task in list(session.tasks.values()):
            rules = rules_of(state, task.job)
            state.edit(task).attempts[-1].adoptable = rules.may_adopt(task)
            rules.end_attempt(task, ending)


def expire_backoffs(state: SiteState) -> None:
    for backoffs in state.backoffs.values():
        for machine in [machine for machine, backoff in backoffs.items() if backoff.until <= state.now]:
            del backoffs[machine]
            state.request_placement()


def drain(state: SiteState, event: events.Drained) -> None:
    name = event.machine_name
    machine = machine_named(state, name)
    if machine.lender:
        raise RequestError(f"{name} is at another site, and only its own coordinator can drain it")
    is_the_admins_drain = machine.draining and not machine.drained_by_site
    if event.by_admin or not is_the_admins_drain:
        state.set_draining(machine, event.draining, by_site=not event.by_admin)
    elif not event.draining:
        raise RequestError(
            f"{name} was drained by the pool's admin, who alone can undo that", ErrorCode.DENIED
        )


def revoke(state: SiteState, machine: str) -> None:
    """Forgets a machine. Its tasks, and those that were moving to it, run elsewhere."""
    session = state.sessions[machine]
    for task in list(session.tasks.values()):
        rules_of(state, task.job).end_attempt(
            task, AttemptEnd(EndReason.LOST, detail="the machine was revoked")
        )
    for task in list(session.awaited.values()):
        if task.live:
            state.log(task, history.MoveCalledOff("its destination was revoked"))
            state.set_move(task, None)
        state.free_kept_room(task)
    state.remove_machine(machine)
