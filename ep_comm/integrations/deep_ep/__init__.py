"""DeepEP's V1 API on ep_comm's communicator. After `install()`, `import deep_ep` gives this module.

Servers probe for `ElasticBuffer` and `Buffer.low_latency_dispatch_fp4`, so those names must stay undefined.
"""

import os
import sys

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.deep_ep._buffer import Buffer
from ep_comm.integrations.deep_ep._config import Config
from ep_comm.integrations.deep_ep._events import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "install", "register", "topk_idx_t"]

topk_idx_t = torch.int64


def install() -> None:
    """Make `import deep_ep` give this module in this process, even if a real DeepEP is installed."""
    ours = sys.modules[__name__]
    present = sys.modules.setdefault("deep_ep", ours)
    if present is not ours:
        raise ArgumentError(f"deep_ep is already imported, as {present!r}; call install() before anything imports it")


def register() -> None:
    """Call `install` if EP_COMM_DEEP_EP is 1.

    This is a platform plugin of vLLM and SGLang that claims no platform. Their general plugins run after they have
    looked for DeepEP and remembered the answer.
    """
    setting = os.environ.get("EP_COMM_DEEP_EP") or "0"
    if setting not in ("0", "1"):
        raise ArgumentError(f"EP_COMM_DEEP_EP must be 0 or 1, not {setting!r}")
    if setting == "1":
        install()
