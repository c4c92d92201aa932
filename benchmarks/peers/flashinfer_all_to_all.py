"""FlashInfer 0.7.8's NVLink one-sided and two-sided all-to-all, called through their compiled modules.

Its quantizers give zeros on Hopper, so the quantized formats borrow ours, and a launch that swizzles the scales.
"""

import abc
import dataclasses
import functools
import math
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers.flashinfer_swizzle import load_swizzle, swizzle
from ep_comm import Config, Quantized, UnavailableError, quantize
from ep_comm.cli.bench.round_trip import Tokens
from ep_comm.cli.bench.timing import Team
from ep_comm.data.formats import encoding_of
from ep_kernels.numerics.quantize import load_quantizer
from ep_kernels.numerics.scale_layout import SWIZZLED
from ep_kernels.numerics.sizes import round_up
from ep_kernels.runtime.launch import compile_only

VERSIONS = {"FlashInfer": "0.7.8"}
"""Its modules don't say theirs, and their arguments change between releases."""
_TIMEOUT_S = 5
_TWO_SIDED = "nvlink_two_sided_alltoall"
# A tensor over memory that other GPUs map doesn't keep it alive.
_MAPPED: list[Any] = []


@dataclasses.dataclass(frozen=True)
class Rows:
    activations: Quantized
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    expert_output: torch.Tensor


@functools.cache
def load_module(name: str) -> Any:
    """`name`.so from a folder on the import path."""
    path = next((path for folder in sys.path if (path := Path(folder) / f"{name}.so").exists()), None)
    if path is None:
        raise UnavailableError(f"FlashInfer's {name}.so was not found; name its folder with --peers")
    try:
        import tvm_ffi
    except ImportError as error:
        raise UnavailableError(f"FlashInfer's modules need apache-tvm-ffi: {error}") from error
    return tvm_ffi.load_module(str(path.resolve()))


def compile_borrowed(config: Config, format: str, sm: int) -> None:
    """Fill Triton's cache with the kernels that we lend it for `format`."""
    encoding, cpu = encoding_of(format, config.dtype), torch.device("cpu")
    with compile_only(sm):
        if not encoding.is_plain:
            load_quantizer(encoding.row_major, config.dtype, config.hidden_size, cpu, sm)
        if encoding.scale_layout == SWIZZLED:
            load_swizzle(encoding.scale_columns(config.hidden_size), cpu, sm)


def new_workspace(team: Team, size: int) -> torch.Tensor:
    """Zeroed uint8 [ranks, bytes], in which each row is one rank's memory."""
    if team.virtual:
        return torch.zeros((team.size, round_up(size, 4096)), dtype=torch.uint8, device=team.device)
    try:
        from flashinfer.comm.mnnvl import MnnvlMemory
        from flashinfer.moe_ep.backends.split.comm.nvlink_common import mnnvl_mapping_and_config
        from flashinfer.moe_ep.config import BootstrapConfig
    except ImportError as error:
        raise UnavailableError(f"between GPUs, FlashInfer needs flashinfer-python 0.7.8 installed: {error}") from error
    [rank] = team.local_ranks
    mapping, settings = mnnvl_mapping_and_config(BootstrapConfig(team.size, rank))
    MnnvlMemory.initialize()
    MnnvlMemory.set_comm_from_config(mapping, settings)
    memory = MnnvlMemory(mapping, size)
    _MAPPED.append(memory)
    workspace = memory.as_torch_strided_tensor(torch.uint8)
    workspace[rank].zero_()
    return workspace


@functools.cache
def _limit_multiprocessors(count: int) -> None:
    """The module allows this only before its first use."""
    load_module(_TWO_SIDED).set_moe_max_usable_sm_count(count)


