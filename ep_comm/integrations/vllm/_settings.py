"""What the user has asked for. This is imported in servers that have asked for nothing, so it stays light."""

import os

from ep_comm.data.errors import ArgumentError

BACKEND = "ep_comm"
"""Our name for `--moe-backend`."""
SETUP_TIMEOUT_S = 600.0
"""Ranks load and compile at their own pace, however short a step's timeout is."""
FAULT_TOLERANCE = "--enable-fault-tolerance (for that, use EP_COMM_DEEP_EP=1 --all2all-backend deepep_low_latency)"
"""vLLM allows it only behind backends that it knows by name."""


def transport() -> str | None:
    if not (name := os.environ.get("EP_COMM_TRANSPORT")):
        return None
    from ep_comm.data.config import TRANSPORTS

    if name not in ("auto", *TRANSPORTS):
        raise ArgumentError(f"EP_COMM_TRANSPORT is {name!r}; choose from auto, {', '.join(TRANSPORTS)}")
    return name


def timeout_s() -> float | None:
    timeout = os.environ.get("EP_COMM_TIMEOUT_S")
    try:
        return float(timeout) if timeout else None
    except ValueError:
        raise ArgumentError(f"EP_COMM_TIMEOUT_S must be a number of seconds, not {timeout!r}") from None
