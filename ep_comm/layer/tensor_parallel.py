"""The ranks that hold the same tokens and sum their results, and the check that this counts each expert once."""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from ep_comm.data.errors import ArgumentError, Error, FaultError, MismatchError
from ep_comm.protocol.step import as_bytes
from ep_comm.ranks.group import Group

_NOTE_BYTES = 256
_FAILED = "failed: "
# By group, not by layer: any layer's next all-reduce would meet the one that this rank missed.
_OUT_OF_STEP: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()
# A sum takes two collectives on the CPU, and another thread's must not come between them.
_SUMMING: weakref.WeakKeyDictionary[dist.ProcessGroup, threading.Lock] = weakref.WeakKeyDictionary()


class Share(NamedTuple):
    """What one rank's result covers. None is unknown, as with a caller's own experts."""

    experts: tuple[int, ...] | None
    shard: tuple[int, int] | None
    """tp_rank and tp_size of the weights."""
    routed_scaling_factor: float
    zero_experts: int


class TensorParallel:
    def __init__(self, group: dist.ProcessGroup | None, timeout_s: float) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"tp_group must be a process group that includes this process, not {group!r}")
        self.size = 1 if group is None else group.size()
        self._group, self._timeout_s = group if self.size > 1 else None, timeout_s
        if self._group is not None:
            _SUMMING.setdefault(self._group, threading.Lock())

    def meet(self) -> Group | None:
        """The ranks, for exchanges between steps, or None if there is only this one. All must call this."""
        return None if self._group is None else Group.of(self._group, self._timeout_s)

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
        if self._group is not None:
            with contextlib.suppress(FaultError):
                Group.of(self._group, self._timeout_s).exchange(str(error))
        raise error

    def agree(self, own: Share) -> set[int] | None:
        """Check that the ranks' results add up to each expert once. Returns the experts that they cover, if known."""
        answers = [own] if self._group is None else Group.of(self._group, self._timeout_s).exchange(own)
        for rank, answer in enumerate(answers):
            if isinstance(answer, str):
                raise ArgumentError(f"rank {rank} of tp_group could not build the layer: {answer}")
        shares = [Share(*answer) for answer in answers]
        for name in ("routed_scaling_factor", "zero_experts"):
            if len(set(values := [getattr(share, name) for share in shares])) > 1:
                raise MismatchError(f"the ranks of tp_group disagree about {name}: {values}")
        holders: dict[int, list[tuple[int, ...]]] = {}
        for share in shares:
            if share.experts is None or share.shard is None:
                return None
            for expert in share.experts:
                holders.setdefault(expert, []).append(tuple(share.shard))
        for expert, shards in holders.items():
            if sorted(shards) != [(rank, len(shards)) for rank in range(len(shards))]:
                held = ", ".join(f"tp_rank {rank} of tp_size {size}" for rank, size in shards)
                where = f"the {self.size} ranks of tp_group hold" if self._group else "there is no tp_group to complete"
                raise ArgumentError(f"each expert must count once, but {where} expert {expert}'s {held}")
        return set(holders)

    def skip_sum(self, error: BaseException, on_gpu: bool) -> None:
        """Stand in for `sum` after `error`, so that no peer adds this step to a later one. Never waits."""
        if self._group is None:
            return
        cause = f"{type(error).__name__}: {error}"
        if on_gpu:
            _OUT_OF_STEP.setdefault(self._group, cause)
        else:
            with contextlib.suppress(RuntimeError), _SUMMING[self._group]:
                self._gather_notes(_FAILED + cause)

    def sum(self, result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The sum over the ranks, in fp32 if there are several. May overwrite `result`, which came from `inputs`."""
        if self._group is None:
            return result
        if cause := _OUT_OF_STEP.get(self._group):
            raise FaultError(f"this rank missed a sum over tp_group, so use a new group: {cause}", self._group.rank())
        total = result.float().contiguous()
        try:
            with _SUMMING[self._group]:
                if not result.is_cuda:  # on a GPU this would cost every layer a sync
                    self._check_same_step(result, inputs)
                if total.numel():
                    dist.all_reduce(total, group=self._group)
        except Error:
            raise
        except RuntimeError as error:
            raise FaultError(f"the sum over tp_group failed, so a rank has died or is late: {error}") from error
        return total

    def _gather_notes(self, note: str) -> tuple[list[torch.Tensor], dist.Work]:
        own = torch.frombuffer(bytearray(note.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES)), dtype=torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        return gathered, dist.all_gather(gathered, own, group=self._group, async_op=True)

    def _check_same_step(self, result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        digest = hashlib.sha256(b"".join(as_bytes(tensor.detach()).numpy().tobytes() for tensor in inputs)).hexdigest()
        thread = "main" if threading.current_thread() is threading.main_thread() else "other"
        gathered, work = self._gather_notes(f"{list(result.shape)};{digest};{thread}")
        work.wait()
        notes = [note.numpy().tobytes().decode(errors="ignore").rstrip() for note in gathered]
        for rank, note in enumerate(notes):
            if note.startswith(_FAILED):
                raise FaultError(f"rank {rank} of tp_group {note}", rank)
        shapes, digests, threads = zip(*(note.split(";") for note in notes), strict=True)
        if len(set(shapes)) > 1:
            listed = ", ".join(shapes)
            raise MismatchError(f"the ranks of tp_group must pass the same tokens, but theirs have shapes {listed}")
        # Main threads run in the program's order, and their tokens may differ by a rounding.
        if len(set(digests)) > 1 and set(threads) != {"main"}:
            raise MismatchError("the ranks of tp_group passed different tokens; their threads must call in one order")
