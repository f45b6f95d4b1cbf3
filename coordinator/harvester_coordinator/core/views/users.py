"""Describes each user's share of the site, for `harvester users`."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from harvester.model.views import UserView
from harvester_coordinator.core import accounting
from harvester_coordinator.core.state.records import BatchWorker, Usage
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.scheduling.fair_share import NOTHING, Account, plus


def user_views(state: SiteState, members: Iterable[str]) -> list[UserView]:
    shares = state.scheduler.shares
    waiting = _count_waiting(state)
    entitlements = _entitlements(shares.root, 1.0, _active_accounts(state))
    running = Counter[str]()
    uncharged_cpu_s = defaultdict[str, float](float)
    for session in state.sessions.values():
        for task in session.tasks.values():
            assert task.live is not None
            job = state.jobs[task.job]
            running[job.user_name] += 1
            uncharged_cpu_s[job.user_name] += job.spec.cpus * accounting.uncharged_s(state, task.live)

    views = []
    for name in sorted({*members, *state.usage, *running, *waiting}):
        leaves = shares.leaves.get(name, {}).values()
        usage = state.usage.get(name, Usage(name))
        past = NOTHING
        for leaf in leaves:
            past = plus(past, shares.past(leaf, state.now))
        views.append(
            UserView(
                name=name,
                group=state.scheduler.config.group_of(name),
                share=round(sum(entitlements.get(leaf, 0.0) for leaf in leaves), 4),
                usage=round(shares.dominant(shares.held_by(name)), 4),
                recent_usage=round(shares.dominant(past), 4),
                running=running[name],
                waiting=max(0, waiting[name]),
                cpu_hours=round((usage.cpu_s + uncharged_cpu_s[name]) / 3600, 6),
                lost_cpu_hours=round(usage.lost_cpu_s / 3600, 6),
            )
        )
    return views


def _count_waiting(state: SiteState) -> Counter[str]:
    """Counts each user's waiting tasks and items. A queued batch worker is neither."""
    waiting = Counter[str]()
    for user, groups in state.scheduler.waiting.by_user.items():
        waiting[user] = sum(len(group.requests) for group in groups)
    for job in state.dispatches:
        workers = [
            task for task in state.tasks_of(job) if isinstance(task.role, BatchWorker) and not task.live
        ]
        waiting[state.jobs[job].user_name] += state.ledgers[job].waiting.size - len(workers)
    return waiting


def _active_accounts(state: SiteState) -> set[Account]:
    """Returns the accounts under which something runs or waits."""
    waiting = {group.account for group in state.scheduler.waiting.by_needs.values()}
    leaves = (leaf for each in state.scheduler.shares.leaves.values() for leaf in each.values())
    return {account for leaf in leaves if leaf.held[0] > 0 or leaf in waiting for account in leaf.path}


def _entitlements(account: Account, share: float, active: set[Account]) -> dict[Account, float]:
    """Divides an account's share among its active descendants, by their weights."""
    children = [child for child in account.children.values() if child in active]
    total_weight = sum(child.weight for child in children)
    entitlements = {account: share}
    for child in children:
        entitlements |= _entitlements(child, share * child.weight / total_weight, active)
    return entitlements
