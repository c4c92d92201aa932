"""A small MoE layer made of vLLM's own parts, and vLLM's reference quantizers. Imported on the ranks only."""

import contextlib
import copy
import dataclasses
import logging.handlers

import torch
import torch.distributed as dist
from vllm import config, distributed, forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reducers
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe  # noqa: F401  Every kernel imports it.
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import mxfp8_utils, nvfp4_emulation_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.v1.executor import multiproc_executor  # noqa: F401
from vllm.v1.outputs import AsyncModelRunnerOutput  # noqa: F401
from vllm.v1.worker.worker_base import WorkerWrapperBase  # noqa: F401
from vllm.v1.worker.workspace import init_workspace_manager

from ep_comm.integrations.vllm import EpCommPrepareAndFinalize

FP8 = torch.float8_e4m3fn
Quantization = moe_config.FusedMoEQuantConfig


@dataclasses.dataclass(frozen=True)
class Shape:
    hidden: int = 160
    experts: int = 5
    top_k: int = 2
    intermediate: int = 128
    capacity: int = 72

    def tokens(self, count, seed):
        """Each token has weights of its own, by which `find_rows` knows it."""
        generator = torch.Generator().manual_seed(seed)
        sizes = 2.0 ** torch.randint(-3, 3, (count, 1), generator=generator)
        x = (torch.randn(count, self.hidden, generator=generator) * sizes).bfloat16()
        ids = torch.rand(count, self.experts, generator=generator).argsort(dim=1)[:, : self.top_k].int()
        return x, 0.25 + torch.rand(count, self.top_k, generator=generator), ids

    def layer_config(self, parallel=None, device="cpu"):
        """By default every process is one data-parallel rank."""
        rank, size = dist.get_rank(), dist.get_world_size()
        parallel = parallel or dataclasses.replace(
            moe_config.FusedMoEParallelConfig.make_no_parallel(),
            **dict(dp_size=size, ep_size=size, dp_rank=rank, ep_rank=rank, use_ep=True),
        )
        return moe_config.FusedMoEConfig(
            num_experts=self.experts,
            experts_per_token=self.top_k,
            hidden_dim=self.hidden,
            intermediate_size=self.intermediate,
            num_local_experts=determine_expert_map(parallel.ep_size, parallel.ep_rank, self.experts)[0],
            num_logical_experts=self.experts,
            activation=MoEActivation.SILU,
            device=device,
            routing_method=moe_config.RoutingMethodType.TopK,
            moe_parallel_config=parallel,
            in_dtype=torch.bfloat16,
            max_num_tokens=self.capacity,
        )


def toy_result(x, weights, ids):
    """Expert e returns (e + 1) x."""
    return (weights * (ids + 1)).masked_fill(ids < 0, 0).sum(dim=1, keepdim=True) * x.float()


def quantize_fp8(x, scale=None, group=GroupShape.PER_TENSOR, ue8m0=False):
    with config.set_current_vllm_config(_DEFAULTS):
        return QuantFP8(scale is not None, group, use_ue8m0=ue8m0, compile_native=False).forward_native(x, scale)


def reference_quantize(x, quantization, ue8m0=False):
    """Values as fp32 and row-major scales, from vLLM's plain-torch quantizers."""
    dtype, block = quantization.quant_dtype, quantization.block_shape
    if dtype is None:
        return x.float(), None
    if dtype == "nvfp4":
        values, scales = nvfp4_emulation_utils.ref_nvfp4_quant(x, quantization.a1_gscale[0], 16)
        return values, scales.to(FP8)
    if dtype == "mxfp8":
        x = torch.nn.functional.pad(x, (0, -x.shape[1] % (quantization.mx_alignment or 32)))
        values, scales = mxfp8_utils._mxfp8_e4m3_quantize_torch(x)
    elif dtype == torch.int8:
        # vLLM has this one only as a GPU kernel.
        scales = x.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-10) / 127
        values = (x.float() / scales).round()
    else:
        # One group per row divides by the scale, as vLLM's kernel does. The per-token twin multiplies by 1 / scale.
        group = GroupShape.PER_TENSOR if quantization.is_per_tensor else GroupShape(1, (block or x.shape)[1])
        values, scales = quantize_fp8(x, quantization.a1_scale, group, ue8m0)
    return values.float(), scales


def reference_swizzle(scales):
    """`swizzle_blockscale`, vLLM's function for NVFP4, is the same permutation but needs a GPU."""
    return mxfp8_utils.swizzle_mxfp8_scale(scales.view(torch.uint8), len(scales), 32 * scales.shape[1])


def widen(values):
    return (
        nvfp4_emulation_utils.break_fp4_bytes(values, torch.float32) if values.dtype == torch.uint8 else values.float()
    )


