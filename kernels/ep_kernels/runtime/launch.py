"""Decides whether a kernel is compiled or interpreted: CUDA devices compile, the CPU interprets."""

import collections
import concurrent.futures
import contextlib
import contextvars
import copy
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from ep_kernels.runtime import interpreter
from ep_kernels.runtime.compiling import NotOnDisk, compile_kernel, only_from_disk
from ep_kernels.runtime.driver import call, driver

INTERPRETER = 0
"""The `architecture` of the CPU."""
_MOST_COMPILERS = 6
_MOST_RESIDENT = 16
_raising_limits = threading.Lock()

_dry_run: contextvars.ContextVar[tuple[int, list[CompiledKernel], dict[Any, Any]] | None] = contextvars.ContextVar(
    "dry_run", default=None
)


@functools.cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def architecture(device: torch.device) -> int:
    """The device's compute capability (90 for Hopper), or `INTERPRETER`."""
    if device.type == "cuda":
        return 10 * _properties(device).major + _properties(device).minor
    dry_run = _dry_run.get()
    return dry_run[0] if dry_run else INTERPRETER


def multiprocessors(device: torch.device) -> int:
    return _properties(device).multi_processor_count if device.type == "cuda" else 1


def address(tensor: torch.Tensor | None) -> int:
    """What a `Bound` kernel takes for a tensor, and 0 for none."""
    return 0 if tensor is None else tensor.data_ptr()


def current_stream_handle(gpu: int) -> int:
    """Tells streams apart without making a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(gpu)


@contextlib.contextmanager
def compile_only(sm: int) -> Iterator[list[CompiledKernel]]:
    """Treat the CPU as a GPU of generation `sm` that compiles each launch and runs nothing. Yields the kernels."""
    compiled: list[CompiledKernel] = []
    token = _dry_run.set((sm, compiled, {}))
    try:
        yield compiled
    finally:
        _dry_run.reset(token)


def _bind(kernel: JITFunction, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
    return defaults | dict(zip(kernel.arg_names, args, strict=False)) | dict(keywords)


def _compile(kernel: JITFunction, sm: int, arguments: Mapping[str, Any]) -> CompiledKernel:
    compiled = compile_kernel(kernel, sm, arguments)
    if dry_run := _dry_run.get():
        dry_run[1].append(compiled)
    return compiled


def launch(kernel: JITFunction, grid: tuple[int, ...], device: torch.device, *args: Any, **keywords: Any) -> None:
    """`kernel[grid](*args, **keywords)` on `device`, which need not be the current one and may be the CPU."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            kernel[grid](*args, **keywords)
    elif dry_run := _dry_run.get():
        _compile(kernel, dry_run[0], _bind(kernel, args, keywords))
    else:
        interpreter.run(kernel, grid, _bind(kernel, args, keywords))


def _without_encoding(launcher: Any) -> Any:
    """The C launcher, which Triton wraps to encode every tensor map again in every launch."""
    return inspect.getclosurevars(launcher).nonlocals["launcher"]


def _encoded(descriptor: Any, metadata: Any) -> list[Any]:
    """What the C launcher takes for a tensor map. Triton 3.8 added a third parameter, which it doesn't read."""
    return make_tensordesc_arg(descriptor, metadata, *[None] * (make_tensordesc_arg.__code__.co_argcount - 2))


