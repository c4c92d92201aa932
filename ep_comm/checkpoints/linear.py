"""One projection of one expert as a checkpoint stores it. Conventions read through this, whatever the layout."""

import dataclasses
import math
from collections.abc import Collection
from fractions import Fraction

import torch

from ep_comm.checkpoints.cut_files import CutTensor
from ep_comm.checkpoints.store import Store
from ep_comm.checkpoints.stored_tensor import StoredTensor
from ep_kernels.numerics.sizes import ceil_div

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
SMALLEST_SCALE = 2.0**-126
_E8M0_NAN = 255

Per = int | Fraction
"""How many weights one stored element stands for. A 32-bit word holds 32/3 weights of 3 bits."""


@dataclasses.dataclass(frozen=True)
class Linear:
    store: Store
    stem: str
    """What its tensors' names start with."""
    expert: int
    shape: tuple[int, int]
    """Outputs and inputs."""
    stacked: int = 0
    """How many experts each tensor holds along its first dimension, or 0 if it has no such dimension."""
    half: int | None = None
    """0 for the gate and 1 for up, where one tensor holds both."""
    interleaved: bool = False
    """The halves alternate row by row."""
    transposed: bool = False
    flattened: bool = False
    """The stacked experts share the first dimension with their rows."""
    endings: tuple[str, ...] = ()
    """What follows the stem in its tensors' names."""
    layer_endings: Collection[str] = ()
    """The same, for all projections of all the layer's experts."""
    window: tuple[range, range] | None = None
    """The outputs and inputs to read, starting on block boundaries; all of them by default."""
    asked_for: set[str] = dataclasses.field(default_factory=set, compare=False)
    """The names of the tensors that `tensor` has given, here or in a copy with another window."""

    @property
    def outputs(self) -> range:
        return self.window[0] if self.window else range(self.shape[0])

    @property
    def inputs(self) -> range:
        return self.window[1] if self.window else range(self.shape[1])

    def with_all_inputs(self) -> "Linear":
        return dataclasses.replace(self, window=(self.outputs, range(self.shape[1])))

    def group(self, size: int) -> int:
        """A checkpoint's group size as a `Projection.block`, where 0 means all the inputs."""
        return size if 0 < size < self.shape[1] else 0

    def _name(self, suffix: str) -> str:
        dotted = f"{self.stem}.{suffix}"
        if not self.stacked or self.stem.endswith("_linear"):
            return dotted
        # A fused weight is a bare parameter: gate_up_proj, gate_up_proj_scale_inv, gate_up_proj_bias.
        joined = f"{self.stem}_{suffix}"
        bare = self.stem + suffix.removeprefix("weight") if suffix.startswith("weight") else joined
        absent = dotted if ".weight" in self.endings else bare
        return next((name for name in (dotted, joined, bare) if name in self.store.names), absent)

    def has(self, suffix: str) -> bool:
        return self._name(suffix) in self.store.names

    def tensor(self, suffix: str, dtypes: Collection[torch.dtype] | None = None) -> StoredTensor:
        tensor = self.store.tensor(self._name(suffix))
        self.asked_for.add(tensor.name)
        if dtypes is not None and tensor.dtype not in dtypes:
            raise tensor.error(f"is {tensor.dtype}, but should be {' or '.join(map(str, dtypes))}")
        return tensor

    def _own(self, tensor: StoredTensor, *shapes: tuple[int, ...]) -> StoredTensor:
        """This expert's part of `tensor`, which must have one of `shapes`."""
        lead = (self.stacked,) if self.stacked else ()
        if isinstance(tensor, CutTensor) and tensor.shape not in shapes:
            tensor = self._joined(tensor, shapes)
        if self.flattened and tensor.shape == (self.stacked * shapes[0][0], *shapes[0][1:]):
            tensor = dataclasses.replace(tensor, shape=lead + shapes[0])
        if all(tensor.shape != lead + shape for shape in shapes):
            raise tensor.error(f"has shape {list(tensor.shape)}, but config.json calls for {list(lead + shapes[0])}")
        return tensor.entry(self.expert) if self.stacked else tensor

    def _joined(self, tensor: CutTensor, shapes: tuple[tuple[int, ...], ...]) -> CutTensor:
        if self.stacked or self.half is not None:
            raise tensor.error("is cut for tensor parallelism, which is not supported for stacked or fused weights")
        joined = next(filter(None, map(tensor.joined, shapes)), None)
        if joined is None or len(joined.shape) > 2:
            slices = ", ".join(str(list(shape)) for shape in tensor.shapes)
            raise tensor.error(f"has slices of shapes {slices}, but config.json calls for {list(shapes[0])} in all")
        return joined

    def _stored_rows(self, tensor: StoredTensor, per: Per) -> tuple[range, int]:
        """Which rows to read, and how many there are, when each stands for `per` outputs."""
        rows, count = _covering(self.outputs, per), _count(self.shape[0], per)
        if self.half is None:
            return rows, count
        if per > 1 and (self.interleaved or self.shape[0] % per):
            raise tensor.error(f"has blocks of {per} rows that mix the gate and up projections, which is not supported")
        whole = range(self.half, 2 * count, 2) if self.interleaved else range(self.half * count, 2 * count)
        return whole[rows.start : rows.stop], 2 * count

    def matrix(
        self,
        suffix: str,
        dtypes: Collection[torch.dtype],
        per: tuple[Per, Per] = (1, 1),
        *,
        transposed: bool = False,
        cell: int = 1,
    ) -> torch.Tensor:
        """The window as [outputs / per[0], inputs / per[1]]. `cell` is the size of a further, last dimension."""
        tensor = self.tensor(suffix, dtypes)
        rows, height = self._stored_rows(tensor, per[0])
        step = per[1] or self.shape[1]
        columns, width = _covering(self.inputs, step), _count(self.shape[1], step)
        if isinstance(tensor, CutTensor) and (self.shape[0] % per[0] or self.shape[1] % step):
            # Each slice may end in a part of a block, and the shapes can't tell.
            raise tensor.error("is cut for tensor parallelism, which is supported for whole blocks only")
        if cell > 1:
            return self._own(tensor, (height, width, cell)).read(rows, range(columns.start * cell, columns.stop * cell))
        if transposed != self.transposed:
            return self._own(tensor, (width, height)).read(columns, rows).T
        flat = [(height,), *[()] * (height == 1)] if width == 1 else []
        return self._own(tensor, (height, width), (height, 1, width, 1), *flat).read(rows, columns)

    def scales(
        self, suffix: str, dtypes: Collection[torch.dtype], block: tuple[int, int], *, transposed: bool = False
    ) -> torch.Tensor:
        """Finite scales, with e8m0 as uint8. Single zeros are legal: a block of zero weights has one."""
        scales = self.matrix(suffix, dtypes, block, transposed=transposed)
        if scales.dtype in E8M0:
            scales = scales.view(torch.uint8)
            invalid = scales == _E8M0_NAN
        elif scales.dtype == torch.float8_e4m3fn:
            invalid = scales.view(torch.uint8) & 0x7F == 0x7F
        else:
            invalid = ~scales.isfinite()
        if anywhere(invalid):
            raise self.tensor(suffix).error(f"holds a scale that is NaN or Inf, for expert {self.expert}")
        if scales.dtype != torch.uint8 and not _any_nonzero(scales):
            whole = dataclasses.replace(self, window=None)
            if not _any_nonzero(whole.matrix(suffix, dtypes, block, transposed=transposed)):
                raise self.tensor(suffix).error(f"holds only scales of 0, for expert {self.expert}")
        return scales

    def is_scalar(self, suffix: str) -> bool:
        return math.prod(self.tensor(suffix).shape) <= max(self.stacked, 1) * (1 if self.half is None else 2)

    def scalar(self, suffix: str, least: float = SMALLEST_SCALE) -> float:
        """A scale of the whole projection. By default, it and its reciprocal are positive and finite in fp32."""
        tensor = self.tensor(suffix, (*FLOATS, torch.float64))
        shared = math.prod(tensor.shape) == 1
        per_expert = self.stacked and tensor.shape[:1] == (self.stacked,) and 0 not in tensor.shape
        if not shared and not (per_expert and self.is_scalar(suffix)):
            raise tensor.error(f"has shape {list(tensor.shape)}, but should hold one scale for each expert")
        values = (tensor if shared else tensor.entry(self.expert)).read_flat()
        value = 1.0 if values.is_meta else values.tolist()[-1 if self.half else 0]
        if not least <= value <= 1 / SMALLEST_SCALE:
            raise tensor.error(f"is {value} for expert {self.expert}, but a scale must be positive and finite")
        return value

    def input_factors(self, suffix: str) -> torch.Tensor:
        """fp32, one for each input of the window."""
        tensor, shape = self.tensor(suffix, FLOATS), (self.shape[1],)
        factors = (tensor if tensor.shape == shape else self._own(tensor, shape)).read_flat().float()
        if anywhere(~factors.isfinite()):
            raise tensor.error(f"holds a scale that is NaN or Inf, for expert {self.expert}")
        return factors[self.inputs.start : self.inputs.stop]

    def bias(self) -> torch.Tensor | None:
        if not self.has("bias"):
            return None
        tensor = self.tensor("bias", FLOATS)
        rows, height = self._stored_rows(tensor, 1)
        return self._own(tensor, (height,)).read(rows, range(1))[:, 0].float()

    def group_index(self, suffix: str, group: int) -> torch.Tensor:
        """The scale column of each input of the window."""
        tensor = self.tensor(suffix, (torch.int32, torch.int64))
        if isinstance(tensor, CutTensor) and tensor.shape != (self.shape[1],):
            raise tensor.error("is cut for tensor parallelism, and doesn't say whose groups it numbers")
        index = self._own(tensor, (self.shape[1],)).read_flat()
        groups = ceil_div(self.shape[1], group)
        if anywhere((index < 0) | (index >= groups)):
            raise tensor.error(f"names groups {int(index.min())} to {int(index.max())}, but there are {groups}")
        return index[self.inputs.start : self.inputs.stop].int()


def anywhere(mask: torch.Tensor) -> bool:
    """False for the meta tensors of a store that reads only headers, so that checks of values pass."""
    return not mask.is_meta and bool(mask.any())


def _count(elements: int, per: Per) -> int:
    return -(-elements // per)


def _covering(elements: range, per: Per) -> range:
    return range(elements.start // per, _count(elements.stop, per))


def _any_nonzero(scales: torch.Tensor) -> bool:
    return scales.is_meta or anywhere(scales.view(torch.uint8) if scales.dtype.itemsize == 1 else scales)
