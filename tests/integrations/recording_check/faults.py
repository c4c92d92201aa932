"""Five faults, planted in a server's own classes, in one layer of one rank.

They are all captured in its graphs, behind a switch on the device. So one start of a server serves for every fault.
A file names the one that is on.
"""

import contextlib
import functools
import os
import sys
import threading
import weakref
from pathlib import Path

import torch
import torch.distributed as dist

FILE_VARIABLE = "RECORDING_CHECK_FAULT_FILE"
LAYER, RANK, SLOT = 1, 1, 2
SCALES, SHARE, WEIGHTS, EXPERT, STALE = FAULTS = "scales", "share", "weights", "expert", "stale"


class Planter:
    def __init__(self, file):
        self._file, self._thread = Path(file), threading.local()
        self._switch = self._fault = self._down = self._healthy = self._last_graph = self._capturing = None
        self._held, self._graphs = {}, weakref.WeakSet()
        kind = torch.cuda.CUDAGraph
        _wrap(kind, "capture_begin", self._begin_capture)
        _wrap(kind, "capture_end", self._end_capture)
        _wrap(kind, "replay", self._replay)

    def _begin_capture(self, begin, graph, *args, **kwargs):
        self._capturing = graph
        begin(graph, *args, **kwargs)

    def _end_capture(self, end, graph):
        self._capturing = None
        end(graph)

    def _replay(self, replay, graph):
        if graph in self._graphs:
            # A buffer is only stale if the step before has filled it.
            self._obey(may_be_stale=self._last_graph == id(graph))
            self._last_graph = id(graph)
        replay(graph)

    def _obey(self, may_be_stale):
        fault = self._file.read_text() if self._file.exists() else None
        fault = None if fault == STALE and not may_be_stale else fault
        if fault != self._fault:
            self._fault = fault
            with torch.inference_mode():
                self._switch.fill_(FAULTS.index(fault) if fault in FAULTS else -1)
                damaged = self._healthy.roll(1, 0) if fault == EXPERT else self._healthy
                _as_bytes(self._down.data[SLOT]).copy_(damaged)

    @contextlib.contextmanager
    def layer(self, number, down):
        """`down` has the layer's down projections."""
        self._thread.is_chosen = number == LAYER and dist.get_rank() == RANK
        if self._thread.is_chosen and self._capturing is not None:
            self._graphs.add(self._capturing)
        elif self._thread.is_chosen:
            if self._switch is None:
                self._switch = torch.full((), -1, device=down.device)
                self._down, self._healthy = down, _as_bytes(down.data[SLOT]).clone()
            self._obey(may_be_stale=False)
            self._last_graph = None
        try:
            yield
        finally:
            self._thread.is_chosen = False

    def _if_on(self, fault, right, spoil):
        if right is None or not getattr(self._thread, "is_chosen", False) or not right.numel():
            return right
        on, wrong = self._switch == FAULTS.index(fault), spoil(right)
        # In place, so that the server's kernels see the strides and addresses that they would without us.
        _as_bytes(right).copy_(torch.where(on, _as_bytes(wrong), _as_bytes(right)))
        return right

    def rows(self, values, scales):
        """What has arrived. No exchange may have copied it, and then a stale one also spoils the caller's."""
        self._if_on(STALE, values, functools.partial(self._of_the_step_before, "values"))
        if scales is not None and scales.dim() >= 2:
            self._if_on(STALE, scales, functools.partial(self._of_the_step_before, "scales"))
            self._if_on(SCALES, scales, _column_major)

    def _of_the_step_before(self, name, now):
        if self._capturing is None:
            # The eager run before a capture makes the buffer, so that it is outside the graphs' memory.
            if name not in self._held or self._held[name].numel() < now.numel():
                self._held[f"{name} {len(self._held)}"] = self._held.get(name)
                self._held[name] = torch.zeros(max(now.numel(), 2**20), dtype=_as_bytes(now).dtype, device=now.device)
            return now
        held = self._held[name][: now.numel()].view(now.shape)
        before = held.clone()
        held.copy_(_as_bytes(now))
        return before.view(now.dtype)

    def weights(self, weights):
        if not getattr(self._thread, "is_chosen", False):
            return weights
        return self._if_on(WEIGHTS, weights.clone(), torch.square)

    def share(self, results):
        """What is about to go back."""
        return self._if_on(SHARE, results, torch.zeros_like)


