"""The settings that all ranks of a communicator share, their limits, and the memory that they imply."""

import copy
import dataclasses
import numbers
import os
from collections.abc import Callable
from typing import Any

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import FORMATS, encoding_of
from ep_comm.data.islands import Islands, IslandsSpec
from ep_comm.data.memory import Demand, Memory, estimate
from ep_comm.data.model.folder import HUB_OPTIONS, Folder
from ep_comm.data.model.model_config import ModelConfig, check_layer
from ep_comm.data.placement import PlacementSpec, normalize
from ep_kernels.comm.layout import LaneMap, Rows, plan_inbox, plan_rings
from ep_kernels.comm.tiles import ring_channels
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS
from ep_kernels.numerics.sizes import round_up

TRANSPORTS = ("naive", "all_to_all", "one_sided", "two_sided", "two_level")
COMBINE_FORMATS = ("none", "fp8_block", "fp8_block_ue8m0", "mxfp8")
MOST_RANKS = 512
MOST_RETURNED_PICKS = 2**19

_RANGES = {
    "hidden_size": (1, 32768),
    "num_experts": (1, 4096),
    "top_k": (1, 64),
    "max_tokens_per_rank": (1, 2**19),
    "padded_size": (1, 32768),
    "output_size": (1, 32768),
    "max_in_flight": (1, 8),
    "extra_bytes": (0, 256),
    "ring_bytes": (1, 2**40),
    "zero_experts": (0, 2**20),
    "island_bytes": (1, 2**40),
    "exchange_multiprocessors": (0, 1024),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of a model's MoE layers, and a communicator's capacity. Every rank passes an equal one."""

    hidden_size: int
    num_experts: int
    top_k: int
    max_tokens_per_rank: int = 256
    dtype: torch.dtype = torch.bfloat16
    timeout_s: float = 60.0
    placement: PlacementSpec = None
    """"linear" (the default), "round_robin", or one list of global expert ids per rank, in slot order."""
    _: dataclasses.KW_ONLY
    padded_size: int = None  # type: ignore[assignment]
    """The width of the rows that arrive, zero-padded. `hidden_size` by default."""
    output_size: int = None  # type: ignore[assignment]
    """The width of the rows that return. `hidden_size` by default."""
    max_in_flight: int = 1
    combine_format: str = "none"
    """The format in which partial sums return."""
    extra_bytes: int = 0
    """Room per token for `prepare(extras=...)`."""
    ring_bytes: int = 32 * 2**20
    """The peer memory that `two_sided` may take on each rank. Its rings never shrink below one row a slot."""
    zero_experts: int = 0
    """How many ids after `num_experts` stand for the identity, as in LongCat. `MoE` adds them without sending."""
    island_bytes: int = 2**30
    """About the most peer memory that `two_level` takes on each rank. A step that needs more crosses in rounds."""
    batch_invariant: bool = False
    """Return each pick's result, and add a token's in the router's order. Its bits then depend on those alone."""
    exchange_multiprocessors: int = 0
    """The most that the exchange's kernels take at once, so that other work can run beside them. 0 is no limit."""

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name in ("padded_size", "output_size"):
                value = self.hidden_size
            if not isinstance(value, numbers.Integral) or isinstance(value, bool):
                raise ArgumentError(f"{name} must be an integer, not {value!r}")
            if not lowest <= int(value) <= highest:
                raise ArgumentError(f"{name} is {value}, but must be between {lowest} and {highest}")
            object.__setattr__(self, name, int(value))
        if self.padded_size < self.hidden_size:
            raise ArgumentError(f"padded_size {self.padded_size} is smaller than hidden_size {self.hidden_size}")
        if not isinstance(self.dtype, torch.dtype) or self.dtype not in PLAIN_ELEMENTS:
            raise ArgumentError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {self.dtype!r}")
        if not isinstance(self.timeout_s, numbers.Real) or not 0 < float(self.timeout_s) <= 1e6:
            raise ArgumentError(f"timeout_s must be above 0 and at most 1e6 seconds, not {self.timeout_s!r}")
        if self.combine_format not in COMBINE_FORMATS:
            raise ArgumentError(f"combine_format must be one of {COMBINE_FORMATS}, not {self.combine_format!r}")
        if not isinstance(self.batch_invariant, bool):
            raise ArgumentError(f"batch_invariant must be a bool, not {self.batch_invariant!r}")
        if self.batch_invariant and (picks := self.max_tokens_per_rank * self.top_k) > MOST_RETURNED_PICKS:
            raise ArgumentError(
                f"max_tokens_per_rank times top_k is {picks}, but batch_invariant allows {MOST_RETURNED_PICKS}"
            )
        object.__setattr__(self, "timeout_s", float(self.timeout_s))
        object.__setattr__(self, "placement", normalize(self.placement, self.num_experts))

    @classmethod
    def from_model(cls, model: str | os.PathLike[str], *, layer: int | None = None, **settings: Any) -> "Config":
        """Sizes and dtype from the config.json of a Hugging Face folder or hub id. `settings` add or override.

        They may include the hub's arguments, as in `load_experts`. `layer` matters where sizes differ by layer.
        """
        if layer is not None:
            check_layer(layer)
        stored = ModelConfig(Folder(model, **{name: settings.pop(name) for name in HUB_OPTIONS if name in settings}))
        readers: dict[str, Callable[[], Any]] = {
            "hidden_size": lambda: stored.hidden_size,
            "num_experts": lambda: stored.num_experts(layer),
            "top_k": lambda: stored.top_k(layer),
            "dtype": lambda: stored.dtype or torch.bfloat16,
            "zero_experts": lambda: stored.zero_experts,
        }
        return cls(**{name: read() for name, read in readers.items() if name not in settings}, **settings)

    def memory(self, transport: str, ranks: int, *, islands: IslandsSpec = None, format: str = "none") -> Memory:
        """What `transport` needs on each of `ranks` GPUs, for steps in `format`. Allocates nothing.

        `islands` is how many there are, or their ranks, as in `comm.islands`. By default each has 8 ranks.
        """
        check_ranks(ranks)
        if transport not in TRANSPORTS:
            raise ArgumentError(f"unknown transport {transport!r}; the transports are {', '.join(TRANSPORTS)}")
        split, encoding, layout = Islands.of(islands, ranks), encoding_of(format, self.dtype), None
        if transport in ("one_sided", "two_sided"):
            layout = plan_layout(self, ranks, transport == "two_sided", sm=90)
        demand = Demand(plan_rows(self, ranks), encoding, self.max_tokens_per_rank, self.max_in_flight, split, layout)
        if transport != "two_level":
            return estimate(transport, demand)
        estimates = []
        for size, island in {len(members): index for index, members in enumerate(split.members)}.items():
            inner = island_config(self, split, island)
            layout = plan_layout(inner, size, rings=False, sm=90)
            relayed = dataclasses.replace(demand, layout=layout, island=island, round_rows=inner.max_tokens_per_rank)
            estimates.append(estimate(transport, relayed))
        return max(estimates, key=lambda memory: memory.expected)


def check_ranks(ranks: int) -> None:
    if not isinstance(ranks, int) or not 1 <= ranks <= MOST_RANKS:
        raise ArgumentError(f"there are {ranks!r} ranks, but there must be between 1 and {MOST_RANKS}")


def plan_rows(config: Config, ranks: int) -> Rows:
    return Rows.plan(
        ranks=ranks,
        experts=config.num_experts,
        top_k=config.top_k,
        hidden=config.hidden_size,
        padded=config.padded_size,
        output=config.output_size,
        dtype=config.dtype,
        returned=encoding_of(config.combine_format, config.dtype),
        extra_bytes=config.extra_bytes,
        scale_bytes=max(encoding_of(format).scale_bytes(config.padded_size) for format in FORMATS),
        by_pick=config.batch_invariant,
    )


def island_config(config: Config, islands: Islands, island: int) -> Config:
    """What `two_level` runs inside an island, where an expert is a rank and a row's picks travel as extras."""
    size = len(islands.members[island])
    changes = {
        "hidden_size": config.padded_size,
        "num_experts": size,
        "placement": None,
        "extra_bytes": round_up(8 + 8 * config.top_k, 16) + round_up(config.extra_bytes, 16),
        # Quantizing twice would double the error, so only the slowest link does it. A pick's result isn't added to.
        "combine_format": config.combine_format if len(islands) == 1 or config.batch_invariant else "none",
    }
    # The limits on what users may ask for don't apply to this one.
    inner = copy.copy(config)
    vars(inner).update(changes)
    rows = plan_rows(inner, size)
    returned = rows.top_k * rows.result_stride if rows.by_pick else size * rows.return_stride
    row_bytes = size * (rows.value_stride(rows.plain) + rows.side_stride) + returned
    # In eights, so that every round's sums start at a multiple of 16 bytes.
    fitting = max(8, config.island_bytes // (config.max_in_flight * row_bytes) // 8 * 8)
    vars(inner)["max_tokens_per_rank"] = min(fitting, islands.most_clients(island) * config.max_tokens_per_rank)
    return inner


def plan_layout(config: Config, ranks: int, rings: bool, sm: int) -> LaneMap:
    """The memory of one batch in flight on a peer-memory transport."""
    rows, capacity = plan_rows(config, ranks), config.max_tokens_per_rank
    if not rings:
        return plan_inbox(rows, capacity)
    return plan_rings(
        rows, capacity, config.ring_bytes // config.max_in_flight, min(ring_channels(ranks, sm), capacity)
    )
