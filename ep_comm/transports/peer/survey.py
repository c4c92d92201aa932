"""Finds the islands: every rank maps a small buffer of every other, and passes real bytes both ways."""

import functools
import secrets
from collections.abc import Sequence
from typing import Any

import torch

from ep_comm.data.islands import Islands
from ep_comm.data.placement import fingerprint
from ep_comm.ranks.group import Group
from ep_comm.transports.peer.memory import outcome_of, provider_for
from ep_comm.transports.peer.memory.base import PeerMemory
from ep_kernels.comm.greeting import LANES, greeting_kernel
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import load

_BY_NAME = "EP_COMM_ISLAND puts the ranks in different islands"


def find_islands(group: Group, device: torch.device, names: Sequence[str], hosts: Sequence[str]) -> Islands:
    """Collective. Only ranks with equal `names` are tried. `hosts` only serves to explain a failure."""
    if group.neighbours is not None or len(set(names)) == group.size:
        return Islands(names, _BY_NAME if len(set(names)) > 1 else "")
    memory = provider_for(group, device, group.size)
    try:
        offers = group.exchange(outcome_of(lambda: _offer(memory)))
        peers = [rank for rank in range(group.size) if names[rank] == names[group.rank] and "result" in offers[rank]]
        reached, troubles = _visit(memory, {rank: offers[rank]["result"] for rank in peers})
    finally:
        memory.end_setup()
    # Ranks that reach the very same ranks, themselves among them, all reach each other.
    first = min(troubles.items(), key=lambda entry: (hosts[entry[0]] != hosts[group.rank], entry[0]), default=None)
    findings = group.exchange([fingerprint(sorted({group.rank, *reached})), first])

    reasons = [
        f"rank {rank} could not set up peer memory: {offer['error']}"
        for rank, offer in enumerate(offers)
        if "error" in offer
    ]
    failures = [(rank, *trouble) for rank, (_, trouble) in enumerate(findings) if trouble]
    reasons += [
        f"rank {rank} can't use rank {peer}'s memory: {why}"
        for rank, peer, why in failures
        if hosts[rank] == hosts[peer]
    ]
    reasons += ["the ranks are on different hosts"] * bool(failures) + [_BY_NAME] * (len(set(names)) > 1)
    return Islands((key for key, _ in findings), reasons[0] if reasons else "")


def _words(memory: PeerMemory) -> torch.Tensor:
    return memory.buffer.view(torch.int64)


def _offer(memory: PeerMemory) -> tuple[Any, int]:
    """This rank's handle, and its greeting, which no stale or foreign memory would hold."""
    handle = memory.allocate(8 * memory.group.size)
    load(greeting_kernel, memory.device)
    words = _words(memory).zero_()
    words[memory.group.rank] = secrets.randbits(62) + 1
    return handle, int(words[memory.group.rank])


def _visit(memory: PeerMemory, offers: dict[int, tuple[Any, int]]) -> tuple[list[int], dict[int, str]]:
    """The ranks with which bytes went both ways, and what went wrong with the others."""
    group = memory.group
    if group.rank not in offers:
        group.exchange(None)
        return [], {}
    addresses, troubles = [0] * group.size, {}
    for rank in offers.keys() - {group.rank}:
        outcome = outcome_of(functools.partial(memory.map_peer, offers[rank][0]))
        addresses[rank] = outcome.get("result", 0)
        if "error" in outcome:
            troubles[rank] = outcome["error"]
    buffers = torch.tensor(addresses, device=memory.device)
    seen, kernel = torch.zeros_like(buffers), load(greeting_kernel, memory.device)
    programs = ceil_div(group.size, LANES.value)
    kernel(programs, buffers.data_ptr(), seen.data_ptr(), group.size, group.rank, offers[group.rank][1])
    read = seen.tolist()
    failed_to_map = group.exchange(bool(troubles))
    written, reached = _words(memory).tolist(), []
    for rank in (rank for rank, address in enumerate(addresses) if address):
        if read[rank] == written[rank] == offers[rank][1]:
            reached.append(rank)
        elif read[rank] != offers[rank][1] or not failed_to_map[rank]:
            troubles[rank] = "it maps, but test bytes don't get through; is an IOMMU or PCIe ACS in the way?"
    return reached, troubles
