"""One call of another library on one rank, told stage by stage by whatever wraps that library."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.diff import layouts
from ep_comm.diff.foreign import formats, writes
from ep_comm.diff.recorder import active_recorders, is_muted
from ep_comm.diff.stream import Place, Stream, group_name, warn
from ep_comm.diff.take import Keeper, Kept, Picked, Write, find_live
from ep_comm.protocol.step import Tag
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS

_HIDDEN_PICKS = "the server's kernel routes by itself, so its picks can't be seen"


@dataclasses.dataclass(frozen=True)
class Site:
    """A layer on a rank."""

    place: Place
    transport: str
    tag: Tag = None
    caller: Hashable = None
    expects: str | None = None
    """What the user says that the experts read. It overrules what the library says."""
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """More for the files' metadata."""
    shard: tuple[int, int] = (0, 1)
    """This rank among all that compute a part of a token's result."""
    moves_unseen: bool = False
    """The experts' kernel moves the tokens itself."""


@dataclasses.dataclass(frozen=True)
class Arrival:
    """What the experts get: a row for each token, or with `counts` a row for each pick."""

    values: torch.Tensor
    """[rows, width], or [slots, rows, width]."""
    scales: torch.Tensor | None
    promised: str | None
    """The format that the experts count on. None if it is none of ep_comm's."""
    ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    has_local_ids: bool = False
    live_count: torch.Tensor | None = None
    """Later rows may hold any ids."""
    counts: torch.Tensor | None = None
    alignment: int = 1
    """Each slot's rows start at a multiple of this, if `values` is one matrix."""
    global_scale: torch.Tensor | None = None


def counts_from_ends(ends: torch.Tensor, alignment: int) -> torch.Tensor:
    """DeepEP V2 gives each slot's aligned start plus its count."""
    return ends - torch.nn.functional.pad(_round_up(ends, alignment), (1, -1))


def _round_up(counts: torch.Tensor, alignment: int) -> torch.Tensor:
    return (counts + (alignment - 1)) // alignment * alignment


def place_in(group: dist.ProcessGroup | None) -> Place:
    """For an object that a program has wrapped itself. Its files stay apart from those of the group's communicators."""
    if (group := group or (dist.group.WORLD if dist.is_initialized() else None)) is None:
        return Place("wrapped", 0, 1, dist.HashStore())
    return Place(f"wrapped-{group_name(group)}", group.rank(), group.size(), group.get_group_store())


def is_watched() -> bool:
    """False also inside another wrapper, since one of a library's methods may be written in terms of another."""
    return not torch.compiler.is_compiling() and not is_muted() and bool(active_recorders())


