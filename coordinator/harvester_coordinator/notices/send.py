"""Sends one notice or alert, which it reads from stdin. If that fails, it prints why and exits with 1.

This runs as a process of its own, so that a server which never answers can be given up on, and so that the
coordinator neither loads apprise nor has its log, which may quote a URL.
"""

import io
import logging
import os
import re
import sys
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from harvester.formatting.text import printable
from harvester.model import State
from harvester_coordinator.notices.destinations import Destination

_TYPES = {State.DONE: "success", State.FAILED: "failure"}
_PATIENCE_S = 15.0


class Message(Struct, frozen=True, tag=True):
    """Tells a user about a job."""

    destination: Destination
    job: str
    name: str
    state: State
    exit_code: int | None
    reason: str

    @property
    def title(self) -> str:
        """Returns a line that holds nothing which a user or a job has written."""
        how = {State.FAILED: "failed", State.CANCELLED: "was cancelled"}.get(self.state, f"is {self.state}")
        code = f" with exit code {self.exit_code}" if self.state is State.FAILED and self.exit_code else ""
        return f"Harvester job {self.job} {how}{code}"

    @property
    def body(self) -> str:
        lines = [f"{self.title}.", f"Name: {self.name}"]
        if self.reason and self.reason != self.state:
            lines.append(f"Reason: {self.reason}")
        if self.state is State.HELD:
            lines.append(f"To let it go on, run: harvester release {self.job}")
        else:
            lines.append(f"To bring back its files, run this in its folder: harvester wait {self.job}")
        return _plain_text(lines, self.destination)

    @property
    def kind(self) -> str:
        return _TYPES.get(self.state, "warning")

    @property
    def fields(self) -> dict[str, object]:
        """A plain webhook gets these too."""
        about_the_job = {"job": self.job, "name": self.name, "state": self.state}
        return {**about_the_job, "exit_code": self.exit_code, "text": self.title}


class Alert(Struct, frozen=True, tag=True):
    """Tells the admin about the site. Its title holds nothing that an agent has written."""

    destination: Destination
    title: str
    lines: tuple[str, ...]
    is_good_news: bool

    @property
    def body(self) -> str:
        return _plain_text(self.lines, self.destination)

    @property
    def kind(self) -> str:
        return "success" if self.is_good_news else "warning"

    @property
    def fields(self) -> dict[str, object]:
        """A plain webhook may lead to a chat, which shows `text`."""
        return {"text": _for_a_chat("\n".join(map(printable, (self.title, *self.lines))))}


def _plain_text(lines: Iterable[str], destination: Destination) -> str:
    text = "\n".join(map(printable, lines))
    return _for_a_chat(text) if destination.is_chat else text


def _for_a_chat(text: str) -> str:
    """In a chat, @everyone would call everyone, and brackets would make a link."""
    return re.sub(r"([@<\]])", "\\1\N{ZERO WIDTH SPACE}", text)


def send(message: Message | Alert) -> str:
    """Returns what went wrong, or nothing if the notice was taken."""
    import apprise
    from apprise.plugins.custom_json import NotifyJSON

    os.environ["NETRC"] = os.devnull  # The logins of the coordinator's account are not for users' URLs.
    destination = message.destination
    asset = apprise.AppriseAsset(app_id="Harvester", app_desc="Harvester", http_redirects=False)
    service = apprise.Apprise.instantiate(destination.url, asset=asset)
    if service is None:
        return "apprise cannot use its URL"
    service.socket_connect_timeout = _PATIENCE_S
    service.socket_read_timeout = _PATIENCE_S
    if destination.webhook_path is not None and isinstance(service, NotifyJSON):
        service.fullpath = destination.webhook_path
        service.payload_extras = message.fields
    log = io.StringIO()
    logging.basicConfig(stream=log)
    if apprise.Apprise(service).notify(message.body, message.title, message.kind, apprise.NotifyFormat.TEXT):
        return ""
    status = re.search(r"error=(\d{3})\b", log.getvalue())
    return (
        f"it answered with status {status[1]}" if status else "it could not be reached, or refused the notice"
    )


if __name__ == "__main__":
    failure = send(msgspec.json.decode(sys.stdin.buffer.read(), type=Message | Alert))
    print(failure, flush=True)
    os._exit(1 if failure else 0)  # The sooner that this is recorded, the less likely a repeat after a crash.
