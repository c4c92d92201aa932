"""One round trip in the form that transports take, and the checks of its tensors."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.device_table import DeviceTable
from ep_comm.data.errors import ArgumentError
from ep_comm.data.placement import Placement, fingerprint
from ep_comm.data.quantized import GlobalScale, describe
from ep_comm.data.route import KeptRoute, Route
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import round_up

Tag = int | str | None
ExtrasLayout = tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]

ID_DTYPES = (torch.int32, torch.int64, torch.uint32)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NO_TAG = -(2**63)
FORMAT_BITS = 8
NO_ROWS, NO_RETURN = 128, 64
"""Added to a format's code."""
# The largest prime that fits beside a format's code in an int32.
HISTORY_MODULUS = 2**23 - 15


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class StepPlan:
    """What all steps of one shape have in common. It is checked once, and transports keep their launches by it."""

    lane: int
    token_count: int
    max_tokens: int
    is_bounded: bool
    """The caller gave `max_tokens`."""
    slots: int
    picks_per_slot: float
    """If routing were even."""
    format: str
    format_code: int
    encoding: Encoding
    """What the transport delivers: `batch_encoding`, but with row-major scales if the rows will be arranged."""
    batch_encoding: Encoding
    is_quantized: bool
    """`x` and its row-major scales are in `encoding` already, and `padded_size` wide."""
    layout: str
    alignment: int
    exact: bool
    is_arranged: bool
    """The batch is made from what the transport delivers, and is not that itself."""
    zero_dead_rows: bool
    lists_picks: bool
    """The dispatch lists the picks by slot, and the return adds up a result for each."""
    sends_rows: bool
    """Otherwise only the picks travel."""
    returns: bool
    """Otherwise the step ends when its batch has arrived."""
    fixed_rows: int
    """If not 0, the batch has this many rows on every transport. In "rows", the live ones then come first."""

    @property
    def has_gaps(self) -> bool:
        """Dead rows follow each slot's, and must be cleared."""
        return self.layout == "sorted" and self.alignment > 1


class Extras(NamedTuple):
    rows: torch.Tensor
    """One padded row of bytes for each token."""
    layout: ExtrasLayout
    code: int


class Target(NamedTuple):
    """A sorted or masked batch that is not filled yet."""

    batch: Batch
    extras: torch.Tensor | None
    positions: torch.Tensor
    """The kernel needs these even where the route keeps others."""
    arguments: tuple[tuple[int, ...], tuple[int, ...]]
    """Its `Fields`, and the `Arrangement`."""


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    """One round trip: its plan, its route, and the call's tensors, which are checked, contiguous and aligned."""

    plan: StepPlan
    route: Route
    placement: Placement
    table: DeviceTable
    load: torch.Tensor
    """Counts the picks that arrive."""
    x: torch.Tensor | None
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    tag: Tag
    tag_code: int
    format_field: int
    """Of the header. It also carries the hash of the calls that led up to this step."""
    x_scales: torch.Tensor | None = None
    along: KeptRoute | None = None
    """The route of an earlier step, if this one takes it again."""
    global_scale: GlobalScale = None
    extras: Extras | None = None
    target: Target | None = None
    """For the wait half of a transport that `arranges` this step."""
    result_weights: torch.Tensor | None = None
    """For the return: fp32, one for each result, if the results lack them."""
    picks_at_home: tuple[torch.Tensor, torch.Tensor] | None = None
    """For a return by pick: int64 ids and fp32 weights [tokens, top_k], to add in place of those that were sent."""


def check_tensor(
    name: str, value: Any, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], on: torch.device
) -> None:
    if not isinstance(value, torch.Tensor) or value.shape != shape or value.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise ArgumentError(f"{name} must be {wanted} of shape {list(shape)}, not {describe(value)}")
    if value.layout is not torch.strided:
        raise ArgumentError(f"{name} must be a dense tensor, not {value.layout}")
    if value.device != on:
        raise ArgumentError(f"{name} is on {value.device}, but the communicator is on {on}")


def refuse_gradients(name: str, value: torch.Tensor) -> None:
    if value.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{name} requires grad, but this step takes no part in autograd. It does if x or topk_weights requires "
            "grad in prepare. For inference, use torch.no_grad()"
        )


def check_writable(out: torch.Tensor) -> None:
    if not out.is_contiguous() and any(
        size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True)
    ):
        raise ArgumentError("out is an expanded tensor, whose elements share memory")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ArgumentError("out was made under torch.inference_mode, and can't be written outside it")


