"""Jobs bring their conda environments. Every install here is real, from channels on loopback."""

import os
import subprocess

import pytest

from harness.conda import PIXI, SUBDIR, Server, pretend_installed
from harness.index import Index
from harness.lab import BIN
from harness.waiting import until

BUILD_S = 200
PROBE = """\
#!/bin/sh
echo "built for @PREFIX@, running in $CONDA_PREFIX"
echo "$(cat @PREFIX@/linked) $FROM_PACKAGE $FROM_FILE"
touch @PREFIX@/altered 2>/dev/null || echo "read-only"
"""


@pytest.fixture
def mirror(lab):
    """The site's mirror, which submitters and agents find in their settings."""
    mirror = Server(lab.root / "mirror", lab.cleanup)
    lab.env["CONDA_CHANNEL_ALIAS"] = mirror.url
    mirror.channel("conda-forge")
    return mirror


def environment_file(*dependencies, channels=("conda-forge",), rest=""):
    return f"name: trial\nchannels: {list(channels)}\ndependencies: {list(dependencies)}\n{rest}"


def micromamba(lab, *words, **variables):
    """Runs it with a home of its own, since it lists there every environment that it makes."""
    own = {"HOME": str(lab.root), "MAMBA_ROOT_PREFIX": str(lab.root / "mamba")}
    return lab.admin.start("micromamba", *words, env=own | variables).finish().out


def activated(lab, *specs):
    """Makes an environment with micromamba, and returns the variables that activate it."""
    # Given only its name, micromamba would look for conda-forge on the internet.
    source = ("--override-channels", "--channel", f"{lab.env['CONDA_CHANNEL_ALIAS']}/conda-forge")
    micromamba(lab, "create", "--yes", "--name", "work", *source, *specs)
    prefix = lab.root / "mamba/envs/work"
    return {"CONDA_PREFIX": str(prefix), "PATH": f"{prefix}/bin:{lab.env['PATH']}"}


def probe_files(outside):
    """A package whose scripts note whether they could write to a folder of the agent's account."""
    attempt = f"touch {outside}/written 2>/dev/null"
    return {
        "bin/probe": PROBE,
        "bin/.probe-post-link.sh": f'{attempt}; echo "$PKG_NAME-$PKG_VERSION" > "$PREFIX/linked"',
        "etc/conda/activate.d/probe.sh": f"{attempt}; export FROM_PACKAGE=activated",
    }


@pytest.mark.full
def test_an_environment_file_is_built_once_and_its_scripts_run_in_the_sandbox(lab, mirror):
    mirror.channel("conda-forge").package("probe", files=probe_files(lab.root))
    lab.write({"environment.yml": environment_file("probe", rest="variables: {FROM_FILE: 1.10}")})
    lab.server("first")
    for _ in range(2):
        ran = lab.admin.remote_run("probe").finish()
        assert ran.out.splitlines() == [
            "built for /harvester/conda, running in /harvester/conda",
            "probe-1.0 activated 1.10",
            "read-only",
        ]
    assert "1 conda package, as in environment.yml" in ran.err
    assert mirror.downloads == ["probe-1.0-0.tar.bz2"]
    assert not (lab.root / "written").exists()


@pytest.mark.full
@pytest.mark.parametrize("level", ["account", "landlock", "none"])
def test_it_works_at_the_weaker_levels_of_isolation(lab, mirror, level):
    mirror.channel("conda-forge").package("probe", files=probe_files(lab.root))
    lab.write({"environment.yml": environment_file("probe")})
    agent = lab.server("first", "--isolation", level)
    paths, linked, access = lab.admin.remote_run("probe").finish().out.splitlines()
    built_for, running_in = (part.split()[-1] for part in paths.split(","))
    assert built_for == running_in and built_for.startswith(str(agent.folder.path))
    assert linked == "probe-1.0 activated "
    assert access == "read-only" or (level == "none" and os.getuid())


