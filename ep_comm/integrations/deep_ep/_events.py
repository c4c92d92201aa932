"""DeepEP's events, and the stream on which normal mode runs. With CPU tensors there is nothing to wait for."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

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

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *error: object) -> None:
        self.current_stream_wait()


def event_if(async_finish: bool) -> EventOverlap:
    return EventOverlap(EventHandle() if async_finish else None)


def run_on(
    stream: torch.cuda.Stream | None,
    previous_event: EventOverlap | None,
    async_finish: bool,
    work: Callable[..., _Result],
    *arguments: Any,
) -> tuple[_Result, EventOverlap]:
    """Run `work` on `stream`, after `previous_event` or else after all that is on the current stream."""
    if stream is None:
        return work(*arguments), event_if(async_finish)
    callers = torch.cuda.current_stream(stream.device)
    start = getattr(previous_event, "event", None) or EventHandle()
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
    elif isinstance(value, torch.Tensor) and value.is_cuda:
        yield value
