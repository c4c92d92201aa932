"""vLLM's CPU worker, with torch in place of the kernels that only its CPU wheel has."""

import torch
import triton
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker

from ep_kernels.runtime.launch import launch


def interpret(kernel, *args, grid, warmup, **keywords):
    """With ep_comm's interpreter, since its own kernels can't run under TRITON_INTERPRET."""
    if not warmup:
        grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | keywords) if callable(grid) else grid
        launch(kernel, grid, torch.device("cpu"), *args, **keywords)


def store(key, value, key_cache, value_cache, slots, *args, **kwargs):
    size, live = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache[slots[live] // size, :, slots[live] % size] = rows[live]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, s_aux, **_
):
    starts, heads = query_start_loc.tolist(), query.shape[1]
    for blocks, length, start, end in zip(block_table, seq_lens.tolist(), starts, starts[1:], strict=False):
        keys, values = (
            cache[blocks.long()]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .float()
            .repeat_interleave(heads // cache.shape[1], 0)
            for cache in (key_cache, value_cache)
        )
        back = torch.arange(length - end + start, length)[:, None] - torch.arange(length)
        scores = query[start:end].transpose(0, 1).float() @ keys.mT * scale
        scores.masked_fill_((back < 0) | ((back >= sliding_window) & (sliding_window > 0)), -torch.inf)
        sinks = torch.full((heads,), -torch.inf) if s_aux is None else s_aux.float()
        shares = torch.cat((scores, sinks[:, None, None].expand(-1, end - start, 1)), dim=2).softmax(dim=2)
        output[start:end] = (shares[..., :-1] @ values).transpose(0, 1)


def map_to_slots(topk_ids, expert_load_view, logical_to_physical_map, logical_replica_count, **_):
    ids = topk_ids.long()
    slots = logical_to_physical_map[ids, torch.arange(len(ids))[:, None] % logical_replica_count[ids]]
    expert_load_view += slots.flatten().bincount(minlength=len(expert_load_view))
    return slots.to(topk_ids.dtype)


class InterpretedWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        triton.JITFunction.run = interpret
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        cpu_attn.ops.cpu_attn_reshape_and_cache, cpu_attn.ops.cpu_attention_with_kv_cache = store, attend
        base_router.eplb_map_to_physical_and_record, torch.Event.elapsed_time = map_to_slots, lambda *_: 0
        AutoAWQConfig.get_min_capability = lambda: -1
        cpu_attn.CPUAttentionBackend.supports_batch_invariance = lambda: True  # `attend` takes one request at a time
        super().__init__(*args, **kwargs)
