"""Stand-ins for DeepEP's `ElasticBuffer` and FlashInfer's all-to-all, which need GPUs, written from their interfaces.

Dead rows hold NaN and ids that look live, and a slot's rows come in any order.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from ep_comm.diff.recorder import muted
from tests.diff import cpu_graphs

_DONE = SimpleNamespace(event=None)


def gathered(rows):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, rows.view(torch.uint8) if rows.element_size() == 1 else rows)
    return torch.cat(parts).view(rows.dtype)


def _placed(rows, token):
    """A row for each of `token`, and garbage where that is -1."""
    if rows is None:
        return None
    everyones = gathered(rows.contiguous()).view(torch.uint8)
    return torch.cat((everyones, torch.full((1, everyones.shape[1]), 255, dtype=torch.uint8)))[token].view(rows.dtype)


def _sums(results, token, counts):
    total = torch.zeros(sum(counts), results.shape[1]).index_add(0, token[token >= 0], results[token >= 0].float())
    dist.all_reduce(total)
    return total.split(counts)[dist.get_rank()].bfloat16()


class InKernels:
    """A `Buffer` whose low-latency calls `cpu_graphs` can capture: they write into tensors of fixed addresses."""

    def __init__(self, buffer):
        self._buffer, self._handle = buffer, None

    def __getattr__(self, name):
        return getattr(self._buffer, name)

    def low_latency_dispatch(self, x, ids, capacity, experts, use_fp8, **_):
        shape = experts // dist.get_world_size(), capacity * dist.get_world_size(), x.shape[1]
        rows = [torch.zeros(shape, dtype=torch.float8_e4m3fn if use_fp8 else x.dtype)]
        rows += [torch.zeros(shape[0], shape[2] // 128, shape[1]).mT] * use_fp8
        counts = torch.zeros(shape[0], dtype=torch.int32)

        @muted()
        def receive():
            sent = self._buffer.low_latency_dispatch(x, ids, capacity, experts, use_fp8=use_fp8)
            got, arrived, self._handle = sent[:3]
            for ours, theirs in zip((*rows, counts), (*(got if use_fp8 else [got]), arrived), strict=True):
                ours.copy_(theirs)

        return tuple(rows) if use_fp8 else rows[0], counts, object(), None, cpu_graphs.opaque(receive)

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, out=None, **_):
        out = x.new_empty(len(topk_idx), x.shape[2]) if out is None else out

        @muted()
        def receive():
            self._buffer.low_latency_combine(x, topk_idx, topk_weights, self._handle, out=out)

        return out, None, cpu_graphs.opaque(receive)


class ElasticBuffer:
    def __init__(self, group, num_max_tokens_per_rank=64):
        self.group, self.num_max_tokens_per_rank = group, num_max_tokens_per_rank

    def dispatch(
        self,
        x,
        topk_idx=None,
        topk_weights=None,
        num_experts=None,
        expert_alignment=1,
        handle=None,
        do_expand=False,
        **_,
    ):
        slots, counts = num_experts // self.group.size(), gathered(torch.tensor([len(topk_idx)])).tolist()
        ids, weights = gathered(topk_idx) - self.group.rank() * slots, gathered(topk_weights)
        ids = ids.masked_fill((ids < 0) | (ids >= slots), -1)
        token, ends = [], []
        for slot in range(slots) if do_expand else ():
            token += [-1] * (-len(token) % expert_alignment) + (ids == slot).nonzero()[:, 0].flip(0).tolist()
            ends.append(len(token))
        token = token if do_expand else (ids >= 0).any(dim=1).nonzero()[:, 0].flip(0).tolist()
        handle = SimpleNamespace(counts=counts, expert_alignment=expert_alignment, token=torch.tensor([*token, -1, -1]))
        handle.psum_num_recv_tokens_per_expert = torch.tensor(ends, dtype=torch.int32)
        handle.psum_num_recv_tokens_per_scaleup_rank = torch.tensor([0, len(token)], dtype=torch.int32)
        token = handle.token
        rows = tuple(_placed(part, token) for part in x) if isinstance(x, tuple) else _placed(x, token)
        if not do_expand:
            return rows, ids[token].masked_fill(token[:, None] < 0, 0), weights[token], handle, _DONE
        slot = torch.searchsorted(torch.tensor(ends), torch.arange(len(token)), right=True)
        return rows, None, (weights[token] * (ids[token] == slot[:, None])).sum(dim=1), handle, _DONE

    def combine(self, x, handle, topk_weights=None, bias=None, **_):
        return _sums(x, handle.token, handle.counts) + (0 if bias is None else bias), None, _DONE


class OneSidedAlltoAll:
    def __init__(self, group, num_experts):
        self.bootstrap, self.params = SimpleNamespace(process_group=group), SimpleNamespace(num_experts=num_experts)

    def dispatch(self, hidden_states, topk_ids, topk_weights=None, *, hidden_states_scale=None, **_):
        count, self._counts = self.params.num_experts, gathered(torch.tensor([len(topk_ids)])).tolist()
        ids, weights = gathered(topk_ids).int(), gathered(topk_weights)
        is_ours = (ids // (count // dist.get_world_size()) == dist.get_rank()).any(dim=1)
        self._token = token = torch.arange(len(ids)).masked_fill(~is_ours, -1)
        rows = {
            "hidden_states": _placed(hidden_states, token),
            "hidden_states_scale": _placed(hidden_states_scale, token),
        }
        return SimpleNamespace(**rows, topk_ids=ids.masked_fill(~is_ours[:, None], count), topk_weights=weights)

    def combine(self, expert_output, *, output=None):
        y = _sums(expert_output.flatten(0, -2), self._token, self._counts)
        return y if output is None else output.copy_(y)
