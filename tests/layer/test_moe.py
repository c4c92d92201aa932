"""The layer on one process: with no communicator, with a lone rank, and compiled."""

import concurrent.futures
import copy
import dataclasses
import time

import pytest
import torch

import ep_comm
from ep_comm import ArgumentError, Experts, MoE
from ep_comm.checkpoints.sharding import shard
from ep_comm.checkpoints.synthetic import quantize_weights
from ep_comm.data.formats import encoding_of
from ep_comm.data.weights import ExpertWeights
from ep_comm.diff.reference import reference_layer
from tests.checkpoints.writers import WRITERS, relative_error, routed_tokens, write

HIDDEN = 64


def random_weights(device="cpu", dtype=torch.float32, hidden=HIDDEN, inner=32):
    generator = torch.Generator().manual_seed(0)
    gate, up, down = (torch.randn(4, inner, hidden, generator=generator).to(device) / hidden**0.5 for _ in range(3))
    return ExpertWeights.from_tensors(
        gate, up, down.mT, biases=(None, None, torch.randn(4, hidden, generator=generator)), dtype=dtype
    )


def toy_experts(batch):
    """Expert e returns (e + 1) x."""
    factor = (batch.topk_weights * (batch.topk_ids + 1)).sum(dim=1, keepdim=True)
    return torch.where(
        (batch.topk_ids >= 0).any(dim=1, keepdim=True), factor * batch.activations.dequantize(), torch.nan
    )


def frozen_linear(device):
    return torch.nn.Linear(HIDDEN, HIDDEN, device=device).requires_grad_(False)


def config(dtype=torch.float32, **settings):
    return ep_comm.Config(HIDDEN, 4, 2, 16, dtype, **settings)


@pytest.fixture(params=["no communicator", "one rank"])
def comm(request, device):
    if request.param == "no communicator":
        yield None
    else:
        with ep_comm.connect(config(), device=device) as comm:
            yield comm


@pytest.fixture
def cpu_comm():
    with ep_comm.connect(config(), device="cpu") as comm:
        yield comm


@pytest.mark.parametrize("format, scale", [("none", None), ("mxfp8_swizzled", None), ("nvfp4", 64.0)])
def test_equals_the_reference_with_a_shared_expert_and_scaling(format, scale, comm, device):
    weights, shared = random_weights(device), frozen_linear(device)
    layer = MoE(comm, Experts(weights, "torch"), format, scale, shared_expert=shared, routed_scaling_factor=2.5)
    x, ids, shares = routed_tokens(7, HIDDEN, 4, device=device)
    y = layer(x, ids, shares)
    expected = 2.5 * reference_layer(ep_comm.quantize(x, format, scale).dequantize(), ids, shares, weights) + shared(x)
    assert relative_error(y, expected) < 1e-6 and not y.requires_grad
    assert layer(x[:0], ids[:0], shares[:0]).shape == (0, HIDDEN)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_padding_and_repeated_picks(id_dtype, comm, device):
    x = torch.ones(HIDDEN, 4, device=device).T
    ids = torch.tensor([[-1, 0, 3, 1], [-1, -1, -1, 1]], dtype=id_dtype, device=device).T
    y = MoE(comm, toy_experts)(x, ids, torch.where(ids < 0, torch.nan, 0.5))
    assert torch.equal(y, x * torch.tensor([[0], [0.5], [2], [2]], device=device)) and (x == 1).all()


@pytest.mark.parametrize("bad_id", [4, -2, 2**32, -(2**40)])
def test_an_id_out_of_range_is_a_fault_with_no_communicator(bad_id, device):
    layer = MoE(None, Experts(random_weights(device), "torch"))
    x, ids, shares = routed_tokens(3, HIDDEN, 4, device=device)
    good, bad = layer(x, ids, shares), ids.clone()
    bad[1, 1] = bad_id
    with pytest.raises(ep_comm.FaultError, match=f"expert id {bad_id}; ids are 0 to 3"):
        assert layer(x, bad, shares)[1].isnan().all()  # a GPU doesn't wait to find out
        layer.check()
    assert torch.equal(layer(x, ids, shares), good)


def test_a_pick_that_nobody_holds_adds_zero_only_if_num_experts_says_so():
    weights, tokens = random_weights().select([2, 0]), routed_tokens(9, HIDDEN, 4)
    with pytest.raises(ep_comm.FaultError, match=r"ids are \[0, 2\]"):
        MoE(None, Experts(weights))(*tokens)
    assert relative_error(MoE(None, Experts(weights), num_experts=4)(*tokens), reference_layer(*tokens, weights)) < 1e-6
    with pytest.raises(ep_comm.FaultError, match="expert id 3"):
        MoE(None, toy_experts, num_experts=3)(*tokens)


