"""What the Triton experts compile to, for GPUs that needn't be here."""

import dataclasses
import re
import subprocess

import pytest
import torch
import triton

from benchmarks.random_experts import GPT_OSS, WEIGHT_FORMATS, random_weights
from ep_comm import Config, Experts, MoE
from ep_comm.data.formats import encoding_of
from ep_comm.data.weights import Activation
from ep_kernels.experts import families, pipeline
from ep_kernels.numerics.scale_layout import SCALE_LAYOUTS
from ep_kernels.runtime.launch import compile_only
from tests.experts.block_scaled import PAIRS, every_pair, scaled_weights
from tests.experts.generators import random_batch
from tests.kernels.comm.test_compile import connect_alone
from tests.kernels.generations import SHARED_BYTES, assert_fit, every_generation

TALL, SHORT = 400, 1
TENSOR_CORES = {90: r"wgmma\.mma_async", 100: r"tcgen05\.mma"}
SCALED_FORMATS = ("fp8_block", "fp8_block_column_major", "fp8_block_ue8m0_packed", "mxfp8_swizzled")
# Weights and activations, with the kernel that Hopper has for them and what its two GEMMs multiply.
HOPPER_LOOPS = {
    ("float", "none"): ("hopper_gemm_kernel", ["bf16", "bf16"]),
    ("fp8_block", "fp8_block"): ("hopper_gemm_kernel", ["e4m3", "e4m3"]),
    ("int4", "none"): ("fragments_gemm_kernel", ["bf16", "bf16"]),
    ("int4_zeros", "none"): ("fragments_gemm_kernel", ["bf16", "bf16"]),
    ("mxfp4", "none"): ("fragments_gemm_kernel", ["bf16", "bf16"]),
    ("nvfp4", "none"): ("fragments_gemm_kernel", ["bf16", "bf16"]),
    ("mxfp4", "mxfp8_swizzled"): ("fragments_gemm_kernel", ["e4m3", "bf16"]),
}
ONE_OF_EACH_KIND = list(HOPPER_LOOPS)[:3]


def compiled_gemms(sm, format, activations, picks, layout="rows", dtype=torch.bfloat16):
    weights = random_weights(format, 1, 1024, 512, dtype=dtype)
    with compile_only(sm) as kernels:
        Experts(weights, "triton")._backend.pipeline(layout, activations, 1024, dtype, 1024).plan_for(picks)
    assert_fit(kernels, sm)
    gemms = [kernel for kernel in kernels if "gemm" in kernel.name]
    assert len(gemms) == 2
    return gemms


def assert_plain(gemms, sm, operand):
    for gemm in gemms:
        assert gemm.name == "gemm_kernel"
        # Blackwell's instruction names a family of types.
        kind = {"bf16": "f16", "e4m3": "f8f6f4"}.get(operand, operand) if sm == 100 else operand
        assert re.search(rf"{TENSOR_CORES.get(sm, 'mma.sync')}\S*{kind}", gemm.asm["ptx"])


def assert_hopper(gemms, format, activations):
    kernel, types = HOPPER_LOOPS[format, activations]
    assert [gemm.name for gemm in gemms] == [kernel] * 2
    assert [re.search(r"wgmma\.mma_async\S*\.(\w+)", gemm.asm["ptx"])[1] for gemm in gemms] == types


def operand_of(sm, activations):
    return "e4m3" if sm >= 89 and activations.startswith("fp8") else "bf16"


