"""vLLM's own MoE layers, routers, kernels and prepare-finalizes in a worker on the CPU. Imported on the ranks only.

What needs a GPU is replaced: the experts' GEMMs, two quantizing kernels and NCCL's uneven collectives.
"""

import contextlib
import importlib
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from vllm import config, forward_context
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe import all2all_utils, moe_output, prepare_finalize, utils
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reducers
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.v1.worker.worker_base import WorkerBase

from ep_comm.diff.recorder import record_if_the_environment_asks
from ep_comm.integrations import deep_ep, recording
from tests.diff import cpu_graphs, libraries, runs
from tests.integrations import vllm_harness as harness
from tests.integrations.vllm_server.models import EXPERTS, INTERMEDIATE, LAYERS, TOP_K

CAPACITY = 16
QUANTIZATIONS = {
    "bf16": lambda: harness.Quantization.make(),
    "fp8": lambda: harness.Quantization.make(harness.FP8, block_shape=[128, 128]),
    "mxfp8": lambda: harness.Quantization.make("mxfp8", block_shape=[1, 32], is_scale_swizzled=True),
}


def _gathered(communicator, tensors, dim=0, sizes=None):
    def gather(rows, everyones):
        for rank, part in zip(communicator.ranks, everyones.view(torch.uint8).split(sizes), strict=True):
            if rank == dist.get_rank():
                part.copy_(rows.contiguous().view(torch.uint8))
            dist.broadcast(part, rank, communicator.cpu_group)

    results = [rows.new_empty((sum(sizes), *rows.shape[1:])) for rows in tensors]
    list(map(cpu_graphs.opaque(gather), tensors, results))
    return results


def _scattered(communicator, rows, dim=0, sizes=None):
    total = rows.clone()
    cpu_graphs.opaque(dist.all_reduce)(total, group=communicator.cpu_group)
    return total.split(sizes)[communicator.rank_in_group]


def _expert(x, w1, w2):
    gate, up = (x @ w1.float().mT).chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up) @ w2.float().mT


class Experts(harness.ToyExperts):
    """Reads its scales as the quantization's config says that they lie, and leaves NaN in dead rows."""

    defers_its_sum = False

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, a1q_scale, **rest):
        if self.quant_config.quant_dtype == "mxfp8":  # A kernel reads whole tiles, also past a buffer's end.
            a1q_scale = runs.resized(a1q_scale, -(-len(hidden_states) // 128) * 4 * hidden_states.shape[1])
        x = harness.real_values(hidden_states.float(), a1q_scale, self.quant_config)
        slots = torch.arange(EXPERTS) if expert_map is None else expert_map.long()
        slots = torch.cat((slots, torch.tensor([-1])))[topk_ids.long()]
        routes = _expert(x, w1, w2)[slots, torch.arange(len(x))[:, None]].masked_fill(slots[:, :, None] < 0, 0)
        if self.defers_its_sum:
            return moe_output.route_major_moe_output(routes.bfloat16(), topk_weights, topk_ids, expert_map)
        output.copy_((routes * topk_weights.nan_to_num()[:, :, None]).sum(dim=1))


class PaddedExperts(Experts):
    """As Humming's, they take DeepEP V2's ids as they arrive: local ones, and garbage in dead rows."""

    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.PaddedStandard)

    def apply(self, topk_ids, expert_tokens_meta, **rest):
        if (first := expert_tokens_meta.rank_expert_offset) is not None:
            topk_ids = torch.where(topk_ids < 0, -1, topk_ids + first)
        super().apply(topk_ids=topk_ids, **rest)


class BatchedExperts(Experts):
    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.BatchedExperts)
    reducer = reducers.TopKWeightAndReduceDelegate()

    def moe_problem_size(self, a1, w1, w2, topk_ids):
        return len(a1), a1.shape[1], w1.shape[1], a1.shape[2], TOP_K

    def workspace_shapes(self, M, N, K, topk, global_num_experts, local_num_experts, *_):
        return (0,), (0,), (local_num_experts, M, K)

    def apply(self, output, hidden_states, w1, w2, a1q_scale, expert_tokens_meta, **rest):
        x = hidden_states.float() * (1 if a1q_scale is None else a1q_scale.repeat_interleave(128, dim=2))
        is_dead = torch.arange(x.shape[1]) >= expert_tokens_meta.expert_num_tokens[: len(x), None]
        output.copy_(_expert(x, w1, w2).masked_fill(is_dead[:, :, None], torch.nan))


