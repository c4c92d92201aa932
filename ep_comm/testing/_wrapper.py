"""`recorded`: the recorder, around another library's object."""

import functools
from typing import Any, TypeVar

import torch.distributed as dist

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import encoding_of
from ep_comm.diff.foreign.buffers import tap_for
from ep_comm.diff.foreign.call import Site, place_in
from ep_comm.diff.foreign.modular import ModularTap
from ep_comm.protocol.step import Tag, encode_tag

_Inner = TypeVar("_Inner")


def recorded(
    prepare_finalize: _Inner, tag: Tag = None, *, group: dist.ProcessGroup | None = None, expects: str | None = None
) -> _Inner:
    """Make another library's transport record its calls while `ep_comm.record` or EP_COMM_RECORD is on.

    It may be a vLLM-style prepare-finalize, DeepEP's `Buffer` or `ElasticBuffer`, or FlashInfer's `MoEEpCommunication`.
    The object's own methods are wrapped in place, so it keeps its class, and it is returned. `tag` is its layer.
    `group` is the process group that it dispatches over, by default a buffer's own or else the default one. `expects`
    is the format that the experts read, by default the one that `quant_config` describes or that the rows have.
    """
    inner: Any = prepare_finalize
    name, tap, caller = type(inner).__name__, None, None
    if all(callable(getattr(inner, method, None)) for method in ("prepare", "finalize")):
        # Each layer has its own prepare-finalize, but one buffer serves them all.
        tap, caller = ModularTap, object()
    elif buffer := tap_for(inner):
        tap, group = buffer[0], group or buffer[1]  # type: ignore[assignment]
    if tap is None:
        raise ArgumentError(f"a {name} has no prepare and finalize to record, and is no buffer of DeepEP or FlashInfer")
    if hasattr(inner, "ep_comm_tap"):
        raise ArgumentError(f"this {name} is already recorded")
    encode_tag(tag)
    if expects is not None:
        encoding_of(expects)
    tap(inner, functools.partial(_site, group, name, tag, caller, expects))
    return prepare_finalize


def _site(group: dist.ProcessGroup | None, name: str, tag: Tag, caller: object, expects: str | None) -> Site:
    return Site(place_in(group), name, tag, caller, expects)
