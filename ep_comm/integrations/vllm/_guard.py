"""Keeps the tokens of a faulted step from reaching a client.

A graph replay runs none of our Python, and a fault only turns its output into NaN. But the fault is recorded in host
memory before that output exists. So once vLLM has waited for a step's tokens, a look at the record tells whether they
can be trusted, and an exception there ends the engine like any error of a worker. With fault tolerance, the engine
waits for a recovery instead.
"""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import torch
from vllm import envs
from vllm.v1.executor.abstract import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ep_comm.comm.observers import PROCESS_OBSERVERS
from ep_comm.data.errors import ArgumentError, FaultError
from ep_comm.integrations.vllm._bypass import connect_whole_layers, is_asked_to_move_tokens, refuse_bypass
from ep_comm.integrations.vllm._fault_tolerance import recover_in_retry, zero_reused_blocks
from ep_comm.integrations.vllm._input_scale import follow_refills
from ep_comm.integrations.vllm._log import log, log_once
from ep_comm.integrations.vllm._rebind import wrap
from ep_comm.integrations.vllm._settings import BACKEND
from ep_comm.integrations.vllm._shared_experts import refuse_partial_shared_experts
from ep_comm.integrations.vllm._sleep import Sleep

_REPLIES_WITH_TOKENS = ("execute_model", "sample_tokens")
_PATROL_S = 0.5
# Time for the engine to fail by itself, with its own diagnostics.
_GRACE_S = 10.0


class _Watch:
    """Learns of every communicator of the process, be it the adapter's or the DeepEP layer's, from its first step."""

    reads_tensors = False

    def __init__(self) -> None:
        self._communicators: set[Any] = set()
        self._logged = self._named = self.has_seen_a_step = self.tolerates_faults = False
        self._patrolling = threading.Lock()

    def prepared(self, comm: Any, *_: Any) -> None:
        self._communicators.add(comm)
        self.has_seen_a_step = True

    def serving(self, *_: Any) -> None: ...

    def finalizing(self, *_: Any) -> None: ...

    def finalized(self, *_: Any) -> None: ...

    def check(self) -> None:
        # A copy, because vLLM's output thread runs this beside the steps.
        for comm in self._communicators.copy():
            try:
                comm.check(wait=False)
            except FaultError as fault:
                # The patrol may come while the step's thread still looks for the rank at fault.
                if not self._logged or (fault.rank is not None and not self._named):
                    self._logged, self._named = True, fault.rank is not None
                    lead = "ep_comm fails the step: " if self.tolerates_faults else "ep_comm stops the engine: "
                    log(logging.ERROR, f"{lead}{fault}")
                raise
            except ArgumentError:  # It is closed, or asleep.
                if comm.is_closed:
                    self._communicators.discard(comm)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a communicator's fresh start, which the patrol would take for a fault."""
        with self._patrolling:
            yield
            self._logged = False

    def patrol(self, may_exit: bool) -> None:
        """A worker may never reach its next check: vLLM's own collectives wait for the stalled rank too."""
        try:
            while True:
                time.sleep(_PATROL_S)
                # With fault tolerance the worker must live. The look still ends a replay that waits in NCCL.
                with self._patrolling, contextlib.suppress(*[FaultError] * self.tolerates_faults):
                    self.check()
        except FaultError:
            if may_exit:
                time.sleep(_GRACE_S)
                log_once(logging.ERROR, f"ep_comm ends this worker, which still runs {_GRACE_S:g} s after the fault")
                os._exit(1)


_WATCH = _Watch()


class _CheckedLater(AsyncModelRunnerOutput):
    """With async scheduling, a worker returns before its tokens exist."""

    def __init__(self, output: Any, wait: Callable[[], object] = lambda: None) -> None:
        self._output, self._wait = output, wait

    def get_output(self) -> Any:
        self._wait()
        output = self._output.get_output() if isinstance(self._output, AsyncModelRunnerOutput) else self._output
        _WATCH.check()
        return output

    def get_kv_connector_output(self) -> Any:
        if isinstance(self._output, AsyncModelRunnerOutput):
            return self._output.get_kv_connector_output()
        return getattr(self._output, "kv_connector_output", None)


class _OutputRankOnly:
    """Stands in for a KV connector's aggregator, which is what makes the engine wait for every worker's reply."""

    def aggregate(self, outputs: list[Any], output_rank: int) -> Any:
        return outputs[output_rank]


def settle_timeout(chosen_s: float | None) -> float:
    """A wait must end before vLLM gives up on the worker, or nothing names the late rank."""
    patience_s = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
    if chosen_s is None:
        chosen_s = 0.8 * patience_s
        # The DeepEP layer reads it there.
        os.environ["EP_COMM_TIMEOUT_S"] = f"{chosen_s:g}"
    elif chosen_s >= patience_s:
        log_once(
            logging.WARNING,
            f"EP_COMM_TIMEOUT_S is {chosen_s:g}, but vLLM gives up on a worker after {patience_s} s, before ep_comm "
            "can name a late rank; raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS too",
        )
    return chosen_s


def install_guard() -> None:
    if _WATCH not in PROCESS_OBSERVERS:
        PROCESS_OBSERVERS.append(_WATCH)
    wrap(WorkerWrapperBase, "init_device", _guard_worker)
    wrap(MultiprocExecutor, "collective_rpc", _hear_every_worker)
    zero_reused_blocks()


