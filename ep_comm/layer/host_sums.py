"""Sums over a TP group that runs on the host. The ranks compare their calls first, and all raise at once."""

import contextlib
import hashlib
import threading
from typing import NamedTuple

import torch
import torch.distributed as dist

from ep_comm.data.errors import FaultError, MismatchError
from ep_comm.protocol.step import as_bytes

_NOTE_BYTES = 256
_FAILED = "failed: "
OTHER_TOKENS = "the ranks of tp_group must pass the same tokens, ids and weights, and make their calls in one order"
OTHER_LAYERS = "the ranks of tp_group called different layers; they must make their calls in one order"


class Tokens(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def _digest(tokens: Tokens) -> str:
    """Padding may hold anything, so it is left out."""
    x, ids, weights = (tensor.detach().cpu() for tensor in tokens)
    ids = (ids.view(torch.int32) if ids.dtype == torch.uint32 else ids).long()
    digest = hashlib.sha256()
    for tensor in (x[(ids != -1).any(dim=1)], ids, weights.float().masked_fill(ids == -1, 0)):
        digest.update(as_bytes(tensor).numpy().tobytes())
    return digest.hexdigest()


def _gather(group: dist.ProcessGroup, note: str) -> tuple[list[torch.Tensor], dist.Work]:
    own = torch.frombuffer(bytearray(note.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES)), dtype=torch.uint8)
    gathered = [torch.empty_like(own) for _ in range(group.size())]
    return gathered, dist.all_gather(gathered, own, group=group, async_op=True)


class HostSums:
    """One for all the layers of a group."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        """A sum takes two collectives, and another thread's must not come between them."""

    def skip(self, group: dist.ProcessGroup, cause: str) -> None:
        with contextlib.suppress(RuntimeError), self.lock:
            _gather(group, _FAILED + cause)

    def compare(self, group: dist.ProcessGroup, total: torch.Tensor, tokens: Tokens, layer: int, is_new: bool) -> bool:
        """Returns whether any rank's share `is_new`."""
        gathered, work = _gather(group, f"{list(total.shape)};{layer};{_digest(tokens)};{is_new}")
        work.wait()
        notes = [note.numpy().tobytes().decode(errors="ignore").rstrip() for note in gathered]
        for rank, note in enumerate(notes):
            if note.startswith(_FAILED):
                raise FaultError(f"rank {rank} of tp_group {note}", rank)
        shapes, layers, digests, are_new = zip(*(note.split(";") for note in notes), strict=True)
        if len(set(shapes)) > 1:
            listed = ", ".join(shapes)
            raise MismatchError(f"the ranks of tp_group must pass the same tokens, but theirs have shapes {listed}")
        if len(set(layers)) > 1:
            raise MismatchError(OTHER_LAYERS)
        if len(set(digests)) > 1:
            raise MismatchError(OTHER_TOKENS)
        return str(True) in are_new