@pytest.fixture
def plain_loop(monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", [families.PLAIN])


@pytest.fixture
def idle_multiprocessors(monkeypatch):
    """One expert leaves most of a real GPU idle, so its tiles are cut into pieces."""
    monkeypatch.setattr(pipeline, "multiprocessors", lambda device: 132)


@pytest.mark.diagonal
@pytest.mark.sample(4)
@every_generation
@pytest.mark.parametrize(
    ("format", "activations"),
    [*((name, its.activations) for name, its in WEIGHT_FORMATS.items()), ("fp8_block", "none")],
)
@pytest.mark.long_compile
def test_tall_tiles_use_tensor_cores_and_wide_asynchronous_loads(sm, format, activations, plain_loop):
    assert_plain(gemms := compiled_gemms(sm, format, activations, TALL), sm, operand_of(sm, activations))
    assert all(re.search(r"cp\.async\.cg\.shared\.global.*0x10", gemm.asm["ptx"]) for gemm in gemms)


@pytest.mark.sample(1)
@every_generation
@pytest.mark.parametrize(("format", "activations"), ONE_OF_EACH_KIND)
def test_short_tiles_use_tensor_cores(sm, format, activations, idle_multiprocessors):
    assert_plain(compiled_gemms(sm, format, activations, SHORT, "sorted"), sm, operand_of(sm, activations))


@pytest.mark.sample(1)
@every_generation
def test_float32_uses_tensor_cores(sm):
    assert_plain(compiled_gemms(sm, "float", "none", TALL, dtype=torch.float32), sm, "tf32")


def test_the_formats_here_have_every_scale_layout():
    assert {encoding_of(format).scale_layout for format in SCALED_FORMATS} == set(SCALE_LAYOUTS)


@pytest.mark.sample(1)
@every_generation
@pytest.mark.parametrize("layout", ["rows", "sorted", "masked"])
@pytest.mark.parametrize("activations", SCALED_FORMATS)
@pytest.mark.pairs
def test_the_plain_loop_reads_every_layout(sm, layout, activations, plain_loop):
    assert_plain(compiled_gemms(sm, "fp8_block", activations, TALL, layout), sm, operand_of(sm, activations))


@pytest.mark.parametrize(
    ("hidden", "rows", "kernel", "logged"),
    [(1024, 400, "hopper_gemm_kernel", "Hopper loop from 16"), (1024, 1, "fused_gemms_kernel", "Hopper loop from 16")]
    + [(1152, 400, "gemm_kernel", "run on the plain Triton loop")],
)
@pytest.mark.sample(1)
def test_the_hopper_loop_takes_long_batches_of_whole_tiles(hidden, rows, kernel, logged, caplog):
    weights = random_weights("fp8_block", 1, hidden, 512)
    batch = random_batch(weights, rows, 1, "fp8_block")
    with compile_only(90) as kernels, caplog.at_level("INFO", "ep_comm.experts"):
        Experts(weights, "triton")(batch)
    gemms = [compiled for compiled in kernels if "gemm" in compiled.name]
    assert [gemm.name for gemm in gemms] == [kernel] * (1 if "fused" in kernel else 2) and logged in caplog.text
    assert all(gemm.metadata.shared <= SHARED_BYTES[90] for gemm in gemms)
    assert all(("cp.async.bulk.tensor" in gemm.asm["ptx"]) == ("hopper" in kernel) for gemm in gemms)


@pytest.mark.parametrize(("batch_invariant", "loads"), [(False, [64]), (True, [None, None])])
def test_another_family_is_one_more_entry(monkeypatch, caplog, batch_invariant, loads):
    asked = []

    def load(problem, demand):
        asked.append(demand and demand.picks)
        return families.PLAIN.load(problem, demand)

    added = families.Family("a new loop", lambda problem: problem.batch_layout == "rows", 64, load)
    monkeypatch.setattr(families, "FAMILIES", [*families.FAMILIES, added])
    backend = Experts(random_weights(), "triton", batch_invariant=batch_invariant)._backend
    with caplog.at_level("INFO", "ep_comm.experts"):
        for layout in ("rows", "sorted"):
            for picks in (63, 64):
                backend.pipeline(layout, "none", 128, torch.bfloat16, 128).plan_for(picks)
    assert asked == loads
    assert ["a new loop" in message for message in caplog.messages] == [True, False]


@pytest.mark.sample(2)
@pytest.mark.parametrize(("format", "activations"), HOPPER_LOOPS)
@pytest.mark.long_compile
def test_the_tensor_cores_that_the_hopper_loops_use(format, activations, caplog):
    with caplog.at_level("INFO", "ep_comm.experts"):
        assert_hopper(compiled_gemms(90, format, activations, 1024), format, activations)
    assert ("MXFP4 on fp8 tensor cores" in caplog.text) == (activations == "mxfp8_swizzled")


@pytest.mark.sample(1)
@pytest.mark.parametrize("layout", ["sorted", "masked"])
@pytest.mark.parametrize(("format", "activations"), ONE_OF_EACH_KIND)
@pytest.mark.long_compile
def test_the_hopper_loops_cut_tiles_in_the_other_batch_layouts(format, activations, layout, idle_multiprocessors):
    assert_hopper(gemms := compiled_gemms(90, format, activations, TALL, layout), format, activations)
    assert all("atom." in gemm.asm["ptx"] for gemm in gemms)


@pytest.mark.sample(1)
@pytest.mark.parametrize("layout", ["rows", "masked"])
@pytest.mark.parametrize("activations", SCALED_FORMATS[1:3])
def test_the_hopper_fp8_loop_reads_the_other_scale_layouts(activations, layout):
    assert_hopper(compiled_gemms(90, "fp8_block", activations, TALL, layout), "fp8_block", "fp8_block")


def test_4_bit_weights_stay_in_registers_until_hopper_has_read_them():
    for ptx in (gemm.asm["ptx"] for gemm in compiled_gemms(90, "int4", "none", SHORT, "sorted")):
        loop = ptx[ptx.index("lop3.b32") : ptx.rindex("wgmma.mma_async")]
        assert "st.shared" not in loop and "stmatrix" not in loop
        after = ptx[ptx.rindex("wgmma.mma_async") :]
        assert "wgmma.wait_group.sync.aligned 0" in after[: after.index("bra")]


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("format", "tokens"), [("fp8_block", 1), ("fp8_block", 40), ("int4_zeros", 1), ("float", 4), ("nvfp4", 40)]
)
@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.long_compile
def test_a_step_in_one_launch_and_its_fused_gemms(format, tokens, ranks, idle_multiprocessors):
    weights, config = random_weights(format, 16, 512, 256), Config(512, 16 * ranks, 4, 64)
    tokens = tokens if ranks == 1 else min(tokens, 16)
    x, ids = torch.zeros(tokens, 512, dtype=weights.dtype), torch.zeros(tokens, 4, dtype=torch.int32)
    with compile_only(90) as kernels:
        MoE(connect_alone(config, ranks, "one_sided"), Experts(weights, "triton"))(x, ids, ids.float(), tokens)
    assert_fit(kernels, 90)
    names = "fused_gemms_kernel", "lone_layer_kernel" if ranks == 1 else "small_layer_kernel"
    fused = [kernel.asm["ptx"] for kernel in kernels if kernel.name in names]
    assert len(fused) == 2
    assert all(re.search(r"mma\.(mma_a)?sync", ptx) and re.search(r"ld\.\S*acquire", ptx) for ptx in fused)


