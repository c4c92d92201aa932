import pytest
import torch
import triton
import triton.language as tl

from ep_kernels.numerics import narrow
from ep_kernels.runtime.launch import launch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@triton.jit
def _to_bf16(x):
    return narrow.round_to(x, tl.bfloat16)


@triton.jit
def _to_fp16(x):
    return narrow.round_to(x, tl.float16)


@triton.jit
def _pack_with_negation(x):
    return narrow.pack_e2m1(x, x * -1.0)


@triton.jit
def _map_kernel(source, result, count, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + index, FUNCTION(tl.load(source + index, index < count, other=0)), index < count)


def apply(function, source, dtype, device):
    result = torch.empty(len(source), dtype=dtype, device=device)
    block = 1024 if device.type == "cuda" else 2**17
    launch(_map_kernel, (-(-len(source) // block),), device, source.to(device), result, len(source), function, block)
    return result.cpu()


def every_rounding_case():
    """Every top half of an fp32, with the low halves that decide a rounding to 16 bits or fewer."""
    low = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    return ((torch.arange(-(2**15), 2**15)[:, None] << 16) | low).flatten().int().view(torch.float32)


def assert_same_floats(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[~expected.isnan()], expected.signbit()[~expected.isnan()])


@pytest.mark.parametrize(("function", "dtype"), [(_to_bf16, torch.bfloat16), (_to_fp16, torch.float16)])
def test_16_bit_floats(device, function, dtype):
    x = every_rounding_case()
    assert_same_floats(apply(function, x, dtype, device), x.to(dtype))
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_same_floats(apply(narrow.widen, every, torch.float32, device), every.float())


def test_e4m3(device):
    x = every_rounding_case()
    encoded = apply(narrow.encode_e4m3, x, torch.uint8, device).view(torch.float8_e4m3fn)
    assert_same_floats(encoded.float(), x.clamp(-448, 448).to(torch.float8_e4m3fn).float())
    every = torch.arange(256).to(torch.uint8)
    assert_same_floats(apply(narrow.decode_e4m3, every, torch.float32, device), every.view(torch.float8_e4m3fn).float())


def test_e2m1(device):
    x = every_rounding_case()
    x = x[~x.isnan()]
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = even_first[(x.abs().clamp(max=6).double()[:, None] - E2M1[even_first]).abs().argmin(dim=1)]
    codes = (nearest + 8 * x.signbit()).byte()
    assert torch.equal(apply(_pack_with_negation, x, torch.uint8, device), codes | (codes ^ 8) << 4)
    decoded = apply(narrow.decode_e2m1, torch.arange(16).to(torch.uint8), torch.float32, device)
    assert_same_floats(decoded, torch.cat((E2M1, -E2M1)))


def test_e8m0(device):
    x = every_rounding_case().abs()
    expected = (x.double().log2().ceil() + 127).clamp(0, 254).nan_to_num(255).to(torch.uint8)
    assert torch.equal(apply(narrow.encode_e8m0_up, x, torch.uint8, device), expected)
    every = torch.arange(256).to(torch.uint8)
    decoded = apply(narrow.decode_e8m0, every, torch.float32, device)
    assert_same_floats(decoded, every.view(torch.float8_e8m0fnu).float())


def test_int8(device):
    x = every_rounding_case()
    x = x[x.abs() < 127.5]
    assert torch.equal(apply(narrow.encode_int8, x, torch.uint8, device).view(torch.int8), x.round().to(torch.int8))
