"""How bytes move between ranks. Private."""

from ep_comm.transports.base import Transport
from ep_comm.transports.collective.all_to_all import AllToAll
from ep_comm.transports.collective.naive import Naive
from ep_comm.transports.peer.one_sided import OneSided
from ep_comm.transports.peer.two_sided import TwoSided
from ep_comm.transports.two_level.transport import TwoLevel

__all__: list[str] = []

TRANSPORT_CLASSES: dict[str, type[Transport]] = {
    "naive": Naive,
    "all_to_all": AllToAll,
    "one_sided": OneSided,
    "two_sided": TwoSided,
    "two_level": TwoLevel,
}
