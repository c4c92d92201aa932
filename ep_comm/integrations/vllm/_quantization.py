"""Maps a `FusedMoEQuantConfig` to a wire format, and what arrives to what vLLM's experts take."""

import dataclasses
from collections.abc import Callable

import torch
from vllm.model_executor.layers.fused_moe import utils as moe_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.utils import deep_gemm

from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import Quantized
from ep_comm.integrations.vllm._input_scale import Exchange, InputScale


@dataclasses.dataclass(frozen=True)
class Wire:
    """How one layer's activations travel."""

    format: str
    alignment: int = 1
    """The width of the rows that arrive is a multiple of this."""
    global_scale: Callable[[], torch.Tensor | None] = lambda: None
    """Read in each step, because vLLM reloads weights in place under its captured graphs."""
    tensor_scale: torch.Tensor | None = None
    """What the experts get as their scale, if none travels."""
    quantized_on_arrival: str | None = None
    """Why the receiver quantizes, if it does."""
    input_scale: InputScale | None = None

    def unpack(self, arrived: Quantized, config: FusedMoEQuantConfig) -> tuple[torch.Tensor, torch.Tensor | None]:
        values, scales = arrived.values, arrived.scales
        if self.quantized_on_arrival and len(values):
            return moe_utils.moe_kernel_quantize_input(
                values, config.a1_scale, config.quant_dtype, config.per_act_token_quant, config.block_shape
            )
        if scales is None:
            return values, self.tensor_scale
        # Swizzled scales are flat, and vLLM's own paths hand them over as bytes.
        return values, scales.view(torch.uint8) if scales.dim() == 1 else scales


UNQUANTIZED = Wire("none")


def choose_wire(config: FusedMoEQuantConfig, exchange: Exchange, make_input_scale: Callable[[], InputScale]) -> Wire:
    """For experts that want quantized rows. Collective where the checkpoint holds activation scales."""
    dtype = config.quant_dtype
    # The string "fp8" marks MXFP4 kernels that apply the static scale themselves.
    if dtype is None or dtype == "fp8":
        return Wire("none", tensor_scale=config.a1_scale)
    if dtype in (torch.float8_e4m3fn, torch.int8):
        return _choose_8_bit_wire(config, exchange)
    # The flag defaults to True for every dtype, but only these two have a swizzled layout.
    layout = "_swizzled" if config.is_scale_swizzled else ""
    if dtype == "mxfp8" and config.block_shape in (None, [1, 32]) and not config.per_act_token_quant:
        return Wire(f"mxfp8{layout}", alignment=config.mx_alignment or 32)
    if dtype == "nvfp4":
        scale = make_input_scale()
        return Wire(f"nvfp4{layout}", global_scale=scale.for_step, input_scale=scale)
    raise ArgumentError(
        f"ep_comm has no wire format for vLLM activations with quant_dtype={dtype!r}, "
        f"block_shape={config.block_shape} and per_act_token_quant={config.per_act_token_quant}, "
        "unless the experts quantize them"
    )


def _choose_8_bit_wire(config: FusedMoEQuantConfig, exchange: Exchange) -> Wire:
    element = "int8" if config.quant_dtype == torch.int8 else "fp8"
    scale, block = config.a1_scale, config.block_shape
    if block is not None:
        if element == "fp8" and block[1] == 128:
            return Wire("fp8_block_ue8m0" if deep_gemm.is_deep_gemm_e8m0_used() else "fp8_block")
        return Wire("none", quantized_on_arrival=f"{element} in blocks of {block[1]} is not a wire format")
    # vLLM lets a static scale override the per-token flag for fp8, but not for int8.
    if config.per_act_token_quant and (scale is None or element == "int8"):
        return Wire(f"{element}_token")
    if scale is None:
        return Wire("none", quantized_on_arrival="one dynamic scale must cover the rows of all senders")
    if element == "int8":
        return Wire("none", quantized_on_arrival="per-tensor int8 is not a wire format")
    # Experts derive constants from this scale when they are built, so it is too late to change it.
    scales = exchange(scale.flatten().tolist())
    if any(len(theirs) != 1 or theirs != scales[0] for theirs in scales):
        return Wire("none", quantized_on_arrival="the ranks' static scales differ")
    return Wire("fp8_tensor", global_scale=scale.reciprocal, tensor_scale=scale)
