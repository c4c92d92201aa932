"""ep_comm as the prepare-finalize of vLLM.

vLLM imports this package in every process once ep_comm is installed, and only logs an exception raised by that
import. So nothing here touches vLLM until `register` is called.
"""

import os
from typing import TYPE_CHECKING, Any

from ep_comm.data.config import TRANSPORTS
from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.vllm._contract import check_contract

if TYPE_CHECKING:
    from ep_comm.integrations.vllm._adapter import EpCommPrepareAndFinalize

__all__ = ["EpCommPrepareAndFinalize", "register"]


def register() -> None:
    """The `vllm.general_plugins` entry point. Does nothing unless EP_COMM_TRANSPORT is set."""
    transport = os.environ.get("EP_COMM_TRANSPORT")
    if not transport:
        return
    if transport not in ("auto", *TRANSPORTS):
        raise ArgumentError(f"EP_COMM_TRANSPORT is {transport!r}; choose from auto, {', '.join(TRANSPORTS)}")
    options = {}
    if timeout := os.environ.get("EP_COMM_TIMEOUT_S"):
        try:
            options["timeout_s"] = float(timeout)
        except ValueError:
            raise ArgumentError(f"EP_COMM_TIMEOUT_S must be a number of seconds, not {timeout!r}") from None
    check_contract()
    from ep_comm.integrations.vllm._plugin import install

    install(transport, options)


def __getattr__(name: str) -> Any:
    if name != "EpCommPrepareAndFinalize":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_contract()
    from ep_comm.integrations.vllm._adapter import EpCommPrepareAndFinalize

    return EpCommPrepareAndFinalize
