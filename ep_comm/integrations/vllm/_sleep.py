"""vLLM's sleep mode frees only its own pools. This frees the communicators' memory with them.

`sleep` and `wake` are collective, and so are vLLM's. Its DP engines agree on a pause before any worker sleeps, and
they meet again once each is fully awake. But an engine may only have paused, or have been given another level.
"""

import gc
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from vllm.v1.executor.abstract import SLEEP_TAGS

from ep_comm.comm.communicator import Communicator
from ep_comm.data.errors import Error
from ep_comm.integrations.vllm._connected import every_communicator
from ep_comm.integrations.vllm._log import log
from ep_comm.integrations.vllm._rebind import wrap


class Sleep:
    def __init__(self, worker: Any, unwatched: Callable[[], AbstractContextManager[object]]) -> None:
        self._unwatched, self._tags, self._asleep = unwatched, set[str](), list[Communicator]()
        if hasattr(worker, "sleep"):
            wrap(worker, "sleep", self._sleep)
            wrap(worker, "wake_up", self._wake_up)

    def _free(self) -> None:
        gc.collect()  # or the ranks could differ in which abandoned buffers they still have
        for comm in every_communicator():
            try:
                comm.sleep()
            except Error as error:
                if not comm.link.is_alive:
                    raise
                # All ranks that came have the same verdict, so none is asleep while another is awake.
                return log(logging.WARNING, f"ep_comm keeps its memory through this sleep: {error}")
            self._asleep.append(comm)
        if self._asleep:
            log(logging.INFO, "ep_comm has freed its buffers")

    def _sleep(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._asleep:
            with self._unwatched():
                self._free()
        result = original(*args, **kwargs)
        self._tags = set(SLEEP_TAGS)
        return result

    def _wake_up(self, original: Any, tags: list[str] | None = None) -> Any:
        """No step runs before the last tag is awake, and until then a trainer may need the memory."""
        # Otherwise this call repeats one in which only our part failed.
        is_vllms_turn = self._tags or not self._asleep
        result = original(tags) if is_vllms_turn else None
        self._tags = self._tags - set(tags) if tags else set()
        if not self._tags:
            self.wake()
        return result

    def wake(self) -> None:
        """Also before a step, in case vLLM's own sleep failed: a replay would touch memory that isn't there."""
        if self._asleep:
            with self._unwatched():
                for comm in self._asleep:
                    if not comm.link.is_closed:
                        comm.wake()
            self._asleep = []
            log(logging.INFO, "ep_comm has restored its buffers")
