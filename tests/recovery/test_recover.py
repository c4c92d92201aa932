"""`recover` on virtual ranks, where a rank is lost by closing or by falling silent."""

import threading
import time

import pytest
import torch

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.ranks.regrouping import Regrouping
from ep_comm.testing import virtual_ranks
from tests.recovery.common import fault_of, go_on, results, step, two_steps_in_flight, with_copies
from tests.transports.common import every_transport, inputs, peer_transports


def ranks_on(transport, count, device="cpu", islands=2, **changes):
    islands = islands if transport == "two_level" else 1
    return virtual_ranks(with_copies(count, **changes), count, transport, device=device, islands=islands)


@every_transport
@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("by_pick", [False, True])
@pytest.mark.diagonal
def test_the_others_name_a_rank_that_goes_with_a_batch_open_and_go_on(transport, lost, by_pick):
    def serve(comm):
        step(comm)
        if comm.rank == lost:
            comm.prepare(*inputs(comm, 2))
            return comm.close()
        fault = fault_of(step, comm)
        assert fault.rank == lost
        comm.recover(without=[fault.rank])
        assert comm.live_ranks == [rank for rank in range(3) if rank != lost] and comm.placement[lost] == []
        step(comm, 8)
        step(comm, 1, max_tokens=1)
        two_steps_in_flight(comm, 1, layout="masked", max_tokens=2)
        assert comm.stats().steps >= 5

    with ranks_on(transport, 3, max_in_flight=2, batch_invariant=by_pick) as ranks:
        ranks.run(serve)


@pytest.mark.parametrize("lost", [[1], [2, 3]], ids=["a gateway", "an island"])
def test_two_level_takes_other_gateways(lost):
    def serve(comm):
        if comm.rank not in lost:
            comm.recover(without=lost)
            step(comm, 8)
            step(comm, 2, max_tokens=2, layout="sorted")

    with ranks_on("two_level", 4) as ranks:
        ranks.run(serve)


@every_transport
def test_all_ranks_try_again_after_a_bad_call_and_the_old_steps_stay_ended(transport):
    def serve(comm):
        x, ids, weights = inputs(comm, 2)
        batch, arriving = comm.prepare(x, ids, weights), comm.prepare_async(x, ids, weights)
        with pytest.raises(ep_comm.Error):
            comm.finalize(results(batch)[:, : 128 - comm.rank], batch)
        comm.recover()
        with pytest.raises(ep_comm.ArgumentError, match="under way when recover was called"):
            arriving.wait()
        with pytest.raises(ep_comm.ArgumentError, match="stale or foreign"):
            comm.finalize(x, batch)
        two_steps_in_flight(comm, 0)

    with ranks_on(transport, 2, max_in_flight=2) as ranks:
        ranks.run(serve)


@every_transport
def test_a_pick_with_no_copy_left_is_a_fault_that_blames_no_rank(transport):
    def serve(comm):
        if comm.rank == 2:
            return
        comm.recover(without=[2])
        x, ids, weights = inputs(comm, 2)
        for tokens in (1, 2):
            with pytest.raises(ep_comm.FaultError, match="rank 1 .*picked expert 0, whose last copy") as raised:
                batch = comm.prepare(
                    x[:1], torch.full_like(ids[:1], 1 - comm.rank), weights[:1], max_tokens=4 * tokens - 3
                )
                assert comm.finalize(results(batch), batch).isnan().all()
                comm.check()
            assert raised.value.rank is None
            comm.recover()
        # Expert 3 was never served, and still adds zero.
        batch = comm.prepare(x, torch.tensor([[2, 3]] * 2), weights)
        assert torch.equal(comm.finalize(results(batch), batch), 3 * x * weights[:, :1])

    with ranks_on(transport, 3, placement=[[1], [2], [0]]) as ranks:
        ranks.run(serve)


@every_transport
@pytest.mark.sample(3)
def test_a_rank_that_was_dropped_while_it_was_slow_faults_and_harms_nobody(transport):
    recovered, has_woken = threading.Barrier(3), threading.Barrier(3)

    def serve(comm):
        batch = comm.prepare(*inputs(comm, 8))
        if comm.rank == 1:
            recovered.wait()
            with pytest.raises(ep_comm.FaultError, match="has gone on without this rank") as raised:
                comm.finalize(results(batch), batch)
                comm.check()
            fault_of(comm.recover, without=[raised.value.rank], match="this rank is the one that was lost")
            fault_of(comm.recover, without=[0], match="has gone on without this rank")
            has_woken.wait()
            return
        comm.recover(without=[1])
        arguments = inputs(comm, 8, seed=1)
        batch = comm.prepare(*arguments)
        recovered.wait()
        has_woken.wait()
        y = comm.finalize(results(batch), batch)
        assert torch.equal(y, arguments[0] * ((arguments[1] + 1) * arguments[2]).sum(1, keepdim=True))
        step(comm)

    with ranks_on(transport, 3, batch_invariant=True) as ranks:
        ranks.run(serve)


