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
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._utils import type_canonicalisation_dict
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

_ABSENT = object()
_builder = interpreter.interpreter_builder
# The patches and the program id are global, so threads take turns: see `pause`.
turn = threading.Condition()


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _call_rewritten(kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(kernel.fn)(*args, **kwargs)


def _splat(block: Any, scalar: Any) -> Any:
    """Triton's own gives the result of a comparison the type of its operands, which 3.9 then refuses as a mask."""
    dtype = tl.int1 if scalar.data.dtype == np.bool_ else scalar.dtype.scalar
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0], interpreter._get_np_dtype(dtype)), dtype)


def _remember_types(scope: Any) -> None:
    """Triton works out types and shapes anew in every operation, which takes longer than the operation."""
    describe_block, describe_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    numpy_types: dict[str, np.dtype] = {}

    def new_block(block: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *shape)) not in blocks:
            describe_block(block, element_ty, shape)
            blocks[key] = dict(vars(block))
        vars(block).update(blocks[key], element_ty=element_ty)

    def new_tensor(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            describe_tensor(tensor, None, type)
            tensors[type.name] = dict(vars(tensor))
        vars(tensor).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def known_numpy_type(dtype: Any) -> np.dtype:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    scope.set_attr(tl.block_type, "__init__", new_block)
    scope.set_attr(tl.tensor, "__init__", new_tensor)
    scope.set_attr(interpreter, "_get_np_dtype", known_numpy_type)


@functools.cache
def _patches() -> list[tuple[Any, str, Any, Any]]:
    """Every (owner, name, normal value, interpreted value). Collected once, because that takes milliseconds."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(JITFunction, "__call__", _call_rewritten)
    scope.set_attr(_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False))
    scope.set_attr(_builder, "create_splat", _splat)
    _remember_types(scope)
    # Triton 3.6's fails with numpy 2.4, in a loop with run-time bounds.
    scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
    for name, member in inspect.getmembers(tl.tensor, lambda member: isinstance(member, JITFunction)):
        scope.set_attr(tl.tensor, name, functools.partialmethod(_rewritten(member.fn)))
    patched = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    return [(owner, name, vars(owner).get(name, _ABSENT), value) for (owner, name), value in patched.items()]


def _apply_patches() -> None:
    for owner, name, _, interpreted in _patches():
        setattr(owner, name, interpreted)


def _remove_patches() -> None:
    for owner, name, normal, _ in _patches():
        if normal is not _ABSENT:
            setattr(owner, name, normal)
        elif name in vars(owner):
            delattr(owner, name)


def pause(seconds: float) -> None:
    """Sleep inside a kernel, and let another thread's kernel run meanwhile."""
    grid, program = _builder.grid_dim, _builder.grid_idx
    _remove_patches()
    turn.wait(seconds)
    _apply_patches()
    _builder.grid_dim, _builder.grid_idx = grid, program


def to_array(value: tl.tensor) -> np.ndarray:
    return value.handle.data


def from_array(array: np.ndarray, dtype: tl.dtype, shape: list[int]) -> tl.tensor:
    return tl.tensor(interpreter.TensorHandle(array, dtype), tl.block_type(dtype, shape) if shape else dtype)


def _type_name(annotation: Any) -> Any:
    if fields := getattr(annotation, "_fields", None):
        return annotation(*(_type_name(annotation.__annotations__[field]) for field in fields))
    return type_canonicalisation_dict[annotation.name] if isinstance(annotation, tl.dtype) else None


@functools.cache
def declared_types(function: Callable[..., Any]) -> dict[str, Any]:
    """Triton's name for each parameter's annotated type: a named tuple of names for a named tuple, or else None."""
    return {name: _type_name(annotation) for name, annotation in function.__annotations__.items()}


def _argument(value: Any, declared: Any) -> Any:
    if isinstance(declared, tuple):
        return type(declared)(*(_argument(*pair) for pair in zip(value, declared, strict=True)))
    if isinstance(value, torch.Tensor):
        pointer = tl.str_to_ty(mangle_type(value), None)
        return from_array(np.array([value.data_ptr()], np.uint64), pointer, [])
    if isinstance(value, int | float):
        dtype = tl.str_to_ty(declared or mangle_type(value), None)
        return from_array(np.array([value], interpreter._get_np_dtype(dtype)), dtype, [])
    return value


def run(kernel: JITFunction, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    """Run the programs of `grid` one after the other, in the order that a GPU starts them."""
    x, y, z = (*grid, 1, 1)[:3]
    declared = declared_types(kernel.fn)
    with turn:
        converted = {
            parameter.name: arguments[parameter.name]
            if parameter.is_constexpr
            else _argument(arguments[parameter.name], declared.get(parameter.name))
            for parameter in kernel.params
        }
        try:
            _apply_patches()
            _builder.set_grid_dim(x, y, z)
            with np.errstate(all="ignore"):
                for program in itertools.product(range(z), range(y), range(x)):
                    _builder.set_grid_idx(*reversed(program))
                    _rewritten(kernel.fn)(**converted)
            _remove_patches()
        except BaseException:
            # Not a `finally`: Ctrl-C may have cut the removal itself short.
            _remove_patches()
            raise
