"""Real vLLM models, built and loaded by vLLM with `--moe-backend ep_comm`, and their MoE blocks in fp32.

Imported on the ranks only.
"""

import contextlib
import functools
import gc
import importlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn import functional
from vllm import ModelRegistry, config, distributed, forward_context
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.cpu import shm  # noqa: F401  It stands in for the streams and caches of a GPU.
from vllm.v1.worker.worker_base import WorkerBase

import ep_comm
from ep_comm.integrations.vllm import register
from tests.integrations.vllm_server.checkpoints import GptOss
from tests.integrations.vllm_server.reference import in_fp8

_MODULES = {"Qwen3MoeForCausalLM": "qwen3_moe", "GptOssForCausalLM": "gpt_oss"}


def saved(model, folder):
    folder /= f"{model.name}_{model.seed}"
    if dist.get_rank() == 0 and not folder.exists():
        model.save(folder)
    dist.barrier()
    return folder


def use_triton_experts():
    """What a GPU gets, under the interpreter."""
    method = importlib.import_module("ep_comm.integrations.vllm._whole.method")
    method.Experts = functools.partial(ep_comm.Experts, backend="triton")


class Served:
    def __init__(self, model, folder, dp=1, tp=1, ep=False, **flags):
        self.model, self.folder, self.dp = model, folder, dp
        self.real = {name: tensor.float() for name, tensor in model.tensors()[1].items()}
        (name,) = model.config()["architectures"]
        # Given the class, vLLM starts no process to look at it.
        ModelRegistry.register_model(
            name, getattr(importlib.import_module(f"vllm.model_executor.models.{_MODULES[name]}"), name)
        )
        register()
        gc.freeze()  # or vLLM spends a second on collections in each load
        flags = {"moe_backend": "ep_comm", "max_num_batched_tokens": 32, "max_num_seqs": 2, "max_model_len": 32} | flags
        sizes = {"data_parallel_size": dp, "tensor_parallel_size": tp, "enable_expert_parallel": ep}
        arguments = EngineArgs(
            str(saved(model, folder)), skip_tokenizer_init=True, enforce_eager=True, **sizes, **flags
        )
        self.config = arguments.create_engine_config()
        parallel, self.replica = self.config.parallel_config, dist.get_rank() // tp
        parallel.data_parallel_rank = parallel.data_parallel_index = self.replica
        self.config.compilation_config.custom_ops = ["none"]
        WorkerBase(self.config, 0, dist.get_rank() % tp, "")
        with self.as_current(), mock.patch.object(AutoAWQConfig, "get_min_capability", lambda: -1):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(tp, dist.get_rank() % tp, local_rank=0, backend="gloo")
                distributed.initialize_model_parallel(tp)
            self.vllm = get_model(vllm_config=self.config)

    def as_current(self):
        return config.set_current_vllm_config(self.config)

    def block(self, layer=0):
        return self.vllm.model.layers[layer].mlp

    def tokens(self, count):
        generator = torch.Generator().manual_seed(self.replica)
        return torch.randn(count, self.model.hidden, generator=generator).bfloat16()

    def step(self, counts):
        """`counts` are the tokens of each replica."""
        across = torch.tensor(counts, dtype=torch.int32) if self.dp > 1 else None
        own = counts[self.replica]
        return forward_context.set_forward_context(None, self.config, num_tokens=own, num_tokens_across_dp=across)

    def error(self, counts=(9, 4), layer=0, fp8_cores=False):
        x = self.tokens(counts[self.replica])
        with self.step(counts), torch.inference_mode():
            y = self.block(layer)(x.clone())
        return distance(y, self.expected(x, layer, fp8_cores))

    def expected(self, x, layer=0, fp8_cores=False):
        """Rows travel in the checkpoint's kind of fp8. On fp8 tensor cores, the intermediate goes to bf16, then fp8."""
        real = {name.partition(f"layers.{layer}.mlp.")[2]: tensor for name, tensor in self.real.items()}
        router = "router" if isinstance(self.model, GptOss) else "gate"
        bias = real.get(f"{router}.bias")
        logits = functional.linear(x, real[f"{router}.weight"].bfloat16(), None if bias is None else bias.bfloat16())
        logits, ids = logits.float().topk(self.model.top_k)
        rows, total = in_fp8(x.float(), self.model.rounds_rows), torch.zeros(x.shape)
        between = 128 if fp8_cores and self.model.rounds_rows is not None else None
        for expert in range(self.model.experts):
            share = (logits.softmax(dim=1) * (ids == expert)).sum(dim=1, keepdim=True)
            is_gpt_oss = router == "router"
            total += share * (
                _gpt_oss(real, expert, rows) if is_gpt_oss else _mlp(real, f"experts.{expert}", rows, between)
            )
        if self.model.shared:
            total += (x.float() @ real["shared_expert_gate.weight"].T).sigmoid() * _mlp(
                real, "shared_expert", x.float()
            )
        return total


def _mlp(real, stem, x, between=None):
    gate, up, down = (real[f"{stem}.{role}_proj.weight"] for role in ("gate", "up", "down"))
    hidden = functional.silu(x @ gate.T) * (x @ up.T)
    return (hidden if between is None else in_fp8(hidden.bfloat16().float(), between)) @ down.T


def _gpt_oss(real, expert, x):
    both = x @ real["experts.gate_up_proj"][expert] + real["experts.gate_up_proj_bias"][expert]
    gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
    return hidden @ real["experts.down_proj"][expert] + real["experts.down_proj_bias"][expert]


def distance(actual, expected):
    """The largest relative error of a row."""
    assert actual.shape == expected.shape
    return ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@contextlib.contextmanager
def building(served):
    """Yields a function that makes one more of vLLM's MoE layers, with four experts of 64 x 32."""

    def build(**options):
        name = f"extra.{len(served.config.compilation_config.static_forward_context)}.experts"
        return FusedMoEFactory(
            4, **{"top_k": 2} | options, hidden_size=64, intermediate_size=32, params_dtype=torch.bfloat16, prefix=name
        )

    # vLLM 0.35 makes experts without a gate only where it has kernels for them.
    gpu = mock.patch("vllm.model_executor.layers.fused_moe.config.current_platform")
    with served.as_current(), gpu, mock.patch.object(ExpertMapManager, "_init_aiter_shared_experts_topK_buffer"):
        yield build
