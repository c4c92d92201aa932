"""Runs the body of a pytest test on several ranks."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

from ep_comm.data.config import check_ranks
from ep_comm.data.errors import ArgumentError
from ep_comm.testing._processes import run_ranks

_Arguments = ParamSpec("_Arguments")


def on_ranks(
    ranks: int, *, device: torch.device | str | None = None, timeout_s: float = 600.0
) -> Callable[[Callable[_Arguments, Any]], Callable[_Arguments, None]]:
    """Decorate a test so that its body runs in `ranks` processes that have a default process group.

    Its parameters and fixtures are made once, in pytest's process, and must be picklable. It fails with the
    tracebacks of the ranks that failed, and is skipped if a rank calls `pytest.skip`.
    """
    check_ranks(ranks)

    def decorate(test: Callable[_Arguments, Any]) -> Callable[_Arguments, None]:
        if "<locals>" in test.__qualname__:
            raise ArgumentError(f"the ranks must import {test.__name__}, so it can't be defined inside a function")

        @functools.wraps(test)
        def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
            job = test.__module__, test.__qualname__, args, kwargs
            skips = run_ranks(_run_body, ranks, *job, device=device, timeout_s=timeout_s)
            if reasons := [reason for reason in skips if reason is not None]:
                sys.modules["pytest"].skip(reasons[0])

        run.body_on_ranks = test  # type: ignore[attr-defined]
        return run

    return decorate


def _run_body(module: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Returns the reason for a skip."""
    test = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    try:
        test.body_on_ranks(*args, **kwargs)
    except BaseException as error:
        if "pytest" in sys.modules and isinstance(error, sys.modules["pytest"].skip.Exception):
            return str(error)
        raise
    return None