def _hear_every_worker(original: Any, executor: Any, method: Any, *args: Any, **options: Any) -> Any:
    """One worker of a replica returns the tokens, but the NaN in them may come from a fault that only another saw."""
    if method in _REPLIES_WITH_TOKENS and options.get("unique_reply_rank") is not None:
        options["kv_output_aggregator"] = options.get("kv_output_aggregator") or _OutputRankOnly()
    return original(executor, method, *args, **options)


def _refuse_deaf_executor(config: Any) -> None:
    """`_hear_every_worker` reaches only the executors that derive from vLLM's `mp`, as its `ray` does."""
    if not issubclass(Executor.get_class(config), MultiprocExecutor):
        raise ArgumentError(
            f"ep_comm can't run several workers a replica under {config.parallel_config.distributed_executor_backend}: "
            "it takes a step's tokens from one worker, so those of a step that faulted on another would get out. "
            "Use --distributed-executor-backend mp or ray, or turn ep_comm off"
        )


def _guard_worker(original: Any, wrapper: Any) -> None:
    """Wraps the instance, so that any worker class is covered."""
    worker, parallel = wrapper.worker, wrapper.vllm_config.parallel_config
    launched_outside = parallel.distributed_executor_backend == "external_launcher"
    stage_size = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    workers = stage_size * parallel.pipeline_parallel_size
    # With tensor parallelism alone, the whole layer's workers take the same steps apart, and see the same faults.
    alone = not (parallel.enable_expert_parallel or parallel.pipeline_parallel_size > 1 or is_asked_to_move_tokens())
    if workers > 1 and not (alone and wrapper.vllm_config.kernel_config.moe_backend == BACKEND):
        _refuse_deaf_executor(wrapper.vllm_config)
    original(wrapper)
    _WATCH.tolerates_faults, sleep = parallel.enable_fault_tolerance, Sleep(worker, _WATCH.paused)
    if parallel.enable_fault_tolerance:
        recover_in_retry(worker, parallel, _WATCH.paused)
    # An earlier pipeline stage has no tokens to wait for, so its last reply to a step waits for its stream.
    early_stage = worker.rank < workers - stage_size
    last_reply = "execute_model" if wrapper.vllm_config.model_config.runner_type == "pooling" else "sample_tokens"
    for name in _REPLIES_WITH_TOKENS:
        after_stream = early_stage and name == last_reply and worker.device.type == "cuda"
        around = functools.partial(_execute, sleep) if name == "execute_model" else _checked
        wrap(worker, name, functools.partial(around, after_stream))
    # An idle replica may be the only one that waits for a stalled rank.
    wrap(worker, "execute_dummy_batch", functools.partial(_execute_dummy, sleep))
    wrap(worker, "compile_or_warm_up_model", functools.partial(_warm_up, wrapper))
    if launched_outside:
        wrap(type(parallel), "has_unfinished_dp", _checked_meanwhile)
    # Otherwise the process is the caller's own.
    may_exit = envs.VLLM_ENABLE_V1_MULTIPROCESSING and not launched_outside
    threading.Thread(target=_WATCH.patrol, args=(may_exit,), name="ep_comm patrol", daemon=True).start()


def _warm_up(wrapper: Any, warm_up: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The last thing before the server starts. By its end the model has run, even if it is eager."""
    refuse_partial_shared_experts(wrapper.worker, wrapper.vllm_config)
    connect_whole_layers(wrapper.worker, wrapper.vllm_config)
    times = _checked(False, warm_up, *args, **kwargs)
    refuse_bypass(wrapper.worker, wrapper.vllm_config, _WATCH.has_seen_a_step)
    return times


def _execute(sleep: Sleep, after_stream: bool, step: Any, /, scheduler_output: Any) -> Any:
    # With no tokens the model doesn't run, so the other replicas wouldn't join an agreement.
    if getattr(scheduler_output, "total_num_scheduled_tokens", 0):
        sleep.wake()
        follow_refills()
    return _checked(after_stream, step, scheduler_output)


def _execute_dummy(sleep: Sleep, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    sleep.wake()
    follow_refills()
    return _checked(False, step, *args, **kwargs)


def _checked(after_stream: bool, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        output = step(*args, **kwargs)
    finally:
        # Also after an error: vLLM turns a fault in a microbatch's thread into an error of its own.
        _WATCH.check()
    if after_stream:
        return _CheckedLater(output, torch.cuda.current_stream().record_event().synchronize)
    return _CheckedLater(output) if isinstance(output, AsyncModelRunnerOutput) else output


def _checked_meanwhile(meet: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Offline replicas meet while a step still runs. A stalled one never comes, and the patrol can't end this wait."""
    outcome: futures.Future[Any] = futures.Future()

    def attend() -> None:
        try:
            outcome.set_result(meet(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(error)

    # Not a pool's thread, which the program would wait for at its exit.
    threading.Thread(target=attend, name="ep_comm meeting", daemon=True).start()
    while True:
        ended = futures.wait([outcome], _PATROL_S).done
        # Also after an error: a replica that has left only breaks the connection.
        _WATCH.check()
        if ended:
            return outcome.result()
