"""How a GEMM is cut into tiles."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    """Picks of one expert."""
    outputs: int
    """Weight rows, counting both gate and up."""
    depth: int
    """Inputs per iteration."""
    warps: int = 4
    stages: int = 3
    few_rows: int = 0
    """A second, smaller height, which the kernel takes when no more picks than this are left."""
    swap: bool = True
    """Weights are the tensor cores' first operand. Heights below 64 always swap."""
    registers: int | None = None
    """A limit per thread, so that one more program fits on a multiprocessor."""
    least_saving: int = 0
    """The turns that cutting the last round's tiles into pieces must save. With 0 they are never cut."""
