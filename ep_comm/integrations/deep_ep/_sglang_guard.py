"""Keeps the tokens of a faulted step from SGLang's clients, and ends the server after a fault.

SGLang decodes by replaying graphs, during which none of our Python runs. But a fault is recorded in host memory before
the step's output exists, so once that output is ready, a look at the record tells whether it can be trusted.
"""

import logging
import os
import pkgutil
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ep_comm.data.errors import ArgumentError, FaultError
from ep_comm.integrations.deep_ep._channels import check_buffers, live_communicators

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_PATROL_S = 0.5

_log = logging.getLogger("ep_comm.deep_ep")
_scheduler_has_raised = threading.Event()


def install_guard() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    scheduler = pkgutil.resolve_name(SCHEDULER)
    for name, hook in HOOKS.items():
        if not hasattr(scheduler, name):
            # SGLang would log an Exception from a plugin, and then serve with no guard.
            raise SystemExit(f"ep_comm needs SGLang 1.0: this one's scheduler has no {name} to check for faults in")
        HookRegistry.register(f"{SCHEDULER}.{name}", hook, HookType.BEFORE)


def _settle_timeout(scheduler: Any, server_args: Any, *_: Any, **__: Any) -> None:
    """A wait must end before SGLang's watchdog ends the server, or nothing names the late rank."""
    if not os.environ.get("EP_COMM_TIMEOUT_S"):
        os.environ["EP_COMM_TIMEOUT_S"] = f"{0.8 * server_args.watchdog_timeout:g}"


def _start_patrol(scheduler: Any) -> None:
    _log.info("ep_comm checks each batch for faults before SGLang sends its tokens")
    threading.Thread(target=_patrol, args=(os.getppid(),), name="ep_comm patrol", daemon=True).start()


def _patrol(launcher: int) -> None:
    """The scheduler may never reach its next check: SGLang's own collectives wait for the stalled rank too."""
    try:
        while True:
            time.sleep(_PATROL_S)
            check_buffers()
    except FaultError as fault:
        _log.error("ep_comm stops the server: %s", fault)
    # This is how a scheduler reports its failure. A second signal would cut the launcher's crash dump short.
    if not _scheduler_has_raised.wait(_PATROL_S):
        os.kill(launcher, signal.SIGQUIT)


def _check_result(scheduler: Any, batch: Any, result: Any) -> None:
    """Waits only for what the scheduler is about to wait for: this batch, and not the one that overlaps it."""
    if getattr(result, "copy_done", None) is not None:
        result.copy_done.synchronize()
    elif torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    _check()
    _refuse_bypass(scheduler, batch)


def _refuse_bypass(scheduler: Any, batch: Any) -> None:
    """An earlier pipeline stage may hold only dense layers, and a prebuilt batch has run on another server."""
    if not live_communicators() and scheduler.pp_group.is_last_rank and not batch.forward_mode.is_prebuilt():
        raise ArgumentError(
            "EP_COMM_DEEP_EP is set, but the model has run, and none of its tokens went through ep_comm. "
            "That takes an MoE model and --moe-a2a-backend deepep or deepep_v2. Pass those, or unset the variable"
        )


def _check_stage_output(scheduler: Any, *_: Any, ready_event: Any = None, **__: Any) -> None:
    """The first pipeline stage answers the client, and can't see a later stage's fault."""
    if ready_event is not None:
        ready_event.synchronize()
    _check()


def _check(*_: Any, **__: Any) -> None:
    try:
        check_buffers()
    except FaultError:
        _scheduler_has_raised.set()
        raise


HOOKS: dict[str, Callable[..., None]] = {
    "__init__": _settle_timeout,
    "run_event_loop": _start_patrol,
    "process_batch_result": _check_result,
    "_pp_send_dict_to_next_stage": _check_stage_output,
    "_pp_pd_send_last_chunk_early": _check,
}
"""What runs before each of these methods of the scheduler."""
