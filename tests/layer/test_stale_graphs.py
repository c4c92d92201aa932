"""A graph follows a change, or faults. On the CPU, a stand-in repeats a step with what it was captured for."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

import ep_comm
from benchmarks.random_experts import random_weights
from ep_comm import Experts, FaultError, MoE
from ep_comm.comm.planning import Caller, Request
from ep_comm.testing import run_ranks
from tests.checkpoints.writers import routed_tokens
from tests.layer.test_moe import toy_experts

CONFIG = ep_comm.Config(128, 4, 2, 8, timeout_s=120)


@contextlib.contextmanager
def as_if_capturing():
    with contextlib.ExitStack() as stack:
        for name in ("layer.moe.is_capturing", "experts.link.is_capturing", "transports.base.Transport.capturing"):
            stack.enter_context(mock.patch(f"ep_comm.{name}", return_value=True))
        yield


def capture(comm, experts, given, layer=None, max_tokens=None):
    """Of `layer`, or else of `prepare`, `experts` and `finalize`. Returns a function that replays."""

    def step():
        if layer is not None:
            return layer(*given, max_tokens)
        batch = comm.prepare(*given, max_tokens=max_tokens)
        return comm.finalize(experts(batch), batch)

    if given[0].is_cuda:
        step()
        # An earlier test's graph must not be collected during the capture, which that would break.
        gc.collect()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = step()
        return lambda: (graph.replay(), y)[1]
    with as_if_capturing():
        step()
    if comm is None:
        routing = copy.copy(layer._local)
        routing._tables, routing._raise_recorded = dict(routing._tables), lambda _: None
        return lambda: routing.run(experts, *given, "none", None)
    holder = comm._placement.default_holder if layer is None else layer._caller.holder
    caller = Caller(0, copy.copy(holder))

    def replay():
        request = Request(*given, max_tokens=max_tokens, placement=layer and layer.placement, caller=caller)
        with mock.patch.multiple(comm.link.transport, fault=lambda: None, capturing=lambda: True):
            batch = comm.link.prepare(request)
            if not isinstance(experts, Experts):
                return comm.finalize(experts(batch), batch)
            experts._backend.run(batch)
            return comm.finalize(batch.expert_output, batch)

    return replay


def assert_stale(replay, owner):
    assert replay().isnan().all()
    with pytest.raises(FaultError, match="replayed a CUDA graph whose"):
        owner.check()


def tokens_on(device, seed=0):
    return routed_tokens(3, 128, 4, seed=seed, dtype=torch.bfloat16, device=device)


def experts_of(ids, device, seed=0):
    return Experts(random_weights("float", 4, 128, 64, device=device, seed=seed).select(ids))


CHANGES = {
    "experts": lambda layer, device: setattr(layer, "experts", experts_of(range(4), device, seed=1)),
    "shared expert": lambda layer, device: setattr(layer, "shared_expert", torch.neg),
    "scaling": lambda layer, device: setattr(layer, "routed_scaling_factor", 2.0),
    "format": lambda layer, device: setattr(layer, "format", "mxfp8"),
}


@pytest.mark.parametrize("transport", [None, "one_sided", "two_sided", "naive", "two_level"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.diagonal
def test_a_graph_faults_once_its_layer_has_changed_and_other_graphs_go_on(change, transport, device):
    given = tokens_on(device)
    with contextlib.closing(ep_comm.connect(CONFIG, transport=transport or "naive", device=device)) as connected:
        comm = transport and connected
        layer, other = (MoE(comm, experts_of(range(4), device)) for _ in range(2))
        old, others = (capture(comm, each.experts, given, each) for each in (layer, other))
        expected = other(*given)
        layer.experts, layer.routed_scaling_factor = layer.experts, 1.0
        assert torch.equal(old(), expected)
        CHANGES[change](layer, device)
        assert torch.equal(others(), expected)
        changed = layer(*given)
        assert changed.isfinite().all() and not torch.equal(changed, expected)
        assert_stale(old, layer)


@pytest.mark.parametrize("max_tokens", [3, None])
@pytest.mark.parametrize("as_a_layer", [True, False])
@pytest.mark.diagonal
def test_a_graph_is_valid_while_its_weights_are_those_of_the_table(as_a_layer, max_tokens, device):
    given, settings = tokens_on(device), ep_comm.Config(128, 4, 2, 64)
    with contextlib.closing(ep_comm.connect(settings, transport="one_sided", device=device)) as comm:
        layer = MoE(comm, experts_of(range(4), device))
        replay, expected = capture(comm, layer.experts, given, layer if as_a_layer else None, max_tokens), layer(*given)
        layer.rebalance([[2, 0, 3, 1]])
        torch.testing.assert_close(replay(), expected)
        comm.set_placement([[3, 2, 1, 0]])
        comm.set_placement([[2, 0, 3, 1]])
        torch.testing.assert_close(replay(), expected)
        comm.set_placement([[3, 2, 1, 0]])
        assert_stale(replay, comm)


def test_a_graph_notices_a_shared_expert_that_is_replaced_as_a_submodule(device):
    layer = MoE(None, experts_of(range(4), device), shared_expert=torch.nn.Identity())
    replay = capture(None, layer.experts, tokens_on(device), layer)
    layer.add_module("shared_expert", torch.nn.Tanh())
    assert_stale(replay, layer)


def test_a_graph_that_followed_a_rebalance_still_notices_new_experts(device):
    with contextlib.closing(ep_comm.connect(CONFIG, transport="one_sided", device=device)) as comm:
        layer = MoE(comm, experts_of(range(4), device))
        replay = capture(comm, layer.experts, tokens_on(device), layer)
        layer.rebalance([[2, 0, 3, 1]])
        layer.experts = experts_of([2, 0, 3, 1], device, seed=1)
        assert_stale(replay, layer)


def test_a_callable_follows_any_table_that_serves_all_experts(device):
    given = tokens_on(device)
    with contextlib.closing(ep_comm.connect(CONFIG, transport="one_sided", device=device)) as comm:
        layer = MoE(comm, toy_experts)
        replay, expected = capture(comm, toy_experts, given, layer), layer(*given)
        comm.set_placement([[3, 2, 1, 0]])
        assert torch.equal(replay(), expected)
        comm.set_placement([[3, 2, 1]])
        assert_stale(replay, layer)


@pytest.mark.parametrize("transport", ["one_sided", "two_sided", "two_level"])
@pytest.mark.parametrize("captured", [True, False])
def test_the_buffers_of_a_graph_last_as_long_as_their_communicator(transport, captured, device):
    comm = ep_comm.connect(CONFIG, transport=transport, device=device)
    peer = comm.link.transport._relay.transport if transport == "two_level" else comm.link.transport
    buffers = [weakref.ref(peer.lanes[0].private), weakref.ref(peer.lanes[0].shared)]
    if captured:
        capture(comm, toy_experts, tokens_on(device))
    comm.close()
    gc.collect()
    assert [buffer() is not None for buffer in buffers] == [captured] * 2
    del comm, peer
    gc.collect()
    assert [buffer() for buffer in buffers] == [None, None]


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["one_sided", "two_sided"])
def test_a_replay_after_close_harms_no_other_tensor(transport):
    with ep_comm.connect(CONFIG, transport=transport, device="cuda") as comm:
        given, size = tokens_on(comm.device), len(comm.link.transport.lanes[0].private)
        replay = capture(comm, toy_experts, given)
        expected = replay().clone()
    others = [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for _ in range(8)]
    y = replay()
    assert torch.equal(y, expected) or y.isnan().all()
    assert all((other == 7).all() for other in others)


def _one_rank_is_stale(transport):
    with contextlib.closing(ep_comm.connect(CONFIG, transport=transport)) as comm:
        layer = MoE(comm, experts_of(comm.local_experts, comm.device))
        replay = capture(comm, layer.experts, tokens_on(comm.device, comm.rank), layer)
        comm.set_placement([[0, 1], [3, 2]])
        assert_stale(replay, layer)
        del replay
    return True


@pytest.mark.parametrize("transport", ["one_sided", "two_sided"])
def test_one_stale_rank_faults_all(transport, device):
    assert run_ranks(_one_rank_is_stale, 2, transport, device=device, timeout_s=240) == [True] * 2


@pytest.mark.gpu
def test_one_stale_rank_faults_all_on_nccl():
    assert run_ranks(_one_rank_is_stale, 2, "naive", device="cuda", timeout_s=240) == [True] * 2