def compiled_block_scaled(sm, weights, picks, layout="rows", format=None, loop="auto"):
    with compile_only(sm) as kernels:
        backend, size = Experts(weights, "triton", loop=loop).link.backend, weights.hidden_size
        backend.pipeline(layout, format or weights.format, size, weights.dtype, size).plan_for(picks)
    assert_fit(kernels, sm)
    kernels = [kernel for kernel in kernels if kernel.name not in ("group_kernel", "sum_kernel")]
    assert [kernel.name for kernel in kernels] == ["block_scaled_gemm_kernel"] * 2, "nothing decodes or requantizes"
    return kernels


def spilled_bytes(kernel, folder):
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], capture_output=True, text=True)
    return int(re.search(r"STACK:(\d+)", usage.stdout)[1])


def assert_block_scaled(sm, pair, picks, folder, layout="rows", sizes=(2880, 2880)):
    """gpt-oss's sizes overhang a tile and a turn, which takes the most registers."""
    weights = scaled_weights(pair, 1, *sizes, bias=True, activation=GPT_OSS)
    kind = "mxf8f6f4" if pair[0] == "mxfp8" else "mxf4"
    for gemm in compiled_block_scaled(sm, weights, picks, layout):
        products = re.findall(r"(?:tcgen05\.mma|mma\.sync)\S*", ptx := gemm.asm["ptx"])
        assert products and all(re.search(rf"kind::{kind}\w*\.block_scale", product) for product in products)
        assert spilled_bytes(gemm, folder) == 0
        assert not re.search(r"ld\.global\S*\.[bu]8", ptx), "a scale is loaded on its own, and waited for"
        if sm == 100:
            assert 0 < gemm.metadata.tmem_size <= 512 and "tcgen05.cp" in ptx


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("sm", "pair", "picks", "layout"),
    [
        (100, PAIRS[0], TALL, "rows"),
        (100, PAIRS[1], SHORT, "masked"),
        (100, PAIRS[2], SHORT, "rows"),
        (100, PAIRS[3], TALL, "sorted"),
        (120, PAIRS[0], SHORT, "rows"),
        (120, PAIRS[1], TALL, "sorted"),
        (120, PAIRS[2], TALL, "masked"),
        (120, PAIRS[3], SHORT, "rows"),
    ],
)
@pytest.mark.long_compile
def test_blackwell_multiplies_with_block_scales_and_spills_nothing(sm, pair, picks, layout, tmp_path):
    assert_block_scaled(sm, pair, picks, tmp_path, layout)


