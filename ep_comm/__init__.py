"""The prepare/finalize layer of expert-parallel MoE inference.

The public API is `__all__` here, in `ep_comm.testing` and in the modules of `ep_comm.integrations`.
Everything else is private.
"""

from ep_comm.checkpoints import load_experts
from ep_comm.comm.communicator import Communicator, Pending
from ep_comm.comm.connecting import connect
from ep_comm.data.batch import Batch
from ep_comm.data.config import TRANSPORTS, Config
from ep_comm.data.errors import ArgumentError, CheckpointError, Error, FaultError, MismatchError, UnavailableError
from ep_comm.data.formats import FORMATS
from ep_comm.data.placement import Placement
from ep_comm.data.quantized import Quantized, quantize
from ep_comm.data.stats import Stats
from ep_comm.data.weights import ExpertWeights
from ep_comm.diff.recorder import record
from ep_comm.diff.recorder import record_if_the_environment_asks as _record_if_asked
from ep_comm.experts import Experts
from ep_comm.layer.moe import MoE
from ep_comm.planner.balance import balance
from ep_comm.ranks.launchers import init

__version__ = "0.2.0"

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
]

_record_if_asked()
