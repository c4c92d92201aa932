"""`MoE`: one layer's routed experts, behind prepare and finalize, with tensor parallelism and a shared expert."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.link import LayerLink
from ep_comm.comm.requests import Request
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError, Error
from ep_comm.data.formats import check_format
from ep_comm.data.placement import Placement, PlacementSpec
from ep_comm.data.quantized import GlobalScale, check_global_scale, describe
from ep_comm.experts import Experts
from ep_comm.layer import checks, custom_op
from ep_comm.layer.local_routing import MOST_EXPERTS, LocalRouting
from ep_comm.layer.quantizing import Quantizing
from ep_comm.layer.rebalancing import Rebalancing
from ep_comm.layer.tensor_parallel import Share, TensorParallel
from ep_comm.layer.turns import Turns
from ep_comm.layer.zero_experts import ZeroExperts, add_identity
from ep_comm.protocol import step as steps
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS

_SETUP_TIMEOUT_S = 60.0
_UNCHECKED: tuple[object, object] = (None, None)
_CPU = torch.device("cpu")
_CAPTURED: "weakref.WeakSet[MoE]" = weakref.WeakSet()


class MoE(torch.nn.Module):
    """y = routed_scaling_factor * (the routed experts, summed over `tp_group`) + shared_expert(x). Inference only.

    `experts` is an `Experts` or any callable from a batch to a partial. `format` and `global_scale` default to those
    of the checkpoint. The ranks of `tp_group` build the layer together, and all pass it the same tokens.
    `shared_expert` returns its whole result, not a shard's. `placement`, `layout` and `alignment` go to `prepare`.
    With `comm=None` tokens stay on this rank, and `num_experts` and `zero_experts` stand in for its `Config`'s.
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
        zero_experts: int | None = None,
        placement: Placement | None = None,
        layout: str = "rows",
        alignment: int = 1,
    ) -> None:
        super().__init__()
        if comm is not None and not isinstance(comm, Communicator):
            raise ArgumentError(f"comm must come from ep_comm.connect, or be None, not {describe(comm)}")
        self.comm, self.experts, self.shared_expert, self.tag = comm, experts, shared_expert, tag
        self._quantizing, self._placement = Quantizing(format, global_scale), placement
        self._layout, self._alignment = layout, alignment
        self._shard, self._slots = _shard_of(experts), experts.expert_ids if isinstance(experts, Experts) else None
        self._tensor_parallel = TensorParallel(tp_group, comm.config.timeout_s if comm else _SETUP_TIMEOUT_S)
        try:
            checks.check_callables(experts, shared_expert)
            self.routed_scaling_factor = checks.checked_scaling(routed_scaling_factor)
            steps.encode_tag(tag)
            checks.check_counts(comm, self._slots, num_experts, zero_experts)
            checks.check_batch_options(comm, placement, layout, alignment)
            self._check_experts()
            if comm is not None:
                self._tensor_parallel.check_apart_from(LayerLink(comm).process_group)
        except Error as error:
            self._tensor_parallel.refuse(error)
        served = self._slots
        if comm is not None:
            num_experts, zero_experts = comm.config.num_experts, comm.config.zero_experts
            served = tuple({expert for row in self._placement_on(comm)._table for expert in row})
        share = Share(served, self._shard, self.routed_scaling_factor, zero_experts or 0)
        everyones = self._tensor_parallel.agree(share)
        self._zero_experts = ZeroExperts(range(num_experts or 0, (num_experts or 0) + (zero_experts or 0)))
        self._local = None
        if comm is None:
            valid = range(num_experts) if num_experts else everyones or range(MOST_EXPERTS)
            self._local = LocalRouting(valid, self._slots, experts.device if isinstance(experts, Experts) else None)
        self._turns = Turns(comm.config.max_in_flight if comm else 1)
        self._output_size = comm.config.output_size if comm else None
        self._handle = custom_op.register(self._run)

    @property
    def format(self) -> str:
        return self._quantizing.follow(self.experts).format

    @format.setter
    def format(self, format: str | None) -> None:
        self._quantizing.given_format, self._checked = format, _UNCHECKED

    @property
    def global_scale(self) -> GlobalScale:
        return self._quantizing.follow(self.experts).global_scale

    @global_scale.setter
    def global_scale(self, global_scale: GlobalScale) -> None:
        self._quantizing.given_scale, self._checked = global_scale, _UNCHECKED

    @property
    def placement(self) -> Placement | None:
        """The layer's own, or else the communicator's. None with no communicator."""
        return None if self.comm is None else self._placement_on(self.comm)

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
        sizes, layout = {}, self._layout
        if self.comm is not None:
            self.comm.warm_up([self.format], layouts=[layout])
            sizes = {name: getattr(self.comm.config, name) for name in ("padded_size", "output_size")}
        if isinstance(self.experts, Experts):
            self.experts.warm_up(self.format, layout=layout, **sizes)

    def check(self) -> None:
        """Wait for the current stream, and raise any fault that the device has found, in a graph replay too."""
        if self.comm is not None:
            self.comm.check()
        if self._local is not None:
            self._local.check()

    def rebalance(self, table: PlacementSpec) -> None:
        """Move the experts' weights to where `table` puts them, then update the placement. Captured graphs follow.

        Collective over the communicator and `tp_group`, between steps. Every rank keeps its number of slots. If this
        raises, the layer either has its old placement whole or refuses to run.
        """
        if (comm := self.comm) is None:
            raise ArgumentError("rebalance needs a communicator; this layer keeps its tokens on one rank")
        placement = self._placement_on(comm)

        def take_experts(stack: contextlib.ExitStack) -> object:
            stack.enter_context(self._turns.alone(comm.config.timeout_s))
            checks.check_whole(self.experts)
            if any((other.placement is placement) != (other.experts is self.experts) for other in list(_CAPTURED)):
                raise ArgumentError(
                    "another layer shares this one's placement or its experts, but not both, and its captured graph "
                    "would be wrong after the move; give each layer its own, with comm.place"
                )
            self._checked = _UNCHECKED
            return self.experts

        Rebalancing(comm, placement, self._tensor_parallel.meet()).run(table, take_experts)

    def _placement_on(self, comm: Communicator) -> Placement:
        return LayerLink(comm).placement(self._placement)

    def _check_experts(self) -> None:
        comm, experts, format = self.comm, self.experts, self.format
        scale, device = self._quantizing.scale_for_steps, comm.device if comm else None
        if isinstance(experts, Experts):
            checks.check_whole(experts)
            experts.link.check_format(format)
            if comm is not None:
                checks.check_against(comm, list(self._placement_on(comm)._table[comm.rank]), experts)
                experts.link.expect_layer_of(comm.config.num_experts)
            elif experts.expert_ids != self._slots:
                raise ArgumentError(f"the layer was built for experts {self._slots}, not {experts.expert_ids}")
            if self._shard is not None and _shard_of(experts) != self._shard:
                raise ArgumentError(
                    f"the layer was built for (tp_rank, tp_size) {self._shard}, not {_shard_of(experts)}"
                )
            device = experts.device
        if comm is not None:
            check_format(format, comm.config.padded_size, comm.device)
        # A subclass may have a call of its own.
        self._wants_groups = bool(
            comm and type(experts) is Experts and experts.link.reads_grouped(comm.config.output_size)
        )
        self._step_format = format, check_global_scale(scale, format, device or getattr(scale, "device", _CPU))
        # A tuple, so that a module isn't registered twice.
        self._checked = (experts, self._placement_on(comm)._table if comm else None)

    @torch.no_grad()
    def _run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, max_tokens: int | None, wants_grad: bool
    ) -> torch.Tensor:
        with self._turns:
            try:
                self._check_call(wants_grad)
                sent_ids, identity_weight = self._zero_experts.split(ids, weights)
                if self.comm is None:
                    routed, shared = self._on_this_rank(x, sent_ids, weights)
                else:
                    routed, shared = self._across_ranks(self.comm, x, sent_ids, weights, max_tokens)
            except BaseException as error:
                owner = self.comm or (self.experts if isinstance(self.experts, Experts) else x)
                device = getattr(owner, "device", None)
                on_gpu = isinstance(device, torch.device) and device.type == "cuda"
                self._tensor_parallel.skip_sum(error, on_gpu)
                raise
            total = self._tensor_parallel.sum(routed, (x, ids, weights))
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            _CAPTURED.add(self)
        if identity_weight is not None:
            total = add_identity(total, x, identity_weight)
        if shared is not None:
            total = torch.add(shared, total.float(), alpha=self.routed_scaling_factor)
        elif self.routed_scaling_factor != 1:
            total = total * self.routed_scaling_factor
        return total.to(x.dtype).contiguous()

    def _check_call(self, wants_grad: bool) -> None:
        comm, (experts, table) = self.comm, self._checked
        try:
            if wants_grad:
                raise ArgumentError(
                    "an input requires grad, but ep_comm is for inference only; "
                    "call the layer under torch.no_grad() or torch.inference_mode()"
                )
            if experts is not self.experts or (comm and table is not self._placement_on(comm)._table):
                self._check_experts()
        except Error as error:
            if comm is None:
                raise
            LayerLink(comm).refuse(error)

    def _across_ranks(
        self, comm: Communicator, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, max_tokens: int | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        link, experts = LayerLink(comm), self.experts
        link.announce(int(self._handle), experts)
        options = max_tokens, False, None, self._placement, self._layout, self._alignment, False, self._wants_groups
        format, scale = self._step_format
        request, shared = Request(x, ids, weights, format, scale, self.tag, *options), None
        if self.shared_expert is None:
            batch = link.prepare(request)
        else:
            pending = link.prepare_async(request)
            try:
                shared = self._shared(x, comm.config.output_size)
            except BaseException as error:
                link.give_up(pending.wait(), "shared expert", error)
                raise
            batch = pending.wait()
        try:
            if batch._grouped is None:
                return comm.finalize(experts(batch), batch), shared
            assert isinstance(experts, Experts)
            return link.finalize_picks(experts.link.run_by_pick(batch, also_sum=link.is_observed), batch), shared
        except BaseException as error:
            link.give_up(batch, "experts", error)
            raise

    def _on_this_rank(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        assert self._local is not None
        checks.check_tokens(x, self.experts)
        routed = self._local.run(self.experts, x, ids, weights, *self._step_format)
        return routed, self._shared(x, x.shape[1])

    def _shared(self, x: torch.Tensor, width: int) -> torch.Tensor | None:
        if self.shared_expert is None:
            return None
        shared = self.shared_expert(x)
        steps.check_tensor("the shared expert's result", shared, (len(x), width), tuple(PLAIN_ELEMENTS), x.device)
        return shared


def _shard_of(experts: object) -> tuple[int, int] | None:
    return (experts.tp_rank, experts.tp_size) if isinstance(experts, Experts) else None
