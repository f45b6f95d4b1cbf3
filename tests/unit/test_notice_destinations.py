"""Which URLs of `--notify` the admin's settings let through. Nothing is sent here."""

import pytest

from harvester.errors import HarvesterError
from harvester_coordinator.notices.destinations import NoticePolicy

ALLOWED = [
    "https://Hooks.lab.test/",
    "ntfy://ntfy.lab.test:81",
    "mailto:*@lab.test",
    "mailto:bo@else.test",
    "slack://",
]
POLICY = NoticePolicy(ALLOWED, "mailtos://user:secret@smtp.lab.test?from=pool@lab.test")


@pytest.mark.parametrize(
    ("url", "origin"),
    [
        ("https://hooks.lab.test/a/secret?b=secret", "https://hooks.lab.test"),
        ("HTTPS://ada:secret@HOOKS.lab.test:443", "https://hooks.lab.test"),
        ("ntfy://ntfy.lab.test:81/secret?token=secret", "ntfy://ntfy.lab.test:81"),
        ("mailto:ada+runs@LAB.test", "mailto:*@lab.test"),
        ("mailto:bo@else.test", "mailto:*@else.test"),
        ("slack://secret/secret/secret/#runs", "slack://"),
    ],
)
def test_an_allowed_url_is_named_without_its_secrets_and_by_default_is_refused(url, origin):
    assert POLICY.destination(url).origin == origin
    with pytest.raises(HarvesterError, match=r"ask its admin .* notify-allow") as refusal:
        NoticePolicy().destination(url)
    assert origin in str(refusal.value) and "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.lab.test.else.test/secret",
        "https://hooks.lab.test:secret@else.test/",
        "https://else.test\\@hooks.lab.test/secret",
        "https://else.test#@hooks.lab.test/secret",
        "https://hooks.lab.test:8443/secret",
        "https://hooks.lab.test:99999/secret",
        "http://hooks.lab.test/secret",
        "https://hooks.lab.test/secret https://else.test",
        "https://hooks.lab.test/secret\n",
        "ntfy://ntfy.lab.test:81/secret?mode=cloud",
        "ntfy://ntfy.lab.test:81/secret?redirect=yes",
        "slack://secret/secret/secret?template=/some/file",
        "discord://secret/secret",
        "mailto:ada@else.test",
        "mailto:ada@lab.test,ada@else.test",
        "mailto:ada@lab.test?smtp=else.test",
        "mailto://ada:secret@lab.test",
        "mailto:*@lab.test",
        "mailto:o'neil@lab.test",  # Apprise would send this to neil.
        "syslog://",
        "secret",
    ],
)
def test_a_url_that_leads_elsewhere_is_refused_and_not_quoted(url):
    with pytest.raises(HarvesterError) as refusal:
        POLICY.destination(url)
    assert "secret" not in str(refusal.value)


def test_a_parameter_cannot_be_smuggled_inside_another_or_the_host_be_taken_for_a_topic():
    url = POLICY.destination("ntfy://ntfy.lab.test:81?token=a;mode=cloud").url
    assert url == "ntfy://ntfy.lab.test:81?token=a%3Bmode%3Dcloud&mode=private"


@pytest.mark.parametrize(
    "entry", ["hooks.lab.test", "https://hooks.lab.test/only/this", "https://", "dbus://", "*"]
)
def test_an_entry_that_would_not_mean_what_it_says_is_refused(entry):
    with pytest.raises(HarvesterError, match="notify-allow, entry 2"):
        NoticePolicy(["slack://", entry])


@pytest.mark.parametrize(
    "url", ["smtp.lab.test", "mailtos://a:secret@smtp.lab.test", "https://lab.test?from=a@lab.test"]
)
def test_a_mail_server_needs_its_scheme_and_a_sender(url):
    with pytest.raises(HarvesterError, match="mail-server") as refusal:
        NoticePolicy([], url)
    assert "secret" not in str(refusal.value)


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["http", "https", "json", "forms", "ntfys", "gotify", "mmosts", "mailtos"])
def test_apprise_reads_the_host_and_port_that_were_checked(scheme):
    import apprise

    destination = NoticePolicy([f"{scheme}://lab.test:81"]).destination(
        f"{scheme}://ada:pw@lab.test:81/token"
    )
    service = apprise.Apprise.instantiate(destination.url)
    assert (service.host, service.port, service.secure) == ("lab.test", 81, scheme.endswith("s"))
