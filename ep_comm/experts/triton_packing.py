"""Repacks canonical projections, once, into what the Triton GEMM reads. Values keep their width."""

import dataclasses
import functools
import operator

import torch

from ep_comm.data.projection import Projection
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.padding import fit
from ep_kernels.experts.folding import MOST_WINDOWS, WINDOW
from ep_kernels.experts.problem import Packed
from ep_kernels.experts.weight_layout import CHUNK, STRIPE, WeightLayout
from ep_kernels.numerics.dequantize import decode_e8m0_torch
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.scale_layout import SWIZZLED
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above, round_up

_BYTES_AT_ONCE = 2**26
# By the weights' element and their scales' dtype: what block-scaled tensor cores call such scales, and their block.
_BLOCK_SCALES = {
    ("e4m3", torch.uint8): ("e8m0", 32),
    ("e2m1", torch.uint8): ("e8m0", 32),
    ("e2m1", torch.float8_e4m3fn): ("e4m3", 16),
}


def _scale_kind(parts: list[Projection], fragments: bool, group: int, groups: int) -> str:
    scales = [part.scales for part in parts if part.scales is not None]
    if not fragments:
        return "fp32" if scales and groups > 1 else "none"
    if scales and parts[0].element == "e2m1" and group <= CHUNK // 2:
        if all(own.dtype == torch.uint8 for own in scales):
            return "e8m0"
        if all(own.dtype == torch.float8_e4m3fn and not (own.view(torch.int8) < 0).any() for own in scales):
            return "e5m3"
    return "half"


def _chunk(element: str, padded_inputs: int) -> int:
    """Requests for half a cache line read memory a seventh slower, so 8-bit rows pad a little more to avoid them."""
    is_cheap = padded_inputs % (2 * CHUNK) == 0 or padded_inputs > 8 * CHUNK
    return 2 * CHUNK if element in ("e4m3", "int8") and is_cheap else CHUNK


def can_interleave(gate: Projection, up: Projection) -> bool:
    """Whether the two are stored alike, so that one GEMM can compute both."""

    def storage(projection: Projection) -> tuple[object, ...]:
        optional = projection.scales, projection.zeros, projection.group_index, projection.input_multiplier
        return projection.element, projection.block, *(None if tensor is None else tensor.shape for tensor in optional)

    if storage(gate) != storage(up):
        return False
    ours, theirs = gate.input_multiplier, up.input_multiplier
    return ours is None or theirs is None or torch.equal(ours, theirs)


def _layout(parts: list[Projection], dtype: torch.dtype) -> WeightLayout:
    part = parts[0]
    _, outputs, inputs = part.shape
    padded_inputs, per_block = round_up(inputs, CHUNK), part.zeros if part.scales is None else part.scales
    act_order = part.group_index is not None and per_block is not None
    is_grouped = per_block is not None and per_block.shape[2] > 1
    group = part.block[1] if is_grouped and not act_order else power_of_two_above(padded_inputs)
    groups = per_block.shape[2] if per_block is not None and act_order else ceil_div(padded_inputs, group)
    fragments = part.element in ("int4", "e2m1") and dtype != torch.float32 and group >= 16 and not act_order
    return WeightLayout(
        element=part.element,
        dtype=dtype,
        outputs=len(parts) * round_up(outputs, CHUNK),
        inputs=inputs,
        gated=len(parts) == 2,
        fragments=fragments,
        group=group,
        groups=groups,
        block_rows=1 if fragments else part.block[0],
        scale=_scale_kind(parts, fragments, group, groups),
        has_zeros=part.zeros is not None,
        has_group_index=act_order,
        has_multiplier=part.element != "float" or any(p.scales is not None or p.multiplier is not None for p in parts),
        has_bias=any(p.bias is not None for p in parts),
        has_input_multiplier=part.input_multiplier is not None,
        chunk=_chunk(part.element, padded_inputs),
    )


