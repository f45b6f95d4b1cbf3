"""The web page, in a real Chromium."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.waiting import DEADLINE_S
from harness.web import Web, chromium

pytestmark = pytest.mark.full

MARKUP = "<img src=x onerror=alert(1)>"
COUNTING = 'n=0; while :; do n=$((n + 1)); echo "step $n" | tee -a steps.txt; sleep 0.2; done'
PAGES = ("#/", "#/jobs", "#/machines", "#/users", "#/report")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that must end with no script error, dialog, broken policy, cookie or request to another host."""
    context = browser.new_context()
    context.set_default_timeout(1000 * DEADLINE_S)
    page = context.new_page()
    faults = []
    addresses = []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    cookies = context.cookies()
    context.close()
    assert not faults and not cookies
    assert len({re.match(r"(?:blob:)?(\w+://[^/]+)", address)[1] for address in addresses}) == 1
    assert not any("token=" in address for address in addresses[1:])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def state_of(page):
    return page.locator(".page > .row > .badge")


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"the Tab key does not reach {target}")


def test_a_job_is_followed_and_steered(pool, page):
    web = Web(pool.admin)
    job = web.submit("sh", "-c", COUNTING, name="counting")
    page.goto(web.url)
    page.get_by_role("link", name="counting").click()
    assert "token" not in page.url
    expect(page.locator(".log")).to_contain_text("step 5")
    with page.expect_download() as live:
        button(page, "steps.txt").click()
    assert Path(live.value.path()).read_text().startswith("step 1\nstep 2\n")

    pool.server("b")
    button(page, "Migrate").click()
    page.get_by_label("Destination").select_option("b")
    button(page, "Move the job").click()
    expect(page.get_by_label("Timeline")).to_contain_text("a → b")
    expect(page.get_by_label("Memory").locator(".chart")).to_be_visible()
    steps = re.findall(r"step (\d+)\n", page.locator(".log").text_content())
    assert steps == [str(number) for number in range(1, len(steps) + 1)]
    expect(page.locator(".log")).to_contain_text(f"step {len(steps) + 3}")

    button(page, "Hold").click()
    expect(state_of(page)).to_have_text("held")
    button(page, "Release").click()
    expect(state_of(page)).to_have_text("running")
    button(page, "Cancel").click()
    button(page, "Go back").click()
    assert pool.job(job).state == "running"
    button(page, "Cancel").click()
    button(page, "Cancel the job").click()
    expect(state_of(page)).to_contain_text("cancelled")
    button(page, "Retry").click()
    expect(state_of(page)).to_have_text("running")


def test_the_report_is_shown_for_a_period_and_downloaded(pool, page):
    pool.enrol(MARKUP).remote_run("sleep", "1").finish()
    web = Web(pool.admin)
    assert web.json("/report", since="1h", by="machine")["by_machine"][0]["cpu_hours"] > 0
    assert web.api.get("/report", params={"since": "soon"}).status_code == 400
    page.goto(web.url)
    page.get_by_role("link", name="Report").click()
    expect(page.locator("tbody td").first).to_have_text(MARKUP)
    button(page, "Machine").click()
    expect(page.locator("tbody td").first).to_have_text("a")
    with page.expect_download() as saved:
        button(page, "Download CSV").click()
    assert Path(saved.value.path()).read_text() == pool.admin.do("report", "--by", "machine", "--csv")
    button(page, "Dates").click()
    page.get_by_label("To", exact=True).fill("2020-01-31")
    expect(page.get_by_text("Nothing ran in this period")).to_be_visible()


