"""`module` and `ml` in real shells, which run a plan's own command and stand-ins without a pool."""

import subprocess

import pytest

from harness.real_slurm import WITH_LMOD
from harness.slurm_scripts import FOLDER, plan_of
from harvester.batch_files.slurm.context import Pool
from harvester.config.config_file import ConfigFile
from harvester.errors import HarvesterError
from harvester.model.modules import Module
from harvester_coordinator.config import modules

SHELLS = ["/bin/bash", "/bin/sh", "/usr/bin/env bash", "/bin/bash -eu"]


@pytest.fixture
def run(tmp_path):
    def run(script, pool, before=(), **variables):
        plan = plan_of(script, pool=pool)
        for name, text in {**plan.stand_ins, "job.sh": plan.rewritten[FOLDER / "job.sh"].decode()}.items():
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        command = [word.replace(str(FOLDER), str(tmp_path)) for word in plan.tasks[0].command]
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "TMPDIR": tmp_path, "HOME": tmp_path, **variables}
        done = subprocess.run([*before, *command], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr, plan.notices

    return run


@pytest.fixture
def described():
    return Pool(
        modules={
            "solver/2": Module({"SEARCH": ("/usr", "/etc")}, {"SOLVER": "two $x's"}),
            "solver/1": Module({"SEARCH": ("/var",)}, {"SOLVER": "one"}),
            "python": Module(),
            "absent": Module({"SEARCH": ("/no/such/folder",)}),
        }
    )


@pytest.mark.parametrize("shell", SHELLS)
def test_without_modules_the_job_goes_on_and_is_told_once_at_submission(run, shell):
    script = f"""#!{shell}
        set -eu
        . /etc/profile.d/modules.sh
        module purge; module -q reset
        if true; then module load gcc/12 "openmpi" 2>&1; fi
        ml R -intel; ml; module list; module use /opt/x; module unload gcc; module swap a b
        sh -c 'module load other' && bash -c 'ml other'
        echo done
    """
    out, err, (notice,) = run(script, Pool())
    assert (out, err) == ("done\n", "")
    assert notice.startswith("job.sh, line 5: nothing is loaded for the module gcc/12, openmpi, R")


def test_a_module_that_only_the_job_can_name_is_told_of_once_on_stderr(run):
    out, err, notices = run(
        '#!/bin/bash\nfor m in a b; do module load $m; done; sh -c "ml $m"; echo ok', Pool()
    )
    assert (out, notices) == ("ok\n", ())
    assert err.count("\n") == 1 and "nothing was loaded for the module a" in err


@pytest.mark.parametrize("shell", SHELLS)
def test_the_admins_modules_are_loaded_swapped_and_purged(run, described, shell):
    script = f"""#!{shell}
        show() {{ echo "$SEARCH ${{SOLVER-unset}}"; }}
        module load python/3.12 solver; show
        module is-loaded solver && module is-avail solver/1 && ! module is-avail solver/3 && echo known
        ml solver/1; show
        bash -c 'module swap solver solver/2; echo $SOLVER'
        module purge; show
    """
    out, err, notices = run(script, described, SEARCH="/own")
    assert out == "/usr:/etc:/own two $x's\nknown\n/var:/own one\ntwo $x's\n/own unset\n"
    assert (err, notices) == ("", ())


def test_a_described_module_that_cannot_work_is_told_of(run, described):
    _, err, _ = run("#!/bin/bash\nmodule load absent; sh -c 'module load solver'", described)
    folder, shell = err.splitlines()
    assert "/no/such/folder" in folder and "nothing was loaded for the module solver" in shell


def test_tracing_shows_the_scripts_own_commands_and_then_goes_on(run, described):
    _, err, _ = run("#!/bin/bash -x\nmodule load solver\nml solver\necho a", described)
    assert err == "+ module load solver\n+ ml solver\n+ echo a\n"


@pytest.mark.parametrize("shell", SHELLS)
def test_the_systems_profile_leaves_the_jobs_programs_on_its_path(run, tmp_path, shell):
    out, _, _ = run(f'#!{shell}\n. /etc/profile >/dev/null\necho ":$PATH"', Pool())
    assert f":{tmp_path}:/usr/bin:/bin" in out


def test_a_script_for_bash_is_not_changed():
    script = b"#!/bin/bash\nmodule load gcc\nsource ./modules.sh\n"
    assert plan_of(script).rewritten == {FOLDER / "job.sh": script}


@pytest.mark.full
@pytest.mark.parametrize("shell", SHELLS)
def test_debians_lmod_loads_what_it_has(run, described, tmp_path, shell):
    for name, text in {
        "core/compiler/1.lua": f'setenv("CC", "one") prepend_path("MODULEPATH", "{tmp_path}/built")',
        "built/library/2.lua": 'setenv("LIBRARY", "two words")',
        "core/broken.lua": 'LmodError("out of order")',
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = f"""#!{shell}
        module use {tmp_path}/core
        module load compiler library solver unknown
        echo "$CC $LIBRARY $SOLVER"
        . /etc/profile.d/lmod.sh
        module load unknown/2 && ! module load broken 2>/dev/null && echo on
        module purge
        echo "${{CC-}}${{LIBRARY-}}${{SOLVER-}}."
    """
    out, err, notices = run(script, Pool(modules=described.modules, has_lmod=True), WITH_LMOD)
    assert (out, notices) == ("one two words two $x's\non\n.\n", ())
    assert err.count("\n") == 1 and "nothing was loaded for the module unknown" in err


def settings_with(text, folder):
    (folder / "config.toml").write_text(text)
    return modules.read(ConfigFile(folder / "config.toml"))


def test_the_admins_table_is_read(tmp_path):
    text = """
        [modules.python]
        [modules."gcc/12.2"]
        prepend.PATH = ["/a", "/b:/c"]
        set = { CC = "gcc", N = 1 }
    """
    assert settings_with(text, tmp_path) == {
        "python": Module(),
        "gcc/12.2": Module({"PATH": ("/a", "/b", "/c")}, {"CC": "gcc", "N": "1"}),
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[modules."a b"]', "line 1: modules.a b: a module is named like"),
        ("[modules.gcc.2]", "put a name that holds a dot in quotes"),
        ('[modules.a]\nprepend = { PATH = "bin" }', "line 2: modules.a.prepend.PATH: it needs a full path"),
        ('[modules.a]\nset = { "A;B" = "1" }', "only letters, digits and underscores"),
        ('[modules]\na = "/opt/a"', "it needs a table"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, text, complaint):
    with pytest.raises(HarvesterError, match=complaint):
        settings_with(text, tmp_path)