def real_values(values, scales, quantization):
    """Reads the scales as the config says that they lie, as a kernel would. Leaves NVFP4's global scale in."""
    dtype, (rows, width) = quantization.quant_dtype, values.shape
    if scales is None:
        return values
    block = {"nvfp4": 16, "mxfp8": 32}.get(dtype) or (quantization.block_shape or [1, width])[1]
    if dtype in ("nvfp4", "mxfp8"):
        if quantization.is_scale_swizzled:
            scales = nvfp4_emulation_utils.convert_swizzled_to_linear(scales, rows, width, block)[:, : width // block]
        scales = scales.view(FP8).float() if dtype == "nvfp4" else torch.exp2(scales.float() - 127)
    return values * (scales.repeat_interleave(block, dim=1)[:, :width] if scales.dim() == 2 else scales)


def _unasked(*args):
    raise AssertionError("only vLLM's choice of a kernel asks this")


class ToyExperts(mk.FusedMoEExpertsModular):
    """Computes `toy_result` as carelessly as a kernel behind an all-gather may: it reads every row and every pick."""

    expects_unquantized_inputs = False
    reducer = reducers.TopKWeightAndReduceNoOP()
    received = None
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_unasked)
    _supports_activation = _supports_parallel_config = staticmethod(_unasked)

    @staticmethod
    def activation_format():
        return mk.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self):
        return self.reducer

    def output_hidden_dim(self, hidden_dim):
        return self.moe_config.hidden_dim_unpadded

    def workspace_shapes(self, M, N, K, topk, *args):
        width = self.moe_config.hidden_dim_unpadded
        return (0,), (0,), (M, width) if self.reducer == ToyExperts.reducer else (M, topk, width)

    def slots(self, topk_ids, expert_map):
        return expert_map[topk_ids]

    def apply(self, output, hidden_states, w1, topk_weights, topk_ids, expert_map, a1q_scale, **rest):
        assert 0 <= topk_ids.min() and topk_ids.max() < len(expert_map), topk_ids
        self.received = [part if part is None else part.clone() for part in (hidden_states, a1q_scale, topk_weights)]
        x = real_values(widen(hidden_states), a1q_scale, self.quant_config)[:, : output.shape[-1]]
        assert x.isfinite().all()
        gains = w1.flatten() if self.g1_alphas is None else w1.flatten() * self.g1_alphas
        gains = torch.cat((gains, torch.zeros(1)))[self.slots(topk_ids, expert_map)]
        if output.dim() == 3:
            output.copy_(gains[:, :, None] * x[:, None])
        else:
            gains = gains if rest["apply_router_weight_on_input"] else gains * topk_weights
            output.copy_(gains.sum(dim=1, keepdim=True) * x)


class Layer:
    """vLLM's `FusedMoEKernel` around toy experts. `between` is a transport or a prepare-finalize."""

    def __init__(self, between, quantization=None, shape=Shape(), moe=None, expert_map=None, kind=ToyExperts, **traits):
        self.shape, moe = shape, moe or shape.layer_config()
        if isinstance(between, str):
            between = EpCommPrepareAndFinalize(between, dist.group.WORLD, timeout_s=60)
        self.adapter, self.experts = between, kind(moe, quantization or Quantization.make())
        vars(self.experts).update(traits)
        self.kernel = mk.FusedMoEKernel(between, self.experts)
        default_map = determine_expert_map(moe.ep_size, moe.ep_rank, shape.experts)[1]
        self.expert_map = default_map if expert_map is None else torch.tensor(expert_map, dtype=torch.int32)
        held = sorted((slot, expert) for expert, slot in enumerate(self.expert_map.tolist()) if slot >= 0)
        self.gains = torch.tensor([expert + 1.0 for _, expert in held]).view(-1, 1, 1)

    def __call__(self, x, weights, ids, on_input=False, **options):
        arguments = (weights, ids, MoEActivation.SILU, self.shape.experts, self.expert_map, on_input)
        return self.kernel.apply(x, self.gains, self.gains, *arguments, **options)


def find_rows(received_weights, weights):
    """For each received row, its index among the tokens with `weights`, or -1."""
    matches = (received_weights[:, None] == weights[None]).any(dim=2)
    return torch.where(matches.any(dim=1), matches.int().argmax(dim=1), -1)


def assert_near(actual, expected):
    """bf16 rounds a partial sum and then the total, by at most 2^-8 each. The toy's terms share their sign."""
    torch.testing.assert_close(actual.float(), expected, rtol=2**-7, atol=0)


def step(counts, sp_size=None):
    """The forward context of a step in which the data-parallel ranks hold `counts` tokens."""
    metadata = forward_context.DPMetadata(torch.tensor(counts))
    stack = contextlib.ExitStack()
    context = forward_context.ForwardContext({}, {}, {}, dp_metadata=metadata)
    stack.enter_context(forward_context.override_forward_context(context))
    if sp_size:
        stack.enter_context(metadata.sp_local_sizes(sp_size))
    return stack


def settings(**parallel):
    made = copy.copy(_DEFAULTS)
    made.parallel_config = config.ParallelConfig(**parallel)
    return made


@contextlib.contextmanager
def server(dp, tp=1, sp=1, pcp=1, expert_parallel=True):
    """vLLM's own process groups. Yields the settings of its MoE layers."""
    made = settings(
        data_parallel_size=dp,
        data_parallel_rank=dist.get_rank() // (tp * pcp),
        tensor_parallel_size=tp,
        prefill_context_parallel_size=pcp,
        enable_expert_parallel=expert_parallel,
    )
    with config.set_current_vllm_config(made):
        distributed.init_distributed_environment(tp * pcp, dist.get_rank() % (tp * pcp), local_rank=0, backend="gloo")
        distributed.initialize_model_parallel(tp, prefill_context_model_parallel_size=pcp)
        yield moe_config.FusedMoEParallelConfig.make(tp, pcp, dp, sp, made.parallel_config)


def ask_vllm(moe, **options):
    """The prepare-finalize that vLLM picks for a layer."""
    return all2all_utils.maybe_make_prepare_finalize(moe, Quantization.make(), allow_new_interface=True, **options)


def log_lines(name="vllm.ep_comm"):
    """Returns a function that gives what the logger `name` has put into vLLM's log since."""
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("vllm.ep_comm")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return lambda: [record.getMessage() for record in handler.buffer if record.name == name]


if not torch.cuda.is_available():
    _DEFAULTS = config.VllmConfig()
    init_workspace_manager(torch.device("cpu"))
