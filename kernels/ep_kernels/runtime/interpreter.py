"""Runs a `triton.jit` kernel on CPU tensors through Triton's interpreter, without TRITON_INTERPRET.

That variable must be set before Triton is imported, and then turns every kernel of the process into an
interpreted one. Instead, Triton's language is patched for the length of one launch and then restored.
This is private Triton API; tests/kernels/runtime/test_interpreter.py pins it.
"""

import dataclasses
import functools
import inspect
import itertools
import threading
import time
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, KernelParam, _normalize_ty, mangle_type

_ABSENT = object()
_builder = interpreter.interpreter_builder
# The patches and the program id are global, so threads take turns: see `pause`.
turn = threading.RLock()


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _call_rewritten(kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(kernel.fn)(*args, **kwargs)


def _splat(block: Any, scalar: Any) -> Any:
    """Triton's own gives the result of a comparison the type of its operands, which 3.9 then refuses as a mask."""
    dtype = tl.int1 if scalar.data.dtype == np.bool_ else scalar.dtype.scalar
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0], interpreter._get_np_dtype(dtype)), dtype)


@functools.cache
def _patches() -> list[tuple[Any, str, Any, Any]]:
    """Every (owner, name, normal value, interpreted value). Collected once, because that takes milliseconds."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(JITFunction, "__call__", _call_rewritten)
    scope.set_attr(_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False))
    scope.set_attr(_builder, "create_splat", _splat)
    for name, member in inspect.getmembers(tl.tensor, lambda member: isinstance(member, JITFunction)):
        scope.set_attr(tl.tensor, name, functools.partialmethod(_rewritten(member.fn)))
    patched = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    return [(owner, name, vars(owner).get(name, _ABSENT), value) for (owner, name), value in patched.items()]


def _enter() -> None:
    turn.acquire()
    for owner, name, _, interpreted in _patches():
        setattr(owner, name, interpreted)


def _leave() -> None:
    for owner, name, normal, _ in _patches():
        if normal is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, normal)
    turn.release()


def pause(seconds: float) -> None:
    """Sleep inside a kernel, and let another thread's kernel run meanwhile."""
    grid, program = _builder.grid_dim, _builder.grid_idx
    _leave()
    try:
        time.sleep(seconds)
    finally:
        _enter()
        _builder.grid_dim, _builder.grid_idx = grid, program


def to_array(value: tl.tensor) -> np.ndarray:
    return value.handle.data


def from_array(array: np.ndarray, dtype: tl.dtype, shape: list[int]) -> tl.tensor:
    return tl.tensor(interpreter.TensorHandle(array, dtype), tl.block_type(dtype, shape) if shape else dtype)


@functools.cache
def declared_type(parameter: KernelParam) -> Any:
    """Triton's name for the parameter's annotation, or "". For a `NamedTuple`, one that holds its fields' names."""
    record = parameter._param.annotation
    if hasattr(record, "_fields"):
        return record(*map(_normalize_ty, record.__annotations__.values()))
    return parameter.annotation_type


def _argument(value: Any, annotation: Any) -> Any:
    if isinstance(annotation, tuple):
        return type(annotation)(*itertools.starmap(_argument, zip(value, annotation, strict=True)))
    if isinstance(value, torch.Tensor):
        pointer = tl.str_to_ty(mangle_type(value), None)
        return from_array(np.array([value.data_ptr()], np.uint64), pointer, [])
    if isinstance(value, int | float):
        dtype = tl.str_to_ty(annotation or mangle_type(value), None)
        return from_array(np.array([value], interpreter._get_np_dtype(dtype)), dtype, [])
    return value


def run(kernel: JITFunction, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    """Run the programs of `grid` one after the other, in the order that a GPU starts them."""
    converted = {
        parameter.name: arguments[parameter.name]
        if parameter.is_constexpr
        else _argument(arguments[parameter.name], declared_type(parameter))
        for parameter in kernel.params
    }
    x, y, z = (*grid, 1, 1)[:3]
    _enter()
    try:
        _builder.set_grid_dim(x, y, z)
        with np.errstate(all="ignore"):
            for program in itertools.product(range(z), range(y), range(x)):
                _builder.set_grid_idx(*reversed(program))
                _rewritten(kernel.fn)(**converted)
    finally:
        _leave()
