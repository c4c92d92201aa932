"""Barriers between the threads of virtual ranks on a GPU.

Loading a CUDA kernel waits for the kernels that are running. A rank that loaded one while a peer's kernel was waiting
for that very rank would stall both until the timeout.
"""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from ep_comm.protocol.faults import Fault
from ep_comm.protocol.step import Step
from ep_comm.transports import Transport, TwoLevel
from ep_comm.transports.base import Arrival

_FIRST_HALVES = ("send", "send_and_wait", "whole_step")
_HALVES = (*_FIRST_HALVES, "wait", "send_back", "wait_back", "send_back_and_wait", "skip_return")


class _Meeting:
    def __init__(self, transport: Any, barrier: threading.Barrier) -> None:
        self._transport, self._barrier = transport, barrier

    def _meet(self) -> None:
        # A broken barrier means that a rank has left, which the protocol itself reports.
        with contextlib.suppress(threading.BrokenBarrierError):
            self._barrier.wait(self._transport.config.timeout_s)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Lockstep(_Meeting):
    """Makes the ranks launch each half of a step together. They share `votes`, which has a place for each."""

    def __init__(self, transport: Any, barrier: threading.Barrier, votes: dict[int, bool]) -> None:
        super().__init__(transport, barrier)
        self._votes, self._has_voted = votes, False

    def _vote(self, for_whole_step: bool) -> bool:
        self._votes[self._transport.rank], self._has_voted = for_whole_step, True
        self._meet()
        return all(self._votes.values())

    def agrees_to_whole_step(self) -> bool:
        """Only if all ranks do. Its launch would otherwise wait for a rank that has yet to load its experts."""
        return self._vote(True)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._transport, name)
        if name in ("refuse", "abandon"):
            self._barrier.abort()
        if name not in _HALVES:
            return member

        def half(step: Step, *args: Any) -> Any:
            self._transport.warm_up_step(step)
            if name in _FIRST_HALVES and not self._has_voted:
                self._vote(False)
            self._has_voted = False
            self._meet()
            result = member(step, *args)
            self._meet()
            return result

        return half


class _IslandLockstep(_Meeting):
    """Makes an island's ranks all send before any waits."""

    def send_and_wait(self, step: Step) -> Arrival:
        self._transport.send(step)
        self._meet()
        return self._transport.wait(step)

    def pull(self, step: Step, out: torch.Tensor) -> None:
        self._transport.raise_ready(step)
        self._meet()
        self._transport.pull(step, out, signal=False)

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        self._meet()
        self._transport.wait_back(step, out)

    def skip_return(self, step: Step) -> None:
        self._transport.raise_ready(step)
        self._meet()
        self._transport.wait_for_ready(step)

    def abandon(self, fault: Fault) -> None:
        self._transport.abandon(fault)
        self._barrier.abort()

    def close(self, healthy: bool) -> None:
        self._transport.close(healthy)
        self._barrier.abort()


def keep_islands_in_step(transports: Sequence[Transport]) -> None:
    """`transports` are those of all the ranks. Only `two_level` has steps inside an island."""
    for members in transports[0].islands.members:
        barrier = threading.Barrier(len(members))
        for transport in (transports[rank] for rank in members):
            if isinstance(transport, TwoLevel) and len(members) > 1:
                transport.wrap_island(functools.partial(_IslandLockstep, barrier=barrier))
