"""The Triton experts against fp32: every format, every tile and odd shapes."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ep_comm
from benchmarks.expected import live_rows
from benchmarks.random_experts import WEIGHT_FORMATS, WeightFormat, random_weights
from ep_comm import Experts
from ep_comm.experts import triton_backend
from ep_kernels.experts import families, tile_choice
from ep_kernels.experts.tilings import Tiling
from tests.experts.checks import assert_matches
from tests.experts.generators import make_batch, random_batch

FORMAT_OF_KIND = {"float": "float", "fp8": "fp8_block", "fragments": "nvfp4", "decoded": "int8_zeros"}


def force(monkeypatch, tile):
    monkeypatch.setattr(families, "FAMILIES", [families.PLAIN])
    monkeypatch.setattr(tile_choice, "choose", lambda *_: tile)


def shipped_tiles():
    """(kind, tile) for all that a GPU may be given."""
    pairs = [(kind, each.tiling) for kind, candidates in tile_choice.CANDIDATES.items() for each in candidates]
    pairs += [("decoded", tile) for tile in tile_choice.BY_SIZE["decoded"]]
    for kind in FORMAT_OF_KIND:
        pairs += [(kind, tile) for tile in tile_choice.BY_SIZE["portable fp8" if kind == "fp8" else "portable"]]
    return list(dict.fromkeys(pairs))


def tile_shapes():
    """The shipped tiles, less those that the interpreter can't tell apart."""
    shapes = [(kind, dataclasses.replace(tile, warps=4, stages=1, registers=None)) for kind, tile in shipped_tiles()]
    return list(dict.fromkeys(shapes))


def name(value):
    return "-".join(map(str, dataclasses.astuple(value))) if isinstance(value, Tiling) else None


@pytest.mark.diagonal
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_weight_formats(device, format, dtype):
    weights = random_weights(format, 2, 288, 160, dtype=dtype, device=device, bias=True)
    assert_matches(weights, random_batch(weights))


@pytest.mark.parametrize("format", ["fp8_block", "int4_zeros", "mxfp4"])
def test_quantized_weights_in_fp32(device, format):
    weights = random_weights(format, 2, 288, 160, dtype=torch.float32, device=device)
    assert_matches(weights, random_batch(weights))


@pytest.mark.parametrize("format", ep_comm.FORMATS)
def test_activation_formats(device, format):
    weights = random_weights("float", 1, 160, 128, dtype=torch.float16, device=device)
    assert_matches(weights, random_batch(weights, rows=150, top_k=1, format=format))


@pytest.mark.parametrize(
    ("weight_format", "format", "intermediate"),
    [
        ("fp8_tensor", "fp8_tensor", "fp8_block"),
        ("fp8_channel", "fp8_token", "fp8_block"),
        ("fp8_block", "fp8_block", "fp8_block"),
        ("fp8_channel", "fp8_block_ue8m0", "fp8_block"),
        ("fp8_block", "fp8_block_column_major", "fp8_block"),
        ("fp8_block", "fp8_block_ue8m0_packed", "fp8_block"),
        (WeightFormat("e4m3", (1, 32), "e8m0"), "fp8_block_ue8m0_column_major", "fp8_block"),
        (WeightFormat("e4m3", (32, 32), "fp32"), "fp8_token", "fp8_block"),
        (WeightFormat("e4m3", (16, 16), "fp32"), "fp8_block", "none"),
        ("fp8_block", "mxfp8", "none"),
        ("mxfp4", "mxfp8_swizzled", "none"),
        ("nvfp4", "nvfp4_swizzled", "none"),
    ],
)
def test_quantized_weights_with_quantized_activations(device, weight_format, format, intermediate):
    weights = random_weights(weight_format, 1, 288, 160, device=device, bias=True)
    experts = Experts(weights, "triton")
    assert experts.link.intermediate_format(format) == intermediate
    assert_matches(weights, random_batch(weights, format=format), experts)


