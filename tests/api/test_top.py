"""The screen of `harvester top`, and what the listing of machines says of a full one."""

from rich.cells import cell_len

from harvester.cli.top_page import page
from harvester.protocol import messages


def screen(user, width=80, height=24):
    return [line.plain for line in page(user.ask(messages.AskOverview()).overview, width, height)]


def test_a_full_machine_does_not_read_idle(ada, agent):
    agent.report()
    assert "idle" in "".join(screen(ada))
    ada.submit()
    agent.start()
    (machine,) = ada.ask(messages.ListMachines()).machines
    assert (machine.state, machine.busy_cpus) == ("available", 1) and machine.reason.startswith("full")
    lines = screen(ada)
    assert lines[:3] == ["machines: 1 full", "jobs: 1 running", f"cpus: [{'#' * 20}] 1 of 1 in use"]
    assert "idle" not in "".join(lines)


def test_long_and_wide_names_fit_the_screen_and_leave_room_for_the_last_column(site, ada, agent):
    verbose = site.enrol("a" * 60)
    verbose.submit(name="\N{CJK UNIFIED IDEOGRAPH-5B9F}" * 100)
    agent.start()
    for _ in range(30):
        ada.submit(name="long " * 100)
    lines = screen(site.admin)
    assert len(lines) == 24 and max(map(cell_len, lines)) <= 80
    assert any(line.endswith("on desk") for line in lines)
    assert lines[-1] == f"and {31 - sum('queued' in line or 'running' in line for line in lines[2:])} more"