def _swizzled_layout(parts: list[Projection], dtype: torch.dtype) -> WeightLayout | None:
    """The layout for block-scaled tensor cores, if these are MXFP8, MXFP4 or NVFP4 weights."""
    kinds = {None if part.scales is None else _BLOCK_SCALES.get((part.element, part.scales.dtype)) for part in parts}
    if len(kinds) > 1 or (kind := kinds.pop()) is None:
        return None
    (scale, group), plain = kind, _layout(parts, dtype)
    if plain.group % group or plain.has_zeros or plain.has_group_index or plain.has_input_multiplier:
        return None
    # A chunk has whole words of scales.
    sizes = {"group": group, "groups": round_up(plain.inputs, 2 * CHUNK) // group, "block_rows": 1, "chunk": 2 * CHUNK}
    return dataclasses.replace(plain, fragments=False, scale=f"swizzled {scale}", **sizes)  # type: ignore[arg-type]


def _merge(parts: list[torch.Tensor], columns: int, layout: WeightLayout) -> torch.Tensor:
    """[experts, outputs, n] of each part to [experts, stored rows, columns], padded with zeros. It may be a view."""
    padded = [fit(part, layout.channels, columns) for part in parts]
    if len(padded) == 1:
        return padded[0]
    return torch.stack([part.unflatten(1, (-1, STRIPE // 2)) for part in padded], dim=2).flatten(1, 3)


def _per_row(per_block: torch.Tensor, part: Projection) -> torch.Tensor:
    return per_block if part.block[0] == 1 else per_block.repeat_interleave(part.block[0], dim=1)[:, : part.shape[1]]


def _real_scales(part: Projection) -> torch.Tensor:
    if part.scales is None:
        return torch.ones((*part.shape[:2], 1), dtype=torch.float32, device=part.values.device)
    return _per_row(decode_e8m0_torch(part.scales) if part.scales.dtype == torch.uint8 else part.scales.float(), part)


def _with_a_scale_for_each_group(part: Projection, group: int) -> Projection:
    """Larger blocks repeat their scale."""
    assert part.scales is not None
    count = ceil_div(part.shape[2], group)
    repeats = part.block[1] // group if part.scales.shape[2] > 1 else count
    scales = part.scales.view(torch.uint8).repeat_interleave(repeats, dim=2)[:, :, :count].view(part.scales.dtype)
    return dataclasses.replace(part, scales=scales, block=(part.block[0], group))


def _split_scales(parts: list[Projection], layout: WeightLayout) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales below 2 and each row's multiplier, so that decoded weights fit fp16 whatever the checkpoint's range."""
    real = [_real_scales(part) for part in parts]
    if all(part.scales is None for part in parts):
        real = [ones.expand(-1, -1, layout.groups) for ones in real]
    scales = _merge(real, layout.groups, layout)
    if layout.scale == "none":
        multipliers = scales[:, :, :1]
    elif layout.scale == "swizzled e4m3":  # They fit as they are, and would lose bits if they were divided.
        multipliers = torch.ones_like(scales[:, :, :1])
    else:
        exponents = scales.abs().amax(dim=2, keepdim=True).view(torch.int32) & 0x7F800000
        multipliers = exponents.clamp(min=1 << 23).view(torch.float32)
        scales = scales / multipliers
    ones = torch.ones_like(real[0][:, :, :1])
    factors = [ones if part.multiplier is None else ones * part.multiplier[:, None, None] for part in parts]
    return scales, multipliers * _merge(factors, 1, layout)


@functools.cache
def _fragment_bits(layout: WeightLayout) -> torch.Tensor:
    """int32 [pair, byte], on the host: the bits of a word that a byte's two codes set."""
    byte = torch.arange(256, dtype=torch.int32, device="cpu")
    codes = torch.stack((byte & 15, byte >> 4), dim=-1)
    if layout.element == "e2m1":
        codes = (codes & 8) << 12 | (codes & 7) << (6 if layout.dtype == torch.bfloat16 else 9)
    halves = codes.new_zeros((len(layout.moves), *codes.shape))
    for pair, moves in enumerate(layout.moves):
        bits = codes << 4 * (pair % 2) if layout.as_subnormals else codes
        for shift, mask in moves:
            halves[pair] |= (bits & mask) >> shift if shift >= 0 else (bits & mask) << -shift
    return halves.to(torch.int16).view(torch.int32).squeeze(2)


def _fragment_words(values: torch.Tensor, layout: WeightLayout) -> torch.Tensor:
    # From [stripe, row half, row, chunk, step, input half, thread] to the order of `decode_fragments`.
    by_pair = values.view(-1, 2, 8, layout.padded_inputs // CHUNK, 4, 2, 4).permute(5, 1, 0, 3, 2, 6, 4)
    words = torch.zeros(values.numel() // 4, dtype=torch.int32, device=values.device)
    for pair, bits in enumerate(_fragment_bits(layout).to(values.device, non_blocking=True)):
        own = by_pair[pair // 2, pair % 2].to(torch.int32, memory_format=torch.contiguous_format)
        words |= bits.index_select(0, own.view(-1))
    return words.view(torch.int16).view(len(values), -1)


def _fragment_halves(per_row: torch.Tensor) -> torch.Tensor:
    """[experts, rows, groups] to [experts, stripe, group, row, row half]."""
    return per_row.unflatten(1, (-1, 2, 8)).permute(0, 1, 4, 3, 2)


def _fragment_scales(scales: torch.Tensor, layout: WeightLayout) -> torch.Tensor:
    if layout.element == "e2m1" or layout.as_subnormals:
        scales = scales / torch.finfo(layout.dtype).smallest_normal
    halves = _fragment_halves(scales.to(layout.dtype))
    if layout.scale == "half":
        return halves
    codes = (halves.view(torch.int16) >> layout.scale_shift).to(torch.uint8)
    return codes.unflatten(2, (-1, 2)).permute(0, 1, 2, 4, 5, 3)


def _windows(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """int32 [experts]: the passes that folding takes to reach the smallest scale of a block that isn't all zeros."""
    matters = (values.unflatten(2, (scales.shape[2], -1)) & 0x77).any(dim=3).bool() & (scales > 0)
    _, exponents = torch.frexp(scales.where(matters, 1).amin(dim=(1, 2)))
    return ((1 - exponents) // WINDOW.value + 1).clamp(1, MOST_WINDOWS).int()


def _swizzle(values: torch.Tensor, scales: torch.Tensor, layout: WeightLayout) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, and their fp32 scales as swizzled bytes."""
    if layout.scale == "swizzled e8m0":
        codes = (scales.view(torch.int32) >> 23).to(torch.uint8)
    else:
        # Tensor cores ignore a scale's sign, so it moves to the values.
        signs = (scales < 0).to(torch.uint8) * 0x88
        values = (values.unflatten(2, (layout.groups, -1)) ^ signs[..., None]).flatten(2)
        codes = scales.abs().to(torch.float8_e4m3fn).view(torch.uint8)
    return values, torch.stack([SWIZZLED.arrange(own) for own in codes])


def _pack_some(parts: list[Projection], layout: WeightLayout) -> dict[str, torch.Tensor]:
    if layout.is_swizzled:
        parts = [_with_a_scale_for_each_group(part, layout.group) for part in parts]
    stored = [p.values.to(layout.dtype) if p.element == "float" else p.values.view(torch.uint8) for p in parts]
    values = _merge(stored, layout.stored_inputs // layout.packing, layout)
    scales, multipliers = _split_scales(parts, layout)
    zeros = group_index = biases = None
    if layout.has_zeros:
        zeros = _merge([_per_row(p.zeros, p) for p in parts if p.zeros is not None], layout.groups, layout)
    if layout.has_group_index:
        group_index = torch.stack([p.group_index.int() for p in parts if p.group_index is not None], dim=1)
    if layout.has_bias:
        absent = multipliers.new_zeros(parts[0].shape[:2])
        biases = _merge([(absent if p.bias is None else p.bias.float())[:, :, None] for p in parts], 1, layout)

    windows = _windows(values, scales) if layout.folds else None
    if layout.is_swizzled:
        values, scales = _swizzle(values, scales, layout)
    if layout.fragments:
        if layout.scale_base:  # Such a byte can't express a scale of zero.
            values = (values.unflatten(2, (layout.groups, -1)) * (scales != 0)[..., None]).flatten(2)
        values, scales = _fragment_words(values, layout), _fragment_scales(scales, layout)
        if layout.as_subnormals:  # The upper rows of a stripe decode 2^7 too small, and the lower ones 2^3.
            upper, lower = multipliers.unflatten(1, (-1, 2, STRIPE // 2)).unbind(2)
            multipliers = torch.stack((upper * 2.0**7, lower * 2.0**3), dim=2).flatten(1, 3)
        if zeros is not None:
            zeros = _fragment_halves(-(zeros.to(torch.int16) + layout.integer_base).view(layout.dtype))
    else:
        values = values.unflatten(1, (-1, STRIPE)).unflatten(3, (-1, layout.chunk // layout.packing)).transpose(2, 3)
        scales = scales[:, :: layout.scale_rows]
        zeros = None if zeros is None else zeros[:, :: layout.scale_rows]
    tensors = {
        "elements": values,
        "scales": None if layout.scale == "none" else scales,
        "zeros": zeros,
        "group_index": group_index,
        "multipliers": multipliers if layout.has_multiplier else None,
        "input_multipliers": parts[0].input_multiplier,
        "biases": biases,
        "windows": windows,
        "output_gains": parts[0].output_gain,
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _pack(parts: list[Projection], layout: WeightLayout) -> Packed:
    """`parts` is [gate, up], or one projection. A few experts at a time, to bound the temporary memory."""
    experts = parts[0].shape[0]
    count = max(1, _BYTES_AT_ONCE // (layout.outputs // STRIPE * layout.stripe_bytes))
    packed: dict[str, torch.Tensor] = {}
    for first in range(0, experts, count):
        some = slice(first, first + count)
        for name, piece in _pack_some([part.map(operator.itemgetter(some)) for part in parts], layout).items():
            if name not in packed:
                packed[name] = piece.new_empty((experts, *piece.shape[1:]))
            packed[name][some] = piece
    return Packed(layout, packed)


def _by_gemm(weights: ExpertWeights) -> list[list[Projection]]:
    gate, up = weights.gate, weights.up
    first = [[up]] if gate is None else [[gate, up]] if can_interleave(gate, up) else [[gate], [up]]
    return [*first, [weights.down]]


def pack_plain(weights: ExpertWeights) -> list[Packed]:
    """For the plain loop and Hopper's."""
    return [_pack(parts, _layout(parts, weights.dtype)) for parts in _by_gemm(weights)]


def swizzled_encoding(weights: ExpertWeights) -> Encoding | None:
    """What block-scaled tensor cores would read these weights as, if they can."""
    layouts = [_swizzled_layout(parts, weights.dtype) for parts in _by_gemm(weights)]
    encodings = {None if layout is None else layout.encoding for layout in layouts}
    return encodings.pop() if len(layouts) == 2 and len(encodings) == 1 else None


def pack_swizzled(weights: ExpertWeights) -> list[Packed]:
    """For weights that have a `swizzled_encoding`."""
    first, second = _by_gemm(weights)
    up, down = (_swizzled_layout(parts, weights.dtype) for parts in (first, second))
    assert up is not None and down is not None
    scale = weights.hidden_global_scale if down.encoding.scale == "e4m3" else None
    packed = [_pack(first, up), _pack(second, dataclasses.replace(down, has_input_scale=scale is not None))]
    if scale is not None and (slots := len(weights.expert_ids)):
        # One for each slot, so that it is updated and moved with the slot's other tensors.
        packed[1].tensors["input_scales"] = torch.full((slots, 1), scale, dtype=torch.float32, device=weights.device)
    return packed
