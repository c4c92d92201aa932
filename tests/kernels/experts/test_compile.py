"""What the Triton experts compile to, for GPUs that needn't be here."""

import re

import pytest
import triton

from ep_comm import Experts
from ep_kernels.runtime.launch import compile_only
from tests.experts.generators import WEIGHT_FORMATS, random_batch, random_weights

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


def compiled_gemms(sm, format, activations, rows):
    weights = random_weights(format, 1, 1024, 512)
    batch = random_batch(weights, rows, 1, activations)
    with compile_only(sm) as kernels:
        Experts(weights, "triton")(batch)
    assert all(kernel.metadata.shared <= SHARED_BYTES[sm] for kernel in kernels)
    gemms = [kernel.asm["ptx"] for kernel in kernels if kernel.name == "gemm_kernel"]
    assert len(gemms) == 2
    return gemms


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("sm", "format", "activations", "instruction"),
    [
        (80, "fp8_block", "fp8_block", r"mma\.sync.*bf16"),
        (86, "int4_zeros", "none", r"mma\.sync.*bf16"),
        (86, "nvfp4", "none", r"mma\.sync.*bf16"),
        (90, "fp8_channel", "none", r"wgmma\.mma_async.*bf16"),
        (90, "fp8_channel", "fp8_token", r"wgmma\.mma_async.*e4m3"),
        (100, "fp8_block", "fp8_block", r"tcgen05\.mma"),
        (100, "mxfp4", "mxfp8_swizzled", r"tcgen05\.mma"),
    ],
)
def test_tall_tiles_use_tensor_cores_and_wide_asynchronous_loads(sm, format, activations, instruction):
    for ptx in compiled_gemms(sm, format, activations, rows=400):
        assert re.search(instruction, ptx)
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)


@pytest.mark.parametrize(
    ("hidden", "rows", "kernel", "logged"),
    [(1024, 400, "hopper_gemm_kernel", "Hopper loop from 16"), (1024, 1, "gemm_kernel", "Hopper loop from 16")]
    + [(1152, 400, "gemm_kernel", "run on the plain Triton loop")],
)
def test_the_hopper_loop_takes_long_batches_of_whole_tiles(hidden, rows, kernel, logged, caplog):
    weights = random_weights("fp8_block", 1, hidden, 512)
    batch = random_batch(weights, rows, 1, "fp8_block")
    with compile_only(90) as kernels, caplog.at_level("INFO", "ep_comm.experts"):
        Experts(weights, "triton")(batch)
    gemms = [compiled for compiled in kernels if "gemm" in compiled.name]
    assert [gemm.name for gemm in gemms] == [kernel] * 2 and logged in caplog.text
    assert all(gemm.metadata.shared <= SHARED_BYTES[90] for gemm in gemms)
    assert all(("cp.async.bulk.tensor" in gemm.asm["ptx"]) == ("hopper" in kernel) for gemm in gemms)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("format", "activations", "kernel", "types"),
    [
        ("float", "none", "hopper_gemm_kernel", ["bf16", "bf16"]),
        ("int4", "none", "fragments_gemm_kernel", ["bf16", "bf16"]),
        ("mxfp4", "mxfp8_swizzled", "fragments_gemm_kernel", ["e4m3", "bf16"]),
    ],
)
def test_the_tensor_cores_that_the_hopper_loops_use(format, activations, kernel, types, caplog):
    weights = random_weights(format, 1, 1024, 512)
    with compile_only(90) as kernels, caplog.at_level("INFO", "ep_comm.experts"):
        Experts(weights, "triton")(random_batch(weights, 1024, 1, activations))
    gemms = [compiled for compiled in kernels if compiled.name == kernel]
    assert [re.search(r"wgmma\.mma_async\S*\.(\w+)", gemm.asm["ptx"])[1] for gemm in gemms] == types
    assert ("fp8 tensor cores" in caplog.text) == ("e4m3" in types)
    assert all(gemm.metadata.shared <= SHARED_BYTES[90] for gemm in gemms)


def test_4_bit_weights_stay_in_registers_until_hopper_has_read_them():
    for ptx in compiled_gemms(90, "int4", "none", rows=1):
        loop = ptx[ptx.index("lop3.b32") : ptx.rindex("wgmma.mma_async")]
        assert "st.shared" not in loop and "stmatrix" not in loop
        after = ptx[ptx.rindex("wgmma.mma_async") :]
        assert "wgmma.wait_group.sync.aligned 0" in after[: after.index("bra")]


def test_no_batch_size_compiles_after_warm_up(monkeypatch):
    weights = random_weights("float", 2, 64, 64)
    batches = [random_batch(weights, rows, top_k) for rows, top_k in ((1, 1), (16, 2), (17, 8), (130, 3), (3000, 2))]
    with compile_only(80):
        experts = Experts(weights, "triton")
        experts.warm_up()
        monkeypatch.setattr(triton, "compile", lambda *_: pytest.fail("a kernel compiled"))
        for batch in batches:
            assert experts(batch) is batch.expert_output


@pytest.mark.slow
@pytest.mark.parametrize("sm", SHARED_BYTES)
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_every_tile_of_every_format_fits(sm, format):
    weights = random_weights(format, 1, 1056, 544, bias=True)
    with compile_only(sm) as kernels:
        for activations in {"none", weights.format}:
            Experts(weights, "triton").warm_up(activations)
    assert kernels and all(kernel.metadata.shared <= SHARED_BYTES[sm] for kernel in kernels)
