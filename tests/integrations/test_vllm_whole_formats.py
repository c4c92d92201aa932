"""`--moe-backend ep_comm` on each kind of checkpoint, as vLLM's own loader leaves it, against fp32."""

import importlib
import os

import pytest
import torch

import ep_comm
from tests.integrations.vllm_ranks import on_ranks
from tests.integrations.vllm_server.checkpoints import GptOss, Qwen
from tests.integrations.vllm_server.quantizers import QUANTIZERS

# A partial sum is rounded to bf16 and then the total, and the kernels round the weights and the intermediate too.
BF16 = 2**-7
# Where the reference and the kernel round a value to different sides in fp8, it is off by up to an eighth.
FP8_CORES = 2**-6


def whole():
    return importlib.import_module("tests.integrations.vllm_whole")


def small(kind, intermediate=256):
    return Qwen(kind, 256, intermediate, experts=4, top_k=2, layers=1)


def gpt_oss(kind="mxfp4", intermediate=160):
    return GptOss(kind, 96, intermediate, experts=4, top_k=2, layers=1)


EVERY_KIND = [*map(small, QUANTIZERS), gpt_oss(), gpt_oss("bf16")]


def assert_right(models, folder, **parallel):
    errors = {model.name: whole().Served(model, folder, **parallel).error() for model in models}
    assert all(error < BF16 for error in errors.values()), errors


@pytest.mark.parametrize("model", [model for model in EVERY_KIND if model.kind != "bf16"], ids=lambda model: model.name)
@pytest.mark.sample(3)
def test_our_reader_agrees_on_what_the_test_files_hold(model, tmp_path):
    """The reader is checked against the real quantizers' files, so this ties the files here to those."""
    model.save(tmp_path / "model")
    down, real = ep_comm.load_experts(tmp_path / "model", 0, device="cpu").dequantize()[2], model.tensors()[1]
    stem = "model.layers.0.mlp.experts"
    expected = real[f"{stem}.down_proj"][3].T if isinstance(model, GptOss) else real[f"{stem}.3.down_proj.weight"]
    torch.testing.assert_close(down[3], expected, rtol=1e-6, atol=0)


@pytest.mark.vllm
@on_ranks(1)
def test_the_common_kinds_on_one_rank(h, tmp_path):
    assert_right([*map(small, ("fp8_block", "awq", "gptq", "compressed_int4")), gpt_oss()], tmp_path)


@pytest.mark.slow
@pytest.mark.vllm
@on_ranks(1)
def test_every_kind_on_one_rank(h, tmp_path):
    assert_right(EVERY_KIND, tmp_path)


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": True}, {"dp": 2, "ep": True}], ids=str)
@on_ranks(2)
def test_every_kind_on_two_ranks(h, tmp_path, parallel):
    assert_right(EVERY_KIND, tmp_path, **parallel)


@pytest.mark.slow
@pytest.mark.vllm
@on_ranks(2)
def test_shards_that_cut_a_group(h, tmp_path):
    """Shards of 192 in groups of 128; of 48 and 80 in groups of 32; of 24 in groups of 16; and a rank with none."""
    kinds = ("awq", "gptq", "compressed_int4", "fp8_block", "compressed_fp8_block")
    models = [small(kind, 384) for kind in kinds] + [small("compressed_int4", 128), small("compressed_int4_zeros", 192)]
    models += [small(kind, 96) for kind in ("compressed_mxfp4", "compressed_mxfp8", "modelopt_mxfp8")]
    models += [small(kind, 48) for kind in ("compressed_nvfp4", "modelopt_nvfp4")] + [small("awq_64", 192), gpt_oss()]
    assert_right(models, tmp_path, tp=2)


@pytest.mark.slow
@pytest.mark.vllm
@on_ranks(4)
def test_four_shards_of_192_and_of_96(h, tmp_path):
    models = [small(kind, channels) for kind in ("awq", "gptq") for channels in (768, 384)]
    assert_right(models, tmp_path, tp=4)


@pytest.mark.slow
@pytest.mark.vllm
@on_ranks(1)
def test_every_kind_in_the_kernels_that_a_gpu_runs(h, tmp_path):
    os.environ["EP_COMM_TRANSPORT"] = "one_sided"
    whole().use_triton_experts()
    for model in EVERY_KIND:
        served = whole().Served(model, tmp_path)
        error, layer = served.error(fp8_cores=True), served.block().experts.routed_experts.quant_method.steps.connect()
        assert error < (BF16 if model.rounds_rows is None else FP8_CORES), (model, error)
        assert (layer.experts.backend, layer.comm.transport) == ("triton", "one_sided")
