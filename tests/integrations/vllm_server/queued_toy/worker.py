import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from vllm import distributed
from vllm.v1 import outputs

import ep_comm
from ep_comm.comm.observers import PROCESS_OBSERVERS
from tests.integrations.vllm_server.models import TOP_K
from tests.integrations.vllm_toy.worker import ToyWorker


class _Queued(outputs.AsyncModelRunnerOutput):
    def __init__(self, names, tokens):
        self._names, self._tokens = names, tokens

    def get_output(self):
        return outputs.ModelRunnerOutput(self._names, sampled_token_ids=[[self._tokens.result()]] * len(self._names))

    def get_kv_connector_output(self): ...


class QueuedWorker(ToyWorker):
    """A thread stands in for the stream. Every token is 1, or 0 after a fault."""

    def init_device(self):
        self.device, self._stream = torch.device("cpu"), ThreadPoolExecutor(1)
        distributed.init_distributed_environment(self.parallel_config.world_size, self.rank, "env://", 0, "gloo")
        distributed.initialize_model_parallel(1)
        config = ep_comm.Config(16, TOP_K, TOP_K, 8, torch.float32, float(os.environ["EP_COMM_TIMEOUT_S"]))
        self._comm = ep_comm.connect(config, transport=os.environ["EP_COMM_TRANSPORT"], device="cpu")
        # The check's plugin counts and stalls the replays of these.
        self.model_runner = SimpleNamespace(cudagraph_manager=SimpleNamespace(graphs={}))
        torch.cuda.CUDAGraph.replay = lambda graph: None

    def _layer(self):
        with contextlib.suppress(ep_comm.FaultError):
            batch = self._comm.prepare(torch.ones(1, 16), torch.arange(TOP_K)[None], torch.ones(1, TOP_K))
            return int(self._comm.finalize(batch.activations.values, batch).isfinite().all())
        return 0

    def _replay(self, tokens):
        distributed.get_dp_group().cpu_all_reduce_(torch.zeros(1))
        torch.cuda.CUDAGraph.replay(None)
        self._tokens = self._stream.submit(self._layer)

    def execute_model(self, scheduler_output):
        self._names = list(scheduler_output.num_scheduled_tokens)
        return self._replay([0]) if self._names else outputs.EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output):
        output = _Queued(self._names, self._tokens)
        return output if self.scheduler_config.async_scheduling else output.get_output()

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        self._tokens.result()
        # No observer hears of a replay. Otherwise the plugin could stall the stream, a step early.
        PROCESS_OBSERVERS.clear()
        return times
