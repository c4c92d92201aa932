"""`connect`: ranks agree on their settings, choose a transport together, and build their communicators."""

import collections
import contextlib
import logging
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.invitation import shared_settings
from ep_comm.comm.link import Link
from ep_comm.comm.observers import PROCESS_OBSERVERS
from ep_comm.data import placement as placements
from ep_comm.data.config import TRANSPORTS, Config, check_ranks
from ep_comm.data.errors import ArgumentError, Error, FaultError, MismatchError, UnavailableError
from ep_comm.data.formats import FORMATS, check_format
from ep_comm.data.islands import Islands
from ep_comm.data.placement import Placement, PlacementSite
from ep_comm.ranks import machine
from ep_comm.ranks.group import Group
from ep_comm.ranks.roster import Roster
from ep_comm.transports import TRANSPORT_CLASSES
from ep_comm.transports.base import Site
from ep_comm.transports.peer.survey import find_islands
from ep_kernels.runtime.launch import multiprocessors

_log = logging.getLogger("ep_comm")


def connect(
    config: Config,
    group: dist.ProcessGroup | None = None,
    transport: str = "auto",
    *,
    device: torch.device | str | None = None,
    capturable: bool = False,
) -> Communicator:
    """Join the ranks of `group`: the default process group if there is one, or else this process alone. Collective.

    `device` defaults to the current CUDA device, or else the CPU. The result's `transport` and `transport_reason`
    say what "auto" chose and why. With `capturable`, it chooses only among those that a CUDA graph can hold.
    """
    try:
        if not isinstance(config, Config):
            raise ArgumentError(f"config must be an ep_comm.Config, not a {type(config).__name__}")
        if not isinstance(capturable, bool):
            raise ArgumentError(f"capturable must be a bool, not {capturable!r}")
        where = resolve_device(device)
    except Error as error:
        with contextlib.suppress(FaultError):
            timeout_s = config.timeout_s if isinstance(config, Config) else 0
            Group.of(group, timeout_s, "connect").post({"refused": str(error)})
        raise
    ranks = Group.of(group, config.timeout_s, "connect")
    return connect_group(config, ranks, transport, where, multiprocessors(where), capturable=capturable)


