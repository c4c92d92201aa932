"""On a communicator's only rank, a decode step is one launch."""

import dataclasses

import pytest
import torch

import ep_comm
from benchmarks.random_experts import GPT_OSS, random_weights
from ep_comm import Experts, MoE
from ep_comm.data.activation import Activation
from ep_comm.testing import virtual_ranks
from ep_kernels.comm.layout import SPARE_ZEROS
from ep_kernels.experts import fused_gemms
from ep_kernels.experts.fused_choice import FusedChoice
from ep_kernels.experts.tilings import Tiling
from tests.launches import launched_kernels
from tests.layer.test_decode import assert_within_rounding

EXPERTS, HIDDEN, TOP_K = 40, 256, 3
CONFIG = ep_comm.Config(HIDDEN, EXPERTS, TOP_K, 200)


class Reader:
    def __getattr__(self, name):
        return lambda *_: None


def tokens(device, count, dtype=torch.bfloat16, id_dtype=torch.int64):
    """With padding, experts that a token names twice, and one expert that needs several tiles."""
    on = {"generator": torch.Generator().manual_seed(count)}
    x, ids = torch.randn(count, HIDDEN, **on), torch.randint(-1, EXPERTS if count < 10 else 5, (count, TOP_K), **on)
    return x.to(device, dtype), ids.to(device, id_dtype), torch.rand(count, TOP_K, **on).to(device)


def one_launch(layer, *arguments):
    with launched_kernels() as names:
        y = layer(*arguments)
    assert names == ["lone_layer_kernel"]
    lane, layout = layer.comm.link.transport.lanes[0], layer.comm.link.transport.layout
    assert not lane.private[layout.spare_zeros :][: 4 * SPARE_ZEROS].any()
    return y


def observed(layer, *arguments):
    link = layer.comm.link
    observers, link.observers = link.observers, [Reader()]
    with launched_kernels() as names:
        y = layer(*arguments)
    link.observers = observers
    assert "fused_gemms_kernel" in names
    return y


@pytest.mark.diagonal
@pytest.mark.parametrize("count", [1, 7, 40])
@pytest.mark.parametrize(
    ("weights", "format", "dtype", "options"),
    [
        ("float", None, torch.bfloat16, {}),
        ("fp8_block", None, torch.bfloat16, {}),
        ("fp8_block", "fp8_block_column_major", torch.bfloat16, {}),
        ("fp8_channel", None, torch.bfloat16, {}),
        ("fp8_tensor", None, torch.bfloat16, {}),
        ("int4_zeros", None, torch.float16, {}),
        ("mxfp4", "none", torch.bfloat16, {"activation": GPT_OSS, "bias": True}),
        ("nvfp4", "none", torch.bfloat16, {"activation": Activation(router_weight_on_input=True)}),
    ],
)
def test_it_matches_fp32_and_has_the_bits_of_an_observed_step(device, weights, format, dtype, options, count):
    weights = random_weights(weights, EXPERTS, HIDDEN, 128, dtype=dtype, device=device, **options)
    with virtual_ranks(dataclasses.replace(CONFIG, dtype=dtype), 1, device=device) as [comm]:
        layer, given = MoE(comm, Experts(weights, "triton"), format), tokens(device, count, dtype)
        y = one_launch(layer, *given, count + 1)
        assert torch.equal(y, observed(layer, *given, count + 1))
        assert_within_rounding(y, layer, weights, *given)


@pytest.mark.parametrize("resident", [5, 16])
def test_tiles_that_are_cut_give_the_same_sums(device, monkeypatch, resident):
    tiling = Tiling(16, 128, 64, least_saving=1)
    monkeypatch.setattr(fused_gemms, "choose", lambda *_: FusedChoice(tiling, tiling, resident))
    weights = random_weights("float", EXPERTS, HIDDEN, 192, device=device)
    with virtual_ranks(CONFIG, 1, device=device) as [comm]:
        layer, given = MoE(comm, Experts(weights, "triton")), tokens(device, 1)
        assert_within_rounding(one_launch(layer, *given, 1), layer, weights, *given)


