"""vLLM's own DeepEP manager and fault sentinel on the CPU, around a toy layer."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import distributed
from vllm.distributed.device_communicators import all2all
from vllm.v1.worker.sentinel.gpu_worker_sentinel import WorkerSentinel

from tests.integrations.vllm_server.models import VOCABULARY
from tests.integrations.vllm_toy.worker import ToyWorker


class _TorchWithoutGpu:
    def __getattr__(self, name):
        return getattr(torch, name)

    def zeros(self, *shape, device, **options):
        return torch.zeros(*shape, **options)


class Layer:
    """Each rank has a copy of one expert, which adds 1. A token picks every copy. vLLM's groups must exist."""

    def __init__(self, worker):
        all2all.torch, torch.accelerator.synchronize = _TorchWithoutGpu(), lambda: None
        torch.cuda.Stream, torch.cuda.stream = mock.Mock, contextlib.nullcontext
        group = distributed.get_ep_group()
        self.manager = all2all.DeepEPLLAll2AllManager(group.cpu_group, tcp_store_group=group.cpu_group)
        group.device_communicator.all2all_manager = self.manager
        self._ranks = ranks = group.world_size
        sizes = {"num_ep_ranks": ranks, "num_global_experts": ranks, "num_local_experts": 1}
        self._buffer = self.manager.get_handle({"max_num_tokens_per_dp_rank": 8, "token_hidden_size": 128, **sizes})
        self._copies = list(range(ranks))

        eplb = mock.Mock(model_states={}, ft_reset_epoch=0)
        requests = SimpleNamespace(req_id_to_index={})
        worker.model_runner = SimpleNamespace(eplb_state=eplb, req_states=requests, eep_eplb_suppressed=False)
        vars(worker.parallel_config.eplb_config).update(num_redundant_experts=ranks - 1, rebalance=False)
        worker.worker_sentinel = WorkerSentinel(worker)
        worker.worker_sentinel._redistribute_experts = self._leave_out
        worker.handle_ft_command = worker.worker_sentinel.handle_command

    def _leave_out(self, dead):
        self._copies = [-1 if rank in dead else rank for rank in range(self._ranks)]

    def __call__(self, tokens):
        """As a replay, it never starts a recovery."""
        assert not self._buffer.channels.awaits_recovery
        x, ids = torch.tensor(tokens).float()[:, None].repeat(1, 128), torch.tensor([self._copies] * len(tokens))
        rows, _, handle, _, _ = self._buffer.low_latency_dispatch(x, ids, 8, self._ranks, use_fp8=False)
        weights = (ids >= 0) / (ids >= 0).sum(1, keepdim=True)
        y = self._buffer.low_latency_combine(rows + 1, ids, weights, handle)[0]
        return (y[:, 0].nan_to_num().round().long() % VOCABULARY).tolist()


class TolerantWorker(ToyWorker):
    def init_device(self):
        self.device, self._last = torch.device("cpu"), {}
        distributed.init_distributed_environment(1, 0, self.distributed_init_method, local_rank=0, backend="gloo")
        distributed.initialize_model_parallel(1)
        self._layer = Layer(self)

    def _replay(self, tokens):
        distributed.get_dp_group().cpu_all_reduce_(torch.zeros(1))
        return self._layer(tokens)

    def initialize_from_config(self, kv_cache_config):
        assert kv_cache_config.needs_kv_cache_zeroing