def test_the_admin_searches_and_drains_by_keyboard_alone(pool, page):
    ada = pool.enrol("ada")
    ada.submit("--name", "alpha", "--gpus", "1", "true")
    ada.submit("--name", "beta", "--gpus", "1", "true")
    page.goto(Web(pool.admin).url)
    tab_to(page, page.get_by_role("link", name="Jobs", exact=True))
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.keyboard.type("/alp", delay=100)
    expect(page.locator("tbody tr")).to_have_count(1)
    alpha = page.get_by_role("link", name="alpha", exact=True)
    tab_to(page, alpha)
    ada.submit("--name", "alpine", "--gpus", "1", "true")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(alpha).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".note")).to_contain_text("GPU")

    tab_to(page, page.get_by_role("link", name="Machines", exact=True))
    page.keyboard.press("Enter")
    tab_to(page, button(page, "Drain a"))
    page.keyboard.press("Enter")
    tab_to(page, button(page, "Drain the machine"))
    page.keyboard.press("Enter")
    expect(button(page, "End drain a")).to_be_focused()
    assert pool.machine("a").state == "draining"
    page.keyboard.press("Enter")
    pool.await_machine("a", "available")


def test_what_a_job_writes_stays_text(pool, page):
    web = Web(pool.enrol(MARKUP))
    files = {f"{MARKUP}.html": "<script>alert(2)</script>", "plot.svg": '<svg onload="alert(3)"/>'}
    job = web.submit("echo", MARKUP, name=MARKUP, files=files)
    pool.await_job(job, "done")
    page.goto(web.url + "#/jobs")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator(".log")).to_have_text(MARKUP)
    for name, content in files.items():
        with page.expect_download() as saved:
            button(page, name).click()
        assert Path(saved.value.path()).read_text() == content
    assert page.locator("main img").count() == 0 and len(page.context.pages) == 1
    page.get_by_role("link", name="Machines").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    assert button(page, "Drain a").count() == 0


def test_an_array_and_every_page_fit_a_phone_in_both_themes(pool, page):
    web = Web(pool.admin)
    name = "a-name-with-no-spaces-" * 8
    job = pool.admin.submit(
        "--name", name, "--grid", "rate=1,2,3", "sh", "-c", "echo got {rate}; [ {rate} != 2 ]"
    )
    pool.await_job(job, "failed")
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(web.url)
    for address in (*PAGES, f"#/jobs/{job}"):
        page.goto(f"{web.origin}/{address}")
        page.reload()
        expect(page.locator("main .card").first).to_be_visible()
        expect(page.get_by_text("Loading…")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address
    expect(page.get_by_role("img", name="2 done, 1 failed")).to_be_visible()
    button(page, "task 2").click()
    expect(page.locator(".log")).to_have_text("got 2")

    light, dark = "rgb(244, 246, 245)", "rgb(15, 20, 19)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    button(page, "Light theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_empty_and_error_states_say_what_to_do(lab, page):
    web = Web(lab.admin)
    main = page.locator("main")
    page.goto(web.origin)
    page.get_by_label("Token").fill(web.token)
    button(page, "Sign in").click()
    expect(main).to_contain_text("harvester invite --role agent")
    expect(main).to_contain_text("remote-run train.py")
    for address, text in [
        ("#/jobs?search=nothing", "No job matches"),
        ("#/jobs/0123abcd", "You have no job '0123abcd'"),
        ("#/nowhere", "There is no such page"),
        ("#/jobs", "No jobs yet"),
    ]:
        page.goto(f"{web.origin}/{address}")
        expect(main).to_contain_text(text)

    lab.admin.daemon.stop()
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the coordinator")
    lab.restart_coordinator()
    web.submit("true", name="after the outage")
    expect(main).to_contain_text("after the outage")
    expect(page.get_by_role("alert")).to_be_hidden()
    web.command.stop()
    expect(page.get_by_role("alert")).to_contain_text("`harvester web` is still running")
    Web(lab.admin, "--listen", f"127.0.0.1:{web.port}")
    expect(main).to_contain_text("This page needs its token")


def test_a_service_shows_its_copies_and_their_logs(pool, page):
    pool.server("b")
    web = Web(pool.admin)
    job = web.submit("sh", "-c", 'echo "up on $HARVESTER_MACHINE"; sleep 1000', service=True, copies=2)
    page.goto(f"{web.url}#/jobs/{job}")
    expect(page.get_by_text("healthy", exact=True)).to_have_count(2)
    for copy in pool.job(job).copies:
        button(page, f"copy {copy.copy}").click()
        expect(page.locator(".log")).to_have_text(f"up on {copy.machine}")
