"""Faults planted in runs of three ranks must be located and named, and others must not be named."""

import dataclasses
import functools

import pytest
import torch

from ep_comm.diff.diagnosis import diagnose
from ep_kernels.numerics.scale_layout import SWIZZLED
from tests.diff.runs import FAULTY, HIDDEN, Run, model, resized, right_experts, swap_nibbles, swizzle, with_activations

BLOCKS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def relaid(layout):
    """`layout` maps the row-major scales to the buffer that arrives."""

    def plant(arrival, before):
        arrived = arrival.activations
        scales = SWIZZLED.restore(arrived.scales, len(arrived.values), arrived.width // BLOCKS[arrived.format[:5]])
        arrived.scales.copy_(resized(layout(scales), len(arrived.scales)))

    return plant


def twice(scales):
    return swizzle(swizzle(scales).view(-1, scales.shape[1]))


def for_other_block(scales):
    other = HIDDEN // 16 + HIDDEN // 32 - scales.shape[1]
    return swizzle(resized(scales, len(scales) * other).view(-1, other))


def misreading(batch, weights):
    arrived = batch.activations
    rows, columns = len(arrived.values), HIDDEN // BLOCKS[arrived.format[:5]]
    if arrived.format.endswith("swizzled"):
        wrong = {"format": arrived.format[:5], "scales": arrived.scales[: rows * columns].view(rows, columns)}
    else:
        wrong = {
            "format": f"{arrived.format}_swizzled",
            "scales": resized(arrived.scales, -(-rows // 128) * 128 * columns),
        }
    return right_experts(with_activations(batch, **wrong), weights)


def reading(field, change):
    return lambda batch, w: right_experts(
        with_activations(batch, **{field: change(getattr(batch.activations, field))}), w
    )


def squaring_the_weights(batch, weights):
    return right_experts(dataclasses.replace(batch, topk_weights=batch.topk_weights**2), weights)


def swapping_gate_and_up(batch, weights):
    return right_experts(batch, dataclasses.replace(weights, gate=weights.up, up=weights.gate))


def values_become(change):
    return lambda arrival, before: arrival.activations.values.copy_(change(arrival.activations.values, before))


def scale_becomes(change):
    return lambda arrival, before: arrival.activations.global_scale.copy_(change(arrival.activations.global_scale))


def keep_rows(tensor, before):
    tensor[:3] = before[:3]
    return tensor


def scramble_a_row(tensor, before):
    tensor[2] = tensor[2].roll(5)
    return tensor


def put_nan(tensor, *_):
    tensor[2, 5] = float("nan")
    return tensor


def shuffle_scales(arrival, before):
    scales = arrival.activations.scales.view(torch.uint8)
    scales.copy_(scales[torch.randperm(len(scales), generator=torch.Generator().manual_seed(0))])


def in_memory(write):
    """`write` maps the scales to the flat memory that a kernel finds at their address."""

    def plant(arrival, before):
        scales = arrival.activations.scales
        flat = write(scales.clone()).flatten()
        scales.as_strided(flat.shape, (1,)).copy_(flat)

    return plant


def reversing_bytes(words):
    padded = torch.nn.functional.pad(words.T, (0, -len(words) % 4)).contiguous()
    return padded.view(torch.uint8).view(-1, 4).flip(1).view(torch.int32)


def ignoring_strides(batch, weights):
    """Experts that take row-major scales for column-major ones, or the reverse."""
    scales = batch.activations.scales
    rows, columns = scales.shape
    memory = torch.nn.functional.pad(scales.as_strided((rows * columns,), (1,)), (0, 4 * columns))
    strides = (1, -(-rows // 4) * 4) if scales.is_contiguous() else (columns, 1)
    wrong = memory.as_strided(scales.shape, strides).contiguous()
    return right_experts(with_activations(batch, format="fp8_block", scales=wrong), weights)


# 27 rows, which column-major scales pad to 28.
ODD_ROWS = {"transport": "naive", "capacity": 9}
FULL_TILE = {"transport": "naive", "counts": (43, 40, 41), "capacity": 43}
FAULTS = {
    "stale rows arrive": ("received", "stale_rows", Run(on_arrival=values_become(keep_rows))),
    "stale values under new scales": ("received", "stale_rows", Run("mxfp8", on_arrival=values_become(keep_rows))),
    "stale partials": ("experts", "stale_rows", Run(on_partial=keep_rows)),
    "stale outputs": ("output", "stale_rows", Run(on_output=keep_rows)),
    "nibbles in transit": (
        "received",
        "nibbles_swapped",
        Run("mxfp4", on_arrival=values_become(lambda values, _: swap_nibbles(values))),
    ),
    "nibbles in the experts": ("experts", "nibbles_swapped", Run("nvfp4", experts=reading("values", swap_nibbles))),
    "inverted on arrival": (
        "received",
        "global_scale_inverted",
        Run("nvfp4", on_arrival=scale_becomes(torch.reciprocal)),
    ),
    "inverted by the experts": (
        "experts",
        "global_scale_inverted",
        Run("nvfp4_swizzled", experts=reading("global_scale", torch.reciprocal)),
    ),
    "other scale on arrival": (
        "received",
        "global_scale_differs",
        Run("fp8_tensor", on_arrival=scale_becomes(lambda g: 2 * g)),
    ),
    "other scale in the experts": (
        "experts",
        "global_scale_differs",
        Run("nvfp4", experts=reading("global_scale", lambda scale: 4 * scale)),
    ),
    "experts return zeros": ("experts", "share_missing", Run(on_partial=lambda partial, _: partial.zero_())),
    "experts return double": ("experts", "share_counted_twice", Run(on_partial=lambda partial, _: partial.mul_(2))),
    "weights twice": ("experts", "router_weights_twice", Run("fp8_block", experts=squaring_the_weights)),
    "weights twice in fp4": ("experts", "router_weights_twice", Run("mxfp4", experts=squaring_the_weights)),
    "gate and up": ("experts", "gate_up_swapped", Run(experts=swapping_gate_and_up)),
    "gate and up in fp4": ("experts", "gate_up_swapped", Run("nvfp4", experts=swapping_gate_and_up)),
    "nan in the input": ("input", "nan", Run("mxfp8", on_input=put_nan)),
    "nan on arrival": ("received", "nan", Run(on_arrival=values_become(put_nan))),
    "nan in the experts": ("experts", "nan", Run(on_partial=put_nan)),
    "nan in the output": ("output", "nan", Run(on_output=put_nan)),
    "a scrambled row arrives": ("received", None, Run("mxfp4_swizzled", on_arrival=values_become(scramble_a_row))),
    "shuffled scales": ("received", None, Run("mxfp8_swizzled", on_arrival=shuffle_scales)),
    "a scrambled partial": ("experts", None, Run("nvfp4_swizzled", on_partial=scramble_a_row)),
    "a row of zeros": ("experts", None, Run("mxfp8_swizzled", on_partial=lambda partial, _: partial[2].zero_())),
    "partials times five": ("experts", None, Run("nvfp4", on_partial=lambda partial, _: partial.mul_(5))),
    "a scrambled output": ("output", None, Run(on_output=scramble_a_row)),
    "one_sided row-major": (
        "received",
        "scales_row_major",
        Run("mxfp8_swizzled", "one_sided", on_arrival=relaid(lambda scales: scales)),
    ),
}
for cause, stage, format, hook in (
    ("scales_row_major", "received", "fp8_block_column_major", {"on_arrival": in_memory(lambda scales: scales)}),
    ("scales_columns_not_padded", "received", "fp8_block_ue8m0_column_major", {"on_arrival": in_memory(torch.t)}),
    ("scales_bytes_reversed", "received", "fp8_block_ue8m0_packed", {"on_arrival": in_memory(reversing_bytes)}),
    ("scales_misread_as_row_major", "experts", "fp8_block_column_major", {"experts": ignoring_strides}),
    ("scales_misread_as_column_major", "experts", "fp8_block", {"experts": ignoring_strides}),
):
    FAULTS[f"{cause} {format}"] = stage, cause, Run(format, **ODD_ROWS, **hook)
for name in BLOCKS:
    for size, options in (("few rows", {}), ("two tiles", FULL_TILE))[name == "mxfp4" :]:
        swizzled = dataclasses.replace(Run(f"{name}_swizzled"), **options)
        for cause, layout in (
            ("scales_row_major", lambda scales: scales),
            ("scales_swizzled_twice", twice),
            ("scales_swizzled_for_other_block", for_other_block),
        ):
            FAULTS[f"{cause} {name} {size}"] = (
                "received",
                cause,
                dataclasses.replace(swizzled, on_arrival=relaid(layout)),
            )
        for cause, format in (("scales_misread_as_row_major", swizzled.format), ("scales_misread_as_swizzled", name)):
            FAULTS[f"{cause} {name} {size}"] = (
                "experts",
                cause,
                dataclasses.replace(swizzled, format=format, experts=misreading),
            )

ELSEWHERE = {
    "lost": Run(on_wire=lambda partial, _: partial.zero_()),
    "doubled": Run("nvfp4", "naive", on_wire=lambda partial, _: partial.mul_(2)),
    "stale": Run(on_wire=keep_rows),
    "ambiguous": Run("nvfp4_swizzled", hidden=256, on_arrival=relaid(twice)),
    "row-major": Run("mxfp8", expects="mxfp8_swizzled"),
    "swizzled": Run("nvfp4_swizzled", expects="nvfp4"),
    "column-major": Run("fp8_block_column_major", expects="fp8_block"),
    "not column-major": Run("fp8_block_ue8m0", expects="fp8_block_ue8m0_column_major"),
    "not packed": Run("fp8_block_ue8m0_column_major", expects="fp8_block_ue8m0_packed"),
    "other format": Run("mxfp4", expects="nvfp4"),
    "inverted": Run("nvfp4", global_scale=1 / 1000, input_size=0.05),
}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    @functools.cache
    def record(name):
        return (FAULTS[name][2] if name in FAULTS else ELSEWHERE[name]).in_threads(tmp_path_factory.mktemp("fault"))

    return record


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_located_and_named(recording, name):
    stage, cause, _ = FAULTS[name]
    diagnosis = diagnose(recording(name), model=model() if stage == "experts" else None)
    first = diagnosis.first
    assert first, diagnosis.text
    assert (first.step, first.layer, first.rank, first.stage, first.cause) == (*FAULTY, stage, cause), diagnosis.text
    assert diagnosis.finding_count == 1 and not diagnosis.damage
    assert ("I don't know" in diagnosis.text) == (cause is None)


@pytest.mark.parametrize("name", [name for name in FAULTS if name.startswith(("nan", "a "))])
def test_the_one_bad_row_is_named(recording, name):
    assert diagnose(recording(name), model=model()).first.rows == [2]


def test_a_nan_is_traced_without_a_model(recording):
    first = diagnose(recording("nan in the experts")).first
    assert (first.stage, first.cause) == ("experts", "nan")


def test_two_mistakes_that_give_the_same_bytes_are_both_named(recording):
    explanation = diagnose(recording("ambiguous")).first.explanation
    assert "left row-major" in explanation and "swizzled twice" in explanation


def test_stale_rows_are_traced_to_their_step(recording):
    assert "step 0, layer 1" in diagnose(recording("stale rows arrive")).first.explanation


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("lost", "share_missing", "Rank 1's"),
        ("doubled", "share_counted_twice", "Rank 1's"),
        ("stale", "stale_rows", "step 0"),
    ],
)
def test_a_fault_on_the_way_back_is_named_on_the_ranks_that_it_reaches(recording, name, cause, words):
    findings = diagnose(recording(name)).findings
    assert {(finding.step, finding.layer, finding.stage, finding.cause) for finding in findings} == {
        (1, 1, "output", cause)
    }
    assert all(words in finding.explanation for finding in findings)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("row-major", "scales_row_major"),
        ("swizzled", "scales_swizzled"),
        ("column-major", "scales_column_major"),
        ("not column-major", "scales_row_major"),
        ("not packed", "wrong_format"),
        ("other format", "wrong_format"),
        ("inverted", "global_scale_inverted"),
    ],
)
def test_a_wrong_argument_to_prepare_is_named(recording, name, cause):
    first = diagnose(recording(name)).first
    assert (first.step, first.layer, first.rank, first.stage, first.cause) == (0, 0, 0, "received", cause)
