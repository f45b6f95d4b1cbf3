"""A job finds what its submitter's login would have given it."""

import socket
import stat

import pytest

from harness.lab import BIN
from harvester.model import LOCALE_VARIABLES

NO_LOCALE = dict.fromkeys(LOCALE_VARIABLES, "")
ADA = NO_LOCALE | {"USER": "ada", "LOGNAME": "ada", "SHELL": "/bin/bash", "TERM": "vt100", "TZ": "Asia/Tokyo"}
TELLS = 'echo "$USER $LOGNAME $SHELL $TERM $(date -d @0 +%H) $(umask) ${TOKEN-unset} $(printenv HOSTNAME)"'
TOLD = f"ada ada /bin/bash vt100 09 0027 unset {socket.gethostname()}\n"


def under_umask(lab, *command, env):
    return lab.admin.start("sh", "-c", 'umask 027; exec "$@"', "sh", *command, env=env).finish()


@pytest.mark.parametrize(
    ("flags", "count"), [((), 1), pytest.param(("--array", "1-40"), 40, marks=pytest.mark.full)]
)
def test_jobs_and_tasks_have_the_submitters_name_zone_and_umask_but_no_other_variable(pool, flags, count):
    run = under_umask(pool, BIN / "remote-run", *flags, "bash", "-uc", TELLS, env=ADA | {"TOKEN": "secret"})
    assert run.out == TOLD * count


def test_an_executors_calls_have_them_too(pool):
    calls = f"""
        import harvester, subprocess
        with harvester.Executor() as pool:
            told = pool.submit(subprocess.check_output, ["bash", "-uc", {TELLS!r}], text=True)
            print(told.result(), end="")
    """
    pool.write({"calls.py": calls})
    assert under_umask(pool, "python", "calls.py", env=ADA).out == TOLD


def test_a_new_file_has_the_mode_that_the_submitters_umask_gives_it(pool):
    under_umask(pool, BIN / "remote-run", "touch", "new", env={})
    assert stat.S_IMODE((pool.project / "new").stat().st_mode) == 0o640


@pytest.mark.parametrize(("hard", "wanted", "given"), [("unlimited",) * 3, ("32768", "65536", "32768")])
def test_a_job_has_the_submitters_stack_as_far_as_the_machine_allows(lab, hard, wanted, given):
    limited = f'ulimit -S -s 8192; ulimit -H -s {hard}; exec "$@"'
    lab.server("a", program=("sh", "-c", limited, "sh", BIN / "harvester"))
    command = (BIN / "remote-run", "sh", "-c", "ulimit -s")
    run = lab.admin.start("sh", "-c", f'ulimit -S -s {wanted}; exec "$@"', "sh", *command)
    assert run.finish().out == f"{given}\n"


def test_a_shell_that_the_machine_lacks_is_replaced_and_the_users_own_choice_wins(pool):
    command = ("--env", "TZ=UTC", "printenv", "SHELL", "TZ")
    assert pool.admin.remote_run(*command, env=ADA | {"SHELL": "/bin/nosh"}).finish().out == "/bin/sh\nUTC\n"


def test_the_agents_locale_does_not_reach_a_submitter_who_has_none(lab):
    lab.server("a", program=("env", "LANG=C.UTF-8", BIN / "harvester"))
    count = ("sh", "-c", "printf '\\303\\251' | wc -m")
    assert lab.admin.remote_run(*count, env=NO_LOCALE).finish().out == "2\n"
    assert lab.admin.remote_run(*count, env=NO_LOCALE | {"LANG": "C.UTF-8"}).finish().out == "1\n"


def submitter_with_locale(lab, name):
    """Only the submitter has this German locale installed."""
    (folder := lab.root / "locales").mkdir()
    lab.start("localedef", "localedef", "-i", "de_DE", "-f", "ISO-8859-1", folder / name).finish()
    return NO_LOCALE | {"LOCPATH": str(folder), "LANG": name}


def test_a_locale_that_the_machine_lacks_sorts_and_formats_as_it_does_locally(pool):
    german = submitter_with_locale(pool, "de_DE")
    script = ("bash", "-c", "printf 'B\\na\\n' | sort; printf '%.1f\\n' 2")
    assert pool.admin.start(*script, env=german).finish().out == "a\nB\n2,0\n"
    assert pool.admin.remote_run(*script, env=german).finish().out == "a\nB\n2,0\n"
    not_installed = NO_LOCALE | {"LANG": "de_DE"}
    assert pool.admin.remote_run(*script, env=not_installed).finish().out == "B\na\n2.0\n"


def test_the_submitter_is_told_of_a_locale_that_cannot_be_had(pool):
    run = pool.admin.remote_run("printenv", "LANG", env=submitter_with_locale(pool, "xx_XX")).finish()
    assert run.out == "C.UTF-8\n"
    assert "neither the locale xx_XX nor its source" in run.err
