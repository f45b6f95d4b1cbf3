"""Real Snakemake, from an environment that has it, with `--executor harvester` and no other flag but -j."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from harness.systems import SYSTEMS
from harness.waiting import until

pytestmark = pytest.mark.full

BIN = SYSTEMS / "snakemake/bin"
EVERY_KIND = {
    "Snakefile": """
        configfile: "config.yaml"
        SAMPLES = sorted(glob_wildcards("data/{sample}.bin").sample)

        def pieces(wildcards):
            folder = checkpoints.split.get().output[0]
            return sorted(expand("loud/{n}.txt", n=glob_wildcards(folder + "/{n}.txt").n))

        rule all:
            input: "total.txt", "joined.txt", "second.txt", "../beside.txt"

        rule size:
            input: "data/{sample}.bin"
            output: temp("sizes/{sample}.txt")
            log: "logs/{sample}.log"
            benchmark: "benchmarks/{sample}.tsv"
            threads: 8
            resources: mem_mb=600, runtime=5
            shell: "cat {input}.idx > {log}; test ! -e unrelated.bin; wc -c < {input} > {output}"

        rule total:
            input: expand("sizes/{sample}.txt", sample=SAMPLES)
            output: "total.txt"
            script: "scripts/total.py"

        checkpoint split:
            output: directory("pieces")
            run:
                os.makedirs(output[0])
                for n in range(config["pieces"]):
                    Path(f"{output[0]}/{n}.txt").write_text(f"piece {n}\\n")

        rule shout:
            input: "pieces/{n}.txt"
            output: "loud/{n}.txt"
            shell: "tr a-z A-Z < {input} > {output}"

        rule join:
            input: pieces
            output: "joined.txt"
            shell: "cat {input} > {output}; echo extra > undeclared.txt"

        rule first:
            input: "../outside.txt"
            output: "first.txt"
            group: "both"
            shell: "cat {input} > {output}; echo $HARVESTER_JOB >> {output}"

        rule second:
            input: "first.txt"
            output: "second.txt", "../beside.txt"
            group: "both"
            shell: "echo $HARVESTER_JOB | cat {input} - | tee {output}"
    """,
    "config.yaml": "pieces: 2",
    "scripts/total.py": """
        sizes = [int(open(each).read()) for each in snakemake.input]
        open(snakemake.output[0], "w").write(str(sum(sizes)))
    """,
    "../outside.txt": "from outside\n",
    "unrelated.bin": bytes(3_000_000),
    "../elsewhere/a.bin": bytes(2_000_000),
    "../elsewhere/b.bin": bytes(2_000_001),
    "../elsewhere/a.bin.idx": b"a" * 2_000_000,
    "../elsewhere/b.bin.idx": "b",
}
WAITING = """
    rule wait:
        output: "out.txt"
        shell: "while [ ! -e $TMPDIR/go ]; do sleep 0.1; done; echo $HARVESTER_MACHINE > {output}"
"""


def server(lab, name):
    return lab.server(name, program=(BIN / "harvester",))


def snakemake(member, *words):
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(member.lab.root / "cache")}
    return member.start(BIN / "snakemake", "--executor", "harvester", "-j", "4", *words, env=variables)


def await_rule(agent):
    def is_at_work():
        with suppress(psutil.Error):
            return any("sleep 0.1" in " ".join(guest.cmdline()) for guest in agent.guests())

    until(is_at_work, "the rule's command")


def test_every_kind_of_rule_gives_its_outputs_and_a_second_run_does_nothing(lab):
    server(lab, "a")
    lab.write(EVERY_KIND)
    (lab.project / "data").symlink_to("../elsewhere")
    run = snakemake(lab.admin)
    assert run.process.wait(200) == 0, run.err
    assert lab.read("total.txt") == "4000001"
    assert (lab.read("joined.txt"), lab.read("undeclared.txt")) == ("PIECE 0\nPIECE 1\n", "extra\n")
    text, first_job, second_job = lab.read("../beside.txt").splitlines()
    assert (text, first_job) == ("from outside", second_job)
    assert lab.read("logs/b.log") == "b" and "max_rss" in lab.read("benchmarks/a.tsv")
    assert not list(lab.project.glob("sizes/*")) and not list(lab.root.rglob("*.harvester-*"))
    jobs = {job["name"]: job for job in lab.admin.json("jobs")}
    size = jobs["size sample=a"]
    assert (size["cpus"], size["memory_bytes"], size["time_limit_s"]) == (1, 600 << 20, 300)
    assert jobs["total"]["memory_bytes"] is None
    assert "Nothing to be done" in snakemake(lab.admin).finish().err


def test_a_rule_goes_on_where_it_was_after_an_eviction(lab):
    first = server(lab, "a")
    lab.write({"Snakefile": WAITING})
    run = snakemake(lab.admin)
    await_rule(first)
    second = server(lab, "b")
    first.do("pause")
    await_rule(second)
    lab.open_gate(second)
    run.finish()
    assert lab.route() == [("a", "owner"), ("b", "exit")]
    assert lab.read("out.txt") == "a\n", "the rule's shell was started again"


def test_ctrl_c_cancels_the_jobs(lab):
    agent = server(lab, "a")
    lab.write({"Snakefile": WAITING})
    run = snakemake(lab.admin)
    await_rule(agent)
    assert run.stop(signal.SIGINT) != 0
    lab.await_job("last", "cancelled")
    assert not (lab.project / "out.txt").exists()


def test_with_no_pool_a_failed_rule_shows_its_log_and_a_far_input_is_refused(bare_lab):
    rules = """
        workdir: "work"
        rule all:
            input: "bad.txt", "far.txt"
        rule bad:
            output: "bad.txt"
            log: "bad.log"
            shell: "touch {output}; echo the $((6 * 7))nd sample is empty > {log}; exit 3"
        rule far:
            input: "/etc/passwd"
            output: "far.txt"
            shell: "cp {input} {output}"
    """
    bare_lab.write({"Snakefile": rules})
    run = snakemake(bare_lab.admin, "--keep-going").finish(1)
    assert "the 42nd sample is empty" in run.err and "/etc/passwd lies outside" in run.err
    assert sorted(os.listdir(bare_lab.project / "work")) == [".snakemake", "bad.log"]


def test_a_forced_run_in_another_folder_replaces_its_outputs(lab):
    server(lab, "a")
    rules = """
        rule last:
            input: "piped.txt"
            output: directory("results/all"), protected("results/" + config["word"])
            benchmark: "time.tsv"
            shell: "mkdir {output[0]}; cp {input} {output[0]}/{config[word]}; touch {output[1]}"
        rule write:
            output: pipe("pipe")
            shell: "echo {config[word]} > {output}"
        rule read:
            input: "pipe"
            output: temp("piped.txt")
            shell: "cat {input} > {output}"
    """
    lab.write({"flow/Snakefile": rules, "settings.yaml": "word: new"})
    lab.write({"run/time.tsv": "stale", "../scratch/all/stale": ""})
    (lab.project / "run/results").symlink_to(lab.root / "scratch")
    flags = ("-s", "flow/Snakefile", "--directory", "run", "--configfile", "settings.yaml", "--forceall")
    run = snakemake(lab.admin, *flags)
    assert run.process.wait(200) == 0, run.err
    assert "max_rss" in lab.read("run/time.tsv")
    assert sorted(os.listdir(lab.root / "scratch/all")) == [".snakemake_timestamp", "new"]
    assert lab.read("run/results/all/new") == "new\n" and lab.read("run/results/new") == ""