@pytest.mark.parametrize("name", ["awq", "gptq_act_order", "gptq_8_bit", "fp8_block", "fp8_tensor", "modelopt_nvfp4"])
def test_a_loaded_shard_runs_on_the_triton_kernels(name, tmp_path, device):
    write(tmp_path, WRITERS[name](), inner=384, experts=2)
    weights = ep_comm.load_experts(tmp_path, 0, None, 2, 5, device=device)
    experts, tokens = Experts(weights, "triton"), routed_tokens(5, 128, 2, dtype=torch.bfloat16, device=device)
    y = MoE(None, lambda batch: experts(batch))(*tokens)
    assert relative_error(y, reference_layer(*tokens, weights)) < 2**-7


def test_the_format_and_its_scale_default_to_the_checkpoints():
    experts = Experts(dataclasses.replace(random_weights(), format="nvfp4_swizzled", global_scale=8.0))
    for arguments, expected in [
        ((), ("nvfp4_swizzled", 8)),
        (("nvfp4",), ("nvfp4", 8)),
        ((None, 2.0), ("nvfp4_swizzled", 2)),
        (("none",), ("none", None)),
    ]:
        layer = MoE(None, experts, *arguments)
        assert (layer.format, layer.global_scale) == expected
    with pytest.raises(ArgumentError, match="'fp8_tensor' needs a global_scale"):
        MoE(None, experts, "fp8_tensor")


def test_new_experts_bring_their_format_and_scale(comm, device):
    def nvfp4(scale):
        return Experts(dataclasses.replace(random_weights(device), format="nvfp4", global_scale=scale), "torch")

    tokens = routed_tokens(3, HIDDEN, 4, device=device)
    layer, pinned = MoE(comm, Experts(random_weights(device), "torch")), MoE(comm, nvfp4(8.0), global_scale=3.0)
    for scale in (8.0, 700.0):
        layer.experts = pinned.experts = nvfp4(scale)
        assert (layer.format, layer.global_scale, pinned.global_scale) == ("nvfp4", scale, 3)
        assert torch.equal(layer(*tokens), MoE(comm, nvfp4(1.0), global_scale=scale)(*tokens))
    assert not torch.equal(layer(*tokens), pinned(*tokens))
    layer.global_scale = 3.0
    assert torch.equal(layer(*tokens), pinned(*tokens))


@pytest.mark.parametrize("format", [format for format in ep_comm.FORMATS if encoding_of(format).has_scales])
def test_a_token_with_no_pick_has_zero_scales_with_no_communicator(format):
    seen = []
    x, ids, shares = routed_tokens(5, 256, 4)
    ids[1], scale = -1, 4.0 if encoding_of(format).has_global_scale else None
    MoE(None, lambda batch: (seen.append(batch.activations), x)[1], format, scale)(x, ids, shares)
    plain, encoding = ep_comm.quantize(x, format, scale), encoding_of(format)
    found, expected = (
        encoding.scale_layout.restore(rows.scales, 5, encoding.scale_columns(256)).view(torch.uint8)
        for rows in (seen[0], plain)
    )
    assert expected[1].any() and not found[1].any() and torch.equal(found[[0, 2, 3, 4]], expected[[0, 2, 3, 4]])
    assert seen[0].scales.stride() == plain.scales.stride()


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64, torch.uint32])
@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.diagonal
def test_a_zero_expert_adds_its_weight_times_the_token(connected, id_dtype, device):
    x = torch.ones(4, HIDDEN, device=device)
    x[3] = torch.nan
    ids = torch.tensor([[4, 1], [5, 5], [-1, 4], [-1, -1]], dtype=torch.int32, device=device)
    shares = torch.where(ids < 0, torch.nan, 0.25)
    with ep_comm.connect(config(zero_experts=2), device=device) as comm:
        layer = MoE(comm if connected else None, toy_experts, routed_scaling_factor=4, num_experts=4, zero_experts=2)
        y = layer(x, ids.view(id_dtype) if id_dtype == torch.uint32 else ids.to(id_dtype), shares)
        assert y.unique(dim=1).flatten().tolist() == [3, 2, 1, 0] and ids[0, 0] == 4
        with pytest.raises(ArgumentError, match="^topk_weights must"):
            layer(x, ids, shares[:2])
        with pytest.raises(ep_comm.FaultError, match="expert id 6"):
            layer(x, ids + 1, shares)
            layer.check()


