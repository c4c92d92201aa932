"""`expert_parallel`: checks a model, reads each rank's experts, and puts `MoE` layers in their place."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import torch
import torch.distributed as dist

from ep_comm.checkpoints.loader import Checkpoint
from ep_comm.comm.connecting import connect, resolve_device
from ep_comm.data import errors
from ep_comm.data import placement as placements
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, FaultError
from ep_comm.data.model.activation import Arithmetic
from ep_comm.data.model.folder import Folder, HubOptions
from ep_comm.data.quantized import describe
from ep_comm.data.weights import Activation, ExpertWeights
from ep_comm.experts import Experts
from ep_comm.integrations.transformers._families import find_experts
from ep_comm.integrations.transformers._layer import Layer
from ep_comm.integrations.transformers._library import import_transformers
from ep_comm.integrations.transformers._modules import ExpertsModule
from ep_comm.integrations.transformers._parallel import ExpertParallel
from ep_comm.integrations.transformers._probe import Probe
from ep_comm.integrations.transformers._shards import Shards
from ep_comm.layer.moe import MoE
from ep_comm.planner.balance import balance
from ep_comm.ranks.group import Group
from ep_comm.ranks.launchers import detect_launcher, init

_SAME_ON_EVERY_RANK = ("ArgumentError", "CheckpointError", "UnavailableError")


def expert_parallel(
    model: torch.nn.Module,
    group: dist.ProcessGroup | None = None,
    *,
    format: str | None = None,
    global_scale: float | Sequence[float] | None = None,
    tp_size: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    arithmetic: Arithmetic = None,
    transport: str = "auto",
    backend: str = "auto",
    loop: str = "auto",
    device: torch.device | str | None = None,
    max_tokens_per_rank: int = 256,
    timeout_s: float = 300.0,
    placement: placements.PlacementSpec = None,
    combine_format: str = "none",
    spare_slots: int | None = None,
    batch_invariant: bool = False,
    **hub: Unpack[HubOptions],
) -> ExpertParallel:
    """Spread the routed experts of `model` over the ranks of `group`, in place. Collective.

    Every rank then runs its own inputs. `tp_size` neighbouring ranks split each expert's channels, and `placement`
    has one row for each such set of ranks. With `checkpoint`, experts are read from there, quantized or not, and
    `arithmetic` and `hub` are as in `load_experts`. `global_scale` is one number, or one for each MoE layer. `device`,
    if given, is where the model is moved to. With `spare_slots`, even 0, each layer gets a placement of its own, and
    `rebalance` works. `batch_invariant` goes to both `Config` and `Experts`.
    """
    config = Config(
        1,
        1,
        1,
        max_tokens_per_rank,
        timeout_s=timeout_s,
        combine_format=combine_format,
        batch_invariant=batch_invariant,
    )
    if group is None and detect_launcher():
        init()
    ranks = Group.of(group, config.timeout_s, "expert_parallel")
    with _on_every_rank(ranks):
        host = _transformers_model(model)
        modules = find_experts(host)
        scales, shape = _per_layer(global_scale, len(modules)), modules[0].shape
        table = _expert_table(placement, shape.num_experts, ranks.size, tp_size, spare_slots)
        where = resolve_device(host.device if device is None else device)
        shards = Shards(shape.num_experts, ranks.rank % tp_size, tp_size, where)
        sizes: dict[str, Any] = dataclasses.asdict(shape) | {"padded_size": None, "output_size": None}
        config = dataclasses.replace(config, **sizes, top_k=max(one.top_k for one in modules), dtype=host.dtype)
        config, own = shards.config(config, table), table[ranks.rank // tp_size]
        stored = _open_checkpoint(checkpoint, arithmetic, hub, modules)
        activations = _compare_with_the_model(modules, stored, own, where)

    def read(module: ExpertsModule, activation: Activation) -> ExpertWeights:
        if stored is None:
            return shards.cut(module.read(own, activation, config.dtype))
        return shards.rename(stored.load(module.layer, own, shards.tp_rank, tp_size, where, config.dtype))

    def convert(index: int) -> Layer:
        module, activation = modules[index], activations[index]
        experts = Experts(read(module, activation), backend, batch_invariant=batch_invariant, loop=loop)
        moe = MoE(comm, experts, format, scales[index], tag=module.name, placement=placed[index])
        return Layer(module, moe, activation, shards)

    with contextlib.ExitStack() as on_failure:
        comm = on_failure.enter_context(connect(config, group, transport, device=where))
        placed = [None if spare_slots is None else comm.place(comm.placement) for _ in modules]
        # The first layer alone, so that a refused format or backend leaves the model as it was.
        with _on_every_rank(ranks):
            layers = [convert(0)]
        with _on_every_rank(ranks):
            for index, previous in enumerate(modules[:-1], start=1):
                if stored is None or previous.parameter("down").is_cuda:
                    previous.drop_weights()  # makes room for the next
                layers.append(convert(index))
        parallel = ExpertParallel(comm, ranks, layers, shards)
        for index, layer in enumerate(layers):
            layer.module.drop_weights()
            layer.module.take_over(functools.partial(parallel.run_layer, index))
            layer.follow(host)
        if device is not None:
            model.to(where)
        on_failure.pop_all()
    _serve_after_generate(host, parallel)
    return parallel


@contextlib.contextmanager
def _on_every_rank(ranks: Group) -> Iterator[None]:
    """What one rank raises inside, the others raise too, rather than wait for it."""
    try:
        yield
    except Exception as error:
        ranks.post([type(error).__name__, str(error)])
        raise
    for rank, failure in enumerate(ranks.exchange(None)):
        if failure is not None:
            kind, message = failure
            if kind in _SAME_ON_EVERY_RANK:
                raise getattr(errors, kind)(f"on rank {rank}: {message}")
            raise FaultError(f"rank {rank} raised {kind}: {message}", rank)


def _transformers_model(model: Any) -> Any:
    unwrapped = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    if not isinstance(unwrapped, import_transformers().PreTrainedModel):
        raise ArgumentError(f"model must be a transformers model, not {describe(model)}")
    return unwrapped


def _open_checkpoint(
    checkpoint: str | os.PathLike[str] | None, arithmetic: Arithmetic, hub: HubOptions, modules: Sequence[ExpertsModule]
) -> Checkpoint | None:
    """Or, without one, checks that the modules hold what is needed."""
    if any(module.is_converted for module in modules):
        raise ArgumentError("the model is expert-parallel already")
    if checkpoint is None:
        if hub or arithmetic is not None:
            name = min(hub, default="arithmetic")
            raise ArgumentError(f"{name}= is not an argument of expert_parallel, unless it goes with checkpoint=")
        for module in modules:
            module.check_readable()
        return None
    stored = Checkpoint(Folder(checkpoint, **hub), arithmetic=arithmetic)
    first = modules[0]
    found = {"num_experts": stored.config.num_experts(first.layer), "hidden_size": stored.config.hidden_size}
    for name, size in found.items():
        if size != getattr(first.shape, name):
            raise ArgumentError(f"{checkpoint} has {name} {size}, but the model has {getattr(first.shape, name)}")
    return stored


def _compare_with_the_model(
    modules: Sequence[ExpertsModule], stored: Checkpoint | None, own: Sequence[int], device: torch.device
) -> list[Activation]:
    """Each layer's activation. All experts are tried where they may differ: in a new class, or through a buffer."""
    probe, activations, classes = Probe(device), [], set()
    for index, module in enumerate(modules):
        activations.append(module.activation() if stored is None else stored.config.activation(module.layer))
        is_new = type(module.module) not in classes or module.buffers()
        probe.compare(module, activations[-1], own if is_new or not own else [own[index % len(own)]])
        classes.add(type(module.module))
    return activations


