"""Helpers for testing expert-parallel code on one machine, with one GPU or none."""

from ep_comm.testing._close import assert_close
from ep_comm.testing._on_ranks import on_ranks
from ep_comm.testing._processes import RankError, run_ranks
from ep_comm.testing._virtual import VirtualRanks, virtual_ranks
from ep_comm.testing._wrapper import recorded

__all__ = ["RankError", "VirtualRanks", "assert_close", "on_ranks", "recorded", "run_ranks", "virtual_ranks"]
