"""How a communicator starts afresh in the same buffers: without lost ranks, with a newcomer, or after a sleep."""

import dataclasses
import gc
import numbers
from collections.abc import Iterable
from typing import Any

import torch

from ep_comm.comm.link import Link
from ep_comm.data.errors import ArgumentError, FaultError
from ep_comm.data.quantized import describe
from ep_comm.ranks.group import Group
from ep_comm.ranks.regrouping import Regrouping


class Recovery:
    def __init__(self, link: Link) -> None:
        self._link, self._placements = link, link.planner.placement(None).site
        self._loads_asleep: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def _check_rank(self, name: str, rank: Any) -> int:
        if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or not 0 <= int(rank) < self._link.size:
            raise ArgumentError(f"{name} takes ranks from 0 to {self._link.size - 1}, not {rank!r}")
        return int(rank)

    def _check_not_capturing(self, call: str) -> None:
        if self._link.transport.capturing():
            raise ArgumentError(f"{call} can't be captured in a graph; call it between replays")

    def recover(self, without: Iterable[int | None], admit: int | None) -> None:
        link = self._link
        if not isinstance(without, Iterable):
            raise ArgumentError(f"without must be a list of ranks, not {describe(without)}")
        lost = {self._check_rank("without", rank) for rank in without if rank is not None}
        new = set() if admit is None else {self._check_rank("admit", admit)}
        self._check_not_capturing("recover")
        with link.lock:
            link.stop()
            for observer in link.observers:
                getattr(observer, "recovering", bool)(link)
            if link.rank in lost:
                raise FaultError("this rank is the one that was lost; only a new process can take its place", link.rank)
            with Regrouping(link.roster, link.group, (set(link.roster.live) | new) - lost).run() as group:
                if any(group.exchange(None)):
                    group.exchange(self._bequest() if group.rank == _first_veteran(group, admit) else None)
                self._start(group)

    def _bequest(self) -> list[Any]:
        """What a newcomer must know of the placements."""
        gc.collect()  # or it would inherit those that are no longer in use
        placements = sorted(self._placements.placements, key=lambda placement: placement.number)
        return [placement.bequest() for placement in placements]

    def sleep(self) -> None:
        link = self._link
        self._check_not_capturing("sleep")
        with link.lock:
            if self._loads_asleep is not None:
                return
            link.check(wait=True)
            if not link.is_between_steps:
                raise ArgumentError("sleep must be called between steps, but a batch is open")
            group = link.group.meet("sleep", link.steps_together())
            link.suspend(ArgumentError("the communicator is asleep; call wake first"))
            self._loads_asleep = [(each.load, each.load.to("cpu", copy=True)) for each in self._placements.placements]
            link.carrier.close(healthy=True)
            link.transport.sleep(group)
            if link.device.type == "cuda":
                torch.cuda.empty_cache()

    def wake(self) -> None:
        link = self._link
        with link.lock:
            if self._loads_asleep is None or link.is_closed:
                link.check_usable()
                return
            self._start(link.group.meet("wake"), link.group)

    @torch.inference_mode(False)
    def _start(self, group: Group, lasting: Group | None = None) -> None:
        link, keeps_graphs = self._link, self._link.transport.keeps_graphs
        site = dataclasses.replace(link.site, group=group, live=group.members, first_step=1)
        with torch.device("cpu"):
            link.transport.join(site)
            self._placements.keep_only(group.members)
            for placement in self._placements.placements:
                placement.write_tables()
                if not keeps_graphs:
                    placement.retire_graphs()
        for load, saved in self._loads_asleep or ():
            load.copy_(saved)
        self._loads_asleep = None
        link.resume(site if lasting is None else dataclasses.replace(site, group=lasting))


def _first_veteran(group: Group, newcomer: int | None) -> int:
    return int(group.members[0] == newcomer)
