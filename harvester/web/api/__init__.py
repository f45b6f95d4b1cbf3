"""The routes under /api/v1. A handler's docstring is its description in OpenAPI."""

from typing import Annotated, Any

from litestar.di import NamedDependency
from litestar.params import PathParameter, QueryParameter, SkipValidation

from harvester.formatting.text import NAME_LENGTH_MAX
from harvester.model import NODES_MAX
from harvester.web import problems
from harvester.web.pool import Pool

NUMBER_MAX = 1 << 53
"""JSON carries whole numbers exactly up to this."""

MembersPool = NamedDependency[SkipValidation[Pool]]
JobId = Annotated[
    str, PathParameter(description="A job's id, or `last`.", min_length=1, max_length=NAME_LENGTH_MAX)
]
Task = Annotated[
    int | None, QueryParameter(description="The number of an array's task.", ge=0, le=NUMBER_MAX)
]
Rank = Annotated[
    int, QueryParameter(description="A parallel job's rank, or a service's copy.", ge=0, le=NODES_MAX)
]
CALLS_THE_POOL: dict[str, Any] = {"sync_to_thread": True, "responses": problems.RESPONSES}
"""These are the options of a handler that waits for the coordinator, and so may fail as any request can."""
