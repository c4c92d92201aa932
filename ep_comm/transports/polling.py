"""A host's wait that Ctrl-C can end, which the blocking calls of CUDA and gloo can't."""

import time
from collections.abc import Callable


def poll(is_done: Callable[[], bool], timeout_s: float, spin_s: float) -> bool:
    """Whether `is_done` came true in time. After `spin_s` it sleeps between looks, for a share of the time so far."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited > timeout_s:
            return False
        if waited >= spin_s:
            time.sleep(min(waited / 8, 0.005))
    return True
