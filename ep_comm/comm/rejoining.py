"""`rejoin`: a new process takes a lost rank's place, with nothing but an invitation from a survivor."""

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import resolve_device
from ep_comm.comm.invitation import Invitation, shared_settings
from ep_comm.comm.link import Link
from ep_comm.comm.observers import PROCESS_OBSERVERS
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, MismatchError
from ep_comm.data.islands import Islands
from ep_comm.data.placement import Placement, PlacementSite
from ep_comm.ranks import machine
from ep_comm.ranks.group import Group
from ep_comm.ranks.mailbox import LOOPBACK, Address, SocketMailbox
from ep_comm.ranks.regrouping import Regrouping
from ep_comm.ranks.roster import Roster
from ep_comm.transports import TRANSPORT_CLASSES
from ep_comm.transports.base import Site
from ep_kernels.runtime.launch import multiprocessors


@torch.inference_mode(False)
def rejoin(config: Config, invitation: str, *, device: torch.device | str | None = None) -> Communicator:
    """Become the rank of `comm.invitation`, while the others call `comm.recover(admit=rank)`. Needs no process group.

    The new rank serves no experts yet. The layers' placements are in `comm.placements`.
    """
    if not isinstance(config, Config):
        raise ArgumentError(f"config must be an ep_comm.Config, not a {type(config).__name__}")
    terms, where = Invitation.read(invitation), resolve_device(device)
    for name, ours in shared_settings(config, where).items():
        if (theirs := terms.settings.get(name)) != ours:
            raise MismatchError(f"the other ranks have {name} {theirs}, but this process has {ours}")
    rank, addresses = terms.rank, [Address(*address) for address in terms.addresses]
    if terms.shares_a_gpu:
        machine.allow_sharing_a_gpu(rank)
    mailbox, members = SocketMailbox(on_one_host=addresses[rank].host == LOOPBACK), sorted([*terms.live, rank])
    addresses[rank], islands = mailbox.address, Islands.of(terms.islands, len(addresses))
    roster, alone = (
        Roster(rank, mailbox, addresses, members),
        Group(rank, len(addresses), dist.HashStore(), config.timeout_s),
    )
    try:
        with Regrouping(roster, alone, members, is_new=True).run() as group, torch.device("cpu"):
            group.exchange(True)
            bequest = next(filter(None, group.exchange(None)))
            common = PlacementSite(config.num_experts, where, rank, islands.members)
            placements = [Placement.inherit(each, common) for each in bequest]
            site = Site(config, group, where, multiprocessors(where), 1, islands, members)
            transport = TRANSPORT_CLASSES[terms.transport](site)
            common.keep_only(members)
    except BaseException:
        mailbox.close()
        raise
    link = Link(site, roster, transport, terms.transport, placements[0], PROCESS_OBSERVERS)
    link.carrier.wire = where if terms.weights_travel_on == where.type else torch.device("cpu")
    return Communicator(link, "the other ranks use it", inherited=placements)
