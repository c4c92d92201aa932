"""Agreements through the store, with ranks that are late, skip a call, make another one, or were restarted."""

import concurrent.futures
import datetime
import threading

import pytest
import torch.distributed as dist

from ep_comm import FaultError, MismatchError
from ep_comm.ranks import opening
from ep_comm.ranks.group import Group
from ep_comm.ranks.meeting import Meeting


@pytest.fixture
def ranks():
    store = dist.HashStore()
    return [Group(rank, 3, store, 60) for rank in range(3)]


def together(function, ranks):
    with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(function, ranks))


def gives_up(group, call):
    patient, group.setup_timeout = group.setup_timeout, datetime.timedelta(seconds=0.05)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FaultError, match="rank 1, rank 2 did not join"):
        patch.setattr("ep_comm.ranks.meeting.ask", lambda seconds, call: call())
        patch.setattr("ep_comm.ranks.opening.ask", lambda seconds, call: call())
        call()
    group.setup_timeout = patient


def assert_they_meet(ranks, **options):
    assert together(lambda group: group.meet("work", **options).exchange(group.rank), ranks) == [[0, 1, 2]] * 3


def test_ranks_meet_again_after_some_have_skipped_a_call(ranks):
    gives_up(ranks[0], lambda: ranks[0].meet("work"))
    assert_they_meet(ranks)


def test_an_offer_expires_with_its_rank_s_patience(ranks):
    met = together(lambda group: group.meet("work"), ranks)
    gives_up(met[0], lambda: met[0].exchange("stale"))
    for late in met[1:]:
        with pytest.raises(FaultError, match="rank 1, rank 2 did not join work"):
            late.exchange("fresh")
    assert_they_meet(ranks)


def test_a_late_rank_fails_soon_but_one_that_skipped_the_call_waits(ranks, monkeypatch):
    monkeypatch.setattr(opening, "GRACE_S", 0)
    gives_up(ranks[0], lambda: ranks[0].meet("work", after_steps=7))
    with pytest.raises(FaultError, match="^rank 1 did not join work within 30 s"):
        ranks[1].meet("work", after_steps=7)
    assert_they_meet(ranks, after_steps=8)


def test_ranks_in_different_calls_all_say_so(ranks):
    def call(group):
        with pytest.raises(MismatchError, match="different calls"):
            group.meet("play" if group.rank == 2 else "work")
        with pytest.raises(MismatchError, match="different calls"):
            group.meet("work").exchange(None, "play" if group.rank == 2 else None)

    together(call, ranks)
    assert_they_meet(ranks)


@pytest.mark.parametrize("killed", [[0], [0, 1]])
def test_a_killed_process_s_offer_does_not_stand_in_for_its_successor(ranks, killed, monkeypatch):
    for rank in killed:
        Meeting(dist.PrefixStore("ep_comm", ranks[0].store), "offers/1", rank, 3, 60).come("an earlier run")
    has_come, come = threading.Event(), Meeting.come
    monkeypatch.setattr(Meeting, "come", lambda meeting, value: (come(meeting, value), has_come.set()))

    def restart(group):
        assert group.rank == 2 or has_come.wait(60)
        return group.meet("work").exchange(group.rank)

    assert together(restart, ranks) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("first", [False, True])
def test_the_first_wish_decides_for_all(ranks, first):
    assert [group.decide("go on?", first != bool(group.rank), 3) for group in ranks] == [first] * 3
    assert not ranks[0].store.num_keys()
