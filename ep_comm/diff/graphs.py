"""Recording inside CUDA graphs.

A captured call copies its stages into one buffer on the device, which all graphs share. A replay runs no Python of
the call. So `CUDAGraph.replay` itself numbers the graph's calls, and reads the buffer back if any of them is wanted.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ep_comm.diff.stream import Stream, warn
from ep_comm.diff.take import Kept, Picked, Take, Write, plain

_ALIGNMENT = 256


class Gpu:
    """All that this module asks of CUDA, beside the class of its graphs."""

    @staticmethod
    def device() -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    @staticmethod
    def is_capturing(device: torch.device) -> bool:
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @staticmethod
    def stream(device: torch.device) -> Any:
        return torch.cuda.current_stream(device)


class _Buffer:
    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.lock, self._last_stream = threading.RLock(), None

    def await_turn(self) -> None:
        """A replay on another stream may still be writing."""
        stream = Gpu.stream(self.memory.device)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream


class _Tape:
    """The calls of one graph, and their copies in the order of the capture."""

    def __init__(self, buffer: _Buffer | None, size: int) -> None:
        self.buffer, self.size, self._used = buffer, size, 0
        self.calls: list[CapturedCall] = []
        self.copies: list[tuple[CapturedCall, Write, dict[str, torch.Tensor | None]]] = []

    def copy(self, tensors: dict[str, Kept]) -> dict[str, torch.Tensor | None] | None:
        """None if they don't fit. Then nothing later fits either, or small first stages would be copied in vain."""
        wanted = {name: _described(kept) for name, kept in tensors.items() if kept is not None}
        sizes = {name: math.prod(shape) * source.element_size() for name, (source, shape) in wanted.items()}
        start = self._used
        self._used += sum(size + -size % _ALIGNMENT for size in sizes.values())
        if self.buffer is None or self._used > self.size:
            return None
        copies: dict[str, torch.Tensor | None] = dict.fromkeys(tensors)
        for name, (source, shape) in wanted.items():
            if source.device != self.buffer.memory.device:  # a constant of the graph
                copies[name] = source.detach().clone()
                continue
            slot = self.buffer.memory[start : start + sizes[name]].view(plain(source).dtype).view(shape)
            start += sizes[name] + -sizes[name] % _ALIGNMENT
            if isinstance(kept := tensors[name], Picked):
                torch.index_select(plain(source), 0, kept.rows, out=slot)
            else:
                slot.copy_(plain(source))
            copies[name] = slot.view(source.dtype)
        return copies

    def replay(self, launch: Callable[[], None]) -> None:
        for call in self.calls:
            call.begin_again()
        if self.buffer is None:
            return launch()
        with self.buffer.lock:
            self.buffer.await_turn()
            launch()
            for call, write, copies in self.copies:
                if call.take is not None:
                    call.take.keep(write, **copies)


def _described(kept: torch.Tensor | Picked) -> tuple[torch.Tensor, tuple[int, ...]]:
    if isinstance(kept, Picked):
        return kept.tensor, (len(kept.rows), *kept.tensor.shape[1:])
    return kept, tuple(kept.shape)


_tapes: "weakref.WeakKeyDictionary[Any, _Tape]" = weakref.WeakKeyDictionary()
_buffers: "weakref.WeakValueDictionary[tuple[torch.device, int], _Buffer]" = weakref.WeakValueDictionary()
_capturing: list[_Tape] = []
"""At most one. Micro-batches add to one graph from several threads."""


class CapturedCall:
    is_captured = True

    def __init__(self, stream: Stream, begin: Callable[[], Take | None]) -> None:
        """`begin` counts the call, and gives its take if it is to be recorded."""
        self.stream, self._begin = stream, begin
        self.take: Take | None = None
        self._left_out: str | None = None
        if _capturing:
            _capturing[0].calls.append(self)
        else:
            self.leave_out("a CUDA graph is captured without torch.cuda.CUDAGraph, so its replays can't be seen")

    def keep(self, write: Write, **tensors: Kept) -> None:
        if self._left_out:
            return
        if not _capturing:
            return self.leave_out("a CUDA graph ends in the middle of an MoE layer")
        tape = _capturing[0]
        if (copies := tape.copy(tensors)) is not None:
            tape.copies.append((self, write, copies))
        elif tape.buffer is None:
            self.leave_out(f"the GPU has no {tape.size:,} bytes free for the copies in CUDA graphs")
        else:
            self.leave_out(
                f"the copies in a CUDA graph exceed the cap of {tape.size:,} bytes, so its later layers are left out. "
                "Record fewer layers, or raise graph_bytes (EP_COMM_RECORD_GRAPH_BYTES)"
            )

    def leave_out(self, reason: str) -> None:
        self._left_out = reason
        self.stream.leave_out(reason)

    def begin_again(self) -> None:
        self.take = self._begin()
        if self.take is not None and self._left_out:
            self.take.leave_out(self._left_out)


def watch(buffer_bytes: Callable[[], int | None]) -> None:
    """Have torch's graphs report here. `buffer_bytes` gives the cap, or None while nothing is being recorded."""
    kind: Any = torch.cuda.CUDAGraph
    if getattr(kind, "ep_comm_watches", False):
        return
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        _tapes.pop(graph, None)
        # Allocated first, the buffer stays out of the graph's pool, whose memory other graphs reuse.
        tape = None if (size := buffer_bytes()) is None else _Tape(_shared_buffer(size), size)
        begin(graph, *args, **kwargs)
        if tape is not None:
            _capturing[:] = [tape]
            _tapes[graph] = tape

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        if (tape := _tapes.get(graph)) is not None:
            _capturing[:] = [other for other in _capturing if other is not tape]
            tape.buffer = tape.buffer if tape.copies else None
        end(graph)

    @functools.wraps(replay)
    def replay_and_read(graph: Any) -> None:
        if buffer_bytes() is None:
            return replay(graph)
        if graph not in _tapes:
            _tapes[graph] = _Tape(None, 0)
            warn("a CUDA graph was captured before the recording began, so its replays can't be recorded")
        _tapes[graph].replay(functools.partial(replay, graph))

    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, replay_and_read
    kind.ep_comm_watches = True


def _shared_buffer(size: int) -> _Buffer | None:
    key = Gpu.device(), size
    try:
        return _buffers.get(key) or _buffers.setdefault(key, _Buffer(size, key[0]))
    except torch.OutOfMemoryError:
        return None
