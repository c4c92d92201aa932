"""The runner of a layer with no communicator: every token is one row, and stays on this rank."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ep_comm.comm.gradients import check_connected
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError, FaultError
from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import GlobalScale, Quantized, describe, quantize
from ep_comm.experts import Experts
from ep_comm.layer.runners import AnyExperts, Results, SharedExpert, run_shared
from ep_comm.protocol.faults import STALE_GRAPH, BadValueError
from ep_comm.protocol.step import ID_DTYPES, WEIGHT_DTYPES, check_tensor

MOST_EXPERTS = 4096
_NO_FAULT = -1


class _Tables(NamedTuple):
    """The first three are indexed by id, and give -1 for one that this rank doesn't serve."""

    global_ids: torch.Tensor
    slots: torch.Tensor
    invalid: torch.Tensor
    offenders: torch.Tensor
    """The lowest and the highest invalid id since the last report."""
    offenders_on_host: torch.Tensor


def _with_dead_scales_zero(activations: Quantized, live: torch.Tensor) -> Quantized:
    if activations.scales is None:
        return activations
    encoding, (rows, stored) = encoding_of(activations.format), activations.values.shape
    layout, columns = encoding.scale_layout, encoding.scale_columns(stored * encoding.packing)
    by_row = layout.restore(activations.scales, rows, columns)
    by_row.view(torch.uint8).mul_(live)
    return dataclasses.replace(activations, scales=layout.arrange(by_row))


