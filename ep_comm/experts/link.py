"""What the rest of the package may do with an `Experts`, beyond its public methods. It isn't public itself."""

import weakref
from collections.abc import Callable

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.device_table import DeviceTable, is_capturing
from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import encoding_of
from ep_comm.data.route import Route
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.backend import Backend
from ep_comm.experts.checks import check_batch
from ep_kernels.runtime.ranges import named_range

BITS_NEED_CONFIG = (
    "these experts are batch_invariant, but {cause}. That changes how a token's picks are added, and so its bits; "
    "connect with Config(batch_invariant=True)"
)


class ExpertsLink:
    def __init__(self, name: str, backend: Backend, weights: ExpertWeights, loop: str = "auto") -> None:
        self.backend, self._is_mixed = backend, bool(weights.parts)
        self._name = f"backend {name!r}" if loop == "auto" else f"loop {loop!r}"
        self._arithmetic = (
            f"{name}, {weights.dtype}, hidden size {weights.hidden_size}, "
            f"shard {weights.tp_rank} of {weights.tp_size}, {weights.activation}"
        )
        self.expert_ids, self._takes = weights.expert_ids, (weights.hidden_size, weights.dtype, weights.device)
        self.slots = len(weights.expert_ids)
        self.on_update: list[weakref.WeakMethod[Callable[[], None]]] = []
        self.weighs_input = weights.activation.router_weight_on_input
        # The tables know these weights by a token, so that a graph doesn't keep them alive.
        self._token, self._captured_tables = object(), list[weakref.ref[DeviceTable]]()
        self.scale_on_host = weights.global_scale
        self.global_scale: torch.Tensor | None = None
        """fp32 [1] on the device. `Experts.update` overwrites it, so a graph that reads it follows."""
        if weights.global_scale is not None:
            self.global_scale = torch.full((1,), weights.global_scale, dtype=torch.float32, device=weights.device)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"on_update": []}

    def set_global_scale(self, scale: float | None) -> None:
        """Experts keep having one, or having none."""
        if self.global_scale is not None and scale is not None:
            self.global_scale.fill_(scale)
            self.scale_on_host = scale

    def notify(self, method: Callable[[], None]) -> None:
        """Call `method` after every `Experts.update`, as long as its object lives."""
        self.on_update = [known for known in self.on_update if known() not in (None, method)]
        self.on_update.append(weakref.WeakMethod(method))

    @property
    def storage(self) -> str:
        """Equal for two `Experts` if the bytes of a slot mean the same to both, however many slots they have."""
        return f"{self._arithmetic}, {self.backend.storage}"

    def slot_tensors(self) -> list[torch.Tensor]:
        """All that an expert owns: contiguous, with the slots first, and shared with nothing else.

        Overwrite them in place, under `torch.inference_mode()`. Experts with no slot may have none.
        """
        if self._is_mixed:
            raise ArgumentError("these experts are stored in different ways, so one can't take another's slot")
        return list(self.backend.tensors().values())

    def relabel(self, expert_ids: tuple[int, ...] | list[int]) -> None:
        """Say which experts the slots now hold. With none, they are vacant."""
        if len(expert_ids) not in (0, self.slots):
            raise ArgumentError(f"{self.slots} slots can't hold the experts {list(expert_ids)}")
        self.expert_ids = tuple(expert_ids)
        for table in filter(None, (reference() for reference in self._captured_tables)):
            table.expect_slots(self._token, self.expert_ids)

    def check_format(self, format: str) -> None:
        if format not in (formats := self.backend.formats):
            encoding_of(format)
            raise ArgumentError(f"{self._name} takes {', '.join(formats)} with these weights, not {format!r}")

    def accept(self, batch: Batch) -> None:
        """Check `batch`, and leave word that these weights have run on it."""
        self.check_format(batch.activations.format)
        self.follow(batch.slot_experts, batch.route)
        check_batch(batch, len(self.expert_ids), *self._takes)
        if (batch.activations.values.requires_grad or batch.topk_weights.requires_grad) and torch.is_grad_enabled():
            raise ArgumentError(
                "the batch requires grad, but ep_comm.Experts is for inference only; "
                "train with experts of your own, or use torch.no_grad()"
            )
        if (route := batch.route) is not None and route.weights is not None:
            route.applied += (batch.topk_weights,)

    def follow(self, slot_experts: tuple[int, ...] | None, route: Route | None) -> None:
        """The slots must hold the experts that a step was made for: now, and whenever a graph replays this."""
        if slot_experts is not None and slot_experts != self.expert_ids:
            raise ArgumentError(
                f"the batch was prepared for experts {list(slot_experts)}, "
                f"but the weights hold {list(self.expert_ids)}; "
                "load them with experts=comm.local_experts, and again after the placement changes"
            )
        if self.backend.batch_invariant and route is not None and route.depends_on_copies:
            raise ArgumentError(
                BITS_NEED_CONFIG.format(cause="an expert has copies, and each token's batch decides which it meets")
            )
        if is_capturing(self._takes[2]) and route is not None and (table := route.table) is not None:
            # A graph of vacant experts has no GEMM, so it can't follow them when they are filled.
            table.expect_slots(self._token if self.expert_ids else "vacant", self.expert_ids)
            if weakref.ref(table) not in self._captured_tables:
                self._captured_tables.append(weakref.ref(table))

    def takes_lists(self, output_size: int) -> bool:
        """Whether the experts are fastest when the dispatch lists their picks, and the return adds them up."""
        return bool(self.expert_ids) and self.backend.takes_lists(output_size)

    def plan_rows(self, batch: Batch, also_sum: bool) -> tuple[Callable[[], torch.Tensor], bool]:
        """As `Backend.plan_rows`."""
        self.accept(batch)
        gemms, are_weighted = self.backend.plan_rows(batch, also_sum)
        return named_range("ep_comm.experts")(gemms), are_weighted

    def intermediate_format(self, format: str) -> str:
        """The format that the second GEMM's input is rounded to. "none" is the experts' dtype, or something wider."""
        return self.backend.intermediate_format(format)
