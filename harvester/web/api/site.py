"""The routes that describe the pool as a whole."""

from typing import Annotated

from litestar import get
from litestar.params import QueryParameter
from msgspec import Struct

from harvester.model import Role
from harvester.model.views import MachineView, OverviewView, PoolSample, SiteView, UserView
from harvester.protocol import messages
from harvester.web.api import CALLS_THE_POOL, NUMBER_MAX, MembersPool

_SPAN_S_MAX = 30 * 24 * 3600
_Revision = Annotated[int | None, QueryParameter(description="The revision last seen.", ge=0, le=NUMBER_MAX)]


class Identity(Struct, frozen=True):
    name: str
    role: Role


@get("/me", **CALLS_THE_POOL)
def show_member(pool: MembersPool) -> Identity:
    """Names the member as whom every request acts."""
    return Identity(pool.member.name, pool.member.role)


@get("/machines", **CALLS_THE_POOL)
def list_machines(pool: MembersPool) -> list[MachineView]:
    """Lists the pool's machines, as `harvester machines --json` does."""
    return pool.ask(messages.ListMachines(), messages.Machines).machines


@get("/sites", **CALLS_THE_POOL)
def list_sites(pool: MembersPool) -> list[SiteView]:
    """Lists the pool's coordinators, as `harvester sites --json` does."""
    return pool.ask(messages.ListSites(), messages.Sites).sites


@get("/users", **CALLS_THE_POOL)
def list_users(pool: MembersPool) -> list[UserView]:
    """Lists each user's share and usage, as `harvester users --json` does."""
    return pool.ask(messages.ListUsers(), messages.Users).users


@get("/overview", **CALLS_THE_POOL)
def show_overview(pool: MembersPool) -> OverviewView:
    """Returns what `harvester top` shows."""
    return pool.ask(messages.AskOverview(), messages.Overview).overview


class PoolSeries(Struct, frozen=True):
    step_s: float
    samples: list[PoolSample]


@get("/use", **CALLS_THE_POOL)
def pool_use(
    pool: MembersPool,
    span: Annotated[
        int, QueryParameter(description="Go back this many seconds.", ge=1, le=_SPAN_S_MAX)
    ] = 3600,
) -> PoolSeries:
    """Returns the use of the site's machines over time."""
    use = pool.ask(messages.AskPoolUse(span), messages.PoolUse)
    return PoolSeries(use.step_s, use.samples)


@get("/changes", **CALLS_THE_POOL)
def watch_changes(
    pool: MembersPool, jobs: _Revision = None, machines: _Revision = None
) -> messages.Revisions:
    """Returns two numbers that change with the jobs and the machines. Given both, it waits 5 s for others."""
    seen = None if jobs is None or machines is None else messages.Revisions(jobs, machines)
    return pool.ask(messages.WatchChanges(seen), messages.Changes).revisions


HANDLERS = (show_member, list_machines, list_sites, list_users, show_overview, pool_use, watch_changes)