@pytest.mark.full
def test_wrappers_get_condas_program_although_the_machine_has_one_of_that_name(lab, mirror):
    mirror.channel("conda-forge").package("perl")
    activated(lab, "perl")
    hook = lab.root / "mamba/etc/profile.d/conda.sh"
    hook.parent.mkdir(parents=True)
    hook.touch()
    user = {"HOME": str(lab.root), "MAMBA_ROOT_PREFIX": str(lab.root / "mamba")}
    lab.server("first")
    for start in (
        "source ~/mamba/etc/profile.d/conda.sh; PATH=/usr/bin:/bin; conda activate work",
        'eval "$(conda shell.bash hook)"; conda --version >&2; conda env list >&2; conda activate work',
        "source ~/mamba/etc/profile.d/conda.sh; conda activate work; conda deactivate; "
        "[[ ! ${CONDA_PREFIX-} && $(type -p perl) != /harvester/* ]]; conda activate work",
        "export PATH=~/mamba/envs/work/bin:$PATH",
    ):
        script = (
            f'#!/bin/bash -l\nset -euo pipefail\ncd "$(dirname "$0")"\n{start}\nperl; echo $CONDA_DEFAULT_ENV'
        )
        lab.write({"scripts/job.sh": script})
        assert lab.admin.remote_run("scripts/job.sh", env=user).finish().out == "perl 1.0\nwork\n"


@pytest.mark.full
def test_a_wrapper_gets_an_active_base_for_its_programs_beside_declared_packages(lab, mirror):
    mirror.channel("conda-forge").package("perl")
    base = activated(lab, "perl") | {"CONDA_DEFAULT_ENV": "base"}
    lab.write({"requirements.txt": "", "job.sh": "perl"})
    lab.server("first")
    assert lab.admin.remote_run("bash", "job.sh", env=base).finish().out == "perl 1.0\n"


R_SCRIPT = """
set.seed(1)
total <- 0
machine <- function() readLines(Sys.getenv("HARVESTER_MACHINE_FILE"), warn = FALSE)
for (step in 1:20) {
    while (step == 11 && machine() == "first") Sys.sleep(0.02)
    total <- total + det(matrix(runif(9), 3))
    cat("step", step, total, R.version$major, R.version$minor, "\\n")
}
"""

GSL_PROGRAM = """
#include <gsl/gsl_rng.h>
#include <gsl/gsl_sf_bessel.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int is_on_the_first(void) {
    FILE *file = fopen(getenv("HARVESTER_MACHINE_FILE"), "r");
    int letter = fgetc(file);
    fclose(file);
    return letter == 'f';
}

int main(void) {
    gsl_rng *random = gsl_rng_alloc(gsl_rng_mt19937);
    for (int step = 1; step <= 20; step++) {
        while (step == 11 && is_on_the_first()) usleep(20000);
        printf("step %d %.15g\\n", step, gsl_sf_bessel_J0(gsl_rng_uniform(random)));
        fflush(stdout);
    }
}
"""


def compare_through_a_move(lab, command, active):
    """Runs a command here, and in the pool with a move half way. It returns what both have printed."""
    (elsewhere := lab.root / "machine").write_text("second")
    local = lab.admin.start("env", *command, env=active | {"HARVESTER_MACHINE_FILE": str(elsewhere)})
    expected = local.finish().out
    first = lab.server("first")
    job = lab.admin.submit(*command, env=active)
    until(lambda: lab.job(job).attempts or lab.job(job).state == "failed", "the build", timeout_s=BUILD_S)
    lab.await_output(job, "step 10")
    lab.server("second")
    first.do("pause")
    lab.await_output(job, "step 20", timeout_s=BUILD_S)
    lab.admin.harvester("wait", job).finish()
    assert lab.admin.do("logs", job) == expected
    assert lab.route(job) == [("first", "owner"), ("second", "exit")]
    assert lab.job(job).attempts[0].checkpoints
    return expected


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_active_environments_r_runs_where_there_is_no_conda_and_moves(lab, mirror):
    mirror.with_real_packages()
    lab.write({"x.R": R_SCRIPT})
    assert " 4 4." in compare_through_a_move(lab, ["Rscript", "x.R"], activated(lab, "r-base=4.4"))


