"""Counts each layer's picks in a recording. It reads only the input stage, which every recording has."""

import collections
import dataclasses

from ep_comm.data.errors import ArgumentError
from ep_comm.diff import files
from ep_comm.diff.recording import Info, Rank, Recording
from ep_comm.layer.local_routing import MOST_EXPERTS


@dataclasses.dataclass
class RecordedLayer:
    picks: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    """By expert, over all steps, groups and ranks."""
    latest: dict[str, dict[int, Info]] = dataclasses.field(default_factory=dict)
    """By group and rank, from the last step."""

    @property
    def load(self) -> list[int]:
        held = [expert for group in self.latest.values() for info in group.values() for expert in info.experts]
        return [self.picks[expert] for expert in range(1 + max([0, *held, *self.picks]))]

    def placement(self, ranks: int) -> list[list[int]] | None:
        """The table at the last step, if a group of `ranks` ranks served all the picks."""
        for group in self.latest.values():
            if sorted(group) == list(range(ranks)) and group[0].size == ranks:
                table = [group[rank].experts for rank in range(ranks)]
                if set(self.picks) <= {expert for row in table for expert in row}:
                    return table
        return None


def read_layers(folder: str) -> tuple[dict[int, RecordedLayer], list[str]]:
    """The layers by number, and what the counts leave out."""
    recording, layers, notes = Recording(folder), collections.defaultdict[int, RecordedLayer](RecordedLayer), []
    inputs = [
        (parsed[0], path)
        for path in recording.folder.glob("step*/*.input.safetensors")
        if (step := files.STEP_FOLDER.fullmatch(path.parent.name))
        and (parsed := files.parse_name(int(step[1]), path.name))
    ]
    for address, path in sorted(inputs):
        try:
            tensors, raw = files.read_stage(path)
            rank = Rank(address.rank, Info.parse(raw))
            rank.add("input", tensors, rank.info)
            ids = rank.input["topk_ids"].flatten()
            if not all(-1 <= expert < MOST_EXPERTS for expert in (*ids.unique().tolist(), *rank.info.experts)):
                raise files.Unreadable("holds an id that is no expert's")
        except files.Unreadable as error:
            notes.append(f"{path} {error}, and was left out")
            continue
        layer = layers[address.layer]
        layer.picks += collections.Counter(dict(enumerate(ids[ids >= 0].bincount().tolist())))
        layer.latest.setdefault(address.group, {})[address.rank] = rank.info
    if not layers:
        raise ArgumentError(f"{folder} holds no readable input of a layer" + "".join(f"; {n}" for n in notes[:1]))
    groups = [(name, group) for layer in layers.values() for name, group in layer.latest.items()]
    for name in sorted({name for name, group in groups if len(group) < next(iter(group.values())).size}):
        notes.append(f"some ranks of {name} left no input, so their tokens are not counted")
    if any(info.layer_from == "none" for _, group in groups for info in group.values()):
        notes.append("the recording doesn't tell its layers apart; give each layer's calls its number as their tag")
    return dict(sorted(layers.items())), notes
