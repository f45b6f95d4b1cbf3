"""Holds the URL of a PostgreSQL database so that its password is not shown by accident."""

import re
from urllib.parse import unquote

from msgspec import Struct

from harvester.errors import HarvesterError

_HOST = r"(?:\[[^\]@/]*\]|[^:@/?,\[\s]*)(?::\d*)?"
_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?://)"
    r"(?:(?P<user>[^:@/?]*)(?::[^@/]*)?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^?@]*)?)"
    r"(?:\?(?P<query>\w+=[^&=@]*(?:&\w+=[^&=@]*)*))?"
)
_SHOWN_PARAMETERS = ("host", "hostaddr", "port", "dbname", "user", "service")


class DatabaseUrl(Struct, frozen=True):
    """As text, this says which database is meant and no more. Only `with_password` is for connecting."""

    shown: str
    with_password: str

    @classmethod
    def parse(cls, text: str) -> "DatabaseUrl":
        # A URL that could be read in two ways is refused, lest a part of its password be shown as a host.
        if not (text := text.strip()).isprintable() or not (match := _URL.fullmatch(text)):
            raise HarvesterError(
                "it needs a URL like postgresql://USER:PASSWORD@HOST:PORT/DATABASE; "
                "in a name or password, write %40 for @, %2F for / and %25 for %"
            )
        parameters = (match["query"] or "").split("&")
        query = "&".join(each for each in parameters if unquote(each).partition("=")[0] in _SHOWN_PARAMETERS)
        user = f"{match['user']}@" if match["user"] else ""
        return cls(f"{match['scheme']}{user}{match['place']}{'?' if query else ''}{query}", text)

    def __str__(self) -> str:
        return self.shown

    def __repr__(self) -> str:
        return f"DatabaseUrl({self.shown!r})"
