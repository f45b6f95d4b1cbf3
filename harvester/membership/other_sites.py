"""Reaches a coordinator other than one's own. The admin needs that most when its own is down."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from harvester.errors import ErrorCode, HarvesterError, RequestError, Unreachable
from harvester.formatting.text import suggestion
from harvester.membership import address_book
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import Role, Site
from harvester.protocol import messages
from harvester.protocol.transport import Endpoint

_NEWS_S = 3.0
"""A coordinator that has just started is usually heard of within this time."""
_SETTLING_S = 15.0
"""Within this time it has heard of the pool's members too."""

_Result = TypeVar("_Result")


def endpoints(folder: MemberFolder) -> list[Endpoint]:
    """Lists the coordinators that this member knows of, its own first."""
    member = folder.membership()
    return [member.endpoint, *map(member.endpoint_at, _known_sites(folder))]


def at_any(folder: MemberFolder, act: Callable[[Endpoint], _Result]) -> _Result:
    own, *others = endpoints(folder)
    try:
        return act(own)
    except Unreachable:
        for other in others:
            try:
                return act(other)
            except Unreachable:
                continue
        raise


def at(folder: MemberFolder, name: str, act: Callable[[Endpoint], _Result]) -> _Result:
    member = folder.membership()
    began = time.monotonic()
    if name == member.name:
        return act(member.endpoint)
    while True:
        known = _known_sites(folder)
        waited_s = time.monotonic() - began
        if len(named := [site for site in known if site.name == name]) > 1:
            raise HarvesterError(f"two coordinators are called {name}; give one another --name")
        try:
            if named:
                is_home = named[0].key == member.coordinator_key
                return act(member.endpoint if is_home else member.endpoint_at(named[0]))
        except RequestError as refusal:
            if refusal.cause is not ErrorCode.DENIED or waited_s > _SETTLING_S:
                raise
        if not named and waited_s > _NEWS_S:
            _check_exists(folder, name)
        if not named and waited_s > _SETTLING_S:
            raise HarvesterError(f"{name} has not been heard from; start `harvester coordinator` there")
        time.sleep(0.1)


def _known_sites(folder: MemberFolder) -> list[Site]:
    """A coordinator keeps its folder's address book up to date. An admin who runs none asks for the news."""
    member = folder.membership()
    if member.role is Role.ADMIN and not member.has_own_coordinator:
        with suppress(Unreachable), connect(member.endpoint) as channel:
            views = channel.call(messages.ListSites(), messages.Sites).sites
            sites = (Site(bytes.fromhex(each.key), each.name, each.address) for each in views)
            address_book.write(folder.path, sites)
    return address_book.read(folder.path)


def _check_exists(folder: MemberFolder, name: str) -> None:
    def list_members(endpoint: Endpoint) -> messages.Members:
        with connect(endpoint) as channel:
            return channel.call(messages.ListMembers(), messages.Members)

    members = at_any(folder, list_members).members
    names = [
        each.name for each in members if each.role in (Role.ADMIN, Role.COORDINATOR) and not each.revoked
    ]
    if name not in names:
        raise HarvesterError(f"there is no coordinator {name!r}; {suggestion(name, names)}")
