"""Sorted and masked batches, built here with poison in all that is unspecified."""

import dataclasses

import pytest
import torch

from benchmarks.expected import expected_output, live_rows, worst_row_error
from benchmarks.random_experts import random_weights
from benchmarks.regrouping import regroup, sum_by_row
from ep_comm import ArgumentError, Experts
from ep_comm.data.weights import Activation
from ep_comm.diff.reference import reference_layer
from ep_kernels.runtime.launch import compile_only
from tests.experts.checks import TOLERANCES
from tests.experts.generators import random_batch
from tests.experts.test_options import mixed_layer


def grouped_result(experts, batch, layout):
    grouped, origins = regroup(batch, len(experts.expert_ids), layout, alignment=3)
    assert experts(grouped) is grouped.expert_output
    return sum_by_row(grouped.expert_output, origins, len(batch.local_ids))


def with_an_idle_expert(weights, format, **options):
    batch = random_batch(weights, 30, format=format, **options)
    batch.local_ids[batch.local_ids == 1] = 2
    return batch


@pytest.mark.parametrize(
    ("backend", "layout", "weight_format", "format"),
    [
        ("triton", "sorted", "float", "none"),
        ("triton", "sorted", "int4", "nvfp4_swizzled"),
        ("triton", "sorted", "fp8_block", "fp8_block_column_major"),
        ("triton", "masked", "float", "mxfp8_swizzled"),
        ("triton", "masked", "fp8_block", "fp8_block_ue8m0_packed"),
        ("triton", "masked", "fp8_channel", "fp8_token"),
        ("torch", "sorted", "float", "fp8_block"),
        ("torch", "masked", "float", "none"),
        ("torch", "masked", "float", "mxfp8_swizzled"),
        ("torch", "masked", "fp8_block", "fp8_block_ue8m0_packed"),
    ],
)
def test_grouped_batches_give_each_picks_weighted_result(device, backend, layout, weight_format, format):
    weights = random_weights(weight_format, 3, 160, 96, device=device, bias=True)
    experts, batch = Experts(weights, backend), with_an_idle_expert(weights, format, width=192, output_size=200)
    output, intermediate = grouped_result(experts, batch, layout), experts.link.intermediate_format(format)
    tolerance = TOLERANCES[weights.dtype] if intermediate == "none" else 6e-2
    assert worst_row_error(output, expected_output(weights, batch, intermediate), batch) < tolerance
    assert not output[:, 160:].any()


@pytest.mark.parametrize("layout", ["sorted", "masked"])
def test_grouped_batches_with_the_weight_on_the_input_or_mixed_experts(device, layout):
    on_input = random_weights(experts=2, device=device, activation=Activation(router_weight_on_input=True))
    weights = on_input if layout == "sorted" else mixed_layer(device)[0]
    batch = random_batch(weights)
    ids = torch.tensor([*weights.expert_ids, -1], device=device)[batch.local_ids]
    expected = reference_layer(batch.activations.values, ids, batch.topk_weights, weights)
    assert worst_row_error(grouped_result(Experts(weights, "triton"), batch, layout), expected, batch) < 1e-2


def test_a_grouped_batch_takes_the_two_gemms_and_no_other_kernel():
    weights = random_weights(experts=2, hidden=64)
    with compile_only(80) as kernels:
        Experts(weights, "triton")(regroup(random_batch(weights, rows=2), 2, "sorted")[0])
    assert [kernel.name for kernel in kernels] == ["gemm_kernel"] * 2


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("sorted", {"counts": None}, "counts must be"),
        ("sorted", {"offsets": torch.zeros(4, dtype=torch.int32)}, r"offsets must be torch.int32 \[5\]"),
        ("sorted", {"layout": "masked"}, "doesn't suit 4 experts"),
        ("sorted", {"layout": "padded"}, "unknown layout"),
        ("masked", {"layout": "rows"}, "doesn't suit"),
        ("masked", {"counts": torch.zeros(4, dtype=torch.int32, device="meta")}, "is on meta"),
    ],
)
def test_a_wrong_grouped_batch_is_refused(layout, change, message):
    weights = random_weights()
    with pytest.raises(ArgumentError, match=message):
        Experts(weights)(dataclasses.replace(regroup(random_batch(weights), 4, layout)[0], **change))


def test_a_batch_for_other_slots_is_refused():
    weights = random_weights()
    experts, batch = Experts(weights), random_batch(weights)
    assert experts(dataclasses.replace(batch, slot_experts=(0, 1, 2, 3)))[live_rows(batch)].isfinite().all()
    with pytest.raises(ArgumentError, match=r"prepared for experts \[1, 0, 2, 3\], but the weights hold \[0, 1, 2"):
        experts(dataclasses.replace(batch, slot_experts=(1, 0, 2, 3)))