class LocalRouting:
    """An invalid id raises at once on the CPU. On a GPU its token becomes NaN, and the first call to see it raises."""

    def __init__(self, valid: Collection[int], slots: Sequence[int] | None, device: torch.device | None) -> None:
        """`slots` are this rank's experts, by default all the valid ones."""
        self._valid = sorted(valid)
        self._slots = self._valid if slots is None else slots
        self._end = self._valid[-1] + 1
        self._tables: dict[torch.device, _Tables] = {}
        self._retired: list[_Tables] = []
        if device is not None:
            self._tables_on(device)

    def _tables_on(self, device: torch.device) -> _Tables:
        if device not in self._tables:
            with torch.inference_mode(False):
                global_ids, slots = torch.empty((2, self._end + 3), dtype=torch.int32, device=device)
                offenders = torch.full((2,), _NO_FAULT, device=device)
                on_host = offenders.cpu().pin_memory() if offenders.is_cuda else offenders
                tables = _Tables(global_ids, slots, torch.empty_like(slots, dtype=torch.bool), offenders, on_host)
            self._write(tables, self._valid, self._slots)
            self._tables[device] = tables
        return self._tables[device]

    def _write(self, tables: _Tables, valid: Sequence[int], slots: Sequence[int]) -> None:
        # Ids are clamped to -2 .. end. Negative ones index from the back, so the last column is padding's.
        columns = [(-1, -1, 1)] * (self._end + 2) + [(-1, -1, 0)]
        for expert in valid:
            columns[expert] = (-1, -1, 0)
        for slot, expert in enumerate(slots):
            columns[expert] = (expert, slot, 0)
        for table, values in zip(tables[:3], torch.tensor(columns, device="cpu").T, strict=True):
            table.copy_(values)

    def write_again(self) -> None:
        """For memory whose contents a server has discarded."""
        for tables in (*self._retired, *self._tables.values()):
            is_retired = all(tables is not current for current in self._tables.values())
            self._write(tables, *(((), ()) if is_retired else (self._valid, self._slots)))
            if tables.offenders.is_cuda:
                tables.offenders.copy_(tables.offenders_on_host, non_blocking=True)
            else:
                tables.offenders.fill_(_NO_FAULT)

    def retire(self) -> None:
        """Leave the tables to the graphs that have captured them, with no valid id, and make new ones."""
        for device in list(self._tables):
            self._retired.append(tables := self._tables.pop(device))
            self._write(tables, (), ())
            self._tables_on(device)

    def check(self) -> None:
        for device, tables in self._tables.items():
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            self._raise_recorded(tables)

    def _raise_recorded(self, tables: _Tables) -> None:
        if any([self._take_offender(retired) is not None for retired in self._retired]):
            raise FaultError(f"this rank {STALE_GRAPH}")
        if (offender := self._take_offender(tables)) is not None:
            valid = f"0 to {self._end - 1}" if len(self._valid) == self._end else self._valid
            raise BadValueError(f"topk_ids held expert id {offender}; ids are {valid}, or -1 for padding")

    def _take_offender(self, tables: _Tables) -> int | None:
        lowest, highest = tables.offenders_on_host.tolist()
        if lowest == highest == _NO_FAULT:
            return None
        if tables.offenders.is_cuda:  # copies that are still queued would report it again
            torch.cuda.current_stream(tables.offenders.device).synchronize()
        tables.offenders.fill_(_NO_FAULT)
        tables.offenders_on_host.fill_(_NO_FAULT)
        return highest if lowest == _NO_FAULT else lowest

    def run(
        self,
        experts: AnyExperts,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        format: str,
        global_scale: GlobalScale,
    ) -> torch.Tensor:
        """The experts' result for each token, in a new tensor."""
        activations = quantize(x, format, global_scale)
        if not isinstance(topk_ids, torch.Tensor) or topk_ids.dim() != 2 or not topk_ids.shape[1]:
            raise ArgumentError(f"topk_ids must have shape [{len(x)}, top_k], not {describe(topk_ids)}")
        picks = (len(x), topk_ids.shape[1])
        check_tensor("topk_ids", topk_ids, picks, ID_DTYPES, x.device)
        check_tensor("topk_weights", topk_weights, picks, WEIGHT_DTYPES, x.device)
        tables = self._tables_on(x.device)
        self._raise_recorded(tables)
        if not len(x):
            return x.clone()

        # As in `prepare`, an unsigned -1 is padding too.
        ids = (topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids).long()
        columns = ids.clamp(-2, self._end).contiguous()
        global_ids, local_ids, invalid = tables.global_ids[columns], tables.slots[columns], tables.invalid[columns]
        served = local_ids >= 0
        self._record(tables, torch.where(invalid, ids, _NO_FAULT))
        live = served.any(dim=1, keepdim=True)
        source = torch.zeros(len(x), 2, dtype=torch.int32, device=x.device)
        source[:, 1] = torch.arange(len(x), device=x.device)
        weights = torch.where(served, topk_weights.float(), 0).contiguous()
        activations = _with_dead_scales_zero(activations, live)
        if torch.is_grad_enabled():
            # A dead row's gradient is zero, which its NaN would spoil.
            activations = Quantized(format, torch.where(live, x, 0))
        batch = Batch(activations, global_ids, weights, local_ids, torch.where(live, source, -1), x.new_empty(x.shape))
        partial = experts(batch)
        check_tensor("the experts' result", partial, (len(x), x.shape[1]), (x.dtype, torch.float32), x.device)
        if torch.is_grad_enabled():
            check_connected(batch, partial)
        return torch.where(live, partial, 0).masked_fill_(invalid.any(dim=1, keepdim=True), torch.nan)

    def _record(self, tables: _Tables, offending_ids: torch.Tensor) -> None:
        lowest, highest = tables.offenders
        torch.minimum(lowest, offending_ids.min(), out=lowest)
        torch.maximum(highest, offending_ids.max(), out=highest)
        if tables.offenders.is_cuda:
            tables.offenders_on_host.copy_(tables.offenders, non_blocking=True)
        else:
            self._raise_recorded(tables)


@dataclasses.dataclass(eq=False)
class LocalRunner:
    routing: LocalRouting
    format: str
    global_scale: GlobalScale
    keeps_x: bool

    def __call__(
        self,
        experts: AnyExperts,
        shared_expert: SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
    ) -> Results:
        if isinstance(experts, Experts) and isinstance(x, torch.Tensor):
            if (x.shape[1:], x.dtype, x.device) != ((experts.hidden_size,), experts.dtype, experts.device):
                raise ArgumentError(
                    f"x must be {experts.dtype} [tokens, {experts.hidden_size}] on {experts.device}, "
                    f"not {describe(x)} on {x.device}"
                )
        routed = self.routing.run(experts, x, ids, weights, self.format, self.global_scale)
        return routed, None if shared_expert is None else run_shared(shared_expert, x, self.keeps_x, x.shape[1])
