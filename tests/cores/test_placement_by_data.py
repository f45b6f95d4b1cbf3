"""Which machine gets a job, by what each says that it has cached."""

import pytest

from cores.factories import coordinator
from harvester.jobs import data_hints
from harvester.model import Availability, JobSpec, MachineInfo
from harvester.protocol.messages import Report
from harvester_checkpoint.store.blobs import digest_of
from harvester_coordinator.core import actions, events
from harvester_simulator.guest import NOTHING

SAMPLE = data_hints.sample({digest_of(bytes([number])): 1 << 20 for number in range(100)})


def hints(user, count):
    return frozenset(data_hints.for_chunk(user, digest) for digest in SAMPLE.chunks[:count])


@pytest.mark.parametrize("empty_machines", [1, 200])
def test_a_job_goes_to_the_machine_with_most_of_its_own_users_data(empty_machines):
    home = coordinator()
    machines = {f"empty-{number}": (8, frozenset()) for number in range(empty_machines)}
    machines |= {"bobs": (8, hints("bob", 4)), "some": (4, hints("ada", 1)), "most": (2, hints("ada", 3))}
    for name, (cpus, held) in machines.items():
        info = MachineInfo(name, cpus, 1 << 30, "linux", "x86_64", "3.11")
        report = Report("b007b007", 1, info, Availability.AVAILABLE, "idle", cpus, 1 << 30, data_hints=held)
        home.handle(events.Reported(name, report), 0)
    spec = JobSpec(("job",), NOTHING, data=SAMPLE)
    decided = home.handle(events.Submitted("ada", "ada", "aaaaaaaa", spec, 0), 0)
    assert [each.machine for each in decided if isinstance(each, actions.Send) and each.orders.start] == [
        "most"
    ]
