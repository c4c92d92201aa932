"""What a new process must know before it can talk to the ranks that it joins."""

import base64
import dataclasses
import json
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from ep_comm.comm.link import Link
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import FORMATS
from ep_comm.ranks import machine


def shared_settings(config: Config, device: torch.device) -> dict[str, str]:
    """Those on which all ranks must agree, but for the placement. One rank may be more patient than another."""
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    settings |= {"device type": device.type, "formats known": FORMATS}
    return {name: repr(value) for name, value in settings.items() if name not in ("timeout_s", "placement")}


@dataclasses.dataclass(frozen=True)
class Invitation:
    rank: int
    live: list[int]
    addresses: Sequence[Sequence[Any]]
    islands: Sequence[Sequence[int]]
    settings: dict[str, str]
    transport: str
    weights_travel_on: str
    shares_a_gpu: bool

    @classmethod
    def of(cls, link: Link, rank: int) -> "Invitation":
        if link.group.is_virtual:
            raise ArgumentError("virtual ranks live in one process, so no other can join them")
        if type(rank) is not int or rank not in link.site.lost:
            raise ArgumentError(f"only a rank that recover has dropped can be replaced: {link.site.lost}, not {rank!r}")
        ranks = link.roster.live, link.roster.addresses, link.site.islands.members
        settings = shared_settings(link.config, link.device)
        return cls(rank, *ranks, settings, link.transport_name, link.carrier.wire.type, machine.shares_a_gpu())

    def as_text(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(dataclasses.asdict(self)).encode())).decode()

    @classmethod
    def read(cls, text: str) -> "Invitation":
        try:
            return cls(**json.loads(zlib.decompress(base64.b64decode(text.encode("ascii", "ignore")))))
        except (AttributeError, TypeError, ValueError, zlib.error):
            raise ArgumentError("this is not a whole invitation from this version's comm.invitation") from None