class ForeignCall:
    """Every method but `guarded` may raise on what it doesn't understand, so call them inside that.

    A call that nobody wants copies nothing, but still says what couldn't be recorded. So a server's warm-up tells.
    """

    def __init__(self) -> None:
        self._streams: list[Stream] = []
        self._keepers: list[Keeper] = []
        self._is_over = self._has_ends_only = False
        self._rows: torch.Tensor | None = None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Trouble with the recording never interrupts a step."""
        try:
            yield
        except Exception as error:
            self.leave_out(f"they could not be read ({error!r})")

    @property
    def is_wanted(self) -> bool:
        return bool(self._keepers)

    def begin(self, site: Site, device: torch.device) -> None:
        self._site = site
        for recorder in active_recorders():
            self._streams.append(stream := recorder.stream(site.place))
            if (keeper := recorder.begin(stream, device, site.tag, site.caller)) is not None:
                self._keepers.append(keeper)

    def leave_out(self, reason: str) -> None:
        if self._is_over:
            return
        if not self._streams:
            warn(f"some calls are not recorded: {reason}")
        for stream in self._streams:
            stream.leave_out(reason)
        for keeper in self._keepers:
            keeper.leave_out(reason)
        self._is_over, self._keepers = True, []

    def sent(
        self,
        x: torch.Tensor,
        ids: torch.Tensor | None,
        weights: torch.Tensor | None,
        num_experts: int,
        experts: Sequence[int] | torch.Tensor | None,
        *,
        scales: torch.Tensor | None = None,
        padding: torch.Tensor | None = None,
        on_input: bool = False,
    ) -> None:
        """With no `ids`, the kernel routes by itself. `weights` may come later, with the results.

        `experts` lists the rank's own, or maps every id to a slot or -1. None stands for an equal share, in order.
        """
        site, format = self._site, formats.as_delivered(formats.inferred(x, scales), x, scales)
        if format is None or x.dim() != 2:
            return self.leave_out(f"{site.transport} gets its tokens in a format that ep_comm doesn't know")
        facts = {"transport": site.transport, "own_quantizer": False, "combine_format": "none", **site.facts}
        if ids is None:
            num_experts, experts = 1, [0]
            facts |= {"hides_picks": True, "unlike_model": _HIDDEN_PICKS}
            facts |= {"tp_rank": site.shard[0], "tp_size": site.shard[1]}
        elif experts is None:
            share = num_experts // site.place.size
            experts = range(site.place.rank * share, (site.place.rank + 1) * share)
        if reason := facts.get("unlike_model"):
            self._say(f"`ep-comm diff --model` won't check the experts: {reason}")
        expert_map = experts if isinstance(experts, torch.Tensor) else None
        facts |= {"num_experts": int(num_experts), "experts": [] if expert_map is not None else list(experts)}
        self._tokens, self._top_k = len(x), 1 if ids is None else ids.shape[1]
        write = functools.partial(writes.hold_input, facts, format, on_input)
        self._keep(write, x=x, scales=scales, ids=ids, weights=weights, padding=padding, expert_map=expert_map)

    def arrived(self, arrival: Arrival | None) -> None:
        """None if the batch is of an unknown kind."""
        if self._is_over:
            return
        if self._site.moves_unseen:
            return self._keep_ends("the experts' kernel moves the tokens itself")
        if arrival is None or (arrival.values.dim() != 2 and (arrival.values.dim() != 3 or arrival.counts is None)):
            return self._keep_ends(f"ep_comm can't read the batches of {self._site.transport}")
        values, scales = arrival.values, arrival.scales
        named = self._site.expects or self._expected()
        format = formats.as_delivered(named or arrival.promised, values, scales)
        if named and (values.dtype in PLAIN_ELEMENTS or formats.names_its_memory(named)):
            format = named
            scales = scales if scales is None else layouts.memory_of(scales).flatten()
        if format is None:
            return self._keep_ends(f"the rows of {self._site.transport} are in a format that ep_comm doesn't know")
        facts: dict[str, Any] = {"format": format}
        if format == "none" and arrival.promised not in (None, "none"):
            facts["intermediate_format"] = arrival.promised
        whole = {"scales": scales, "global_scale": arrival.global_scale}
        if arrival.counts is None:
            picks = {"ids": arrival.ids, "weights": arrival.weights, "live_count": arrival.live_count}
            self._keep(functools.partial(writes.rows, facts, arrival.has_local_ids), values=values, **picks, **whole)
        elif self.is_wanted:
            self._keep_groups(arrival, arrival.counts, facts, whole)

    def _expected(self) -> str | None:
        for stream in self._streams:
            layer = stream.numbering.layer_of(self._site.tag, self._site.caller)
            if isinstance(expected := stream.settings.expected_at(-1 if layer is None else layer), str):
                return expected
        return None

    def _keep_groups(
        self, arrival: Arrival, counts: torch.Tensor, facts: dict[str, Any], whole: Mapping[str, Kept]
    ) -> None:
        """These batches have room for the worst case, so the device picks out the live rows."""
        values, is_masked = arrival.values, arrival.values.dim() == 3
        if is_masked:
            counts = counts[: len(values)].long()
            starts = torch.arange(len(values), device=counts.device) * values.shape[1]
        else:
            counts = counts.long()
            starts = (room := _round_up(counts, arrival.alignment)).cumsum(0) - room
        every = torch.arange(values.shape[:-1].numel(), device=counts.device)
        live = every < (starts + counts)[torch.searchsorted(starts, every, right=True) - 1]
        # The ranks of a server replay graphs of the same size.
        most = self._site.place.size * max(self._tokens, 1) * min(self._top_k, len(counts))
        rows, count = find_live(live, most, self._keepers[0].is_captured)
        self._rows, facts["layout"] = rows, "masked" if is_masked else "sorted"
        self._keep(
            functools.partial(writes.groups, facts, tuple(values.shape[:-1])),
            values=Picked(values.flatten(0, -2), rows),
            weights=None if arrival.weights is None else Picked(arrival.weights, rows),
            **{"rows": rows, "count": count, "starts": starts, "counts": counts, **whole},
        )

    def _keep_ends(self, reason: str) -> None:
        self._has_ends_only = True
        self._say(f"{reason}, so only inputs and outputs are recorded")
        self._keep(writes.ends_only)

    def computed(
        self, results: torch.Tensor, is_weighted: bool, picks: tuple[torch.Tensor, torch.Tensor] | None = None
    ) -> None:
        """`results` is shaped as the batch. For one with a row for each token, it may be [rows, top_k, hidden].

        `picks` are the ids and weights of this rank's own tokens, if the weights weren't sent.
        """
        if not self.is_wanted:
            return
        live = results if self._rows is None else Picked(results.flatten(0, -2), self._rows)
        kept, (ids, weights) = None if self._has_ends_only else live, picks or (None, None)
        self._keep(functools.partial(writes.experts, is_weighted), results=kept, own_ids=ids, own_weights=weights)
        self._rows = None

    def returned(self, y: torch.Tensor, unchecked_sums: str | None = None) -> None:
        """`unchecked_sums` says why `y` needn't be the sum of the results."""
        if unchecked_sums:
            self._say(f"`ep-comm diff` won't check the outputs' sums: {unchecked_sums}")
        self._keep(functools.partial(writes.output, unchecked_sums), y=y)

    def returned_unsummed(self, results: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> None:
        """In place of `computed` and `returned`. `places` has the row of `results` for each pick, or -1."""
        self._say("`ep-comm diff` won't check the outputs' sums: the server fuses them into a later kernel")
        self._keep(writes.unsummed, results=results, places=places, weights=weights)

    def _say(self, message: str) -> None:
        for stream in self._streams:
            stream.say(message)

    def _keep(self, write: Write, **tensors: Kept) -> None:
        for keeper in self._keepers:
            keeper.keep(write, **tensors)
