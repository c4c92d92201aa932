"""The recorder around someone else's prepare-finalize, which shares no code with the transports."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.diff.reference import reference_layer
from ep_comm.testing import recorded, run_ranks
from tests.diff import runs
from tests.diff.test_faults import for_other_block, twice

COUNTS = (9, 0, 14)
FP8 = torch.float8_e4m3fn
QUANT_CONFIGS = {
    "none": {"quant_dtype": None},
    "fp8_tensor": {"quant_dtype": FP8},
    "fp8_token": {"quant_dtype": FP8, "per_act_token_quant": True},
    "fp8_block": {"quant_dtype": FP8, "block_shape": [128, 128]},
    "int8_token": {"quant_dtype": torch.int8, "per_act_token_quant": True},
    "mxfp4": {"quant_dtype": "mxfp4", "is_scale_swizzled": True},
    "mxfp8": {"quant_dtype": "mxfp8", "is_scale_swizzled": False},
    "mxfp8_swizzled": {"quant_dtype": "mxfp8", "is_scale_swizzled": True},
    "nvfp4": {"quant_dtype": "nvfp4", "is_scale_swizzled": False},
    "nvfp4_swizzled": {"quant_dtype": "nvfp4", "is_scale_swizzled": True},
}


def gathered(rows):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, rows.view(torch.uint8) if rows.element_size() == 1 else rows)
    return torch.cat(parts).view(rows.dtype)


@dataclasses.dataclass(eq=False)
class Server:
    """All-gathers, shuffles the rows, and all-reduces in bf16."""

    format: str
    layout: object = None
    sender_scale: object = lambda scale: scale
    receiver_scale: object = lambda scale: scale
    change_values: object = lambda values: values
    change_rows: object = lambda rows: rows
    reads_as: str | None = None
    unweighted: bool = False
    equal_weights: bool = False
    use_async: bool = False
    weighs_again: bool = False

    def prepare(self, a1, weights, ids, num_experts, expert_map, on_input, quant_config, defer_input_quant):
        sent = ep_comm.quantize(a1, self.format.removesuffix("_swizzled"), self.scale and self.sender_scale(self.scale))
        order = torch.randperm(sum(COUNTS), generator=torch.Generator().manual_seed(dist.get_rank()))
        self.order = order = self.change_rows(order)

        def moved(rows):
            everyones = gathered(rows)
            return everyones.view(torch.uint8)[order].view(rows.dtype) if rows.element_size() == 1 else everyones[order]

        scales = None if sent.scales is None else moved(sent.scales)
        if self.layout or self.format.endswith("_swizzled"):
            scales = (self.layout or runs.swizzle)(scales)
        elif self.format == "fp8_tensor":
            scales = torch.tensor(1 / self.scale)
        return self.change_values(moved(sent.values)), scales, None, moved(ids), moved(weights)

    def prepare_async(self, *args, **kwargs):
        return lambda: None, lambda: self.prepare(*args, **kwargs)

    def finalize(self, output, results, weights, ids, on_input, reducer):
        if results.dim() == 3:
            results = (results * weights[:, :, None]).sum(dim=1)
        elif self.weighs_again:
            results = results * (weights * (ids // 2 == dist.get_rank())).sum(dim=1, keepdim=True)
        total = torch.zeros(sum(COUNTS), runs.HIDDEN).index_add(0, self.order, results.float()).bfloat16()
        dist.all_reduce(total)
        output.copy_(total.split(COUNTS)[dist.get_rank()])

    def finalize_async(self, *args):
        return lambda: self.finalize(*args)

    @property
    def scale(self):
        scale = runs.global_scale_for(self.format)
        return scale and self.receiver_scale(scale)

    def run_experts(self, layer, values, scales, ids, weights):
        format = self.reads_as or self.format
        columns = ep_comm.quantize(torch.zeros(len(values), runs.HIDDEN), format, self.scale).scales
        if columns is not None and columns.element_size() == 1:
            scales = runs.resized(scales, columns.numel()).view(columns.shape)
        x = ep_comm.Quantized(format, values, None if columns is None else scales, self.scale).dequantize()
        local = runs.weights(layer).select([2 * dist.get_rank(), 2 * dist.get_rank() + 1])
        if not self.unweighted:
            return reference_layer(x, ids, weights, local).bfloat16()
        return torch.stack(
            [reference_layer(x, pick[:, None], torch.ones(len(x), 1), local) for pick in ids.T], 1
        ).bfloat16()

    def serve(self):
        expert_map = torch.tensor([e % 2 if e // 2 == dist.get_rank() else -1 for e in range(runs.EXPERTS)])
        config = SimpleNamespace(**QUANT_CONFIGS[self.format], a1_gscale=torch.full((2,), self.scale or 1.0))
        for layer in range(runs.LAYERS):
            inner = recorded(dataclasses.replace(self), f"model.layers.{layer}.mlp.experts")
            x, ids, weights = runs.own(runs.inputs(0, 0, layer, sum(COUNTS)), COUNTS, dist.get_rank())
            weights = torch.full_like(weights, 0.5) if self.equal_weights else weights
            prepare = inner.prepare_async if self.use_async else inner.prepare
            result = prepare(x, weights, ids, runs.EXPERTS, expert_map, False, config, defer_input_quant=False)
            values, scales, _, ids, weights = result[1]() if self.use_async else result
            arguments = (
                torch.empty_like(x),
                self.run_experts(layer, values, scales, ids, weights),
                weights,
                ids,
                False,
                None,
            )
            inner.finalize_async(*arguments)() if self.use_async else inner.finalize(*arguments)


def by_rank(scale):
    return scale * (1 + dist.get_rank())


CLEAN = {format: Server(format) for format in QUANT_CONFIGS} | {
    "unweighted": Server("mxfp8_swizzled", unweighted=True),
    "equal weights": Server("nvfp4_swizzled", equal_weights=True),
    "async": Server("fp8_block", use_async=True),
}
FAULTS = {
    "swizzled": ("received", "scales_swizzled", Server("mxfp8", runs.swizzle)),
    "nibbles": ("received", "nibbles_swapped", Server("nvfp4_swizzled", change_values=runs.swap_nibbles)),
    "inverted": ("received", "global_scale_inverted", Server("nvfp4", sender_scale=lambda scale: 1 / scale)),
    "own scales": ("received", "global_scale_differs", Server("nvfp4_swizzled", receiver_scale=by_rank)),
    "dynamic fp8": ("received", "global_scale_differs", Server("fp8_tensor", receiver_scale=by_rank)),
    "dropped": ("received", "share_missing", Server("none", change_rows=lambda rows: rows[rows >= 9])),
    "repeated": (
        "received",
        "share_counted_twice",
        Server("none", change_rows=lambda rows: torch.cat((rows, rows[rows < 9]))),
    ),
    "weighed again": ("output", "router_weights_twice", Server("none", weighs_again=True)),
    "rolled": ("received", None, Server("nvfp4_swizzled", change_values=lambda values: values.roll(3, 1))),
    "equal weights row-major": (
        "received",
        "scales_row_major",
        Server("mxfp8_swizzled", torch.clone, equal_weights=True),
    ),
}
for name in ("mxfp8", "nvfp4"):
    server = functools.partial(Server, f"{name}_swizzled")
    FAULTS |= {
        f"{name} row-major": ("received", "scales_row_major", server(torch.clone)),
        f"{name} twice": ("received", "scales_swizzled_twice", server(twice)),
        f"{name} other block": ("received", "scales_swizzled_for_other_block", server(for_other_block)),
        f"{name} read row-major": ("experts", "scales_misread_as_row_major", server(reads_as=name)),
        f"{name} read swizzled": ("experts", "scales_misread_as_swizzled", Server(name, reads_as=f"{name}_swizzled")),
    }


def record_all(folder):
    for name, server in (CLEAN | {name: fault[2] for name, fault in FAULTS.items()}).items():
        with ep_comm.record(folder / name):
            server.serve()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapped")
    run_ranks(record_all, len(COUNTS), folder, device="cpu")
    return folder


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_server_raises_no_alarm(folder, name):
    diagnosis = diagnose(folder / name, model=runs.model())
    assert diagnosis.ok, diagnosis.text
    assert diagnosis.checked_rows["summed"] == 2 * sum(COUNTS) <= diagnosis.checked_rows["against fp32"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_located_and_named(folder, name):
    stage, cause, _ = FAULTS[name]
    diagnosis = diagnose(folder / name, model=runs.model())
    first = diagnosis.first
    assert first and (first.step, first.layer, first.rank, first.stage, first.cause) == (0, 0, 0, stage, cause), (
        diagnosis.text
    )


def test_a_wrapped_run_compares_with_a_native_one(folder, tmp_path):
    native = runs.Run(counts=(12, 11), steps=1).in_threads(tmp_path)
    diagnosis = diagnose(native, folder / "nvfp4_swizzled")
    assert diagnosis.ok and diagnosis.checked_rows["compared"] == 2 * sum(COUNTS), diagnosis.text


class OnEpComm:
    def __init__(self, comm, batched=False):
        self.comm, self.batched = comm, batched

    def prepare(self, a1, weights, ids, num_experts, expert_map, on_input, *rest):
        self.batch = self.comm.prepare(a1 * weights.to(a1.dtype) if on_input else a1, ids, weights)
        values = self.batch.activations.values
        return values[None] if self.batched else values, None, None, self.batch.topk_ids, self.batch.topk_weights

    def finalize(self, output, results, *rest):
        self.comm.finalize(results.view(output.shape), self.batch, output)


def one_call(folder, top_k=2, on_input=False, batched=False):
    x, ids, weights = runs.inputs(0, 0, 0, 5)
    with (
        ep_comm.connect(ep_comm.Config(runs.HIDDEN, runs.EXPERTS, top_k), device="cpu") as comm,
        ep_comm.record(folder),
    ):
        inner = OnEpComm(comm, batched)
        assert recorded(inner) is inner and type(inner) is OnEpComm
        result = inner.prepare(x, weights[:, :top_k], ids[:, :top_k], runs.EXPERTS, None, on_input, None, False)
        inner.finalize(torch.empty_like(x), result[0], result[4], result[3], on_input, None)


def test_a_communicator_inside_a_wrapper_is_recorded_once(tmp_path):
    one_call(tmp_path, top_k=1, on_input=True)
    diagnosis = diagnose(tmp_path)
    assert diagnosis.ok and diagnosis.calls == 1 and diagnosis.checked_rows["received"] == 5


def test_batched_activations_keep_their_ends_and_say_so(tmp_path):
    with pytest.warns(RuntimeWarning, match="only inputs and outputs"):
        one_call(tmp_path / "batched", batched=True)
    one_call(tmp_path / "plain")
    alone, both = diagnose(tmp_path / "batched"), diagnose(tmp_path / "plain", tmp_path / "batched")
    assert alone.ok and "only inputs and outputs" in alone.text and "summed" not in alone.checked_rows
    assert both.ok and both.checked_rows["compared"] == 5


@pytest.mark.parametrize(
    ("format", "expects", "cause"),
    [
        ("fp8_block_ue8m0_packed", None, None),
        ("fp8_block_column_major", None, None),
        ("fp8_block_column_major", "fp8_block_column_major", None),
        ("fp8_block", "fp8_block_column_major", "scales_row_major"),
    ],
)
def test_the_scales_of_deep_gemm_are_read(tmp_path, format, expects, cause):
    x, ids, weights = runs.inputs(0, 0, 0, 5)
    sent = ep_comm.quantize(x, format)
    server = SimpleNamespace(
        prepare=lambda *_: (sent.values, sent.scales, None, ids, weights),
        finalize=lambda output, results, *_: output.copy_(results),
    )
    recorded(server, expects=expects)
    with ep_comm.record(tmp_path):
        server.prepare(x, weights, ids, runs.EXPERTS, None, False, SimpleNamespace(**QUANT_CONFIGS["fp8_block"]), False)
        server.finalize(torch.empty_like(x), x, weights, ids, False, None)
    diagnosis = diagnose(tmp_path)
    assert diagnosis.checked_rows["received"] == 5 and diagnosis.ok == (cause is None), diagnosis.text
    assert cause is None or diagnosis.first.cause == cause


def test_bad_arguments_are_refused():
    with pytest.raises(ep_comm.ArgumentError, match="no prepare and finalize"):
        recorded(object())
    with pytest.raises(ep_comm.ArgumentError, match="already recorded"):
        recorded(recorded(OnEpComm(None)))
    with pytest.raises(ep_comm.ArgumentError, match="unknown format"):
        recorded(OnEpComm(None), expects="fp7")
