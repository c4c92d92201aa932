"""Lets SGLang see a fault. It decodes by replaying graphs, during which none of our Python runs."""

import functools
import logging
import os
from typing import Any

from ep_comm.integrations.deep_ep import install


def register() -> None:
    """The `sglang.srt.plugins` entry point. Does nothing unless EP_COMM_DEEP_EP is 1."""
    if os.environ.get("EP_COMM_DEEP_EP") != "1":
        return
    # If SGLang skipped our platform plugin and imported a real DeepEP, this puts that in its log.
    install()
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.process_batch_result", _check, HookType.BEFORE)


@functools.cache
def _announce() -> None:
    """Not from `register`, which runs before SGLang has set up its log."""
    logging.getLogger("ep_comm.deep_ep").info("ep_comm checks each batch for faults before SGLang sends its tokens")


def _check(scheduler: Any, batch: Any, result: Any) -> None:
    """Waits only for what the scheduler is about to wait for: this batch, and not the one that overlaps it."""
    import torch

    from ep_comm.integrations.deep_ep._buffer import check_buffers

    _announce()
    if getattr(result, "copy_done", None) is not None:
        result.copy_done.synchronize()
    elif torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    check_buffers()
