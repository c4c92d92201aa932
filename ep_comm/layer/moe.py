"""`MoE`: one layer's routed experts, behind prepare and finalize, with tensor parallelism and a shared expert."""

import contextlib
import weakref
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.planning import Caller, Options, batch_layout, check_bool
from ep_comm.data.device_table import is_capturing
from ep_comm.data.errors import ArgumentError, Error
from ep_comm.data.formats import check_format
from ep_comm.data.placement import Placement, PlacementSpec, Table
from ep_comm.data.quantized import GlobalScale, Quantized, check_global_scale, describe
from ep_comm.experts import Experts
from ep_comm.experts.link import BITS_NEED_CONFIG
from ep_comm.layer import checks, custom_op, gradients
from ep_comm.layer.fused_runners import WholeRunner, across_ranks
from ep_comm.layer.host_sums import Tokens
from ep_comm.layer.local_runner import MOST_EXPERTS, LocalRouting, LocalRunner
from ep_comm.layer.parts import PartsRunner
from ep_comm.layer.quantizing import Quantizing
from ep_comm.layer.rebalancing import Load, Rebalancing
from ep_comm.layer.runners import AnyExperts, Runner, SharedExpert, SplitRunner
from ep_comm.layer.shares import Share
from ep_comm.layer.tensor_parallel import TensorParallel
from ep_comm.layer.turns import Turns
from ep_comm.layer.zero_experts import ZeroExperts, add_identity
from ep_comm.protocol import step as steps

_SETUP_TIMEOUT_S = 60.0
_CPU = torch.device("cpu")
_CAPTURED: "weakref.WeakSet[MoE]" = weakref.WeakSet()
_CAPTURED_ATTRIBUTES = ("experts", "shared_expert", "routed_scaling_factor", "tag", "format", "global_scale")


class _Chosen(NamedTuple):
    """A runner, and what it was chosen for."""

    runner: Runner
    experts: object
    table: Table | None


