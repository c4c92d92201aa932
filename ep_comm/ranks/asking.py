"""Calls to a key-value store that end in bounded time, even if its host has been stopped."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ep_comm.data.errors import FaultError

_Result = TypeVar("_Result")
NOTE_TIMEOUT_S = 2.0
_LOOK_EVERY_S = 0.1


def within(seconds: float, call: Callable[[], _Result], is_hopeless: Callable[[], bool] = bool) -> _Result:
    """A store whose host has been stopped never answers, so a thread asks it, and may be left behind."""
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcome.put((call(), None))
        except BaseException as error:
            outcome.put((None, error))

    threading.Thread(target=work, daemon=True).start()
    deadline = time.monotonic() + seconds
    while True:
        try:
            result, error = outcome.get(timeout=min(seconds, _LOOK_EVERY_S))
            break
        except queue.Empty:
            if time.monotonic() >= deadline or is_hopeless():
                raise RuntimeError(f"no answer within {seconds:g} s") from None
    if error is not None:
        raise error
    return result


def ask(seconds: float, call: Callable[[], _Result]) -> _Result:
    try:
        return within(seconds, call)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise FaultError(f"the store through which the ranks meet has died or stalled: {cause}") from error


def tell(call: Callable[[], _Result]) -> _Result | None:
    """For what may be lost: the store may have died with a rank, which is no error."""
    with contextlib.suppress(RuntimeError):
        return within(NOTE_TIMEOUT_S, call)
    return None