def resolve_device(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ArgumentError(f"ep_comm runs on CUDA devices and the CPU, not on {chosen}")
    if not torch.cuda.is_available():
        raise UnavailableError(f"{chosen} was asked for, but this process sees no CUDA device")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise UnavailableError(f"{chosen} was asked for, but this process sees {torch.cuda.device_count()} devices")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


# Buffers made under inference mode couldn't be updated outside it.
@torch.inference_mode(False)
def connect_group(
    config: Config,
    group: Group,
    transport: str,
    device: torch.device,
    sm_count: int,
    first_step: int = 1,
    *,
    capturable: bool = False,
    island: str | None = None,
) -> Communicator:
    """`sm_count` is how many multiprocessors this rank may count on. `first_step` lets tests start near a wrap.

    `island` stands in for EP_COMM_ISLAND. Each rank says a fixed amount, so none reads the square of the ranks.
    """
    settings = _settings(config, group.size, transport, device, capturable)
    facts = {
        "settings": placements.fingerprint(settings),
        "host": machine.host_identity(),
        "island": machine.island_name() if island is None else island,
        "device": machine.device_identity(device),
        "free": machine.free_bytes(device),
    }
    ranks = group.exchange(facts)
    for rank, theirs in enumerate(ranks):
        if "refused" in theirs:
            raise FaultError(f"rank {rank} aborted connect: {theirs['refused']}", rank)
    _check_agreement(group, settings, [facts["settings"] for facts in ranks])
    check_ranks(group.size)
    check_format(FORMATS[0], config.padded_size, device)
    if transport not in ("auto", *TRANSPORTS):
        raise ArgumentError(f"unknown transport {transport!r}; choose from auto, {', '.join(TRANSPORTS)}")
    if capturable and transport == "all_to_all":
        raise ArgumentError("all_to_all reads its sizes on the host, so it can't be capturable; choose auto")
    table = placements.resolve(config.placement, config.num_experts, group.size)

    shares_gpu = device.type == "cuda" and len({facts["device"] for facts in ranks}) < group.size
    if shares_gpu and group.neighbours is None:
        machine.allow_sharing_a_gpu(group.rank)
    # Models are often built under a default device of "meta".
    with torch.device("cpu"):
        islands = find_islands(group, device, *([facts[key] for facts in ranks] for key in ("island", "host")))
        placement = Placement(table, PlacementSite(config.num_experts, device, group.rank, islands.members))
        site = Site(config, group, device, sm_count, first_step, islands, group.members)
        roster = Roster.gather(group, on_one_host=len({facts["host"] for facts in ranks}) == 1)
        order = ([transport], "requested") if transport != "auto" else _auto_order(device, islands, capturable)
        return _first_available(site, roster, placement, *order, ranks)


def _first_available(
    site: Site, roster: Roster, placement: Placement, candidates: list[str], reason: str, ranks: list[dict[str, Any]]
) -> Communicator:
    refusals = []
    for name in candidates:
        try:
            if TRANSPORT_CLASSES[name].needs_peer_memory and len(site.islands) > 1:
                raise UnavailableError(f"it needs peer memory, but {site.islands.reason}")
            _check_memory(site, name, ranks, is_last=name == candidates[-1])
            built = TRANSPORT_CLASSES[name](site)
        except UnavailableError as error:
            refusals.append(f"{name} is unavailable: {error}")
        else:
            reason = "; ".join(refusals) or reason
            comm = Communicator(Link(site, roster, built, name, placement, PROCESS_OBSERVERS), reason)
            _announce(comm, site.islands)
            return comm
    raise UnavailableError("; ".join(refusals))


def _auto_order(device: torch.device, islands: Islands, capturable: bool) -> tuple[list[str], str]:
    """The transports to try, and why the first is first."""
    last = "naive" if capturable else "all_to_all"
    if len(islands) == len(islands.index_of) > 1:
        # With nothing to relay, two_level is all_to_all with a fixed size, which sends less than naive.
        return ["two_level", last] if capturable else [last], islands.reason
    if len(islands) > 1:
        return ["two_level", last], f"{islands.reason}, so there are {islands} with peer memory inside"
    if device.type == "cpu":
        return [last], "on the CPU the peer-memory kernels are interpreted, which is slow"
    return ["one_sided", "two_sided", last], "all ranks can map each other's GPU memory"


def _settings(config: Config, size: int, transport: str, device: torch.device, capturable: bool) -> dict[str, str]:
    table = config.placement
    if not isinstance(table, tuple):
        table = placements.resolve(table, config.num_experts, size)
    chosen = {"placement": [list(experts) for experts in table], "transport": transport, "capturable": capturable}
    return shared_settings(config, device) | {name: repr(value) for name, value in chosen.items()}


def _check_agreement(group: Group, settings: dict[str, str], digests: list[int]) -> None:
    """Only if the digests differ do two ranks show their settings, so that every rank differs from one of them."""
    dissenter = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if dissenter is None:
        return
    rank = group.rank
    other = dissenter if digests[rank] == digests[0] else 0
    shown = group.exchange(settings if rank in (0, dissenter) else None)[other]
    for name in settings | shown:
        theirs, ours = (values.get(name, "no such setting") for values in (shown, settings))
        if theirs != ours:
            raise MismatchError(
                f"ranks disagree about {name} in connect: rank {other} has {theirs}, rank {rank} has {ours}", other
            )
    raise MismatchError(f"rank {other} and rank {rank} run different versions of ep_comm", other)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"


def _check_memory(site: Site, transport: str, ranks: list[dict[str, Any]], is_last: bool) -> None:
    """Steps allocate by their size, so with nothing left to try, only what can't hold one rank's tokens is refused."""
    memory = site.config.memory(transport, len(ranks), islands=site.islands.members)
    least = min(memory.expected, memory.peer + memory.local + site.config.memory(transport, 1).transient)
    sharers = collections.Counter(facts["device"] for facts in ranks)
    rank, facts = min(enumerate(ranks), key=lambda entry: entry[1]["free"] / sharers[entry[1]["device"]])
    count = sharers[facts["device"]]
    room = f"rank {rank}'s device has {_size(facts['free'])} free" + f" for the {count} ranks on it" * (count > 1)
    needed = least if is_last else memory.expected
    if needed * count > facts["free"]:
        raise UnavailableError(
            f"it needs {needed:,} bytes ({_size(needed)}) a rank, but {room}; lower max_tokens_per_rank"
        )
    if memory.expected * count > facts["free"] and site.group.rank == 0:
        _log.warning("a full step on %s is expected to take %s a rank, but %s", transport, _size(memory.expected), room)


def _announce(comm: Communicator, islands: Islands) -> None:
    """One line for a whole job, and the same from the other ranks for those who debug."""
    memory = comm.config.memory(comm.transport, comm.size, islands=islands.members)
    _log.log(
        logging.INFO if comm.rank == 0 else logging.DEBUG,
        "rank %d of %d on %s uses %s (%s), in %s. It holds %s of peer and %s of local memory; "
        "with a full step, %s is expected and %s is the worst case",
        *(comm.rank, comm.size, comm.device, comm.transport, comm.transport_reason, islands),
        *map(_size, (memory.peer, memory.local, memory.expected, memory.worst)),
    )
