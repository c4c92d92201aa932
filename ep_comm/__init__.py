"""The prepare/finalize layer of expert-parallel MoE inference.

The public API is `__all__` here, in `ep_comm.testing` and in the modules of `ep_comm.integrations`.
Everything else is private.

Servers import this package to look at its plugins, so a name imports its module, and torch, only when it is used.
"""

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ep_comm.checkpoints import load_experts
    from ep_comm.comm.communicator import Communicator
    from ep_comm.comm.connecting import connect
    from ep_comm.comm.pending import Pending
    from ep_comm.comm.rejoining import rejoin
    from ep_comm.data.batch import Batch
    from ep_comm.data.config import TRANSPORTS, Config
    from ep_comm.data.errors import ArgumentError, CheckpointError, Error, FaultError, MismatchError, UnavailableError
    from ep_comm.data.formats import FORMATS
    from ep_comm.data.placement import Placement
    from ep_comm.data.quantized import Quantized, quantize
    from ep_comm.data.stats import Stats
    from ep_comm.data.weights import ExpertWeights
    from ep_comm.diff.recorder import record
    from ep_comm.experts import Experts
    from ep_comm.layer.moe import MoE
    from ep_comm.planner.balance import balance
    from ep_comm.ranks.launchers import init

__version__ = "0.3.0"

__all__ = [
    "FORMATS",
    "TRANSPORTS",
    "ArgumentError",
    "Batch",
    "CheckpointError",
    "Communicator",
    "Config",
    "Error",
    "ExpertWeights",
    "Experts",
    "FaultError",
    "MismatchError",
    "MoE",
    "Pending",
    "Placement",
    "Quantized",
    "Stats",
    "UnavailableError",
    "balance",
    "connect",
    "init",
    "load_experts",
    "quantize",
    "record",
    "rejoin",
]

_MODULES = {
    "ArgumentError": "ep_comm.data.errors",
    "Batch": "ep_comm.data.batch",
    "CheckpointError": "ep_comm.data.errors",
    "Communicator": "ep_comm.comm.communicator",
    "Config": "ep_comm.data.config",
    "Error": "ep_comm.data.errors",
    "ExpertWeights": "ep_comm.data.weights",
    "Experts": "ep_comm.experts",
    "FORMATS": "ep_comm.data.formats",
    "FaultError": "ep_comm.data.errors",
    "MismatchError": "ep_comm.data.errors",
    "MoE": "ep_comm.layer.moe",
    "Pending": "ep_comm.comm.pending",
    "Placement": "ep_comm.data.placement",
    "Quantized": "ep_comm.data.quantized",
    "Stats": "ep_comm.data.stats",
    "TRANSPORTS": "ep_comm.data.config",
    "UnavailableError": "ep_comm.data.errors",
    "balance": "ep_comm.planner.balance",
    "connect": "ep_comm.comm.connecting",
    "init": "ep_comm.ranks.launchers",
    "load_experts": "ep_comm.checkpoints",
    "quantize": "ep_comm.data.quantized",
    "record": "ep_comm.diff.recorder",
    "rejoin": "ep_comm.comm.rejoining",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_MODULES[name]), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if os.environ.get("EP_COMM_RECORD"):
    from ep_comm.diff.recorder import record_if_the_environment_asks as _record_if_asked

    _record_if_asked()
