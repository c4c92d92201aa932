"""The format and the global scale that a layer quantizes with: the caller's, or else those of its present experts."""

import dataclasses

import torch

from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import GlobalScale
from ep_comm.experts import Experts


@dataclasses.dataclass
class Quantizing:
    given_format: str | None
    given_scale: GlobalScale
    _format: str = "none"
    _scale: float | None = None
    _scale_on_device: torch.Tensor | None = None

    def follow(self, experts: object) -> "Quantizing":
        """A callable says nothing, and may well wrap the experts before it, so their choice stays."""
        if isinstance(experts, Experts):
            self._format, self._scale = experts.format, experts.global_scale
            self._scale_on_device = experts.link.global_scale
        return self

    @property
    def format(self) -> str:
        return self._format if self.given_format is None else self.given_format

    @property
    def _takes_the_experts_scale(self) -> bool:
        # A scale that was calibrated for one element type is wrong for another.
        ours, theirs = encoding_of(self.format), encoding_of(self._format)
        return self.given_scale is None and ours.has_global_scale and ours.element == theirs.element

    @property
    def global_scale(self) -> GlobalScale:
        return self._scale if self._takes_the_experts_scale else self.given_scale

    @property
    def scale_for_steps(self) -> GlobalScale:
        """The experts' scale is passed as their own tensor, so that a captured graph follows `Experts.update`."""
        return self._scale_on_device if self._takes_the_experts_scale else self.given_scale