def test_ranks_that_disagree_about_who_is_gone_all_raise_and_can_try_again():
    def serve(comm):
        if comm.rank == 3:
            return None
        error = fault_of(comm.recover, without=[3] * (comm.rank != 1))
        fault_of(step, comm, match="dead until recover has succeeded")
        comm.recover(without=[3])
        step(comm)
        return error

    with ranks_on("all_to_all", 4) as ranks:
        ranks[3].close()
        errors = ranks.run(serve)
    assert errors[1].rank == 3 and "rank 3, which has died or closed" in str(errors[1])
    assert {errors[0].rank, errors[2].rank} <= {None, 3}


def test_two_ranks_cannot_both_go_on_without_each_other():
    with ranks_on("one_sided", 2) as ranks:
        ranks[0].recover(without=[1])
        fault_of(ranks[1].recover, without=[0], match="rank 0 has gone on without this rank")
        with pytest.raises(ep_comm.ArgumentError, match="rank 1 is lost, so its list in the placement must be empty"):
            ranks[0].place([[0, 1], [2, 3]])
        assert ranks[0].place().table == [[0, 1, 2, 3], []]


@pytest.mark.parametrize("arguments", [{"without": 1}, {"without": [2]}, {"without": ["0"]}, {"admit": True}])
def test_bad_arguments_leave_the_communicator_usable(arguments):
    with ep_comm.connect(with_copies(1, placement=None), transport="naive", device="cpu") as comm:
        with pytest.raises(ep_comm.ArgumentError, match=next(iter(arguments))):
            comm.recover(**arguments)
        step(comm)


@peer_transports
def test_the_addresses_that_a_graph_holds_stay_the_same(transport):
    def serve(comm):
        before = [lane.addresses for lane in comm.link.transport.lanes]
        if comm.rank:
            comm.recover(without=[0])
            assert [lane.addresses for lane in comm.link.transport.lanes] == before

    with ranks_on(transport, 3) as ranks:
        ranks.run(serve)


@every_transport
@pytest.mark.sample(3)
def test_ranks_that_are_in_a_step_learn_whom_another_has_dropped(transport):
    def serve(comm):
        if comm.rank == 0:
            comm.recover(without=[2])
        elif comm.rank == 1:
            while not comm.link.roster.claim_of_another():
                next(comm.link.roster.looks())
                time.sleep(0.01)
            assert fault_of(step, comm).rank == 2
            comm.recover(without=[2])
        if comm.rank < 2:
            step(comm)

    with ranks_on(transport, 3, timeout_s=3) as ranks:
        ranks.run(serve)


def test_ranks_that_disagree_come_to_leave_out_what_any_of_them_does():
    def serve(comm):
        if comm.rank < 2:
            go_on(comm, ep_comm.FaultError("", [2, None][comm.rank]))
        elif comm.rank == 2:
            fault_of(comm.recover)
        return comm.live_ranks

    with ranks_on("all_to_all", 3) as ranks:
        assert ranks.run(serve)[:2] == [[0, 1]] * 2


def test_a_recording_ends_at_recover_and_shows_no_fault(tmp_path):
    def serve(comm):
        step(comm)
        arriving = comm.prepare_async(*inputs(comm, 2))
        if comm.rank == 0:
            arriving.wait()
        comm.recover()
        step(comm, seed=1)

    with pytest.warns(RuntimeWarning, match="stopped recording: the ranks called recover"), ep_comm.record(tmp_path):
        with ranks_on("one_sided", 2) as ranks:
            ranks.run(serve)
    assert not diagnose(tmp_path).findings


def test_a_rank_that_is_merely_behind_when_another_dies_in_recover_is_not_named():
    def serve(comm):
        if comm.rank == 2:
            Regrouping(comm.link.roster, comm.link.group, range(3))._meet()
            return comm.link.roster.mailbox.close()
        if comm.rank == 0:
            moved = comm.link.group.moved
            comm.link.group.moved = lambda *arguments: has_given_up.wait() and moved(*arguments)
        fault = fault_of(comm.recover)
        has_given_up.set()
        return fault.rank

    has_given_up = threading.Event()
    with ranks_on("all_to_all", 3) as ranks:
        assert ranks.run(serve) == [2, 2, None]
