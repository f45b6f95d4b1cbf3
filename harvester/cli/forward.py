"""Defines `harvester forward`."""

import errno
import socket

import click

from harvester.cli.options import job_argument, task_options
from harvester.client.forwarding import Forwarder
from harvester.client.watch import EventPrinter, follow
from harvester.errors import HarvesterError
from harvester.host.terminal import notice, print_line
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import PORT_MAX
from harvester.model.streams import Port
from harvester.protocol.messages import OpenStream

_LOOPBACK = "127.0.0.1"


@click.command()
@job_argument
@click.argument("port", type=click.IntRange(1, PORT_MAX))
@click.option(
    "--local-port",
    type=click.IntRange(0, PORT_MAX),
    default=0,
    metavar="N",
    help="Listen on this port here. Default: any that is free.",
)
@task_options
def forward(job: str, port: int, local_port: int, rank: int | None, task: int | None) -> None:
    """Join a local port to one inside a job, until the job ends.

    The first line is the local address. It stays the same when the job moves.
    """
    endpoint = MemberFolder.for_commands().membership().endpoint
    with connect(endpoint, persistent=True) as channel:
        changes = follow(channel, job, rank or 0, task)
        progress = next(changes)
        view = progress.job
        if view.state.is_final or progress.item_result:
            ended = f"task {task} of job {view.id}" if progress.item_result else f"job {view.id}"
            raise HarvesterError(f"{ended} has ended, so it has no port to forward to")
        if progress.kind == "array" and task is None:
            raise HarvesterError(f"job {view.id} is an array; choose one of its tasks with --task")
        request = OpenStream(view.id, Port(port), rank or 0, task)
        forwarder = Forwarder(endpoint, request, view, spreads=rank is None)
        listener = _listen(local_port)
        print_line(f"{_LOOPBACK}:{listener.getsockname()[1]}")
        forwarder.start(listener)
        narrator = EventPrinter(channel, from_start=False)
        narrator.tell(progress)
        for progress in changes:
            forwarder.job = progress.job
            narrator.tell(progress)
    forwarder.finish()
    ending = progress.item_result.state if progress.item_result else progress.job.state
    notice(f"job {view.id}: port {port} is no longer forwarded, since it has ended ({ending})")


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        cause = "is in use" if error.errno == errno.EADDRINUSE else "is not open to you"
        raise HarvesterError(f"port {port} of this machine {cause}; choose another --local-port") from None
