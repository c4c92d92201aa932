"""The three DeepGEMM formats against vLLM's own reference code, and DeepGEMM's, which vLLM ships."""

import importlib.util
import types
from pathlib import Path

import pytest
import torch

import ep_comm
from tests.integrations.vllm_ranks import on_ranks
from tests.kernels.numerics.test_quantize import activations

pytestmark = pytest.mark.vllm


@on_ranks(1)
def test_bytes_and_strides(h):
    import vllm
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.utils.deep_gemm import get_tma_aligned_size

    # By path, since DeepGEMM's package needs CUDA to import.
    path = Path(vllm.__file__).parent / "third_party/deep_gemm/utils/math.py"
    spec = importlib.util.spec_from_file_location("deep_gemm_math", path)
    spec.loader.exec_module(deep_gemm := importlib.util.module_from_spec(spec))

    for format in ("fp8_block_column_major", "fp8_block_ue8m0_column_major", "fp8_block_ue8m0_packed"):
        for rows in (1, 3, 5, 130):
            x = activations(rows, 2880)
            settings = types.SimpleNamespace(group_size=128, use_ue8m0="ue8m0" in format, column_major_scales=True)
            values, scales = QuantFP8._quantize_group_native(settings, x)
            if "packed" in format:
                padded = torch.zeros(rows, 24)
                padded[:, :23] = scales
                scales = deep_gemm.pack_ue8m0_to_int(padded)
            ours = ep_comm.quantize(x, format)
            assert torch.equal(ours.values.view(torch.uint8), values.view(torch.uint8))
            assert ours.scales.dtype == scales.dtype and torch.equal(ours.scales, scales)
            assert ours.scales.stride() == (1, get_tma_aligned_size(rows, 4))
