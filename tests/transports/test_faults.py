"""Ranks that disagree, stall or die. Every rank must raise, and name the cause."""

import gc
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.comm import link
from ep_comm.testing import run_ranks
from tests.transports.common import (
    PEER_TRANSPORTS,
    SMALL,
    checked_round_trip,
    every_transport,
    inputs,
    meet,
    peer_transports,
    round_trip,
    run_cases,
    small,
    toy_experts,
)


def assert_faults(comm, message, error=ep_comm.FaultError, arguments=None, **options):
    """The step raises, at the latest in `check`; an output that it gave before that is NaN; and then `comm` is dead."""
    y = None
    with pytest.raises(error, match=message) as raised:
        batch = comm.prepare(*(arguments or inputs(comm, 3)), **options)
        y = comm.finalize(toy_experts(batch), batch)
        comm.check()
    assert y is None or y.isnan().all()
    with pytest.raises(ep_comm.FaultError, match="dead"):
        comm.prepare(*inputs(comm, 3))
    return raised.value


def other_format(comm):
    error = assert_faults(comm, "disagree about format", ValueError, format=["none", "mxfp8"][comm.rank])
    assert "'none'" in str(error) and "'mxfp8'" in str(error)


def other_global_scale(comm):
    error = assert_faults(comm, "disagree about global_scale", format="fp8_tensor", global_scale=[2, 0.5][comm.rank])
    assert "has 2" in str(error) and "has 0.5" in str(error)


def skipped_layer(comm):
    checked_round_trip(comm, [3, 2], tag=6)
    error = assert_faults(comm, "disagree about tag", tag=7 + comm.rank)
    assert "has 7" in str(error) and "has 8" in str(error)


def other_string_tag(comm):
    assert_faults(comm, f"disagree about tag.*'layers.{comm.rank}'", tag=f"layers.{comm.rank}")


def other_max_tokens(comm):
    assert_faults(comm, "disagree about max_tokens", max_tokens=[3, 8][comm.rank])


def other_placement(comm):
    comm.set_placement([[[0, 1], [2, 3]], [[3, 2, 1], [0]]][comm.rank])
    assert_faults(comm, "disagree about placement")


def bad_id(comm, expert):
    x, ids, weights = inputs(comm, 3)
    ids = ids.long()
    ids[2, 1] = expert if comm.rank == 1 else 0
    shown = expert if abs(expert) < 2**31 or comm.rank == 1 else r"\d+"
    assert assert_faults(comm, rf"rank 1 .*expert id {shown} ", ValueError, (x, ids, weights)).rank == 1


def id_too_large(comm):
    bad_id(comm, 4)


def id_too_small(comm):
    bad_id(comm, -2)


def id_that_would_wrap(comm):
    bad_id(comm, 2**32 + 1)


def bad_device_scale(comm):
    assert_faults(comm, "global_scale of 0", format="fp8_tensor", global_scale=torch.zeros(1, device=comm.device))


def over_capacity(comm):
    checked_round_trip(comm, [3, 2])
    error = [ep_comm.FaultError, ep_comm.ArgumentError][comm.rank]
    assert_faults(
        comm, ["rank 1 aborted prepare: ", ""][comm.rank] + "x has 18 tokens", error, inputs(comm, 3 + 15 * comm.rank)
    )


def wrong_shape(comm):
    x, ids, weights = inputs(comm, 3)
    assert_faults(
        comm, r"x must be .*\[3, 128\], not .*\[3, 64\]", ep_comm.Error, (x[:, : 128 >> comm.rank], ids, weights)
    )


def wrong_partial(comm):
    batch, y = comm.prepare(*inputs(comm, 3)), None
    with pytest.raises(ep_comm.Error, match=["rank 1 aborted finalize: ", ""][comm.rank] + "partial must be"):
        y = comm.finalize(toy_experts(batch)[:, comm.rank :], batch)
        comm.check()
    assert y is None or y.isnan().all()


def out_of_memory(comm):
    def fail(tensor):
        raise torch.OutOfMemoryError("no room for a copy")

    with pytest.MonkeyPatch.context() as patch:
        if comm.rank == 1:
            patch.setattr(link, "aligned", fail)
        assert_faults(comm, "no room for a copy", [ep_comm.FaultError, torch.OutOfMemoryError][comm.rank])


