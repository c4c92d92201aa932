"""The settings of a run, and the layer and tokens that they ask for."""

import dataclasses
from pathlib import Path

import torch

from ep_comm.cli.arrangement import Arrangement
from ep_comm.cli.host_memory import check_fits
from ep_comm.cli.launching import World
from ep_comm.cli.output_file import OutputFile
from ep_comm.cli.verify.layer import WEIGHT_FORMATS, Layer, random_shape
from ep_comm.cli.verify.real_text import capture_tokens, read_text
from ep_comm.cli.verify.tokens import (
    Step,
    Tokens,
    deal,
    load_tokens,
    most_tokens_to_cover,
    random_tokens,
    uneven_counts,
)
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_comm.data.model.model_config import read_model_shape
from ep_comm.experts import _BACKENDS, _implementation
from ep_comm.experts.loops import check_loop
from ep_kernels.numerics.sizes import ceil_div

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# Together the ranks' rows must pass the 128 of one swizzle tile.
_ROWS_OF_A_BATCH, _LEAST_TOKENS = 200, 16


@dataclasses.dataclass(frozen=True)
class Options:
    transports: tuple[str, ...]
    """Empty for all that are available."""
    formats: tuple[str, ...]
    """Empty for all that the backend takes."""
    arrangements: tuple[Arrangement, ...]
    weights: str
    backend: str
    tp: int
    model: str | None
    layer: int
    text: Path | None
    inputs: Path | None
    save_inputs: OutputFile | None
    sizes: dict[str, int]
    """The fields of a random layer's shape that were given."""
    dtype: str | None
    tokens: int | None
    seed: int
    timeout_s: float
    loop: str = "auto"

    def __post_init__(self) -> None:
        if self.model is not None and self.sizes:
            raise ArgumentError("--model sets the sizes: leave out --hidden, --intermediate, --experts and --top-k")
        if self.model is None and (self.layer or self.text):
            raise ArgumentError("--layer and --text need --model")
        if self.text and self.inputs:
            raise ArgumentError("--text and --inputs both supply the tokens; give one of them")
        if self.dtype is not None and self.dtype not in DTYPES:
            raise ArgumentError(f"--dtype can't be {self.dtype!r}; the choices are {', '.join(DTYPES)}")
        for kind, given, known in (
            ("weight format", self.weights, WEIGHT_FORMATS),
            ("backend", self.backend, ("auto", *_BACKENDS)),
        ):
            if given not in known:
                raise ArgumentError(f"unknown {kind} {given!r}; the choices are {', '.join(known)}")
        check_loop(self.loop, self.backend)

    @property
    def tokens_source(self) -> str:
        return f"from {self.inputs}" if self.inputs else "of real text" if self.model is not None else "at random"


@dataclasses.dataclass(frozen=True)
class Problem:
    layer: Layer
    config: Config
    tokens: Tokens
    steps: list[Step]


def check_before_start(options: Options, virtual: bool, device: str | None, ranks: int) -> None:
    on_cpu = device == "cpu" or not torch.cuda.device_count()
    if (
        on_cpu
        and options.backend != "auto"
        and (why := _implementation(options.backend).unavailable(torch.device("cpu")))
    ):
        raise UnavailableError(f"backend {options.backend!r} can't run on cpu: {why}")
    _checked_layer(options, ranks, virtual)


def _checked_layer(options: Options, ranks: int, virtual: bool) -> tuple[Layer, Config]:
    """Reads little, and refuses all that it can before a whole model is run."""
    if ranks % options.tp:
        raise ArgumentError(f"--tp {options.tp} must divide the number of ranks, which is {ranks}")
    if options.tp > 1 and virtual:
        raise ArgumentError("--tp needs process groups, which virtual ranks don't have; leave out --virtual")
    groups = ranks // options.tp
    layer = _layer(options, groups)
    shape = layer.shape
    most = options.tokens or max(ceil_div(_ROWS_OF_A_BATCH, groups), _LEAST_TOKENS)
    # Built before any tensor is, since it refuses sizes that are out of range.
    config = Config(shape.hidden_size, shape.num_experts, shape.top_k, most, shape.dtype, options.timeout_s)
    # The reference holds an expert, and every token's input, output and routing scores, in fp32.
    held = 0 if options.model else shape.num_experts // (1 if virtual else groups) * shape.dtype.itemsize
    weights = 3 * shape.intermediate_size * shape.hidden_size * (4 + held)
    tokens = 4 * sum(uneven_counts(most, groups)) * (2 * shape.hidden_size + shape.num_experts)
    check_fits(weights + tokens, "this layer and its tokens")
    layer.load([])
    if options.inputs:
        load_tokens(options.inputs, shape)
    if options.text and not options.text.is_fifo():  # a pipe can be read only once
        read_text(options.text)
    if options.save_inputs:
        options.save_inputs.check()
    return layer, config


def build_problem(world: World, options: Options) -> Problem:
    """Collective. Only the first process reads text and inputs, so the others need neither."""
    layer, config = world.from_first(lambda: _checked_layer(options, world.size, world.virtual))
    groups, most = world.size // options.tp, config.max_tokens_per_rank
    pool = world.from_first(lambda: _pool(world, options, layer, sum(uneven_counts(most, groups))))
    if options.tokens is None and (options.inputs or options.model is not None):
        most = most_tokens_to_cover(len(pool), groups)
    return Problem(layer, dataclasses.replace(config, max_tokens_per_rank=most), *deal(pool, most, groups))


def _layer(options: Options, groups: int) -> Layer:
    if options.model is not None:
        shape = read_model_shape(options.model, options.layer)
    else:
        shape = random_shape(groups)
        if options.inputs:
            pool = load_tokens(options.inputs, None)
            (_, hidden), (_, top_k), experts = pool.x.shape, pool.topk_ids.shape, int(pool.topk_ids.max()) + 1
            shape = dataclasses.replace(
                shape, hidden_size=hidden, top_k=top_k, num_experts=max(experts, top_k), dtype=pool.x.dtype
            )
        experts = options.sizes.get("num_experts", max(shape.num_experts, options.sizes.get("top_k", 0)))
        shape = dataclasses.replace(shape, num_experts=experts, top_k=min(shape.top_k, experts))
        shape = dataclasses.replace(shape, **options.sizes)  # type: ignore[arg-type]
        if shape.top_k > shape.num_experts:
            raise ArgumentError(f"--top-k {shape.top_k} is more than the {shape.num_experts} experts")
    if options.dtype is not None:
        shape = dataclasses.replace(shape, dtype=DTYPES[options.dtype])
    return Layer(shape, options.model, options.layer, options.weights, options.seed)


def _pool(world: World, options: Options, layer: Layer, count: int) -> Tokens:
    if options.inputs:
        pool = load_tokens(options.inputs, layer.shape)
    elif layer.model is None:
        pool = random_tokens(layer.shape, count, options.seed)
    else:
        world.say(f"running {layer.model} up to the experts of layer {layer.index}")
        pool = capture_tokens(layer.model, layer.index, read_text(options.text), layer.shape.dtype)
    if options.save_inputs:
        options.save_inputs.write(pool.encode())
    return pool
