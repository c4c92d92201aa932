"""Runs a model's own experts code beside our arithmetic, since a list of known architectures is always behind.

Both get random weights of the real shapes, so it works where the model holds no weights, or quantized ones. Weights
and tokens have few bits. That makes gate and up exact in any order of summation, so rounding can't cross a clamp.
"""

import functools
import math
from collections.abc import Sequence

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.weights import Activation
from ep_comm.diff.reference import reference_layer
from ep_comm.integrations.transformers._modules import ExpertsModule

# Roughly the size of each token's gate and up values. The last is beyond any clamp that fp16 could need.
_SIZES = (0.25, 1.0, 4.0, 16.0, 64.0, 1024.0, 65536.0)
_TOLERANCE = 1e-3
# A process-wide TF32 setting would make fp32 too coarse on a GPU.
_DTYPE = torch.float64
_MOST_PARAMETERS = 4
# Aligned, and no small multiple of it is a row's length, which would make one expert another's shifted rows.
_SHIFT = 4 * 131


class Probe:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._pool = self._random(0)

    @torch.no_grad()
    def compare(self, module: ExpertsModule, activation: Activation, expert_ids: Sequence[int]) -> None:
        """Raises if the module computes something else than `activation` does, for one of these experts."""
        attributes = {
            path: module.stand_in(role, functools.partial(self._stack, number))
            for number, (role, path) in enumerate(module.paths.items())
        }
        attributes |= {path: buffer.to(self._device) for path, buffer in module.buffers().items()}
        shape = module.shape
        sizes = torch.tensor(_SIZES, device=self._device)[:, None]
        x = self._random(len(sizes), shape.hidden_size) * sizes / 2 ** (shape.hidden_size.bit_length() // 2)
        weights = x.new_zeros(len(x), module.top_k)
        weights[:, 0] = torch.arange(1, len(x) + 1, device=self._device) / 8
        with module.shadowed(attributes), torch.autocast(self._device.type, enabled=False):
            for expert in [*expert_ids, *range(shape.num_experts, shape.num_experts + min(shape.zero_experts, 1))]:
                ids = torch.full_like(weights, expert, dtype=torch.int64)
                ours = weights[:, :1] * x
                if expert < shape.num_experts:
                    record = module.read([expert], activation, torch.float32)
                    ours = reference_layer(x, ids[:, :1], weights[:, :1], record, _DTYPE)
                errors = (_run_own(module, x, ids, weights) - ours).norm(dim=1) / ours.norm(dim=1).clamp(min=1e-6)
                if not (errors <= _TOLERANCE).all():
                    token = int(errors.nan_to_num(math.inf).argmax())
                    raise ArgumentError(
                        f"{_describe(module)} computes something that ep_comm's experts don't: on a probe token whose "
                        f"activations are about {_SIZES[token]:g}, expert {expert} differs by {errors[token]:.2%} "
                        f"from {activation}"
                    )

    def _stack(self, number: int, shape: Sequence[int]) -> torch.Tensor:
        """Every parameter of every expert is a window on one pool, so all differ, in the memory of one."""
        start, step = number * _SHIFT, _MOST_PARAMETERS * _SHIFT
        if len(self._pool) < (needed := math.prod(shape[1:]) + shape[0] * step):
            self._pool = self._random(needed)
        return self._pool.as_strided(shape, (step, *torch.empty(shape[1:], device="meta").stride()), start)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randint(-7, 8, shape, dtype=_DTYPE, generator=self._generator, device=self._device).div_(4)


def _run_own(module: ExpertsModule, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    try:
        return module.run_own(x.clone(), ids, weights.clone()).reshape(x.shape)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ArgumentError(
            f"{_describe(module)} can't be compared with ep_comm's experts: "
            f"on probe tokens it raised {type(error).__name__}: {error}"
        ) from error


def _describe(module: ExpertsModule) -> str:
    return f"{module.name} ({type(module.module).__name__})"
