"""Named ranges that torch.profiler and Nsight both show."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_HAS_NVTX = torch.version.cuda is not None
# The public `record_function` costs microseconds even when nothing profiles.
_ProfilerRange = torch._C._profiler._RecordFunctionFast


def named_range(name: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def in_range(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            if _HAS_NVTX:
                torch._C._nvtx.rangePushA(name)
            try:
                if not torch.autograd.profiler._is_profiler_enabled:
                    return function(*args, **keywords)
                with _ProfilerRange(name):
                    return function(*args, **keywords)
            finally:
                if _HAS_NVTX:
                    torch._C._nvtx.rangePop()

        return in_range

    return decorate
