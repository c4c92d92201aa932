"""Calls of DeepEP's two APIs on one rank, written once for the real library and for ours.

DeepEP's order of rows varies between runs, so what arrives is put in the order of its tokens before it is compared.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ep_kernels.numerics.sizes import round_up

EXPERTS, TOP_K = 32, 8
CAPACITY_MULTIPLE = 128
"""At a capacity of 16, sgl-deep-ep 0.1.2 returns wrong V1 scales. It seems to pad each slot's to 128 rows."""
_ALIGNMENT, _FEW_SMS = 128, 32
_MOST_LOW_LATENCY_TOKENS = 1024


class Problem(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def draw(cls, tokens: int, routing: str, hidden: int, device: torch.device) -> "Problem":
        """The rank gets 8 picks for each of `tokens`: all of its "own" tokens', or an "eighth" of 8 times as many."""
        count, experts = (tokens, EXPERTS) if routing == "own" else (8 * tokens, 8 * EXPERTS)
        generator = torch.Generator().manual_seed(0)
        weights, ids = torch.rand(count, experts, generator=generator).topk(TOP_K)
        x = torch.randn(count, hidden, generator=generator).bfloat16()
        return cls(x.to(device), ids.masked_fill(ids >= EXPERTS, -1).to(device), weights.to(device))

    def expected(self) -> torch.Tensor:
        """If every expert is the identity."""
        return self.x.float() * (self.weights * (self.ids >= 0)).sum(1, keepdim=True)

    def in_fp8(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x.to(torch.float8_e4m3fn), self.x[:, ::128].float().abs()


class Seen(NamedTuple):
    """What one call gave."""

    forms: list[str]
    exact: list[torch.Tensor]
    rounded: list[torch.Tensor]


def _seen(returned: Any, exact: Any = (), rounded: Any = ()) -> Seen:
    def form(tensor: torch.Tensor | None) -> str:
        return "None" if tensor is None else f"{tensor.dtype} {list(tensor.shape)} strides {tensor.stride()}"

    flat = [part for item in returned for part in (item if isinstance(item, tuple) else (item,))]
    return Seen([*map(form, flat)], *([part.cpu().double() for part in parts] for parts in (exact, rounded)))


def _real(rows: Any) -> torch.Tensor:
    if not isinstance(rows, tuple):
        return rows.float()
    values, scales = rows
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> shift & 255 for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
        scales = torch.exp2(exponents.float() - 127)
    return values.float() * scales.repeat_interleave(128, -1)


def _low_latency_buffer(library: ModuleType, x: torch.Tensor, multiple: int) -> tuple[Any, int]:
    capacity = round_up(len(x), multiple)
    hint = library.Buffer.get_low_latency_rdma_size_hint(capacity, x.shape[1], 1, EXPERTS)
    options = {"low_latency_mode": True, "num_qps_per_rank": EXPERTS, "explicitly_destroy": True}
    return library.Buffer(dist.group.WORLD, 0, hint, **options), capacity


def _elastic_buffer(library: ModuleType, x: torch.Tensor, adds_twice: bool) -> Any:
    sizes = {"num_max_tokens_per_rank": len(x), "hidden": x.shape[1], "num_topk": TOP_K}
    options = {"allow_hybrid_mode": False, "prefer_overlap_with_compute": False, "explicitly_destroy": True}
    return library.ElasticBuffer(dist.group.WORLD, allow_multiple_reduction=adds_twice, **sizes, **options)


def v1_calls(library: ModuleType, problem: Problem) -> Iterator[tuple[str, Seen]]:
    """Only low-latency mode: DeepEP's normal mode needs at least two ranks."""
    (x, ids, weights), (buffer, capacity) = problem, _low_latency_buffer(library, problem.x, CAPACITY_MULTIPLE)
    forms = {"fp8": {}, "UE8M0": {"round_scale": True, "use_ue8m0": True}, "bf16": {"use_fp8": False}}
    picks = {"as sent": (ids, weights), "reordered": (ids.flip(1), weights.flip(1))}
    picks["dropped"] = ids.masked_fill(ids % 3 == 0, -1), weights
    for (form, options), (change, given) in zip(forms.items(), picks.items(), strict=True):
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, capacity, EXPERTS, **options)
        live = torch.arange(capacity, device=x.device) < counts[:, None]
        numbers = (torch.arange(EXPERTS, device=x.device)[:, None] * capacity + handle[0])[live]
        arrived = _real(rows)[live][numbers.argsort()]
        exact = counts, numbers.sort().values, *[arrived] * (form == "bf16")
        yield f"low_latency_dispatch, {form}", _seen((rows, counts), exact, [arrived])
        factors = torch.arange(1, EXPERTS + 1, device=x.device)[:, None, None]
        y = buffer.low_latency_combine((_real(rows) * factors).bfloat16(), *given, handle)[0]
        yield f"low_latency_combine, picks {change}", _seen([y], rounded=[y])
    buffer.destroy()


def _dispatched(rows: Any, ids: Any, weights: torch.Tensor, handle: Any) -> Seen:
    ends = handle.psum_num_recv_tokens_per_scaleup_rank, handle.psum_num_recv_tokens_per_expert
    listed = handle.recv_src_metadata[: int(ends[0][-1])]
    numbers, order = listed[:, 0].sort()
    if ids is None:
        live = listed[order, 2:] >= 0
        order = listed[order, 2:][live]
        picks = live, weights[order]
    else:
        picks = ids[order], weights[order].where(ids[order] >= 0, 0)
    counts = torch.tensor(handle.num_recv_tokens_per_expert_list)
    return _seen((rows, ids, weights, *ends), (*ends, counts, numbers, _real(rows)[order], *picks))


def _weighted(rows: Any, ids: Any, weights: torch.Tensor) -> torch.Tensor:
    return (_real(rows) * (weights if ids is None else weights.where(ids >= 0, 0).sum(1))[:, None]).bfloat16()


def v2_calls(library: ModuleType, problem: Problem) -> Iterator[tuple[str, Seen]]:
    buffer = _elastic_buffer(library, problem.x, adds_twice=True)
    for expands, syncs, is_fp8 in itertools.product((False, True), repeat=3):
        name = f"{'expanded' if expands else 'plain'}, {'sync' if syncs else 'no sync'}, {'fp8' if is_fp8 else 'bf16'}"
        x = problem.in_fp8() if is_fp8 else problem.x
        options = {"topk_weights": problem.weights, "num_sms": _FEW_SMS, "do_expand": expands}
        options["use_tma_aligned_col_major_sf"] = is_fp8 and expands
        route = {"num_experts": EXPERTS, "expert_alignment": _ALIGNMENT, "do_cpu_sync": syncs}
        *arrived, handle, _ = buffer.dispatch(x, problem.ids, **route, **options)
        yield f"dispatch, {name}", _dispatched(*arrived, handle)
        y, returned, _ = buffer.combine(_weighted(*arrived), handle, arrived[2])
        yield f"combine, {name}", _seen((y, returned), [returned.where(problem.ids >= 0, 0)], [y])
        yield f"dispatch from the handle, {name}", _dispatched(*buffer.dispatch(x, handle=handle, **options)[:4])
    buffer.destroy()


Timed = Iterator[tuple[str, Callable[[], torch.Tensor]]]
"""Round trips by name. fp8 goes out, and results that were computed ahead come back. A name may come several times."""


def v1_round_trips(library: ModuleType, problem: Problem, capacity_multiple: int) -> Timed:
    if len(problem.x) > _MOST_LOW_LATENCY_TOKENS:
        return
    (x, ids, weights), (buffer, capacity) = problem, _low_latency_buffer(library, problem.x, capacity_multiple)

    def round_trip() -> torch.Tensor:
        handle = buffer.low_latency_dispatch(x, ids, capacity, EXPERTS)[2]
        return buffer.low_latency_combine(results, ids, weights, handle)[0]

    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, capacity, EXPERTS, use_fp8=False)
    results = rows.clone()
    buffer.low_latency_combine(results, ids, weights, handle)
    yield "V1 low-latency", round_trip
    buffer.destroy()


def v2_round_trips(library: ModuleType, problem: Problem, sm_counts: tuple[int, ...]) -> Timed:
    """Its rows are quantized outside the timing, and its results hold the router weights already."""

    def round_trip(buffer: Any, results: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        return buffer.combine(results, buffer.dispatch(fp8, problem.ids, problem.weights, **options)[3])[0]

    fp8 = problem.in_fp8()
    kinds = {"V2 plain": (False, True), "V2 expanded": (True, True), "V2 expanded, by pick": (True, False)}
    for name, (expands, adds_twice) in kinds.items():
        buffer = _elastic_buffer(library, problem.x, adds_twice)
        for sms in sm_counts:
            options = {"num_experts": EXPERTS, "expert_alignment": _ALIGNMENT, "num_sms": sms, "do_cpu_sync": False}
            options["do_expand"] = expands
            *arrived, handle, _ = buffer.dispatch(problem.x, problem.ids, problem.weights, **options)
            buffer.combine(results := _weighted(*arrived), handle)
            options["use_tma_aligned_col_major_sf"] = expands
            yield name, functools.partial(round_trip, buffer, results, options)
        buffer.destroy()
