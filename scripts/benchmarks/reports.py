"""Times `harvester report` on a site that has run very many attempts."""

import contextlib
import json
import math
import random
import time
from statistics import median

from harness.lab import Lab
from harness.postgres import Postgres
from harvester.config.storage_location import StorageLocation
from harvester.membership.connect import connect
from harvester.protocol import messages
from harvester.protocol.address import Address
from harvester_coordinator.bootstrap import open_pool
from harvester_coordinator.core.state.work import Work, WorkAmounts
from harvester_coordinator.storage.work_log import WorkLog

BACK_ENDS = ("SQLite", "PostgreSQL")
_USERS = 80
_MACHINES = 200
_SPAN_S = 360 * 86400
_ATTEMPT_S = 360.0
_ROWS_A_COMMIT = 100_000


def over_many_attempts(lab: Lab, back_end: str, attempts: int = 1_000_000) -> tuple[float, float]:
    """Returns how long the whole command takes, and the longest that another request waits meanwhile."""
    flags = []
    if back_end == "PostgreSQL":
        flags = ["--database", lab.cleanup.enter_context(contextlib.closing(Postgres())).new_database()]
    lab.coordinator(*flags)
    lab.admin.daemon.stop()
    _store_attempts(lab, attempts)
    lab.restart_coordinator()

    times_s = []
    longest_wait_s = 0.0
    with connect(lab.admin.folder.membership().endpoint) as channel:
        channel.call(messages.AskTime(), messages.Time)
        for _ in range(3):
            began = time.perf_counter()
            command = lab.admin.harvester("report", "--since", "365d", "--json")
            while command.process.poll() is None:
                asked = time.perf_counter()
                channel.call(messages.AskTime(), messages.Time)
                longest_wait_s = max(longest_wait_s, time.perf_counter() - asked)
                time.sleep(0.01)
            times_s.append(time.perf_counter() - began)
            total = json.loads(command.finish().out)["total"]
            assert math.isclose(total["cpu_hours"], attempts * _ATTEMPT_S / 3600), total
    return median(times_s), longest_wait_s


def _store_attempts(lab: Lab, attempts: int) -> None:
    """Spreads them over a year, with every user on every machine."""
    folder = lab.admin.folder
    _, database = open_pool(folder, StorageLocation.remembered(folder.path), None, Address("127.0.0.1", 0))
    rng = random.Random(0)
    keys = [rng.randbytes(32).hex() for _ in range(_USERS)]
    first_at = time.time() - _SPAN_S - _ATTEMPT_S
    with contextlib.closing(database):
        log = WorkLog(database)
        for number in range(1, attempts + 1):
            user = rng.randrange(_USERS)
            who = keys[user], f"user-{user}", f"group-{user % 5}", f"desk-{rng.randrange(_MACHINES)}"
            at = first_at + _SPAN_S * number / attempts
            used_cpu_s = rng.uniform(0, _ATTEMPT_S)
            amounts = WorkAmounts(
                _ATTEMPT_S, used_cpu_s, 0.0, 10 * used_cpu_s, used_cpu_s / 4, used_cpu_s / 9
            )
            log.add(Work(*who, at, at + _ATTEMPT_S, amounts))
            if number % _ROWS_A_COMMIT == 0 or number == attempts:
                database.commit()
