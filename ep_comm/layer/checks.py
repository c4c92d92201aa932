"""What `MoE` requires of its arguments, and of its experts whenever they or the placement change."""

import math
import numbers
from collections.abc import Sequence

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.planning import check_layout
from ep_comm.data.errors import ArgumentError
from ep_comm.data.placement import Placement
from ep_comm.data.quantized import describe
from ep_comm.experts import Experts
from ep_comm.layer.local_runner import MOST_EXPERTS
from ep_comm.layer.rebalancing import TORN
from ep_kernels.experts.arguments import MOST_HOPPER_SLOTS
from ep_kernels.runtime.launch import architecture


def check_callables(experts: object, shared_expert: object) -> None:
    if not callable(experts):
        raise ArgumentError(f"experts must be callable, such as ep_comm.Experts(weights), not {describe(experts)}")
    if shared_expert is not None and not callable(shared_expert):
        raise ArgumentError(f"shared_expert must be callable, not {describe(shared_expert)}")


def checked_scaling(scaling: object) -> float:
    if not isinstance(scaling, numbers.Real) or isinstance(scaling, bool) or not math.isfinite(scaling):
        raise ArgumentError(f"routed_scaling_factor must be a finite number, not {scaling!r}")
    return float(scaling)


def check_counts(
    comm: Communicator | None, held: Sequence[int] | None, num_experts: int | None, zero_experts: int | None
) -> None:
    least = 1 + max(held or [0])
    if num_experts is not None and (type(num_experts) is not int or not least <= num_experts <= MOST_EXPERTS):
        raise ArgumentError(f"num_experts must be an int from {least} to {MOST_EXPERTS}, not {num_experts!r}")
    if zero_experts is not None and (type(zero_experts) is not int or not 0 <= zero_experts <= 2**20):
        raise ArgumentError(f"zero_experts must be an int from 0 to {2**20}, not {zero_experts!r}")
    if comm is None:
        if zero_experts and num_experts is None:
            raise ArgumentError("zero_experts needs num_experts, which is the first of their ids")
        return
    for name, value in (("num_experts", num_experts), ("zero_experts", zero_experts)):
        if value not in (None, getattr(comm.config, name)):
            raise ArgumentError(f"{name} is {value}, but the communicator's is {getattr(comm.config, name)}")


def check_batch_options(comm: Communicator | None, placement: object, layout: object, alignment: object) -> None:
    check_layout(layout, alignment)
    if comm is None and (placement is not None or layout != "rows"):
        raise ArgumentError("placement and layout go to a communicator's prepare, but comm is None")


def check_whole(experts: object) -> None:
    if isinstance(experts, Experts) and TORN in experts.expert_ids:
        raise ArgumentError("a rebalance was cut short while it wrote these experts' weights; load them again")


def check_against(comm: Communicator, placement: Placement, experts: Experts) -> None:
    config, served = comm.config, placement.local_experts
    if list(experts.expert_ids) != served:
        raise ArgumentError(
            f"the weights hold experts {list(experts.expert_ids)}, but rank {comm.rank} serves {served}; "
            "load them with the placement's local_experts, and change a layer's placement with rebalance"
        )
    if experts.hidden_size not in (config.hidden_size, config.padded_size) or experts.hidden_size > config.output_size:
        raise ArgumentError(
            f"the experts' hidden size is {experts.hidden_size}, but the communicator has hidden_size "
            f"{config.hidden_size}, padded_size {config.padded_size} and output_size {config.output_size}"
        )
    if config.batch_invariant and experts.batch_invariant and experts.backend == "triton" and experts.loop == "auto":
        if len(served) > MOST_HOPPER_SLOTS and architecture(comm.device) == 90:
            raise ArgumentError(
                f"the Hopper loop takes {MOST_HOPPER_SLOTS} experts a rank, so these {len(served)} would get other "
                "bits than on more ranks; pass loop='plain' to Experts, on any number of ranks"
            )
    if experts.dtype != config.dtype:
        raise ArgumentError(f"the experts' dtype is {experts.dtype}, but the communicator's is {config.dtype}")
    if experts.device != comm.device:
        raise ArgumentError(f"the experts are on {experts.device}, but the communicator is on {comm.device}")


def checked_part_tokens(comm: Communicator | None, part_tokens: object) -> int | None:
    if part_tokens is None:
        return None
    if not isinstance(part_tokens, numbers.Integral) or isinstance(part_tokens, bool) or int(part_tokens) < 1:
        raise ArgumentError(f"part_tokens must be a positive integer, not {part_tokens!r}")
    if comm is None or comm.config.max_in_flight < 2:
        raise ArgumentError("part_tokens keeps two parts in flight, so it needs max_in_flight=2 or more")
    return int(part_tokens)
