"""Everything that one rank of one group writes into one folder."""

import contextlib
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ep_comm.data.errors import ArgumentError
from ep_comm.data.placement import fingerprint
from ep_comm.data.printable import printable
from ep_comm.diff import files
from ep_comm.diff.numbering import Numbering
from ep_comm.diff.settings import Settings
from ep_comm.diff.writing import OWNER_ONLY, write_new

_TAKEN = "it already holds a recording of rank {}; choose a new folder"
_MOST_REASONS = 32


class Place(NamedTuple):
    """A rank among those that exchange tokens."""

    group: str
    rank: int
    size: int
    store: dist.Store
    starts_with: str | None = None
    """Groups that name the same here, and share the store, see a start file at the same step."""


def warn(message: str) -> None:
    warnings.warn(f"ep_comm.record: {printable(message)}", RuntimeWarning, stacklevel=2)


def name_of_members(members: tuple[int, ...]) -> str:
    if len(members) <= 4:
        return "ranks" + "_".join(map(str, members))
    if members == tuple(range(members[0], members[-1] + 1)):
        return f"ranks{members[0]}-{members[-1]}"
    return f"ranks{members[0]}_{members[1]}_etc{fingerprint(members) % 16**8:08x}"


def group_name(group: dist.ProcessGroup) -> str:
    """Named after its members, so that a reconnect goes on where the last communicator stopped."""
    try:
        return name_of_members(tuple(dist.get_process_group_ranks(group)))
    except (KeyError, ValueError):  # a group that was built outside torch.distributed's registry
        return f"group{group.size()}"


def _refusal(folder: Path, reason: object) -> ArgumentError:
    return ArgumentError(f"can't record into {folder}: {reason}")


def check_folder(folder: Path) -> None:
    """Refuse what can be known before a communicator has shown its group, which is usually the default one."""
    group, rank = (group_name(dist.group.WORLD), dist.get_rank()) if dist.group.WORLD else ("local0", 0)
    status = files.status_path(folder, group, rank)
    try:
        files.make_folders_of(status)
    except OSError as error:
        raise _refusal(folder, error) from None
    if status.exists():
        raise _refusal(folder, _TAKEN.format(rank))


class Stream:
    def __init__(self, settings: Settings, place: Place) -> None:
        self.settings, self.place = settings, place
        self.numbering = Numbering(settings, place.store, place.starts_with or place.group)
        self.stopped = False
        self._bytes = 0
        self._said: set[str] = set()
        self._status: dict[str, Any] = {"size": place.size}
        self._status_path = files.status_path(settings.folder, place.group, place.rank)

    def claim(self) -> None:
        """Files of two runs in one folder would look like faults."""
        self.stopped = True
        try:
            files.make_folders_of(self._status_path)
            write_new(self._status_path, files.encode_status(**self._status), OWNER_ONLY)
        except OSError as error:
            taken = isinstance(error, FileExistsError) and self._status_path.exists()
            raise _refusal(self.settings.folder, _TAKEN.format(self.place.rank) if taken else error) from None
        self.stopped = False

    def write(self, address: files.Address, stage: str, tensors: dict[str, torch.Tensor], info: dict[str, Any]) -> None:
        if self.stopped:
            return
        content, cap = files.encode_stage(tensors, info), self.settings.max_bytes
        self._bytes += len(content)
        if cap is not None and self._bytes > cap:
            return self._stop(info["call"], address, f"it reached the size cap of {cap:,} bytes")
        try:
            files.write_atomically(address.path(self.settings.folder, stage), content)
        except OSError as error:
            self._stop(info["call"], address, f"writing failed ({error})")

    def say(self, message: str) -> None:
        """Once, though every layer and step may ask."""
        if message not in self._said and len(self._said) < _MOST_REASONS:
            self._said.add(message)
            warn(message)

    def leave_out(self, reason: str, layer: int | None = None) -> None:
        """With a `layer`, a call that was to be recorded has lost files, and the recording must tell why."""
        self.say(f"some calls are not recorded in full: {reason}")
        if layer is None or self.stopped:
            return
        reasons = self._status.setdefault("left_out", {})
        layers = reasons.setdefault(reason if reason in reasons or len(reasons) < _MOST_REASONS else "see the log", [])
        if layer not in layers:
            layers.append(layer)
            self._write_status()

    def end(self, reason: str) -> None:
        if not self.stopped:
            self.stopped = True
            warn(f"rank {self.place.rank} stopped recording: {reason}")
            self._status |= {"stopped": reason, "call": self.numbering.calls}
            self._write_status()

    def _stop(self, call: int, address: files.Address, reason: str) -> None:
        self.stopped = True
        warn(f"rank {self.place.rank} stopped recording at step {address.step}, layer {address.layer}: {reason}")
        self._status |= {"stopped": reason, "call": call}
        self._write_status()

    def _write_status(self) -> None:
        with contextlib.suppress(OSError):
            files.write_atomically(self._status_path, files.encode_status(**self._status))