@pytest.mark.parametrize(("count", "intermediate"), [(1, 1152), (14, 128)])
def test_narrow_tiles_leave_the_requantizing_to_the_second_gemm(device, monkeypatch, count, intermediate):
    weights, given = random_weights("fp8_block", EXPERTS, HIDDEN, intermediate, device=device), tokens(device, count)
    given[1][:, :2], outputs = 1, []
    for width in (256, 128):
        choice = FusedChoice(Tiling(16, width, 128), Tiling(16, 128, 128), 2)
        monkeypatch.setattr(fused_gemms, "choose", lambda *_, choice=choice: choice)
        with virtual_ranks(CONFIG, 1, device=device) as [comm]:
            layer = MoE(comm, Experts(weights, "triton"))
            # Other rows first, so that a row which is left out can't be right by chance.
            layer(-given[0], *given[1:], count)
            outputs += [one_launch(layer, *given, count), observed(layer, *given, count)]
            assert_within_rounding(outputs[-1], layer, weights, *given)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_it_keeps_the_counters_of_the_separate_calls(device):
    weights = random_weights("fp8_block", EXPERTS, HIDDEN, 128, device=device).select(range(3, 9))
    x, ids, shares = tokens(device, 9, id_dtype=torch.int32)

    def counters(run):
        with virtual_ranks(dataclasses.replace(CONFIG, placement=[range(3, 9)]), 1, device=device) as [comm]:
            layer = MoE(comm, Experts(weights, "triton"), allow_missing_experts=True)
            outputs = [run(layer, x[:count], own[:count], shares[:count], 9) for count, own in steps]
            return dataclasses.replace(comm.stats(), wait_s=[]), comm.expert_load.tolist(), outputs

    steps = (9, ids), (0, ids), (4, torch.full_like(ids, -1)), (2, ids)
    (*ours, outputs), (*theirs, expected) = counters(one_launch), counters(observed)
    assert ours == theirs and sum(ours[1]) > 0
    assert all(map(torch.equal, outputs, expected)) and not outputs[2].any()


@pytest.mark.parametrize("bad", [EXPERTS, -2, 2**40])
def test_a_bad_id_is_a_fault(device, bad):
    with virtual_ranks(CONFIG, 1, device=device) as [comm]:
        layer = MoE(comm, Experts(random_weights("float", EXPERTS, HIDDEN, 128, device=device), "triton"))
        x, ids, shares = tokens(device, 3)
        ids[1, 2] = bad
        with pytest.raises(ep_comm.FaultError, match=f"expert id {bad}"):
            assert layer(x, ids, shares, 3).isnan().all()
            layer.check()
        comm.recover()
        assert one_launch(layer, x, ids.clamp(0, 5), shares, 3).isfinite().all()


def test_a_refused_call_leaves_the_layer_usable():
    with virtual_ranks(CONFIG, 1, device="cpu") as [comm]:
        layer, (x, ids, shares) = (
            MoE(comm, Experts(random_weights("float", EXPERTS, HIDDEN, 64), "triton")),
            tokens("cpu", 3),
        )
        with pytest.raises(ep_comm.ArgumentError, match="max_tokens is 2"):
            layer(x, ids, shares, 2)
        with pytest.raises(ep_comm.ArgumentError, match="takes x as floats"):
            layer(ep_comm.quantize(x, "fp8_block"), ids, shares, 3)
        one_launch(layer, x, ids, shares, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["float", "fp8_block", "int4"])
def test_replays_on_two_streams_give_the_same_bits_every_time(format):
    """Each launch can fill the GPU, so the two compete for it."""
    device, experts = torch.device("cuda", 0), 128
    weights = random_weights(format, experts, 2048, 768, device=device)
    config, shared = ep_comm.Config(2048, experts, 8, 128), Experts(weights)
    with virtual_ranks(config, 1, device=device) as [first], virtual_ranks(config, 1, device=device) as [second]:
        runs = []
        for comm in (first, second):
            layer, graph, stream = MoE(comm, shared), torch.cuda.CUDAGraph(), torch.cuda.Stream()
            calls = []
            for count in (1, 2, 5, 16, 1, 64):
                shares, ids = torch.rand(count, experts, device=device).topk(8)
                calls.append((torch.randn(count, 2048, device=device).bfloat16(), ids, shares, count))
            expected = [one_launch(layer, *call) for call in calls]
            assert_within_rounding(expected[2], layer, weights, *calls[2][:3])
            wrong = torch.zeros((), dtype=torch.int64, device=device)
            with torch.cuda.graph(graph, stream=stream):
                for output, right in zip([layer(*call) for call in calls], expected, strict=True):
                    wrong += (output != right).sum()
            runs.append((graph, stream, wrong, layer, calls, expected))
        for _ in range(500):
            for graph, stream, *_ in runs:
                with torch.cuda.stream(stream):
                    graph.replay()
        torch.cuda.synchronize()
        assert [int(run[2]) for run in runs] == [0, 0]