@pytest.mark.full
def test_a_program_that_is_linked_to_condas_gsl_runs_and_moves(lab, mirror):
    mirror.with_real_packages()
    active = activated(lab, "gsl")
    lab.write({"bessel.c": GSL_PROGRAM})
    prefix = active["CONDA_PREFIX"]
    flags = (f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgsl", "-lcblas")
    subprocess.run(["gcc", "bessel.c", "-o", "bessel", *flags], cwd=lab.project, check=True)
    compare_through_a_move(lab, ["./bessel"], active)


@pytest.mark.full
def test_private_packages_travel_and_their_namesakes_and_tokens_stay_apart(lab, mirror):
    agent = lab.server("first")
    for owner in ("ann", "bob"):
        private = Server(lab.root / owner, lab.cleanup, token="s3cret")
        private.channel("lab").package("tool", files={"bin/tool": f"#!/bin/sh\necho {owner}; cat *.yml"})
        lab.write({"environment.yml": environment_file("tool", channels=[f"{private.url}/t/s3cret/lab"])})
        ran = lab.admin.remote_run("tool").finish()
        assert ran.out == f"{owner}\n" + environment_file("tool", channels=[f"{private.url}/lab"])
        assert "s3cret" not in ran.err and len(private.downloads) == 1
    kept = (
        file
        for home in (agent.folder.path, lab.admin.folder.path / "coordinator")
        for file in home.rglob("*")
    )
    assert not [file for file in kept if file.is_file() and b"s3cret" in file.read_bytes()]


@pytest.mark.full
def test_what_cannot_be_had_fails_the_job_once_with_the_reason(lab, mirror):
    channel = mirror.channel("conda-forge")
    lab.server("first")
    lab.server("second")

    def failure(record):
        record["url"] = f"{mirror.url}/conda-forge/{SUBDIR}/{record['fn']}"
        ran = lab.admin.remote_run("true", env=pretend_installed(lab.root / record["name"], record))
        assert ran.code and lab.transcript().count(f"job {lab.job().id}.0.") == 1
        return ran.err

    gone = channel.package("gone")
    (channel.folder / SUBDIR / gone["fn"]).unlink()
    assert "404" in failure(gone)
    assert "not the package that was pinned" in failure(channel.package("other") | {"sha256": "0" * 64})
    script = {"bin/.broken-post-link.sh": "echo no licence found; exit 3"}
    assert "link script of broken exited with 3: no licence" in failure(
        channel.package("broken", files=script)
    )


@pytest.mark.full
def test_a_machine_with_too_old_a_system_does_not_fail_the_job(lab, mirror):
    mirror.channel("conda-forge").package("tool", depends=["__glibc >=9.1"])
    lab.write({"environment.yml": environment_file("tool")})
    lab.server("first")
    job = lab.admin.submit("tool", env={"CONDA_OVERRIDE_GLIBC": "9.1"})
    lab.await_refusal(job, "first", "needs glibc >=9.1")


@pytest.mark.full
def test_files_that_micromamba_and_pixi_have_written(lab, mirror):
    channel = mirror.channel("conda-forge")
    channel.package("tool", "1.0")
    activated(lab, "tool")
    written = {
        "spec-file.txt": micromamba(lab, "env", "export", "--name", "work", "--explicit", "--md5"),
        "environment.yml": micromamba(lab, "env", "export", "--name", "work"),
    }
    manifest = f"""
        [workspace]
        channels = ["{mirror.url}/conda-forge"]
        platforms = ["{SUBDIR}"]
        [dependencies]
        tool = "*"
        [activation]
        scripts = ["setup.sh"]
        env = {{ DATA = "$PIXI_PROJECT_ROOT/data", PATH = "$HOME/bin:$PATH" }}
    """
    lab.write({"pixi.toml": manifest, "setup.sh": 'export MODE="fast-$(tool)"\r\n'})
    lab.admin.start(PIXI, "lock", env={"HOME": str(lab.root)}).finish()
    channel.package("tool", "2.0")
    lab.server("first")

    ran = lab.admin.remote_run("sh", "-c", 'echo "$MODE $DATA"; echo $PATH').finish()
    assert ran.out.startswith(f"fast-tool 1.0 {lab.project}/data\n") and "/harvester/home/bin:" in ran.out
    for name, text in written.items():
        (folder := lab.root / name.partition(".")[0]).mkdir()
        (folder / name).write_text(text)
        assert lab.admin.remote_run("tool", cwd=folder).finish().out == "tool 1.0\n"


@pytest.mark.full
def test_packages_travel_to_a_machine_that_cannot_reach_the_channel(lab, mirror):
    mirror.channel("conda-forge").package("tool")
    lab.write({"environment.yml": environment_file("tool")})
    agent = lab.server("offline", "--conda-mirror", "http://127.0.0.1:9")
    assert "it cannot reach its conda channel" in agent.do("doctor")
    ran = lab.admin.remote_run("tool").finish()
    assert ran.out == "tool 1.0\n" and "sent with the job" in ran.err


@pytest.mark.full
def test_wrappers_activate_a_named_environment_or_run_pixi_tasks(lab, mirror):
    mirror.channel("conda-forge").package("tool")
    activated(lab, "tool")
    lab.server("first")
    lab.write({"job.sh": 'set -e\neval "$(conda shell.bash hook)"\nconda activate work\ntool'})
    ran = lab.admin.remote_run("bash", "job.sh", env={"MAMBA_ROOT_PREFIX": str(lab.root / "mamba")})
    assert ran.finish().out == "tool 1.0\n"
    assert "environment work, which this machine lacks" in lab.admin.remote_run("bash", "job.sh").refusal()

    workspace = f'[workspace]\nchannels = ["conda-forge"]\nplatforms = ["{SUBDIR}"]\n'
    lab.write({"pixi.toml": workspace + '[dependencies]\ntool = "*"\n[tasks]\ngo = "tool"'})
    assert lab.admin.remote_run("pixi", "run", "go").finish().out == "tool 1.0\n"


VERSIONS = """
import alpha, six, sys
from importlib.metadata import distribution
print(sys.version_info[:2], alpha.VERSION, distribution("six").read_text("INSTALLER").strip())
"""

PYTHON_STEPS = """
import os, pathlib, time
for step in range(1, 21):
    while step == 11 and pathlib.Path(os.environ["HARVESTER_MACHINE_FILE"]).read_text() == "first":
        time.sleep(0.02)
    print("step", step, flush=True)
"""


@pytest.fixture
def index(lab, mirror):
    """It has `alpha`, which needs conda's `six`. Real packages are on the mirror."""
    mirror.with_real_packages()
    index = Index(lab)
    index.alpha = index.wheel("alpha", "1.0", requires=["six"])
    lab.env["UV_DEFAULT_INDEX"] = index.url
    lab.write({"versions.py": VERSIONS})
    return index


def output_after_a_build(lab, *command, **options):
    ran = lab.admin.remote_run(*command, **options)
    until(lambda: ran.process.poll() is not None, "the build and the job", timeout_s=BUILD_S)
    return ran.finish().out


@pytest.mark.full
@pytest.mark.timeout(600)
def test_pip_adds_to_an_environment_file_and_to_a_lock_file(lab, mirror, index):
    lab.server("first")
    lab.write({"environment.yml": environment_file("python=3.12", "six", {"pip": ["alpha"]})})
    assert output_after_a_build(lab, "versions.py") == "(3, 12) 1.0 conda\n"

    (lab.project / "environment.yml").unlink()
    lab.write(
        {
            "pixi.toml": f"""
                [workspace]
                channels = ["{mirror.url}/conda-forge"]
                platforms = ["{SUBDIR}"]
                conda-pypi-map = {{ "{mirror.url}/conda-forge" = "names.json" }}
                [dependencies]
                python = "3.12.*"
                six = "*"
                [pypi-options]
                index-url = "{index.url}"
                [pypi-dependencies]
                alpha = "*"
            """,
            "names.json": '{"six": "six"}',
        }
    )
    lab.admin.start(PIXI, "lock", env={"HOME": str(lab.root)}).finish()
    index.wheel("alpha", "2.0")
    assert output_after_a_build(lab, "python", "versions.py") == "(3, 12) 1.0 conda\n"


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_active_environment_has_what_pip_put_in_it_and_moves_and_passes_verify(lab, index):
    active = activated(lab, "python=3.12", "six")
    python = f"{active['CONDA_PREFIX']}/bin/python"
    lab.admin.start(BIN / "uv", "pip", "install", "--python", python, "alpha").finish()
    index.wheel("alpha", "2.0")
    lab.write({"moving.py": VERSIONS + PYTHON_STEPS})
    assert compare_through_a_move(lab, ["python", "moving.py"], active).startswith("(3, 12) 1.0 conda\n")

    loop = "import time\nfor step in range(30):\n    time.sleep(0.1)\n    print(step)"
    lab.write({"steps.py": VERSIONS + loop})
    verify = lab.admin.harvester("verify", "--moves", "1", "steps.py", env=active)
    until(lambda: verify.process.poll() is not None, "the verdict", timeout_s=BUILD_S)
    verify.finish()
