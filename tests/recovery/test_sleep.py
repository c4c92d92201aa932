"""Memory that is given back, or that a server discards."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ep_comm
from ep_comm import Experts, MoE
from ep_comm.diff.reference import reference_layer
from ep_comm.testing import run_ranks, virtual_ranks
from tests.checkpoints.writers import relative_error, routed_tokens
from tests.layer.test_rebalance import assert_right, build, config, whole
from tests.recovery.common import step, with_copies
from tests.recovery.test_kills import peer_memory_held
from tests.transports.common import inputs


def sleep_on_every_transport():
    for transport in ep_comm.TRANSPORTS:
        with ep_comm.connect(with_copies(2), transport=transport) as comm:
            step(comm)
            batch = comm.prepare(*inputs(comm, 1))
            with pytest.raises(ep_comm.ArgumentError, match="between steps"):
                comm.sleep()
            comm.finalize(batch.expert_output.zero_(), batch)
            load, sent = comm.expert_load.clone(), comm.stats().rows_sent
            for _ in range(2):
                comm.sleep()
            assert not peer_memory_held() and comm.stats().rows_sent == sent
            with pytest.raises(ep_comm.ArgumentError, match="asleep; call wake first"):
                step(comm)
            comm.expert_load.fill_(-1)
            for _ in range(2):
                comm.wake()
            assert torch.equal(comm.expert_load, load)
            step(comm, seed=1)
            assert comm.stats().steps == 3
            comm.sleep()


def test_sleep_gives_the_memory_back_and_wake_goes_on(device):
    run_ranks(sleep_on_every_transport, 2, device=device)


def resident_bytes(device):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return -torch.cuda.mem_get_info(device)[0]
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def one_rank_sleeps(device):
    settings = ep_comm.Config(4096, 4, 2, 2**13, torch.float32)
    with ep_comm.connect(settings, transport="one_sided", device=device) as comm:
        comm.link.transport.lanes[0].shared[comm.link.transport.layout.side :] = 1
        awake = resident_bytes(device)
        comm.sleep()
        return (awake - resident_bytes(device)) / settings.memory("one_sided", 1).peer


def test_a_lone_rank_frees_its_buffers_too(device):
    assert run_ranks(one_rank_sleeps, 1, device, device=device)[0] > 0.99


class Pool(TorchDispatchMode):
    """Like a server's: it holds whatever is allocated inside it, and can lose the contents."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_new = not any(returned.alias_info for returned in operator._schema.returns)
        if is_new and isinstance(result, torch.Tensor):
            self.storages.append(result.untyped_storage())
        return result

    def discard(self):
        for storage in self.storages:
            storage.fill_(0xFF)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("has_communicator", [False, True])
def test_a_layer_whose_memory_was_discarded_is_right_once_its_weights_are_reloaded(backend, has_communicator):
    weights, (x, ids, shares) = whole(), routed_tokens(4, 128, 5, seed=0, dtype=torch.float32, device="cpu")
    with ep_comm.connect(config(), device="cpu") if has_communicator else contextlib.nullcontext() as comm:
        with Pool() as pool:
            layer = MoE(comm, Experts(weights, backend))
        pool.discard()
        layer.experts.update(weights)
        assert relative_error(layer(x, ids, shares), reference_layer(x, ids, shares, weights)) < 1e-5


def test_wake_writes_the_tables_of_layers_with_experts_of_their_own():
    weights = whole()

    def serve(comm):
        inner = build(comm, weights)
        with Pool() as pool:
            layer = MoE(comm, lambda batch: inner.experts(batch), placement=inner.placement)
        comm.sleep()
        pool.discard()
        comm.wake()
        assert_right(layer, weights)

    with virtual_ranks(config(), 2, "all_to_all", device="cpu") as ranks:
        ranks.run(serve)
