"""The methods through which a coordinator's machines, and their loans, settings and reservations, change."""

from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from harvester.model import (
    MachineInfo,
)
from harvester_coordinator.core.actions import Record
from harvester_coordinator.core.state.loan_totals import LoanedCpus
from harvester_coordinator.core.state.records import (
    CentralSetting,
    Machine,
    Reservation,
)
from harvester_coordinator.core.state.site_records import SiteRecords
from harvester_coordinator.core.state.transient import (
    LoanGrant,
)

_Record = TypeVar("_Record", bound=Record)


class MachineState(SiteRecords):
    """Changes the records that are about machines, together with their indexes. `SiteState` adds the jobs."""

    def edit(self, record: _Record) -> _Record:
        """Returns the record, having arranged for it to be stored as it is at the end of this event."""
        self.pending.store(record)
        return record

    def notify_agent(self, machine: str) -> None:
        self.pending.agents_to_notify[machine] = None

    def request_placement(self) -> None:
        self.pending.needs_placing = True

    def note_machine_news(self, machine: str) -> None:
        """Has a machine's room and loans counted again when they are next needed."""
        self.pending.dirty_machines[machine] = None
        self.loans.note_change(machine)

    def mark_machine_dirty(self, machine: str) -> None:
        self.note_machine_news(machine)
        self.machine_changes += 1
        self.request_placement()

    def describe_machine(self, machine_id: str, info: MachineInfo, lender: str) -> None:
        """Adds a machine, or updates what is known of it."""
        machine = self.machines.get(machine_id)
        labels = machine.info.labels if machine else ()
        if not lender and info.labels != labels:  # An agent cannot label itself.
            info = replace(info, labels=labels)
        if machine is None:
            self.machines[machine_id] = self.edit(Machine(machine_id, info, lender=lender))
        elif (machine.info, machine.lender) != (info, lender):
            self.edit(machine).info = info
            machine.lender = lender
        else:
            return
        self.machine_index.put(self.machines[machine_id])

    def set_labels(self, machine: Machine, labels: Iterable[str]) -> None:
        self.edit(machine).info = replace(machine.info, labels=tuple(sorted(labels)))
        self.machine_index.put(machine)
        self.notify_agent(machine.id)
        self.mark_machine_dirty(machine.id)

    def set_draining(self, machine: Machine, draining: bool, *, by_site: bool) -> None:
        self.edit(machine).draining = draining
        machine.drained_by_site = by_site
        self.notify_agent(machine.id)
        self.mark_machine_dirty(machine.id)

    def remove_machine(self, machine: str) -> None:
        self.set_grant(machine, None)
        self.pending.erase(self.machines.pop(machine))
        del self.sessions[machine]
        self.machine_index.remove(machine)
        self.poll.unanswered.discard(machine)
        self.mark_machine_dirty(machine)

    def set_grant(self, machine: str, grant: LoanGrant | None) -> None:
        """Lends a machine in place of any earlier loan, or ends its loan."""
        self.sessions[machine].grant = grant
        self.loans.grants.pop(machine, None)
        if grant:
            self.loans.grants[machine] = grant
        self.loans.note_change(machine)

    def count_loans(self) -> LoanedCpus:
        """Brings `loans` up to date with the machines that have changed, and returns its totals."""
        loans = self.loans
        for machine in loans.uncounted:
            loans.count(machine, self.loaned_cpus(machine), has_room=self.has_room_to_lend(machine))
        loans.uncounted = {}
        return loans.cpus

    def add_central_setting(self, setting: CentralSetting) -> None:
        self.central_settings[setting.id] = self.edit(setting)

    def remove_central_setting(self, setting: CentralSetting) -> None:
        self.pending.erase(self.central_settings.pop(setting.id))

    def add_reservation(self, reservation: Reservation) -> None:
        self.reservations[reservation.id] = self.edit(reservation)

    def remove_reservation(self, reservation: str) -> None:
        self.pending.erase(self.reservations.pop(reservation))
