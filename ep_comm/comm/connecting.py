"""`connect`: ranks agree on their settings, choose a transport together, and build their communicators."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.observers import PROCESS_OBSERVERS
from ep_comm.data import placement as placements
from ep_comm.data.config import TRANSPORTS, Config, check_ranks
from ep_comm.data.errors import ArgumentError, Error, FaultError, MismatchError, UnavailableError
from ep_comm.data.formats import FORMATS, check_format
from ep_comm.ranks import machine
from ep_comm.ranks.group import Group
from ep_comm.transports import TRANSPORT_CLASSES
from ep_comm.transports.base import Site
from ep_kernels.runtime.launch import multiprocessors


def connect(
    config: Config,
    group: dist.ProcessGroup | None = None,
    transport: str = "auto",
    *,
    device: torch.device | str | None = None,
) -> Communicator:
    """Join the ranks of `group`: the default process group if there is one, or else this process alone. Collective.

    `device` defaults to the current CUDA device, or else the CPU. The result's `transport` and `transport_reason`
    say what "auto" chose and why.
    """
    try:
        if not isinstance(config, Config):
            raise ArgumentError(f"config must be an ep_comm.Config, not a {type(config).__name__}")
        where = resolve_device(device)
    except Error as error:
        Group.of(group, 0).post({"refused": str(error)})
        raise
    return connect_group(config, Group.of(group, config.timeout_s), transport, where, multiprocessors(where))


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
    config: Config, group: Group, transport: str, device: torch.device, sm_count: int, first_step: int = 1
) -> Communicator:
    """`sm_count` is how many multiprocessors this rank may count on. `first_step` lets tests start near a wrap."""
    facts = {
        "settings": _settings(config, group.size, transport, device),
        "host": machine.host_identity(),
        "device": machine.device_identity(device),
        "free": machine.free_bytes(device),
    }
    ranks = group.exchange(facts)
    for rank, theirs in enumerate(ranks):
        if "refused" in theirs:
            raise FaultError(f"rank {rank} aborted connect: {theirs['refused']}", rank)
    _check_agreement([facts["settings"] for facts in ranks], group.rank)
    check_ranks(group.size)
    check_format(FORMATS[0], config.padded_size, device)
    if transport not in ("auto", *TRANSPORTS):
        raise ArgumentError(f"unknown transport {transport!r}; choose from auto, {', '.join(TRANSPORTS)}")
    table = placements.resolve(config.placement, config.num_experts, group.size)

    one_host = len({facts["host"] for facts in ranks}) == 1
    shares_gpu = device.type == "cuda" and len({facts["device"] for facts in ranks}) < group.size
    if shares_gpu and group.neighbours is None:
        machine.allow_sharing_a_gpu(group.rank)
    placement = placements.Placement(table, config.num_experts, device)
    site = Site(config, group, device, placement, sm_count, first_step)

    candidates, reason = ([transport], "requested") if transport != "auto" else _auto_order(device, one_host)
    refusals = []
    for name in candidates:
        try:
            if TRANSPORT_CLASSES[name].needs_peer_memory and not one_host:
                raise UnavailableError("it needs peer memory, but the ranks are on different hosts")
            _check_memory(config, name, ranks)
            built = TRANSPORT_CLASSES[name](site)
        except UnavailableError as error:
            refusals.append(f"{name} is unavailable: {error}")
        else:
            return Communicator(config, group, built, name, "; ".join(refusals) or reason, PROCESS_OBSERVERS)
    raise UnavailableError("; ".join(refusals))


def _auto_order(device: torch.device, one_host: bool) -> tuple[list[str], str]:
    """The transports to try, and why the first is first."""
    if not one_host:
        return ["all_to_all"], "the ranks are on different hosts"
    if device.type == "cpu":
        return ["all_to_all"], "on the CPU the peer-memory kernels are interpreted, which is slow"
    return ["one_sided", "two_sided", "all_to_all"], "all ranks can map each other's GPU memory"


def _settings(config: Config, size: int, transport: str, device: torch.device) -> dict[str, str]:
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    # One rank may be more patient than another.
    del settings["timeout_s"]
    if not isinstance(config.placement, tuple):
        settings["placement"] = placements.resolve(config.placement, config.num_experts, size)
    settings["placement"] = [list(experts) for experts in settings["placement"]]
    settings |= {"transport": transport, "device type": device.type, "formats known": FORMATS}
    return {name: repr(value) for name, value in settings.items()}


def _check_agreement(settings: list[dict[str, str]], rank: int) -> None:
    for name, ours in settings[rank].items():
        for other, theirs in enumerate(rank_settings.get(name, "no such setting") for rank_settings in settings):
            if theirs != ours:
                raise MismatchError(
                    f"ranks disagree about {name} in connect: rank {other} has {theirs}, rank {rank} has {ours}", other
                )


def _check_memory(config: Config, transport: str, ranks: list[dict[str, Any]]) -> None:
    needed = config.memory(transport, len(ranks)).total
    for rank, facts in enumerate(ranks):
        sharers = sum(other["device"] == facts["device"] for other in ranks)
        if needed * sharers > facts["free"]:
            shared = f" for the {sharers} ranks on it" if sharers > 1 else ""
            raise UnavailableError(
                f"it needs {needed:,} bytes ({needed / 2**30:.2f} GiB) a rank, but rank {rank}'s device has "
                f"{facts['free'] / 2**30:.2f} GiB free{shared}; lower max_tokens_per_rank"
            )
