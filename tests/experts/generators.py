"""Random weights of every format, hand-built batches, and what experts should make of them."""

import dataclasses
import functools
import math

import torch
from torch.nn import functional

from ep_comm import Batch, Quantized, quantize
from ep_comm.data.formats import encoding_of
from ep_comm.data.weights import Activation, ExpertWeights, Projection
from ep_comm.diff.reference import reference_layer


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    element: str
    block: tuple[int, int] = (1, 0)
    scale: str | None = None
    zeros: bool = False
    multiplier: bool = False
    act_order: bool = False
    activations: str = "none"


WEIGHT_FORMATS = {
    "float": WeightFormat("float"),
    "fp8_tensor": WeightFormat("e4m3", multiplier=True, activations="fp8_tensor"),
    "fp8_channel": WeightFormat("e4m3", scale="fp32", activations="fp8_token"),
    "fp8_block": WeightFormat("e4m3", (128, 128), "fp32", activations="fp8_block"),
    "int4": WeightFormat("int4", (1, 128), "own"),
    "int4_zeros": WeightFormat("int4", (1, 32), "own", zeros=True),
    "int4_act_order": WeightFormat("int4", (1, 32), "own", zeros=True, act_order=True),
    "int8": WeightFormat("int8", scale="own"),
    "int8_zeros": WeightFormat("int8", (1, 64), "own", zeros=True),
    "mxfp4": WeightFormat("e2m1", (1, 32), "e8m0"),
    "nvfp4": WeightFormat("e2m1", (1, 16), "e4m3", multiplier=True),
}
GPT_OSS = Activation("silu", limit=7.0, alpha=1.702, up_offset=1.0)
_SPREAD = {"float": 1.0, "e4m3": 64.0, "int4": 4.6, "int8": 74.0, "e2m1": 2.9}


