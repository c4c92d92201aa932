"""The parts of vLLM's contract that don't depend on the format."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from tests.integrations.vllm_ranks import on_ranks

pytestmark = pytest.mark.vllm
every_transport = pytest.mark.parametrize("transport", ep_comm.TRANSPORTS)


def check(h, layer, x, weights, ids, **options):
    h.assert_near(layer(x, weights, ids, **options), h.toy_result(x, weights, ids))


@every_transport
@on_ranks(2)
def test_empty_ranks_and_padding_rows(h, transport):
    layer, rank = h.Layer(transport), dist.get_rank()
    # The last expert lives on rank 1, so rank 0 receives nothing.
    for counts in ([8, 8], [1, 0], [0, 0], [0, 3]):
        x, weights, ids = layer.shape.tokens(counts[rank], rank)
        ids = ids if counts[0] == 8 else torch.full_like(ids, 4)
        ids[1:2], ids[2:3, 1], x[1:2] = -1, -1, torch.nan
        with h.step(counts):
            y = layer(x, weights.masked_fill(ids < 0, torch.nan), ids.long())
        h.assert_near(y, h.toy_result(x.nan_to_num(), weights, ids))
        assert len(layer.experts.received[0]) <= 16


@on_ranks(2)
def test_expert_maps(h):
    rank = dist.get_rank()
    inputs = h.Shape().tokens(9, rank)
    round_robin, shuffled = ([0, -1, 1, -1, 2], [-1, 0, -1, 1, -1]), ([-1, 1, -1, -1, 0], [2, -1, 0, 1, -1])
    copied = [0, 1, 2, -1, -1], [1, -1, 0, 2, 3]
    for maps in (round_robin, shuffled, ([0, 1, 2, 3, 4], [-1] * 5), copied):
        check(h, h.Layer("naive", expert_map=maps[rank]), *inputs)
    for bad, message in (
        ([0, 0, -1, -1, -1], "each once"),
        ([0] * 6, "6 entries"),
    ):
        with pytest.raises(ep_comm.ArgumentError, match=message):
            h.Layer("all_to_all", expert_map=bad)(*inputs)


@on_ranks(2)
def test_cpu_kernels_get_slots(h):
    class SlotExperts(h.ToyExperts):
        __module__ = "vllm.model_executor.layers.fused_moe.experts.cpu_moe"

        def slots(self, topk_ids, expert_map):
            assert topk_ids.max() <= expert_map.max()
            return topk_ids

    check(h, h.Layer("naive", kind=SlotExperts), *h.Shape().tokens(9, dist.get_rank()))


@on_ranks(2)
def test_router_weights_on_the_input(h):
    shape = h.Shape(top_k=1)
    x, weights, ids = shape.tokens(7, dist.get_rank())
    before = x.clone()
    y = h.Layer("all_to_all", shape=shape)(x, weights, ids, on_input=True)
    h.assert_near(y, h.toy_result(x * weights.bfloat16(), torch.ones_like(weights), ids))
    assert torch.equal(x, before)
    with pytest.raises(ep_comm.ArgumentError, match="needs top_k 1, not 2"):
        h.Layer("all_to_all")(*h.Shape().tokens(7, 0), on_input=True)


@on_ranks(2)
def test_experts_that_leave_the_sum_to_finalize(h):
    x, _, ids = h.Shape().tokens(7, dist.get_rank())
    x, weights = x.round().clamp(-8, 8), torch.tensor([[0.5, 0.25]]).repeat(7, 1)
    with mock.patch("vllm._custom_ops.moe_sum", lambda picks, out: torch.sum(picks, dim=1, out=out)):
        for reducer in (h.reducers.TopKWeightAndReduceDelegate(), h.reducers.TopKWeightAndReduceContiguous()):
            check(h, h.Layer("naive", reducer=reducer), x, weights, ids)


@on_ranks(2)
def test_output_narrower_than_the_input(h):
    x, weights, ids = h.Shape().tokens(7, dist.get_rank())
    moe = h.Shape().layer_config()
    moe.hidden_dim_unpadded = 96
    h.assert_near(h.Layer("naive", moe=moe)(x, weights, ids), h.toy_result(x[:, :96], weights, ids))


@on_ranks(2)
def test_experts_write_into_peer_memory(h):
    layer, inputs = h.Layer("one_sided"), h.Shape().tokens(4, dist.get_rank())
    # On the CPU vLLM ignores the buffer that it is lent.
    with (
        mock.patch.object(h.mk.current_platform, "is_cpu", return_value=False),
        mock.patch("torch.accelerator.empty_cache"),
    ):
        check(h, layer, *inputs)
        with mock.patch("ep_comm.transports.peer.base.PeerTransport.stage", side_effect=AssertionError("copied")):
            check(h, layer, *inputs)


@every_transport
@on_ranks(2)
def test_blocking_and_async_hooks_agree(h, transport):
    layer, inputs = h.Layer(transport), h.Shape().tokens(4, dist.get_rank())
    shared_experts = mock.Mock()
    with h.step([4, 4]):
        overlapped = layer(*inputs, shared_experts=shared_experts, shared_experts_input=inputs[0])
        shared_experts.assert_called_once()
        with mock.patch.object(layer.adapter, "supports_async", return_value=False):
            assert torch.equal(layer(*inputs), overlapped)
    h.assert_near(overlapped, h.toy_result(*inputs))


@every_transport
@on_ranks(2)
def test_output_may_be_the_tensor_that_finalize_reads(h, transport):
    layer, (x, weights, ids) = h.Layer(transport), h.Shape().tokens(4, dist.get_rank())
    with h.step([4, 4]):
        arguments = (5, layer.expert_map, False, layer.experts.quant_config, False)
        rows, _, _, got_ids, got_weights = layer.adapter.prepare(x, weights, ids, *arguments)
    buffer = x.new_empty((8, x.shape[1]))
    buffer[: len(rows)] = h.toy_result(rows, got_weights, got_ids)
    layer.adapter.finalize(buffer[:4], buffer[: len(rows)], got_weights, got_ids, False, layer.experts.reducer)
    h.assert_near(buffer[:4], h.toy_result(x, weights, ids))


@on_ranks(2)
def test_lora_ids_travel_with_their_tokens(h):
    layer, rank = h.Layer("naive"), dist.get_rank()
    inputs = [layer.shape.tokens(5, seed) for seed in range(2)]
    mapping = SimpleNamespace(token_lora_mapping=torch.arange(5 * rank, 64, dtype=torch.int32))
    context = SimpleNamespace(punica_wrapper=SimpleNamespace(token_mapping_meta=mapping))
    before_a_reload = h.Layer("naive").adapter
    before_a_reload.set_lora_context(context)
    # As `FusedMoEModularMethod` hands it on.
    layer.adapter.set_lora_context(before_a_reload._lora_context)
    check(h, layer, *inputs[rank])
    rows = h.find_rows(layer.experts.received[2], torch.cat([weights for _, weights, _ in inputs]))
    assert context.local_token_lora_mapping.tolist() == rows.clamp(min=0).tolist()


@on_ranks(2)
def test_layers_share_a_communicator_and_notice_a_skipped_one(h):
    layers, inputs = [h.Layer("all_to_all") for _ in range(2)], h.Shape().tokens(3, 0)
    with mock.patch("ep_comm.integrations.vllm._adapter.connect", wraps=ep_comm.connect) as connect:
        for layer in layers:
            check(h, layer, *inputs)
    connect.assert_called_once()
    with pytest.raises(ep_comm.MismatchError, match="tag"):
        layers[dist.get_rank()](*inputs)


@on_ranks(2)
def test_layers_that_differ_on_one_rank_only_connect_again_on_all(h):
    rank = dist.get_rank()
    for maps in (([0, 1, -1, -1, -1], [-1, -1, 0, 1, 2]), ([0, 1, -1, -1, -1], [-1, -1, 2, 1, 0])):
        check(h, h.Layer("naive", expert_map=maps[rank]), *h.Shape().tokens(5, rank))


@on_ranks(2)
def test_a_rebuilt_kernel_agrees_with_the_graphs_of_the_old_one(h):
    moe, inputs = h.Shape().layer_config(), h.Shape().tokens(3, 0)
    layers = [h.Layer("naive", moe=moe) for _ in range(2)]
    for layer in layers:
        check(h, layer, *inputs)
    # One rank replays what the old kernel did.
    check(h, layers[dist.get_rank()], *inputs)
    table = weakref.ref(layers[0].adapter._route.expert_ids)
    del layers, layer
    gc.collect()
    assert table() is not None


@on_ranks(2)
def test_auto_chooses_what_vllms_graphs_can_hold(h):
    lines = h.log_lines()
    for largest_graph, transport in ((0, "all_to_all"), (16, "naive")):
        moe = h.Shape().layer_config()
        moe.max_capture_size = largest_graph
        check(h, h.Layer("auto", moe=moe), *h.Shape().tokens(3, 0))
        assert f"transport {transport} " in lines()[-1], lines()
