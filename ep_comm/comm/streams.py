"""A communicator's CUDA streams: those that its callers come on, and those that it runs beside them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ep_comm.protocol.step import Step
from ep_kernels.runtime.launch import current_stream_handle


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors(getattr(value, field.name, None))


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class LaneStreams:
    """Keeps a lane's kernels in order when its calls come on different streams."""

    def __init__(self, lanes: int, device: torch.device, in_transit: Callable[[int], object]) -> None:
        self._in_transit = in_transit
        self._device, self._gpu = device, device.index if device.type == "cuda" else None
        self._handles: list[int | None] = [None] * lanes
        self._streams: list[torch.cuda.Stream | None] = [None] * lanes

    def follow(self, step: Step) -> None:
        """Make the current stream wait for the one that last used the step's lane."""
        lane = step.plan.lane
        if self._gpu is None or (handle := current_stream_handle(self._gpu)) == self._handles[lane]:
            return
        last, current = self._streams[lane], torch.cuda.current_stream(self._device)
        self._handles[lane], self._streams[lane] = handle, current
        # CUDA forbids an edge into or out of a graph. Whoever replays it orders it against other work.
        if last is not None and _is_capturing(last) == torch.cuda.is_current_stream_capturing():
            current.wait_stream(last)
            for tensor in _tensors((step, self._in_transit(lane))):
                if tensor.is_cuda:
                    tensor.record_stream(current)

    def join(self) -> None:
        """Make the current stream wait for all the lanes."""
        if self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            current = torch.cuda.current_stream(self._device)
            for stream in self._streams:
                if stream is not None and stream != current and not _is_capturing(stream):
                    current.wait_stream(stream)


class SideStream:
    """A stream for the exchange, beside one of the caller's. On the CPU, everything simply runs in order."""

    def __init__(self, device: torch.device) -> None:
        self._main = torch.cuda.current_stream(device) if device.type == "cuda" else None
        # With priority, the exchange gets the next multiprocessors that come free.
        self._side = torch.cuda.Stream(device, priority=-1) if self._main else None

    def fork(self) -> contextlib.AbstractContextManager[object]:
        """In this context, work goes to the side stream, after all that the caller's has been given so far."""
        if self._side is None or self._main is None:
            return contextlib.nullcontext()
        self._side.wait_stream(self._main)
        return torch.cuda.stream(self._side)

    def mark(self) -> Any:
        return self._side and self._side.record_event()

    def wait_for(self, mark: Any) -> None:
        if self._main is not None:
            self._main.wait_event(mark)

    def join(self) -> None:
        self.wait_for(self.mark())


class SideStreams:
    """One for each of the callers' streams. Memory that a side stream takes again then follows its last use."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, dict[int, SideStream]()

    def of_current(self) -> SideStream:
        handle = current_stream_handle(self._device.index) if self._device.type == "cuda" else 0
        if handle not in self._streams:
            self._streams[handle] = SideStream(self._device)
        return self._streams[handle]
