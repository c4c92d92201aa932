"""The block-scaled loop's tiles. Nobody has timed them: they start from those of Triton's own Blackwell kernels.

Those multiply 128 rows by 256 outputs, 128 bytes of a row at a time, in four stages. With few rows, they make the
weights the first operand, which tensor memory needs 128 of.
"""

import dataclasses

import triton

from ep_kernels.experts import tile_choice
from ep_kernels.experts.arguments import Gemm
from ep_kernels.experts.tile_model import Demand
from ep_kernels.experts.tilings import Tiling
from ep_kernels.runtime.launch import INTERPRETER

IS_RECENT_TRITON = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
"""Triton 3.6 doesn't know sm_121's block-scaled products, and fails to compile NVFP4 where it has to emulate them."""
MOST_SHORT_PICKS = 20
"""For each slot. Up to this many, a short tile is likely to hold all of a slot's picks."""


@dataclasses.dataclass(frozen=True)
class ScaledTiling(Tiling):
    in_tensor_memory: bool = False
    """Scales are loaded in the order that is copied there, and the epilogue takes a tall tile's sums in parts."""
    mixes_elements: bool = True
    """Otherwise e2m1 weights become e4m3 in registers, for rows of e4m3."""

    widens: bool = False
    """Values times their scales are multiplied as bf16, which holds them exactly, in place of `tl.dot_scaled`."""

    @property
    def part(self) -> Tiling:
        """What the epilogue takes at once."""
        return dataclasses.replace(self, outputs=64) if self.in_tensor_memory and not self.swap else self


# A short and a tall tile, with the depth for 8-bit rows. With eight warps, a thread's share of a turn's scales would
# be too small for an asynchronous copy. Unless it is given them all, an older ptxas spills the tall one to stay at 168
# registers. A recent one spills it if it is.
SM_100 = (
    ScaledTiling(32, 128, 128, 4, 4, registers=168, in_tensor_memory=True),
    ScaledTiling(128, 256, 128, 4, 4, swap=False, registers=None if IS_RECENT_TRITON else 255, in_tensor_memory=True),
)
# The sums stay in registers, and there are 99 KB of shared memory. Triton would multiply mixed elements in bf16.
SM_120 = (
    ScaledTiling(32, 128, 128, 4, 4, registers=168, mixes_elements=False),
    ScaledTiling(128, 128, 128, 8, 3, swap=False, mixes_elements=False),
)
# Hopper is here to test sm_100's code, in as tall a tile as its registers hold.
SM_90 = (
    dataclasses.replace(SM_100[0], registers=None),
    dataclasses.replace(SM_100[1], outputs=128, warps=8, stages=3, registers=None),
)


def is_native(sm: int) -> bool:
    """Whether `tl.dot_scaled` compiles to block-scaled instructions."""
    return 100 <= sm <= 120 or (sm == 121 and IS_RECENT_TRITON)


def for_architecture(sm: int) -> tuple[ScaledTiling, ScaledTiling]:
    """The interpreter follows sm_100, so that the CPU tests the same addresses."""
    return SM_100 if sm == INTERPRETER else SM_90 if sm < 100 else SM_100 if sm < 120 else SM_120


def choose(gemm: Gemm, demand: Demand | None, sm: int) -> ScaledTiling:
    """With no `demand`, a row's sums are made in one way whatever else is in the batch."""
    if gemm.source.encoding.is_plain:
        return ScaledTiling(**dataclasses.asdict(tile_choice.choose(gemm, demand, sm)))
    short, tall = for_architecture(sm)
    tiling = short if demand is not None and demand.picks <= MOST_SHORT_PICKS else tall
    encoding = gemm.source.encoding
    # Where the operands pass through registers, twice as many 4-bit values would spill.
    depth = tiling.depth * (encoding.packing if tiling.in_tensor_memory else 1)
    widens = encoding.scale == "e4m3" and not (IS_RECENT_TRITON or is_native(sm))
    return dataclasses.replace(tiling, depth=depth, widens=widens)