def check_tile(monkeypatch, tile, weights, counts):
    """Expert e gets counts[e] picks."""
    force(monkeypatch, tile)
    ids = torch.tensor([expert for expert, count in enumerate(counts) for _ in range(count)] + [-1])[:, None]
    x = random_batch(weights, rows=len(ids), served=1).activations.values
    batch = make_batch(x, ids.flip(0), torch.ones(ids.shape), weights.format)
    return assert_matches(weights, batch)[live_rows(batch)]


@pytest.mark.sample(18)
@pytest.mark.parametrize(("kind", "tile"), tile_shapes(), ids=name)
def test_every_tile_shape(monkeypatch, kind, tile):
    weights = random_weights(FORMAT_OF_KIND[kind], 1, tile.depth + 16, 32, bias=True)
    check_tile(monkeypatch, tile, weights, [tile.rows + 1 if tile.few_rows else 3])


@pytest.mark.sample(16)
@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tile"), shipped_tiles(), ids=name)
def test_every_shipped_tile_on_the_gpu(monkeypatch, kind, tile):
    weights = random_weights(FORMAT_OF_KIND[kind], 6, 1696, 1312, device="cuda", bias=True)
    counts = [1, tile.rows, 0, 8 * tile.rows + 1, tile.few_rows + 1, 2 * tile.rows - 1]
    outputs = [check_tile(monkeypatch, tile, weights, counts) for _ in range(2)]
    assert torch.equal(*outputs)


@pytest.mark.parametrize("depth", [64, 128, 256, 512])
def test_block_fp8_at_any_tile_depth(monkeypatch, device, depth):
    weights = random_weights("fp8_block", 1, 640, 160, device=device)
    force(monkeypatch, Tiling(16, 256 if device.type == "cpu" else 64, depth, stages=2))
    assert_matches(weights, random_batch(weights, format="fp8_block"))


@pytest.mark.parametrize(("format", "depth"), [("fp8_block", 64), ("fp8_block", 256), ("int8_zeros", 32)])
def test_8_bit_rows_that_end_in_the_middle_of_a_chunk(monkeypatch, device, format, depth):
    weights = random_weights(format, 2, 560, 32, device=device)
    force(monkeypatch, Tiling(16, 64, depth, stages=2))
    experts = Experts(weights, "triton")
    assert [part.layout.chunk for part in experts._backend._packed] == [128, 64]
    assert_matches(weights, random_batch(weights, format=weights.format), experts)


def test_long_batches_run_in_pieces(monkeypatch, device):
    monkeypatch.setattr(triton_backend, "MOST_ROWS", 128)
    weights = random_weights("float", 1, 160, 128, dtype=torch.float16, device=device)
    for format in ("nvfp4_swizzled", "fp8_block", "fp8_block_ue8m0_packed"):
        assert_matches(weights, random_batch(weights, rows=150, top_k=1, format=format))


def test_more_picks_than_one_pass_of_the_grouping(device):
    weights = random_weights(experts=3, device=device)
    assert_matches(weights, random_batch(weights, rows=400, top_k=22, served=0.03))


def test_ids_that_are_no_slot_add_nothing(device):
    weights = random_weights(experts=2, device=device)
    batch = random_batch(weights, served=1)
    batch.local_ids[:, 1] = torch.tensor([2, -2, 2**31 - 1] * 3)
    assert_matches(weights, batch)


@settings(max_examples=20)
@given(st.data())
def test_odd_shapes(data):
    format = data.draw(st.sampled_from(list(WEIGHT_FORMATS.values())))
    if format.block[1]:
        group = data.draw(st.sampled_from([8, 16, 32, 64, 128, 256]))
        format = dataclasses.replace(format, block=(min(group, format.block[0]), group))
    unit = 2 if format.element in ("int4", "e2m1") else 1
    hidden, intermediate = (unit * data.draw(st.integers(17, 300 // unit)) for _ in range(2))
    weights = random_weights(format, 2, hidden, intermediate, gated=data.draw(st.booleans()), bias=True)
    activations = data.draw(st.sampled_from(["none", format.activations, "mxfp8_swizzled"]))
    batch = random_batch(weights, data.draw(st.integers(1, 20)), data.draw(st.sampled_from([1, 3, 10])), activations)
    assert_matches(weights, batch)
