"""Finds the MoE layers of a vLLM worker once its model is loaded, and tells the log what will be recorded."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.worker_base import WorkerBase

from ep_comm.integrations.recording import _server

_log = logging.getLogger("vllm.ep_comm")


def install() -> None:
    if getattr(WorkerBase, "ep_comm_records", False):
        return
    create = WorkerBase.__init__

    @functools.wraps(create)
    def create_and_watch(worker: Any, *args: Any, **kwargs: Any) -> None:
        create(worker, *args, **kwargs)
        _Worker(worker)

    WorkerBase.__init__, WorkerBase.ep_comm_records = create_and_watch, True


class _Worker:
    def __init__(self, worker: Any) -> None:
        self._config, self._layers = worker.vllm_config, list[Any]()
        _server.pause()
        worker.load_model = _followed_by(worker.load_model, self._find_layers)
        worker.compile_or_warm_up_model = _followed_by(worker.compile_or_warm_up_model, self._start)

    def _find_layers(self) -> None:
        # Only a worker may import these: they look at the GPU.
        from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

        from ep_comm.integrations.recording._vllm_layer import RecordedLayer

        known = self._config.compilation_config.static_forward_context.values()
        runners = [runner for runner in known if isinstance(runner, MoERunner)]
        self._layers = [RecordedLayer.of(runner, self._config) for runner in runners]

    def _start(self) -> None:
        seen = [layer for layer in self._layers if layer.transport]
        limits = []
        if unseen := [layer.name for layer in self._layers if not layer.transport]:
            which = unseen[0] + f" and {len(unseen) - 1} more" * (len(unseen) > 1)
            limits.append(f"what the warm-up didn't run through vLLM's own MoE code, outside torch.compile: {which}")
        _server.start(_log, len(seen), (layer.transport for layer in seen), limits)


def _followed_by(method: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        try:
            then()
        except Exception:  # The server must start all the same.
            _log.exception("EP_COMM_RECORD is set, but ep_comm can't record this vLLM. It supports 0.35 and 0.36")
        return result

    return both
