"""A CPU stand-in for `cutlass_fused_moe`: the argument rules of FlashInfer 0.6.18's C++ binding, then its arithmetic.

The rules were read from flashinfer_cutlass_fused_moe_binding.cu. Scales are read by the offset formula, not by our
own unswizzler.
"""

import enum

import torch
from torch.nn import functional

ActivationType = enum.IntEnum(
    "ActivationType", "Gelu Relu Silu Swiglu Geglu SwigluBias Relu2 SwigluStep GegluTanh", start=0
)
E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FUNCTIONS = {
    "Gelu": functional.gelu,
    "Geglu": functional.gelu,
    "GegluTanh": lambda x: functional.gelu(x, approximate="tanh"),
    "Silu": functional.silu,
    "Swiglu": functional.silu,
    "Relu2": lambda x: x.relu() ** 2,
}


def expect(tensor, dtype, *shapes):
    assert tensor.dtype == dtype and tensor.is_contiguous() and tuple(tensor.shape) in shapes, (tensor.shape, shapes)


def up_to(count, unit):
    return -(-count // unit) * unit


def real_values(values):
    if values.dtype.is_floating_point:
        return values.float()
    stored = values.view(torch.uint8).long()
    codes = torch.stack((stored & 15, stored >> 4), dim=-1).flatten(-2)
    return _E2M1[codes & 7] * (1 - 2 * (codes >> 3))


def block_scaled(values, swizzled, block):
    """[rows, width] values times their scales, which are e8m0 for blocks of 32 and e4m3 for blocks of 16."""
    x = real_values(values)
    r, c = torch.arange(len(x))[:, None], torch.arange(x.shape[1]) // block
    columns = up_to(x.shape[1] // block, 4)
    stored = swizzled.view(torch.uint8).flatten()
    assert len(stored) == up_to(len(x), 128) * columns
    stored = stored[(r // 128 * (columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4]
    return x * (torch.exp2(stored - 127.0) if block == 32 else stored.view(E4M3).float())


def cutlass_fused_moe(
    *,
    input,
    token_selected_experts,
    token_final_scales,
    fc1_expert_weights,
    fc2_expert_weights,
    output_dtype,
    quant_scales,
    output,
    activation_type,
    use_mxfp8_act_scaling,
    use_fused_finalize,
    input_sf=None,
    fc1_expert_biases=None,
    fc2_expert_biases=None,
    swiglu_alpha=None,
    swiglu_beta=None,
    swiglu_limit=None,
):
    """The second GEMM's input isn't rounded, but it does saturate where its format would."""
    ids, first, second = token_selected_experts, fc1_expert_weights, fc2_expert_weights
    recipe = {
        (torch.bfloat16, torch.bfloat16, False): "bf16",
        (E4M3, E4M3, False): "fp8",
        (E4M3, torch.int64, True): "mxfp4",
        (torch.uint8, torch.int64, False): "nvfp4",
    }[input.dtype, first.dtype, use_mxfp8_act_scaling]
    per_word, halves = (16 if first.dtype == torch.int64 else 1), (2 if "glu" in activation_type.name else 1)
    (experts, hidden, stored), (rows, top_k) = second.shape, ids.shape
    intermediate, each = stored * per_word, (experts,)
    alignment = {"bf16": 8, "fp8": 16, "mxfp4": 128, "nvfp4": 32}[recipe]
    assert hidden % alignment == 0 and intermediate % alignment == 0
    expect(input, input.dtype, (rows, hidden // 2 if recipe == "nvfp4" else hidden))
    expect(ids, torch.int32, (rows, top_k))
    expect(token_final_scales, torch.float32, (rows, top_k))
    expect(first, second.dtype, (experts, halves * intermediate, hidden // per_word))
    expect(second, first.dtype, second.shape)
    expect(output, output_dtype, (rows, hidden))
    if fc1_expert_biases is not None or fc2_expert_biases is not None:
        expect(fc1_expert_biases, output_dtype, first.shape[:2])
        expect(fc2_expert_biases, output_dtype, second.shape[:2])
    options = {"alpha": swiglu_alpha, "beta": swiglu_beta, "limit": swiglu_limit}
    options = {name: option for name, option in options.items() if option is not None}
    for option in options.values():
        expect(option, torch.float32, each)
    assert not options or activation_type.name == "Swiglu"
    assert (input_sf is not None) == (recipe in ("mxfp4", "nvfp4"))

    ones = torch.ones(experts)
    first_factor, hidden_factor, second_factor, largest = ones, ones, ones, torch.inf
    if recipe == "fp8":
        first_factor, hidden_factor, second_factor, input_factor = quant_scales
        expect(input_factor, torch.float32, ())
        largest = 448
    elif recipe == "mxfp4":
        first_blocks, first_factor, second_blocks, second_factor = quant_scales
    elif recipe == "nvfp4":
        input_factor, first_blocks, first_factor, hidden_factor, second_blocks, second_factor = quant_scales
        expect(input_factor, torch.float32, ())
        largest = 448 * 6
    expect(first_factor, torch.float32, each)
    expect(hidden_factor, torch.float32, each, ())
    expect(second_factor, torch.float32, each)
    if input_sf is None:
        x, first, second = input.float(), first.float(), second.float()
    else:
        block = 32 if recipe == "mxfp4" else 16
        word = 4 * block
        first_rows = halves * up_to(intermediate, 128 if recipe == "mxfp4" else word)
        expect(first_blocks, torch.int32, (experts, first_rows, up_to(hidden, word) // word))
        expect(second_blocks, torch.int32, (experts, up_to(hidden, 128), up_to(intermediate, word) // word))
        x = block_scaled(input, input_sf, block)
        first = [block_scaled(*pair, block) for pair in zip(first, first_blocks, strict=True)]
        second = [block_scaled(*pair, block) for pair in zip(second, second_blocks, strict=True)]

    total = torch.zeros(rows, hidden)
    for e in range(experts):
        # A row's later picks of the same expert are lost.
        matches = ids == e
        row, pick = (matches & (matches.cumsum(1) == 1)).nonzero(as_tuple=True)
        y = x[row] @ first[e].T * first_factor[e] + (0 if fc1_expert_biases is None else fc1_expert_biases[e])
        up, gate = y[:, :intermediate], y[:, -intermediate:]
        if options:
            own = {"alpha": 1, "beta": 0, "limit": torch.inf} | {name: t[e].item() for name, t in options.items()}
            gate, up = gate.clamp(max=own["limit"]), up.clamp(-own["limit"], own["limit"])
            y = gate * torch.sigmoid(own["alpha"] * gate) * (up + own["beta"])
        else:
            y = _FUNCTIONS[activation_type.name](gate) * (up if halves == 2 else 1)
        y = (y * hidden_factor.expand(each)[e]).clamp(-largest, largest) @ second[e].T * second_factor[e]
        y += 0 if fc2_expert_biases is None else fc2_expert_biases[e]
        total[row] += y * token_final_scales[row, pick, None]
    output.copy_(total)
