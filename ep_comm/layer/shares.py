"""What each rank of a TP group adds to the sum, and the check that this counts each expert once."""

from collections.abc import Sequence
from typing import NamedTuple

from ep_comm.data.errors import ArgumentError, MismatchError


class Share(NamedTuple):
    """What one rank's result covers. None is unknown, as with a caller's own experts."""

    experts: frozenset[int] | None
    shard: tuple[int, int] | None
    """tp_rank and tp_size of the weights."""
    needed: int
    """The experts below this must all be served."""
    routed_scaling_factor: float
    zero_experts: int

    def as_json(self) -> list[object]:
        return [None if self.experts is None else list(self.experts), *self[1:]]

    @classmethod
    def from_json(cls, fields: list) -> "Share":
        experts, shard, *rest = fields
        return cls(None if experts is None else frozenset(experts), shard and tuple(shard), *rest)


def check_shares(shares: Sequence[Share]) -> set[int] | None:
    """Returns the experts that the ranks cover, if their weights are known."""
    for name in ("routed_scaling_factor", "zero_experts"):
        if len(set(values := [getattr(share, name) for share in shares])) > 1:
            raise MismatchError(f"the ranks of tp_group disagree about {name}: {values}")
    if any(share.experts is None for share in shares):
        return None
    holders: dict[int, list[tuple[int, int] | None]] = {}
    for share in shares:
        for expert in share.experts or ():
            holders.setdefault(expert, []).append(share.shard)
    are_known = all(share.shard is not None for share in shares)
    for expert in sorted(holders) if are_known else ():
        shards = list(filter(None, holders[expert]))
        if sorted(shards) != [(rank, len(shards)) for rank in range(len(shards))]:
            held = ", ".join(f"tp_rank {rank} of tp_size {size}" for rank, size in shards)
            where = f"the {len(shares)} ranks of tp_group hold" if shares[1:] else "there is no tp_group to complete"
            raise ArgumentError(f"each expert must count once, but {where} expert {expert}'s {held}")
    if missing := sorted(set(range(max(share.needed for share in shares))) - holders.keys()):
        raise ArgumentError(
            f"no rank serves experts {missing}, so their picks would add zero; "
            "if that is meant, build the layer with allow_missing_experts=True"
        )
    return set(holders) if are_known else None
