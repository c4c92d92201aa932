"""vLLM has no registry for what the plugin changes, so its names are rebound."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Route calls through `around(original, ...)`. A plugin may be loaded twice, so this replaces its own wrapper."""
    current = getattr(owner, name)
    original = getattr(current, "without_ep_comm", current)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper.without_ep_comm = original  # type: ignore[attr-defined]
    setattr(owner, name, staticmethod(wrapper) if _is_static(owner, name) else wrapper)


def _is_static(owner: Any, name: str) -> bool:
    return isinstance(vars(owner).get(name), staticmethod)
