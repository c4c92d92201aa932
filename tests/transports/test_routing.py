"""Routing, padding, placement, and the ways to call a step."""

import pytest
import torch

import ep_comm
from ep_comm.testing import run_ranks, virtual_ranks
from ep_comm.transports.peer import one_sided
from ep_kernels.comm.tiles import MOST_SHORT_ROWS
from tests.transports.common import (
    SMALL,
    assert_batch,
    assert_exact,
    assert_output,
    checked_round_trip,
    every_transport,
    inputs,
    on_ranks,
    peer_transports,
    poison,
    round_trip,
    run_cases,
    scale_for,
    small,
    toy_experts,
)


def stale_rows_never_return(comm):
    fresh = checked_round_trip(comm, [1, 3], "mxfp8_swizzled", seed=2)
    poison(comm)
    checked_round_trip(comm, [8, 8], "mxfp8_swizzled", seed=1)
    batch = comm.prepare(*inputs(comm, [1, 3][comm.rank], seed=2), "mxfp8_swizzled")
    assert_batch(comm, batch, [1, 3], "mxfp8_swizzled", seed=2)
    assert_exact(comm.finalize(toy_experts(batch), batch), fresh)


def padding_is_sent_nowhere(comm):
    x, _, _ = inputs(comm, 3)
    ids = torch.tensor([[-1, -1], [0, -1], [3, -1]], device=comm.device)
    batch = comm.prepare(x, ids, torch.where(ids < 0, float("nan"), 0.5))
    assert 0 not in batch.source[:, 1]
    factors = torch.tensor([[0], [0.5], [2]], device=comm.device)
    assert_exact(comm.finalize(toy_experts(batch), batch), (x * factors).to(x.dtype))


def repeated_picks_each_count(comm):
    x, ids, weights = inputs(comm, 2)
    assert_exact(round_trip(comm, x, ids.fill_(1), weights.fill_(0.5)), 2 * x)


def nan_stays_in_its_token(comm):
    for format in ("none", "mxfp8_swizzled", "nvfp4_swizzled", "fp8_token"):
        x, ids, weights = inputs(comm, 4)
        ids.clamp_(min=0)
        x[1, 3], x[2, 100] = float("nan"), float("inf")
        y = round_trip(comm, x, ids, weights, format)
        assert y[1, 3].isnan() and y[[0, 3]].isfinite().all()
        assert_output(comm, y[[0, 3]], x[[0, 3]], ids[[0, 3]], weights[[0, 3]], format)


def dead_rows_can_be_zeroed(comm):
    poison(comm)
    batch = comm.prepare(*inputs(comm, [3, 2][comm.rank]), zero_dead_rows=True)
    assert_batch(comm, batch, [3, 2], "none")
    assert not batch.activations.values[batch.source[:, 0] < 0].any()
    comm.finalize(batch.expert_output, batch)


def max_tokens_bounds_the_rows(comm):
    batch = comm.prepare(*inputs(comm, 1), max_tokens=1)
    assert len(batch.topk_ids) <= 2
    comm.finalize(batch.expert_output, batch)
    checked_round_trip(comm, [0, 0], max_tokens=0)


def out_may_alias_partial(comm):
    x, ids, weights = inputs(comm, 2)
    ids[:] = torch.tensor([0, 3])
    batch = comm.prepare(x, ids, weights, max_tokens=2)
    partial = torch.empty_like(batch.expert_output)
    out = partial.copy_(toy_experts(batch))[:2]
    assert comm.finalize(partial, batch, out=out) is out
    assert_output(comm, out, x, ids, weights)
    batch, strided = comm.prepare(x, ids, weights), x.new_empty(2, 256)[:, ::2]
    assert_output(comm, comm.finalize(toy_experts(batch), batch, out=strided), x, ids, weights)
    assert_output(comm, strided, x, ids, weights)


def a_result_in_the_rows_outlasts_them_or_is_refused(comm):
    x, ids, weights = inputs(comm, 2)
    ids[:] = torch.tensor([0, 3])

    def result_in_the_rows(**options):
        batch = comm.prepare(x, ids, weights, **options)
        in_place = batch.activations.values.copy_(toy_experts(batch))
        return comm.finalize(in_place, batch, out=in_place[:2])

    for options in ({"exact": True}, {"exact": True, "layout": "sorted"}):
        out = result_in_the_rows(**options)
        checked_round_trip(comm, [2] * comm.size, seed=1, **options)
        assert_output(comm, out, x, ids, weights)
    with pytest.raises(ValueError, match="out lies in a batch's memory"):
        result_in_the_rows(max_tokens=2)


