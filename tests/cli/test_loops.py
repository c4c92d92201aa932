"""`verify --loop` and `bench --weights`."""

import pytest

from ep_comm.experts import triton_loops, triton_packing
from tests.cli.running import invoke, invoke_json

SMALL = "--hidden 64 --intermediate 64 --experts 2 --top-k 1"
VERIFY = f"verify --virtual --ranks 1 --transport all_to_all {SMALL} --tokens 12 --loop block_scaled"
BENCH = f"bench {SMALL} --tokens 6 --repeats 1"


@pytest.fixture
def slightly_wrong(monkeypatch):
    """Results that are 5% too large, which the limit for a 4-bit intermediate would let pass."""

    def packed(weights):
        up, down = triton_packing.pack_swizzled(weights)
        down.tensors["multipliers"] *= 1.05
        return [up, down]

    monkeypatch.setattr(triton_loops, "pack_swizzled", packed)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("weights", "formats"), [("mxfp8", 2), ("mxfp4", 4), ("nvfp4", 2)])
def test_verify_runs_the_formats_of_the_named_loop(device, weights, formats):
    report = invoke_json(VERIFY, f"--device {device.type} --weights {weights}")
    assert report["loop"] == "block_scaled" and len(report["cases"]) == formats
    for case in report["cases"]:
        assert case["runs_on"] == "the block-scaled loop" and case["format"].startswith(case["intermediate_format"])
        assert 0 < case["ranks"][0]["experts_error"] < case["ranks"][0]["output_error"]


def test_verify_sees_an_error_that_is_smaller_than_the_rounding(slightly_wrong):
    result = invoke(VERIFY, "--device cpu --weights nvfp4 --format nvfp4_swizzled")
    assert result.exit_code == 1 and "from fp32 with the same rounding" in result.stdout
    assert "the experts run on the block-scaled loop" in result.stdout


def test_bench_times_each_loop(device):
    flags = f"--device {device.type} --weights mxfp4 --format mxfp8_swizzled --loop block_scaled,plain"
    rows = invoke_json(BENCH, flags)["results"]
    found = [(row["runs_on"], row["intermediate_format"], row["tokens"]) for row in rows]
    assert found == [("the block-scaled loop", "mxfp8", 6), ("the plain Triton loop", "none", 6)]
    assert all(0 < row["fastest_us"] <= row["median_us"] for row in rows)


def test_bench_times_no_wrong_answer(slightly_wrong):
    result = invoke(BENCH, "--device cpu --weights nvfp4 --format nvfp4 --loop block_scaled")
    assert result.exit_code == 1 and "WRONG" in result.stdout and "interpreter" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("verify --loop fast", "unknown loop 'fast'"),
        ("verify --loop plain --backend torch", "not of 'torch'"),
        (f"{VERIFY} --weights int4", "can't take these weights"),
        ("bench --loop plain", "leave out --loop: no experts run without --weights"),
        ("bench --weights fp6", "--weights can't be 'fp6'"),
        ("bench --weights mxfp4 --ranks 2 --transport naive", "leave out --ranks, --transport"),
        ("bench --weights mxfp4 --experts 1", "can't pick 2 different experts"),
        ("bench --weights mxfp4 --loop block_scaled", "takes mxfp8, mxfp8_swizzled, mxfp4, mxfp4_swizzled"),
    ],
)
def test_flags_that_do_not_go_together(words, message):
    assert message in invoke_json(words, "--device cpu", exit_code=2)["error"]["message"]
