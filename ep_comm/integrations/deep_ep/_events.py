"""DeepEP's events, and a buffer's own stream. With CPU tensors there is nothing to wait for."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ep_comm.data.errors import ArgumentError

_Result = TypeVar("_Result")


class EventHandle:
    """The work that is on the current stream when the handle is made."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """What a call returns to wait on. `event` is None if the current stream already waits for the call."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[Any, ...] | None = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._releases_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        if self.hook_after_wait is not None:
            raise ArgumentError("this event has a hook already")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *error: object) -> None:
        self.current_stream_wait(self._releases_on_exit)
        self._releases_on_exit = False


def event_if(async_finish: bool) -> EventOverlap:
    return EventOverlap(EventHandle() if async_finish else None)


def bare(event: EventOverlap | EventHandle | None) -> EventHandle | None:
    return event.event if isinstance(event, EventOverlap) else event


class CommStreams:
    """A buffer's own stream on each device."""

    def __init__(self) -> None:
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._last: torch.cuda.Stream | None = None

    def current(self) -> torch.cuda.Stream:
        device = torch.cuda.current_device()
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        return self._streams[device]

    def beside(self, x: Any) -> torch.cuda.Stream | None:
        tensor = x[0] if isinstance(x, tuple) and x else x
        if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda:
            return None
        if tensor.device.index != torch.cuda.current_device():
            raise ArgumentError(f"the tensors are on {tensor.device}, which must be the current device")
        return self.current()

    def take_turn(self, stream: torch.cuda.Stream | None) -> None:
        """Order a call on `stream`, or on the current one, after the last call, as if all were on one stream.

        Otherwise two communicators' waiting kernels could fill the GPU, in another order on each rank.
        """
        if not self._streams:
            return
        current = torch.cuda.current_stream()
        last, self._last = self._last or current, stream or current
        if last != self._last:
            with torch.cuda.stream(last):
                was_capturing = torch.cuda.is_current_stream_capturing()
            # CUDA forbids an edge into or out of a graph.
            if was_capturing == torch.cuda.is_current_stream_capturing():
                self._last.wait_stream(last)


def run_on(
    stream: torch.cuda.Stream | None,
    previous_event: EventOverlap | EventHandle | None,
    async_finish: bool,
    work: Callable[..., _Result],
    *arguments: Any,
) -> tuple[_Result, EventOverlap]:
    """Run `work` on `stream`, after `previous_event` or else after all that is on the current stream."""
    start = bare(previous_event)
    if stream is None:
        if start is not None:
            start.current_stream_wait()
        return work(*arguments), event_if(async_finish)
    callers, start = torch.cuda.current_stream(stream.device), start or EventHandle()
    # Without these marks the allocator would hand out a freed tensor's memory while the other stream still uses it.
    _mark_used(arguments, stream)
    with torch.cuda.stream(stream):
        start.current_stream_wait()
        result = work(*arguments)
        done = EventHandle()
    _mark_used(result, callers)
    if not async_finish:
        done.current_stream_wait()
    return result, EventOverlap(done if async_finish else None)


def _mark_used(value: Any, stream: torch.cuda.Stream) -> None:
    for tensor in _gpu_tensors(value):
        tensor.record_stream(stream)


def _gpu_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple):
        for item in value:
            yield from _gpu_tensors(item)
    elif hasattr(value, "tensors"):  # a handle
        yield from _gpu_tensors(value.tensors)
    elif isinstance(value, torch.Tensor) and value.is_cuda:
        yield value
