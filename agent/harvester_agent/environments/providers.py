"""Chooses an environment's provider. To add one, implement `EnvironmentProvider` and list it here."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from harvester.model import Environment
from harvester_agent.environments import pythons
from harvester_agent.environments.base import EnvironmentProvider, ProvidedEnvironment, SetupContext
from harvester_agent.environments.image_provider import ImageProvider
from harvester_agent.environments.uv_provider import UvProvider


class OwnPythonProvider(EnvironmentProvider):
    """Lends the agent's own Python to a job that needs no packages, or exactly those that the agent has."""

    def accepts(self, wanted: Environment | None) -> bool:
        if wanted is None or wanted.python is None:
            return True
        if wanted.python != pythons.OWN.version or not wanted.pins:
            return False
        from harvester_agent.environments import own_packages  # An idle agent does not pay for this import.

        return own_packages.are_the_same_as(wanted)

    def provide(self, wanted: Environment | None) -> AbstractContextManager[ProvidedEnvironment]:
        return nullcontext(ProvidedEnvironment.of_python(pythons.OWN))


def provide(wanted: Environment | None, context: SetupContext) -> AbstractContextManager[ProvidedEnvironment]:
    if wanted and wanted.conda:
        from harvester_agent.environments.conda.provider import CondaProvider  # An idle agent is spared this.

        return CondaProvider(context, partial(provide, context=context)).provide(wanted)
    providers = (ImageProvider(context), OwnPythonProvider(), UvProvider(context))
    return next(provider for provider in providers if provider.accepts(wanted)).provide(wanted)
