"""Counts each layer's picks in a recording. It reads only the input stage, which every recording has."""

import collections
import dataclasses

from ep_comm.data.errors import ArgumentError
from ep_comm.data.model.model_config import MOST_EXPERTS
from ep_comm.diff import files
from ep_comm.diff.recording import Info, Rank, Recording


@dataclasses.dataclass
class RecordedLayer:
    picks: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    """By expert, over all steps, groups and ranks."""
    latest: dict[str, dict[int, Info]] = dataclasses.field(default_factory=dict)
    """By group and rank, from the last step."""
    num_experts: int = 0

    @property
    def load(self) -> list[int]:
        return [self.picks[expert] for expert in range(self.num_experts)]

    def count_experts(self, number: int, given: int | None) -> None:
        """A rank that left no file may hold experts that no recorded token picked, and they need a place too."""
        infos = [info for group in self.latest.values() for info in group.values()]
        stated = max(info.num_experts or 0 for info in infos)
        seen = 1 + max([0, *self.picks, *(expert for info in infos for expert in _held(info))])
        if given is not None and (given < seen or stated not in (0, given)):
            raise ArgumentError(f"--experts is {given}, but layer {number} of the recording has {max(seen, stated)}")
        if not (given or stated or all(map(_table, self.latest.values()))):
            raise ArgumentError(
                f"the recording of layer {number} lacks a rank, and doesn't say how many experts there are; "
                "give their number with --experts"
            )
        self.num_experts = given or max(seen, stated)

    def placement(self, ranks: int) -> list[list[int]] | None:
        """The table at the last step, if a group of `ranks` ranks served all the picks."""
        for table in map(_table, self.latest.values()):
            if table and len(table) == ranks and set(self.picks) <= {expert for row in table for expert in row}:
                return table
        return None


def _held(info: Info) -> list[int]:
    return [expert for row in (info.experts, *(info.placement or ())) for expert in row]


def _table(group: dict[int, Info]) -> list[list[int]] | None:
    """As the latest call has it, or else from each rank's own experts, if no rank is missing."""
    last = max(group.values(), key=lambda info: info.call)
    if last.placement:
        return last.placement
    return [group[rank].experts for rank in sorted(group)] if sorted(group) == list(range(last.size)) else None


def read_layers(folder: str, experts: int | None) -> tuple[dict[int, RecordedLayer], list[str]]:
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
            count, held = rank.info.num_experts or MOST_EXPERTS, _held(rank.info)
            if count > MOST_EXPERTS or not all(
                0 <= expert < count for expert in (*ids[ids != -1].unique().tolist(), *held)
            ):
                raise files.Unreadable("holds an id that is no expert's")
        except files.Unreadable as error:
            notes.append(f"{path} {error}, and was left out")
            continue
        layer = layers[address.layer]
        layer.picks += collections.Counter(dict(enumerate(ids[ids >= 0].bincount().tolist())))
        layer.latest.setdefault(address.group, {})[address.rank] = rank.info
    if not layers:
        raise ArgumentError(f"{folder} holds no readable input of a layer" + "".join(f"; {n}" for n in notes[:1]))
    for number, layer in layers.items():
        layer.count_experts(number, experts)
    groups = [(name, group) for layer in layers.values() for name, group in layer.latest.items()]
    for name in sorted({name for name, group in groups if len(group) < next(iter(group.values())).size}):
        notes.append(f"some ranks of {name} left no input, so their tokens are not counted")
    if any(info.layer_from == "none" for _, group in groups for info in group.values()):
        notes.append("the recording doesn't tell its layers apart; give each layer's calls its number as their tag")
    return dict(sorted(layers.items())), notes
