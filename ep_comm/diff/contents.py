"""What a recording's files must hold. The checks index and allocate by these values, so none is taken on trust."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ep_comm.data.batch import LAYOUTS
from ep_comm.data.config import COMBINE_FORMATS
from ep_comm.data.formats import FORMATS, encoding_of
from ep_comm.diff.files import Unreadable
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS

Tensors = dict[str, torch.Tensor]
_MOST_RANKS, _MOST_IDS, _MOST_ROWS = 2**16, 2**20, 2**26
_MOST_UNBACKED_SCALES, _MOST_PICKS = 2**22, 64
_FLOATS, _INTEGERS = (*PLAIN_ELEMENTS, torch.float64), (torch.int32, torch.int64)
_TYPES = {
    **dict.fromkeys(("x", "partial", "y"), tuple(PLAIN_ELEMENTS)),
    **dict.fromkeys(("topk_weights", "global_scale"), _FLOATS),
    **dict.fromkeys(("source", "starts", "counts"), _INTEGERS),
    "topk_ids": (torch.int32,),
    "rows": (torch.int64,),
    "padding": (torch.bool,),
}
_OF_A_CALL = ("size", "placement", "num_experts", "by_pick")
_OF_A_RANK = ("experts", "layout", "ends_only", "transport", "own_quantizer", "combine_format", "tp_rank", "tp_size")


@dataclasses.dataclass(frozen=True)
class Info:
    """A file's metadata. Keys that later releases add are ignored."""

    size: int
    call: int
    layer_from: str
    transport: str
    experts: list
    own_quantizer: bool
    format: str
    expects: str
    combine_format: str
    tag: int | str | None = None
    row_count: int = 0
    ends_only: bool = False
    intermediate_format: str | None = None
    tp_rank: int | None = None
    tp_size: int | None = None
    placement: list | None = None
    layout: str = "rows"
    num_experts: int | None = None
    needs_matching: bool = False
    unweighted: bool = False
    hides_picks: bool = False
    unlike_model: str | None = None
    input_format: str = "none"
    unchecked_sums: str | None = None
    possible_gain: float | None = None
    by_pick: bool = False

    @classmethod
    def parse(cls, raw: Any) -> "Info":
        values = {}
        for field in dataclasses.fields(cls):
            value = values[field.name] = raw.get(field.name, field.default) if isinstance(raw, dict) else raw
            require(isinstance(value, field.type), f"its {field.name}")  # type: ignore[arg-type]
            require(type(value) is not int or field.name == "tag" or 0 <= value < 2**63, f"its {field.name}")
        info = cls(**values)
        require(0 < info.size <= _MOST_RANKS, "its size")
        require(info.row_count <= _MOST_ROWS, "its row_count")
        require((info.tp_rank or 0) < (1 if info.tp_size is None else info.tp_size) <= _MOST_RANKS, "its shard")
        require(info.num_experts is None or 0 < info.num_experts <= _MOST_IDS, "its num_experts")
        require(info.possible_gain is None or 0 < info.possible_gain < math.inf, "its possible_gain")
        require(not info.placement or len(info.placement) == info.size, "its placement")
        for experts in (info.experts, *(info.placement or ())):
            require(isinstance(experts, list) and all(type(expert) is int for expert in experts), "a list of experts")
            _require_ids(all(0 <= expert < (info.num_experts or _MOST_IDS) for expert in experts))
        if info.layout not in LAYOUTS:
            raise Unreadable(f"uses the layout {info.layout!r}, which this ep_comm doesn't know; upgrade ep_comm")
        for format in (
            info.format,
            info.expects,
            info.combine_format,
            info.input_format,
            info.intermediate_format or "none",
        ):
            if format not in FORMATS:
                raise Unreadable(f"uses the format {format!r}, which this ep_comm doesn't know; upgrade ep_comm")
        require(not info.by_pick or info.layout != "rows", "its layout")
        require(info.combine_format in COMBINE_FORMATS, "its combine_format")
        return info


def require(condition: bool, what: str) -> None:
    if not condition:
        raise Unreadable(f"is damaged: {what} is missing or malformed")


def _require_ids(condition: bool) -> None:
    if not condition:
        raise Unreadable("is damaged: it holds an id that is no expert's")