def random_projection(format, shape, dtype, bias, generator):
    """Outputs have about the spread of the inputs, and every scale, zero and multiplier differs from the next."""
    experts, outputs, inputs = shape
    on = {"generator": generator, "device": generator.device}
    size = inputs**-0.5 / _SPREAD[format.element]
    fields = {"bias": torch.randn(experts, outputs, **on) / 2 if bias else None}
    if format.element == "float":
        return Projection("float", torch.randn(shape, dtype=dtype, **on).mul_(size), **fields)
    if format.element == "e4m3":
        values = torch.randn(shape, dtype=torch.bfloat16, **on).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
    else:
        stored = inputs if format.element == "int8" else inputs // 2
        values = torch.randint(256, (experts, outputs, stored), dtype=torch.uint8, **on)
    groups = -(-inputs // (format.block[1] or inputs))
    blocks = (experts, -(-outputs // format.block[0]), groups)
    if format.multiplier:
        fields["multiplier"] = (0.5 + torch.rand(experts, **on)) * size / (64 if format.scale else 1)
        size = 64.0
    if format.scale:
        scales = torch.exp2(2 * torch.rand(blocks, **on) - 1) * size
        if format.scale == "e8m0":
            fields["scales"] = (scales.log2().round() + 127).to(torch.uint8)
        else:
            fields["scales"] = scales.to({"fp32": torch.float32, "e4m3": torch.float8_e4m3fn}.get(format.scale, dtype))
    if format.zeros:
        low, high = (5, 11) if format.element == "int4" else (100, 156)
        fields["zeros"] = torch.randint(low, high, blocks, dtype=torch.uint8, **on)
    if format.act_order:
        fields["group_index"] = (torch.rand(experts, inputs, **on).argsort(dim=1) // format.block[1]).int()
    return Projection(format.element, values, block=format.block, **fields)


def random_weights(
    format="float",
    experts=4,
    hidden=128,
    intermediate=64,
    *,
    dtype=torch.bfloat16,
    device="cpu",
    activation=Activation(),  # noqa: B008
    gated=True,
    bias=False,
    seed=0,
):
    """`format` is a `WeightFormat`, or a key of `WEIGHT_FORMATS`."""
    format = WEIGHT_FORMATS.get(format, format)
    generator = torch.Generator(device).manual_seed(seed)
    first, second = (experts, intermediate, hidden), (experts, hidden, intermediate)
    gate = random_projection(format, first, dtype, bias, generator) if gated else None
    up = random_projection(format, first, dtype, bias, generator)
    down = random_projection(format, second, dtype, bias, generator)
    if format.act_order and gated:
        gate = dataclasses.replace(gate, group_index=up.group_index)
    if activation.output_norm_eps is not None:
        down = dataclasses.replace(down, output_gain=0.5 + torch.rand(second[:2], generator=generator, device=device))
    return ExpertWeights(
        tuple(range(experts)),
        gate,
        up,
        down,
        activation,
        dtype,
        range(intermediate),
        format.activations,
        16.0 if format.activations == "fp8_tensor" else None,
    )


def make_batch(x, local_ids, topk_weights, format="none", global_scale=16.0, output_size=None):
    """Rows with only -1 ids are dead: their values are 0xFF and their scales zero. The output starts as NaN."""
    local_ids = torch.as_tensor(local_ids, dtype=torch.int32, device=x.device)
    topk_weights = torch.as_tensor(topk_weights, dtype=torch.float32, device=x.device) * (local_ids >= 0)
    dead = (local_ids < 0).all(dim=1)
    scale = global_scale if encoding_of(format).has_global_scale else None
    activations = quantize(x.masked_fill(dead[:, None], 0), format, scale)
    activations.values.view(torch.uint8)[dead] = 0xFF
    if activations.scales is not None and activations.scales.dtype == torch.float32:
        activations.scales[dead] = 0
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
    source = torch.stack((torch.zeros_like(tokens), tokens), dim=1).masked_fill(dead[:, None], -1)
    output = x.new_full((len(x), output_size or x.shape[1]), torch.nan)
    return Batch(activations, local_ids, topk_weights, local_ids, source, output)


def random_batch(weights, rows=9, top_k=2, format="none", *, served=0.75, width=None, output_size=None, seed=0):
    """Each pick is this rank's with probability `served`. Unless that is 1, every fourth row is dead too."""
    on = {"generator": torch.Generator(weights.device).manual_seed(seed), "device": weights.device}
    x = torch.randn(rows, width or weights.hidden_size, **on) * (0.5 + torch.rand(rows, 1, **on))
    ids = torch.randint(max(len(weights.expert_ids), 1), (rows, top_k), **on)
    ids[torch.rand(rows, top_k, **on) >= served] = -1
    if served < 1:
        ids[3::4] = -1
    shares = 0.1 + torch.rand(rows, top_k, **on)
    return make_batch(x.to(weights.dtype), ids, shares, format, output_size=output_size or weights.hidden_size)


def regroup(batch, slots, layout, alignment=1):
    """The picks of `batch` in another layout, and the row that each came from, or -1. What is unspecified is poison."""
    x, device = batch.activations, batch.local_ids.device
    tokens, picks = (batch.local_ids >= 0).nonzero(as_tuple=True)
    ids, order = batch.local_ids[tokens, picks].sort(stable=True)
    tokens, picks, counts = tokens[order], picks[order], ids.bincount(minlength=slots)
    masked = layout == "masked"
    sizes = ((counts.max() + 1).expand(slots) if masked else counts).add(alignment - 1) // alignment * alignment
    offsets = functional.pad(sizes.cumsum(0), (1, 0))
    rows = torch.arange(len(ids), device=device) + (offsets[:-1] - counts.cumsum(0) + counts)[ids]
    shape = (slots, int(sizes[0])) if masked else (int(offsets[-1]) + 5,)

    def placed(live, filler):
        whole = live.new_full((math.prod(shape), *live.shape[1:]), filler)
        whole[rows] = live
        return whole.unflatten(0, shape)

    def placed_bytes(live, filler):
        return placed(live.contiguous().view(torch.uint8)[tokens], filler).view(live.dtype)

    scales, arrangement = x.scales, x._encoding.scale_layout
    if scales is not None:
        scales = arrangement.restore(scales, len(x.values), x._encoding.scale_columns(x._width))
        scales = placed_bytes(scales, 0xFF if masked else 0)
        scales = torch.stack([arrangement.arrange(own) for own in scales]) if masked else arrangement.arrange(scales)
    ids = placed(ids[:, None], 0 if masked else -1)
    return Batch(
        Quantized(x.format, placed_bytes(x.values, 0xFF), scales, x.global_scale),
        ids,
        placed(batch.topk_weights[tokens, picks, None], torch.nan if masked else 0),
        ids,
        placed(batch.source[tokens], -1),
        batch.expert_output.new_full((*shape, batch.expert_output.shape[1]), torch.nan),
        layout=layout,
        alignment=1 if masked else alignment,
        counts=counts.int(),
        offsets=None if masked else offsets.int(),
    ), placed(tokens, -1)


def sum_by_row(output, origins, rows):
    """The result of a regrouped batch, as that of the batch with `rows` rows that it was made from."""
    live = origins >= 0
    total = torch.zeros(rows, output.shape[-1], device=output.device)
    return total.index_add_(0, origins[live], output[live].float())


def live_rows(batch):
    return (batch.local_ids >= 0).any(dim=1)


def _through_fp8_block(hidden: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    """Rounded to the experts' dtype, then to e4m3. The blocks of 128 start at the shard's padding, if it has any."""
    first, stop = weights._channels.start, weights._channels.stop
    blocks = functional.pad(hidden.to(weights.dtype).float(), (first, -stop % 128)).unflatten(1, (-1, 128))
    largest = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-10)
    # A tensor divisor, because on CUDA torch multiplies by the reciprocal of a Python one.
    scales = largest / torch.full_like(largest, 448)
    return ((blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, first:stop]


def expected_output(weights: ExpertWeights, batch: Batch, intermediate_format: str = "none") -> torch.Tensor:
    """fp32 [rows, hidden], zero in dead rows, from the same quantized values."""
    between = {"none": None, "fp8_block": functools.partial(_through_fp8_block, weights=weights)}[intermediate_format]
    ids = torch.full_like(batch.local_ids, -1)
    for slot, expert in enumerate(weights.expert_ids):
        ids.masked_fill_(batch.local_ids == slot, expert)
    x = batch.activations.dequantize()[:, : weights.hidden_size]
    return reference_layer(x, ids, batch.topk_weights, weights, between=between)


def worst_row_error(output, expected, batch):
    """The largest relative L2 error of a live row. NaN if any of them holds one."""
    live = live_rows(batch)
    error = (output[live, : expected.shape[1]].float() - expected[live]).norm(dim=1)
    return (error / expected[live].norm(dim=1).clamp(min=1e-30)).max().item() if len(error) else 0.0