CASES = [
    out_of_memory,
    other_format,
    other_global_scale,
    skipped_layer,
    other_string_tag,
    other_max_tokens,
    other_placement,
    id_too_large,
    id_too_small,
    id_that_would_wrap,
    bad_device_scale,
    over_capacity,
    wrong_shape,
    wrong_partial,
]


@every_transport
def test_a_disagreement_or_a_bad_argument_raises_on_both_ranks(device, transport):
    run_cases(CASES, 2, transport, device)


def one_bad_device_scale(comm):
    scale = torch.full((1,), [2, torch.nan][comm.rank], device=comm.device)
    assert assert_faults(comm, "rank 1 .*global_scale of nan", format="fp8_tensor", global_scale=scale).rank == 1


@peer_transports
def test_a_scale_that_is_bad_on_one_rank_is_named_on_both(device, transport):
    run_cases([one_bad_device_scale], 2, transport, device, small(max_tokens_per_rank=64, ring_bytes=2**15))


def one_rank_waits_later(comm):
    """The ranks' next two batches then lie in opposite lanes, and have equal headers but for the order of calls."""
    batch, outputs = comm.prepare(*inputs(comm, 3)), []
    returning = comm.finalize_async(toy_experts(batch), batch)
    with pytest.raises(ep_comm.FaultError, match="order"):
        if comm.rank == 0:
            returning.wait()
        first = comm.prepare_async(*inputs(comm, 3, seed=1))
        returning.wait()
        second = comm.prepare_async(*inputs(comm, 3, seed=2))
        for pending in (first, second) if comm.rank == 0 else (second, first):
            batch = pending.wait()
            outputs.append(comm.finalize(toy_experts(batch), batch))
        comm.check()
    assert all(y.isnan().all() for y in outputs)


def opposite_finalizes(comm):
    batches = [comm.prepare(*inputs(comm, 2 + 3 * seed, seed)) for seed in range(2)]
    with pytest.raises(ep_comm.MismatchError, match="different orders"):
        comm.finalize(toy_experts(batches[comm.rank]), batches[comm.rank])


def opposite_finalizes_unread(islands):
    """On NCCL, two_level reads no header of a short step on the host. Here gloo is made to do the same."""
    os.environ["EP_COMM_ISLAND"] = str(dist.get_rank() % islands)
    config = small(max_in_flight=2, timeout_s=60)
    with ep_comm.connect(config, transport="two_level") as comm, pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(comm.link.transport.engine), "can_be_captured", True)
        # Loading a kernel would wait for the one that waits for the peer, until the timeout.
        checked_round_trip(comm, [3, 3], max_tokens=3)
        batches, y = [comm.prepare(*inputs(comm, 3, seed), max_tokens=3) for seed in range(2)], None
        with pytest.raises(ep_comm.MismatchError, match="different orders"):
            y = comm.finalize(toy_experts(batches[comm.rank]), batches[comm.rank])
            comm.check()
        return y is None or bool(y.isnan().all())


@pytest.mark.parametrize(
    ("islands", "device"), [(2, "cpu"), *(pytest.param(count, "cuda", marks=pytest.mark.gpu) for count in (1, 2))]
)
def test_opposite_finalizes_fault_where_the_host_reads_no_header(islands, device):
    assert run_ranks(opposite_finalizes_unread, 2, islands, device=device, timeout_s=240) == [True] * 2


@every_transport
def test_calls_in_different_orders_never_mix_batches(device, transport):
    cases = [opposite_finalizes] * (transport not in PEER_TRANSPORTS)
    run_cases([one_rank_waits_later, *cases], 2, transport, device, small(max_in_flight=2))


def connect_with_other_settings():
    rank = dist.get_rank()
    with pytest.raises(ep_comm.Error, match=["rank 1 aborted connect: ", ""][rank] + "device must be"):
        ep_comm.connect(SMALL, device=[None, "gpu"][rank])
    for field, values in {
        "hidden_size": (128, 256),
        "max_tokens_per_rank": (8, 16),
        "placement": ([[0, 1], [2, 3]], [[0, 2], [1, 3]]),
        "transport": ("one_sided", "naive"),
    }.items():
        config = SMALL if field == "transport" else small(**{field: values[rank]})
        with pytest.raises(ep_comm.MismatchError, match=field) as raised:
            ep_comm.connect(config, transport=values[rank] if field == "transport" else "one_sided")
        assert all(repr(value) in str(raised.value) for value in values)
    with ep_comm.connect(SMALL) as comm:
        checked_round_trip(comm, [3, 2])


