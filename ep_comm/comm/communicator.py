"""The communicator: the calls that users make."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType

import torch

from ep_comm.comm.gradients import WithGradients, requires_grad, was_prepared_for_gradients
from ep_comm.comm.invitation import Invitation
from ep_comm.comm.link import Link
from ep_comm.comm.pending import Pending
from ep_comm.comm.placing import agree_on_placement
from ep_comm.comm.planning import Options, Request, batch_layout, check_layout, names
from ep_comm.comm.recovery import Recovery
from ep_comm.data.batch import Batch
from ep_comm.data.placement import Placement, PlacementSpec
from ep_comm.data.quantized import GlobalScale, Quantized
from ep_comm.data.stats import Stats
from ep_comm.protocol.step import Tag
from ep_kernels.runtime.launch import load_together


class Communicator:
    """Moves tokens to their experts and sums back. Made by `connect`. All ranks make the same calls in order.

    Threads may share it: their calls take turns.
    """

    def __init__(self, link: Link, transport_reason: str, inherited: Sequence[Placement] = ()) -> None:
        self.config, self.rank, self.size, self.device = link.config, link.rank, link.size, link.device
        self.transport, self.transport_reason = link.transport_name, transport_reason
        self.link, self._placement = link, link.planner.placement(None)
        self._with_gradients, self._recovery, self._inherited = WithGradients(link), Recovery(link), inherited

    @property
    def live_ranks(self) -> list[int]:
        """Those that `recover` has not dropped. Ranks keep their numbers."""
        return list(self.link.site.live)

    @property
    def placements(self) -> list[Placement]:
        """Those from `place` that are still in use, oldest first. After `rejoin`, those of the other ranks."""
        made = (placement for placement in self._placement.site.placements if placement is not self._placement)
        return sorted(made, key=lambda placement: placement.number)

    @property
    def local_experts(self) -> list[int]:
        """The global ids of this rank's experts, in slot order."""
        return self._placement.local_experts

    @property
    def placement(self) -> list[list[int]]:
        """Every rank's experts."""
        return self._placement.table

    @property
    def islands(self) -> list[list[int]]:
        """The sets of ranks that can map each other's memory, ordered by their first rank."""
        return [list(members) for members in self.link.transport.islands.members]

    @property
    def expert_load(self) -> torch.Tensor:
        """int64 [num_experts] on the device: the picks that this rank has served. Steps add to it; zero it at will."""
        return self._placement.load

    def set_placement(self, placement: PlacementSpec) -> None:
        """`Placement.update`, of the default placement."""
        self.link.check_usable()
        self._placement.update(placement)

    def place(self, table: PlacementSpec = None) -> Placement:
        """A placement of its own for one layer, with its own load. Collective. An expert may be on several ranks."""
        with self.link.lock:
            self.link.check_usable()
            return agree_on_placement(self.link.group, self._placement.site, table)

    def warm_up(
        self,
        formats: Iterable[str] = ("none",),
        *,
        layouts: Iterable[str] = ("rows",),
        exact: bool = False,
        quantized: bool = False,
    ) -> None:
        """Compile and load the kernels of `formats`, so that no step has to. Talks to no other rank.

        The keywords say how `prepare` will be called; `quantized` is for an `x` that is a `Quantized`.
        """
        with self.link.lock:
            self.link.check_usable()
            layouts, tasks = names("layouts", layouts), list[Callable[[], object]]()
            for _, encoding, row_major in map(self.link.planner.format, names("formats", formats)):
                for layout in layouts:
                    check_layout(layout)
                    layout = batch_layout(self.config, layout)
                    picks = int(exact) if layout == "rows" else self.config.top_k
                    fields = row_major if picks else encoding, quantized and not encoding.is_plain, picks
                    tasks.append(functools.partial(self.link.transport.warm_up, *fields))
                    if layout != "rows":
                        tasks.append(functools.partial(self.link.arranger.kernels, encoding))
                        tasks.append(functools.partial(self.link.transport.warm_up_arranging, encoding, fields[1]))
            load_together(tasks)

    def prepare(
        self,
        x: torch.Tensor | Quantized,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        format: str = "none",
        global_scale: GlobalScale = None,
        tag: Tag = None,
        *,
        max_tokens: int | None = None,
        zero_dead_rows: bool = False,
        extras: Mapping[str, torch.Tensor] | None = None,
        placement: Placement | None = None,
        layout: str = "rows",
        alignment: int | None = None,
        exact: bool = False,
    ) -> Batch:
        """Quantize this rank's tokens, send each once to every rank that serves a pick, and return what arrives.

        `tag` names the call (a layer, say), so that ranks that are out of step fault. `max_tokens` is the largest
        token count of any rank in this step, and bounds the rows of the batch. `layout` is "rows", "sorted" or
        "masked". `alignment` is 128 in "masked" and otherwise 1, unless given. `exact` spends a host sync to size
        the batch to what arrives.
        """
        options = Options(format, layout, alignment, exact, zero_dead_rows)
        request = Request(x, topk_ids, topk_weights, options, max_tokens, tag, global_scale, extras, placement)
        wants_grad = torch.is_grad_enabled() and requires_grad(x, topk_weights)
        return (self._with_gradients if wants_grad else self.link).prepare(request)

    def prepare_async(
        self,
        x: torch.Tensor | Quantized,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        format: str = "none",
        global_scale: GlobalScale = None,
        tag: Tag = None,
        *,
        max_tokens: int | None = None,
        zero_dead_rows: bool = False,
        extras: Mapping[str, torch.Tensor] | None = None,
        placement: Placement | None = None,
        layout: str = "rows",
        alignment: int | None = None,
        exact: bool = False,
    ) -> Pending[Batch]:
        """Start `prepare`. The inputs must stay unchanged until `wait()`."""
        options = Options(format, layout, alignment, exact, zero_dead_rows)
        request = Request(x, topk_ids, topk_weights, options, max_tokens, tag, global_scale, extras, placement)
        wants_grad = torch.is_grad_enabled() and requires_grad(x, topk_weights)
        return (self._with_gradients if wants_grad else self.link).prepare_async(request)

    def finalize(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None, *, weighted: bool = True
    ) -> torch.Tensor:
        """Return each row of `partial` to its token's rank, and sum there: [tokens, output_size].

        `weighted=False` says that `partial` lacks the router weights, so `batch.topk_weights` are applied in fp32.
        """
        wants_grad = torch.is_grad_enabled() and was_prepared_for_gradients(batch)
        return (self._with_gradients if wants_grad else self.link).finalize(partial, batch, out, weighted)

    def finalize_async(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None, *, weighted: bool = True
    ) -> Pending[torch.Tensor]:
        """Start `finalize`. `partial` must stay unchanged until `wait()`."""
        wants_grad = torch.is_grad_enabled() and was_prepared_for_gradients(batch)
        return (self._with_gradients if wants_grad else self.link).finalize_async(partial, batch, out, weighted)

    def check(self, *, wait: bool = True) -> None:
        """Wait for the steps so far, and raise any fault now. This is also how a graph replay is checked.

        `wait=False` only reads host memory, and raises the faults of the steps that the device has finished, or of a
        replay that has waited in NCCL for too long. Any thread may call it at any time.
        """
        self.link.check(wait)

    def stats(self, *, wait: bool = True) -> Stats:
        """This rank's counters, once its steps so far have ended. They can still be read after a fault.

        `wait=False` reads them as they are, beside the steps. Any thread may do that at any time.
        """
        return self.link.stats(wait)

    def recover(self, without: Iterable[int | None] = (), *, admit: int | None = None) -> None:
        """Forget the steps under way, and go on in the same buffers. Every rank that stays calls this, alike.

        `without` drops ranks; a None in it is ignored. `admit` lets a process that calls `rejoin` take a lost rank's
        place. If this raises, the communicator is dead until another call succeeds.
        """
        self._recovery.recover(without, admit)

    def invitation(self, rank: int) -> str:
        """A line of text with which a new process can `rejoin` as the lost `rank`. Keep it secret."""
        return Invitation.of(self.link, rank).as_text()

    def sleep(self) -> None:
        """Give the device's memory back until `wake`. Collective, between steps. No graph may replay meanwhile."""
        self._recovery.sleep()

    def wake(self) -> None:
        """Map the memory again at the same addresses, so that captured graphs stay valid. Collective."""
        self._recovery.wake()

    def close(self) -> None:
        """Release the buffers. Raises no fault: call `check` first for that. A step in another thread raises.

        Waits for no other rank, except that a collective transport gives its last messages `timeout_s` to arrive.
        """
        self.link.close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Closes. A fault that no call has raised yet is raised here, so that the last step's can't be missed."""
        try:
            if self.link.is_alive and not self.link.group.is_inherited:
                if error is None:
                    self.check()
                else:
                    self.link.group.leave_note(f"{type(error).__name__}: {error}")
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.size} on {self.device}, {self.transport}>"
