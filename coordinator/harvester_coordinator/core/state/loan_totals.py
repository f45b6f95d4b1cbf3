"""Running totals of what a site lends and borrows, which are corrected one machine at a time."""

from typing import NamedTuple

from harvester_coordinator.core.state.transient import LoanGrant


class LoanedCpus(NamedTuple):
    """These counts are either one machine's, or the sums over all machines."""

    own: int = 0
    lent: int = 0
    unused: int = 0
    """These are lent, and the borrower has not yet filled them."""
    borrowed: int = 0


class LoanTotals:
    def __init__(self) -> None:
        self.cpus = LoanedCpus()
        self.by_machine: dict[str, LoanedCpus] = {}
        self.with_room: dict[str, None] = {}
        """These own machines take guests and have a cpu free, in the order in which they fell free."""
        self.offer_turns: dict[str, None] = {}
        """These are the same machines, with those first that have waited longest to be offered."""
        self.grants: dict[str, LoanGrant] = {}
        """These are the loans by machine, oldest first."""
        self.uncounted: dict[str, None] = {}
        """These machines have changed since they were counted."""
        self.unadvertised: dict[str, None] = {}
        """These machines have changed since ads were last published."""

    def note_change(self, machine: str) -> None:
        self.uncounted[machine] = None
        self.unadvertised[machine] = None

    def count(self, machine: str, cpus: LoanedCpus, *, has_room: bool) -> None:
        before = self.by_machine.get(machine, LoanedCpus())
        if cpus != before:
            changes = zip(self.cpus, before, cpus, strict=True)
            self.cpus = LoanedCpus(*(total - old + new for total, old, new in changes))
            self.by_machine[machine] = cpus
        for machines in (self.with_room, self.offer_turns):
            if has_room:
                machines[machine] = None
            else:
                machines.pop(machine, None)
