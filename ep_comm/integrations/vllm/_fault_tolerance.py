"""`--enable-fault-tolerance`: what vLLM's mask calls leave undone.

They are local, and the next step may be a replay, which runs none of our Python. So the ranks recover at the end of
vLLM's `retry`, for which all that are left have just met. Its `scale_down` begins with a `retry`.
"""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from vllm.v1.executor.abstract import Executor

from ep_comm.integrations.deep_ep._masks import recover_buffers
from ep_comm.integrations.vllm import _contract, _settings
from ep_comm.integrations.vllm._log import log_once
from ep_comm.integrations.vllm._rebind import wrap


def recover_in_retry(worker: Any, parallel: Any, unwatched: Callable[[], AbstractContextManager[object]]) -> None:
    def retry(original: Any, request: Any) -> Any:
        result = original(request)
        with unwatched():
            recover_buffers()
        return result

    _contract.check_recovery_contract()
    wrap(worker.worker_sentinel, "retry", retry)
    _shorten_timeout(parallel.fault_tolerance_config.engine_recovery_timeout_sec)


def _shorten_timeout(patience_s: float) -> None:
    """An engine that has failed waits only so long for a recovery, which needs the ranks that still wait in a step."""
    longest_s = 0.8 * patience_s
    if (_settings.timeout_s() or patience_s) > longest_s:
        os.environ["EP_COMM_TIMEOUT_S"] = f"{longest_s:g}"
        log_once(logging.INFO, f"ep_comm waits {longest_s:g} s for a rank, which is 0.8 x engine_recovery_timeout_sec")


def zero_reused_blocks() -> None:
    """A faulted step leaves NaN in the KV cache. Attention may multiply a block's unused rows by 0, which keeps a NaN.

    vLLM can zero each block as it hands it out, if the workers and the scheduler are both told to.
    """
    wrap(Executor, "initialize_from_config", _tell_workers)


def _tell_workers(original: Any, executor: Any, kv_cache_configs: list[Any]) -> Any:
    if executor.vllm_config.parallel_config.enable_fault_tolerance:
        from vllm.v1.core.sched.scheduler import Scheduler

        _contract.check_recovery_contract()
        wrap(Scheduler, "__init__", _tell_scheduler)
        for config in kv_cache_configs:
            config.needs_kv_cache_zeroing = True
    return original(executor, kv_cache_configs)


def _tell_scheduler(
    original: Any, scheduler: Any, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any
) -> None:
    kv_cache_config.needs_kv_cache_zeroing |= vllm_config.parallel_config.enable_fault_tolerance
    original(scheduler, vllm_config, kv_cache_config, *args, **kwargs)