def test_autocast_and_a_meta_default_device_change_nothing(comm, device):
    weights, tokens = random_weights(device), routed_tokens(5, HIDDEN, 4, device=device)
    expected = MoE(comm, Experts(weights, "torch"), "mxfp8_swizzled")(*tokens)
    for surroundings in (torch.autocast(device.type), torch.device("meta")):
        with surroundings:
            assert torch.equal(MoE(comm, Experts(weights, "torch"), "mxfp8_swizzled")(*tokens), expected)


def test_two_threads_that_call_one_layer_each_get_their_own_result(comm, device):
    layer = MoE(comm, lambda batch: (time.sleep(0.001), toy_experts(batch))[1])
    ids, shares = torch.zeros(3, 2, dtype=torch.int32, device=device), torch.full((3, 2), 0.5, device=device)

    def steps(value):
        x = torch.full((3, HIDDEN), value, device=device)
        return all(torch.equal(layer(x, ids, shares), x) for _ in range(4))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all(pool.map(steps, (1.0, 2.0)))


def only_unquantized():
    experts = Experts(random_weights())
    experts._backend.formats = ("none",)
    return experts


@pytest.mark.parametrize(
    "make_experts, arguments, phrase",
    [
        (lambda: Experts(random_weights().select([1, 0, 2, 3])), {}, r"experts \[1, 0, 2, 3\].*serves \[0, 1, 2, 3\]"),
        (lambda: Experts(random_weights(hidden=32)), {}, "hidden size is 32"),
        (lambda: Experts(random_weights(dtype=torch.float16)), {}, "dtype is torch.float16"),
        (lambda: Experts(shard(random_weights(), 1, 2)), {}, "no tp_group.*tp_rank 1 of tp_size 2"),
        (only_unquantized, {"format": "mxfp8"}, "takes none.*not 'mxfp8'"),
        (random_weights, {}, r"ep_comm.Experts\(weights\)"),
        (lambda: toy_experts, {"format": "fp7"}, "unknown format"),
        (lambda: toy_experts, {"global_scale": 2.0}, "takes no global_scale"),
        (lambda: toy_experts, {"routed_scaling_factor": float("nan")}, "routed_scaling_factor"),
        (lambda: toy_experts, {"shared_expert": 3}, "shared_expert"),
        (lambda: toy_experts, {"tp_group": [0, 1]}, "tp_group"),
        (lambda: toy_experts, {"num_experts": 5}, "num_experts is 5"),
        (lambda: toy_experts, {"zero_experts": 1}, "zero_experts is 1"),
        (lambda: toy_experts, {"tag": 0.5}, "tag"),
    ],
)
def test_a_mismatch_is_refused_when_the_layer_is_built(make_experts, arguments, phrase, cpu_comm):
    with pytest.raises(ArgumentError, match=phrase):
        MoE(cpu_comm, make_experts(), **arguments)


def test_bad_inputs_and_results_are_named_and_leave_the_layer_usable(comm, device):
    x, ids, shares = routed_tokens(3, HIDDEN, 4, device=device)
    layer = MoE(comm, Experts(random_weights(device), "torch"))
    good = layer(x, ids, shares)
    for name, inputs in [
        ("x", (x[:, :32], ids, shares)),
        ("x", (x.half(), ids, shares)),
        ("x", (None, ids, shares)),
        ("topk_ids", (x, ids.float(), shares)),
        ("topk_ids", (x, ids[:2], shares)),
        ("topk_weights", (x, ids, shares[:, :1])),
    ]:
        with pytest.raises(ArgumentError, match=f"^{name} must"):
            layer(*inputs)
    with pytest.raises(ArgumentError, match="the shared expert's result"):
        MoE(comm, toy_experts, shared_expert=lambda x: x[:1])(x, ids, shares)
    with pytest.raises(ZeroDivisionError):
        MoE(comm, lambda batch: 1 / 0)(x, ids, shares)
    assert torch.equal(layer(x, ids, shares), good)


def test_weights_are_checked_again_after_the_placement_changes(cpu_comm):
    weights, tokens = random_weights(), routed_tokens(5, HIDDEN, 4)
    layer = MoE(cpu_comm, Experts(weights))
    before = layer(*tokens)
    cpu_comm.set_placement([[3, 2, 1, 0]])
    with pytest.raises(ArgumentError, match=r"serves \[3, 2, 1, 0\]"):
        layer(*tokens)
    layer.experts = Experts(weights.select(cpu_comm.local_experts))
    assert relative_error(layer(*tokens), before) < 1e-6


