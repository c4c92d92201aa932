"""The ranks' agreement on a placement table."""

from ep_comm.data.errors import ArgumentError, MismatchError
from ep_comm.data.placement import Placement, PlacementSite, PlacementSpec, fingerprint
from ep_comm.ranks.group import Group


def agree_on_placement(ranks: Group, site: PlacementSite, spec: PlacementSpec) -> Placement:
    """Collective: the placement that all ranks passed, or the same kind of error on all of them."""
    group = ranks.meet("place")
    try:
        table = site.check(spec)
    except ArgumentError as error:
        group.exchange(str(error))
        raise
    answers = dict(zip(group.members, group.exchange(fingerprint(table)), strict=True))
    for rank, answer in answers.items():
        if isinstance(answer, str):
            raise ArgumentError(f"rank {rank} refused its placement: {answer}")
    for rank, answer in answers.items():
        if answer != answers[site.rank]:
            raise MismatchError(f"ranks disagree about the placement: rank {rank}'s is not rank {site.rank}'s", rank)
    return Placement(table, site, group.number)
