"""`harvester web` as programs use it: its guards, the REST API and the metrics."""

import base64
import http.client
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.index import Index
from harness.systems import SYSTEMS
from harness.web import Web

JOB_PAGES = ("", "/progress", "/why", "/use", "/tasks", "/logs/stdout", "/files", "/file?path=secret.txt")
JOB_ACTIONS = ("cancel", "hold", "release", "retry", "migrate")


def status_of(web, target, method="GET", **headers):
    """Sends the target exactly as it is written, which httpx would not."""
    connection = http.client.HTTPConnection("127.0.0.1", web.port)
    connection.request(method, target, headers=headers)
    status = connection.getresponse().status
    connection.close()
    return status


def metrics_of(web):
    families = text_string_to_metric_families(web.api.get(f"{web.origin}/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_every_route_needs_the_token_and_the_right_host_and_origin(lab):
    web = Web(lab.admin)
    bearer = {"Authorization": f"Bearer {web.token}"}
    job = web.submit("true")
    described = web.json("/openapi.json")["paths"]
    routes = [
        (path.format(job=job, machine="a", stream="stdout"), method.upper())
        for path, methods in described.items()
        for method in methods
    ]
    assert len(routes) > 20
    for path, method in [*routes, ("/", "GET"), ("/metrics", "GET"), ("/api/v1/openapi.json", "GET")]:
        assert status_of(web, path, method) == 401, path
        assert status_of(web, path, method, Authorization=f"Bearer {web.token[:-1]}é") == 401, path
        assert status_of(web, path, method, **bearer, Host=f"evil.example:{web.port}") == 403, path
        for origin in ("http://evil.example", f"http://127.0.0.1:{web.port + 1}", "null"):
            assert status_of(web, path, method, **bearer, Origin=origin) == 403, path
    assert web.json(f"/jobs/{job}")["state"] == "queued"

    assert web.api.options("/jobs").headers["allow"] == "GET, OPTIONS, POST"
    assert status_of(web, f"/api/v1/jobs?token={web.token}") == 401
    assert status_of(web, "/static/../api/v1/jobs") == 401
    assert status_of(web, "/static/%2e%2e/tokens.py", **bearer) == 404
    assert (
        status_of(web, "/api/v1/jobs", **bearer, Host="localhost:8000", Origin="http://localhost:8000") == 200
    )
    page = httpx.get(web.url, trust_env=False)
    assert page.status_code == 200 and "set-cookie" not in page.headers
    assert page.headers["referrer-policy"] == "no-referrer"
    assert "default-src 'none'; script-src 'self';" in page.headers["content-security-policy"]
    assert web.token not in page.text + web.command.err


@pytest.mark.full
def test_a_job_is_submitted_with_files_and_read_back(pool):
    web = Web(pool.admin)
    files = {
        "run.sh": '#!/bin/sh\ncat data/in.bin >out.bin; echo "$WORD"; echo oops >&2; ls\n',
        "data/in.bin": {"base64": base64.b64encode(bytes(range(256))).decode()},
        "page.html": "<script>alert(1)</script>",
    }
    job = web.submit("./run.sh", files=files, env={"WORD": "hello"}, name="first", memory="200M", retries=1)
    pool.await_job(job, "done")
    assert web.json(f"/jobs/{job}") == pool.admin.json("show", job)
    assert web.json("/jobs") == pool.admin.json("jobs")
    assert web.json(f"/jobs/{job}")["memory_bytes"] == 200 << 20
    assert [each.keys() for each in web.json("/machines")] == [
        each.keys() for each in pool.admin.json("machines")
    ]
    assert web.api.get(f"/jobs/{job}/logs/stdout").text == "hello\ndata\nout.bin\npage.html\nrun.sh\n"
    assert web.api.get(f"/jobs/{job}/logs/stderr?tail=3").text == "ps\n"
    assert [each["name"] for each in web.json(f"/jobs/{job}/files", path="data")["entries"]] == ["in.bin"]
    assert web.api.get(f"/jobs/{job}/file?path=out.bin").content == bytes(range(256))
    assert web.api.get(f"/jobs/{job}/file?path=none").status_code == 404
    assert web.api.get(f"/jobs/{job}/file?path=../../../etc/passwd").status_code == 400
    headers = web.api.get(f"/jobs/{job}/file?path=page.html").headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"].startswith("attachment")
    assert "sandbox" in headers["content-security-policy"]

    script = web.submit("job.py", files={"job.py": "print(6 * 7)"})
    array = web.submit("sh", "-c", "echo task $HARVESTER_TASK", array="4-6")
    pool.await_job(script, "done")
    pool.await_job(array, "done")
    assert web.api.get(f"/jobs/{script}/logs/stdout").text == "42\n"
    assert web.json(f"/jobs/{array}/tasks") == pool.admin.json("tasks", array)
    assert web.api.get(f"/jobs/{array}/logs/stdout?task=5").text == "task 5\n"
    assert "?task=" in web.api.get(f"/jobs/{array}/logs/stdout").json()["error"]
    assert [each["id"] for each in web.json("/jobs", search="first")] == [job]
    assert web.json("/jobs", state=["queued", "failed"]) == web.json("/jobs", since="1ms") == []
    assert len(web.json("/jobs", since="1h", limit=0)) == len(web.json("/jobs", since=3600)) == 3
    newest = web.json("/search", limit=2)
    assert [each["id"] for each in newest["jobs"]] == [array, script]
    assert [each["id"] for each in web.json("/search", before=newest["more_before"])["jobs"]] == [job]


@pytest.mark.full
def test_a_submission_takes_nothing_from_the_servers_machine(pool):
    pool.write({"secret.txt": "private"})
    web = Web(pool.admin, env={"SECRET": "private"})
    secret = str(pool.project / "secret.txt")
    for fields, complaint in [
        ({"input": [secret]}, "input"),
        ({"image": secret}, "image"),
        ({"extra": ["all"]}, "extra"),
        ({"env": ["SECRET"]}, "env"),
        ({"python": "../python"}, "absolute path"),
        ({"files": {"../up": ""}}, "relative path"),
        ({"files": {secret: ""}}, "relative path"),
        ({"files": {"a": "", "a/b": ""}}, "both as a file and as a folder"),
        ({"cpus": 0}, "invalid value for cpus"),
        ({"command": []}, "command"),
    ]:
        answer = web.api.post("/jobs", json={"command": ["true"]} | fields)
        assert answer.status_code == 400 and complaint in answer.json()["error"], answer.text
    assert "has no body" in web.api.post("/jobs").json()["error"]
    assert "not valid JSON" in web.api.post("/jobs", content="command=true").json()["error"]
    assert "openapi.json lists them" in web.api.post("/job").json()["error"]
    assert web.json("/jobs") == []
    job = web.submit("sh", "-c", 'ls -A; echo "[$SECRET]"; cat secret.txt "$0"', secret)
    pool.await_job(job, "failed")
    assert web.api.get(f"/jobs/{job}/logs/stdout").text == "[]\n"


@pytest.mark.full
def test_requirements_are_pinned_and_installed_but_nothing_is_built_on_the_server(lab):
    index = Index(lab)
    lab.env["UV_DEFAULT_INDEX"] = index.url
    index.wheel("alpha", "1.0", requires=["gamma"])
    index.wheel("alpha", "2.0")
    index.wheel("gamma", "1.5")
    index.source("beta", "1.0", f"open({str(lab.root / 'built')!r}, 'w')")
    lab.server("a")
    web = Web(lab.admin)
    files = {
        "job.py": "import alpha, gamma; print(alpha.VERSION, gamma.VERSION)",
        "requirements.txt": "\N{BYTE ORDER MARK}# Needed:\r\nAlpha <2  # old\r\nnone; os_name == 'other'\r\n",
    }
    job = web.submit("job.py", files=files)
    lab.await_job(job, "done")
    assert web.api.get(f"/jobs/{job}/logs/stdout").text == "1.0 1.5\n"

    unfit = ("-r other.txt", f"--index-url {index.url}", f"alpha @ {index.url}/a.whl", "./alpha", "a.tar.gz")
    for line, complaint in [("beta", "beta"), ("alpha>5", "alpha"), *((each, "line 2") for each in unfit)]:
        request = {"command": ["true"], "files": {"requirements.txt": f"gamma\n{line}"}}
        answer = web.api.post("/jobs", json=request)
        assert answer.status_code == 400 and complaint in answer.json()["error"], answer.text
    assert len(web.json("/jobs")) == 1 and not (lab.root / "built").exists()


@pytest.mark.full
def test_a_user_reaches_no_job_of_anothers_and_cannot_drain(pool):
    ada, ben, admin = (Web(member) for member in (pool.enrol("ada"), pool.enrol("ben"), pool.admin))
    job = ada.submit("sh", "-c", "echo private; sleep 1000", files={"secret.txt": "private"})
    pool.await_output(job, "private")
    for page in JOB_PAGES:
        assert ben.api.get(f"/jobs/{job}{page}").status_code == 404, page
    for action in JOB_ACTIONS:
        assert ben.api.post(f"/jobs/{job}/{action}").status_code == 404, action
    assert ben.api.post("/jobs", json={"command": ["true"], "after": [job]}).status_code == 404
    for listing in ("/jobs", "/jobs?user=ada", "/search?search=private", "/overview"):
        assert job not in ben.api.get(listing).text and job in admin.api.get(listing).text
    assert metrics_of(ben)["harvester_jobs", "running"] == 0
    assert status_of(ada, "/api/v1/jobs", Authorization=f"Bearer {ben.token}") == 401
    assert ben.api.post("/machines/a/drain").status_code == 403
    assert (pool.job(job).state, pool.machine("a").state) == ("running", "available")
    for allowed in (ada, admin):
        assert allowed.api.get(f"/jobs/{job}/file?path=secret.txt").text == "private"
    assert "a is draining" in admin.api.post("/machines/a/drain").json()["note"]


@pytest.mark.full
def test_pages_share_answers_and_other_callers_get_fresh_ones(lab):
    web = Web(lab.admin)
    seen = web.json("/changes")

    def wait_as_a_page(_):
        return web.api.get("/changes", params=seen, headers={"Harvester-Revision": "1"}).json()

    with ThreadPoolExecutor(5) as threads:
        answers = threads.map(wait_as_a_page, range(5))
        job = web.submit("true")
        assert all(answer["jobs"] != seen["jobs"] for answer in answers)
    assert web.api.get("/jobs", headers={"Harvester-Revision": "1"}).json()[0]["state"] == "queued"
    web.api.post(f"/jobs/{job}/cancel")
    assert web.json("/jobs")[0]["state"] == "cancelled"
    assert web.api.get("/jobs", headers={"Harvester-Revision": "2"}).json()[0]["state"] == "cancelled"


@pytest.mark.full
def test_promtool_accepts_the_metrics_with_the_coordinator_up_or_down(pool):
    def check():
        text = web.api.get(f"{web.origin}/metrics").content
        subprocess.run([SYSTEMS / "prometheus/usr/bin/promtool", "check", "metrics"], input=text, check=True)
        return metrics_of(web)

    pool.enrol('a "b" \\c')
    web = Web(pool.admin)
    pool.await_job(web.submit("sleep", "1000"), "running")
    values = check()
    assert values["harvester_up",] == values["harvester_jobs", "running"] == 1
    assert values["harvester_machines", "available"] == values["harvester_user_running_tasks", "admin"] == 1
    assert values["harvester_user_running_tasks", 'a "b" \\c'] == 0
    pool.admin.daemon.stop()
    assert check() == {("harvester_up",): 0}
    assert web.api.get("/jobs").status_code == 503
    pool.restart_coordinator()
    assert len(web.json("/jobs")) == 1


@pytest.mark.full
def test_schemathesis_finds_no_fault(lab):
    """No machine has joined, so none of the commands that it makes up is run."""
    web = Web(lab.admin)
    web.submit("true", array="1-3")
    web.submit("true", files={"a.txt": "a"})
    lab.write({"schemathesis.toml": SCHEMATHESIS_SETTINGS})
    run = lab.admin.start(
        *(SYSTEMS / "schemathesis/bin/schemathesis", "run", f"{web.origin}/api/v1/openapi.json"),
        *("--header", f"Authorization: Bearer {web.token}", "--max-examples", "25", "--seed", "1"),
        # A schema cannot say which options go together, or that a job is in no state to be retried.
        *("--checks", "all", "--exclude-checks", "positive_data_acceptance"),
    )
    assert run.process.wait() == 0, run.out
    assert "Traceback" not in web.command.err


SCHEMATHESIS_SETTINGS = """
    [[operations]]
    include-path-regex = "/jobs/.job."
    exclude-path = "/api/v1/jobs/{job}/file"
    parameters = { job = "last" }

    [[operations]]
    include-path = "/api/v1/jobs/{job}/file"
    parameters = { job = "last", path = "a.txt" }

    # Given both revisions, this waits for a change.
    [[operations]]
    include-path = "/api/v1/changes"
    generation.max-examples = 2
"""


@pytest.mark.full
def test_another_address_needs_tls_and_a_token_file_outlasts_a_restart(lab):
    assert "--cert" in lab.admin.harvester("web", "--listen", "0.0.0.0:0").refusal()
    assert "HOST:PORT" in lab.admin.harvester("web", "--listen", "8080").refusal()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "in use"
            in lab.admin.harvester("web", "--listen", f"127.0.0.1:{taken.getsockname()[1]}").refusal()
        )
    lab.write({"wrong.pem": "no certificate"})
    assert "PEM" in lab.admin.harvester("web", "--cert", "wrong.pem").refusal()
    lab.admin.start(
        *(
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ed25519",
            "-nodes",
            "-subj",
            "/CN=pool",
            "-keyout",
            "key.pem",
        ),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-out", "cert.pem"),
    ).finish()
    flags = ("--cert", "cert.pem", "--key", "key.pem", "--token-file", "token", "--hostname", "127.0.0.1")
    trust = ssl.create_default_context(cafile=lab.project / "cert.pem")
    first = Web(lab.admin, *flags, "--hostname", "pool.example", verify=trust)
    assert first.url.startswith("https://") and first.json("/jobs") == []
    assert first.api.get("/jobs", headers={"Host": "pool.example"}).status_code == 200
    first.command.stop()
    assert "Traceback" not in first.command.err
    assert Web(lab.admin, *flags, verify=trust).token == first.token == lab.read("token")


@pytest.mark.full
def test_a_missing_extra_is_named(lab):
    without = "import sys; sys.modules['litestar'] = None; from harvester.cli.main import main; main()"
    assert "pip install '.[web]'" in lab.admin.start(sys.executable, "-c", without, "web").refusal()