class Bound:
    """A kernel compiled and loaded once for fixed constants, so that a launch never compiles and costs little.

    Get one from `load`. Its run-time parameters come first, and are annotated scalars or named tuples of them; memory
    is passed as `tl.int64` addresses, and a tensor map as what `encode_map` returns.
    With `overlap`, the launch may begin before the previous kernel ends (Hopper and later), so the kernel must
    call `target.follow_previous_kernel` before it touches memory.
    """

    def __init__(
        self, kernel: JITFunction, device: torch.device, *, num_warps: int = 4, overlap: bool = False, **constants: Any
    ) -> None:
        self._kernel, self._gpu = kernel, device.index if device.type == "cuda" else None
        self._constants = tuple(constants[p.name] for p in kernel.params if p.is_constexpr)
        self._compiled: CompiledKernel | None = None
        self.programs_per_multiprocessor = 1
        sm = architecture(device)
        if sm == INTERPRETER:
            return
        # Fused multiply-adds would round differently from the torch twins.
        options = {"num_warps": num_warps, "launch_pdl": overlap and sm >= 90, "enable_fp_fusion": False}
        self._compiled = _compile(kernel, sm, constants | options)
        if device.type == "cuda":
            with torch.cuda.device(device):
                self._compiled._init_handles()
                sizes = 32 * self._compiled.metadata.num_warps, self._compiled.metadata.shared
                function = driver().CUfunction(self._compiled.function)
                fitting = call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, *sizes)
            self._run = self._compiled.run
            if any(str(kind).startswith("tensordesc") for kind in self._compiled.src.signature.values()):
                self._run.launch = _without_encoding(self._run.launch)
            self._handles: tuple[Any, ...] = self._compiled.function, self._compiled.packed_metadata, None, None, None
            self.programs_per_multiprocessor = min(fitting, _MOST_RESIDENT)

    def spread(self, most: int) -> "Bound":
        """The same kernel, with so much shared memory that a multiprocessor has room for only `most` programs.

        The GPU would otherwise pile a small grid onto whichever multiprocessors the kernel before it left first.
        """
        if self._gpu is None or self._compiled is None or self.programs_per_multiprocessor <= most:
            return self
        shared = _properties(torch.device("cuda", self._gpu)).shared_memory_per_multiprocessor // (most + 1)
        function, (warps, blocks, _, *others), *hooks = self._handles
        limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with torch.cuda.device(self._gpu), _raising_limits:
            if call("cuFuncGetAttribute", limit, driver().CUfunction(function)) < shared:
                call("cuFuncSetAttribute", driver().CUfunction(function), limit, shared)
        spread = copy.copy(self)
        spread._handles, spread.programs_per_multiprocessor = (function, (warps, blocks, shared, *others), *hooks), most
        return spread

    def encode_map(self, number: int, descriptor: Any) -> list[Any]:
        """The arguments that stand for the kernel's tensor map of this number. They serve any number of launches."""
        if self._gpu is None or self._compiled is None:
            return [descriptor]
        with torch.cuda.device(self._gpu):
            return _encoded(descriptor, self._compiled.metadata.tensordesc_meta[number])

    def __call__(self, programs: int, *args: Any) -> None:
        if (index := self._gpu) is None:
            if self._compiled is None:
                interpreter.run(self._kernel, (programs,), _bind(self._kernel, args + self._constants, {}))
        elif torch._C._cuda_getDevice() == index:
            stream = torch._C._cuda_getCurrentRawStream(index)
            # `compiled[grid]` would spend more on describing the launch to Triton's hooks than on the launch.
            self._run(programs, 1, 1, stream, *self._handles, *args, *self._constants)
        else:
            with torch.cuda.device(index):
                self(programs, *args)


_loading: dict[tuple[Any, ...], threading.Lock] = {}
# Never emptied: a CUDA graph may hold a kernel for ever, and Triton unloads one whose object is collected.
_loaded: dict[tuple[Any, ...], Bound] = {}


def load(kernel: JITFunction, device: torch.device, **options: Any) -> Bound:
    """The process's one `Bound` for these options. Copies of the same code would compete for the instruction cache."""
    dry_run = _dry_run.get()
    cache = dry_run[2] if dry_run and device.type != "cuda" else _loaded
    key = (kernel.fn, device, frozenset(options.items()))
    if (bound := cache.get(key)) is None:
        with _loading.setdefault(key, threading.Lock()):
            if (bound := cache.get(key)) is None:
                bound = cache[key] = Bound(kernel, device, **options)
    return bound


def load_together(tasks: Iterable[Callable[[], object]]) -> None:
    """Run tasks that `load` kernels. One that has to compile is begun again, so it must be safe to repeat.

    Most of a compilation lets go of Python's lock, so from then on they run in threads. Until then, threads would
    only wait for each other.
    """
    waiting, is_nested = collections.deque(tasks), only_from_disk.get()
    token = only_from_disk.set(True)
    try:
        while waiting:
            waiting[0]()
            waiting.popleft()
        return
    except NotOnDisk:
        if is_nested:
            raise
    finally:
        only_from_disk.reset(token)
    with concurrent.futures.ThreadPoolExecutor(min(_MOST_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
        for running in [pool.submit(contextvars.copy_context().run, task) for task in waiting]:
            running.result()
