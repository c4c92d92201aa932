"""A small model on ep_comm's own transports, with faults to plant in it."""

import dataclasses
import functools
import json

import torch
from safetensors.torch import save_file

import ep_comm
from ep_comm.data.formats import encoding_of
from ep_comm.data.weights import ExpertWeights
from ep_comm.testing import virtual_ranks

HIDDEN, INNER, EXPERTS, TOP_K = 384, 64, 6, 2
STEPS, LAYERS = 2, 2
FAULTY = (1, 1, 1)
"""The step, layer and rank of a planted fault."""


@functools.cache
def weights(layer=0, hidden=HIDDEN):
    generator = torch.Generator().manual_seed(layer)
    gate, up, down = (torch.randn(EXPERTS, INNER, hidden, generator=generator) for _ in range(3))
    return ExpertWeights.from_tensors(gate / hidden**0.5, up / hidden**0.5, down.mT / INNER**0.5, dtype=torch.bfloat16)


def model(hidden=HIDDEN):
    return {layer: weights(layer, hidden) for layer in range(LAYERS)}


def write_checkpoint(folder, layers=range(LAYERS)):
    folder.mkdir()
    sizes = {
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INNER,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "dtype": "bfloat16", **sizes}))
    tensors = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": matrices[expert].bfloat16().contiguous()
        for layer in layers
        for name, matrices in zip(("gate", "up", "down"), weights(layer).dequantize(), strict=True)
        for expert in range(EXPERTS)
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def inputs(seed, step, layer, count, hidden=HIDDEN):
    """The tokens of all ranks. Channels and tokens differ in size, as in a real model, so that the scales do."""
    generator = torch.Generator().manual_seed(seed * 10000 + step * 10 + layer)
    x, sizes = (torch.randn(count, width, generator=generator) for width in (hidden, -(-hidden // 16)))
    x = x * (0.7 * sizes).exp().repeat_interleave(16, dim=1)[:, :hidden]
    topk_weights, ids = torch.randn(count, EXPERTS, generator=generator).softmax(dim=1).topk(TOP_K)
    return x.bfloat16(), ids, topk_weights / topk_weights.sum(dim=1, keepdim=True)


def own(tensors, counts, rank):
    return [tensor.split(list(counts))[rank] for tensor in tensors]


def global_scale_for(format):
    return {"e2m1": 40.0, "e4m3": 6.0}[encoding_of(format).element] if encoding_of(format).has_global_scale else None


def swizzle(scales):
    """The 128x4 layout, element by element."""
    rows, columns = scales.shape
    tiles_across = -(-columns // 4)
    flat = torch.zeros(-(-rows // 128) * tiles_across * 512, dtype=torch.uint8)
    places = [
        (r // 128 * tiles_across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        for r in range(rows)
        for c in range(columns)
    ]
    flat[places] = scales.view(torch.uint8).flatten()
    return flat.view(scales.dtype)


def resized(buffer, count):
    flat = buffer.flatten().view(torch.uint8)
    return torch.nn.functional.pad(flat, (0, count - len(flat))).view(buffer.dtype)


def swap_nibbles(values):
    return values % 16 * 16 + values // 16


def with_activations(batch, **changes):
    return dataclasses.replace(batch, activations=dataclasses.replace(batch.activations, **changes))


@functools.cache
def _connected(config, transport):
    return ep_comm.connect(config, transport=transport)


@dataclasses.dataclass(frozen=True)
class Run:
    format: str = "none"
    transport: str = "all_to_all"
    counts: tuple = (9, 7, 8)
    capacity: int = 16
    seed: int = 0
    input_size: float = 1.0
    hidden: int = HIDDEN
    steps: int = STEPS
    layers: int = LAYERS
    config: dict = dataclasses.field(default_factory=dict)
    global_scale: float | None = None
    expects: str | None = None
    arrangement: dict = dataclasses.field(default_factory=dict)
    """Keywords of prepare."""
    weighted: bool = True
    tables: tuple = ()
    """A placement for each layer."""
    islands: int = 1
    # Each hook acts at FAULTY only. `before` is what the same hook was given one step earlier.
    on_input: object = None
    """(x, ids, weights), in place."""
    on_arrival: object = None
    """(arrival, before), in place."""
    on_batch: object = None
    """(batch), in place, before the recorder sees it."""
    experts: object = None
    """(batch, weights) to a partial."""
    on_partial: object = None
    """(partial, before), in place, before the recorder sees it."""
    on_wire: object = None
    """(partial, before), in place, after the recorder has seen it."""
    on_output: object = None
    """(y, before), in place."""

    def make_config(self):
        return ep_comm.Config(self.hidden, EXPERTS, TOP_K, self.capacity, **self.config)

    def in_processes(self, folder):
        comm = _connected(self.make_config(), self.transport)
        with ep_comm.record(folder, expects=self.expects):
            self.serve(comm)

    def in_threads(self, folder, **options):
        with virtual_ranks(
            self.make_config(), len(self.counts), self.transport, device="cpu", islands=self.islands
        ) as ranks:
            with ep_comm.record(folder, expects=self.expects, **options):
                ranks.run(self.serve)
        return folder

    def serve(self, comm):
        transport, history, place = comm.link.transport, {}, None
        arrive, go_back = transport.send_and_wait, transport.send_back_and_wait

        def tamper(name, value, kept=None):
            if getattr(self, name) and place == FAULTY:
                getattr(self, name)(value, history[name, place[1]])
            history[name, place[1]] = value.clone() if kept is None else kept
            return value

        def send_and_wait(step):
            arrival = arrive(step)
            return tamper("on_arrival", arrival, arrival.values.clone())

        def send_back_and_wait(step, partial, out):
            go_back(step, tamper("on_wire", partial), out)
            tamper("on_output", out)

        class Tamperer:
            serving = finalizing = finalized = lambda *_: None

            def prepared(_, comm, step, batch):
                if self.on_batch and place == FAULTY:
                    self.on_batch(batch)

        observers, placements = comm.link.observers, [comm.place(table) for table in self.tables]
        comm.link.observers = [Tamperer(), *observers]
        transport.send_and_wait, transport.send_back_and_wait = send_and_wait, send_back_and_wait
        for step in range(self.steps):
            for layer in range(self.layers):
                place = step, layer, comm.rank
                tokens = own(inputs(self.seed, step, layer, sum(self.counts), self.hidden), self.counts, comm.rank)
                tokens[0] = (tokens[0] * self.input_size).to(comm.config.dtype)
                if self.on_input and place == FAULTY:
                    self.on_input(*tokens)
                scale = self.global_scale or global_scale_for(self.format)
                placement = placements[layer] if placements else None
                batch = comm.prepare(*tokens, self.format, scale, layer, placement=placement, **self.arrangement)
                experts = self.experts if self.experts and place == FAULTY else right_experts
                local = dataclasses.replace(
                    weights(layer, self.hidden).select(batch.slot_experts), dtype=comm.config.dtype
                )
                ones = torch.ones_like(batch.topk_weights)
                partial = experts(batch if self.weighted else dataclasses.replace(batch, topk_weights=ones), local)
                comm.finalize(tamper("on_partial", partial), batch, weighted=self.weighted)
        comm.link.observers = observers
        del transport.send_and_wait, transport.send_back_and_wait


def right_experts(batch, local_weights):
    return ep_comm.Experts(local_weights, "torch")(batch)
