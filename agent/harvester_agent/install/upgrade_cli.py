"""Defines `harvester upgrade`, by which the admin gives a release to a site's desktops."""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from harvester.cli.options import DURATION, NAME, json_option
from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.host.terminal import notice, print_json, print_line, print_table, progress_bar
from harvester.membership import certificates, enrolment, other_sites, releases
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model.upgrades import MachineUpgradeView, RolloutView, UpgradeState
from harvester.protocol import messages
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer, lengths
from harvester.protocol.transport import Endpoint
from harvester.version import __version__
from harvester_agent.install import release_archive
from harvester_agent.upgrade import admission
from harvester_checkpoint.store import blobs, manifest
from harvester_checkpoint.store.chunks import ChunkStore

_TRIAL_S_MAX = 86400.0
_WATCH_EVERY_S = 1.0

_key_file_option = click.option(
    "--key-file",
    type=Path,
    metavar="FILE",
    default=releases.usual_key_file,
    help="The secret release key. Default: this account's own.",
)
_via_option = click.option("--via", type=NAME, metavar="COORDINATOR", help="Which site. Default: your own.")


@click.group()
def upgrade() -> None:
    """Give the desktops a signed release, and follow how it goes."""


@upgrade.command()
@_key_file_option
def key(key_file: Path) -> None:
    """Print the public key for `harvester install --allow-upgrades`. The first call makes it."""
    if not key_file.exists():
        releases.make_key(key_file)
        notice(f"made {key_file}; keep a copy, and keep it secret: it can run code as root on the desktops")
    print_line(releases.format_key(certificates.signing_key(releases.read_seed(key_file))))


@upgrade.command()
@click.option("--label", type=NAME, help="Only the machines with this label.")
@click.option(
    "--batch",
    type=click.IntRange(1, 100_000),
    default=10,
    metavar="N",
    help="How many machines upgrade at a time, once the first has succeeded. Default: 10.",
)
@click.option(
    "--trial", type=DURATION, default="1m", show_default=True, help="How long a new agent must run well."
)
@_key_file_option
@_via_option
def start(label: str | None, batch: int, trial: float, key_file: Path, via: str | None) -> None:
    """Sign the copy of Harvester that this command runs from, and offer it to the desktops."""
    if sys.platform != "linux":
        raise HarvesterError("a release is made on Linux, for Linux; elsewhere, run `harvester install`")
    if trial > _TRIAL_S_MAX:
        raise HarvesterError("a machine takes no guests during its trial, so --trial is at most 1d")
    rollout = _at_site(via, partial(_publish, key_file, label, batch, trial))
    counts = Counter(machine.state for machine in rollout.machines)
    notice(f"Harvester {rollout.version} is signed, and on offer: {_summary(counts)}")
    notice("`harvester upgrade status --watch` follows it, and `harvester upgrade stop` stops it")


@upgrade.command()
@click.option("--watch", is_flag=True, help="First wait until no machine is left, and tell of each change.")
@_via_option
@json_option
def status(watch: bool, via: str | None, as_json: bool) -> None:
    """Show where each machine stands. The exit code is 1 if the rollout has been stopped."""
    rollout = _at_site(via, _follow if watch else partial(_ask, messages.ShowUpgrade()))
    if as_json:
        print_json(rollout)
    else:
        rows = ((each.name, each.version, each.state, each.detail) for each in rollout.machines)
        print_table(("name", "version", "state", "detail"), rows)
        notice(f"Harvester {rollout.version}: {_summary(Counter(each.state for each in rollout.machines))}")
    if rollout.stopped:
        raise HarvesterError(
            f"the rollout is stopped: {rollout.stopped}; `harvester upgrade start` begins anew"
        )


@upgrade.command()
@_via_option
def stop(via: str | None) -> None:
    """Let no further machine begin. Those that are installing finish, or go back."""
    rollout = _at_site(via, partial(_ask, messages.StopUpgrade()))
    notice(f"stopped: {_summary(Counter(each.state for each in rollout.machines))}")


def _at_site(via: str | None, act: Callable[[RpcClient], RolloutView]) -> RolloutView:
    def call(endpoint: Endpoint) -> RolloutView:
        with connect(endpoint) as channel:
            return act(channel)

    folder = MemberFolder.for_commands(as_admin=True)
    member = folder.membership()
    enrolment.require_admin(member)
    try:
        return other_sites.at(folder, via or member.name, call)
    except RequestError as refusal:
        if refusal.cause is not ErrorCode.VERSION:
            raise
        raise HarvesterError(f"{refusal} first, with `harvester install` from the new kit") from refusal


def _ask(request: messages.Request, channel: RpcClient) -> RolloutView:
    return channel.call(request, messages.Upgrade).rollout


def _publish(
    key_file: Path, label: str | None, batch: int, trial_s: float, channel: RpcClient
) -> RolloutView:
    seed = releases.read_seed(key_file)
    if (theirs := channel.call(messages.AskTime(), messages.Time).version) != __version__:
        notice(f"the coordinator runs {theirs}; only `harvester install` on its machine upgrades it")
    with tempfile.TemporaryDirectory(prefix="harvester-release-") as scratch:
        archive = Path(scratch, "archive")
        unpacked_bytes = release_archive.pack(archive)
        store = ChunkStore(Path(scratch, "chunks"))
        with archive.open("rb") as file:
            content = blobs.split(file, store.put)
        listed = manifest.dump(manifest.Manifest((manifest.File(b"release.zip", content),)), store.put)
        with progress_bar("sending the release") as advance:
            Transfer(channel, advance).upload(lengths(content) | lengths(listed), store.get)
    release = releases.Release(
        __version__,
        time.time(),
        content,
        unpacked_bytes,
        admission.PYTHON,
        release_archive.wheel_tags(),
        trial_s,
    )
    signed = certificates.sign(release, seed)
    return _ask(messages.StartUpgrade(signed, __version__, listed, label, batch), channel)


def _follow(channel: RpcClient) -> RolloutView:
    told: set[MachineUpgradeView] = set()
    while True:
        rollout = _ask(messages.ShowUpgrade(), channel)
        for machine in (each for each in rollout.machines if each not in told):
            notice(": ".join(filter(None, (machine.name, machine.state, machine.detail))))
        told = set(rollout.machines)
        states = {machine.state for machine in rollout.machines}
        more_will_begin = UpgradeState.WAITING in states and not rollout.stopped
        if not (more_will_begin or any(state.is_under_way for state in states)):
            return rollout
        time.sleep(_WATCH_EVERY_S)


def _summary(counts: Counter[UpgradeState]) -> str:
    return ", ".join(f"{counts[state]} {state}" for state in UpgradeState if counts[state]) or "no machines"