class MonolithicExperts(mk.FusedMoEExpertsMonolithic):
    expects_unquantized_inputs = False
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(harness._unasked)
    _supports_activation = _supports_parallel_config = _supports_routing_method = staticmethod(harness._unasked)
    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.Standard)
    routes_outside = False

    def supports_precomputed_routing(self):
        return self.routes_outside

    def apply(self, hidden_states, w1, w2, router_logits, a1q_scale, **_):
        weights, ids = _route(hidden_states, router_logits, TOP_K, True)
        return self.apply_precomputed_routing(hidden_states, w1, w2, weights, ids, a1q_scale=a1q_scale)

    def apply_precomputed_routing(self, hidden_states, w1, w2, topk_weights, topk_ids, a1q_scale, **_):
        output = torch.empty(hidden_states.shape, dtype=torch.bfloat16)
        Experts.apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, self.expert_map, a1q_scale)
        return output

    defers_its_sum = False


def _route(hidden_states, gating_output, topk, renormalize):
    weights, ids = gating_output.float().softmax(dim=1).topk(topk)
    return weights / weights.sum(dim=1, keepdim=True), ids.int()


def _deep_ep_kind(module, name):
    return getattr(importlib.import_module(f"{prepare_finalize.__name__}.{module}"), name)


class Worker(WorkerBase):
    """`transport` is one of vLLM's prepare-finalizes. By default, vLLM chooses."""

    def __init__(self, settings, model, quantization, transport, kind, traits):
        super().__init__(settings, 0, dist.get_rank(), "")
        self._model, self._quantization, self._transport = model, QUANTIZATIONS[quantization](), transport
        self._kind, self._traits, self._graphs = kind, traits, {}

    def load_model(self):
        tensors, hidden, self.layers = self._model._tensors(), self._model.hidden, []
        for number in range(LAYERS):
            prefix = f"model.layers.{number}.mlp"
            options = {"params_dtype": torch.bfloat16, "prefix": f"{prefix}.experts", "custom_routing_function": _route}
            runner = FusedMoEFactory(EXPERTS, TOP_K, hidden, INTERMEDIATE, reduce_results=False, **options)
            own = {
                name.removeprefix(f"{prefix}.experts."): t
                for name, t in tensors.items()
                if f"{prefix}.experts." in name
            }
            list(runner.load_weights(own.items()))
            self._give_a_kernel(runner)
            self.layers.append((runner, tensors[f"{prefix}.gate.weight"]))

    def _give_a_kernel(self, runner):
        moe, method, rank, size = (
            runner.moe_config,
            runner.routed_experts.quant_method,
            dist.get_rank(),
            dist.get_world_size(),
        )
        sizes = {"max_num_tokens": CAPACITY, "num_dispatchers": size} if self._kind is BatchedExperts else {}
        experts = self._kind(moe, self._quantization, **sizes)
        vars(experts).update(self._traits, expert_map=runner.expert_map)
        first, is_fp8 = rank * moe.num_local_experts, self._quantization.is_block_quantized
        if self._transport in ("high_throughput", "low_latency"):
            self.buffer = getattr(self, "buffer", None) or deep_ep.Buffer(dist.group.WORLD, 1 << 30, 0, True)
        match self._transport:
            case None:
                options = {"allow_new_interface": True, "use_monolithic": self._kind is MonolithicExperts}
                between = all2all_utils.maybe_make_prepare_finalize(moe, self._quantization, **options)
            case "high_throughput":
                between = _deep_ep_kind("deepep_ht", "DeepEPHTPrepareAndFinalize")(self.buffer, size, size, first)
            case "low_latency":
                kind = _deep_ep_kind("deepep_ll", "DeepEPLLPrepareAndFinalize")
                kind.SUPPORTED_HIDDEN_SIZES = [self._model.hidden]
                between = kind(libraries.InKernels(self.buffer), CAPACITY, size, use_fp8_dispatch=is_fp8)
            case "v2" | "v2_expand":
                buffer, kind = (
                    libraries.ElasticBuffer(dist.group.WORLD),
                    _deep_ep_kind("deepep_v2", "DeepEPV2PrepareAndFinalize"),
                )
                options = {"do_expand": True, "expert_alignment": 4} if "expand" in self._transport else {}
                between = kind(buffer, size, size, first, EXPERTS, TOP_K, is_fp8, **options)
                between.defer_globalize = True
            case "flashinfer":
                kind = _deep_ep_kind("flashinfer_nvlink_one_sided", "FlashInferNVLinkOneSidedPrepareAndFinalize")
                between, exchange = kind.__new__(kind), libraries.OneSidedAlltoAll(dist.group.WORLD, EXPERTS)
                exchange.get_combine_input_buffer = lambda dtype: torch.empty(0)
                between.all2all_manager = mock.Mock(get_communication=lambda: exchange)
            case "passthrough":
                moe.moe_parallel_config.all2all_backend = "passthrough"
                between = all2all_utils.maybe_make_prepare_finalize(moe, self._quantization)
        method.moe_quant_config, method.moe_kernel = self._quantization, mk.FusedMoEKernel(between, experts)

    def compile_or_warm_up_model(self, graph_tokens=None):
        self.step([3] * self.replicas, seed=None)
        if graph_tokens:
            inputs = self._inputs([graph_tokens] * self.replicas, None, graph_tokens)
            self._run([graph_tokens] * self.replicas, *inputs)
            graph, outputs = cpu_graphs.capture(lambda: self._run([graph_tokens] * self.replicas, *inputs))
            self._graphs[graph_tokens] = graph, inputs, outputs

    @property
    def replicas(self):
        return self.parallel_config.data_parallel_size

    def _inputs(self, counts, seed, room):
        """Padding is NaN, and so is all of a warm-up. Channels differ in size, so that their scales do."""
        replica = self.parallel_config.data_parallel_rank
        x = torch.full((LAYERS, room, self._model.hidden), torch.nan, dtype=torch.bfloat16)
        if seed is not None:
            generator, shape = torch.Generator().manual_seed(seed), (LAYERS, sum(counts), self._model.hidden)
            sizes = (0.5 * torch.randn(*shape[:2], shape[2] // 32, generator=generator)).exp().repeat_interleave(32, 2)
            x[:, : counts[replica]] = (torch.randn(shape, generator=generator) * sizes).split(counts, dim=1)[replica]
        return x, torch.arange(room) >= counts[replica]

    def _run(self, counts, x, is_padding):
        with harness.step(counts), torch.inference_mode():
            context = forward_context.get_forward_context()
            context.is_padding = is_padding
            if self.replicas == 1:
                context.dp_metadata = None
            context.no_compile_layers = self.vllm_config.compilation_config.static_forward_context
            # A stale buffer may be the layer's own input.
            pairs = zip(self.layers, x.clone(), strict=True)
            return [runner._forward_impl(rows, rows @ gate.T, None) for (runner, gate), rows in pairs]

    def step(self, counts, seed):
        """In a graph if one has room, as vLLM does it."""
        room = next((size for size in self._graphs if size >= max(counts)), None)
        if room is None:
            return self._run(counts, *self._inputs(counts, seed, counts[self.parallel_config.data_parallel_rank]))
        graph, inputs, outputs = self._graphs[room]
        for tensor, new in zip(inputs, self._inputs(counts, seed, room), strict=True):
            tensor.copy_(new)
        graph.replay()
        return [y[: counts[self.parallel_config.data_parallel_rank]].clone() for y in outputs]


@contextlib.contextmanager
def worker(folder, model, dp, tp=1, expert_parallel=True, quantization="bf16", transport=None, kind=Experts, **traits):
    """Recorded into `folder`, if there is one, from the variable and the entry point alone."""

    def quantize_blocks(x, block, **_):
        return harness.quantize_fp8(x, group=GroupShape(1, block))

    with contextlib.ExitStack() as stack:
        stack.enter_context(cpu_graphs.installed())
        if folder is not None:
            os.environ["EP_COMM_RECORD"] = str(folder)
            record_if_the_environment_asks()
            recording.register_vllm()
        for owner, name, replacement in (
            (CpuCommunicator, "all_gatherv", _gathered),
            (CpuCommunicator, "reduce_scatterv", _scattered),
            (utils, "per_token_group_quant_fp8", quantize_blocks),
            (utils, "block_scale_interleave", harness.reference_swizzle),
            (unquantized, "select_unquantized_moe_backend", lambda *_, **__: (UnquantizedMoeBackend.TRITON, kind)),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        sys.modules["deep_ep"] = mock.Mock(
            Buffer=deep_ep.Buffer, ElasticBuffer=object, EPHandle=object, EventOverlap=object, Config=object
        )
        stack.enter_context(harness.server(dp, tp, expert_parallel=expert_parallel))
        yield Worker(config.get_current_vllm_config(), model, quantization, transport, kind, traits)
