"""One-sided steps of one or two tokens a rank, which go in flagged words."""

import contextlib
import signal

import pytest
import torch

import ep_comm
from ep_comm.testing import run_ranks, virtual_ranks
from ep_kernels.comm import layout
from tests.launches import launched_kernels
from tests.transports import test_faults
from tests.transports.common import (
    assert_batch,
    assert_exact,
    assert_output,
    checked_round_trip,
    inputs,
    poison,
    run_cases,
    scale_for,
    small,
    toy_experts,
)

WIDE = small(hidden_size=2336, num_experts=6, top_k=3)


@pytest.mark.parametrize(("max_tokens", "is_small"), [(1, True), (2, True), (3, False), (None, False)])
def test_max_tokens_alone_chooses_the_protocol(max_tokens, is_small):
    with virtual_ranks(small(), 2, "one_sided", device="cpu") as ranks, launched_kernels() as names:
        ranks.run(lambda comm: checked_round_trip(comm, [1, 0], max_tokens=max_tokens))
    assert {name.startswith("small") for name in names if "farewell" not in name} == {is_small}


@pytest.mark.sample(7)
@pytest.mark.parametrize("format", ep_comm.FORMATS)
def test_every_row_arrives_in_every_format(device, format):
    def body(comm):
        for seed, counts in enumerate([(2, 0, 1), (1, 1, 1)]):
            poison(comm)
            arguments = inputs(comm, counts[comm.rank], seed)
            batch = comm.prepare(*arguments, format, scale_for(format), max_tokens=max(counts))
            comm.check()
            assert_batch(comm, batch, counts, format, seed)
            assert_output(comm, comm.finalize(toy_experts(batch), batch), *arguments, format)

    with virtual_ranks(WIDE, 3, "one_sided", device=device) as ranks:
        ranks.run(body)


def test_no_bit_pattern_is_mistaken_for_a_flag_or_its_absence(device):
    """Both ways, as fp32: zeros, all ones, and each of the flags that these steps use."""
    patterns = torch.tensor([0, -1, 1, 2, 3, 2**31 - 1, -(2**31), 0x01010101], dtype=torch.int32).repeat(2, 16)

    def body(comm):
        ids = torch.tensor([[2 - 2 * comm.rank, -1]] * 2, device=device)
        for turn in range(3):
            bits = patterns.roll(turn, 1).to(device)
            x = bits.view(torch.float32)
            batch = comm.prepare(x, ids, torch.ones(2, 2, device=device), max_tokens=2, extras={"bits": bits[:, :8]})
            live = batch.source[:, 0] >= 0
            assert_exact(batch.activations.values.view(torch.int32)[live], bits)
            assert_exact(batch.extras["bits"][live], bits[:, :8])
            assert_exact(comm.finalize(batch.activations.values, batch), x)

    with virtual_ranks(small(dtype=torch.float32, extra_bytes=32), 2, "one_sided", device=device) as ranks:
        ranks.run(body)


