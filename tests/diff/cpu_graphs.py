"""CUDA graphs for the CPU: a capture notes torch's operators, and a replay runs them on the same memory.

As on a GPU, a replay runs none of the captured Python, and a capture refuses to read a tensor's values on the host.
"""

import contextlib
from unittest import mock

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ep_comm.diff import graphs

_READING = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "_unique2", "unique_dim"}


def _tensors(tree):
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Noting(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name in _READING or (name == "index" and any(t.dtype == torch.bool for t in _tensors(args[1]))):
            raise RuntimeError(f"{name} synchronizes, which a capture doesn't allow")
        result = operator(*args, **kwargs)
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        made = [None if t.untyped_storage().data_ptr() in given else t for t in _tensors(result)]
        is_collective = operator.namespace == "c10d"
        if is_collective or operator._schema.is_mutable or ("empty" not in name and any(t is not None for t in made)):

            def step():
                again = operator(*args, **kwargs)
                if is_collective:
                    return _pytree.tree_leaves(again)[-1].wait()
                for old, new in zip(made, _tensors(again), strict=True):
                    if old is not None:
                        old.copy_(new)

            self.steps.append(step)
        return result


class Graph:
    capturing = None

    def capture_begin(self):
        self.steps = []
        Graph.capturing = _Noting(self.steps).__enter__()

    def capture_end(self):
        Graph.capturing = Graph.capturing.__exit__(None, None, None)

    def replay(self):
        with torch.inference_mode():
            for step in self.steps:
                step()


class _Cpu:
    device = staticmethod(lambda: torch.device("cpu"))
    is_capturing = staticmethod(lambda device: Graph.capturing is not None)
    stream = staticmethod(lambda device: None)


@contextlib.contextmanager
def installed():
    """Enter this before a recording begins."""
    with (
        mock.patch.object(torch.cuda, "CUDAGraph", type("CUDAGraph", (Graph,), {})),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: Graph.capturing is not None),
        mock.patch.object(graphs, "Gpu", _Cpu),
    ):
        yield


def opaque(function):
    """As one kernel: it may read values, and must write its results into its arguments."""

    def launch(*args, **kwargs):
        if Graph.capturing is not None:
            Graph.capturing.steps.append(lambda: function(*args, **kwargs))
        with _disable_current_modes():
            function(*args, **kwargs)

    return launch


def capture(step, device="cpu"):
    """The graph of `step`, and what `step` returned."""
    graph = torch.cuda.CUDAGraph()
    if torch.device(device).type == "cuda":
        with torch.cuda.graph(graph):
            return graph, step()
    graph.capture_begin()
    try:
        return graph, step()
    finally:
        graph.capture_end()
