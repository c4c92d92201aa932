"""Refuses sizes that can't fit, which the system would answer by killing a process."""

import os
import resource
from pathlib import Path

from rich.filesize import decimal

from ep_comm.data.errors import ArgumentError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_fits(needed: int, what: str) -> None:
    """`needed` is a lower bound for one process, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if _CONTAINER_LIMIT.is_file() and (text := _CONTAINER_LIMIT.read_text().strip()).isdecimal():
        limits.append(int(text))
    if needed > (room := min(limit for limit in limits if limit > 0)):
        raise ArgumentError(f"{what} would take {decimal(needed)} or more, but a process here can have {decimal(room)}")
