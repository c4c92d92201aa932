import contextlib
import os

import numpy
import torch
import torch.distributed as dist
from vllm import distributed
from vllm.v1 import outputs
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

import ep_comm
from tests.integrations.vllm_server.models import TOP_K, VOCABULARY


class _Later(outputs.AsyncModelRunnerOutput):
    def __init__(self, output):
        self._output = output

    def get_output(self):
        return self._output

    def get_kv_connector_output(self): ...


class ToyWorker(WorkerBase):
    """The token after t is t + 1. A step acts as a graph replay does: a fault raises nothing, and gives token 0."""

    def init_device(self):
        self.device, self._last = torch.device("cpu"), {}
        distributed.init_distributed_environment(1, 0, self.distributed_init_method, local_rank=0, backend="gloo")
        config = ep_comm.Config(16, TOP_K, TOP_K, 8, torch.float32, float(os.environ["EP_COMM_TIMEOUT_S"]))
        self._comm = ep_comm.connect(config, transport=os.environ["EP_COMM_TRANSPORT"], device="cpu")

    def _replay(self, tokens):
        # vLLM's model runners agree on their batch sizes like this, with no timeout to speak of.
        dist.all_reduce(torch.zeros(1))
        x, ids = torch.tensor(tokens).float()[:, None].repeat(1, 16), torch.arange(TOP_K).repeat(len(tokens), 1)
        with contextlib.suppress(ep_comm.FaultError):
            batch = self._comm.prepare(x, ids, torch.full(ids.shape, 1 / TOP_K))
            shares = (batch.topk_weights * (batch.local_ids >= 0)).sum(dim=1, keepdim=True)
            y = self._comm.finalize((batch.activations.values + 1) * shares, batch)
            return (y[:, 0].nan_to_num().long() % VOCABULARY).tolist()
        return [0] * len(tokens)

    def execute_model(self, scheduler_output):
        self._last |= {request.req_id: request.prompt_token_ids[-1] for request in scheduler_output.scheduled_new_reqs}
        self._names = list(scheduler_output.num_scheduled_tokens)
        if not self._names:
            return outputs.EMPTY_MODEL_RUNNER_OUTPUT
        self._last |= zip(self._names, self._replay([self._last[name] for name in self._names]), strict=True)

    def sample_tokens(self, grammar_output):
        tokens, count = [[self._last[name]] for name in self._names], len(self._names)
        certain = outputs.LogprobsLists(numpy.array(tokens), numpy.zeros((count, 1)), numpy.ones(count, dtype=int))
        output = outputs.ModelRunnerOutput(self._names, sampled_token_ids=tokens, logprobs=certain)
        return _Later(output) if self.scheduler_config.async_scheduling else output

    def execute_dummy_batch(self):
        self._replay([0])

    def get_kv_cache_spec(self):
        return {}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        if "TOY_MOVES_ITS_OWN_TOKENS" not in os.environ:
            self._replay([0])
        return CompilationTimes(0, 0)

    def get_model(self):
        return torch.nn.Identity()

    def _nothing(self, *args, **kwargs): ...

    disable_extensible_kv_cache = load_model = initialize_from_config = reset_mm_cache = reset_encoder_cache = _nothing
