"""Where each model family keeps the experts of a layer."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple, Unpack

from ep_comm.checkpoints.linear import Linear
from ep_comm.checkpoints.store import Listing, Store
from ep_comm.checkpoints.stored_tensor import StoredTensor
from ep_comm.checkpoints.unread import UNREAD
from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.folder import Folder, HubOptions, Model
from ep_comm.data.model.model_config import ModelConfig

_LAYER = re.compile(r"(?:^|\.)(?:(mtp\.(?:layers\.)?|mtp_layers\.)|layers\.|blocks\.)(\d+)\.")
# What follows the layer: a projection's module, with the expert's number before it, after it or nowhere.
_PROJECTION = re.compile(
    r"(?P<block>(?:\w+\.)*?(?:experts\.(?:mlp\.)?|moe\.|(?=(?:input|output)_linear)"
    r"|feed_forward\.(?=(?:up|down)_proj(?:_scale)?$)))(?:(?P<before>0|[1-9][0-9]*)\.)?"
    r"(?P<module>(?:gate_up|gate|up|down)_proj|w13|w[123]|v1|fc[12]|(?:input|output)_linear)"
    r"(?:\.(?P<after>0|[1-9][0-9]*)(?=\.))?(?P<ending>\Z|[._].*)",
    re.DOTALL,
)
_UNDER_EXPERTS = re.compile(r"(?:^|\.)experts\.(.*)", re.DOTALL)
# Kept among the experts by some families, and applied outside them: routers and shared experts.
_OUTSIDE = re.compile(
    r"(gate|router\w*|shared?_(experts?|mlp)\w*)\..*|(router|expert|e_score_correction)_bias"
    r"|gate_kernel|shared_(up|down)_proj\w*"
)
# Other towers number their layers from 0 too, and shared experts and attention may be stored like routed experts.
_NOT_ROUTED = re.compile(r"(^|\.)(visual|vision\w*|audio\w*|talker|share\w*|self_att\w*)\.")
# The modules that hold gate, up and down. One that is named twice holds both halves.
_MODULES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "gate_up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("w1", "v1", "w2"),
    ("w13", "w13", "w2"),
    ("input_linear", "input_linear", "output_linear"),
    ("fc1", "fc1", "fc2"),
)


class Position(NamedTuple):
    in_draft_head: bool
    layer: int


def locate(name: str) -> tuple[Position, str] | None:
    """The layer that a tensor or a module is in, and the rest of its name. None where routed experts never are."""
    layer = _LAYER.search(name)
    above, experts, below = name.partition(".experts.")
    if layer is None or _NOT_ROUTED.search(above + experts) or below.startswith("shared_expert"):
        return None
    return Position(bool(layer[1]) or "mtp" in name[: layer.start()], int(layer[2])), name[layer.end() :]


def is_routed_expert(name: str) -> bool:
    located = locate(name)
    return located is not None and _PROJECTION.match(located[1]) is not None


@dataclasses.dataclass
class _Block:
    """The experts' tensors of one layer."""

    templates: set[str] = dataclasses.field(default_factory=set)
    """How stems are spelled, with {module} and perhaps {expert}."""
    endings: dict[tuple[str, int | None], tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """By module and expert: what follows the stem in its tensors' names."""
    modules: set[str] = dataclasses.field(default_factory=set)
    """Those that hold more than an input scale. W4AFP8 has these under w1, w3 and w2, beside gate_proj."""
    all_endings: set[str] = dataclasses.field(default_factory=set)
    last: tuple[int, str] = (-1, "")
    """The highest expert, and one of its tensors."""
    others: list[str] = dataclasses.field(default_factory=list)
    """The layer's tensors that belong to no expert's projection."""

    def add(self, name: str, match: re.Match[str]) -> None:
        start = name.removesuffix(match.string).replace("{", "{{").replace("}", "}}") + match["block"]
        spelling = "{expert}.{module}" if match["before"] else "{module}.{expert}" if match["after"] else "{module}"
        self.templates.add(start + spelling)
        number = match["before"] or match["after"]
        key = match["module"], int(number) if number else None
        self.endings[key] = (*self.endings.get(key, ()), match["ending"])
        if match["ending"] != ".input_scale":
            self.modules.add(match["module"])
        self.all_endings.add(match["ending"])
        if number:
            self.last = max(self.last, (int(number), name))


@functools.lru_cache(maxsize=2)
def _find_blocks(listing: Listing) -> dict[Position, _Block]:
    blocks: dict[Position, _Block] = {}
    for name in listing.files:
        if located := locate(name):
            position, rest = located
            if position not in blocks:
                blocks[position] = _Block()
            if match := _PROJECTION.match(rest):
                blocks[position].add(name, match)
            else:
                blocks[position].others.append(name)
    return {position: block for position, block in blocks.items() if block.templates}


def _blocks_by_layer(store: Store, config: ModelConfig) -> dict[int, _Block]:
    """A draft head's layers are numbered after the model's, as in vLLM."""
    blocks, depth = _find_blocks(store.listing), config.num_layers
    drafts = {depth + at.layer: block for at, block in blocks.items() if at.in_draft_head and depth}
    return drafts | {at.layer: block for at, block in blocks.items() if not at.in_draft_head}


def layers_with_experts(store: Store, config: ModelConfig) -> list[int]:
    return sorted(_blocks_by_layer(store, config))


def moe_layers(model: Model, **hub: Unpack[HubOptions]) -> list[int]:
    folder = Folder(model, **hub)
    return layers_with_experts(Store(folder), ModelConfig(folder))


class StoredLayer:
    """The projections of one layer's experts. Their roles are "gate" (if the model has one), "up" and "down"."""

    def __init__(self, store: Store, config: ModelConfig, layer: int) -> None:
        self.num_experts = config.num_experts(layer)
        self._block = block = _find_block(store, config, layer)
        (self._template,) = block.templates
        self._store, self._stacked = store, "{expert}" not in self._template
        self._unread = _beside_the_projections(block.others, self._template)
        # LongCat may store weights for its zero experts, and ERNIE's vision experts follow the text experts.
        most = self.num_experts * (1 + config.has_vision_experts) + config.zero_experts
        if block.last[0] >= most:
            raise CheckpointError(f"{store.path}: has tensor {block.last[1]}, but {config.file} gives {most} experts")
        names = max(_MODULES, key=lambda names: len(block.modules.intersection(names)))
        if others := block.modules.difference(names):
            raise CheckpointError(f"{store.path}: layer {layer} has experts in both {names[1]} and {min(others)}")
        self._modules = dict(zip(("gate", "up", "down"), names, strict=True))
        if names[0] not in block.modules and config.activation(layer).function == "relu2":
            del self._modules["gate"]
        self.roles = tuple(self._modules)

        inner, hidden = config.intermediate_size(layer), config.hidden_size
        common = Linear(
            store, "", 0, (inner, hidden), self.num_experts * self._stacked, layer_endings=block.all_endings
        )
        self._first = {role: self._of_expert(common, role, 0) for role in self.roles}
        self._first["down"] = dataclasses.replace(self._first["down"], shape=(hidden, inner))
        if names[0] == names[1]:
            interleaved = config.is_interleaved(names[0], self._first["up"].has("blocks"))
            self._change("gate", "up", interleaved=interleaved)
            self._change("gate", half=0)
            self._change("up", half=1)
        if self._stacked:
            self._find_arrangement(most, config.family.inputs_first)

    def linear(self, role: str, expert: int) -> Linear:
        return self._of_expert(self._first[role], role, expert)

    def linears(self, *roles: str) -> Iterator[Linear]:
        """Of every expert of the layer."""
        return (self.linear(role, e) for role in roles if role in self.roles for e in range(self.num_experts))

    def beside(self, suffix: str) -> StoredTensor | None:
        """The tensor `experts.<suffix>` that is no projection's, if the layer has it. It then counts as read."""
        name = next((name for name, own in self._unread.items() if own == suffix), None)
        if name is None:
            return None
        del self._unread[name]
        return self._store.tensor(name)

    def refuse_unread(self) -> None:
        """Call it last. The projections' own tensors are checked as they are read."""
        for name in self._unread:
            raise CheckpointError(f"{self._store.path}: tensor {name} {UNREAD}")
        for name, file in self._store.unlisted().items():
            if name.startswith(self._template.partition("{")[0]) and _beside_the_projections([name], self._template):
                raise CheckpointError(f"{file}: has tensor {name}, which the index leaves out")

    def _of_expert(self, like: Linear, role: str, expert: int) -> Linear:
        module = self._modules[role]
        endings = self._block.endings.get((module, None if self._stacked else expert), ())
        stem = self._template.format(module=module, expert=expert)
        return dataclasses.replace(like, stem=stem, expert=expert, endings=endings)

    def _change(self, *roles: str, **changes: int) -> None:
        for role in set(roles).intersection(self.roles):
            self._first[role] = dataclasses.replace(self._first[role], **changes)  # type: ignore[arg-type]

    def _find_arrangement(self, most_experts: int, inputs_first: bool) -> None:
        """How stacked tensors are laid out."""
        up, down = self._first["up"], self._first["down"]
        if "v1" in self._block.modules:  # DBRX
            self._change(*self.roles, flattened=True)
            self._change("down", transposed=True)
        elif up.has("weight") and down.has("weight"):
            shapes, outputs = (up.tensor("weight").shape, down.tensor("weight").shape), up.shape[0]
            wanted = [(outputs if up.half is None else 2 * outputs,), down.shape[:1]]
            inputs_first = inputs_first and up.tensor("weight").dtype.itemsize > 1
            if (inputs_first or [s[1:2] for s in shapes] != wanted) and [s[2:] for s in shapes] == wanted:
                self._change(*self.roles, transposed=True)
            if shapes[0][:1] == (most_experts,):
                self._change("gate", "up", stacked=most_experts)


def _beside_the_projections(names: list[str], template: str) -> dict[str, str]:
    """Those of a layer's `names` that are under its experts, each with what follows `experts.` in it."""
    module, found = template.partition("{")[0], {}
    for name in names:
        if under := _UNDER_EXPERTS.search(name):
            found[name] = under[1]
        # Without a module of their own, they share the router's. JetMoE adds its bias after their sum.
        elif name.startswith(module) and name != f"{module}bias":
            found[name] = name.removeprefix(module)
    return {name: own for name, own in found.items() if not (_OUTSIDE.fullmatch(own) or own.endswith("amax"))}


def _find_block(store: Store, config: ModelConfig, layer: int) -> _Block:
    blocks = _blocks_by_layer(store, config)
    if layer not in blocks:
        others = f"the layers with experts are {sorted(blocks)}" if blocks else "no layer has any"
        raise CheckpointError(f"{store.path}: layer {layer} has no tensor like layers.{layer}.*.experts.*; {others}")
    block = blocks[layer]
    if len(block.templates) > 1:
        places = ", ".join(sorted(template.format(module="*", expert="E") for template in block.templates))
        raise CheckpointError(f"{store.path}: layer {layer} has experts in several places: {places}")
    return block
