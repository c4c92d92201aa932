"""Each quantizer's way to say that some modules differ. A rule gives the settings that hold for one module.

A rule that picks other bits or groups than the stored ones calls for other shapes, which are refused.
"""

import fnmatch
import functools
import re
from collections.abc import Callable

from ep_comm.checkpoints.linear import Linear
from ep_comm.checkpoints.names import Position, locate
from ep_comm.data.model.settings import Settings

Rule = Callable[[Linear], Settings]
"""Modules that share an entry of the config get the same object."""

# A config may name every one of 45,000 modules, which are too many to try as patterns.
_WHOLE_NAME = re.compile(r"[\w.]*layers\.\d+\.[\w.]*(_proj|\.w[123])")


def uniform(settings: Settings) -> Rule:
    return lambda linear: settings


def gptq_dynamic(settings: Settings) -> Rule:
    """The first pattern that matches from the start of the name decides. "-:" means floats, which need no settings."""
    rules = settings.section("dynamic")
    patterns = [
        (compile_pattern(re.sub("^[+-]:", "", key), rules, key), _entry(rules, key, settings)) for key in rules.values
    ]
    return lambda linear: next((own for pattern, own in patterns if pattern.match(linear.stem)), settings)


def auto_round(settings: Settings) -> Rule:
    """`extra_config` has whole names, and patterns of which the last that occurs in the name decides."""
    for key in ("rotation_config", "spinquant_config", "hadamard_config"):
        settings.refuse(key, "rotated weights")
    key = "packing_format" if "packing_format" in settings else "backend"
    packing = settings.word(key, default="auto")
    layout = packing.removeprefix("auto_round").removeprefix(":").partition(":")[0]
    if layout in ("awq", "auto_awq"):
        implied = {"quant_method": "awq", "version": "gemm"}
    elif layout in ("gptq", "auto_gptq", "auto"):
        implied = {"quant_method": "gptq", "checkpoint_format": "gptq"}
    elif layout in ("", "gptqmodel", "exllamav2", "tritonv2", "triton"):
        implied = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
    else:
        raise settings.error(key, f"is {packing!r}, but only the GPTQ and AWQ packings of auto-round are supported")
    base, extra = settings.implying(**implied), settings.section("extra_config")
    patterns = [
        (compile_pattern(key, extra, key), key)
        for key in reversed(list(extra.values))
        if not _WHOLE_NAME.fullmatch(key)
    ]
    by_place = {place: key for key in extra.values if (place := locate(key))}

    @functools.cache
    def entry(key: str | None) -> Settings:
        own = base if key is None else _entry(extra, key, base)
        if own.integer("act_bits", default=16) < 16:
            raise own.error("act_bits", "is under 16, and auto-round's quantized activations are not supported")
        own.refuse("rotation_config", "rotated weights")
        return own

    def rule(linear: Linear) -> Settings:
        if linear.stem in extra.values:
            return entry(linear.stem)
        place = locate(linear.stem)
        named = by_place.get(place) if place else None
        return entry(named or next((key for pattern, key in patterns if pattern.search(linear.stem)), None))

    return rule


def modelopt_layers(settings: Settings) -> Rule:
    """`quantized_layers` names a module or one above it, as it was called when the model was quantized."""
    if "quantization" in settings:
        settings = settings.section("quantization").over(settings)
    if settings.word("quant_algo", default="") != "mixed_precision":
        return uniform(settings)
    layers = settings.section("quantized_layers")
    # DeepSeek's W4AFP8 export may list no layers, and keeps the tensor names of its fp8 model.
    is_w4afp8 = not layers.values or "W4A8_AWQ" in str(layers.values)
    w4afp8 = Settings(settings.file, {"quant_method": "w4afp8"})
    by_layer: dict[Position, dict[str, str]] = {}
    for key in layers.values:
        if place := locate(f"{key}."):
            by_layer.setdefault(place[0], {})[place[1]] = key
    # Not over all the settings: their group size and config groups belong to no algorithm in particular.
    entry = functools.cache(lambda key: _entry(layers, key, Settings(settings.file, {"quant_method": "modelopt"})))

    def rule(linear: Linear) -> Settings:
        if is_w4afp8 and linear.has("weight_scale_inv"):
            return w4afp8
        if linear.stem in layers.values:
            return entry(linear.stem)
        position, rest = locate(f"{linear.stem}.") or (None, "")
        keys = by_layer.get(position, {}) if position else {}
        parts = rest.split(".")[:-1]
        for length in reversed(range(len(parts) + 1)):
            if key := keys.get("".join(f"{part}." for part in parts[:length])):
                return entry(key)
        # Saving can rename or unfuse the experts, so one recipe for all that the layer has must do.
        renamed = [key for rest, key in keys.items() if "experts." in rest]
        if not renamed or any(layers.get(key) != layers.get(renamed[0]) for key in renamed):
            raise settings.error("quantized_layers", f"has no entry for {linear.stem}, whose weights are quantized")
        return entry(renamed[0])

    return rule


