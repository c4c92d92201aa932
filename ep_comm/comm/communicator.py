"""The communicator: validation, step state and errors, above a transport that only moves bytes."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, NoReturn, TypeVar

import torch

from ep_comm.comm.observers import Observer
from ep_comm.data import placement as placements
from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, Error, FaultError
from ep_comm.data.formats import FORMATS, check_format, encoding_of
from ep_comm.data.quantized import GlobalScale, check_global_scale, describe
from ep_comm.protocol import step as steps
from ep_comm.protocol.faults import Fault, Kind, StepFailed, to_error
from ep_comm.protocol.step import Step, Tag
from ep_comm.ranks.group import Group
from ep_comm.transports.base import Arrival, Transport
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.quantize import aligned

_Result = TypeVar("_Result")


class Pending(Generic[_Result]):
    """The second half of `prepare_async` or `finalize_async`."""

    def __init__(self, finish: Callable[[], _Result]) -> None:
        self._finish: Callable[[], _Result] | None = finish

    def wait(self) -> _Result:
        """The result. On a GPU this enqueues the wait on the current stream; later calls return the same object."""
        if self._finish is not None:
            self._result = self._finish()
            self._finish = None
        return self._result


class Communicator:
    """Moves tokens to their experts and sums back. Made by `connect`. All ranks make the same calls in order."""

    def __init__(
        self,
        config: Config,
        group: Group,
        transport: Transport,
        transport_name: str,
        transport_reason: str,
        observers: Sequence[Observer],
    ) -> None:
        self.config, self.rank, self.size, self.device = config, group.rank, group.size, transport.device
        self.transport, self.transport_reason = transport_name, transport_reason
        self._group, self._transport, self._observers = group, transport, observers
        self._placement = transport.placement
        self._lanes: list[Step | None] = [None] * config.max_in_flight
        self._open: dict[Batch, Step] = {}
        self._formats: dict[str, tuple[int, Encoding]] = {}
        self._tags: dict[str, int] = {}
        self._history = 0
        self._death: Error | None = None
        self._closed = False

    @property
    def local_experts(self) -> list[int]:
        """The global ids of this rank's experts, in slot order."""
        return list(self._placement.table[self.rank])

    @property
    def placement(self) -> list[list[int]]:
        """Every rank's experts."""
        return [list(experts) for experts in self._placement.table]

    @property
    def islands(self) -> list[list[int]]:
        """The sets of ranks that can map each other's memory, ordered by their first rank."""
        return [list(members) for members in self._transport.islands.members]

    @property
    def expert_load(self) -> torch.Tensor:
        """int64 [num_experts] on the device: the picks that this rank has served. Steps add to it; zero it at will."""
        return self._placement.expert_load

    def set_placement(self, placement: placements.PlacementSpec) -> None:
        """Move experts between steps. Captured graphs follow. The next step faults if ranks differ."""
        self._check_usable()
        if any(self._lanes):
            raise ArgumentError("set_placement must be called between steps, but a batch is open")
        self._placement.update(placements.resolve(placement, self.config.num_experts, self.size))

    def warm_up(self, formats: Iterable[str] = ("none",)) -> None:
        """Compile and load the kernels of `formats`, so that no step has to. Talks to no other rank."""
        self._check_usable()
        if not isinstance(formats, Iterable):
            raise ArgumentError(f"formats must be names of formats, not {describe(formats)}")
        for format in [formats] if isinstance(formats, str) else formats:
            self._transport.warm_up(self._format(format)[1])

    def prepare(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        format: str = "none",
        global_scale: GlobalScale = None,
        tag: Tag = None,
        *,
        max_tokens: int | None = None,
        zero_dead_rows: bool = False,
        extras: Mapping[str, torch.Tensor] | None = None,
    ) -> Batch:
        """Quantize this rank's tokens, send each once to every rank that serves a pick, and return what arrives.

        `tag` names the call (a layer, say), so that ranks that are out of step fault. `max_tokens` is the largest
        token count of any rank in this step, and bounds the rows of the batch.
        """
        step = self._begin(x, topk_ids, topk_weights, format, global_scale, tag, max_tokens, zero_dead_rows, extras)
        return self._open_batch(step, self._run(self._transport.send_and_wait, step))

    def prepare_async(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        format: str = "none",
        global_scale: GlobalScale = None,
        tag: Tag = None,
        *,
        max_tokens: int | None = None,
        zero_dead_rows: bool = False,
        extras: Mapping[str, torch.Tensor] | None = None,
    ) -> Pending[Batch]:
        """Start `prepare`. The inputs must stay unchanged until `wait()`."""
        step = self._begin(x, topk_ids, topk_weights, format, global_scale, tag, max_tokens, zero_dead_rows, extras)
        self._run(self._transport.send, step)

        def finish() -> Batch:
            self._check_usable()
            return self._open_batch(step, self._run(self._transport.wait, step))

        return Pending(finish)

    def finalize(self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None) -> torch.Tensor:
        """Return each row of `partial` to its token's rank, and sum there: [tokens, output_size]."""
        step, partial, target = self._begin_return(partial, batch, out)
        self._run(self._transport.send_back_and_wait, step, partial, target)
        return self._end(step, target, out)

    def finalize_async(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None
    ) -> Pending[torch.Tensor]:
        """Start `finalize`. `partial` must stay unchanged until `wait()`."""
        step, partial, target = self._begin_return(partial, batch, out)
        self._run(self._transport.send_back, step, partial)

        def finish() -> torch.Tensor:
            self._check_usable()
            self._run(self._transport.wait_back, step, target)
            return self._end(step, target, out)

        return Pending(finish)

    def check(self, *, wait: bool = True) -> None:
        """Wait for the current stream, and raise any fault now. This is also how a graph replay is checked.

        `wait=False` only reads host memory, and raises the faults of the steps that the device has finished.
        """
        self._check_usable()
        if wait:
            self._run(self._transport.synchronize)

    def close(self) -> None:
        """Release the buffers. Raises no fault: call `check` first for that.

        Waits for no other rank, except that a collective transport gives its last messages `timeout_s` to arrive.
        """
        if not self._closed and not self._group.is_inherited:
            self._closed = True
            self._open.clear()
            self._transport.close(self._death is None)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Closes. A fault that no call has raised yet is raised here, so that the last step's can't be missed."""
        try:
            if self._death is None and not self._closed and not self._group.is_inherited:
                if error is None:
                    self.check()
                else:
                    self._group.leave_note(f"{type(error).__name__}: {error}")
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.size} on {self.device}, {self.transport}>"

    def _format(self, format: str) -> tuple[int, Encoding]:
        if not isinstance(format, str) or format not in self._formats:
            check_format(format, self.config.padded_size, self.device)
            self._formats[format] = FORMATS.index(format), encoding_of(format, self.config.dtype)
        return self._formats[format]

    def _tag_code(self, tag: Tag) -> int:
        if not isinstance(tag, str):
            return steps.encode_tag(tag)
        if tag not in self._tags:
            if len(self._tags) >= 4096:
                self._tags.clear()
            self._tags[tag] = steps.encode_tag(tag)
        return self._tags[tag]

    def _begin(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        format: str,
        global_scale: GlobalScale,
        tag: Tag,
        max_tokens: int | None,
        zero_dead_rows: bool,
        extras: Mapping[str, torch.Tensor] | None,
    ) -> Step:
        self._check_usable()
        config = self.config
        if all(self._lanes):
            raise ArgumentError(f"prepare was called before finalize, with max_in_flight={config.max_in_flight}")
        self._transport.check_capture()
        try:
            tokens = steps.check_inputs(config, self.device, x, topk_ids, topk_weights)
            format_code, encoding = self._format(format)
            if global_scale is not None or encoding.has_global_scale:
                global_scale = check_global_scale(global_scale, format, self.device)
            tag_code, max_tokens = self._tag_code(tag), steps.check_max_tokens(config, max_tokens, tokens)
            packed, layout = None, ()
            if extras is not None and not (isinstance(extras, Mapping) and not extras):
                packed, layout = steps.pack_extras(config, self.device, extras, tokens)  # type: ignore[assignment]
            if not isinstance(zero_dead_rows, int):
                raise ArgumentError(f"zero_dead_rows must be a bool, not {describe(zero_dead_rows)}")
            # Every rank takes the lowest free lane, so they agree on it without talking.
            step = Step(
                lane=self._lanes.index(None),
                format=format,
                format_code=format_code,
                history=self._history,
                encoding=encoding,
                x=aligned(x),
                topk_ids=topk_ids.contiguous(),
                topk_weights=topk_weights.float().contiguous(),
                global_scale=global_scale,
                tag=tag,
                tag_code=tag_code,
                token_count=tokens,
                max_tokens=max_tokens,
                zero_dead_rows=bool(zero_dead_rows),
                extras=packed,
                extras_layout=layout,
                extras_code=placements.fingerprint(layout) if layout else 0,
            )
        except Exception as error:
            self._refuse(error, None)
        self._lanes[step.lane] = step
        self._note_half(step, 0)
        return step

    def _note_half(self, step: Step, half: int) -> None:
        """Hash the halves since all lanes were last free. Ranks that order them differently would mix up their lanes.

        The hash travels in the next header. It restarts at rest, so that a graph's replay agrees with an eager step.
        """
        busy = any(self._lanes)
        self._history = (self._history * 37 + 4 * step.lane + half + 1) % steps.HISTORY_MODULUS if busy else 0

    def _open_batch(self, step: Step, arrival: Arrival) -> Batch:
        self._note_half(step, 1)
        extras = {} if step.extras is None else steps.unpack_extras(arrival.extras, step.extras_layout)
        batch = Batch(*arrival[:-1], extras)  # type: ignore[call-arg]
        self._open[batch] = step
        for observer in self._observers:
            observer.prepared(self, step, batch)
        return batch

    def _begin_return(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None
    ) -> tuple[Step, torch.Tensor, torch.Tensor]:
        self._check_usable()
        step = self._open.get(batch) if isinstance(batch, Batch) else None
        if step is None:
            raise ArgumentError("finalize needs an open batch of this communicator; this one is stale or foreign")
        config, shape = self.config, (step.token_count, self.config.output_size)
        try:
            rows = (batch.topk_ids.shape[0], config.output_size)
            steps.check_tensor("partial", partial, rows, (config.dtype, torch.float32), self.device)
            if out is not None:
                steps.check_tensor("out", out, shape, (config.dtype,), self.device)
                steps.check_writable(out)
                self._transport.check_output(step, out)
            if out is None or not out.is_contiguous() or out.data_ptr() % 16:
                out = torch.empty(shape, dtype=config.dtype, device=self.device)
            partial = aligned(partial)
        except Exception as error:
            self._refuse(error, step)
        del self._open[batch]
        self._note_half(step, 2)
        for observer in self._observers:
            observer.finalizing(self, step, batch, partial)
        return step, partial, out

    def _end(self, step: Step, target: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        self._lanes[step.lane] = step.transit = None
        self._note_half(step, 3)
        output = target if out is None or out is target else out.copy_(target)
        for observer in self._observers:
            observer.finalized(self, step, output)
        return output

    def _run(self, half: Callable[..., _Result], *args: Any) -> _Result:
        try:
            result = half(*args)
        except StepFailed as failure:
            self._die(failure.fault)
        except BaseException as error:
            # Half a step can't be taken back, whatever interrupted it.
            self._abort(error, None)
            raise
        if fault := self._transport.fault():
            self._die(fault)
        return result

    def _check_usable(self) -> None:
        if self._closed:
            raise ArgumentError("the communicator is closed")
        if self._death is not None:
            raise copy.copy(self._death)
        if fault := self._transport.fault():
            self._die(fault)

    def _die(self, fault: Fault) -> NoReturn:
        note = None
        if fault.kind in (Kind.REFUSED, Kind.CLOSED) and fault.culprit is not None:
            note = self._group.read_note(fault.culprit)
        error = to_error(fault, self.rank, self.config, self._tags, note)
        self._death = FaultError(f"the communicator is dead after an earlier fault: {error}", error.rank)
        self._transport.abandon(fault)
        raise error from None

    def _refuse(self, error: Exception, step: Step | None = None) -> NoReturn:
        """Raise `error` in place of a `prepare`, or of `step`'s `finalize`. A lone rank stays usable."""
        if self.size > 1:
            self._abort(error, step, between_halves=True)
        raise error

    def _abort(self, error: BaseException, step: Step | None, between_halves: bool = False) -> None:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        self._death = FaultError(f"the communicator is dead after this rank aborted a step: {cause}", self.rank)
        self._group.leave_note(cause)
        fault = Fault(Kind.REFUSED, self.rank, self.rank, returning=step is not None)
        if between_halves or isinstance(error, Error):
            self._transport.refuse(fault, step)
        else:
            self._transport.abandon(fault)
