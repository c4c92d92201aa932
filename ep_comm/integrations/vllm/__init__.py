"""ep_comm as the prepare-finalize of vLLM.

vLLM imports this package in every process once ep_comm is installed, and only logs an exception raised by that
import. So nothing here imports vLLM or torch until `register` finds that ep_comm is turned on.
"""

import os
import sys
from typing import TYPE_CHECKING, Any

from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.vllm._contract import check_contract, check_worker_contract
from ep_comm.integrations.vllm._log import show_library_log

if TYPE_CHECKING:
    from ep_comm.integrations.vllm._adapter import EpCommPrepareAndFinalize

__all__ = ["EpCommPrepareAndFinalize", "register"]


def register() -> None:
    """The `vllm.general_plugins` entry point. Does nothing without EP_COMM_TRANSPORT or our DeepEP layer."""
    transport = os.environ.get("EP_COMM_TRANSPORT")
    if not transport and not _stands_in_for_deep_ep():
        return
    from ep_comm.data.config import TRANSPORTS

    if transport and transport not in ("auto", *TRANSPORTS):
        raise ArgumentError(f"EP_COMM_TRANSPORT is {transport!r}; choose from auto, {', '.join(TRANSPORTS)}")
    timeout = os.environ.get("EP_COMM_TIMEOUT_S")
    try:
        timeout_s = float(timeout) if timeout else None
    except ValueError:
        raise ArgumentError(f"EP_COMM_TIMEOUT_S must be a number of seconds, not {timeout!r}") from None
    check_worker_contract()
    from ep_comm.integrations.vllm._guard import install_guard, settle_timeout

    timeout_s = settle_timeout(timeout_s)
    if transport:
        check_contract()
        from ep_comm.integrations.vllm._plugin import install

        install(transport, timeout_s)
    install_guard()
    show_library_log()


def _stands_in_for_deep_ep() -> bool:
    installed = getattr(sys.modules.get("deep_ep"), "__name__", "") == "ep_comm.integrations.deep_ep"
    return installed or os.environ.get("EP_COMM_DEEP_EP") == "1"


def __getattr__(name: str) -> Any:
    if name != "EpCommPrepareAndFinalize":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_contract()
    from ep_comm.integrations.vllm._adapter import EpCommPrepareAndFinalize

    return EpCommPrepareAndFinalize
