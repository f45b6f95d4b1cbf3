"""`--notify`, with a real mail server and real web servers on loopback."""

import asyncio
import email
import email.policy
import signal
import threading

import pytest
from aiosmtpd.smtp import SMTP

from harness import webhook
from harness.waiting import until

pytestmark = pytest.mark.full


@pytest.fixture
def web():
    with webhook.serve() as server:
        yield server


class Mailbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(
            (envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default))
        )
        return "250 OK"


@pytest.fixture
def mail():
    mailbox = Mailbox()
    loop = asyncio.new_event_loop()
    listen = loop.create_server(lambda: SMTP(mailbox, hostname="test", loop=loop), "127.0.0.1", 0)
    server = loop.run_until_complete(listen)
    mailbox.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield mailbox
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
    loop.close()


def configure(lab, text):
    (lab.admin.folder.path / "config.toml").write_text(text)
    assert "restart" not in lab.admin.harvester("reload").finish().err


def test_an_end_is_told_by_mail_and_webhook_once_the_admin_allows_it(pool, web, mail):
    ada = pool.enrol("ada")
    hook = f"http://{web.address}/a%2Fb/s3cret?key=s3cret"
    refusal = ada.remote_run("--notify", hook, "true").refusal()
    assert f"http://{web.address}; ask its admin" in refusal and "s3cret" not in refusal
    assert ada.json("jobs") == []

    configure(
        pool,
        f'notify-allow = ["http://{web.address}", "ntfy://{web.address}", "mailto:*@lab.test"]\n'
        f'mail-server = "mailto://{mail.address}?from=pool@lab.test"\n',
    )
    name = "<b>run</b>\r\nBcc: eve@lab.test"
    urls = (hook, f"ntfy://{web.address}/s3cret", "mailto:ada+x@lab.test")
    job = ada.submit("--name", name, *(f"--notify={url}" for url in urls), "--array", "1-3", "false")
    until(lambda: mail and len(web.posts) == 2, "the notices")

    ((recipients, message),) = mail
    assert recipients == ["ada+x@lab.test"]
    assert message["Subject"] == f"Harvester job {job} failed with exit code 1"
    assert (message.get_content_type(), message["Bcc"]) == ("text/plain", None)
    assert r"Name: <b>run</b>\r\nBcc: eve@lab.test" in message.get_content()
    posts = dict(web.posts)
    sent = posts["/a%2Fb/s3cret?key=s3cret"]
    assert (sent["job"], sent["name"], sent["state"], sent["exit_code"]) == (job, name, "failed", 1)
    assert posts["/"]["topic"] == "s3cret"

    shown = [pool.admin.do(*words, "--json") for words in (["show", job], ["why", job], ["jobs"], ["top"])]
    assert "s3cret" not in "".join(shown) + pool.transcript()
    stored = (path for path in pool.agents["a"].folder.path.rglob("*") if path.is_file())
    assert not any(b"s3cret" in path.read_bytes() for path in stored)


def test_a_notice_outlasts_a_hang_a_crash_and_a_redirect(lab, web):
    configure(lab, f'notify-allow = "http://{web.address}"')
    job = lab.admin.submit("--notify", f"http://{web.address}/s3cret", "true")
    web.may_answer.clear()
    lab.admin.do("hold", job)
    until(lambda: web.posts, "the first try")
    assert lab.job(job).state == "held", "the coordinator answers while the webhook hangs"

    lab.admin.daemon.stop(signal.SIGKILL)
    web.status = 307
    web.may_answer.set()
    lab.restart_coordinator()
    until(lambda: "was not sent: it answered with status 307" in lab.admin.do("why", job), "the failure")
    web.status = 200
    until(lambda: f"the notice to http://{web.address} was sent" in lab.admin.do("why", job), "the next try")
    assert {(path, sent["state"]) for path, sent in web.posts} == {("/s3cret", "held")}
    assert "s3cret" not in lab.admin.do("why", job) + lab.transcript()

    configure(lab, "")
    lab.admin.do("cancel", job)
    until(lambda: "no longer allows it" in lab.admin.do("why", job), "the refusal")
    assert all(sent["state"] == "held" for _, sent in web.posts)