def a_device_scale_is_read_each_step(comm):
    arguments, scale = inputs(comm, 3), torch.ones((), device=comm.device)
    for value in (2.0, 0.75):
        batch = comm.prepare(*arguments, "nvfp4_swizzled", scale.fill_(value) if comm.rank else value)
        scale.fill_(99)
        assert_output(comm, comm.finalize(toy_experts(batch), batch), *arguments, "nvfp4_swizzled", value)


def placement_changes_between_steps(comm):
    assert comm.local_experts == [[0, 1], [2, 3]][comm.rank]
    for placement, own in [("round_robin", [[0, 2], [1, 3]]), ([[], [3, 1, 0, 2]], None), ([[2], [1]], None)]:
        comm.set_placement(placement)
        assert comm.local_experts == (own or placement)[comm.rank]
        comm.expert_load.zero_()
        arguments = inputs(comm, 8)
        batch = comm.prepare(*arguments)
        assert_batch(comm, batch, [8, 8], "none")
        assert_output(comm, comm.finalize(toy_experts(batch), batch), *arguments)
        picks = torch.cat([inputs(comm, 8, rank=rank)[1] for rank in range(2)])
        assert comm.expert_load.tolist() == [(picks == e).sum() * (e in comm.local_experts) for e in range(4)]


def calls_out_of_order_are_refused_and_harmless(comm):
    arguments = inputs(comm, 2)
    batch = comm.prepare(*arguments)
    with pytest.raises(ValueError, match="max_in_flight=1"):
        comm.prepare(*arguments)
    with pytest.raises(ValueError, match="between steps"):
        comm.set_placement("round_robin")
    partial = toy_experts(batch)
    assert_output(comm, comm.finalize(partial, batch), *arguments)
    with pytest.raises(ValueError, match="stale"):
        comm.finalize(partial, batch)
    current = comm.prepare(*arguments)
    with pytest.raises(ValueError, match="stale"):
        comm.finalize(partial, batch)
    assert_output(comm, comm.finalize(toy_experts(current), current), *arguments)


def inference_mode_mixes_with_normal_mode(comm):
    with torch.inference_mode():
        checked_round_trip(comm, [3, 2])
    batch = comm.prepare(*inputs(comm, 2))
    comm.finalize(batch.expert_output.zero_(), batch)


CASES = [
    stale_rows_never_return,
    padding_is_sent_nowhere,
    repeated_picks_each_count,
    nan_stays_in_its_token,
    dead_rows_can_be_zeroed,
    max_tokens_bounds_the_rows,
    out_may_alias_partial,
    a_result_in_the_rows_outlasts_them_or_is_refused,
    a_device_scale_is_read_each_step,
    placement_changes_between_steps,
    calls_out_of_order_are_refused_and_harmless,
    inference_mode_mixes_with_normal_mode,
]


@every_transport
def test_two_ranks(device, transport):
    run_cases(CASES, 2, transport, device)


def hot_ranks(comm):
    assert comm.placement == [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]
    for experts in ([0, 1], [8, 9]):
        x, ids, weights = inputs(comm, 8)
        ids[:] = torch.tensor(experts)
        batch = comm.prepare(x, ids, weights)
        assert (batch.source[:, 0] >= 0).sum() == 32 * (experts[0] in comm.local_experts)
        assert_output(comm, comm.finalize(toy_experts(batch), batch), x, ids, weights)


@every_transport
def test_all_tokens_to_one_rank_with_uneven_experts(device, transport):
    on_ranks(hot_ranks, 4, transport, device, config=small(num_experts=10, ring_bytes=2**15))


def two_batches_overlap(comm):
    counts = [[8, 5], [2, 7]]
    first, second = (inputs(comm, counts[seed][comm.rank], seed) for seed in range(2))
    tokens = torch.arange(len(first[0]), device=comm.device)
    extras = {"lora": (100 * comm.rank + tokens).int(), "pair": torch.stack((tokens, -tokens), 1).double()}
    for _ in range(2):
        pending = comm.prepare_async(*first, "mxfp8", tag="a", extras=extras), comm.prepare_async(*second, tag="b")
        with pytest.raises(ValueError, match="max_in_flight=2"):
            comm.prepare(*first)
        batches = pending[0].wait(), pending[1].wait()
        assert pending[0].wait() is batches[0] and not batches[1].extras
        assert_batch(comm, batches[0], counts[0], "mxfp8", seed=0)
        assert_batch(comm, batches[1], counts[1], "none", seed=1)
        rank, token = batches[0].source.clamp(min=0).unbind(1)
        assert_exact(batches[0].extras["lora"], 100 * rank + token)
        assert_exact(batches[0].extras["pair"], torch.stack((token, -token), 1).double())
        returning = [comm.finalize_async(toy_experts(batch), batch) for batch in reversed(batches)]
        assert_output(comm, returning[1].wait(), *first, "mxfp8")
        assert_output(comm, returning[0].wait(), *second)


