"""`MoE`: one layer's routed experts, behind prepare and finalize, with tensor parallelism and a shared expert."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError, Error
from ep_comm.data.formats import check_format, encoding_of
from ep_comm.data.quantized import GlobalScale, check_global_scale, describe
from ep_comm.experts import Experts
from ep_comm.layer import custom_op
from ep_comm.layer.local_routing import MOST_EXPERTS, LocalRouting
from ep_comm.layer.tensor_parallel import Share, TensorParallel
from ep_comm.protocol import step as steps
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS

_SETUP_TIMEOUT_S = 60.0


class MoE(torch.nn.Module):
    """y = routed_scaling_factor * (the routed experts, summed over `tp_group`) + shared_expert(x). Inference only.

    `experts` is an `Experts` or any callable from a batch to a partial. `format` and `global_scale` default to those
    of the checkpoint. The ranks of `tp_group` build the layer together, and all pass it the same tokens.
    `shared_expert` returns its whole result, not a shard's. With `comm=None` tokens stay on this rank, and
    `num_experts` says which ids are valid where `experts` can't.
    """

    def __init__(
        self,
        comm: Communicator | None,
        experts: Callable[[Batch], torch.Tensor],
        format: str | None = None,
        global_scale: GlobalScale = None,
        tp_group: dist.ProcessGroup | None = None,
        shared_expert: Callable[[torch.Tensor], torch.Tensor] | None = None,
        routed_scaling_factor: float = 1.0,
        tag: steps.Tag = None,
        *,
        num_experts: int | None = None,
    ) -> None:
        super().__init__()
        if comm is not None and not isinstance(comm, Communicator):
            raise ArgumentError(f"comm must come from ep_comm.connect, or be None, not {describe(comm)}")
        self.comm, self.experts, self.shared_expert, self.tag = comm, experts, shared_expert, tag
        self._tensor_parallel = TensorParallel(tp_group, comm.config.timeout_s if comm else _SETUP_TIMEOUT_S)
        try:
            self._check_arguments(routed_scaling_factor, num_experts)
            self.routed_scaling_factor = float(routed_scaling_factor)
            self.format, self.global_scale = self._choose_format(format, global_scale)
            self._shard = _shard_of(experts)
            self._slots = _expert_ids(experts)
            self._check_experts()
            if comm is not None:
                self._tensor_parallel.check_apart_from(comm._group.process_group)
        except Error as error:
            self._tensor_parallel.refuse(error)
        served = self._slots if comm is None else tuple(expert for row in comm.placement for expert in row)
        everyones = self._tensor_parallel.agree(Share(served, self._shard, self.routed_scaling_factor))
        self._local = None
        if comm is None:
            valid = range(num_experts) if num_experts else everyones or range(MOST_EXPERTS)
            self._local = LocalRouting(valid, self._slots, experts.device if isinstance(experts, Experts) else None)
        self._output_size = comm.config.output_size if comm else None
        self._handle = custom_op.register(self._run)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = custom_op.register(self._run)  # or a compiled copy would run the original

    def extra_repr(self) -> str:
        return f"{self.comm!r}, format={self.format!r}, tp_size={self._tensor_parallel.size}"

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, max_tokens: int | None = None
    ) -> torch.Tensor:
        """`max_tokens` is the largest token count of any rank in this step, as in `prepare`."""
        inputs = (x, topk_ids, topk_weights)
        wants_grad = torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in inputs)
        if torch.compiler.is_compiling():
            return custom_op.call(self._handle, x, topk_ids, topk_weights, max_tokens, wants_grad, self._output_size)
        return self._run(x, topk_ids, topk_weights, max_tokens, wants_grad)

    def warm_up(self) -> None:
        """Compile the kernels of the communicator and of the experts for this layer's format."""
        sizes = {}
        if self.comm is not None:
            self.comm.warm_up([self.format])
            sizes = {name: getattr(self.comm.config, name) for name in ("top_k", "padded_size", "output_size")}
        if isinstance(self.experts, Experts):
            self.experts.warm_up(self.format, **sizes)

    def check(self) -> None:
        """Wait for the current stream, and raise any fault that the device has found, in a graph replay too."""
        if self.comm is not None:
            self.comm.check()
        if self._local is not None:
            self._local.check()

    def _check_arguments(self, scaling: float, num_experts: int | None) -> None:
        if not callable(self.experts):
            raise ArgumentError(
                f"experts must be callable, such as ep_comm.Experts(weights), not {describe(self.experts)}"
            )
        if self.shared_expert is not None and not callable(self.shared_expert):
            raise ArgumentError(f"shared_expert must be callable, not {describe(self.shared_expert)}")
        if not isinstance(scaling, numbers.Real) or isinstance(scaling, bool) or not math.isfinite(scaling):
            raise ArgumentError(f"routed_scaling_factor must be a finite number, not {scaling!r}")
        steps.encode_tag(self.tag)
        if num_experts is None:
            return
        least = 1 + max(_expert_ids(self.experts) or [0])
        if type(num_experts) is not int or not least <= num_experts <= MOST_EXPERTS:
            raise ArgumentError(f"num_experts must be an int from {least} to {MOST_EXPERTS}, not {num_experts!r}")
        if self.comm is not None and num_experts != self.comm.config.num_experts:
            raise ArgumentError(
                f"num_experts is {num_experts}, but the communicator's is {self.comm.config.num_experts}"
            )

    def _choose_format(self, format: str | None, global_scale: GlobalScale) -> tuple[str, GlobalScale]:
        comm, experts = self.comm, self.experts
        device = comm.device if comm else global_scale.device if isinstance(global_scale, torch.Tensor) else None
        if isinstance(experts, Experts):
            format, device = experts.format if format is None else format, experts.device
            # A scale that was calibrated for one element type is wrong for another.
            ours, theirs = encoding_of(format), encoding_of(experts.format)
            if global_scale is None and ours.has_global_scale and ours.element == theirs.element:
                global_scale = experts.global_scale
        format = "none" if format is None else format
        if comm is not None:
            check_format(format, comm.config.padded_size, comm.device)
        return format, check_global_scale(global_scale, format, device or torch.device("cpu"))

    def _check_experts(self) -> None:
        comm, experts = self.comm, self.experts
        if isinstance(experts, Experts):
            experts.link.check_format(self.format)
            if comm is not None:
                _check_against(comm, experts)
                experts.link.expect_layer_of(comm.config.num_experts)
            elif experts.expert_ids != self._slots:
                raise ArgumentError(f"the layer was built for experts {self._slots}, not {experts.expert_ids}")
            if self._shard is not None and _shard_of(experts) != self._shard:
                raise ArgumentError(
                    f"the layer was built for (tp_rank, tp_size) {self._shard}, not {_shard_of(experts)}"
                )
        # A tuple, so that a module isn't registered twice.
        self._checked = (experts, comm._placement._table if comm else None)

    @torch.no_grad()
    def _run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, max_tokens: int | None, wants_grad: bool
    ) -> torch.Tensor:
        try:
            routed, shared = self._before_the_sum(x, ids, weights, max_tokens, wants_grad)
        except BaseException as error:
            owner = self.comm or (self.experts if isinstance(self.experts, Experts) else x)
            device = getattr(owner, "device", None)
            self._tensor_parallel.skip_sum(error, on_gpu=isinstance(device, torch.device) and device.type == "cuda")
            raise
        total = self._tensor_parallel.sum(routed)
        if shared is not None:
            total = torch.add(shared, total.float(), alpha=self.routed_scaling_factor)
        elif self.routed_scaling_factor != 1:
            total = total * self.routed_scaling_factor
        return total.to(x.dtype).contiguous()

    def _before_the_sum(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, max_tokens: int | None, wants_grad: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        comm = self.comm
        try:
            if wants_grad:
                raise ArgumentError(
                    "an input requires grad, but ep_comm is for inference only; "
                    "call the layer under torch.no_grad() or torch.inference_mode()"
                )
            if self._checked[0] is not self.experts or (comm and self._checked[1] is not comm._placement._table):
                self._check_experts()
        except Error as error:
            if comm is None:
                raise
            comm._check_usable()
            comm._refuse(error)
        if comm is None:
            return self._on_this_rank(x, ids, weights)
        return self._across_ranks(comm, x, ids, weights, max_tokens)

    def _across_ranks(
        self, comm: Communicator, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, max_tokens: int | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        for observer in comm._observers:
            observer.serving(comm, int(self._handle), self.experts)
        arguments = (x, ids, weights, self.format, self.global_scale, self.tag)
        shared = None
        if self.shared_expert is None:
            batch = comm.prepare(*arguments, max_tokens=max_tokens)
        else:
            pending = comm.prepare_async(*arguments, max_tokens=max_tokens)
            try:
                shared = self._shared(x, comm.config.output_size)
            except BaseException as error:
                _give_up(comm, pending.wait(), "shared expert", error)
                raise
            batch = pending.wait()
        try:
            return comm.finalize(self.experts(batch), batch), shared
        except BaseException as error:
            if comm._death is None and batch in comm._open:
                _give_up(comm, batch, "experts", error)
            raise

    def _on_this_rank(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        assert self._local is not None
        experts = self.experts
        if isinstance(experts, Experts) and isinstance(x, torch.Tensor):
            if (x.shape[1:], x.dtype, x.device) != ((experts.hidden_size,), experts.dtype, experts.device):
                raise ArgumentError(
                    f"x must be {experts.dtype} [tokens, {experts.hidden_size}] on {experts.device}, "
                    f"not {describe(x)} on {x.device}"
                )
        routed = self._local.run(experts, x, ids, weights, self.format, self.global_scale)
        return routed, self._shared(x, x.shape[1])

    def _shared(self, x: torch.Tensor, width: int) -> torch.Tensor | None:
        if self.shared_expert is None:
            return None
        shared = self.shared_expert(x)
        steps.check_tensor("the shared expert's result", shared, (len(x), width), tuple(PLAIN_ELEMENTS), x.device)
        return shared


def _expert_ids(experts: object) -> tuple[int, ...] | None:
    return experts.expert_ids if isinstance(experts, Experts) else None


def _shard_of(experts: object) -> tuple[int, int] | None:
    return (experts.tp_rank, experts.tp_size) if isinstance(experts, Experts) else None


def _check_against(comm: Communicator, experts: Experts) -> None:
    config = comm.config
    if list(experts.expert_ids) != comm.local_experts:
        raise ArgumentError(
            f"the weights hold experts {list(experts.expert_ids)}, but rank {comm.rank} serves {comm.local_experts}; "
            "load them with experts=comm.local_experts, and again after set_placement"
        )
    if experts.hidden_size not in (config.hidden_size, config.padded_size) or experts.hidden_size > config.output_size:
        raise ArgumentError(
            f"the experts' hidden size is {experts.hidden_size}, but the communicator has hidden_size "
            f"{config.hidden_size}, padded_size {config.padded_size} and output_size {config.output_size}"
        )
    if experts.dtype != config.dtype:
        raise ArgumentError(f"the experts' dtype is {experts.dtype}, but the communicator's is {config.dtype}")
    if experts.device != comm.device:
        raise ArgumentError(f"the experts are on {experts.device}, but the communicator is on {comm.device}")


def _give_up(comm: Communicator, batch: Batch, culprit: str, error: BaseException) -> None:
    """Close a batch that will get no result, so that the peers raise instead of waiting. A lone rank stays usable."""
    if comm.size == 1:
        comm.finalize(batch.expert_output, batch)
    else:
        comm._abort(ArgumentError(f"its {culprit} raised {type(error).__name__}: {error}"), comm._open[batch])
