"""Sums over a TP group on NCCL. The ranks compare their calls on the device, so the host never waits."""

import contextlib
import copy
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from ep_comm.data.device_table import DeviceTable, is_capturing
from ep_comm.data.errors import FaultError, MismatchError
from ep_comm.data.placement import fingerprint
from ep_comm.layer.host_sums import OTHER_LAYERS, OTHER_TOKENS, Tokens
from ep_comm.layer.shares import Share
from ep_comm.protocol.faults import STALE_GRAPH, BadValueError
from ep_comm.transports.polling import poll
from ep_kernels.comm import notes
from ep_kernels.numerics.quantize import aligned
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above
from ep_kernels.runtime.launch import INTERPRETER, Bound, architecture, load
from ep_kernels.runtime.torch_collectives import gather_in_group

_LOOK_EVERY_S = 0.1
_STUCK_LOOKS = 20
"""Also long enough for this rank's note to have reached all the others."""
_SPOILERS, _SPOILED_COLUMNS = 16, 4096


@functools.cache
def _fraction(shard: tuple[int, int] | None) -> int:
    """Numbers that add up to 1 over the shards of an expert, and hardly over any other choice of shards."""
    if shard is None:
        return 0
    rank, size = shard
    others = [2 + fingerprint((index, size)) % 2**20 for index in range(size - 1)]
    return [*others, 1 - sum(others)][rank]


def _error(verdict: int) -> FaultError:
    detail, advice = verdict & 0xFFFF, "; the layers need a new tp_group now"
    match verdict >> 16:
        case notes.FAILED.value:
            return FaultError(f"rank {detail} of tp_group failed; its own error names the cause{advice}", detail)
        case notes.STALE.value:
            return FaultError(f"rank {detail} of tp_group {STALE_GRAPH}{advice}", detail)
        case notes.OTHER_SHAPE.value:
            text = f"the ranks of tp_group must pass the same tokens, but ranks 0 and {detail} have different shapes"
            return MismatchError(text + advice, detail)
        case notes.OTHER_LAYER.value:
            return MismatchError(OTHER_LAYERS + advice, detail)
        case notes.OTHER_TOKENS.value:
            return MismatchError(OTHER_TOKENS + advice, detail)
    text = f"each expert must count once, but the placements in tp_group leave out expert {detail} or repeat it"
    return BadValueError(text + advice)


def _watch(record: memoryview, owner: "weakref.ref[dist.ProcessGroup]") -> None:
    """Abort the group once its ranks' collectives no longer match, since NCCL would hold the stream for ever."""
    busy_looks = 0
    while owner() is not None:
        # By the clock, so that ranks abort together: NCCL's watchdog ends a process whose peer has hung up first.
        time.sleep(_LOOK_EVERY_S - time.time() % _LOOK_EVERY_S)
        is_mismatched = record[notes.VERDICT.value] >> 16 in (notes.FAILED.value, notes.OTHER_SHAPE.value)
        busy_looks = busy_looks + 1 if is_mismatched or record[notes.BUSY.value] else 0
        if busy_looks > _STUCK_LOOKS and (group := owner()) is not None:
            # The verdict has the error. Here torch would only repeat it.
            with contextlib.suppress(RuntimeError):
                group.abort()
            return


class DeviceSums:
    """One for all the layers of a group, since any layer's next sum would meet the one that a rank missed."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._device, self._size, self._lock = device, group.size(), threading.Lock()
        with torch.inference_mode(False):
            self._verdict = torch.zeros(1, dtype=torch.int32, device=device)
            self._on_host = torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._record, self._memory = self._on_host.numpy().data, (self._verdict.data_ptr(), self._on_host.data_ptr())
        self._rows = 64 if architecture(device) == INTERPRETER else 1
        self._judge = load(notes.judge_kernel, device, RANKS=self._size)
        self._spoil = load(notes.spoil_kernel, device, COLUMNS=_SPOILED_COLUMNS)
        self._writers: dict[tuple[int, int], Bound] = {}
        self._missed: FaultError | None = None
        threading.Thread(target=_watch, args=(self._record, weakref.ref(group)), daemon=True).start()

    def writer(self, row_bytes: int, top_k: int) -> Bound:
        if (kernel := self._writers.get((row_bytes, top_k))) is None:
            sizes = {"X_WORDS": row_bytes // 2, "TOP_K": top_k, "ROWS": self._rows}
            columns = min(power_of_two_above(row_bytes // 2), 4096)
            kernel = load(notes.write_note_kernel, self._device, num_warps=8, COLUMNS=columns, **sizes)
            self._writers[row_bytes, top_k] = kernel
        return kernel

    def write_again(self) -> None:
        self._verdict.copy_(self._on_host[:1], non_blocking=True)

    def raise_recorded(self) -> None:
        if verdict := self._record[notes.VERDICT.value]:
            raise _error(verdict)
        if self._missed is not None:
            raise copy.copy(self._missed)

    def check(self) -> None:
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            poll(lambda: bool(self._record[notes.VERDICT.value]) or stream.query(), math.inf, spin_s=0.05)
        if verdict := self._record[notes.VERDICT.value]:
            raise _error(verdict)

    def skip(self, group: dist.ProcessGroup, cause: str) -> None:
        with contextlib.suppress(RuntimeError), self._lock:
            if self._missed is not None or self._record[notes.VERDICT.value]:
                return
            self._missed = FaultError(
                f"this rank missed a sum over tp_group, so use a new group: {cause}", group.rank()
            )
            if not is_capturing(self._device):
                note = self._verdict.new_full((notes.NOTE_WORDS.value,), notes.FAILED.value)
                gather_in_group(group, note.new_empty(self._size * len(note)), note, waits=False)

    def add(
        self,
        group: dist.ProcessGroup,
        total: torch.Tensor,
        tokens: Tokens,
        layer: int,
        share: Share,
        table: DeviceTable | None,
        add: Callable[[torch.Tensor], object],
    ) -> None:
        """Sum `total` in place. This rank's experts are read from `table`, so a replay checks them too."""
        x, ids, weights = aligned(tokens.x), tokens.ids.contiguous(), tokens.weights.float().contiguous()
        call = x.data_ptr(), ids.data_ptr(), ids.itemsize, weights.data_ptr(), len(x), total.shape[1], layer
        where = (0, 0) if table is None else (table.address, len(table.own_places))
        cover = *where, _fraction(share.shard), share.needed
        programs = min(max(ceil_div(len(x), self._rows), 1), notes.MOST_DIGESTS.value)
        note = self._verdict.new_empty(notes.NOTE_WORDS.value)
        gathered = note.new_empty(self._size * notes.NOTE_WORDS.value)
        with self._lock:
            self.raise_recorded()
            self.writer(x.shape[1] * x.itemsize, ids.shape[1])(programs, note.data_ptr(), call, cover, self._memory)
            gather_in_group(group, gathered, note, waits=True)
            self._judge(1, gathered.data_ptr(), programs, cover, self._memory)
            if total.numel():
                add(total)
            self._spoil(_SPOILERS if total.is_cuda else 1, total.data_ptr(), total.numel(), self._memory)
