"""Helpers for testing expert-parallel code on one machine, with one GPU or none."""

from ep_comm.testing._processes import RankError, run_ranks
from ep_comm.testing._virtual import VirtualRanks, virtual_ranks

__all__ = ["RankError", "VirtualRanks", "run_ranks", "virtual_ranks"]