def test_the_shared_expert_runs_while_the_tokens_travel(cpu_comm, monkeypatch):
    events = []

    def noting(name, function):
        return lambda *arguments: (events.append(name), function(*arguments))[1]

    for half in ("send", "wait"):
        monkeypatch.setattr(cpu_comm.link.transport, half, noting(half, getattr(cpu_comm.link.transport, half)))
    layer = MoE(cpu_comm, noting("experts", toy_experts), shared_expert=noting("shared", torch.neg))
    layer(*routed_tokens(3, HIDDEN, 4))
    assert events == ["send", "shared", "wait", "experts"]


@pytest.mark.parametrize("transport, zero_experts", [(None, 1), ("naive", 1), ("one_sided", 0), ("two_sided", 0)])
def test_a_shared_expert_may_work_in_place(transport, zero_experts, device):
    x, ids, shares = routed_tokens(16, HIDDEN, 4 + zero_experts, device=device)
    settings = config(zero_experts=zero_experts, ring_bytes=1024)
    with ep_comm.connect(settings, transport=transport or "naive", device=device) as comm:
        apart, in_place = (
            MoE(transport and comm, toy_experts, shared_expert=shared, num_experts=4, zero_experts=zero_experts)
            for shared in (torch.neg, torch.Tensor.neg_)
        )
        assert torch.equal(in_place(x.clone(), ids, shares), apart(x, ids, shares))


@pytest.fixture
def compile_(device):
    """On the CPU, Inductor would spend most of a minute in the C++ compiler."""
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return lambda function: torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_one_compiled_graph_serves_many_layers_and_token_counts(mode, comm, device, compile_):
    block = compile_(lambda layer, x, ids, shares: x + layer(2 * x, ids, shares, max_tokens=x.shape[0]))
    with mode():
        experts, shared = Experts(random_weights(device), "torch"), frozen_linear(device)
        # More layers than the compiler allows recompilations.
        for number in range(12):
            layer = MoE(comm, experts, shared_expert=shared, routed_scaling_factor=number, tag=number)
            x, ids, shares = routed_tokens(2 + number, HIDDEN, 4, device=device)
            assert torch.equal(block(layer, x, ids, shares), x + layer(2 * x, ids, shares))
    assert layer(*routed_tokens(2, HIDDEN, 4, device=device)).isfinite().all()


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_compiled_graph_keeps_unused_and_empty_calls_in_order(tokens, device, compile_):
    calls = []
    with ep_comm.connect(config(), device=device) as comm:
        first, second = (MoE(comm, lambda batch, n=n: (calls.append(n), toy_experts(batch))[1]) for n in range(2))
        compile_(lambda *inputs: (first(*inputs), second(*inputs), first(*inputs))[1])(
            *routed_tokens(tokens, HIDDEN, 4, device=device)
        )
    assert calls == [0, 1, 0]


def test_a_compiled_copy_runs_itself(device, compile_):
    original, tokens = MoE(None, toy_experts), routed_tokens(3, HIDDEN, 4, device=device)
    doubled = copy.deepcopy(original)
    doubled.routed_scaling_factor = 2.0
    assert torch.equal(compile_(doubled)(*tokens), 2 * original(*tokens))


@pytest.mark.parametrize("compiled", [False, True])
def test_inputs_that_require_grad_are_refused_by_our_experts(compiled, comm, device, compile_):
    layer = MoE(comm, Experts(random_weights(device=device)))
    call = compile_(layer) if compiled else layer
    x, ids, shares = routed_tokens(3, HIDDEN, 4, device=device)
    for inputs in ((x.clone().requires_grad_(), ids, shares), (x, ids, shares.clone().requires_grad_())):
        with pytest.raises(ArgumentError, match="requires grad"):
            call(*inputs)
    with torch.no_grad():
        assert torch.equal(call(*inputs), layer(x, ids, shares))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("part", ["experts", "experts in place", "shared expert"])
@pytest.mark.parametrize("transport", [None, "one_sided"])
@pytest.mark.diagonal
def test_a_trainable_callable_is_refused_where_no_gradient_passes(transport, part, compiled, device, compile_):
    gain, tokens = torch.ones((), device=device, requires_grad=True), routed_tokens(3, HIDDEN, 4, device=device)
    experts = {
        "experts": lambda batch: gain * toy_experts(batch),
        "experts in place": lambda batch: batch.expert_output.copy_(gain * toy_experts(batch)),
        "shared expert": toy_experts,
    }[part]
    with ep_comm.connect(config(), transport=transport or "naive", device=device) as comm:
        shared = gain.mul if part == "shared expert" else torch.clone
        layer = MoE(transport and comm, experts, "none" if compiled else "fp8_token", shared_expert=shared)
        call = compile_(layer) if compiled else layer
        with pytest.raises(ArgumentError, match=f"the {part.removesuffix(' in place')} requires grad"):
            call(*tokens)
        with torch.no_grad():
            expected = layer(*tokens)
        gain.requires_grad_(False)
        assert torch.equal(call(*tokens), expected)


