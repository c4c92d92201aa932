"""The check's own vLLM plugin. It puts every rank on one GPU, counts what runs, and carries out orders.

An order is a file in the server's folder. Workers look for new ones before each step.
"""

import collections
import functools
import json
import math
import os
import signal
import threading
import time
from pathlib import Path

FOLDER_VARIABLE = "SERVER_CHECK_FOLDER"
STEPS_BEFORE_A_STALL = 6


def register():
    if FOLDER_VARIABLE not in os.environ:
        return
    from vllm.platforms.interface import Platform
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    physical_id, init_device = Platform.device_id_to_physical_device_id.__func__, WorkerWrapperBase.init_device
    Platform.device_id_to_physical_device_id = classmethod(lambda cls, device_id: physical_id(cls, 0))

    def init_on_the_first_gpu(self):
        worker, parallel = self.worker, self.vllm_config.parallel_config
        replica = parallel.data_parallel_index
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"replica{replica}-worker{worker.rank}"
        if worker.device_config.device_type == "cuda":
            # vLLM is about to add this to find its device.
            worker.local_rank = -parallel.get_local_gpu_index(0)
        init_device(self)
        _Agent(worker, replica).attach()

    WorkerWrapperBase.init_device = init_on_the_first_gpu


class _Agent:
    reads_tensors = False

    def __init__(self, worker, replica):
        self._worker, self._replica, self._folder = worker, replica, Path(os.environ[FOLDER_VARIABLE])
        self._counts, self._loads, self._obeyed = collections.Counter(), {}, set()
        self._stall, self._steps_left, self._main_thread = None, None, threading.current_thread()

    def attach(self):
        import torch
        from triton.compiler import CompiledKernel
        from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import BatchedDeepGemmExperts
        from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
        from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts

        from ep_comm.comm.observers import PROCESS_OBSERVERS

        PROCESS_OBSERVERS.append(self)
        for name in ("execute_model", "execute_dummy_batch"):
            setattr(self._worker, name, functools.partial(self._step, getattr(self._worker, name)))
        for experts in (DeepGemmExperts, BatchedDeepGemmExperts):
            experts.apply = self._counted("deep_gemm", experts.apply)
        # vLLM waits for the shared experts only if it has put them on its second stream.
        SharedExperts.wait = self._counted("second stream", SharedExperts.wait)
        load = CompiledKernel.__init__

        def counted_load(kernel, source, *args, **kwargs):
            self._counts["kernels"] += getattr(source, "fn", source).__module__.startswith("ep_kernels")
            load(kernel, source, *args, **kwargs)

        CompiledKernel.__init__ = counted_load
        replay = torch.cuda.CUDAGraph.replay

        def counted_replay(graph):
            self._counts["replays"] += 1
            kept = self._worker.model_runner.cudagraph_manager.graphs.items()
            self._counts["microbatched replays"] += any(graph is one and batch.num_ubatches > 1 for batch, one in kept)
            self._stall_if_due()
            replay(graph)

        torch.cuda.CUDAGraph.replay = counted_replay

    def _counted(self, name, function):
        def counted(*args, **kwargs):
            self._counts[name] += 1
            return function(*args, **kwargs)

        return counted

    def prepared(self, comm, step, _):
        self._loads[id(step.placement)] = step.placement.load
        self._counts[f"transport {comm.transport_name}"] = 1

    def finalizing(self, *_):
        self._counts["microbatched calls"] += threading.current_thread() is not self._main_thread
        self._stall_if_due()

    def finalized(self, *_): ...

    def _step(self, step, *scheduled):
        for path in sorted(set(self._folder.glob("*.order")) - self._obeyed):
            self._obeyed.add(path)
            order = json.loads(path.read_text())
            result = getattr(self, f"_{order.pop('name')}")(**order)
            write_json(path.with_suffix(f".replica{self._replica}-{self._worker.rank}.done"), result)
        if self._steps_left and scheduled and scheduled[0].total_num_scheduled_tokens:
            self._steps_left -= 1
            if not self._steps_left:
                (self._folder / "stall_now").touch()
        return step(*scheduled)

    def serving(self, comm, layer, experts):
        self._counts[f"experts {getattr(experts, 'backend', None)}"] = 1

    def _report(self):
        return self._counts | collections.Counter(
            moved=self._slots_that_eplb_changed(),
            picks=sum(int(load.sum()) for load in self._loads.values()),
        )

    def _slots_that_eplb_changed(self):
        eplb = getattr(getattr(self._worker, "model_runner", None), "eplb_state", None)
        changed = 0
        for state in eplb.model_states.values() if eplb else ():
            first = eplb.build_initial_global_physical_to_logical_map(
                state.model.num_routed_experts, state.model.num_redundant_experts
            )
            changed += sum(
                a != b for row in state.physical_to_logical_map.tolist() for a, b in zip(row, first, strict=True)
            )
        return changed

    def _reload(self):
        for holder in (self._worker, self._worker.model_runner):
            holder.load_config.load_format = "auto"
        self._worker.reload_weights()

    def _lose_an_expert(self):
        if self._replica == 1:
            for name, weights in self._worker.get_model().named_parameters():
                if name.endswith("w2_weight"):
                    weights.data[0].zero_()

    def _prepare_a_stall(self, replica, seconds):
        """The replica with a request counts the steps, so that the stall comes in the middle of its answer."""
        self._steps_left, self._stall = STEPS_BEFORE_A_STALL, seconds if replica == self._replica else None

    def _stall_if_due(self):
        if self._stall and (self._folder / "stall_now").exists():
            seconds, self._stall = self._stall, None
            if seconds == math.inf:
                os.killpg(0, signal.SIGKILL)  # this replica's own `vllm serve`
            time.sleep(seconds)


def write_json(path, value):
    """The file appears whole."""
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(value))
    unfinished.rename(path)
