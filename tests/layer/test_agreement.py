"""Ranks that call or rebalance different layers, come late, or stall."""

import datetime
import threading
from unittest import mock

import pytest
import torch.distributed as dist

import ep_comm
from ep_comm import Experts, FaultError, MismatchError, MoE
from ep_comm.checkpoints.sharding import shard
from ep_comm.layer.rebalancing import Rebalancing
from ep_comm.layer.transfer import Transfer
from ep_comm.ranks.group import Group
from ep_comm.ranks.meeting import Meeting
from ep_comm.testing import run_ranks
from tests.layer.test_moe_ranks import groups
from tests.layer.test_rebalance import AFTER, BEFORE, assert_right, build, config, on_two_ranks, tokens_of, whole


@pytest.mark.parametrize("tags", [(None, None), (0, 1), ("same", "same")])
@pytest.mark.parametrize("share_a_placement", [False, True])
def test_rebalancing_layers_in_different_orders_moves_nothing(share_a_placement, tags):
    weights = whole(), whole(seed=1)

    def cross(comm):
        places = [comm.place(BEFORE) for _ in range(2)]
        layers = [
            MoE(comm, Experts(own.select(BEFORE[comm.rank])), tag=tag, placement=places[n * (not share_a_placement)])
            for n, (own, tag) in enumerate(zip(weights, tags, strict=True))
        ]
        for layer in layers[:: 1 - 2 * comm.rank]:
            with pytest.raises(MismatchError, match="different layers"):
                layer.rebalance(AFTER)
        for layer, own in zip(layers, weights, strict=True):
            assert layer.placement.table == BEFORE
            assert_right(layer, own)
        with pytest.raises(MismatchError, match="different calls"):
            layers[0].rebalance(AFTER) if comm.rank else comm.place(AFTER)
        layers[0].rebalance(AFTER)
        assert_right(layers[0], weights[0])

    on_two_ranks(cross)


def test_layers_with_no_tag_fault_when_ranks_call_different_ones():
    def cross(comm):
        layers = [build(comm, whole(seed=seed)) for seed in range(2)]
        with pytest.raises(MismatchError, match="disagree about tag"):
            layers[comm.rank](*tokens_of(comm))

    on_two_ranks(cross)


def impatient_after(meetings, rank):
    """`rank` gives up at once on every meeting past the first few, so that no test waits for a clock."""
    verdict, seen = Meeting.verdict, []

    def hurried(meeting, deadline, *others):
        if meeting._rank == rank:
            seen.append(meeting)
            deadline = deadline if len(seen) <= meetings else 0
        return verdict(meeting, deadline, *others)

    return mock.patch.object(Meeting, "verdict", hurried)


@pytest.mark.parametrize("mishap", ["late", "skips", "stalls after the transfer"])
def test_a_rebalance_that_one_rank_misses_fails_on_all_and_can_be_tried_again(mishap, monkeypatch):
    weights, has_given_up, layers, run = whole(), threading.Event(), {}, Transfer.run

    def stall(transfer, *arguments):
        run(transfer, *arguments)
        assert transfer._group.rank == 0 or has_given_up.wait(60)

    def miss(comm):
        if comm.rank and mishap == "late":
            assert has_given_up.wait(60)
        if not comm.rank or mishap != "skips":
            with pytest.raises(FaultError, match="rank 1 did not join rebalance"):
                layers[comm.rank].rebalance(AFTER)
        has_given_up.set()

    def go_on(comm):
        layer = layers[comm.rank]
        assert layer.placement.table == BEFORE
        assert_right(layer, weights)
        layer.rebalance(AFTER)
        assert_right(layer, weights)

    with ep_comm.testing.virtual_ranks(config(), 2, "all_to_all", device="cpu") as ranks:
        layers |= enumerate(ranks.run(build, weights))
        with monkeypatch.context() as patch, impatient_after(3 * mishap.startswith("stalls"), rank=0):
            patch.setattr(Transfer, "run", stall)
            patch.setattr("ep_comm.ranks.opening.GRACE_S", 60 * mishap.startswith("stalls"))
            ranks.run(miss)
        ranks.run(go_on)


def _on_a_grid():
    ep_group, tp_group = groups(2)
    rank, weights = dist.get_rank(), [whole(seed=seed, intermediate=128) for seed in range(2)]

    # Only one rank of each communicator tries to connect, and gives up.
    if ep_group.rank() == 0:
        with mock.patch.object(Meeting, "verdict", lambda meeting, _, real=Meeting.verdict: real(meeting, 0)):
            with pytest.raises(FaultError, match="rank 1 did not join connect"):
                ep_comm.connect(config(), ep_group)
    dist.barrier()

    with ep_comm.connect(config(), ep_group) as comm:
        layers = [build(comm, shard(own, tp_group.rank(), 2), tp_group=tp_group) for own in weights]
        with pytest.raises(MismatchError, match="different layers"):
            layers[tp_group.rank()].rebalance(AFTER)

        # Ranks 2 and 3 learn that all have their weights only after rank 0 has timed out on rank 1.
        exchange, conclude, store, calls = Group.exchange, Rebalancing._conclude, dist.group.WORLD.get_group_store(), []

        def stalling(group, value):
            calls.append(group)
            if len(calls) > 3 and group.process_group is tp_group:
                if rank == 0:
                    group.setup_timeout = datetime.timedelta(seconds=0.5)
                else:
                    store.wait(["has given up"])
            return exchange(group, value)

        def concluding(rebalancing, *arguments, **keywords):
            writes = conclude(rebalancing, *arguments, **keywords)
            store.set("has given up", "yes")
            return writes

        with mock.patch.object(Group, "exchange", stalling), mock.patch.object(Rebalancing, "_conclude", concluding):
            with pytest.raises(FaultError):
                layers[0].rebalance(AFTER)
        for layer, own in zip(layers, weights, strict=True):
            assert layer.placement.table == BEFORE
            assert_right(layer, own)
        layers[0].rebalance(AFTER)
        assert_right(layers[0], weights[0])
    return True


def test_all_ranks_of_a_grid_move_or_none_does():
    assert run_ranks(_on_a_grid, 4, device="cpu", timeout_s=120) == [True] * 4
