"""A member's `harvester web`, and a real Chromium to look at it with."""

import contextlib
import shutil
from urllib.parse import urlsplit

import httpx

from harness.waiting import DEADLINE_S, until

_QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")


class Web:
    """A running server. `api` is a client that sends its token."""

    def __init__(self, member, *flags, verify=True, **options):
        self.command = member.harvester("web", *flags, **options)
        until(lambda: "\n" in self.command.out or self.command.process.poll() is not None, "the web server")
        assert self.command.process.poll() is None, self.command.err
        self.url = self.command.out.splitlines()[0]
        self.origin, self.token = self.url.split("/?token=")
        self.port = urlsplit(self.url).port
        self.api = httpx.Client(
            base_url=f"{self.origin}/api/v1",
            headers={"Authorization": f"Bearer {self.token}"},
            timeout=DEADLINE_S,
            trust_env=False,
            verify=verify,
        )
        member.lab.cleanup.callback(self.api.close)

    def json(self, path, /, **query):
        answer = self.api.get(path, params=query)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def submit(self, *command, **options):
        answer = self.api.post("/jobs", json={"command": command, **options})
        assert answer.status_code == 201, answer.text
        return answer.json()["id"]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium")
    assert program, "scripts/test --full installs Chromium"
    expect.set_options(timeout=1000 * DEADLINE_S)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()
