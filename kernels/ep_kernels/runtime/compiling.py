"""Compiles a kernel for a GPU generation, under a cache key that covers all the source that it can reach."""

import atexit
import contextvars
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import triton
from triton._C.libtriton.gluon_ir import GluonOpBuilder
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITFunction, mangle_type

from ep_kernels.runtime import interpreter

only_from_disk = contextvars.ContextVar("only_from_disk", default=False)


class NotOnDisk(Exception):
    """Raised in place of compiling, while `only_from_disk` is set."""


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()


_PACKAGE = Path(__file__).parents[1]
# Read on import, so that they describe the code that runs even if a file is edited later.
_FOLDERS = {init.parent.name: _digest(init.parent.rglob("*.py")) for init in _PACKAGE.glob("*/__init__.py")}


@functools.cache
def _source_digest(definition: Any) -> str:
    """Of the code behind a function or a class. The package's folders import only those below them."""
    module = inspect.getmodule(definition)
    package, _, rest = getattr(module, "__name__", "").partition(".")
    if package == _PACKAGE.name:
        own = rest.partition(".")[0]
        below = *("comm", "experts") * (own == "layer"), "picks", "numerics", "runtime"
        return "".join(_FOLDERS[folder] for folder in (own, *below))
    file = getattr(module, "__file__", None)
    return _digest([Path(file)]) if file and Path(file).is_file() else ""


def _definitions(value: Any) -> Iterator[Any]:
    """The classes whose methods a kernel can call through a constant."""
    if dataclasses.is_dataclass(value):
        yield from type(value).__mro__
        for field in dataclasses.fields(value):
            yield from _definitions(getattr(value, field.name))
    elif isinstance(value, tuple):
        for item in value:
            yield from _definitions(item)


class _KeyedBySource:
    """Triton knows a constant by its repr alone, and so misses an edit to a method that a kernel calls on it."""

    fn: JITFunction
    signature: dict[str, Any]
    constants: dict[Any, Any]
    attrs: dict[Any, Any]

    def hash(self) -> str:
        function = self.fn.fn
        if function.__module__.partition(".")[0] == _PACKAGE.name:
            # Triton would parse every function that the kernel calls, and the folders' digests cover those.
            key = repr((function.__module__, self.fn.src, self.signature, self.constants, self.attrs))
        else:
            with interpreter.turn:
                key = super().hash()  # type: ignore[misc]
        definitions = (function, *_definitions(tuple(self.constants.values())))
        return hashlib.sha256("".join((key, *sorted(set(map(_source_digest, definitions))))).encode()).hexdigest()

    def make_ir(self, *args: Any, **keywords: Any) -> Any:
        """Only this stage reads the language that the interpreter patches. The later ones may run side by side."""
        if only_from_disk.get():
            raise NotOnDisk
        with interpreter.turn:
            return super().make_ir(*args, **keywords)  # type: ignore[misc]


@atexit.register
def _release_gluon_defaults() -> None:
    """Keeps nanobind from reporting a leak at exit.

    Triton's C++ holds Gluon's classes for ever once a kernel has compiled, and a daemon thread may hold them too. What
    nanobind then finds alive are the default arguments of the builder's methods, so those methods go now.
    """
    for name in list(vars(GluonOpBuilder)):
        if not name.startswith("_"):
            delattr(GluonOpBuilder, name)


@functools.cache
def _source_class(is_gluon: bool) -> type[ASTSource]:
    base = ASTSource
    if is_gluon:
        from triton.experimental.gluon._runtime import GluonASTSource

        base = GluonASTSource
    return type(base.__name__, (_KeyedBySource, base), {})


def compile_kernel(kernel: JITFunction, sm: int, arguments: Mapping[str, Any]) -> CompiledKernel:
    """Compile for `sm`. Arguments that are given are specialized as a launch would; other names are options."""
    signature, constants, hints = {}, {}, {}
    declared = interpreter.declared_types(kernel.fn)
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments.get(parameter.name, ...)
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = declared.get(name) or (value if isinstance(value, str) else mangle_type(value))
        number = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if type(number) is int and number % 16 == 0 and not parameter.do_not_specialize:
            hints[(index,)] = [["tt.divisibility", 16]]
    options = {name: value for name, value in arguments.items() if name not in signature}
    source = _source_class(kernel.is_gluon())(kernel, signature, constants, hints)
    return triton.compile(source, GPUTarget("cuda", sm, 32), options)
