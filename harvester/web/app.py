"""Puts the routes together, behind the guard."""

from collections.abc import Collection
from pathlib import Path

from litestar import Litestar, MediaType, Response, Router, get
from litestar.di import Provide
from litestar.exceptions import NotFoundException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.params import FromPath
from litestar.types import ASGIApp

from harvester.version import __version__
from harvester.web import metrics, problems
from harvester.web.api import actions, files, jobs, logs, report, site, submission
from harvester.web.guard import STATIC, Guard
from harvester.web.pool import Pool
from harvester.web.shared_answers import SharedAnswers

_STATIC_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
"""Windows takes Python's own table from the registry, where it may be wrong for scripts."""


def create_app(pool: Pool, token: str, hostnames: Collection[str]) -> ASGIApp:
    page = (_STATIC_FOLDER / "index.html").read_bytes()
    assets = {
        f"/{path.relative_to(_STATIC_FOLDER).as_posix()}": path
        for path in _STATIC_FOLDER.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }

    # Otherwise the browser would find the modules one level of imports at a time.
    preloads = ", ".join(f"<{STATIC}{name}>; rel=modulepreload" for name in assets if name.endswith(".js"))

    @get("/", media_type=MediaType.HTML, response_headers={"Link": preloads}, include_in_schema=False)
    async def index() -> bytes:
        return page

    @get(STATIC + "/{name:path}", include_in_schema=False)
    async def asset(name: FromPath[str]) -> Response[bytes]:
        if name not in assets:
            raise NotFoundException
        return Response(assets[name].read_bytes(), media_type=_MEDIA_TYPES[assets[name].suffix])

    handlers = [
        each for module in (submission, jobs, actions, logs, files, site, report) for each in module.HANDLERS
    ]
    app = Litestar(
        [index, asset, metrics.metrics, Router("/api/v1", route_handlers=handlers)],
        dependencies={"pool": Provide(lambda: pool, sync_to_thread=False)},
        exception_handlers={Exception: problems.respond},
        logging_config=None,
        openapi_config=_openapi_config(),
        request_max_body_size=submission.BODY_BYTES_MAX,
    )
    return Guard(SharedAnswers(app), token, hostnames, page)


def _openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig(
        title="Harvester",
        version=__version__,
        description="The jobs and machines of a pool, as the member who runs `harvester web` sees them.",
        components=Components(security_schemes={"token": SecurityScheme("http", scheme="bearer")}),
        security=[{"token": []}],
        use_handler_docstrings=True,
        operation_id_creator=lambda handler, *_: handler.handler_name,
        path="/api/v1/openapi.json",
        # The other plug-ins are viewers, which load their scripts from outside hosts.
        render_plugins=[JsonRenderPlugin(path="/", media_type=MediaType.JSON)],
    )
