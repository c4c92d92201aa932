"""Experts after a loss: loaded into spare slots, moved off a rank that will leave, and handed to a newcomer."""

import dataclasses
import os
import signal
import time

import pytest
import torch

import ep_comm
from benchmarks.random_experts import random_weights
from ep_comm import ArgumentError, Experts, MoE
from ep_comm.testing import run_ranks, virtual_ranks
from ep_kernels.comm.layout import STALE_TABLE
from tests.layer.test_rebalance import assert_right, build, config, whole
from tests.recovery.common import fault_of

START = [[0, 1, 2], [0, 3, 4], [1, 2, 3]]
EVEN = [1.0] * 5


@pytest.mark.parametrize(
    "transport, backend, format", [("all_to_all", "torch", "int4_zeros"), ("one_sided", "triton", "float")]
)
def test_an_expert_with_no_copy_left_faults_until_it_is_loaded(transport, backend, format):
    weights = whole(format)

    def serve(comm):
        layer = build(comm, weights, START, backend)
        if comm.rank == 1:
            return None
        comm.recover(without=[1])
        assert layer.placement.lost_experts == [4]
        fault_of(lambda: (assert_right(layer, weights, float("inf")), layer.check()), match="picked expert 4")
        comm.recover()
        table, asked = ep_comm.balance(EVEN, 3, 3, layer.placement.table, without=[1]), []
        with pytest.raises(ArgumentError, match=r"experts \[4\], whose weights no rank holds; pass load"):
            layer.rebalance(table)
        with pytest.raises(ArgumentError, match=r"the weights lack experts \[4\]"):
            layer.rebalance(table, load=weights.select([0]))
        with pytest.raises(ArgumentError, match="load needs weights of the same shape, quantization and activation"):
            layer.rebalance(table, load=whole("int8"))
        layer.rebalance(table, load=lambda experts: asked.extend(experts) or weights.select(experts))
        assert layer.placement.lost_experts == [] and table[1] == []
        assert_right(layer, weights, 1e-5)
        return asked

    with virtual_ranks(config(), 3, transport, device="cpu") as ranks:
        first, _, last = ranks.run(serve)
    assert set(first + last) == {4}


def test_a_rank_is_emptied_before_it_leaves_or_is_filled_again():
    weights = whole()

    def serve(comm):
        layer = build(comm, weights, START)
        emptied = ep_comm.balance(EVEN, 3, 3, START, without=[0])
        for table in (emptied, START, emptied):
            layer.rebalance(table)
            assert list(layer.experts.expert_ids) == table[comm.rank]
            layer.experts.update(weights.select(table[comm.rank]))
            assert_right(layer, weights)
        if comm.rank:
            comm.recover(without=[0])
            assert layer.placement.lost_experts == []
            assert_right(layer, weights)

    with virtual_ranks(config(), 3, "all_to_all", device="cpu") as ranks:
        ranks.run(serve)


def test_an_empty_rank_takes_the_layers_scale_and_its_graphs_go_stale_when_it_is_filled():
    weights = whole("fp8_tensor")

    def serve(comm):
        placed = comm.place([[0, 1, 2], [0, 3, 4], []])
        blank = dataclasses.replace(weights.select([0, 1, 2]), global_scale=1.0)
        experts = Experts(blank if comm.rank == 2 else weights.select(placed.local_experts), "torch")
        if comm.rank == 2:
            experts.vacate()
        layer, table = MoE(comm, experts, placement=placed), placed.default_holder.table
        # As a graph that holds a masked batch would.
        placed.note_capture()
        table.note_capture()
        layer.rebalance(START)
        assert experts.global_scale == weights.global_scale != 1
        assert (table.fingerprint.item() == STALE_TABLE.value) == (comm.rank == 2)
        assert_right(layer, weights)

    with virtual_ranks(config(), 3, "all_to_all", device="cpu") as ranks:
        ranks.run(serve)


def test_balance_plans_for_the_ranks_that_remain():
    load = torch.arange(12.0) + 1
    table = ep_comm.balance(load, 5, 4, islands=[[0, 1], [2], [3, 4]], without=[2, 4])
    assert [table[rank] for rank in (0, 1, 3)] == ep_comm.balance(load, 3, 4, islands=[[0, 1], [2]])
    assert table[2] == table[4] == []
    for without, message in (
        (range(5), "leaves none"),
        ([5], "ranks from 0 to 4"),
        (3, "a list"),
        ([0, 1, 2], "2 ranks"),
    ):
        with pytest.raises(ArgumentError, match=message):
            ep_comm.balance(load, 5, 4, without=without)


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)
    return path.read_text()


def replace_rank_0(transport, folder):
    """The last process is no rank at first."""
    process = torch.distributed.get_rank()
    os.environ["EP_COMM_ISLAND"] = str(process % 3 // 2 * (transport == "two_level"))
    first_three, weights = torch.distributed.new_group([0, 1, 2], backend="gloo"), whole()
    weights = weights.to("cuda") if torch.cuda.is_available() else weights
    if process == 3:
        invitation = wait_for(folder / "invitation")
        with pytest.raises(ep_comm.MismatchError, match="the other ranks have dtype torch.float32"):
            ep_comm.rejoin(config(torch.bfloat16), invitation)
        with pytest.raises(ArgumentError, match="not a whole invitation"):
            ep_comm.rejoin(config(), invitation[:-9])
        comm = ep_comm.rejoin(config(), f"\ufeff{invitation[:50]}\r\n{invitation[50:]}\r\n")
        experts = Experts(random_weights("float", 3, dtype=torch.float32, bias=True, seed=1).to(comm.device), "torch")
        experts.vacate()
        [placement] = comm.placements
        layer = MoE(comm, experts, placement=placement)
    else:
        comm = ep_comm.connect(config(), first_three, transport)
        comm.place()
        first = build(comm, weights, START)
        layer = MoE(comm, first.experts, placement=first.placement)
        del first
        assert_right(layer, weights)
        comm.link.group.exchange(None)
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ArgumentError, match="only a rank that recover has dropped"):
            comm.invitation(0)
        comm.recover(without=[0])
        if comm.rank == 1:
            (folder / "draft").write_text(comm.invitation(0))
            (folder / "draft").rename(folder / "invitation")
        comm.recover(admit=0)
    assert comm.live_ranks == [0, 1, 2]
    assert_right(layer, weights, 1e-5)
    layer.rebalance(START)
    assert_right(layer, weights, 1e-5)
    comm.link.group.exchange(None)
    return comm.rank, layer.experts.expert_ids


@pytest.mark.parametrize("transport", ["two_level", "one_sided", "two_sided", "naive", "all_to_all"])
@pytest.mark.sample(1)
def test_a_new_process_takes_a_lost_ranks_place_and_gets_its_experts_from_the_others(device, transport, tmp_path):
    outcomes = run_ranks(replace_rank_0, 4, transport, tmp_path, device=device, may_die=[0], timeout_s=200)
    assert outcomes == [None, (1, (0, 3, 4)), (2, (1, 2, 3)), (0, (0, 1, 2))]