def _require_matrices(tensors: Tensors, *names: str, rows: int | None = None) -> None:
    for name in names:
        require(name in tensors and tensors[name].dim() == 2 and tensors[name].shape[1] > 0, name)
        require(len(tensors[name]) == (len(tensors[names[0]]) if rows is None else rows), name)
    if "topk_weights" in names:
        require(tensors["topk_ids"].shape == tensors["topk_weights"].shape, "topk_weights")


def check_stage(stage: str, tensors: Tensors, info: Info, rows: int | None) -> None:
    """`rows` is how many the stage must have, if an earlier one says."""
    for name in _TYPES.keys() & tensors.keys():
        require(tensors[name].dtype in _TYPES[name], f"the type of {name}")
    require("global_scale" not in tensors or tensors["global_scale"].shape == (1,), "global_scale")
    if stage == "input":
        _require_matrices(tensors, "x", "topk_ids", "topk_weights")
        ids = tensors["topk_ids"]
        require("padding" not in tensors or tensors["padding"].shape == (len(ids),), "padding")
        # Only our own transports record a placement. Other libraries have their own ids for padding.
        if info.placement:
            _require_ids(bool(((ids >= -1) & (ids < (info.num_experts or _MOST_IDS))).all()))
    elif stage == "received":
        _check_received(tensors, info)
    elif stage == "experts":
        _require_matrices(tensors, "partial", rows=rows)
        weights = tensors.get("topk_weights")
        require(weights is None or weights.shape == (len(tensors["partial"]), 1), "topk_weights")
        require(weights is None or info.layout != "rows", "its layout")
    else:
        has_picks = bool(tensors.keys() & {"topk_ids", "topk_weights"})
        _require_matrices(tensors, "y", *("topk_ids", "topk_weights") * has_picks, rows=rows)
        require(not has_picks or (info.by_pick and tensors["topk_ids"].shape[1] <= _MOST_PICKS), "topk_ids")


def _check_received(tensors: Tensors, info: Info) -> None:
    require("rows" in tensors and tensors["rows"].dim() == 1, "rows")
    rows = tensors["rows"]
    require(bool(((rows >= 0) & (rows < info.row_count)).all()) and len(rows.unique()) == len(rows), "rows")
    lacks_weights = info.needs_matching and info.layout != "rows" and "topk_weights" not in tensors
    _require_matrices(tensors, "values", "topk_ids", *["topk_weights"] * (not lacks_weights), rows=len(rows))
    require("source" not in tensors or tensors["source"].shape == (len(rows), 2), "source")
    if info.layout != "rows":
        require(tensors["topk_ids"].shape[1] == 1 and ("source" in tensors or info.needs_matching), "topk_ids")
        for name in ("counts", "starts"):
            require(name in tensors and tensors[name].shape == (len(info.experts),), name)
    if "scales" in tensors and (encoding := encoding_of(info.expects)).has_scales:
        # Another library may really deliver too few scales. That is a finding, within what memory allows.
        due = info.row_count * encoding.scale_columns(tensors["values"].shape[1] * encoding.packing)
        require(due <= max(_MOST_UNBACKED_SCALES, 16 * tensors["scales"].nbytes), "its row_count")
        require(not info.own_quantizer or info.row_count <= tensors["scales"].nbytes, "its row_count")


class StageFile(NamedTuple):
    rank: int
    stage: str
    tensors: Tensors
    info: Info


def _claims(file: StageFile) -> Iterator[tuple[tuple[str, int | None], object]]:
    """Each fact that other files also state, with the rank that it is about."""
    yield from (((name, None), getattr(file.info, name)) for name in _OF_A_CALL)
    yield from (((name, file.rank), getattr(file.info, name)) for name in _OF_A_RANK)
    if file.stage != "input":
        yield ("row_count", file.rank), file.info.row_count or None
        yield from (((name, file.rank), getattr(file.info, name)) for name in ("format", "expects"))
    else:
        shapes = (getattr(file.tensors.get(name), "shape", ())[1:] for name in ("x", "topk_ids"))
        yield ("hidden size or top-k", None), tuple(shapes)


def outvoted(call: list[StageFile]) -> dict[tuple[int, str], str]:
    """By rank and stage: the fact on which a file contradicts most other files of its call."""
    votes: dict[object, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    claims = [(file, fact, repr(value)) for file in call for fact, value in _claims(file) if value is not None]
    for _, fact, value in claims:
        votes[fact][value] += 1
    return {
        (file.rank, file.stage): fact[0] for file, fact, value in claims if value != votes[fact].most_common()[0][0]
    }