def check_inputs(
    config: Config, device: torch.device, x: Any, topk_ids: Any, topk_weights: Any, is_quantized: bool = False
) -> int:
    """Returns the number of tokens."""
    if not isinstance(x, torch.Tensor) or x.dim() != 2:
        raise ArgumentError(f"x must have shape [tokens, {config.hidden_size}], not {describe(x)}")
    tokens = x.shape[0]
    if not is_quantized:
        check_tensor("x", x, (tokens, config.hidden_size), (config.dtype,), device)
    check_tensor("topk_ids", topk_ids, (tokens, config.top_k), ID_DTYPES, device)
    check_tensor("topk_weights", topk_weights, (tokens, config.top_k), WEIGHT_DTYPES, device)
    if tokens > config.max_tokens_per_rank:
        raise ArgumentError(
            f"x has {tokens} tokens, over the capacity max_tokens_per_rank={config.max_tokens_per_rank}"
        )
    return tokens


def check_max_tokens(config: Config, max_tokens: Any, tokens: int) -> int:
    if max_tokens is None:
        return config.max_tokens_per_rank
    if type(max_tokens) is not int and (not isinstance(max_tokens, numbers.Integral) or isinstance(max_tokens, bool)):
        raise ArgumentError(f"max_tokens must be an integer, not {describe(max_tokens)}")
    if not tokens <= int(max_tokens) <= config.max_tokens_per_rank:
        raise ArgumentError(
            f"max_tokens is {max_tokens}, but must be between this rank's {tokens} tokens "
            f"and max_tokens_per_rank={config.max_tokens_per_rank}"
        )
    return int(max_tokens)


def encode_tag(tag: Tag) -> int:
    """An int64 for the header. Integers stand for themselves; strings are hashed below them."""
    if tag is None:
        return _NO_TAG
    if type(tag) is int and 0 <= tag < 2**63:
        return tag
    if isinstance(tag, str):
        return _NO_TAG + max(fingerprint(tag), 1)
    if not isinstance(tag, numbers.Integral) or not -(2**62) <= int(tag) < 2**63:
        raise ArgumentError(f"tag must be a string or an integer between -2**62 and 2**63, not {tag!r}")
    return int(tag)


def decode_tag(code: int, known: Mapping[str, int]) -> str:
    if code >= -(2**62):
        return str(code)
    names = {_NO_TAG: "None"} | {value: repr(name) for name, value in known.items()}
    return names.get(code, "a string that this rank has not used, or that of a MoE with no tag")


def pack_extras(config: Config, device: torch.device, extras: Mapping[str, torch.Tensor], tokens: int) -> Extras:
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise ArgumentError(f"extras must map names to tensors, not {describe(extras)}")
    columns, layout = [], []
    for name, tensor in sorted(extras.items()):
        if not isinstance(tensor, torch.Tensor) or tensor.shape[:1] != (tokens,) or tensor.device != device:
            raise ArgumentError(f"extras[{name!r}] must have {tokens} rows and be on {device}, not {describe(tensor)}")
        layout.append((name, tensor.dtype, tuple(tensor.shape[1:])))
        columns.append(as_bytes(tensor.detach()))
    size = sum(column.shape[1] for column in columns)
    if size > config.extra_bytes:
        raise ArgumentError(f"extras take {size} bytes a token, but Config.extra_bytes is {config.extra_bytes}")
    padding = columns[0].new_zeros((tokens, round_up(config.extra_bytes, 16) - size))
    return Extras(torch.cat((*columns, padding), dim=1), tuple(layout), fingerprint(tuple(layout)))


def unpack_extras(rows: torch.Tensor, layout: ExtrasLayout) -> dict[str, torch.Tensor]:
    extras, start = {}, 0
    for name, dtype, shape in layout:
        stop = start + math.prod(shape) * dtype.itemsize
        extras[name] = from_bytes(rows[:, start:stop], dtype).view(len(rows), *shape)
        start = stop
    return extras


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """[rows, ...] of any type as uint8 [rows, bytes]."""
    shape = (len(tensor), math.prod(tensor.shape[1:]) * tensor.dtype.itemsize)
    flat = tensor.reshape(-1)
    if not flat.numel() or flat.stride() != (1,):
        flat = flat.new_empty(flat.shape).copy_(flat)
    return flat.view(torch.uint8).view(shape)


def from_bytes(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous copy of uint8 [rows, bytes], as [rows, bytes / itemsize] of `dtype`."""
    flat = rows.new_empty(rows.numel())
    flat.view(rows.shape).copy_(rows)
    return flat.view(dtype).view(len(rows), rows.shape[1] // dtype.itemsize)
