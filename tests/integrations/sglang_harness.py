"""SGLang's own plugin hooks, MoE layers and dispatchers on the CPU. Imported on the ranks only.

What needs a GPU is replaced: the experts' GEMMs, a quantizing kernel and the buffers of DeepEP.
"""

import contextlib
import importlib
import os
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist

import ep_comm
from ep_comm.diff.recorder import record_if_the_environment_asks
from ep_comm.integrations import deep_ep, recording
from ep_comm.integrations.recording import _sglang
from tests.diff import cpu_graphs, libraries
from tests.integrations.vllm_server.models import EXPERTS, INTERMEDIATE, LAYERS, TOP_K

GAIN = 2.5


def _module(name):
    return importlib.import_module(f"sglang.srt.{name}")


def _expert(x, layer):
    gate, up = (x @ layer.w13_weight.float().mT).chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up) @ layer.w2_weight.float().mT


def _apply(method, layer, dispatch_output):
    """As SGLang's runners do, it applies the routed scaling factor only behind the standard dispatcher."""
    batch, kinds = dispatch_output, _module("layers.moe.token_dispatcher")
    x, scales = batch.hidden_states.float(), batch.hidden_states_scale
    x = x if scales is None else x * scales.repeat_interleave(128, dim=-1)
    if batch.format.is_deepep_ll():
        return kinds.DeepEPLLCombineInput(_expert(x, layer).bfloat16(), batch.topk_ids, batch.topk_weights)
    routing = getattr(batch, "topk_output", batch)
    ids, weights = routing.topk_ids, routing.topk_weights
    if ids is None:
        ids = torch.searchsorted(batch.psum_num_recv_tokens_per_expert, torch.arange(len(x)), right=True)[:, None]
        ids, weights = ids.masked_fill(ids == layer.num_local_experts, -1), weights[:, None]
    routes = _expert(x, layer)[ids.long(), torch.arange(len(x))[:, None]] * weights[:, :, None]
    y = routes.masked_fill(ids[:, :, None] < 0, 0).sum(dim=1)
    if batch.format.is_standard():
        return kinds.StandardCombineInput(batch.hidden_states.copy_(GAIN * y))
    if batch.format.is_deepep_v2():
        return kinds.DeepEPv2CombineInput(y.bfloat16(), None)
    return kinds.DeepEPNormalCombineInput(y.bfloat16(), ids, weights)


def _quantize(x, *_, **__):
    rows = ep_comm.quantize(x, "fp8_block")
    return rows.values, rows.scales


class Scheduler:
    """Stands where SGLang's does, which needs a GPU."""

    def __init__(self, model, graph_tokens):
        self._model, self._graph, self.layers, tensors = model, None, [], model._tensors()
        self._shares_tokens = _module("layers.moe.utils").get_moe_a2a_backend().is_none()
        kind = _module("layers.moe.ep_moe.layer").get_moe_impl_class(None)
        for number in range(LAYERS):
            sizes = {"hidden_size": model.hidden, "intermediate_size": INTERMEDIATE, "params_dtype": torch.bfloat16}
            layer = kind(num_experts=EXPERTS, top_k=TOP_K, layer_id=number, routed_scaling_factor=GAIN, **sizes)
            layer.deprecate_flag = True
            for expert in range(EXPERTS):
                for name, shard in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
                    matrix = tensors[f"model.layers.{number}.mlp.experts.{expert}.{name}_proj.weight"]
                    layer.weight_loader(
                        layer.w2_weight if shard == "w2" else layer.w13_weight, matrix, "weight", shard, expert
                    )
            self.layers.append((layer, tensors[f"model.layers.{number}.mlp.gate.weight"]))
        x = torch.zeros(LAYERS, graph_tokens or 1, model.hidden, dtype=torch.bfloat16)
        self._run(x, is_prefill=False)
        if graph_tokens:
            self._graph = cpu_graphs.capture(lambda: self._run(x, is_prefill=False))[0], x

    def run_event_loop(self): ...

    def _run(self, x, is_prefill):
        _module("layers.dp_attention").set_is_extend_in_batch(is_prefill)
        for (layer, gate), rows in zip(self.layers, x.clone(), strict=True):
            weights, ids = (logits := rows @ gate.T).float().softmax(dim=1).topk(TOP_K)
            with torch.inference_mode():
                layer(
                    rows,
                    _module("layers.moe.topk").StandardTopKOutput(weights / weights.sum(1, True), ids.int(), logits),
                )

    def step(self, tokens, seed, is_prefill):
        generator = torch.Generator().manual_seed(2 * seed + (0 if self._shares_tokens else dist.get_rank()))
        sizes = (0.5 * torch.randn(LAYERS, tokens, self._model.hidden // 32, generator=generator)).exp()
        x = (
            torch.randn(LAYERS, tokens, self._model.hidden, generator=generator) * sizes.repeat_interleave(32, 2)
        ).bfloat16()
        if is_prefill or self._graph is None:
            return self._run(x, is_prefill)
        self._graph[1].copy_(x)
        self._graph[0].replay()


@contextlib.contextmanager
def server(folder, **arguments):
    """Recorded into `folder`, from the variable and the entry point alone."""
    os.environ.update(EP_COMM_RECORD=str(folder), SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK="16")
    sys.modules["deep_ep"] = types.SimpleNamespace(
        Buffer=deep_ep.Buffer, Config=deep_ep.Config, ElasticBuffer=libraries.ElasticBuffer, __spec__=deep_ep.__spec__
    )
    context, state, rank = _module("runtime_context"), _module("distributed.parallel_state"), dist.get_rank()
    settings = _module("server_args").ServerArgs(model_path="dummy", device="cpu", tp_size=2, **arguments)
    context.publish(settings, role="test", ranks=context.SpawnRanks(world_rank=rank))
    _module("layers.moe.utils").initialize_moe_config()
    state.init_distributed_environment(2, rank, local_rank=0, backend="gloo")
    state.initialize_model_parallel(backend="gloo")
    v1, v2 = _module("layers.moe.token_dispatcher.deepep"), _module("layers.moe.token_dispatcher.deepep_v2")
    v1.DeepEPBuffer._state().buffer = libraries.InKernels(deep_ep.Buffer(dist.group.WORLD, 1 << 30, 0, True))
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in (
            (_module("layers.quantization.unquant").UnquantizedFusedMoEMethod, "apply", _apply),
            (_module("layers.moe.token_dispatcher.standard"), "get_device", lambda: "cpu"),
            (v1.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
            (v1, "sglang_per_token_group_quant_fp8", _quantize),
            (v2._DeepEPv2Impl, "_get_buffer", lambda _: libraries.ElasticBuffer(dist.group.WORLD)),
            (_sglang, "SCHEDULER", f"{__name__}.Scheduler"),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.enter_context(cpu_graphs.installed())
        record_if_the_environment_asks()
        recording.register_sglang()
        _module("plugins.hook_registry").HookRegistry.apply_hooks()
        yield
