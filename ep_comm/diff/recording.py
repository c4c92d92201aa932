"""Reads a recording one call at a time, and accounts for whatever is missing from it."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import encoding_of
from ep_comm.data.printable import printable
from ep_comm.diff import files, layouts
from ep_comm.diff.contents import Info, StageFile, Tensors, check_stage, outvoted, require
from ep_comm.diff.files import STAGES, Address, Unreadable
from ep_comm.diff.report import Remarks, spans
from ep_comm.diff.take import rows_of
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div

_FURTHEST_BACK = 256
_RECEIVED_BY_ROW = "rows", "values", "topk_ids", "topk_weights", "source"
_EXPERTS_BY_ROW = "partial", "unweighted", "topk_weights"


def _weigh(experts: Tensors, weights: torch.Tensor) -> None:
    experts |= {"unweighted": experts["partial"], "topk_weights": weights}
    experts["partial"] = experts["partial"].float() * weights


@dataclasses.dataclass(eq=False)
class Rank:
    """One rank's stages of one call. A stage whose file is missing is empty."""

    rank: int
    info: Info
    input: Tensors = dataclasses.field(default_factory=dict)
    received: Tensors = dataclasses.field(default_factory=dict)
    experts: Tensors = dataclasses.field(default_factory=dict)
    output: Tensors = dataclasses.field(default_factory=dict)

    def add(self, stage: str, tensors: Tensors, info: Info) -> None:
        before = {"experts": self.received.get("rows"), "output": self.input.get("x")}.get(stage)
        check_stage(stage, tensors, info, None if before is None else len(before))
        if stage == "output" and self.input and "topk_ids" in tensors:
            require(tensors["topk_ids"].shape == self.input["topk_ids"].shape, "topk_ids")
        tensors |= {name: tensors[name].float() for name in ("topk_weights", "global_scale") if name in tensors}
        if stage == "experts" and "topk_weights" in tensors:
            # Every check is of weighted partials. These are what finalize makes of unweighted ones.
            _weigh(tensors, tensors["topk_weights"])
        elif stage == "experts" and info.unweighted:
            require(info.needs_matching and info.layout != "rows", "its layout")
            tensors["unweighted"] = tensors["partial"]
        setattr(self, stage, tensors)
        if stage == "received":
            self.info = info
        elif stage == "output":
            self.info = dataclasses.replace(self.info, unchecked_sums=info.unchecked_sums)

    def learn_weights(self, weights: torch.Tensor) -> None:
        """For a library whose router weights stay with the tokens' owners, which apply them to what comes back."""
        self.received["topk_weights"] = weights
        if "unweighted" in self.experts and "topk_weights" not in self.experts:
            _weigh(self.experts, weights)

    def replace_weights(self, rows: torch.Tensor, weights: torch.Tensor) -> None:
        """`rows` is bool. The owners of those rows' tokens applied these weights, and not the ones that they sent."""
        self.received["topk_weights"] = torch.where(rows[:, None], weights, self.received["topk_weights"])
        if "unweighted" in self.experts:
            self.experts["partial"] = self.experts["unweighted"]
            _weigh(self.experts, torch.where(rows[:, None], weights, self.applied_weights))

    def keep_rows(self, kept: torch.Tensor) -> None:
        for tensors, names in ((self.received, _RECEIVED_BY_ROW), (self.experts, _EXPERTS_BY_ROW)):
            tensors |= {name: rows_of(tensors[name], kept) for name in names if name in tensors}

    @property
    def results(self) -> torch.Tensor:
        """As the experts wrote them."""
        return self.experts.get("unweighted", self.experts["partial"])

    @property
    def dtype(self) -> torch.dtype:
        return self.input["x"].dtype if self.input else self.output["y"].dtype if self.output else torch.bfloat16

    @property
    def encoding(self) -> Encoding:
        """How the experts expect their rows."""
        return encoding_of(self.info.expects, self.dtype)

    @property
    def width(self) -> int:
        return self.received["values"].shape[1] * self.encoding.packing

    @property
    def has_one_pick(self) -> bool:
        """Whether a row stands for one expert of its token, and not for all that this rank serves."""
        return self.info.layout != "rows"

    @property
    def applied_weights(self) -> torch.Tensor:
        """The router weights that the partials should hold. A caller may replace them before finalize applies them."""
        return self.experts.get("topk_weights", self.received["topk_weights"])

    @property
    def global_scale(self) -> torch.Tensor | None:
        return self.received.get("global_scale")

    @functools.cached_property
    def is_decodable(self) -> bool:
        """Whether what arrived has the types that the experts expect, whatever its layout."""
        encoding, scales = self.encoding, self.scale_buffer
        return (
            bool(self.received)
            and encoding_of(self.info.format, self.dtype).row_major == encoding.row_major
            and (self.received["values"].dtype == encoding.value_dtype)
            and (None if scales is None else scales.dtype) == (encoding.scale_dtype if encoding.has_scales else None)
            and (self.global_scale is not None) == encoding.has_global_scale
        )

    @property
    def scale_buffer(self) -> torch.Tensor | None:
        """The memory of the scales, with an element for each, also where four were packed into an int32."""
        scales = self.received.get("scales")
        return scales.flatten().view(torch.uint8) if scales is not None and scales.dtype == torch.int32 else scales

    def places(self, rows: torch.Tensor | None = None) -> layouts.Places:
        """Of the scales of `rows`, by default of all live ones."""
        rows = self.received["rows"] if rows is None else rows
        stored = encoding_of(self.info.format).scale_layout
        slots = max(len(self.info.experts), 1) if self.info.layout == "masked" else 1
        return layouts.Places(
            rows, slots, max(ceil_div(self.info.row_count, slots), 1), self.width, self.encoding, stored
        )

    def scales(self) -> torch.Tensor | None:
        """The live rows' scales, as the experts find them."""
        if (buffer := self.scale_buffer) is None:
            return None
        return layouts.gather(buffer, self.places().in_layout(self.encoding.scale_layout))

    @functools.cached_property
    def decoded(self) -> torch.Tensor:
        """The live rows as the experts expect to read them."""
        return layouts.decode(self.received["values"], self.scales(), self.global_scale, self.encoding)

    def holds(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.isin(ids, torch.tensor(self.info.experts, dtype=ids.dtype))


@dataclasses.dataclass(eq=False)
class Call:
    """One call of one layer by one group, with the ranks that left any file."""

    recording: "Recording"
    step: int
    layer: int
    group: str
    ranks: dict[int, Rank]

    @property
    def info(self) -> Info:
        """For what all ranks share."""
        return next(iter(self.ranks.values())).info

    def has_all(self, stage: str) -> bool:
        return sum(bool(getattr(rank, stage)) for rank in self.ranks.values()) == self.info.size

    def earlier(self) -> Iterator["Call"]:
        """The same group's earlier calls, latest first, read again from their files."""
        recording = self.recording
        steps = (step for step in reversed(recording.steps) if step <= self.step)
        keys = (key for step in steps for key in reversed(recording.calls_in(step)) if key[2] == self.group)
        for key in itertools.islice((key for key in keys if key[:2] < (self.step, self.layer)), _FURTHEST_BACK):
            if call := recording.load(*key, Remarks()):
                yield call


class Recording:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self.name = Path(folder), os.fspath(folder)
        try:
            names = os.listdir(folder)
        except OSError as error:
            raise ArgumentError(f"can't open the recording {self.name}: {error.strerror}") from None
        self._step_folders = {int(match[1]): name for name in names if (match := files.STEP_FOLDER.fullmatch(name))}
        self.steps = sorted(self._step_folders)
        if not self.steps:
            cause = "is not a folder that ep_comm.record wrote"
            if "ranks" in names:
                cause = "holds no step: the filters or the size cap left all out, or the start file never appeared"
            if reasons := self._left_out():
                cause = f"holds no step, and its calls could not be recorded: {printable(next(iter(reasons)))}"
            raise ArgumentError(f"{self.name} {cause}")
        self._listed: tuple[int, dict[tuple[int, int, str], dict[int, dict[str, Path]]]] = -1, {}

    def _left_out(self) -> dict[str, set[int]]:
        reasons: dict[str, set[int]] = {}
        for path in sorted((self.folder / "ranks").glob("*.json")):
            for reason, layers in files.left_out(files.read_status(path)).items():
                reasons.setdefault(reason, set()).update(layers)
        return reasons

    def note_what_was_left_out(self, remarks: Remarks) -> None:
        for reason, layers in self._left_out().items():
            which = f"layer{'s' * (len(layers) > 1)} {spans(sorted(layers))}"
            remarks.note((self.name, reason), f"{self.name}: some calls of {which} were not recorded in full: {reason}")

    def calls_in(self, step: int, remarks: Remarks | None = None) -> list[tuple[int, int, str]]:
        """The (step, layer, group) of each call."""
        if remarks is None and self._listed[0] == step:
            return sorted(self._listed[1])
        calls: dict[tuple[int, int, str], dict[int, dict[str, Path]]] = {}
        for path in sorted((self.folder / self._step_folders[step]).glob("*")) if step in self._step_folders else ():
            if parsed := files.parse_name(step, path.name):
                address, stage = parsed
                calls.setdefault(address[:3], {}).setdefault(address.rank, {})[stage] = path
            elif remarks and not path.name.endswith(files.UNFINISHED):
                remarks.note("stray", f"{path} is not a file of a recording, and was ignored")
        self._listed = step, calls
        return sorted(calls)

    def load(self, step: int, layer: int, group: str, remarks: Remarks) -> Call | None:
        self.calls_in(step)
        listed = self._listed[1][step, layer, group]
        ranks = self._read(listed, remarks)
        if not ranks:
            return None
        call = Call(self, step, layer, group, ranks)
        wanted = ("input", "output") if call.info.ends_only else STAGES
        if call.info.ends_only:
            remarks.note("ends", f"{self.name}: only inputs and outputs were recorded, so compare it with another run")
        for number in range(call.info.size):
            if missing := [stage for stage in wanted if stage not in listed.get(number, {})]:
                self._account_for(Address(step, layer, group, number), missing, call.info.call, remarks)
        return call

    def _read(self, listed: dict[int, dict[str, Path]], remarks: Remarks) -> dict[int, Rank]:
        @contextlib.contextmanager
        def noting_damage(number: int, stage: str) -> Iterator[None]:
            try:
                yield
            except Unreadable as error:
                remarks.damage((self.name, str(error)[:24]), f"{listed[number][stage]} {error}")

        read, ranks = list[StageFile](), dict[int, Rank]()
        for number, paths in sorted(listed.items()):
            for stage in filter(paths.__contains__, STAGES):
                with noting_damage(number, stage):
                    tensors, raw = files.read_stage(paths[stage])
                    read.append(StageFile(number, stage, tensors, Info.parse(raw)))
        contradicted = outvoted(read)
        for number, stage, tensors, info in read:
            with noting_damage(number, stage):
                if fact := contradicted.get((number, stage)):
                    raise Unreadable(f"is damaged: its {fact} contradicts the other files of its call")
                require(number < info.size, "the rank in its name")
                rank = ranks.get(number) or Rank(number, info)
                rank.add(stage, tensors, info)
                ranks[number] = rank
        return ranks

    def _account_for(self, address: Address, missing: list[str], call: int, remarks: Remarks) -> None:
        status = files.read_status(files.status_path(self.folder, address.group, address.rank))
        who, where = (
            f"{self.name}: rank {address.rank} of {address.group}",
            f"step {address.step}, layer {address.layer}",
        )
        key = self.name, address.group, address.rank
        if any(address.layer in layers for layers in files.left_out(status).values()):
            return
        if isinstance(status.get("call"), int) and call >= status["call"] - 8:  # batches in flight stop together
            remarks.note(key, f"{who} stopped recording at {where}: {status.get('stopped')}")
        elif len(missing) == len(STAGES):
            remarks.damage(key, f"{who} is missing at {where}")
        else:
            remarks.damage(key, f"{who} has no {' or '.join(missing)} file at {where}; it may have been stopped there")