def test_connect_names_the_field_and_both_values(device):
    run_ranks(connect_with_other_settings, 2, device=device)


def warm(transport, timeout_s, group=None, **changes):
    """A communicator whose tight timeout can't run out on a compile."""
    with ep_comm.connect(small(**changes), group, transport) as comm:
        checked_round_trip(comm, [3] * comm.size)
    comm = ep_comm.connect(small(timeout_s=timeout_s, **changes), group, transport)
    comm.warm_up(["none"])
    meet(comm)
    return comm


def late_rank(transport):
    with warm(transport, 10) as comm:
        time.sleep(0.4 * comm.rank)
        checked_round_trip(comm, [3, 2])
    with warm(transport, 1) as comm:
        time.sleep(3 * comm.rank)
        assert_faults(comm, "timed out: rank 1 " if transport in PEER_TRANSPORTS else "a collective of .* failed")
    assert torch.ones(4, device=comm.device).sum() == 4


@every_transport
def test_a_late_rank_is_waited_for_and_then_named(device, transport):
    run_ranks(late_rank, 2, transport, device=device)


def mapped_buffers():
    return Path("/proc/self/maps").read_text().count("memfd:ep_comm")


def lose_a_rank(transport, signal_number, mid_step):
    comm = warm(transport, 4)
    arguments = inputs(comm, 3)
    batch = comm.prepare(*arguments) if mid_step else None
    meet(comm)
    if comm.rank == 1:
        os.kill(os.getpid(), signal_number)
    y = None
    with pytest.raises(ep_comm.FaultError, match="(timed out:|from) rank 1 ") as raised:
        batch = batch or comm.prepare(*arguments)
        y = comm.finalize(toy_experts(batch), batch)
        comm.check()
    assert raised.value.rank == 1 and (y is None or y.isnan().all())
    with pytest.raises(ep_comm.FaultError, match="dead"):
        comm.check()
    comm.close()
    del batch, raised
    gc.collect()
    assert mapped_buffers() == 0

    survivors = dist.new_group([0, 2], use_local_synchronization=True)
    with ep_comm.connect(small(placement=[[3, 0], [1, 2]]), survivors, transport) as comm:
        checked_round_trip(comm, [3, 2])
    return "carried on"


@pytest.mark.diagonal
@every_transport
@pytest.mark.parametrize(
    ("signal_number", "mid_step"), [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGSTOP, True)]
)
def test_survivors_name_a_lost_rank_and_carry_on(device, transport, signal_number, mid_step):
    results = run_ranks(lose_a_rank, 3, transport, signal_number, mid_step, device=device, may_die=[1], timeout_s=120)
    assert results == ["carried on", None, "carried on"]
    assert not list(Path("/dev/shm").glob("*ep_comm*"))


def leave_early(transport):
    with pytest.raises((KeyError, ep_comm.FaultError), match="missing adapter") as raised:
        with ep_comm.connect(SMALL, transport=transport) as comm:
            if comm.rank == 1:
                raise KeyError("missing adapter")
            round_trip(comm, *inputs(comm, 3))
    return raised.type


@peer_transports
def test_an_exception_on_one_rank_reaches_the_others_in_words(device, transport):
    assert run_ranks(leave_early, 2, transport, device=device) == [ep_comm.FaultError, KeyError]


def take_garbled_headers(transport, garbage):
    """What NCCL may leave behind when it aborts: anything, with no error of its own."""
    comm = warm(transport, 4)
    headers = comm.link.transport._headers
    gather = headers.gather

    def garbled(message):
        messages, work = gather(message)
        return messages, lambda: (work(), messages[1].fill_(garbage))

    headers.gather = garbled
    with pytest.raises(ep_comm.FaultError, match="a collective.*aborted") as raised:
        comm.prepare(*inputs(comm, 3))
    comm.close()
    return raised.value.rank


@pytest.mark.parametrize(("transport", "garbage"), [("naive", 0), ("all_to_all", 7)])
def test_garbage_from_an_aborted_collective_blames_no_rank(transport, garbage):
    assert run_ranks(take_garbled_headers, 2, transport, garbage, device="cpu") == [None, None]
