"""vLLM shows only the loggers under its own name."""

import functools
import logging


def log(level: int, message: str) -> None:
    logging.getLogger("vllm.ep_comm").log(level, message)


@functools.cache
def log_once(level: int, message: str) -> None:
    """For lines that every layer, or every step, asks for."""
    log(level, message)


class _ToVllm(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        theirs = logging.getLogger("vllm.ep_comm")
        if theirs.isEnabledFor(record.levelno):
            theirs.handle(record)


def show_library_log() -> None:
    """Send the `ep_comm` logger, on which `connect` states its choice, to vLLM's, unless the user gave it a level."""
    ours = logging.getLogger("ep_comm")
    if ours.level == logging.NOTSET:
        ours.setLevel(logging.INFO)
        ours.addHandler(_ToVllm())
        ours.propagate = False
