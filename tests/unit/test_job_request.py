"""`JobRequest` checks a job's options in the same way for every front end."""

import pytest

from harvester.jobs.options import OPTIONS
from harvester.jobs.request import InvalidRequest, JobRequest
from harvester.model import Array, Calls, CheckpointMode, Gang, MigrationMode, Probe, Service, Single, Sweep

ALL = [option.name for option in OPTIONS]
SWEEP = Sweep(((1, 3, 1),))


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({}, Single()),
        ({"nodes": 2}, Gang(2)),
        ({"sweep": SWEEP, "at_once": 2}, Array(SWEEP, 1, 2)),
        ({"replicas": 3}, Array(None, 3)),
        ({"takes_calls": True}, Calls()),
        ({"service": True}, Service()),
        ({"service": True, "copies": 2, "probe": Probe(80)}, Service(2, Probe(80))),
    ],
)
def test_the_options_decide_the_kind_of_job(fields, kind):
    assert JobRequest(**fields).to_spec(("job",), "job").kind == kind


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"checkpoint_signal": "SIGUSR1"}, "needs --checkpoint files"),
        ({"migrate": MigrationMode.PRECOPY, "saving": CheckpointMode.FILES}, "files cannot"),
        ({"migrate": MigrationMode.PRECOPY, "saving": CheckpointMode.FOLDER}, "folder cannot"),
        ({"gpus": 1, "saving": CheckpointMode.PROCESS}, "cannot save a GPU's memory"),
        ({"nodes": 2, "saving": CheckpointMode.PROCESS}, "only with --checkpoint files, not process"),
        ({"nodes": 2, "saving": CheckpointMode.FRAMES}, "only with --checkpoint files, not frames"),
        ({"nodes": 2, "saving": CheckpointMode.FOLDER}, "only with --checkpoint files, not folder"),
        ({"time_s": 0}, "more than 0"),
        ({"resources": (("licence", 1), ("licence", 1))}, "names one twice"),
        ({"nodes": 2, "saving": CheckpointMode.FORCE}, "only with --checkpoint files"),
        ({"nodes": 2, "sweep": SWEEP}, "cannot go with --array"),
        ({"variables": (("A", "1"), ("A", "2"))}, "sets A twice"),
        ({"copies": 2}, "--copies needs --service"),
        ({"probe": Probe(80)}, "--probe needs --service"),
        ({"service": True, "sweep": SWEEP}, "--service cannot go with --array"),
        ({"service": True, "nodes": 2}, "--copies runs it on several machines"),
        ({"service": True, "retries": 1}, "--retries cannot go with --service"),
        ({"service": True, "time_s": 60}, "--time cannot go with --service"),
        ({"service": True, "stay": True}, "--stay cannot go with --service"),
    ],
)
def test_options_that_contradict_each_other_are_refused(fields, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        JobRequest(**fields)


def test_keywords_mean_what_the_flags_do():
    as_text = JobRequest.from_keywords({"memory": "2G", "time": "90s", "env": ["A=1"]}, ALL)
    as_values = JobRequest.from_keywords({"memory": 2 << 30, "time": 90, "env": {"A": 1}}, ALL)
    assert as_text == as_values == JobRequest(memory_bytes=2 << 30, time_s=90, variables=(("A", "1"),))


def test_a_probe_is_a_port_with_perhaps_a_path():
    def probe(text):
        return JobRequest.from_keywords({"service": True, "probe": text}, ALL).probe

    assert [probe(text) for text in ("80", "80/", "80/a?b=c")] == [
        Probe(80),
        Probe(80, "/"),
        Probe(80, "/a?b=c"),
    ]
    for text in ("", "0", "65536", "/health", "http://localhost:80", "80/a b", "80/a\r\nHost: x", "80/é"):
        with pytest.raises(ValueError, match="invalid value for probe"):
            probe(text)


def test_bad_keywords_raise_as_a_python_function_would():
    with pytest.raises(TypeError, match=r"no option 'cpu'.*cpus"):
        JobRequest.from_keywords({"cpu": 2}, ALL)
    for keywords in ({"cpus": True}, {"cpus": [1, 2]}, {"memory": "lots"}, {"time": 0}):
        with pytest.raises(ValueError, match=next(iter(keywords))):
            JobRequest.from_keywords(keywords, ALL)