@every_transport
def test_two_batches_in_flight_with_extras(device, transport):
    on_ranks(two_batches_overlap, 2, transport, device, config=small(max_in_flight=2, extra_bytes=20))


def same_partials_on_each_transport():
    outputs = []
    for transport in ("all_to_all", "one_sided", "two_sided"):
        with ep_comm.connect(small(num_experts=9, top_k=6, ring_bytes=2**15), transport=transport) as comm:
            x, ids, weights = inputs(comm, 8)
            batch = comm.prepare(x, ids, weights)
            # Sizes so far apart that any other order of additions gives other bits.
            partial = batch.activations.dequantize() * [2.0**30, -(2.0**30), 1.0][comm.rank]
            outputs.append(comm.finalize(partial, batch))
    everywhere = torch.stack([(ids // 3 == rank).any(1) for rank in range(3)]).all(0)
    assert everywhere.any()
    assert_exact(outputs[0][everywhere], x[everywhere])
    assert_exact(outputs[1], outputs[0])
    assert_exact(outputs[2], outputs[0])


def test_sums_are_added_in_rank_order_on_every_ordered_transport(device):
    run_ranks(same_partials_on_each_transport, 3, device=device)


@every_transport
def test_virtual_ranks(device, transport):
    with virtual_ranks(SMALL, 2, transport, device=device) as ranks:
        outputs = ranks.run(checked_round_trip, [8, 3], "nvfp4_swizzled")
    assert [len(y) for y in outputs] == [8, 3]


@every_transport
def test_a_single_rank_needs_no_process_group(device, transport):
    with ep_comm.connect(SMALL, transport=transport, device=device) as comm:
        assert (comm.rank, comm.size, comm.local_experts) == (0, 1, [0, 1, 2, 3])
        checked_round_trip(comm, [5], "mxfp8_swizzled")


@pytest.mark.parametrize("share", [1, 2, 3])
def test_any_split_of_the_sending_between_programs(monkeypatch, share):
    monkeypatch.setattr(one_sided, "_LARGEST_SHARE", share)
    with virtual_ranks(small(max_tokens_per_rank=130), 2, device="cpu") as ranks:
        ranks.run(checked_round_trip, [130, 65], "mxfp8_swizzled")


def long_and_short_batches(comm, formats):
    for format in formats:
        for counts in ([MOST_SHORT_ROWS // 2 + 1, 70], [3, 5]):
            poison(comm)
            comm.expert_load.zero_()
            arguments = inputs(comm, counts[comm.rank])
            batch = comm.prepare(*arguments, format, scale_for(format), max_tokens=max(counts))
            assert_batch(comm, batch, counts, format)
            assert_output(comm, comm.finalize(toy_experts(batch), batch), *arguments, format)
            assert_exact(comm.expert_load, batch.topk_ids[batch.topk_ids >= 0].bincount(minlength=300))


@pytest.mark.sample(2)
@pytest.mark.parametrize("formats", [ep_comm.FORMATS[turn::6] for turn in range(6)], ids="-".join)
def test_long_batches_have_kernels_of_their_own(device, formats):
    """With more experts than one histogram has bins and, on a GPU, rows that take the most warps."""
    config = small(hidden_size=160 if device.type == "cpu" else 8256, num_experts=300, max_tokens_per_rank=1100)
    with virtual_ranks(config, 2, "one_sided", device=device) as ranks:
        for comm in ranks:
            comm.warm_up(formats)
        ranks.run(long_and_short_batches, formats)


@peer_transports
def test_more_ranks_than_picks(device, transport):
    with virtual_ranks(small(num_experts=20, top_k=3, max_tokens_per_rank=2), 9, transport, device=device) as ranks:
        ranks.run(checked_round_trip, [2, 1, 0] * 3)


@pytest.mark.slow
@peer_transports
def test_the_stated_limits_hold_at_72_ranks(transport):
    config = ep_comm.Config(16384, 1024, 32, max_tokens_per_rank=1, timeout_s=3000)
    with virtual_ranks(config, 72, transport, device="cpu") as ranks:
        ranks.run(checked_round_trip, [int(rank % 24 == 23) for rank in range(72)])
