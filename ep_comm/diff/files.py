"""Where a recording keeps its files, and how one is written and read. docs/diff.md has the contract."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from ep_comm.diff import writing

VERSION = 3
"""The newest. A file claims the oldest version whose readers understand it."""
STAGES = ("input", "received", "experts", "output")
UNFINISHED = ".unfinished"
STEP_FOLDER = re.compile(r"step([0-9]+)")
_STAGE_FILE = re.compile(rf"layer([0-9]+)\.([\w-]+)\.rank([0-9]+)\.({'|'.join(STAGES)})\.safetensors", re.ASCII)


class Unreadable(Exception):
    """A file can't be used. The message completes the sentence "This file ..."."""


class Address(NamedTuple):
    """One rank's part in one call of one layer."""

    step: int
    layer: int
    group: str
    rank: int

    def path(self, folder: Path, stage: str) -> Path:
        return folder / f"step{self.step:06}" / f"layer{self.layer:03}.{self.group}.rank{self.rank}.{stage}.safetensors"


def parse_name(step: int, name: str) -> tuple[Address, str] | None:
    match = _STAGE_FILE.fullmatch(name)
    return (Address(step, int(match[1]), match[2], int(match[3])), match[4]) if match else None


def job_rank(group: str, rank: int) -> int | None:
    """In torch's default group, if the name of `group` tells."""
    if run := re.fullmatch(r"ranks([0-9]{1,9})-[0-9]+", group):
        return int(run[1]) + rank
    members = re.findall("[0-9]+", group) if re.fullmatch(r"ranks[0-9]{1,9}(_[0-9]{1,9})*", group) else []
    return int(members[rank]) if rank < len(members) else None


def status_path(folder: Path, group: str, rank: int) -> Path:
    return folder / "ranks" / f"{group}.rank{rank}.json"


def make_folders_of(path: Path) -> None:
    """A recording holds users' activations, so the folders that it makes are its owner's alone."""
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    make_folders_of(path)
    writing.replace(path, content, writing.OWNER_ONLY, path.with_name(path.name + UNFINISHED))


def encode_status(**status: Any) -> bytes:
    return json.dumps({"ep_comm_recording": 1} | status).encode()


def read_status(path: Path) -> dict[str, Any]:
    """What a rank said about its recording as a whole. No check depends on it, so a damaged one says nothing."""
    try:
        status = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return status if isinstance(status, dict) else {}


def left_out(status: dict[str, Any]) -> dict[str, list[int]]:
    """By reason: the layers of which a rank couldn't record some calls in full."""
    reasons = status.get("left_out")
    listed = reasons.items() if isinstance(reasons, dict) else ()
    return {why: layers for why, layers in listed if isinstance(layers, list) and all(type(n) is int for n in layers)}


def encode_stage(tensors: dict[str, torch.Tensor], info: dict[str, Any]) -> bytes:
    copies = [expert for experts in info.get("placement", ()) for expert in experts]
    version = 2 if info.get("layout", "rows") != "rows" or len(set(copies)) < len(copies) else 1
    version = 3 if info.get("needs_matching") or info.get("by_pick") else version
    return safetensors.torch.save(tensors, {"ep_comm_recording": str(version), "info": json.dumps(info)})


def read_stage(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("ep_comm_recording", "")
            if not version.isdecimal():
                raise Unreadable("was not written by ep_comm.record")
            if int(version) > VERSION:
                raise Unreadable(
                    f"has format version {version}, but this ep_comm reads up to version {VERSION}; upgrade ep_comm"
                )
            return {name: file.get_tensor(name) for name in file.keys()}, json.loads(metadata["info"])
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, RecursionError) as error:
        raise Unreadable(f"is truncated or damaged ({error})") from None
