"""GPTQ: integers packed along the inputs, whose groups may be in any order."""

import torch

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.integers import element_of, per_word, recentre, unpack, values_of
from ep_comm.checkpoints.linear import FLOATS, Linear, anywhere
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection

_VERSIONS = ("gptq", "gptq_v2")
_VERSION_KEYS = ("checkpoint_format", "format")


class Gptq(Convention):
    def __init__(self, settings: Settings, sample: Linear) -> None:
        self.bits = settings.integer("bits")
        if self.bits not in (2, 3, 4, 8):
            raise settings.error("bits", f"is {self.bits}, but GPTQ is supported with 2, 3, 4 and 8")
        settings.refuse("is_marlin_format", "weights repacked for Marlin")
        settings.refuse("rotation", "rotated weights")
        settings.refuse("adapter", "low-rank corrections")
        self._stores_zero_less_one = _version(settings) == "gptq"
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        meta = settings.get("meta")
        self._borrows = isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer"))
        self.symmetric = settings.flag("sym", False)
        self._group = sample.group(settings.integer("group_size", least=-1))
        self._act_order = settings.flag("desc_act", sample.has("g_idx")) and self._group > 0
        self.granule = self._group or 1
        self.needless = () if self._group else ("g_idx",)

    def read(self, linear: Linear) -> Projection:
        bits, block = self.bits, (1, self._group)
        values = values_of(linear.matrix("qweight", [torch.int32], (1, per_word(bits)), transposed=True), linear, bits)
        group_index = self._group_index(linear)
        groups = linear if group_index is None else linear.with_all_inputs()
        scales = groups.scales("scales", FLOATS, block, transposed=True)
        return Projection(element_of(bits), values, scales, block, self._zeros(groups), group_index=group_index)

    def _zeros(self, linear: Linear) -> torch.Tensor:
        bits, count = self.bits, len(linear.outputs)
        words = linear.matrix("qzeros", [torch.int32], (per_word(bits), self._group), transposed=True)
        if not self._stores_zero_less_one:
            zeros = unpack(words, count, bits)
        elif self._borrows and bits == 3:
            zeros = unpack(words, count, bits).add_(1).bitwise_and_(7)
        elif self._borrows:
            zeros = unpack(words + (2**32 - 1) // (2**bits - 1), count, bits)
        else:
            zeros = unpack(words, count, bits)
            if anywhere(zeros == 255):
                raise linear.tensor("qzeros").error("holds a zero point of 256, which is out of range for 8 bits")
            zeros += 1
        mistaken = 2 ** (bits - 1) + (1 if self._stores_zero_less_one else -1)
        if self.symmetric and anywhere((zeros == mistaken).all()):
            said, meant = _VERSIONS if self._stores_zero_less_one else reversed(_VERSIONS)
            raise linear.tensor("qzeros").error(
                f"holds the symmetric zero points of {meant}, but config.json and quantize_config.json call for {said}"
            )
        return recentre(zeros, bits)

    def _group_index(self, linear: Linear) -> torch.Tensor | None:
        if self._act_order:
            return linear.group_index("g_idx", self._group)
        if self._group and linear.has("g_idx"):
            stored = linear.with_all_inputs().group_index("g_idx", self._group)
            if anywhere(stored != torch.arange(linear.shape[1], device=stored.device) // self._group):
                raise linear.tensor("g_idx").error("reorders the groups, but the settings say that desc_act is false")
        return None


def _version(settings: Settings) -> str:
    """The two versions have the same shapes, so only agreement among the places that name one shows which it is."""
    version = settings.word(*_VERSION_KEYS, among=_VERSIONS, default="gptq")
    place: Settings | None = settings
    while place is not None:
        for key in _VERSION_KEYS:
            if place.values.get(key) is not None and place.word(key) != version:
                first = next(filter(settings.__contains__, _VERSION_KEYS))
                raise settings.error(first, f"is {version!r}, but {place.error(key, f'is {place.word(key)!r}')}")
        place = place.defaults
    return version
