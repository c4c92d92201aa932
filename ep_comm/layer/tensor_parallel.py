"""The ranks that hold the same tokens and sum their results."""

import contextlib
import functools
import weakref
from typing import NoReturn

import torch
import torch.distributed as dist

from ep_comm.data.device_table import DeviceTable
from ep_comm.data.errors import ArgumentError, Error, FaultError
from ep_comm.layer.device_sums import DeviceSums
from ep_comm.layer.host_sums import HostSums, Tokens
from ep_comm.layer.shares import Share, check_shares
from ep_comm.ranks.group import Group
from ep_kernels.runtime.torch_collectives import gather_in_group

_SUMS: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, HostSums | DeviceSums]]
_SUMS = weakref.WeakKeyDictionary()
_BUILDING = "the building of a MoE"


def _sums_on_device(group: dist.ProcessGroup, device: torch.device) -> bool:
    return device.type == "cuda" and "cuda:gloo" not in dist.get_backend_config(group)


def _add_in_order(total: torch.Tensor, group: dist.ProcessGroup) -> None:
    parts = total.new_empty((group.size(), *total.shape))
    gather_in_group(group, parts.view(-1), total.view(-1), waits=True)
    total.zero_()
    for part in parts:
        total += part


class TensorParallel:
    """One layer's part in its TP group."""

    _share: Share
    _agreed_share: Share

    def __init__(self, group: dist.ProcessGroup | None, timeout_s: float) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"tp_group must be a process group that includes this process, not {group!r}")
        self.size = 1 if group is None else group.size()
        self._group, self._timeout_s = group if self.size > 1 else None, timeout_s
        self._sums = {} if self._group is None else _SUMS.setdefault(self._group, {})
        self._layer = 0
        self.adds_in_order = self.size <= 2
        """An all-reduce orders its additions by an element's place in the batch. Two terms have only one order."""

    @property
    def layer_name(self) -> str:
        """Alike on the ranks that built the layer together."""
        return f"number {self._layer} of tp_group"

    def meet(self, subject: str, after_steps: int | None = None) -> Group | None:
        """The ranks, for exchanges between steps, or None if there is only this one. All must call this."""
        return None if self._group is None else Group.unmet(self._group, self._timeout_s).meet(subject, after_steps)

    def check_apart_from(self, expert_group: dist.ProcessGroup | None) -> None:
        if self._group is not None and expert_group is not None:
            common = set(dist.get_process_group_ranks(self._group)) & set(dist.get_process_group_ranks(expert_group))
            if len(common) > 1:
                raise ArgumentError(
                    f"ranks {sorted(common)} share both tp_group and the communicator, so the sum would count their "
                    "experts twice; connect one communicator for each position in the TP group"
                )

    def refuse(self, error: Error) -> NoReturn:
        """Raise `error` in place of `agree`, and tell the others."""
        with contextlib.suppress(FaultError):
            if ranks := self.meet(_BUILDING):
                ranks.post(str(error))
        raise error

    def agree(self, own: Share, needs_order: bool) -> set[int] | None:
        """Check that the ranks' results add up to each expert once. Returns the experts that they cover, if known."""
        ranks, self._share = self.meet(_BUILDING), own
        self._layer = 0 if ranks is None else ranks.number
        covered = self._compare_shares(ranks)
        if ranks is not None and not self.adds_in_order:
            self.adds_in_order = any(ranks.exchange(needs_order))
        return covered

    def _compare_shares(self, ranks: Group | None) -> set[int] | None:
        own = self._share.as_json()
        answers = [own] if ranks is None else ranks.exchange(own)
        for rank, answer in enumerate(answers):
            if isinstance(answer, str):
                raise ArgumentError(f"rank {rank} of tp_group could not build the layer: {answer}")
        covered = check_shares([Share.from_json(answer) for answer in answers])
        self._agreed_share = self._share
        return covered

    def change_share(self, own: Share) -> None:
        """The other ranks may know of no change, so their shares are compared in the next sum."""
        self._share = own
        if self._group is None:
            self._compare_shares(None)

    def _sums_on(self, group: dist.ProcessGroup, device: torch.device) -> HostSums | DeviceSums:
        if device not in self._sums:
            self._sums.setdefault(device, DeviceSums(group, device) if _sums_on_device(group, device) else HostSums())
        return self._sums[device]

    def warm_up(self, device: torch.device, row_bytes: int | None = None, top_k: int | None = None) -> None:
        """Allocate what a graph's capture couldn't, and load the kernels for tokens of a known shape."""
        if self._group is not None and isinstance(sums := self._sums_on(self._group, device), DeviceSums):
            if row_bytes and top_k:
                sums.writer(row_bytes, top_k)

    def check(self) -> None:
        for sums in list(self._sums.values()):
            if isinstance(sums, DeviceSums):
                sums.check()

    def write_again(self) -> None:
        for sums in list(self._sums.values()):
            if isinstance(sums, DeviceSums):
                sums.write_again()

    def skip_sum(self, error: BaseException, device: torch.device) -> None:
        """Stand in for `sum` after `error`, so that no peer adds this step to a later one."""
        if self._group is not None:
            self._sums_on(self._group, device).skip(self._group, f"{type(error).__name__}: {error}")

    def sum(self, result: torch.Tensor, tokens: Tokens, table: DeviceTable | None) -> torch.Tensor:
        """The sum over several ranks, in fp32. May overwrite `result`, which came from `tokens`."""
        group = self._group
        assert group is not None
        total, sums = result.float().contiguous(), self._sums_on(group, result.device)
        add = functools.partial(_add_in_order if self.adds_in_order and self.size > 2 else dist.all_reduce, group=group)
        try:
            if isinstance(sums, DeviceSums):
                sums.add(group, total, tokens, self._layer, self._share, table, add)
                return total
            with sums.lock:
                if sums.compare(group, total, tokens, self._layer, self._share != self._agreed_share):
                    self._compare_shares(self.meet(f"a change of layer {self.layer_name}"))
                if total.numel():
                    add(total)
        except Error:
            raise
        except RuntimeError as error:
            raise FaultError(f"the sum over tp_group failed, so a rank has died or is late: {error}") from error
        return total
