"""Expert parallelism for Hugging Face models, through the experts registry of transformers."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.checkpoints import load_experts
from ep_comm.checkpoints.sharding import shard
from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import connect, resolve_device
from ep_comm.data import placement as placements
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, CheckpointError, FaultError, UnavailableError
from ep_comm.data.quantized import describe
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts import Experts
from ep_comm.integrations._lockstep import Idle, Lockstep
from ep_comm.integrations._transformers_experts import ExpertsModule, drop_weights, is_experts
from ep_comm.layer.moe import MoE
from ep_comm.ranks.group import Group
from ep_comm.ranks.launchers import detect_launcher, init

__all__ = ["ExpertParallel", "expert_parallel", "load_without_experts"]

_NAME = "ep_comm"
_FORWARD = "_ep_comm_forward"


class ExpertParallel:
    """The link between a model and the other ranks. Made by `expert_parallel`; use it as a context manager."""

    def __init__(self, comm: Communicator, group: Group, layers: Sequence[MoE], shard_offsets: torch.Tensor) -> None:
        self.comm = comm
        self._group, self._shard_offsets = group, shard_offsets
        self._lockstep = Lockstep(comm, group, layers)
        first: Any = layers[0]
        self._summary = f"{len(layers)} layers, format {first.format}, {first.experts!r}, {comm!r}"
        self._closed = False

    def serve(self) -> None:
        """Serve the other ranks' tokens until none has any. `generate` ends with this; plain forward calls don't."""
        self._check_open()
        self._lockstep.serve(Idle.FOR_NOW)
        self.comm.check()

    def close(self) -> None:
        """Serve the other ranks until all have called this, then free the experts. The model is unusable afterwards."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "ExpertParallel":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Closes. After an exception it serves nobody, and the other ranks raise."""
        if self._closed or self._group.is_inherited:
            return
        self._closed = True
        with contextlib.closing(self._lockstep):
            if error is None:
                with self.comm:
                    self._lockstep.serve(Idle.FOR_GOOD)
            else:
                if not isinstance(error, FaultError):
                    self._group.leave_note(f"{type(error).__name__}: {error}")
                self.comm.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return f"<ExpertParallel: {self._summary}>"

    def _check_open(self) -> None:
        if self._closed:
            raise ArgumentError("the model's ExpertParallel is closed, and its experts are gone")

    # Passes are agreed on the host, which no graph can hold.
    @torch.compiler.disable
    def _forward(self, index: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self._check_open()
        if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
            raise ArgumentError("an expert-parallel model is for inference only; call it under torch.no_grad()")
        shards = len(self._shard_offsets)
        if shards > 1:
            ids = torch.where(ids[:, None] < 0, ids[:, None], ids[:, None] + self._shard_offsets[:, None]).flatten(1)
            weights = weights.repeat(1, shards)
        return self._lockstep.run(index, (x.to(self.comm.config.dtype), ids, weights)).to(x.dtype)


def expert_parallel(
    model: torch.nn.Module,
    group: dist.ProcessGroup | None = None,
    *,
    format: str | None = None,
    global_scale: float | Sequence[float] | None = None,
    tp_size: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    transport: str = "auto",
    backend: str = "auto",
    device: torch.device | str | None = None,
    max_tokens_per_rank: int = 256,
    timeout_s: float = 300.0,
    placement: placements.PlacementSpec = None,
    combine_format: str = "none",
) -> ExpertParallel:
    """Spread the routed experts of `model` over the ranks of `group`, in place. Collective.

    Every rank then runs its own inputs. `tp_size` neighbouring ranks split each expert's channels, and `placement`
    has one row for each such set of ranks. With `checkpoint`, experts are read from there, quantized or not.
    `global_scale` is one number, or one for each MoE layer. `device`, if given, is where the model is moved to.
    """
    integrations = _transformers().integrations
    integrations.moe.ALL_EXPERTS_FUNCTIONS.register(_NAME, _dispatch)
    integrations.finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(_NAME, _dispatch)
    modules = _convertible_modules(model, needs_weights=checkpoint is None)
    scales = _per_layer(global_scale, len(modules))
    if group is None and detect_launcher():
        init()
    host: Any = model
    where = resolve_device(host.device if device is None else device)
    shape = modules[0].shape
    config = Config(shape.hidden_size, shape.num_experts, shape.top_k, max_tokens_per_rank, host.dtype, timeout_s)
    ranks = Group.of(group, config.timeout_s)
    table = _expert_table(placement, shape.num_experts, ranks.size, tp_size)
    config = dataclasses.replace(_with_shards_as_experts(config, table, tp_size), combine_format=combine_format)
    own, tp_rank = table[ranks.rank // tp_size], ranks.rank % tp_size

    def read(module: ExpertsModule) -> ExpertWeights:
        if checkpoint is not None:
            return load_experts(checkpoint, module.layer, own, tp_rank, tp_size, device=where, dtype=config.dtype)
        weights = module.read(own, config.dtype)
        return (shard(weights, tp_rank, tp_size) if tp_size > 1 else weights).to(where)

    if checkpoint is not None:
        _check_checkpoint(checkpoint, modules[0])
    with contextlib.ExitStack() as on_failure:
        comm = on_failure.enter_context(connect(config, group, transport, device=where))
        layers = []
        for index, (module, scale) in enumerate(zip(modules, scales, strict=True)):
            weights = dataclasses.replace(read(module), expert_ids=tuple(comm.local_experts), tp_rank=0, tp_size=1)
            layers.append(MoE(comm, Experts(weights, backend), format, scale, tag=module.name))
            if index == 0:
                # Only now, so that a refused format or backend leaves the model as it was.
                host.set_experts_implementation(_NAME)
            if module.module.config._experts_implementation != _NAME:
                raise ArgumentError(f"transformers did not switch {module.name} to another experts implementation")
            drop_weights(module.module)
        parallel = ExpertParallel(comm, ranks, layers, torch.arange(tp_size, device=where) * shape.num_experts)
        if device is not None:
            model.to(where)
        on_failure.pop_all()
    for index, module in enumerate(modules):
        setattr(module.module, _FORWARD, functools.partial(parallel._forward, index))
    _serve_after_generate(model, parallel)
    return parallel


def load_without_experts(checkpoint: str | os.PathLike[str], **options: Any) -> torch.nn.Module:
    """`AutoModelForCausalLM.from_pretrained(checkpoint, **options)`, but the routed experts are never read.

    Pass the result to `expert_parallel` with the same `checkpoint`. Only the routed experts may be quantized.
    """
    transformers = _transformers()
    config = options.pop("config", None) or transformers.AutoConfig.from_pretrained(checkpoint)
    for settings in (config, config.get_text_config()):
        vars(settings).pop("quantization_config", None)

    def on_registration(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if module is not None and is_experts(module):
            drop_weights(module)

    verbosity = transformers.logging.get_verbosity()
    # Its report would list every expert tensor as unexpected. What else it would list is checked below.
    transformers.logging.set_verbosity_error()
    try:
        with torch.nn.modules.module.register_module_module_registration_hook(on_registration):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                checkpoint, config=config, output_loading_info=True, **options
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    # An unread scale beside a weight that was read means that the weight is quantized, and is now wrong.
    owners = {name.rpartition(".")[0] for name in model.state_dict()}
    unread = [name for name in report["unexpected_keys"] if name.rpartition(".")[0] in owners]
    if wrong := sorted([*report["missing_keys"], *unread]):
        raise CheckpointError(
            f"{checkpoint}: {len(wrong)} tensors outside the routed experts are missing or quantized, "
            f"such as {wrong[0]}; load this model with from_pretrained instead"
        )
    return model


def _transformers() -> Any:
    try:
        import transformers
        import transformers.integrations.finegrained_fp8
        import transformers.integrations.moe
    except ImportError as error:
        raise UnavailableError("this needs transformers: install ep-comm with its 'transformers' extra") from error
    return transformers


def _dispatch(
    module: torch.nn.Module, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if not hasattr(module, _FORWARD):
        raise ArgumentError(
            "this model's config selects ep_comm's experts, but expert_parallel has not converted the model; "
            "does it share its config object with one that was converted?"
        )
    return getattr(module, _FORWARD)(hidden_states, top_k_index, top_k_weights)


def _convertible_modules(model: object, needs_weights: bool) -> list[ExpertsModule]:
    if not isinstance(model, _transformers().PreTrainedModel):
        raise ArgumentError(f"model must be a transformers model, not {describe(model)}")
    modules = ExpertsModule.find(model)
    for module in modules:
        if hasattr(module.module, _FORWARD):
            raise ArgumentError("the model is expert-parallel already")
        if needs_weights:
            module.check_readable()
    return modules


def _check_checkpoint(checkpoint: str | os.PathLike[str], module: ExpertsModule) -> None:
    stored = Config.from_model(checkpoint)
    for name in ("num_experts", "hidden_size"):
        if getattr(stored, name) != getattr(module.shape, name):
            raise ArgumentError(
                f"{checkpoint} has {name} {getattr(stored, name)}, but the model has {getattr(module.shape, name)}"
            )


def _per_layer(global_scale: float | Sequence[float] | None, layers: int) -> Sequence[float | None]:
    if not isinstance(global_scale, Sequence):
        return [global_scale] * layers
    if len(global_scale) != layers:
        raise ArgumentError(f"global_scale has {len(global_scale)} entries, but the model has {layers} MoE layers")
    return global_scale


def _expert_table(placement: placements.PlacementSpec, num_experts: int, ranks: int, tp_size: int) -> placements.Table:
    """The experts of each set of `tp_size` ranks."""
    if type(tp_size) is not int or tp_size < 1 or ranks % tp_size:
        raise ArgumentError(f"tp_size must be a positive int that divides the {ranks} ranks, not {tp_size!r}")
    table = placements.resolve(placement, num_experts, ranks // tp_size)
    if unserved := set(range(num_experts)).difference(*table):
        raise ArgumentError(f"placement leaves out experts {sorted(unserved)}, which the model needs")
    return table


def _with_shards_as_experts(config: Config, table: placements.Table, tp_size: int) -> Config:
    """Shard s of expert e travels as expert s * num_experts + e, and a token picks every shard of its experts.

    Then `finalize` sums over the shards too, and ranks that split an expert need not hold the same tokens.
    """
    count = config.num_experts
    placement = [[shard * count + expert for expert in row] for row in table for shard in range(tp_size)]
    try:
        return dataclasses.replace(
            config, num_experts=count * tp_size, top_k=config.top_k * tp_size, placement=placement
        )
    except ArgumentError as error:
        raise ArgumentError(f"tp_size={tp_size} is too large, for it multiplies experts and top-k: {error}") from None


def _serve_after_generate(model: Any, parallel: ExpertParallel) -> None:
    if not hasattr(model, "generate"):
        return
    generate = model.generate

    @functools.wraps(generate)
    def generate_then_serve(*args: Any, **kwargs: Any) -> Any:
        result = generate(*args, **kwargs)
        parallel.serve()
        return result

    model.generate = generate_then_serve
