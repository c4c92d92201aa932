"""vLLM's own choice of an expert kernel on a pretended B200, and what the kernels that it chooses are handed."""

import contextlib
import dataclasses
import importlib
import importlib.machinery
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ep_comm.integrations.vllm import register
from tests.integrations.vllm_ranks import on_ranks

pytestmark = pytest.mark.vllm
FP8 = torch.float8_e4m3fn
FASTEST = {
    "bf16": "TrtLlmBf16ExpertsModular",
    "fp8_block": "TrtLlmFp8ExpertsModular",
    "mxfp8": "TrtLlmFp8ExpertsModular",
    "nvfp4": "TrtLlmNvFp4ExpertsModular",
    "mxfp4": "TrtLlmMxfp4ExpertsModular",
    "mxfp4_mxfp8": "TrtLlmMxfp4Mxfp8ExpertsModular",
    # TensorRT-LLM has only monolithic kernels for these.
    "fp8_tensor": "FlashInferExperts",
    "int4": "MarlinExperts",
}


def oracle(name):
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.oracle.{name}")


@contextlib.contextmanager
def blackwell(h):
    """Yields the stand-in for FlashInfer."""
    from vllm.platforms import current_platform, interface
    from vllm.utils import flashinfer as probes

    # Under the pretence these would import compiled extensions.
    importlib.import_module("vllm.model_executor.model_loader")
    for name in ("unquantized", "fp8", "mxfp8", "nvfp4", "mxfp4", "int_wna16"):
        oracle(name)
    flashinfer = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec("flashinfer", None))
    flashinfer.fused_moe = flashinfer
    sys.modules.update({f"flashinfer{part}": flashinfer for part in ("", ".fused_moe", ".fused_moe.core")})
    for probe in vars(probes).values():
        if hasattr(type(probe), "cache_clear"):
            probe.cache_clear()
    with (
        h.config.set_current_vllm_config(h.settings()),
        mock.patch.multiple(
            type(current_platform),
            _enum=interface.PlatformEnum.CUDA,
            get_device_capability=classmethod(lambda cls, device_id=0: interface.DeviceCapability(10, 0)),
            supports_fp8=classmethod(lambda cls: True),
        ),
        mock.patch.multiple(probes, has_flashinfer=lambda: True, _get_submodule=lambda name: flashinfer),
    ):
        yield flashinfer


def layer_config(h, shape, backend="allgather_reducescatter", **parallel):
    moe = shape.layer_config()
    moe.routing_method = h.moe_config.RoutingMethodType.Renormalize
    moe.moe_parallel_config = dataclasses.replace(moe.moe_parallel_config, all2all_backend=backend, **parallel)
    return moe


def choices(moe):
    from compressed_tensors.quantization import QuantizationArgs
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    fp8, int4 = oracle("fp8").select_fp8_moe_backend, QuantizationArgs(num_bits=4, group_size=32)
    chosen = {
        "bf16": oracle("unquantized").select_unquantized_moe_backend(moe),
        "fp8_block": fp8(moe, keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym),
        "fp8_tensor": fp8(moe, keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym),
        "mxfp8": oracle("mxfp8").select_mxfp8_moe_backend(moe),
        "nvfp4": oracle("nvfp4").select_nvfp4_moe_backend(moe, keys.kNvfp4Static, keys.kNvfp4Dynamic),
        "mxfp4": oracle("mxfp4").select_mxfp4_moe_backend(moe),
        "mxfp4_mxfp8": oracle("mxfp4").select_deepseek_v4_mxfp4_moe_backend(moe),
        "int4": oracle("int_wna16").select_wna16_moe_backend(moe, keys.kInt4Static32, int4, False, False),
    }
    return {scheme: kernel for scheme, (_, kernel) in chosen.items()}


def enable():
    os.environ["EP_COMM_TRANSPORT"] = "one_sided"
    register()


@on_ranks(1)
def test_the_plugin_keeps_the_kernel_that_vllm_chooses_behind_its_own_exchange(h):
    shape, spread = h.Shape(hidden=512, experts=8, intermediate=256), {"dp_size": 2, "ep_size": 2, "use_ep": True}

    def in_each_setup(backend):
        setups = spread, spread | {"sp_size": 2}, spread | {"enable_eplb": True}
        with blackwell(h):
            return [choices(layer_config(h, shape, backend, **setup)) for setup in setups]

    stock, gathered = in_each_setup("flashinfer_nvlink_one_sided"), in_each_setup("allgather_reducescatter")
    enable()
    ours = in_each_setup("allgather_reducescatter")
    assert ours == stock
    assert {scheme: kernel.__name__ for scheme, kernel in ours[0].items()} == FASTEST
    assert gathered[0]["bf16"].is_monolithic()
    for theirs, chosen in zip(gathered, ours, strict=True):
        assert all(chosen[scheme] is kernel or kernel.is_monolithic() for scheme, kernel in theirs.items())


