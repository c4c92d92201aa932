"""The plugin inside vLLM's own process groups, and every way in which vLLM could go around it."""

import abc
import contextlib
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.integrations.vllm import register
from tests.integrations.vllm_ranks import on_ranks


def enable(transport="all_to_all"):
    os.environ["EP_COMM_TRANSPORT"] = transport
    register()


@pytest.mark.parametrize(
    "transport, timeout, error, message",
    [
        ("onesided", "", ep_comm.ArgumentError, "EP_COMM_TRANSPORT is 'onesided'; choose from auto, naive"),
        ("naive", "soon", ep_comm.ArgumentError, "EP_COMM_TIMEOUT_S must be a number"),
        ("naive", "5", ep_comm.UnavailableError, "needs vLLM"),
    ],
)
def test_bad_settings(monkeypatch, transport, timeout, error, message):
    monkeypatch.setenv("EP_COMM_TRANSPORT", transport)
    monkeypatch.setenv("EP_COMM_TIMEOUT_S", timeout)
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(error, match=message):
        register()


@pytest.mark.vllm
@on_ranks(2)
def test_takes_over_only_when_asked_and_logs_one_line(h):
    lines, shape = h.log_lines(), h.Shape()
    with h.server(dp=2) as parallel:
        moe = shape.layer_config(parallel)
        register()
        assert type(h.ask_vllm(moe)).__name__ == "MoEPrepareAndFinalizeNaiveDPEPModular"
        enable("naive")
        enable("one_sided")
        layers = [h.Layer(h.ask_vllm(moe), moe=moe) for _ in range(2)]
    for layer in layers:
        inputs = shape.tokens(3 - dist.get_rank(), dist.get_rank())
        with h.step([3, 2], sp_size=1):
            h.assert_near(layer(*inputs), h.toy_result(*inputs))
    assert lines() == ["ep_comm moves MoE tokens: transport one_sided, 2 ranks, format none"], lines()


@pytest.mark.vllm
@pytest.mark.parametrize("dp, tp, sp, pcp", [(2, 2, 1, 1), (2, 2, 2, 1), (1, 2, 1, 2)])
@on_ranks(4)
def test_every_expert_counts_once_with_tensor_parallelism(h, dp, tp, sp, pcp):
    enable()
    shape, counts = h.Shape(experts=6, top_k=3), [7, 3]
    with h.server(dp, tp, sp, pcp) as parallel:
        moe = shape.layer_config(parallel)
        layer = h.Layer(h.ask_vllm(moe), shape=shape, moe=moe)
    # Under sequence parallelism each rank has its own share; otherwise tensor-parallel ranks hold the same tokens.
    inputs = shape.tokens(-(-counts[parallel.dp_rank] // sp), seed=dist.get_rank() // (tp // sp))
    with h.step(counts, sp) if dp > 1 else contextlib.nullcontext():
        y = layer(*inputs).float()
    # This is the condition in vLLM's MoE runner.
    if not parallel.is_sequence_parallel and not layer.kernel.output_is_reduced():
        dist.all_reduce(y, group=h.distributed.get_tp_group().cpu_group)
    h.assert_near(y, h.toy_result(*inputs))


@pytest.mark.vllm
@on_ranks(1)
def test_conflicting_settings_stop_the_server(h):
    enable()
    with mock.patch("vllm.config.parallel._prefers_one_sided_all2all", return_value=True) as would_pick_flashinfer:
        assert h.config.ParallelConfig(enable_expert_parallel=True).all2all_backend == "allgather_reducescatter"
    would_pick_flashinfer.assert_not_called()
    for settings, message in (
        ({"all2all_backend": "deepep_low_latency"}, "--all2all-backend deepep_low_latency"),
        ({"all2all_backend": "flashinfer_nvlink_one_sided"}, "--all2all-backend flashinfer_nvlink_one_sided"),
        ({"enable_dbo": True}, "microbatching"),
        ({"enable_elastic_ep": True}, "--enable-elastic-ep"),
        ({"enable_fault_tolerance": True, "all2all_backend": "nixl_ep"}, "--enable-fault-tol.*use EP_COMM_DEEP_EP=1"),
    ):
        with pytest.raises(ValueError, match=f"EP_COMM_TRANSPORT conflicts with {message}"):
            h.config.ParallelConfig(**settings)
    # vLLM switches to this backend after the settings were checked.
    moe = h.Shape().layer_config()
    moe.moe_parallel_config.all2all_backend = "passthrough"
    with pytest.raises(ep_comm.ArgumentError, match="conflicts with a --moe-backend"):
        h.Layer(h.ask_vllm(moe), moe=moe)


@pytest.mark.vllm
@pytest.mark.parametrize("expert_parallel", [False, True])
@on_ranks(2)
def test_vllms_own_all_gather_is_refused(h, expert_parallel):
    enable()
    with h.server(dp=2, expert_parallel=expert_parallel) as parallel:
        moe = h.Shape().layer_config(parallel)
        theirs = h.ask_vllm(moe, use_monolithic=expert_parallel)
        monolithic = mock.Mock(h.mk.FusedMoEExpertsMonolithic, moe_config=moe)
        monolithic.activation_format = h.ToyExperts.activation_format
        reason = "does its own routing" if expert_parallel else "without --enable-expert-parallel"
        with pytest.raises(ep_comm.ArgumentError, match=reason):
            h.mk.FusedMoEKernel(theirs, monolithic if expert_parallel else h.ToyExperts(moe, h.Quantization.make()))
        with pytest.raises(ep_comm.ArgumentError, match="layers that route after vLLM's all-gather"):
            h.distributed.get_ep_group().dispatch_router_logits(torch.ones(1, 4), torch.ones(1, 5))


@pytest.mark.vllm
@on_ranks(1)
def test_one_replica_has_no_tokens_to_move(h):
    enable()
    lines = h.log_lines()
    with h.server(dp=1) as parallel:
        moe = h.Shape().layer_config(parallel)
        h.mk.FusedMoEKernel(h.ask_vllm(moe), h.ToyExperts(moe, h.Quantization.make()))
    assert "moves no tokens between ranks" in lines()[0]


@pytest.mark.vllm
@on_ranks(1)
def test_an_unknown_contract_stops_the_server(h):
    base = h.mk.FusedMoEPrepareAndFinalizeModular

    class Grown(base):
        @abc.abstractmethod
        def rebalance(self): ...

    def swapped(self, a1, topk_ids, topk_weights): ...

    for patch, message in (
        (mock.patch.object(base, "prepare", swapped), r"prepare takes \(self, a1, topk_ids, topk_weights\)"),
        (mock.patch.object(h.mk, base.__name__, Grown), "must now implement rebalance"),
        (mock.patch.object(h.mk, "FusedMoEKernel", object), "_post_init_setup"),
        (mock.patch.object(h.all2all_utils, "maybe_make_prepare_finalize", swapped), "no longer calls"),
        (mock.patch.object(h.multiproc_executor.MultiprocExecutor, "collective_rpc", swapped), "no longer takes"),
    ):
        with patch, pytest.raises(ep_comm.UnavailableError, match=f"does not recognise.*vLLM 0.*{message}"):
            enable()
