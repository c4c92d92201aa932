"""`connect`: islands, the choice of a transport, its log, and what it leaves in the store."""

import json
import logging
import os
import signal
import socket
import sys

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.comm.connecting import connect_group
from ep_comm.ranks import group as groups
from ep_comm.ranks import machine
from ep_comm.testing import run_ranks, virtual_ranks
from ep_comm.transports.peer import memory
from tests.transports.common import SMALL, checked_round_trip, small

PROVIDERS = (memory.SharedMemory, memory.CudaMemory)


def patch_providers(patch, name, replacement):
    for provider in PROVIDERS:
        patch.setattr(provider, name, replacement)


def refused(transport, message):
    with pytest.raises(ep_comm.UnavailableError, match=message):
        ep_comm.connect(SMALL, transport=transport)


def islands_found():
    with ep_comm.connect(SMALL, transport="naive") as comm:
        return comm.islands


def host_names_play_no_part(rank, patch):
    patch.setattr(socket, "gethostname", lambda: f"tray-{rank}")
    with ep_comm.connect(SMALL, transport="one_sided") as comm:
        assert comm.islands == [[0, 1, 2]]
        checked_round_trip(comm, [3, 2, 1])


def the_variable_splits(rank, patch):
    patch.setenv("EP_COMM_ISLAND", "aba"[rank])
    assert islands_found() == [[0, 2], [1]]
    refused("two_sided", "it needs peer memory, but EP_COMM_ISLAND puts the ranks in different islands")


def one_rank_has_no_peer_memory(rank, patch):
    def refuse(self, size):
        raise OSError("no peer mappings here")

    if rank == 1:
        patch_providers(patch, "allocate", refuse)
    for transport in ("one_sided", "two_sided"):
        refused(transport, "rank 1 .*no peer mappings here")
    with ep_comm.connect(SMALL) as comm:
        assert comm.islands == [[0, 2], [1]]
        assert "rank 1 could not set up peer memory: no peer mappings here" in comm.transport_reason
        checked_round_trip(comm, [3, 2, 1])


def one_rank_cannot_map(rank, patch):
    def refuse(self, handle):
        raise RuntimeError("no peer access")

    if rank == 2:
        patch_providers(patch, "map_peer", refuse)
    refused("one_sided", "rank 2 can't use rank 0's memory: no peer access")


