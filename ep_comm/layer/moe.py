"""`MoE`: one layer's routed experts, behind prepare and finalize, with tensor parallelism and a shared expert."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.link import LayerLink
from ep_comm.comm.requests import Caller, Request, check_bool
from ep_comm.data.batch import Batch
from ep_comm.data.device_table import is_capturing
from ep_comm.data.errors import ArgumentError, Error
from ep_comm.data.formats import check_format
from ep_comm.data.placement import Placement, PlacementSpec
from ep_comm.data.quantized import GlobalScale, check_global_scale, describe
from ep_comm.experts import Experts
from ep_comm.layer import checks, custom_op, gradients
from ep_comm.layer.host_sums import Tokens
from ep_comm.layer.local_routing import MOST_EXPERTS, LocalRouting
from ep_comm.layer.quantizing import Quantizing
from ep_comm.layer.rebalancing import Rebalancing
from ep_comm.layer.shares import Share
from ep_comm.layer.tensor_parallel import TensorParallel
from ep_comm.layer.turns import Turns
from ep_comm.layer.zero_experts import ZeroExperts, add_identity
from ep_comm.protocol import step as steps
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS

_Experts = Callable[[Batch], torch.Tensor]
_SharedExpert = Callable[[torch.Tensor], torch.Tensor]
_SETUP_TIMEOUT_S = 60.0
_UNCHECKED: tuple[object, object] = (None, None)
_CPU = torch.device("cpu")
_CAPTURED: "weakref.WeakSet[MoE]" = weakref.WeakSet()
_CAPTURED_ATTRIBUTES = ("experts", "shared_expert", "routed_scaling_factor", "tag", "format", "global_scale")


class MoE(torch.nn.Module):
    """y = routed_scaling_factor * (the routed experts, summed over `tp_group`) + shared_expert(x). Inference only.

    `experts` is an `Experts` or any callable from a batch to a partial. `format` and `global_scale` default to those
    of the checkpoint. The ranks of `tp_group` build the layer together, and all pass it the same tokens.
    `shared_expert` returns its whole result, not a shard's. `placement`, `layout` and `alignment` go to `prepare`.
    With `comm=None` tokens stay on this rank, and `num_experts` and `zero_experts` stand in for its `Config`'s.
    `allow_missing_experts` says that experts which no rank serves are meant to add zero.
    """

    def __init__(
        self,
        comm: Communicator | None,
        experts: _Experts,
        format: str | None = None,
        global_scale: GlobalScale = None,
        tp_group: dist.ProcessGroup | None = None,
        shared_expert: _SharedExpert | None = None,
        routed_scaling_factor: float = 1.0,
        tag: steps.Tag = None,
        *,
        num_experts: int | None = None,
        zero_experts: int | None = None,
        placement: Placement | None = None,
        layout: str = "rows",
        alignment: int | None = None,
        allow_missing_experts: bool = False,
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
            allow_missing_experts = check_bool("allow_missing_experts", allow_missing_experts)
            self._check_experts()
            if comm is not None:
                self._tensor_parallel.check_apart_from(LayerLink(comm).process_group)
        except Error as error:
            self._tensor_parallel.refuse(error)
        if comm is not None:
            num_experts, zero_experts = comm.config.num_experts, comm.config.zero_experts
        self._zero_experts = ZeroExperts(range(num_experts or 0, (num_experts or 0) + (zero_experts or 0)))
        # With no communicator, num_experts itself says that some are missing, unless it is there for the zero experts.
        self._needed = 0 if allow_missing_experts or not (comm or zero_experts) else num_experts or 0
        everyones = self._tensor_parallel.agree(self._share())
        self._local, self._name = None, ""
        self._caller: Caller | None = None
        if comm is None:
            valid = range(num_experts) if num_experts else everyones or range(MOST_EXPERTS)
            self._local = LocalRouting(valid, self._slots, self._device)
        else:
            self._name, self._caller = LayerLink(comm).enrol(self._placement_on(comm), tag)
        if self._device is not None:
            self._tensor_parallel.warm_up(self._device)
        self._note_checked()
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

    @property
    def _device(self) -> torch.device | None:
        return self.comm.device if self.comm else self.experts.device if isinstance(self.experts, Experts) else None

    def __setattr__(self, name: str, value: Any) -> None:
        is_watched = name in _CAPTURED_ATTRIBUTES and self in _CAPTURED
        before = getattr(self, name) if is_watched else None
        super().__setattr__(name, value)
        if is_watched and not _is_same(before, getattr(self, name)):
            self._retire_graphs()

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        super().add_module(name, module)
        if name in _CAPTURED_ATTRIBUTES and self in _CAPTURED:
            self._retire_graphs()

    def _retire_graphs(self) -> None:
        _CAPTURED.discard(self)
        if self._caller is not None:
            self._caller.holder.retire()
        if self._local is not None:
            self._local.retire()

    def _note_capture(self) -> None:
        _CAPTURED.add(self)
        # A TP group compares its placements in every sum.
        if self._caller is not None and self._tensor_parallel.size == 1:
            self._caller.holder.table.expect_served(frozenset(range(self._needed)))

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
        in_grad_mode = torch.is_grad_enabled()
        wants_grad = in_grad_mode and any(getattr(tensor, "requires_grad", False) for tensor in inputs)
        if torch.compiler.is_compiling():
            return custom_op.call(self._handle, *inputs, max_tokens, wants_grad, in_grad_mode, self._output_size)
        return self._run(*inputs, max_tokens, wants_grad, in_grad_mode)

    def warm_up(self) -> None:
        """Compile the kernels of the communicator and of the experts for this layer's format."""
        sizes, layout = {}, self._layout
        if self.comm is not None:
            self.comm.warm_up([self.format], layouts=[layout])
            config = self.comm.config
            sizes = {"padded_size": config.padded_size, "output_size": config.output_size}
            self._tensor_parallel.warm_up(self.comm.device, config.hidden_size * config.dtype.itemsize, config.top_k)
        if isinstance(self.experts, Experts):
            self.experts.warm_up(self.format, layout=layout, **sizes)

    def check(self) -> None:
        """Wait for the current stream, and raise any fault that the device has found, in a graph replay too."""
        if self.comm is not None:
            self.comm.check()
        self._tensor_parallel.check()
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

        Rebalancing(comm, placement, self._name, self._tensor_parallel).run(table, take_experts)

    def _placement_on(self, comm: Communicator) -> Placement:
        return LayerLink(comm).placement(self._placement)

    def _share(self) -> Share:
        slots = None if self._slots is None else frozenset(self._slots)
        served = slots if self.comm is None else self._placement_on(self.comm).served
        shard = _shard_of(self.experts) or self._shard
        return Share(served, shard, self._needed, self.routed_scaling_factor, len(self._zero_experts.ids))

    def _note_checked(self) -> None:
        # A tuple, so that a module isn't registered twice.
        self._checked = self.experts, self.comm and self._placement_on(self.comm).experts_by_rank

    def _check_experts(self) -> None:
        comm, experts, format = self.comm, self.experts, self.format
        scale, device = self._quantizing.scale_for_steps, comm.device if comm else None
        if isinstance(experts, Experts):
            checks.check_whole(experts)
            experts.link.check_format(format)
            if comm is not None:
                checks.check_against(comm, list(self._placement_on(comm).experts_by_rank[comm.rank]), experts)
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
        # Our own experts write no row past a slot's count, so they need no room for that.
        self._step_alignment = self._alignment
        if self._alignment is None and self._layout == "masked" and type(experts) is Experts:
            self._step_alignment = 1

    @torch.no_grad()
    def _run(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
        wants_grad: bool,
        in_grad_mode: bool,
    ) -> torch.Tensor:
        with self._turns:
            try:
                self._check_call(wants_grad)
                callables = self._callables(in_grad_mode)
                sent_ids, identity_weight = self._zero_experts.split(ids, weights)
                if self.comm is None:
                    routed, shared = self._on_this_rank(*callables, x, sent_ids, weights)
                else:
                    routed, shared = self._across_ranks(self.comm, *callables, x, sent_ids, weights, max_tokens)
            except BaseException as error:
                self._tensor_parallel.skip_sum(error, self._device or (x.device if torch.is_tensor(x) else _CPU))
                raise
            table = None if self._caller is None else self._caller.holder.table
            total = self._tensor_parallel.sum(routed, Tokens(x, ids, weights), table)
        if is_capturing(x.device):
            self._note_capture()
        if identity_weight is not None:
            total = add_identity(total, x, identity_weight)
        if shared is not None:
            total = torch.add(shared, total.float(), alpha=self.routed_scaling_factor)
        elif self.routed_scaling_factor != 1:
            total = total * self.routed_scaling_factor
        return total.to(x.dtype).contiguous()

    def _callables(self, in_grad_mode: bool) -> tuple[_Experts, _SharedExpert | None]:
        experts, shared = self.experts, self.shared_expert
        if not in_grad_mode or torch.is_inference_mode_enabled():
            return experts, shared
        if type(experts) is not Experts:
            experts = functools.partial(gradients.call_in_grad_mode, experts, whose="the experts")
        if shared is not None:
            shared = functools.partial(gradients.call_in_grad_mode, shared, whose="the shared expert")
        return experts, shared

    def _check_call(self, wants_grad: bool) -> None:
        comm, (experts, table) = self.comm, self._checked
        try:
            if wants_grad:
                raise gradients.refusal("an input")
            if experts is not self.experts or (comm and table is not self._placement_on(comm).experts_by_rank):
                self._check_experts()
                self._tensor_parallel.change_share(self._share())
                self._note_checked()
        except Error as error:
            if comm is None:
                raise
            LayerLink(comm).refuse(error)

    def _across_ranks(
        self,
        comm: Communicator,
        experts: _Experts,
        shared_expert: _SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        link = LayerLink(comm)
        link.announce(int(self._handle), self.experts)
        options = max_tokens, False, None, self._placement, self._layout, self._step_alignment, False
        format, scale = self._step_format
        request = Request(x, ids, weights, format, scale, self.tag, *options, self._wants_groups, self._caller)
        if shared_expert is None:
            batch, shared = link.prepare(request), None
        else:
            pending = link.prepare_async(request)
            try:
                is_needed = link.reads_inputs_until_wait or bool(self._zero_experts.ids)
                shared = _shared(shared_expert, x, is_needed, comm.config.output_size)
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
        self,
        experts: _Experts,
        shared_expert: _SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        assert self._local is not None
        checks.check_tokens(x, self.experts)
        routed = self._local.run(experts, x, ids, weights, *self._step_format)
        if shared_expert is None:
            return routed, None
        return routed, _shared(shared_expert, x, bool(self._zero_experts.ids), x.shape[1])


def _shared(shared_expert: _SharedExpert, x: torch.Tensor, is_needed: bool, width: int) -> torch.Tensor:
    """It may work in place, so it gets a copy of an `x` that `is_needed` afterwards."""
    shared = shared_expert(x.clone() if is_needed else x)
    steps.check_tensor("the shared expert's result", shared, (len(x), width), tuple(PLAIN_ELEMENTS), x.device)
    return shared


def _is_same(old: object, new: object) -> bool:
    return old is new or (not torch.is_tensor(old) and not torch.is_tensor(new) and old == new)


def _shard_of(experts: object) -> tuple[int, int] | None:
    return (experts.tp_rank, experts.tp_size) if isinstance(experts, Experts) else None
