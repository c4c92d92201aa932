"""Gives each call a step and a layer, on which all ranks agree because they make the same calls."""

import collections
import re
import sys
from collections.abc import Hashable
from typing import NamedTuple

import torch.distributed as dist

from ep_comm.data.placement import fingerprint
from ep_comm.diff.settings import Settings
from ep_comm.protocol.step import Tag

_LAYER_IN_TAG = re.compile(r"(?:^|\W)(?:layers?|blocks?|h)\W?([0-9]{1,9})(?![0-9])")


class Position(NamedTuple):
    step: int
    layer: int
    layer_from: str
    """"tag" if the layer is the model's own index, "order" if it counts MoE layers, and "none" if it is unknown."""
    call: int


class Numbering:
    """A call's step is how often its layer has been called before, which also holds for interleaved micro-batches."""

    def __init__(self, settings: Settings, store: dist.Store, group: str) -> None:
        self._settings, self._store = settings, store
        self._start_key = f"ep_comm/record/{fingerprint(str(settings.folder))}/{group}"
        self._layers: dict[Hashable, tuple[int, str]] = {}
        self._visits: collections.Counter[int] = collections.Counter()
        self.calls = self._unnamed_calls = 0
        self._start = 0 if settings.start_file is None else None
        self._last_asked = -1

    def next(self, tag: Tag, caller: Hashable) -> Position | None:
        """None until recording has started. `caller` tells untagged layers apart, if anything does."""
        layer, layer_from = self._layer(tag, caller)
        step = self._visits[layer]
        self._visits[layer] += 1
        if self._start is None and step > self._last_asked:
            self._ask_to_start(step)
        if self._start is None or step < self._start:
            return None
        self.calls += 1
        return Position(step - self._start, layer, layer_from, self.calls - 1)

    def layer_of(self, tag: Tag, caller: Hashable) -> int | None:
        """Without counting a call. None if only the count tells."""
        return None if self._is_unnamed(tag, caller) else self._layer(tag, caller)[0]

    def _is_unnamed(self, tag: Tag, caller: Hashable) -> bool:
        return tag is None and bool(self._settings.layers_per_step or caller is None)

    def _layer(self, tag: Tag, caller: Hashable) -> tuple[int, str]:
        if self._is_unnamed(tag, caller):
            self._unnamed_calls += 1
            count = self._settings.layers_per_step
            return ((self._unnamed_calls - 1) % count, "order") if count else (0, "none")
        key = ("caller", caller) if tag is None else tag
        if key not in self._layers:
            taken = {layer for layer, _ in self._layers.values()}
            match = _LAYER_IN_TAG.search(tag) if isinstance(tag, str) else None
            named = int(match[1]) if match else tag if isinstance(tag, int) and tag >= 0 else None
            if named is None or named in taken:
                self._layers[key] = max(taken, default=-1) + 1, "order" if named is None else "none"
            else:
                self._layers[key] = named, "tag"
        return self._layers[key]

    def _ask_to_start(self, step: int) -> None:
        """Ranks look for the file at different moments, so the first to reach a step decides for all."""
        assert self._settings.start_file is not None
        before = "" if self._last_asked < 0 else f"waiting {self._last_asked}"
        wish = f"{'started' if self._settings.start_file.exists() else 'waiting'} {step}"
        try:
            state, decided_at = self._store.compare_set(self._start_key, before, wish).decode().split()
        except RuntimeError:
            # The store has died with a rank. The step itself will tell.
            self._last_asked = sys.maxsize
            return
        self._last_asked = step
        if state == "started":
            self._start = int(decided_at)
