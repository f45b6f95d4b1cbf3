"""The routes that report the work done in a period."""

from typing import Annotated

from litestar import get
from litestar.params import QueryParameter
from litestar.response import Stream

from harvester.client import records
from harvester.protocol import messages
from harvester.protocol.messages import Breakdown, Moment, UsageView
from harvester.web.api import CALLS_THE_POOL, MembersPool
from harvester.web.api.downloads import download
from harvester.web.pool import Pool

_CSV = "text/csv"
_FORMS = "Give a duration before now, such as `30d`, a date, or seconds since the epoch."
_Since = Annotated[str | None, QueryParameter(description=f"The period's start. {_FORMS}")]
_Until = Annotated[str | None, QueryParameter(description=f"The period's end. {_FORMS} A date is included.")]
_By = Annotated[Breakdown | None, QueryParameter(description="Only this breakdown.")]


@get("/report", **CALLS_THE_POOL)
def show_report(pool: MembersPool, since: _Since = None, until: _Until = None, by: _By = None) -> UsageView:
    """Adds up cpu-hours, work saved and lost, and energy, as `harvester report --json` does."""
    return _report(pool, since, until, by)


@get("/report.csv", media_type=_CSV, **CALLS_THE_POOL)
def download_report(pool: MembersPool, since: _Since = None, until: _Until = None, by: _By = None) -> Stream:
    """Returns the report as `harvester report --csv` prints it."""
    text = records.usage_as_csv(_report(pool, since, until, by))
    return download(iter([text.encode()]), "report.csv", _CSV)


def _report(pool: Pool, since: str | None, until: str | None, by: Breakdown | None) -> UsageView:
    start = records.parse_since(since) if since else Moment()
    end = records.parse_until(until) if until else None
    return pool.ask(messages.AskUsageReport(start, end, by), messages.UsageReport).report


HANDLERS = (show_report, download_report)
