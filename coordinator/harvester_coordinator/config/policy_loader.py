"""Finds the policies that the settings name, among the built-in ones and those of installed packages."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TypeVar

from harvester.config.coordinator import CoordinatorSettings
from harvester.errors import HarvesterError
from harvester.formatting.text import suggestion
from harvester_coordinator.policies import Policy, Tuning, information, location, selection, transfer
from harvester_coordinator.policies.policy_set import PolicySet
from harvester_coordinator.rng import Rng

_Kind = TypeVar("_Kind", bound=Policy)


def assemble(settings: CoordinatorSettings, rng: Rng) -> PolicySet:
    tuning = Tuning(
        send_above=settings.send_above,
        receive_below=settings.receive_below,
        inform_every_s=settings.inform_every,
        dice=rng,
    )
    return PolicySet(
        transfer=_make(transfer.Transfer, transfer.BUILT_IN, settings.transfer, tuning),
        selection=_make(selection.Selection, selection.BUILT_IN, settings.selection, tuning),
        information=_make(information.Information, information.BUILT_IN, settings.information, tuning),
        location=_make(location.Location, location.BUILT_IN, settings.location, tuning),
        tuning=tuning,
        sends=settings.initiative in ("sender", "symmetric"),
        receives=settings.initiative in ("receiver", "symmetric"),
        lend_share=settings.lend,
        lend_to=settings.lend_to,
        migrate=settings.migrate,
        checkpoint_every_s=settings.checkpoint_every,
    )


def _make(interface: type, built_in: Mapping[str, type[_Kind]], name: str, tuning: Tuning) -> _Kind:
    if name in built_in:
        return built_in[name](tuning)
    decision = interface.__name__.lower()
    added = entry_points(group=f"harvester.{decision}")
    if name not in added.names:
        hint = suggestion(name, [*built_in, *added.names])
        raise HarvesterError(f"there is no {decision} policy {name!r}; {hint}")
    try:
        policy: _Kind = added[name].load()(tuning)
    except Exception as error:
        raise HarvesterError(f"the {decision} policy {name!r} does not load: {error!r}") from error
    if not isinstance(policy, interface):
        raise HarvesterError(f"{added[name].value} is not a subclass of {interface.__name__}")
    return policy