def _per_layer(global_scale: float | Sequence[float] | None, layers: int) -> Sequence[float | None]:
    if not isinstance(global_scale, Sequence):
        return [global_scale] * layers
    if len(global_scale) != layers:
        raise ArgumentError(f"global_scale has {len(global_scale)} entries, but the model has {layers} MoE layers")
    return global_scale


def _expert_table(
    placement: placements.PlacementSpec, num_experts: int, ranks: int, tp_size: int, spare_slots: int | None
) -> placements.Table:
    """The experts of each set of `tp_size` ranks."""
    if type(tp_size) is not int or tp_size < 1 or ranks % tp_size:
        raise ArgumentError(f"tp_size must be a positive int that divides the {ranks} ranks, not {tp_size!r}")
    table = placements.resolve(placement, num_experts, ranks // tp_size)
    if unserved := set(range(num_experts)).difference(*table):
        raise ArgumentError(f"placement leaves out experts {sorted(unserved)}, which the model needs")
    if spare_slots is None:
        return table
    fullest = max(map(len, table))
    if type(spare_slots) is not int or not 0 <= spare_slots <= num_experts - fullest:
        raise ArgumentError(
            f"spare_slots must be None or an int from 0 to {num_experts - fullest}, not {spare_slots!r}"
        )
    return tuple(map(tuple, balance([0] * num_experts, len(table), fullest + spare_slots, table)))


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
