"""Writes files that are never seen in part, and never with wider rights than they end with."""

import os
from pathlib import Path

OWNER_ONLY, ANYONE = 0o600, 0o666
"""Before the umask."""


def write_new(path: Path, content: bytes, mode: int) -> None:
    """Raises FileExistsError if anything is at `path`, a link included."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)


def replace(path: Path, content: bytes, mode: int, unfinished: Path) -> None:
    """Write `unfinished`, and rename it. If this fails, what was at `path` is still there."""
    try:
        write_new(unfinished, content, mode)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
