"""Random weights of every format. The tests use them too."""

import dataclasses

import torch

from ep_comm.data.weights import Activation, ExpertWeights, Projection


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


def _random_projection(
    format: WeightFormat, shape: tuple[int, int, int], dtype: torch.dtype, bias: bool, generator: torch.Generator
) -> Projection:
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
    format: str | WeightFormat = "float",
    experts: int = 4,
    hidden: int = 128,
    intermediate: int = 64,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
    activation: Activation = Activation(),  # noqa: B008
    gated: bool = True,
    bias: bool = False,
    seed: int = 0,
) -> ExpertWeights:
    """`format` is a `WeightFormat`, or a key of `WEIGHT_FORMATS`."""
    format = WEIGHT_FORMATS.get(format, format)
    generator = torch.Generator(device).manual_seed(seed)
    first, second = (experts, intermediate, hidden), (experts, hidden, intermediate)
    gate = _random_projection(format, first, dtype, bias, generator) if gated else None
    up = _random_projection(format, first, dtype, bias, generator)
    down = _random_projection(format, second, dtype, bias, generator)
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