def test_a_table_that_leaves_an_expert_out_is_refused_unless_that_is_meant(cpu_comm):
    weights, tokens = random_weights().select([0, 1, 3]), routed_tokens(9, HIDDEN, 4)
    whole, partial = MoE(cpu_comm, toy_experts), cpu_comm.place([[0, 1, 3]])
    for build in (
        lambda **options: MoE(cpu_comm, Experts(weights), placement=partial, **options),
        lambda **options: MoE(cpu_comm, lambda batch: Experts(weights)(batch), placement=partial, **options),
        lambda **options: MoE(None, Experts(weights), num_experts=4, zero_experts=1, **options),
    ):
        with pytest.raises(ArgumentError, match=r"no rank serves experts \[2\]"):
            build()
        assert relative_error(build(allow_missing_experts=True)(*tokens), reference_layer(*tokens, weights)) < 1e-6
    cpu_comm.set_placement([[0, 1, 3]])
    for _ in range(2):
        with pytest.raises(ArgumentError, match=r"no rank serves experts \[2\]"):
            whole(*tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("inner, tp_size, tp_rank", [(768, 4, 1), (768, 8, 5), (1536, 8, 7)])
def test_an_int4_shard_replays_in_a_graph_with_new_routing(inner, tp_size, tp_rank):
    whole = quantize_weights(random_weights("cuda", torch.bfloat16, 256, inner), "int4")
    part = dataclasses.replace(shard(whole, tp_rank, tp_size), tp_rank=0, tp_size=1)
    layer = MoE(None, Experts(part))
    inputs = routed_tokens(8, 256, 4, dtype=torch.bfloat16, device="cuda")
    layer(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*inputs)
    for old, new in zip(inputs, routed_tokens(8, 256, 4, seed=1, dtype=torch.bfloat16), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(y, layer(*inputs)) and relative_error(y, reference_layer(*inputs, part)) < 2**-7
    inputs[1][3, 0] = 9
    graph.replay()
    with pytest.raises(ep_comm.FaultError, match="expert id 9"):
        layer.check()
    assert y[3].isnan().all() and y[4:].isfinite().all()


def test_a_lone_rank_survives_an_interrupt_and_a_bad_partial(cpu_comm):
    def interrupted(_):
        raise KeyboardInterrupt

    tokens = routed_tokens(3, HIDDEN, 4)
    expected = MoE(cpu_comm, toy_experts)(*tokens)
    for broken, error in (
        (MoE(cpu_comm, interrupted), KeyboardInterrupt),
        (MoE(cpu_comm, toy_experts, shared_expert=interrupted), KeyboardInterrupt),
        (MoE(cpu_comm, lambda batch: None), ArgumentError),
    ):
        with pytest.raises(error):
            broken(*tokens)
        assert torch.equal(MoE(cpu_comm, toy_experts)(*tokens), expected)


def test_unsigned_ids_have_padding_too(comm, device):
    x, ids, shares = routed_tokens(3, HIDDEN, 4, device=device)
    ids[0, 1] = -1
    layer = MoE(comm, toy_experts, num_experts=4)
    assert torch.equal(layer(x, ids.int().view(torch.uint32), shares), layer(x, ids, shares))


def test_sparse_tensors_and_other_wrong_types_get_our_errors(cpu_comm):
    x, ids, shares = routed_tokens(3, HIDDEN, 4)
    for call, message in (
        (lambda: MoE(cpu_comm, toy_experts)(x.to_sparse(), ids, shares), "x must be a dense"),
        (lambda: MoE(None, toy_experts)(x.to_sparse(), ids, shares), "x must be a dense"),
        (lambda: ep_comm.Quantized("none", None), "must be tensors"),
        (lambda: ep_comm.Quantized("int8_token", x.to(torch.int8), [1.0] * 3), "must be tensors"),
        (lambda: config(placement=list(torch.arange(2))), r"placement\[0\] must be a list"),
    ):
        with pytest.raises(ArgumentError, match=message):
            call()
