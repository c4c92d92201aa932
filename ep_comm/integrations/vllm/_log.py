"""Log lines that appear once per process, although every layer asks for them."""

import functools
import logging


@functools.cache
def log_once(level: int, message: str) -> None:
    # vLLM shows only the loggers under its own name.
    logging.getLogger("vllm.ep_comm").log(level, message)