def _as_bytes(tensor):
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _column_major(scales):
    """The memory that DeepGEMM's quantizer would write, taken for a row-major matrix."""
    padded = torch.nn.functional.pad(scales, (0, 0, 0, -scales.shape[-2] % 4))
    return padded.mT.flatten(-2)[..., : scales.shape[-2] * scales.shape[-1]].reshape(scales.shape)


def _wrap(owner, name, around):
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def register_vllm():
    """Only a worker may import vLLM's MoE code, and only once it has its device."""
    if FILE_VARIABLE in os.environ:
        from vllm.v1.worker.gpu_worker import Worker

        def load_model(load, *args, **kwargs):
            plant_in_vllm(Planter(os.environ[FILE_VARIABLE]))
            return load(*args, **kwargs)

        _wrap(Worker, "load_model", load_model)


def plant_in_vllm(planter):
    from vllm.model_executor.layers.fused_moe import modular_kernel, prepare_finalize, routed_experts
    from vllm.model_executor.models.utils import extract_layer_index

    def forward(original, experts, *args, **kwargs):
        with planter.layer(extract_layer_index(experts.layer_name), experts.w2_weight):
            return original(experts, *args, **kwargs)

    def receive(original, *args, **kwargs):
        result = original(*args, **kwargs)
        planter.rows(*result[:2])
        return result

    def compute(original, kernel, **arguments):
        return original(kernel, **arguments | {"topk_weights": planter.weights(arguments["topk_weights"])})

    def finalize(original, between, output, results, weights, *args, **kwargs):
        weights = planter.weights(weights) if results.dim() == 3 else weights
        return original(between, output, planter.share(results), weights, *args, **kwargs)

    _wrap(routed_experts.RoutedExperts, "forward_modular", forward)
    _wrap(modular_kernel.FusedMoEKernelModularImpl, "_fused_experts", compute)
    for kind in (
        prepare_finalize.MoEPrepareAndFinalizeNaiveDPEPModular,
        prepare_finalize.MoEPrepareAndFinalizeNoDPEPModular,
    ):
        _wrap(kind, "prepare", receive)
        _wrap(kind, "finalize", finalize)
    if "deep_ep" in sys.modules:
        from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll import DeepEPLLPrepareAndFinalize

        _wrap(DeepEPLLPrepareAndFinalize, "_receiver", receive)
        _wrap(DeepEPLLPrepareAndFinalize, "_finalize", finalize)


def register_sglang():
    if FILE_VARIABLE in os.environ:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        def plant(*_, **__):
            plant_in_sglang(Planter(os.environ[FILE_VARIABLE]))

        HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.__init__", plant, HookType.BEFORE)


def plant_in_sglang(planter):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPDispatcher
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher

    def forward(original, layer, *args, **kwargs):
        with planter.layer(layer.layer_id, layer.w2_weight):
            return original(layer, *args, **kwargs)

    def receive(original, *args, **kwargs):
        batch = original(*args, **kwargs)
        planter.rows(batch.hidden_states, batch.hidden_states_scale)
        return batch

    def compute(original, layer, dispatch_output):
        holder = getattr(dispatch_output, "topk_output", dispatch_output)
        changed = holder._replace(topk_weights=planter.weights(holder.topk_weights))
        return original(layer, changed if holder is dispatch_output else dispatch_output._replace(topk_output=changed))

    def combine(original, dispatcher, combine_input):
        planter.share(combine_input.hidden_states)
        return original(dispatcher, combine_input)

    _wrap(FusedMoE, "forward_impl", forward)
    _wrap(FusedMoE, "run_moe_core", compute)
    for kind, half in ((StandardDispatcher, ("dispatch", "combine")), (DeepEPDispatcher, ("dispatch_b", "combine_a"))):
        _wrap(kind, half[0], receive)
        _wrap(kind, half[1], combine)