def quantization_for(h, scheme, held):
    """As vLLM's oracles make it. The stand-in kernel reads no weight scales."""
    ones = torch.ones(held)
    unread = torch.zeros(held, 1, 1, dtype=torch.uint8)
    if scheme == "bf16":
        return h.Quantization.make()
    if scheme in ("fp8_block", "mxfp8"):
        block = [128, 128] if scheme == "fp8_block" else [1, 32]
        make, backend = oracle("fp8").make_fp8_moe_quant_config, oracle("fp8").Fp8MoeBackend.FLASHINFER_TRTLLM
        return make(backend, unread, unread, None, None, block_shape=block)
    if scheme == "nvfp4":
        make, backend = oracle("nvfp4").make_nvfp4_moe_quant_config, oracle("nvfp4").NvFp4MoeBackend.FLASHINFER_TRTLLM
        return make(backend, unread, unread, ones / 64, ones, ones / 64, ones)
    name = {"mxfp4": "FLASHINFER_TRTLLM_MXFP4_BF16", "mxfp4_mxfp8": "FLASHINFER_TRTLLM_MXFP4_MXFP8"}[scheme]
    return oracle("mxfp4").make_mxfp4_moe_quant_config(oracle("mxfp4").Mxfp4MoeBackend[name], unread, unread)


def routed_moe(h, scheme):
    """Computes `toy_result` from FlashInfer's arguments, which it reads as bare row-major memory."""

    def kernel(topk_ids, hidden_states, local_expert_offset, local_num_experts, **rest):
        (ids, weights), scales, x = topk_ids, rest.get("hidden_states_scale"), h.widen(hidden_states)
        assert all(part is None or part.is_contiguous() for part in (ids, weights, hidden_states, scales))
        assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
        assert hidden_states.dtype == {"bf16": torch.bfloat16, "mxfp4": torch.bfloat16, "nvfp4": torch.uint8}.get(
            scheme, FP8
        )
        ordered = ids.sort(dim=1).values
        assert not ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(), "a token names an expert twice"
        if scheme == "fp8_block":
            x = x * scales.T.repeat_interleave(128, dim=1)
        elif scheme == "nvfp4":
            x = x * scales.float().repeat_interleave(16, dim=1) * rest["output1_scale_gate_scalar"][0]
        elif scheme.endswith("mxfp8"):
            x = x * torch.exp2(scales.view(torch.uint8).float() - 127).repeat_interleave(32, dim=1)
        else:
            assert scales is None
        local = (ids >= local_expert_offset) & (ids < local_expert_offset + local_num_experts)
        y = h.toy_result(x, weights, ids.masked_fill(~local, -1)).bfloat16()
        return y if "output" not in rest else rest["output"].copy_(y)

    return kernel


@on_ranks(2)
def test_tensorrt_llms_kernels_get_what_they_read(h):
    enable()
    shape, rank, counts = h.Shape(hidden=512, experts=8, top_k=3, intermediate=256), dist.get_rank(), [9, 4]
    with blackwell(h) as flashinfer:
        kernels = choices(layer_config(h, shape))
    for scheme in (scheme for scheme, kernel in FASTEST.items() if kernel.startswith("TrtLlm")):
        moe, kernel = layer_config(h, shape), routed_moe(h, scheme)
        for name in ("bf16", "fp8_block_scale", "fp4_block_scale"):
            setattr(flashinfer, f"trtllm_{name}_routed_moe", kernel)
        quantization = quantization_for(h, scheme, moe.num_local_experts)
        with mock.patch("torch.accelerator.current_device_index", return_value="cpu"):
            layer = h.Layer("one_sided", quantization, shape, moe, kind=kernels[scheme])
        layer.gains = torch.zeros(moe.num_local_experts, 1, 64, dtype=torch.bfloat16)
        x, weights, ids = shape.tokens(counts[rank], rank)
        ids[-1] = -1
        with h.step(counts, sp_size=1):
            y = layer(x, weights, ids)
        real = h.real_values(*h.reference_quantize(x, quantization), quantization)
        h.assert_near(y, h.toy_result(real / 64 if scheme == "nvfp4" else real, weights, ids))