@pytest.mark.slow
@every_pair
@pytest.mark.parametrize("sm", [100, 120])
@pytest.mark.parametrize("picks", [SHORT, TALL])
@pytest.mark.parametrize(("layout", "sizes"), [("rows", (2880, 2880)), ("masked", (7168, 2048))])
def test_every_block_scaled_tile(sm, pair, picks, layout, sizes, tmp_path):
    assert_block_scaled(sm, pair, picks, tmp_path, layout, sizes)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("pair", "picks"), [(PAIRS[3], SHORT), (PAIRS[0], TALL)])
@pytest.mark.long_compile
def test_hopper_emulates_the_block_scaled_loop(pair, picks):
    for gemm in compiled_block_scaled(90, scaled_weights(pair, 1, 288, 160), picks, loop="block_scaled"):
        ptx = gemm.asm["ptx"]
        assert re.search(r"wgmma\.mma_async\S*bf16", ptx)
        assert "wgmma.wait_group.sync.aligned 0" in ptx[ptx.rindex("wgmma.mma_async") :]


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("sm", "pair", "picks", "dtype"),
    [
        (100, PAIRS[3], SHORT, torch.bfloat16),
        pytest.param(100, PAIRS[0], TALL, torch.float16, marks=pytest.mark.slow),
        (120, PAIRS[1], TALL, torch.bfloat16),
        pytest.param(120, PAIRS[2], TALL, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_swizzled_weights_take_plain_activations_too(sm, pair, picks, dtype):
    weights = dataclasses.replace(scaled_weights(pair, 1, 288, 160, dtype=dtype), hidden_global_scale=None)
    for gemm in compiled_block_scaled(sm, weights, picks, format="none"):
        assert re.search(r"tcgen05\.mma|mma\.sync", gemm.asm["ptx"]) and "block_scale." not in gemm.asm["ptx"]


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
@every_generation
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_every_tile_of_every_format_fits(sm, format):
    weights = random_weights(format, 1, 1056, 544, bias=True)
    with compile_only(sm) as kernels:
        for activations in {"none", weights.format}:
            Experts(weights, "triton").warm_up(activations)
    assert_fit(kernels, sm)
    assert kernels and all(kernel.metadata.shared <= SHARED_BYTES[sm] for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "format", "activations", "rows", "kernel"),
    [
        (80, "float", "none", 400, "gemm_kernel"),
        (80, "mxfp4", "none", 1, "gemm_kernel"),
        (90, "nvfp4", "none", 1, "gemm_kernel"),
        (90, "float", "none", 400, "hopper_gemm_kernel"),
        (90, "fp8_block", "fp8_block", 400, "hopper_gemm_kernel"),
        (90, "int4", "none", 400, "fragments_gemm_kernel"),
        (90, "mxfp4", "mxfp8_swizzled", 1024, "fragments_gemm_kernel"),
    ],
)
def test_every_loop_takes_soft_caps_and_a_norm(sm, format, activations, rows, kernel):
    weights = random_weights(format, 1, 1024, 512, activation=Activation(gate_cap=4, up_cap=25, output_norm_eps=1e-8))
    with compile_only(sm) as kernels:
        Experts(weights, "triton")(random_batch(weights, rows, 1, activations))
    assert [compiled.name for compiled in kernels if "gemm" in compiled.name] == [kernel] * 2
    (norm,) = (compiled.asm["ptx"] for compiled in kernels if compiled.name == "norm_kernel")
    assert "st.global.v4" in norm
    assert all(compiled.metadata.shared <= SHARED_BYTES[sm] for compiled in kernels)
