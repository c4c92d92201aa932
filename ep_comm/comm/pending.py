"""What the async calls return."""

import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


class Pending(Generic[_Result]):
    """The second half of `prepare_async` or `finalize_async`."""

    def __init__(self, finish: Callable[[], _Result], lock: Any = None, early: _Result | None = None) -> None:
        self._finish: Callable[[], _Result] | None = finish
        self._lock = lock or contextlib.nullcontext()
        self.early = early
        """The very masked batch that `wait` will return, not filled yet."""

    def wait(self) -> _Result:
        """The result. On a GPU this enqueues the wait on the current stream; later calls return the same object."""
        with self._lock:
            if self._finish is not None:
                self._result = self._finish()
                self._finish = None
        return self._result