class MoE(torch.nn.Module):
    """y = routed_scaling_factor * (the routed experts, summed over `tp_group`) + shared_expert(x).

    `experts` is an `Experts` or any callable from a batch to a partial. `format` and `global_scale` default to those
    of the checkpoint. The ranks of `tp_group` build the layer together, and all pass it the same tokens.
    `shared_expert` returns its whole result, not a shard's. `placement`, `layout` and `alignment` go to `prepare`.
    With `comm=None` tokens stay on this rank, and `num_experts` and `zero_experts` stand in for its `Config`'s.
    `allow_missing_experts` says that experts which no rank serves are meant to add zero.
    A step of over `part_tokens` runs in parts of up to that size: one travels while the experts work on another.
    """

    _chosen: _Chosen

    def __init__(
        self,
        comm: Communicator | None,
        experts: AnyExperts,
        format: str | None = None,
        global_scale: GlobalScale = None,
        tp_group: dist.ProcessGroup | None = None,
        shared_expert: SharedExpert | None = None,
        routed_scaling_factor: float = 1.0,
        tag: steps.Tag = None,
        *,
        num_experts: int | None = None,
        zero_experts: int | None = None,
        placement: Placement | None = None,
        layout: str = "rows",
        alignment: int | None = None,
        allow_missing_experts: bool = False,
        part_tokens: int | None = None,
    ) -> None:
        super().__init__()
        if comm is not None and not isinstance(comm, Communicator):
            raise ArgumentError(f"comm must come from ep_comm.connect, or be None, not {describe(comm)}")
        self.comm, self.experts, self.shared_expert, self.tag = comm, experts, shared_expert, tag
        self._quantizing = Quantizing(format, global_scale)
        self._layout, self._alignment = layout, alignment
        self._shard, self._slots = _shard_of(experts), experts.expert_ids if isinstance(experts, Experts) else None
        self._tensor_parallel = TensorParallel(tp_group, comm.config.timeout_s if comm else _SETUP_TIMEOUT_S)
        try:
            checks.check_callables(experts, shared_expert)
            self.routed_scaling_factor = checks.checked_scaling(routed_scaling_factor)
            steps.encode_tag(tag)
            checks.check_counts(comm, self._slots, num_experts, zero_experts)
            checks.check_batch_options(comm, placement, layout, alignment)
            self._part_tokens = checks.checked_part_tokens(comm, part_tokens)
            allow_missing_experts = check_bool("allow_missing_experts", allow_missing_experts)
            if comm is not None:
                self._placement = comm.link.planner.placement(placement)
                self._tensor_parallel.check_apart_from(comm.link.group.process_group)
            scale = self._check_experts()
        except Error as error:
            self._tensor_parallel.refuse(error)
        if comm is not None:
            num_experts, zero_experts = comm.config.num_experts, comm.config.zero_experts
        self._zero_experts = ZeroExperts(range(num_experts or 0, (num_experts or 0) + (zero_experts or 0)))
        # With no communicator, num_experts itself says that some are missing, unless it is there for the zero experts.
        self._needed = 0 if allow_missing_experts or not (comm or zero_experts) else num_experts or 0
        everyones = self._tensor_parallel.agree(self._share(), self._needs_same_bits)
        if comm is None:
            valid = range(num_experts) if num_experts else everyones or range(MOST_EXPERTS)
            self._local = LocalRouting(valid, self._slots, self._device)
        else:
            self._name, self._caller = _enrol(self._placement, tag)
        if self._device is not None:
            self._tensor_parallel.warm_up(self._device)
        self._turns = Turns(comm.config.max_in_flight if comm and not part_tokens else 1)
        self._output_size = comm.config.output_size if comm else None
        self._handle = custom_op.register(self._run)
        self._choose_runner(scale)

    @property
    def format(self) -> str:
        return self._quantizing.follow(self.experts).format

    @format.setter
    def format(self, format: str | None) -> None:
        self._quantizing.given_format = format

    @property
    def global_scale(self) -> GlobalScale:
        return self._quantizing.follow(self.experts).global_scale

    @global_scale.setter
    def global_scale(self, global_scale: GlobalScale) -> None:
        self._quantizing.given_scale = global_scale

    @property
    def placement(self) -> Placement | None:
        """The layer's own, or else the communicator's. None with no communicator."""
        return None if self.comm is None else self._placement

    @property
    def _device(self) -> torch.device | None:
        return self.comm.device if self.comm else self.experts.device if isinstance(self.experts, Experts) else None

    @property
    def _needs_same_bits(self) -> bool:
        experts, comm = self.experts, self.comm
        return (isinstance(experts, Experts) and experts.batch_invariant) or bool(comm and comm.config.batch_invariant)

    def __setattr__(self, name: str, value: Any) -> None:
        is_watched = name in _CAPTURED_ATTRIBUTES and self in _CAPTURED
        before = getattr(self, name) if is_watched else None
        super().__setattr__(name, value)
        if name in ("format", "global_scale", "tag") and "_chosen" in vars(self):
            self._forget_the_choice()
        if is_watched and not _is_same(before, getattr(self, name)):
            self._retire_graphs()

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        super().add_module(name, module)
        if name in _CAPTURED_ATTRIBUTES and self in _CAPTURED:
            self._retire_graphs()

    def _forget_the_choice(self) -> None:
        self._chosen = self._chosen._replace(experts=None)

    def _retire_graphs(self) -> None:
        _CAPTURED.discard(self)
        (self._caller.holder if self.comm else self._local).retire()

    def _note_capture(self) -> None:
        _CAPTURED.add(self)
        # A TP group compares its placements in every sum.
        if self.comm and self._tensor_parallel.size == 1:
            self._caller.holder.table.expect_served(frozenset(range(self._needed)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = custom_op.register(self._run)  # or a compiled copy would run the original
        if isinstance(self.experts, Experts):
            self.experts.link.notify(self._write_tables_again)

    def extra_repr(self) -> str:
        return f"{self.comm!r}, format={self.format!r}, tp_size={self._tensor_parallel.size}"

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, max_tokens: int | None = None
    ) -> torch.Tensor:
        """`max_tokens` is the largest token count of any rank in this step, as in `prepare`."""
        in_grad_mode = torch.is_grad_enabled()
        wants_grad = in_grad_mode and any(getattr(tensor, "requires_grad", False) for tensor in (x, topk_weights))
        if not torch.compiler.is_compiling():
            return self._run(x, topk_ids, topk_weights, max_tokens, wants_grad, in_grad_mode, trains=in_grad_mode)
        arguments = x, topk_ids, topk_weights, max_tokens, wants_grad, in_grad_mode
        if wants_grad and not isinstance(self.experts, Experts):
            return torch.compiler.disable(self._run)(*arguments, True)
        return custom_op.call(self._handle, *arguments, self._output_size)

    def warm_up(self) -> None:
        """Compile the kernels of the communicator and of the experts for this layer's format."""
        sizes, layout = {}, self._layout
        if self.comm is not None:
            self.comm.warm_up([self.format], layouts=[layout])
            config = self.comm.config
            layout = batch_layout(config, layout)
            sizes = {"padded_size": config.padded_size, "output_size": config.output_size}
            self._tensor_parallel.warm_up(self.comm.device, config.hidden_size * config.dtype.itemsize, config.top_k)
        if isinstance(self.experts, Experts):
            self.experts.warm_up(self.format, layout=layout, **sizes)
        runner = self._current_runner()
        if isinstance(whole := runner.whole if isinstance(runner, PartsRunner) else runner, WholeRunner):
            whole.launches.warm_up()

    def check(self) -> None:
        """Wait for the current stream, and raise any fault that the device has found, in a graph replay too."""
        if self.comm is not None:
            self.comm.check()
        self._tensor_parallel.check()
        if self.comm is None:
            self._local.check()

    def rebalance(self, table: PlacementSpec, *, load: Load = None) -> None:
        """Move the experts' weights to where `table` puts them, then update the placement. Captured graphs follow.

        Collective over the communicator and `tp_group`, between steps. Every rank fills all its slots, or none. If this
        raises, the layer either has its old placement whole or refuses to run. Experts that no rank holds come from
        `load`: weights that have them, or a function from a list of ids to such weights.
        """
        if (comm := self.comm) is None:
            raise ArgumentError("rebalance needs a communicator; this layer keeps its tokens on one rank")
        placement = self._placement

        def take_experts(stack: contextlib.ExitStack) -> object:
            stack.enter_context(self._turns.alone(comm.config.timeout_s))
            checks.check_whole(self.experts)
            if self._needs_same_bits and not comm.config.batch_invariant:
                raise ArgumentError(BITS_NEED_CONFIG.format(cause="a rebalance moves them between ranks"))
            if any((other.placement is placement) != (other.experts is self.experts) for other in list(_CAPTURED)):
                raise ArgumentError(
                    "another layer shares this one's placement or its experts, but not both, and its captured graph "
                    "would be wrong after the move; give each layer its own, with comm.place"
                )
            self._forget_the_choice()
            return self.experts

        Rebalancing(comm, placement, self._name, self._tensor_parallel).run(table, load, take_experts)

    def _share(self) -> Share:
        slots = None if self._slots is None else frozenset(self._slots)
        served = slots if self.comm is None else self._placement.served
        shard = _shard_of(self.experts) or self._shard
        return Share(served, shard, self._needed, self.routed_scaling_factor, len(self._zero_experts.ids))

    def _check_experts(self) -> GlobalScale:
        """Returns the global scale that steps take."""
        comm, experts, format = self.comm, self.experts, self.format
        scale, device = self._quantizing.scale_for_steps, comm.device if comm else None
        if isinstance(experts, Experts):
            checks.check_whole(experts)
            experts.link.check_format(format)
            if comm is not None:
                checks.check_against(comm, self._placement, experts)
            elif experts.expert_ids != self._slots:
                raise ArgumentError(f"the layer was built for experts {self._slots}, not {experts.expert_ids}")
            if self._shard is not None and _shard_of(experts) != self._shard:
                raise ArgumentError(
                    f"the layer was built for (tp_rank, tp_size) {self._shard}, not {_shard_of(experts)}"
                )
            device = experts.device
        if comm is not None:
            check_format(format, comm.config.padded_size, comm.device)
        return check_global_scale(scale, format, device or getattr(scale, "device", _CPU))

    def _choose_runner(self, scale: GlobalScale) -> None:
        """For the experts and the placement as they are, which have been checked."""
        runner: Runner
        experts, keeps_x, alignment = self.experts, bool(self._zero_experts.ids), self._alignment
        if self.comm is None:
            runner, table = LocalRunner(self._local, self.format, scale, keeps_x), None
        else:
            # Our own experts write no row past a slot's count, so they need no room for that.
            if alignment is None and self._layout == "masked" and type(experts) is Experts:
                alignment = 1
            split = SplitRunner(
                link=self.comm.link,
                calls=self.comm.link,
                options=Options(self.format, self._layout, alignment),
                tag=self.tag,
                global_scale=scale,
                placement=self._placement,
                caller=self._caller,
                keeps_x=keeps_x,
                shown=(int(self._handle), experts),
            )
            runner, table = across_ranks(split, experts), self._placement.experts_by_rank
            if self._part_tokens:
                runner = PartsRunner(runner, split, self._part_tokens)
        self._chosen = _Chosen(runner, experts, table)
        if isinstance(experts, Experts):
            experts.link.notify(self._write_tables_again)

    def _write_tables_again(self) -> None:
        """A server that reloads the weights may have discarded all the memory that the layer was built in."""
        (self._caller.holder if self.comm else self._local).write_again()
        self._tensor_parallel.write_again()

    def _current_runner(self) -> Runner:
        """A `LocalRunner` with no communicator, and otherwise what `across_ranks` chose."""
        runner, chosen_for, table = self._chosen
        if chosen_for is self.experts and (not table or table is self._placement.experts_by_rank):
            return runner
        try:
            scale = self._check_experts()
            if self._needs_same_bits and not self._tensor_parallel.adds_in_order:
                raise ArgumentError("batch_invariant experts need another sum over tp_group; build the layer with them")
            self._tensor_parallel.change_share(self._share())
            self._choose_runner(scale)
        except Exception as error:
            self._refuse(error)
        return self._chosen.runner

    def _obstacle(self) -> str | None:
        config = self.comm.config if self.comm else None
        return gradients.obstacle(config, self.experts, self.format, self._tensor_parallel.size)

    def _refuse(self, error: Exception) -> NoReturn:
        """Raise `error` in place of a step, and tell the peers."""
        if self.comm is None:
            raise error
        self.comm.link.decline(error)

    def _run(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
        wants_grad: bool,
        in_grad_mode: bool,
        trains: bool = False,
    ) -> torch.Tensor:
        """`trains` asks for autograd. With an obstacle to that, the step runs under `no_grad` instead."""
        if torch.is_grad_enabled() and (not trains or self._obstacle() or torch.is_inference_mode_enabled()):
            with torch.no_grad():
                return self._run(x, ids, weights, max_tokens, wants_grad, in_grad_mode)
        experts, shared_expert, parallel = self.experts, self.shared_expert, self._tensor_parallel
        with self._turns:
            try:
                if wants_grad and not trains:
                    self._refuse(gradients.refusal("an input", self._obstacle() or gradients.COMPILED))
                if isinstance(x, Quantized):
                    self._refuse(ArgumentError("a layer takes x as floats, and quantizes it itself"))
                runner = self._current_runner()
                if trains:
                    runner = gradients.training(runner, experts)
                elif in_grad_mode and not torch.is_inference_mode_enabled():
                    reason = self._obstacle() or gradients.COMPILED
                    experts, shared_expert = gradients.watched(experts, shared_expert, reason)
                sent_ids, identity_weight = self._zero_experts.split(ids, weights)
                total, shared = runner(experts, shared_expert, x, sent_ids, weights, max_tokens)
            except BaseException as error:
                parallel.skip_sum(error, self._device or (x.device if torch.is_tensor(x) else _CPU))
                raise
            if parallel.size > 1:
                total = parallel.sum(total, Tokens(x, ids, weights), self._caller.holder.table if self.comm else None)
        if is_capturing(x.device):
            self._note_capture()
        if identity_weight is not None:
            total = add_identity(total, x, identity_weight)
        if shared is not None:
            total = torch.add(shared, total.float(), alpha=self.routed_scaling_factor)
        elif self.routed_scaling_factor != 1:
            total = total * self.routed_scaling_factor
        return (total if total.dtype is x.dtype else total.to(x.dtype)).contiguous()


def _enrol(placement: Placement, tag: steps.Tag) -> tuple[str, Caller]:
    """A new layer's name, which is alike on all ranks: they tag their layers alike, or build them in one order."""
    earlier, holder = placement.enrol(code := steps.encode_tag(tag))
    shown = tag if tag is None or isinstance(tag, str) else code
    name = f"layer {earlier} of those with tag {shown!r} on placement {placement.number}"
    return name, Caller(steps.encode_tag(name), holder)


def _is_same(old: object, new: object) -> bool:
    return old is new or (not torch.is_tensor(old) and not torch.is_tensor(new) and old == new)


def _shard_of(experts: object) -> tuple[int, int] | None:
    return (experts.tp_rank, experts.tp_size) if isinstance(experts, Experts) else None