def a_mapping_carries_no_bytes(rank, patch):
    nowhere = torch.zeros(4096, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")
    if rank == 0:
        patch_providers(patch, "map_peer", lambda self, handle: nowhere.data_ptr())
    refused("one_sided", "rank 0 can't use rank 1's memory: it maps, but test bytes don't get through")
    assert islands_found() == [[0], [1, 2]]


def the_third_rank_disagrees(rank, patch):
    with pytest.raises(ep_comm.MismatchError, match="capturable .*rank 2 has True") as raised:
        ep_comm.connect(SMALL, capturable=rank == 2)
    assert raised.value.rank == (0 if rank == 2 else 2)


def a_meta_default_device(rank, patch):
    for transport in ep_comm.TRANSPORTS:
        with torch.device("meta"):
            comm = ep_comm.connect(SMALL, transport=transport)
        with comm:
            checked_round_trip(comm, [3, 2, 1])


def a_forked_child_leaves_the_block(rank, patch):
    if torch.cuda.is_available():
        return
    parent = os.getpid()
    try:
        with ep_comm.connect(SMALL, transport="one_sided") as comm:
            if not (child := os.fork()):
                sys.exit(0)
            os.waitpid(child, 0)
            checked_round_trip(comm, [3, 2, 1])
            assert comm.link.group.read_note(rank) is None
    finally:
        if os.getpid() != parent:
            os._exit(0)


def shared_memory_is_private_and_nameless(rank, patch):
    if torch.cuda.is_available():
        return
    seen, real_map = [], memory.shared._map
    patch.setattr(memory.shared, "_map", lambda descriptor: seen.append(os.fstat(descriptor)) or real_map(descriptor))
    ep_comm.connect(SMALL, transport="one_sided").close()
    assert {(status.st_mode & 0o777, status.st_nlink) for status in seen} == {(0o600, 0)}


def a_fresh_process_joins_veterans(rank, patch):
    veterans = dist.new_group([0, 1], backend="gloo")
    if rank < 2:
        ep_comm.connect(SMALL, veterans, "one_sided").close()
    with ep_comm.connect(SMALL, transport="one_sided") as comm:
        checked_round_trip(comm, [3, 2, 1])


def each_case():
    for case in (
        host_names_play_no_part,
        the_variable_splits,
        one_rank_has_no_peer_memory,
        one_rank_cannot_map,
        a_mapping_carries_no_bytes,
        the_third_rank_disagrees,
        a_meta_default_device,
        a_forked_child_leaves_the_block,
        shared_memory_is_private_and_nameless,
        a_fresh_process_joins_veterans,
    ):
        with pytest.MonkeyPatch.context() as patch:
            case(dist.get_rank(), patch)


def test_three_processes_find_their_islands_and_connect(device):
    run_ranks(each_case, 3, device=device)


def reconnect(times):
    store, transports = dist.group.WORLD.get_group_store(), ep_comm.TRANSPORTS

    def held():
        dist.all_reduce(torch.zeros(1))
        keys = sorted(key for key in store.list_keys() if key.startswith("ep_comm/"))
        dist.all_reduce(torch.zeros(1))
        return keys, len(os.listdir("/proc/self/fd"))

    descriptors = []
    for count in (len(transports), times):
        for turn in range(count):
            ep_comm.connect(SMALL, transport=transports[turn % len(transports)]).close()
        keys, open_now = held()
        assert keys == ["ep_comm/round"]
        descriptors.append(open_now)
    assert descriptors[1] <= descriptors[0] + 2


@pytest.mark.parametrize("times", [10, pytest.param(1000, marks=pytest.mark.slow)])
def test_reconnecting_leaves_only_a_counter(times):
    run_ranks(reconnect, 2, times, device="cpu")


def lose_the_store(signal_number):
    """Rank 0 hosts the store, and goes in the middle of `connect`."""
    rank, groups.SHORTEST_SETUP_TIMEOUT_S = dist.get_rank(), 1.0
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    port = [store and store.port]
    dist.broadcast_object_list(port)
    group = groups.Group(rank, 2, store or dist.TCPStore("127.0.0.1", port[0]), 1.0)
    dist.barrier()
    if rank == 0:
        memory.SharedMemory.map_peer = lambda *_: os.kill(os.getpid(), signal_number)
    with pytest.raises(ep_comm.FaultError, match="store .* has died or stalled|rank 0 did not join") as raised:
        connect_group(SMALL, group, "auto", torch.device("cpu"), 1)
    return raised.type


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
def test_losing_the_stores_host_is_an_error_in_bounded_time(signal_number):
    assert run_ranks(lose_the_store, 2, signal_number, device="cpu", may_die=[0], timeout_s=60)[1] is ep_comm.FaultError


def test_what_a_rank_reads_grows_only_linearly(monkeypatch):
    read, exchange = {}, groups.Group.exchange

    def counted(self, value):
        values = exchange(self, value)
        read[self.size, self.rank] = read.get((self.size, self.rank), 0) + len(json.dumps(values))
        return values

    monkeypatch.setattr(groups.Group, "exchange", counted)
    for ranks in (4, 32):
        with virtual_ranks(small(num_experts=ranks, max_tokens_per_rank=1), ranks, "one_sided", device="cpu"):
            pass
    most = {size: max(count for (ranks, _), count in read.items() if ranks == size) for size in (4, 32)}
    assert most[32] < 8.2 * most[4]


def test_connect_logs_its_choice_and_its_memory(caplog):
    with caplog.at_level(logging.INFO, "ep_comm"):
        ep_comm.connect(ep_comm.Config(4096, 4, 2, 64), transport="one_sided", device="cpu").close()
    (line,) = caplog.messages
    assert "uses one_sided (requested), in 1 island of 1 rank. It holds 1.28" in line and "MiB of peer" in line


def test_capturable_rules_out_all_to_all():
    with ep_comm.connect(SMALL, device="cpu", capturable=True) as comm:
        assert comm.transport == "naive"
    with pytest.raises(ep_comm.ArgumentError, match="can't be capturable"):
        ep_comm.connect(SMALL, transport="all_to_all", device="cpu", capturable=True)


def test_a_worst_case_that_is_never_allocated_is_not_refused(monkeypatch, caplog):
    config = ep_comm.Config(7168, 256, 1, 8192)
    told = config.memory("all_to_all", 4)
    assert told.expected * 1.5 < told.worst == told.peer + told.local + told.transient
    for free, warns in ((told.expected, False), (config.memory("two_sided", 4).worst // 2, True)):
        monkeypatch.setattr(machine, "free_bytes", lambda device, free=free: 4 * free)
        with virtual_ranks(config, 4, "two_sided" if warns else "all_to_all", device="cpu"):
            assert any("is expected to take" in line for line in caplog.messages) == warns


@pytest.mark.parametrize("islands", [0, 5, [[0, 1], [2]], [[0, 1], [1, 2, 3]], "2", [0, 1, 2, 3]])
def test_bad_islands_are_refused(islands):
    with pytest.raises(ep_comm.ArgumentError, match="islands must be a count from 1 to 4"):
        SMALL.memory("all_to_all", 4, islands=islands)
