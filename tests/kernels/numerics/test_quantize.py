import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ep_comm
from ep_comm.data.formats import encoding_of
from ep_kernels.numerics.quantize import quantize_torch, quantize_triton
from ep_kernels.runtime.launch import compile_only
from tests.transports.common import assert_scales, row_major

GLOBAL_SCALE = 37.3


def activations(rows, width, dtype=torch.bfloat16, seed=0):
    """Rows whose size varies between blocks, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2.0 ** torch.randint(-3, 4, (rows, -(-width // 16)), generator=generator)
    return (torch.randn(rows, width, generator=generator) * sizes.repeat_interleave(16, 1)[:, :width]).to(dtype)


def scale_for(format):
    return GLOBAL_SCALE if encoding_of(format).has_global_scale else None


def assert_same_bytes(actual, expected):
    if expected is None:
        assert actual is None
    elif expected.dtype.itemsize == 1:
        assert actual.dtype == expected.dtype
        assert torch.equal(actual.cpu().view(torch.uint8), expected.cpu().view(torch.uint8))
    else:
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_kernel_equals_twin(x, format, device):
    encoding = encoding_of(format, x.dtype)
    scale = torch.tensor([GLOBAL_SCALE]) if encoding.has_global_scale else None
    on_device = (x.to(device), scale if scale is None else scale.to(device), encoding)
    twin = quantize_torch(x, scale, encoding)
    for result in (quantize_triton(*on_device), quantize_torch(*on_device)):
        assert_same_bytes(result[0], twin[0])
        assert_same_bytes(result[1], twin[1])


@pytest.mark.diagonal
@pytest.mark.parametrize("format", ep_comm.FORMATS)
@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(129, 2880, torch.bfloat16), (33, 100, torch.float16), (7, 160, torch.float32), (9, 776, torch.float16)],
)
def test_kernel_equals_twin(device, format, rows, width, dtype):
    x = activations(rows, width, dtype)
    x[1], x[2, 5], x[3, 40], x[4, 70] = 0, float("nan"), float("inf"), -float("inf")
    x[5] *= 1e-38 if dtype != torch.float16 else 1e-6
    x[6] = x[6].sign() * torch.finfo(dtype).max
    assert_kernel_equals_twin(x, format, device)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_token", "int8_token"])
def test_quotients_next_to_a_tie_round_as_a_division_does(format):
    """The GPU multiplies by a reciprocal and corrects the product. The last bit of that decides these elements."""
    generator, largest = torch.Generator().manual_seed(0), encoding_of(format).largest
    levels = torch.arange(127).byte().view(torch.float8_e4m3fn).float() if "fp8" in format else torch.arange(128.0)
    amax = torch.exp2(torch.rand(8192, 1, generator=generator, dtype=torch.float64) * 157 - 30).float()
    ties = (amax / largest * ((levels[1:] + levels[:-1]) / 2)).view(torch.int32)
    near = torch.cat([ties + step for step in (-2, -1, 0, 1, 2)], dim=1).view(torch.float32)
    x = torch.cat((amax, near, amax * 0), dim=1)
    assert_kernel_equals_twin(torch.cat((x, -x), dim=1), format, torch.device("cuda"))


@given(st.sampled_from(ep_comm.FORMATS), st.integers(0, 140), st.integers(1, 300), st.integers(0, 2**16))
def test_kernel_equals_twin_on_any_shape(format, rows, half_width, seed):
    assert_kernel_equals_twin(activations(rows, 2 * half_width, seed=seed), format, torch.device("cpu"))


@pytest.mark.parametrize("format", [name for name in ep_comm.FORMATS if name.startswith(("mx", "nv"))])
@pytest.mark.parametrize(("rows", "width"), [(1, 160), (129, 2880), (256, 1024)])
def test_bytes_equal_torchao(format, rows, width):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    x = activations(rows, width)
    if format.startswith("nv"):
        scales, values = nvfp4_quantize(x, 16, 1 / torch.tensor(GLOBAL_SCALE))
    else:
        element = torch.float8_e4m3fn if "fp8" in format else torch.float4_e2m1fn_x2
        scales, values = to_mx(x, element, 32, ScaleCalculationMode.RCEIL)
    scales = scales.view(torch.uint8).reshape(rows, -1)
    ours = ep_comm.quantize(x, format, scale_for(format))
    assert torch.equal(ours.values.view(torch.uint8), values.view(torch.uint8))
    assert torch.equal(ours.scales.view(torch.uint8), to_blocked(scales) if "swizzled" in format else scales)


@pytest.mark.parametrize(
    ("format", "scale_of"),
    [
        ("fp8_token", lambda amax: (amax.amax(1, keepdim=True) / 448).clamp(min=1 / (448 * 512))),
        ("int8_token", lambda amax: amax.amax(1, keepdim=True).clamp(min=1e-10) / 127),
        ("fp8_block", lambda amax: amax.clamp(min=1e-10) / 448),
        ("fp8_block_ue8m0", lambda amax: 2 ** (amax.clamp(min=1e-10) / 448).log2().ceil()),
    ],
)
def test_fp32_scales_follow_their_rule(format, scale_of):
    x = activations(9, 2880)
    x[0] = 0
    amax = torch.stack([block.float().abs().amax(1) for block in x.split(128, dim=1)], dim=1)
    assert torch.equal(ep_comm.quantize(x, format).scales, scale_of(amax))


@pytest.mark.parametrize("format", ep_comm.FORMATS)
def test_dequantize_is_close_and_keeps_nan(format):
    x = activations(40, 200)
    x[3, 9] = float("nan")
    restored = ep_comm.quantize(x, format, 8.0 if scale_for(format) else None).dequantize()
    assert restored[3, 9].isnan()
    assert (restored[4:] - x[4:]).norm() / x[4:].norm() < (0.2 if "fp4" in format else 0.04)


def test_a_zero_scale_gives_zero_values():
    tiny = ep_comm.quantize(torch.full((1, 32), -1e-6), "nvfp4", 1.0)
    assert not tiny.scales.view(torch.uint8).any() and not tiny.values.any()


def test_row_major_scales_are_refused_as_swizzled_even_when_the_sizes_agree():
    plain = ep_comm.quantize(activations(128, 128), "mxfp8")
    swizzled = ep_comm.quantize(activations(128, 128), "mxfp8_swizzled")
    assert plain.scales.numel() == swizzled.scales.numel()
    with pytest.raises(ValueError, match="swizzled"):
        ep_comm.Quantized("mxfp8_swizzled", plain.values, plain.scales)
    with pytest.raises(ValueError, match="row-major"):
        ep_comm.Quantized("mxfp8", swizzled.values, swizzled.scales)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 32), "fp9"), "unknown format 'fp9'"),
        ((torch.ones(2, 32), "nvfp4"), "needs a global_scale"),
        ((torch.ones(2, 32), "mxfp8", 2.0), "takes no global_scale"),
        ((torch.ones(2, 32), "nvfp4", 0.0), "positive and finite"),
        ((torch.ones(2, 32), "nvfp4", torch.tensor(float("nan"))), "positive and finite"),
        ((torch.ones(2, 32), "nvfp4", torch.ones(2)), "one real element"),
        ((torch.ones(2, 33), "mxfp4"), "must be even"),
        ((torch.ones(32), "mxfp8"), r"\[rows, width\]"),
        ((torch.ones(2, 32, dtype=torch.int32), "mxfp8"), "int32"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, message):
    with pytest.raises(ep_comm.ArgumentError, match=message):
        ep_comm.quantize(*arguments)


def test_an_old_gpu_is_refused_by_name():
    with compile_only(75), pytest.raises(ep_comm.UnavailableError, match=r"'mxfp8'.*sm_75"):
        ep_comm.quantize(torch.ones(2, 32), "mxfp8")


@pytest.mark.diagonal
@pytest.mark.parametrize("sm", [80, 90, 100])
@pytest.mark.parametrize("turn", range(3))
def test_the_quantizer_compiles(sm, turn):
    encodings = [encoding_of(format) for format in ep_comm.FORMATS[turn::3]]
    with compile_only(sm) as kernels:
        for encoding in encodings:
            quantize_triton(activations(4, 1024), torch.ones(1), encoding)
    assert len(kernels) == len(encodings)
    assert all("ld.global.v4" in kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize("global_scale", [float("inf"), float("nan")])
def test_zeros_get_zero_scales_whatever_the_global_scale(device, global_scale):
    """A scale computed from an all-zero tensor is infinite, and on a GPU nobody reads it to refuse it."""
    x, scale = torch.zeros(2, 32, dtype=torch.bfloat16, device=device), torch.full((1,), global_scale, device=device)
    for quantizer in (quantize_triton, quantize_torch):
        assert not any(part.view(torch.uint8).any() for part in quantizer(x, scale, encoding_of("nvfp4_swizzled")))


DEEPGEMM_FORMATS = ("fp8_block_column_major", "fp8_block_ue8m0_column_major", "fp8_block_ue8m0_packed")


@pytest.mark.parametrize("format", DEEPGEMM_FORMATS)
def test_deepgemm_formats_only_move_the_scales(device, format):
    for rows in (1, 3, 5, 130):
        x = activations(rows, 2880).to(device)
        ours, plain = ep_comm.quantize(x, format), ep_comm.quantize(x, row_major(format))
        assert_same_bytes(ours.values, plain.values)
        assert_scales(ours.scales, plain.scales.cpu(), format)
        assert torch.equal(ours.dequantize(), plain.dequantize())
        # Scales with other strides are the same numbers, so they are moved into place.
        moved = ep_comm.Quantized(format, ours.values, ours.scales.contiguous())
        assert moved.scales.stride() == ours.scales.stride() and torch.equal(moved.scales, ours.scales)


@pytest.mark.parametrize("format", [name for name in ep_comm.FORMATS if name != "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_largest_finite_value_stays_finite_and_inf_does_not(format, dtype):
    x = torch.full((2, 32), torch.finfo(dtype).max, dtype=dtype)
    x[0, 1], x[1, 0] = -x[0, 1], torch.inf
    scale = 2.0**-120 if scale_for(format) else None
    restored = ep_comm.quantize(x, format, scale).dequantize()
    torch.testing.assert_close(restored[0], x[0].float(), rtol=0.13, atol=0)
    assert scale or not restored[1, 0].isfinite()
