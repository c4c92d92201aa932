"""ep_comm as the prepare-finalize of vLLM, or as its whole routed layer.

vLLM imports this package in every process once ep_comm is installed, and only logs an exception raised by that
import. So nothing here imports vLLM or torch until `register` finds that ep_comm is turned on.
"""

import os
import sys
from typing import TYPE_CHECKING, Any

from ep_comm.integrations.vllm import _settings, _switch
from ep_comm.integrations.vllm._contract import check_contract

if TYPE_CHECKING:
    from ep_comm.integrations.vllm._adapter import EpCommPrepareAndFinalize

__all__ = ["EpCommPrepareAndFinalize", "register"]


def register() -> None:
    """The `vllm.general_plugins` entry point. Unless ep_comm is turned on, it only makes its name known."""
    _switch.listen()
    transport = _settings.transport()
    if not transport and not _stands_in_for_deep_ep():
        return
    timeout_s = _switch.start_guard()
    if transport:
        check_contract()
        from ep_comm.integrations.vllm._plugin import install

        install(transport, timeout_s)


def _stands_in_for_deep_ep() -> bool:
    installed = getattr(sys.modules.get("deep_ep"), "__name__", "") == "ep_comm.integrations.deep_ep"
    return installed or os.environ.get("EP_COMM_DEEP_EP") == "1"


def __getattr__(name: str) -> Any:
    if name != "EpCommPrepareAndFinalize":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_contract()
    from ep_comm.integrations.vllm._adapter import EpCommPrepareAndFinalize

    return EpCommPrepareAndFinalize
