"""Names the cause of a failed case, by recording it and asking `ep-comm diff`'s own diagnosis."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ep_comm.cli.launching import World
from ep_comm.cli.verify.layer import Layer
from ep_comm.data.printable import printable
from ep_comm.diff.diagnosis import diagnose
from ep_comm.diff.recorder import record
from ep_comm.experts import Experts


def diagnose_again(
    world: World, layer: Layer, experts: Experts, run_case: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Run a failed case once more, and return its diagnosis on every process. Collective."""
    with tempfile.TemporaryDirectory(prefix="ep-comm-") as name:
        folder = Path(name)
        with record(folder, expects=experts, max_bytes=None):
            again = run_case()
        if again["ok"]:
            return {"first": None, "text": "The case passed when it was run again, so the fault comes and goes."}
        _collect(world, folder)
        return world.from_first(lambda: _diagnose(folder, layer))


def _collect(world: World, folder: Path) -> None:
    """Copy every process's files into the first one's folder. They may have no file system in common."""
    if world.processes == 1:
        return
    own = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    everyones: list[Any] = [{} for _ in range(world.processes)]
    dist.gather_object(own, everyones if world.process == 0 else None)
    for files in everyones[1:]:
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)


def _diagnose(folder: Path, layer: Layer) -> dict[str, Any]:
    as_stored = layer.model is not None and layer.weight_format == "none"
    diagnosis = diagnose(folder, model=layer.model if as_stored else layer.load(range(layer.shape.num_experts)))
    lines = [printable(f"{label}: {text}") for label, text in diagnosis.headline() if label != "Checked"]
    text = "\n".join(lines) if diagnosis.findings else "The diagnosis finds no cause."
    return {"first": diagnosis.to_json()["first"], "text": text}
