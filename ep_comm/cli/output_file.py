"""The files that commands write. None takes the place of another unasked."""

import dataclasses
import os
import secrets
from pathlib import Path
from typing import Annotated

import typer

from ep_comm.data.errors import ArgumentError
from ep_comm.diff import writing

ForceOption = Annotated[bool, typer.Option("--force", help="Replace the file to be written, if it exists.")]


@dataclasses.dataclass(frozen=True)
class OutputFile:
    path: Path
    force: bool
    mode: int

    def check(self) -> None:
        """Call it before the work, too, so that none is wasted."""
        if os.path.isdir(self.path):
            raise ArgumentError(f"can't write {self.path}: it is a folder")
        if not os.path.isdir(self.path.parent):
            raise ArgumentError(f"can't write {self.path}: there is no folder {self.path.parent}")
        if os.path.isfile(self.path) and self.path.stat().st_size and not self.force:
            raise ArgumentError(f"{self.path} exists; name another file, or replace it with --force")

    def write(self, content: bytes) -> None:
        self.check()
        try:
            if self.path.exists() and not self.path.is_file():  # a pipe or a device
                self.path.write_bytes(content)
            else:
                target = Path(os.path.realpath(self.path))
                writing.replace(target, content, self.mode, target.with_name(f".ep-comm-{secrets.token_hex(8)}"))
        except OSError as error:
            raise ArgumentError(f"can't write {self.path}: {error.strerror}") from None
