"""DeepEP's V1 and V2 APIs on ep_comm's communicator. After `install()`, `import deep_ep` gives this module.

Servers probe for `Buffer.low_latency_dispatch_fp4`, so that name must stay undefined.
They also import this module when it is off, so the API, and torch, are imported only when they are used.
"""

import os
import pkgutil
import sys
from typing import TYPE_CHECKING

from ep_comm.data.errors import ArgumentError

if TYPE_CHECKING:
    from torch import int64 as topk_idx_t

    from ep_comm.integrations.deep_ep._buffer import Buffer
    from ep_comm.integrations.deep_ep._config import Config
    from ep_comm.integrations.deep_ep._elastic import ElasticBuffer
    from ep_comm.integrations.deep_ep._elastic_handle import EPHandle
    from ep_comm.integrations.deep_ep._events import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "install",
    "register",
    "topk_idx_t",
]

_HOMES = {
    "Buffer": f"{__name__}._buffer:Buffer",
    "Config": f"{__name__}._config:Config",
    "EPHandle": f"{__name__}._elastic_handle:EPHandle",
    "ElasticBuffer": f"{__name__}._elastic:ElasticBuffer",
    "EventHandle": f"{__name__}._events:EventHandle",
    "EventOverlap": f"{__name__}._events:EventOverlap",
    "topk_idx_t": "torch:int64",
    "utils": f"{__name__}.utils:",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, pkgutil.resolve_name(_HOMES[name]))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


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
        _refuse_unguarded_vllm()
        install()
        # Otherwise vLLM refuses deepep_v2 without NCCL's GPU-initiated networking, which ep_comm doesn't use.
        os.environ.setdefault("EP_DISABLE_GIN", "1")


def _refuse_unguarded_vllm() -> None:
    plugins = os.environ.get("VLLM_PLUGINS", "").split(",")
    if "vllm" in sys.modules and "ep_comm_deep_ep" in plugins and "ep_comm" not in plugins:
        # vLLM would log an Exception from a platform plugin, and go on.
        raise SystemExit("VLLM_PLUGINS must also list ep_comm, which keeps a faulted step's tokens from the clients")
