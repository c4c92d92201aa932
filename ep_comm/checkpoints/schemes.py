"""The convention of each module, from the quantizer's settings and the tensors that the module has."""

import dataclasses
import functools
from collections.abc import Callable

from ep_comm.checkpoints import rules
from ep_comm.checkpoints.awq import Awq
from ep_comm.checkpoints.compressed_tensors import CompressedTensors
from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.fp8 import Fp8
from ep_comm.checkpoints.gptq import Gptq
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.checkpoints.modelopt import ModelOpt
from ep_comm.checkpoints.mxfp4 import GptOssMxfp4
from ep_comm.checkpoints.quark import Quark
from ep_comm.checkpoints.store import Store
from ep_comm.checkpoints.transforms import Transforms
from ep_comm.checkpoints.unquantized import Unquantized, has_no_scales
from ep_comm.checkpoints.unread import refuse_unread
from ep_comm.checkpoints.w4afp8 import W4AFp8
from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection

# By `quant_method`. A rule may hand a module on to another method, which is all that auto-round does.
_RULES: dict[str, Callable[[Settings], rules.Rule]] = {
    "auto-round": rules.auto_round,
    "auto_round": rules.auto_round,
    "intel/auto-round": rules.auto_round,
    "awq": rules.gptq_dynamic,
    "compressed-tensors": rules.config_groups,
    "fp8": rules.experts_apart,
    "gptq": rules.gptq_dynamic,
    "modelopt": rules.modelopt_layers,
    "modelopt_fp4": rules.modelopt_layers,
    "modelopt_mixed": rules.modelopt_layers,
    "modelopt_mxfp8": rules.modelopt_layers,
    "mxfp4": rules.uniform,
    "mxfp8": rules.experts_apart,
    "quark": rules.quark_layers,
    "w4afp8": rules.uniform,
}
_CONVENTIONS: dict[str, Callable[[Settings, Linear], Convention]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": GptOssMxfp4,
    "mxfp8": Fp8,
    "quark": Quark,
    "w4afp8": W4AFp8,
}
SMOOTHING = "pre_quant_scale"


class Schemes:
    def __init__(self, settings: Settings | None, store: Store) -> None:
        self._settings, self.transforms = settings, Transforms(settings, store)
        self._conventions: dict[object, Convention] = {}

    def convention(self, linear: Linear) -> Convention:
        """For a module that is about to be read."""
        self.transforms.refuse_on(linear)
        try:
            if self._settings is None:
                return Unquantized()
            rule = self._rule  # an unknown method may keep floats that aren't the weights
            if has_no_scales(linear) and linear.tensor("weight").dtype in FLOATS:
                return Unquantized()
            return self._quantized(rule(linear), linear)
        except CheckpointError as error:
            if linear.stem in str(error):
                raise
            raise CheckpointError(f"{error} (needed to read {linear.stem})") from None

    def presumed(self, linear: Linear) -> Convention:
        """For another rank's module, from its tensors' names alone, since its file may not have been downloaded."""
        if self._settings is None or has_no_scales(linear):
            return Unquantized()
        return self._quantized(self._rule(linear), linear)

    @functools.cached_property
    def _rule(self) -> rules.Rule:
        settings = self._settings
        assert settings is not None
        implied = "modelopt" if "quant_algo" in settings else None
        method = settings.word("quant_method", among=_RULES, default=implied)
        return _RULES[method](settings.implying(quant_method="modelopt") if "modelopt" in method else settings)

    def _quantized(self, settings: Settings, linear: Linear) -> Convention:
        key = settings, linear.shape, frozenset(ending for ending in linear.endings if "input" not in ending)
        if key not in self._conventions:
            self._conventions[key] = _CONVENTIONS[settings.word("quant_method")](settings, linear)
        return self._conventions[key]


def read_projection(convention: Convention, linear: Linear) -> Projection:
    """The window of `linear`, as the record of one expert."""
    linear = dataclasses.replace(linear, asked_for=set())
    factors = linear.input_factors(SMOOTHING) if linear.has(SMOOTHING) else None
    piece = dataclasses.replace(convention.read(linear), bias=linear.bias(), input_multiplier=factors)
    refuse_unread(linear, convention.needless)
    device = piece.values.device
    return piece.map(lambda tensor: tensor[None].to(device))
