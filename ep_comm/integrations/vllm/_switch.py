"""Teaches vLLM the name in `--moe-backend ep_comm`. Until a config uses that name, nothing more is imported.

`Platform.get_moe_backends` would also do, but vLLM's `auto` tries what is listed there, in servers that never asked.
"""

import importlib
import sys
from typing import Any

from ep_comm.integrations.vllm import _contract, _settings
from ep_comm.integrations.vllm._log import show_library_log
from ep_comm.integrations.vllm._rebind import wrap
from ep_comm.integrations.vllm._settings import BACKEND

_VALIDATORS = ("vllm.config.kernel", "vllm.config.speculative")
_EXECUTOR, _WORKER = "vllm.v1.executor.abstract", "vllm.v1.worker.worker_base"


def listen() -> None:
    """A process that makes a config validates the name. One that is sent a config has an executor or a worker."""
    for module in map(sys.modules.get, _VALIDATORS):
        if module is not None and hasattr(module, "validate_moe_backend"):
            wrap(module, "validate_moe_backend", _validate)
    if executors := sys.modules.get(_EXECUTOR):
        wrap(executors.Executor, "__init__", _start_executor)
    if workers := sys.modules.get(_WORKER):
        wrap(workers.WorkerBase, "__init__", _start_worker)


def start_guard() -> float:
    """Whichever way ep_comm was turned on. Returns the timeout of a step."""
    chosen_s = _settings.timeout_s()
    _contract.check_worker_contract()
    from ep_comm.integrations.vllm._guard import install_guard, settle_timeout

    install_guard()
    show_library_log()
    return settle_timeout(chosen_s)


def _validate(original: Any, moe_backend: str) -> None:
    if moe_backend != BACKEND:
        return original(moe_backend)
    for name in (_EXECUTOR, _WORKER):
        importlib.import_module(name)
    listen()


def _is_asked_for(config: Any) -> bool:
    parts = (getattr(config, name, None) for name in ("kernel_config", "speculative_config"))
    return any(getattr(part, "moe_backend", None) == BACKEND for part in parts)


def _start_executor(original: Any, executor: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    if _is_asked_for(vllm_config):
        start_guard()
    original(executor, vllm_config, *args, **kwargs)


def _start_worker(original: Any, worker: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    if _is_asked_for(vllm_config):
        _contract.check_layer_contract()
        from ep_comm.integrations.vllm._whole.refusals import check_fault_tolerance
        from ep_comm.integrations.vllm._whole.takeover import install

        # vLLM's worker is about to refuse it too, but without saying what to use.
        check_fault_tolerance(vllm_config)
        install(_settings.transport() or "auto", start_guard())
    original(worker, vllm_config, *args, **kwargs)