def experts_apart(settings: Settings) -> Rule:
    """An fp8 model whose experts were quantized again, to NVFP4. Its draft head may have been left as it was."""
    if "moe_quant_algo" not in settings:
        return uniform(settings)
    settings.word("moe_quant_algo", among=("nvfp4",))
    modelopt = settings.implying(quant_method="modelopt", quant_algo="nvfp4")
    four_bits = {"type": "float", "num_bits": 4, "group_size": 16}
    packed = settings.implying(quant_method="compressed-tensors", weights=four_bits, input_activations=four_bits)

    def rule(linear: Linear) -> Settings:
        if linear.has("scale") or linear.has("weight_scale_inv"):
            return settings
        return packed if linear.has("weight_packed") else modelopt

    return rule


def config_groups(settings: Settings) -> Rule:
    """compressed-tensors tries a whole name, then the patterns in sorted order, and then the module's class."""
    groups = settings.section("config_groups")
    schemes = [_entry(groups, name, settings) for name in groups.values]
    by_target = {target: scheme for scheme in schemes for target in _targets(scheme)}
    patterns = [
        (compile_pattern(target.removeprefix("re:"), scheme, "targets"), scheme)
        for target, scheme in sorted(by_target.items())
        if target.startswith("re:")
    ]
    recipes = [(scheme.get("weights"), scheme.get("input_activations")) for scheme in schemes]
    # Saving can rename modules after their targets were recorded, so a lone recipe needn't match.
    lone = schemes[0] if schemes and all(recipe == recipes[0] for recipe in recipes) else None

    def rule(linear: Linear) -> Settings:
        matching = (scheme for pattern, scheme in patterns if pattern.match(linear.stem))
        scheme = by_target.get(linear.stem) or next(matching, None) or by_target.get("Linear") or lone
        if scheme is None:
            raise settings.error("config_groups", f"must have one group that targets {linear.stem}")
        return scheme

    return rule


def quark_layers(settings: Settings) -> Rule:
    """The first wildcard pattern that matches the module decides, or else one for all the experts, or its class."""
    layers = settings.section("layer_quant_config")
    order = {key: number for number, key in enumerate(layers.values)}
    patterns = [key for key in order if not _WHOLE_NAME.fullmatch(key)]
    by_class = settings.section("layer_type_quant_config")
    usual = (
        _entry(by_class, "Linear", settings)
        if "Linear" in by_class
        else _entry(settings, "global_quant_config", settings)
    )
    entry = functools.cache(lambda key: _entry(layers, key, settings))

    def rule(linear: Linear) -> Settings:
        for name in (linear.stem, "".join(linear.stem.partition(".experts")[:2])):
            if keys := [key for key in patterns if fnmatch.fnmatchcase(name, key)] + [name] * (name in order):
                return entry(min(keys, key=order.__getitem__))
        return usual

    return rule


def _entry(entries: Settings, key: str, defaults: Settings) -> Settings:
    return entries.section(key).over(defaults)


def _targets(scheme: Settings) -> list[str]:
    targets = scheme.get("targets") or []
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise scheme.error("targets", f"must be a list of strings, not {targets!r}")
    return targets


def compile_pattern(pattern: str, settings: Settings, key: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise settings.error(key, f"holds the invalid pattern {pattern!r}: {error}") from error
