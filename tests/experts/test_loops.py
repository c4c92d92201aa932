"""Which main loop runs: the automatic choice, and one that the caller names. Nothing here compiles a GEMM."""

import dataclasses

import pytest
import torch

from benchmarks.random_experts import random_weights
from ep_comm import ArgumentError, Experts, MoE, UnavailableError
from ep_comm.experts.loops import LOOPS
from ep_kernels.experts.families import FAMILIES
from ep_kernels.runtime.launch import compile_only
from tests.experts.block_scaled import PAIRS, assert_close, every_pair, scaled_weights
from tests.experts.checks import assert_matches
from tests.experts.generators import random_batch

PLAIN, BLOCK_SCALED = "the plain Triton loop", "the block-scaled loop"


def loops_on(sm, weights, format=None, **options):
    with compile_only(sm):
        return Experts(weights, "triton", **options).link.backend.main_loops(format or weights.format)


def test_every_family_can_be_named():
    assert set(LOOPS) == {family.loop or "auto" for family in FAMILIES}


@every_pair
def test_block_scaled_is_the_default_on_blackwell_alone(pair):
    weights = scaled_weights(pair, 1)
    assert {loops_on(sm, weights) for sm in (100, 103, 120)} == {BLOCK_SCALED}
    assert loops_on(100, weights, batch_invariant=True) == BLOCK_SCALED
    assert all(PLAIN in loops_on(sm, weights) for sm in (0, 80, 90))
    assert loops_on(100, weights, loop="plain") == PLAIN


@every_pair
def test_weight_only_checkpoints_keep_16_bit_activations(pair):
    weights = dataclasses.replace(scaled_weights(pair, 1), format="none", global_scale=None)
    assert loops_on(100, weights) == PLAIN
    assert loops_on(100, weights, pair[0], loop="block_scaled") == BLOCK_SCALED
    with pytest.raises(ArgumentError, match=f"loop 'block_scaled' takes .*{pair[0]}_swizzled.* not 'none'"):
        MoE(None, Experts(weights, loop="block_scaled"))


def test_a_named_loop_runs_at_every_size():
    weights = random_weights("mxfp4", 1, 256, 256)
    assert loops_on(90, weights).startswith("the Hopper loop from 16 picks")
    assert loops_on(90, weights, loop="hopper") == "the Hopper loop"
    assert loops_on(90, weights, "mxfp8", loop="hopper").startswith("the Hopper loop, with MXFP4 on fp8")
    assert loops_on(90, weights, "mxfp8", loop="hopper", batch_invariant=True) == "the Hopper loop"
    assert loops_on(90, weights, "mxfp8", loop="plain") == PLAIN


def test_a_named_loop_takes_only_its_formats():
    with compile_only(90):
        hopper = Experts(random_weights("fp8_block", 1, 256, 256), loop="hopper")
    assert hopper.formats and all(format.startswith("fp8_block") for format in hopper.formats)
    taken = {stored: Experts(scaled_weights((rows, stored), 1), loop="block_scaled").formats for rows, stored in PAIRS}
    assert taken == {
        "mxfp8": ("mxfp8", "mxfp8_swizzled"),
        "mxfp4": ("mxfp8", "mxfp8_swizzled", "mxfp4", "mxfp4_swizzled"),
        "nvfp4": ("nvfp4", "nvfp4_swizzled"),
    }


def with_another_down(weights, format):
    return dataclasses.replace(weights, down=random_weights(format).down)


def smoothed(weights):
    return dataclasses.replace(weights, down=dataclasses.replace(weights.down, input_multiplier=torch.ones(4, 64)))


@pytest.mark.parametrize(
    ("sm", "weights", "options", "error", "message"),
    [
        (0, random_weights(), {"loop": "fast"}, ArgumentError, "unknown loop 'fast'; the loops are auto, plain"),
        (0, random_weights(), {"loop": None}, ArgumentError, "unknown loop None"),
        (0, random_weights(), {"loop": "plain", "backend": "torch"}, ArgumentError, "'triton', not of 'torch'"),
        (0, random_weights(), {"loop": "hopper"}, UnavailableError, "needs a GPU of sm_90, not the CPU"),
        (100, random_weights(), {"loop": "hopper"}, UnavailableError, "sm_90, not sm_100"),
        (89, random_weights("mxfp4"), {"loop": "block_scaled"}, UnavailableError, "sm_90 or later, not sm_89"),
        (90, random_weights(gated=False), {"loop": "hopper"}, ArgumentError, "can't take these weights: .*gated"),
        (100, random_weights("int4"), {"loop": "block_scaled"}, ArgumentError, "can't take these weights: .*MXFP8"),
        (100, random_weights("fp8_block"), {"loop": "block_scaled"}, ArgumentError, "can't take these weights"),
        (100, with_another_down(random_weights("mxfp4"), "nvfp4"), {"loop": "block_scaled"}, ArgumentError, "all MX"),
        (100, smoothed(random_weights("nvfp4")), {"loop": "block_scaled"}, ArgumentError, "no smoothing"),
    ],
)
def test_a_loop_that_cannot_run_is_refused(sm, weights, options, error, message):
    with compile_only(sm), pytest.raises(error, match=message):
        Experts(weights, **options)


def test_a_batch_that_the_named_loop_cannot_take_is_refused():
    weights = random_weights("float", 1)
    with compile_only(90), pytest.raises(ArgumentError, match="loop 'hopper' can't take 'rows' batches of 130 columns"):
        Experts(weights, loop="hopper")(random_batch(weights, width=130))


@pytest.mark.parametrize("loop", ["plain", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_a_named_loop_matches_fp32_on_a_small_batch(loop):
    weights = random_weights("mxfp4", 2, device="cuda" if loop == "hopper" else "cpu")
    if loop == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    experts = Experts(weights, loop=loop)
    assert (experts.backend, experts.loop) == ("triton", loop)
    assert_matches(weights, random_batch(weights), experts)


def test_a_layer_names_the_format_for_a_weight_only_checkpoint(device):
    weights = random_weights("mxfp4", 2, device=device)
    layer = MoE(None, Experts(weights, loop="block_scaled"), format="mxfp8_swizzled")
    plain, quantized = (random_batch(weights, format=format, served=1) for format in ("none", layer.format))
    assert_close(layer(plain.activations.values, plain.local_ids, plain.topk_weights), weights, quantized, "mxfp8")
