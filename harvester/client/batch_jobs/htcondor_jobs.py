"""Tells the reader of submit files about this machine and the pool."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from harvester.batch_files.htcondor.submitter import Submitter
from harvester.protocol.messages import AskOffer, Offer
from harvester.protocol.rpc import RpcClient


def submitter_in(folder: Path, variables: Mapping[str, str], channel: RpcClient | None) -> Submitter:
    if channel is None:
        return Submitter(folder, variables)
    return Submitter(folder, variables, ask_pool=cache(lambda url: channel.call(AskOffer(url), Offer)))
