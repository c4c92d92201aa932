"""What the layer should give: plain torch in fp32 on the CPU, from the same quantized values."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.nn import functional

from ep_comm.cli.launching import World
from ep_comm.cli.verify.checks import row_errors
from ep_comm.cli.verify.layer import Layer
from ep_comm.cli.verify.tokens import Tokens
from ep_comm.data.formats import FORMATS, encoding_of
from ep_comm.data.quantized import Quantized, quantize
from ep_comm.data.weights import ExpertWeights
from ep_comm.diff.reference import Rounding, reference_layer

_EXPERTS_AT_ONCE = 8


def first_alike(format: str) -> str:
    """The first format with the same values and scales. Its scales are row-major, if those of any such format are."""
    return next(name for name in FORMATS if encoding_of(name).row_major == encoding_of(format).row_major)


def _global_scale(format: str, x: torch.Tensor, weights: ExpertWeights) -> float | None:
    """The checkpoint's, where it has one for this element type, or else the largest that clips nothing."""
    encoding = encoding_of(format)
    if not encoding.has_global_scale:
        return None
    if weights.global_scale is not None and encoding_of(weights.format).element == encoding.element:
        return weights.global_scale
    largest = encoding.largest * (torch.finfo(encoding.scale_dtype).max if encoding.has_scales else 1)
    return largest / (x.abs().max().item() or 1.0)


def rounding_between(weights: ExpertWeights, intermediate_format: str) -> Rounding | None:
    """What the block-scaled loop does to the intermediate, if that is in MX or NVFP4."""
    encoding, (first, stop) = encoding_of(intermediate_format), (weights.channels.start, weights.channels.stop)
    if encoding.scale not in ("e8m0", "e4m3"):
        return None

    def rounded(hidden: torch.Tensor) -> torch.Tensor:
        # The blocks start at the shard's padding. The CPU's quantizer shares no code with the kernels.
        padded = functional.pad(hidden.to(weights.dtype), (first, stop % 2)).cpu()
        scale = weights.hidden_global_scale if encoding.has_global_scale else None
        return quantize(padded, intermediate_format, scale).dequantize()[:, first:stop].to(hidden.device)

    return rounded


@dataclasses.dataclass(frozen=True)
class Reference:
    tokens: Tokens
    sent: dict[str, Quantized]
    """All tokens, in each `first_alike` format. "none" is always there."""

    @classmethod
    def of(cls, tokens: Tokens, formats: Sequence[str], weights: ExpertWeights) -> "Reference":
        names = dict.fromkeys(("none", *map(first_alike, formats)))
        return cls(tokens, {name: quantize(tokens.x, name, _global_scale(name, tokens.x, weights)) for name in names})

    def share_of(self, weights: ExpertWeights) -> dict[str, torch.Tensor]:
        """What `weights` add to each token, in each format. One call, so that each expert is dequantized once."""
        x = torch.cat([sent.dequantize() for sent in self.sent.values()])
        ids, shares = (
            routing.repeat(len(self.sent), 1) for routing in (self.tokens.topk_ids, self.tokens.topk_weights)
        )
        return dict(zip(self.sent, reference_layer(x, ids, shares, weights).split(len(self.tokens)), strict=True))

    def rounded_share_of(self, weights: ExpertWeights, intermediates: dict[str, str]) -> dict[str, torch.Tensor]:
        """The same with `rounding_between`, for the formats that have one. `intermediates` is by format."""
        picks = self.tokens.topk_ids, self.tokens.topk_weights
        roundings = {first_alike(format): rounding_between(weights, own) for format, own in intermediates.items()}
        return {
            name: reference_layer(self.sent[name].dequantize(), *picks, weights, between=between)
            for name, between in roundings.items()
            if between is not None
        }

    def outputs(self, layer: Layer, world: World) -> dict[str, torch.Tensor]:
        """The whole layer's output. The processes split the work, but not as the ranks do, and never cut an expert."""
        totals = torch.zeros(len(self.sent), *self.tokens.x.shape)
        experts = range(world.process, layer.shape.num_experts, world.processes)
        for start in range(0, len(experts), _EXPERTS_AT_ONCE):
            totals += torch.stack(list(self.share_of(layer.load(experts[start : start + _EXPERTS_AT_ONCE])).values()))
        if world.processes > 1:
            world.gather(None)
            dist.all_reduce(totals)
        return dict(zip(self.sent, totals, strict=True))


def quantization_error(outputs: dict[str, torch.Tensor], format: str) -> float:
    """The root mean square, over the tokens, of the relative error that the format itself causes in the output."""
    served = outputs["none"].any(dim=1)
    errors = row_errors(outputs[first_alike(format)][served], outputs["none"][served])
    return errors.square().mean().sqrt().item()