def test_a_word_from_an_earlier_period_is_never_taken(device, monkeypatch):
    """Flags repeat, so every word is cleared once in each period. The larger step in between uses none."""
    monkeypatch.setattr(layout, "FLAG_PERIOD", 2)

    def body(comm):
        for seed, counts in enumerate([(2, 2), (1, 0), (5, 3), (2, 2), (0, 1), (2, 2)]):
            checked_round_trip(comm, counts, seed=seed, max_tokens=max(counts))
            comm.link.group.exchange(None)
            lane, sizes = comm.link.transport.lanes[0], comm.link.transport.layout
            flags = lane.shared[sizes.small_headers : sizes.side].view(torch.int32)[1::2].cpu()
            records, sums = flags.tensor_split([(sizes.small_sums - sizes.small_headers) // 8])
            if seed in (1, 4):
                assert not records.any()
            elif seed in (3, 5):
                assert set(sums.tolist()) == {0, 1}
            comm.link.group.exchange(None)

    with virtual_ranks(small(), 2, "one_sided", device=device) as ranks:
        ranks.run(body)


@pytest.mark.parametrize("layout", ["rows", "sorted", "masked"])
def test_halves_in_two_lanes_and_an_output_over_the_sums(device, layout):
    def body(comm):
        arguments = [inputs(comm, 2 - comm.rank * seed, seed) for seed in range(2)]
        pending = [comm.prepare_async(*own, max_tokens=2, layout=layout, zero_dead_rows=True) for own in arguments]
        batches = [each.wait() for each in pending]
        for batch in batches:
            gains = ((batch.topk_ids + 1) * batch.topk_weights).sum(-1, keepdim=True)
            batch.expert_output.copy_(batch.activations.dequantize() * gains)
        first = comm.finalize_async(batches[0].expert_output, batches[0])
        partial = batches[1].expert_output.clone()
        second = comm.finalize(partial, batches[1], partial.view(-1, 128)[: len(arguments[1][0])])
        for y, own in zip((first.wait(), second), arguments, strict=True):
            assert_output(comm, y, *own)

    with virtual_ranks(small(max_in_flight=2, dtype=torch.float32), 2, "one_sided", device=device) as ranks:
        ranks.run(body)


def one_small_and_one_larger(comm):
    error = test_faults.assert_faults(
        comm, "disagree about max_tokens", arguments=inputs(comm, 1), max_tokens=2 + comm.rank
    )
    assert comm.rank or ("has 2" in str(error) and "has 3" in str(error))


def two_small_sizes(comm):
    test_faults.assert_faults(comm, "disagree about max_tokens", arguments=inputs(comm, 1), max_tokens=1 + comm.rank)


def test_ranks_that_choose_differently_name_max_tokens(device):
    run_cases([one_small_and_one_larger, two_small_sizes], 2, "one_sided", device)


def with_all_steps_small(body, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "MOST_SMALL_TOKENS", 8)
        patch.setattr(layout, "MOST_SMALL_ROWS", 32)
        with launched_kernels() as names:
            result = body(*args)
    assert "small_dispatch_kernel" in names and "dispatch_kernel" not in names
    return result


def every_fault():
    for case in test_faults.CASES:
        with ep_comm.connect(small(), transport="one_sided") as comm:
            case(comm)


def test_every_fault_check_holds(device):
    run_ranks(with_all_steps_small, 2, every_fault, device=device, timeout_s=400)


@pytest.mark.sample(1)
@pytest.mark.parametrize("mid_step", [True, False])
def test_survivors_name_a_lost_rank(device, mid_step):
    arguments = test_faults.lose_a_rank, "one_sided", signal.SIGKILL, mid_step
    results = run_ranks(with_all_steps_small, 3, *arguments, device=device, may_die=[1], timeout_s=120)
    assert results == ["carried on", None, "carried on"]


@pytest.mark.parametrize("half", ["dispatch", "return"])
def test_a_rank_that_dies_between_its_flag_and_its_words_is_named(device, half):
    """Only its first sender runs, which raises the flag."""
    with virtual_ranks(small(timeout_s=1), 2, "one_sided", device=device) as ranks:
        for comm in ranks:
            comm.warm_up()
        steps = ranks[1].link.transport._small
        table = steps._dispatchers if half == "dispatch" else steps._returners
        for key, entry in table.items():
            table[key] = entry._replace(kernel=lambda _, *args, kernel=entry.kernel: kernel(1, *args))

        def body(comm):
            ids = torch.tensor([[0, 2]], device=device)
            x, _, weights = inputs(comm, 1)
            if comm.rank == 0:
                return str(
                    test_faults.assert_faults(comm, "timed out: rank 1 ", arguments=(x, ids, weights), max_tokens=1)
                )
            with contextlib.suppress(ep_comm.FaultError):
                batch = comm.prepare(x, ids, weights, max_tokens=1)
                comm.finalize(batch.expert_output, batch)

        assert ("finalize" in ranks.run(body)[0]) == (half == "return")
        ranks[1].close()
