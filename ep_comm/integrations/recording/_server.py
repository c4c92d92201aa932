"""What recording has in common in all servers: when it begins, what it says then, and how ranks are named."""

import logging
from collections.abc import Iterable, Sequence

import torch.distributed as dist

from ep_comm.data.printable import printable
from ep_comm.diff.recorder import active_recorders
from ep_comm.diff.stream import Place, name_of_members


def place_among(members: Sequence[int], rank: int, replica: int = 0) -> Place:
    """`members` and `rank` are the server's global ranks. Replicas that share no process group number theirs alike."""
    assert dist.group.WORLD is not None
    name = name_of_members(tuple(members)) + f"-replica{replica}" * bool(replica)
    # Under tensor parallelism, each rank is a group, and their outputs only add up if their steps are numbered alike.
    return Place(name, members.index(rank), len(members), dist.group.WORLD.get_group_store(), "server")


def pause() -> None:
    """A warm-up's tokens are zeros or garbage, and its batches are the largest."""
    for recorder in active_recorders():
        recorder.is_paused = True


def start(log: logging.Logger, layers: int, transports: Iterable[str], limits: Iterable[str]) -> None:
    """The warm-up is over. Say what will be recorded, and what can't be."""
    for recorder in active_recorders():
        recorder.is_paused, settings = False, recorder.settings
        when = "from now on" if settings.start_file is None else f"once {settings.start_file} exists"
        if layers:
            what = f"{layers} MoE layer{'s' * (layers > 1)} ({', '.join(sorted(set(transports)))})"
            log.info(printable(f"ep_comm records this rank's {what} into {settings.folder}, {when}"))
        else:
            log.warning("EP_COMM_RECORD is set, but this rank has no MoE layer that ep_comm knows how to record")
    for limit in dict.fromkeys(limits):
        log.warning(printable(f"ep_comm can't record {limit}"))