class FlashInferRank(abc.ABC):
    most_rounds = 100
    """In one graph."""

    def __init__(self, module: Any, config: Config, rank: int, size: int, *memory: torch.Tensor) -> None:
        import tvm_ffi

        self._module, self._config, self._rank, self._size, self._memory = module, config, rank, size, memory
        self.on_current_stream = tvm_ffi.use_torch_stream

    def dispatch(self, tokens: Tokens) -> Rows:
        encoding = encoding_of(tokens.format, tokens.x.dtype)
        sent, payloads = None, [tokens.x]
        if not encoding.is_plain:
            sent = quantize(tokens.x, tokens.format.removesuffix("_swizzled"), tokens.global_scale)
            payloads = [tensor.view(torch.uint8) for tensor in (sent.values, sent.scales) if tensor is not None]
        with self.on_current_stream():
            values, *scales, ids, weights, expert_output = self._send(payloads, tokens.topk_ids, tokens.topk_weights)
        laid_out = None
        if scales:
            laid_out = (swizzle(scales[0]) if encoding.scale_layout == SWIZZLED else scales[0]).view(
                encoding.scale_dtype
            )
        activations = Quantized(tokens.format, values.view(encoding.value_dtype), laid_out, tokens.global_scale)
        return Rows(activations, ids, weights, expert_output)

    def combine(self, partial: torch.Tensor, out: torch.Tensor) -> None:
        with self.on_current_stream():
            self._send_back(partial, out)

    def check(self) -> None:
        """FlashInfer reports a fault by trapping, which the next CUDA call raises."""
        torch.cuda.current_stream().synchronize()

    @abc.abstractmethod
    def _send(self, payloads: list[torch.Tensor], ids: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        """The received payloads, ids and weights, then where experts should write."""

    @abc.abstractmethod
    def _send_back(self, partial: torch.Tensor, out: torch.Tensor) -> None: ...


class OneSided(FlashInferRank):
    """With programmatic dependent launch, and experts writing into the workspace so that combine copies nothing.

    This is its fence protocol. Its sentinel protocol, for small steps, exists only on Blackwell.
    """

    @classmethod
    def connect(cls, config: Config, team: Team) -> dict[int, "OneSided"]:
        module = load_module("nvlink_one_sided_alltoall")
        names, values = module.moe_a2a_get_metainfo_index_pairs()
        index = {str(name).removeprefix("MOE_A2A_"): int(value) for name, value in zip(names, values, strict=True)}
        rows, row_bytes = team.size * config.max_tokens_per_rank, config.hidden_size * config.dtype.itemsize
        inbox_bytes = rows * (row_bytes + 8 * config.top_k) + index["MAX_PAYLOADS"] * index["WORKSPACE_ALIGNMENT"]
        layout = torch.empty(index["NUM_METAINFO_FIELDS"], dtype=torch.int64)
        sizes = (team.size, config.max_tokens_per_rank, config.top_k, inbox_bytes, rows * row_bytes)
        module.moe_a2a_get_workspace_layout(*sizes, 0, 0, False, layout)
        workspace = new_workspace(team, int(layout[index["WORKSPACE_SIZE_INDEX"]]))
        ranks = {rank: cls(module, config, rank, team.size, workspace, layout) for rank in team.local_ranks}
        for rank, peer in ranks.items():
            with peer.on_current_stream():
                module.moe_a2a_initialize(workspace, layout, rank, team.size)
        team.gather("initialized")
        return ranks

    def _view(self, offset: int, like: torch.Tensor, count: int) -> torch.Tensor:
        shape = (self._size * count, like.shape[1])
        data = self._memory[0][self._rank, offset : offset + math.prod(shape) * like.element_size()]
        return data.view(like.dtype).view(shape)

    def _send(self, payloads: list[torch.Tensor], ids: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        config, count, payloads = self._config, len(ids), [*payloads, ids, weights]
        offsets, self._outbox, _ = self._module.moe_a2a_dispatch(
            *(ids, payloads, *self._memory, count, self._rank, self._size, config.top_k, config.num_experts),
            *(None, False, -1, -1),  # No load statistics, no counted writes; ids are cleaned by the next launch.
            *(False, False, None, _TIMEOUT_S, True),  # No sentinel, no rank mask; dependent launch.
        )
        received = [self._view(int(offset), like, count) for offset, like in zip(offsets, payloads, strict=True)]
        by_source = received[-2].view(self._size, count, config.top_k)
        self._module.moe_a2a_sanitize_expert_ids(by_source, *self._memory, self._rank, config.num_experts, True)
        row = torch.empty((0, config.hidden_size), dtype=config.dtype)
        return [*received, self._view(int(self._outbox), row, count)]

    def _send_back(self, partial: torch.Tensor, out: torch.Tensor) -> None:
        count = len(out)
        self._module.moe_a2a_combine(
            *(partial.view(self._size, count, -1), count, *self._memory, count, self._rank, self._size),
            *(self._config.top_k, int(self._outbox), False),  # It sees for itself that `partial` is in place.
            *(False, False, False, None),  # No fp8 on the way back, no counted writes, no rank mask.
            *(out, _TIMEOUT_S, True, False),  # Dependent launch; no sentinel.
        )


class TwoSided(FlashInferRank):
    """The calls of its `NVLinkTwoSidedAlltoAll`, less the launches that rewrite unused ids and copy the output."""

    # About ten launches a round: a graph stays the size of the others'.
    most_rounds = 40

    @classmethod
    def connect(cls, config: Config, team: Team) -> dict[int, "TwoSided"]:
        module = load_module(_TWO_SIDED)
        # It takes half the multiprocessors that it is told of, and all its blocks must be resident. Left to count the
        # device's, it would deadlock on a partition. This gives it one block on each of the rank's.
        total = torch.cuda.get_device_properties(team.device).multi_processor_count
        _limit_multiprocessors(min(2 * team.multiprocessors, total))
        sizes = (module.get_moe_commworkspace_size_per_rank, module.get_moe_prepare_workspace_size_per_rank)
        memory = [new_workspace(team, size(team.size)).view(torch.uint64) for size in sizes]
        torch.cuda.synchronize()
        team.gather("initialized")
        return {rank: cls(module, config, rank, team.size, *memory) for rank in team.local_ranks}

    def _move(self, rows: torch.Tensor, source: Any, out: torch.Tensor, target: Any) -> torch.Tensor:
        """`source` and `target` are running counts by rank, and row indices."""
        self._module.moe_comm(rows, *source, out, *target, self._memory[0], self._rank, self._size)
        return out

    def _send(self, payloads: list[torch.Tensor], ids: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        config, count = self._config, len(ids)
        rows, picks = self._size * count, count * max(self._size, config.top_k)
        received_ids, received_weights = ids.new_empty(rows, config.top_k), weights.new_empty(rows, config.top_k)
        sent, arrived = ids.new_empty(self._size), ids.new_empty(self._size)
        # Each index list is followed by its scratch space.
        indices = [ids.new_empty(length) for length in (rows, rows, picks, picks, picks, picks)]
        self._module.moe_prepare(
            *(ids, weights, None, self._memory[1], received_ids, sent, arrived, *indices, received_weights, None),
            *(count, self._rank, self._size, config.num_experts, config.num_experts, config.top_k),
        )
        self._arrivals, self._returns = (arrived, indices[0]), (sent, indices[2])
        received = [
            self._move(payload, (sent, indices[4]), payload.new_empty(rows, payload.shape[1]), self._arrivals)
            for payload in payloads
        ]
        return [*received, received_ids, received_weights, ids.new_empty(rows, config.hidden_size, dtype=config.dtype)]

    def _send_back(self, partial: torch.Tensor, out: torch.Tensor) -> None:
        by_pick = partial.new_zeros(len(out), self._config.top_k, out.shape[1])
        self._move(partial, self._arrivals, by_pick.flatten(0, 1), self._returns)
        torch.sum(by_pick, dim=1, out=out)
