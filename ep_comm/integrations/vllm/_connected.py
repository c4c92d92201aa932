"""The communicators of this worker, whichever way ep_comm was turned on."""

from ep_comm.comm.communicator import Communicator
from ep_comm.integrations.deep_ep._channels import live_communicators

CONNECTED: list[Communicator] = []
"""Those of the adapter and of the whole layer."""


def every_communicator() -> list[Communicator]:
    """In an order that all ranks share, so that collective calls on them can't cross."""
    return [comm for comm in (*CONNECTED, *live_communicators()) if not comm.link.is_closed]
