"""One-sided steps of up to 16 tokens a rank, which go through landings."""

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
    meet,
    poison,
    poisoned_allocations,
    run_cases,
    scale_for,
    small,
    toy_experts,
)

WIDE = small(hidden_size=2336, num_experts=6, top_k=3)


@pytest.mark.parametrize(("max_tokens", "is_small"), [(1, True), (16, True), (17, False), (None, False)])
def test_max_tokens_alone_chooses_the_protocol(max_tokens, is_small):
    with virtual_ranks(small(), 2, "one_sided", device="cpu") as ranks, launched_kernels() as names:
        ranks.run(lambda comm: checked_round_trip(comm, [1, 0], max_tokens=max_tokens))
    assert {name.startswith("small") for name in names if "farewell" not in name} == {is_small}


@pytest.mark.sample(7)
@pytest.mark.parametrize("format", ep_comm.FORMATS)
def test_every_row_arrives_in_every_format(device, format):
    def body(comm):
        for seed, counts in enumerate([(16, 0, 5), (1, 1, 1)]):
            poison(comm)
            arguments = inputs(comm, counts[comm.rank], seed)
            batch = comm.prepare(*arguments, format, scale_for(format), max_tokens=max(counts))
            comm.check()
            assert_batch(comm, batch, counts, format, seed)
            assert_output(comm, comm.finalize(toy_experts(batch), batch), *arguments, format)

    with virtual_ranks(WIDE, 3, "one_sided", device=device) as ranks:
        ranks.run(body)


def assert_landings_are_empty(comm):
    """But for the copy of the records that the last small step used."""
    meet(comm)
    sizes, lane = comm.link.transport.layout, comm.link.transport.lanes[0]
    words = lane.shared[sizes.records : sizes.side].view(torch.int32).cpu()
    copy = sizes.record_copy_bytes // 4
    first, second, rest = (words != layout.EMPTY.value).tensor_split([copy, 2 * copy])
    assert not rest.any() and not (first.any() and second.any())
    meet(comm)


@pytest.mark.parametrize("batch_layout", ["rows", "masked"])
@pytest.mark.parametrize("field", ["x", "extras", "weights", "tag"])
def test_a_word_that_looks_like_an_empty_landing_arrives_too(device, field, batch_layout):
    empty = layout.EMPTY.value
    patterns = torch.tensor([0, -1, 1, empty, empty ^ 1, 2**31 - 1, -(2**31), empty], dtype=torch.int32).repeat(2, 16)

    def body(comm):
        ids = torch.tensor([[2 - 2 * comm.rank, -1]] * 2, device=device)
        for turn in range(3):
            bits, plain = patterns.roll(turn, 1).to(device), torch.full_like(patterns, 7 + turn).to(device)
            x, extras = (bits if field == name else plain for name in ("x", "extras"))
            weights = torch.full((2, 2), empty if field == "weights" else 2**30, dtype=torch.int32, device=device)
            options = {"max_tokens": 2, "extras": {"bits": extras[:, :8]}, "layout": batch_layout}
            options["tag"] = empty + 2**32 if field == "tag" else 0
            batch = comm.prepare(x.view(torch.float32), ids, weights.view(torch.float32), **options)
            live = batch.source[..., 0] >= 0 if batch_layout == "rows" else (0, slice(2))
            assert_exact(batch.activations.values.view(torch.int32)[live], x)
            assert_exact(batch.extras["bits"][live], extras[:, :8])
            assert_exact(batch.topk_weights[live][:, 0], weights[:, 0].view(torch.float32))
            assert_exact(comm.finalize(batch.activations.values, batch), x.view(torch.float32))
            assert_landings_are_empty(comm)

    with virtual_ranks(small(dtype=torch.float32, extra_bytes=32), 2, "one_sided", device=device) as ranks:
        ranks.run(body)


def test_quantized_bytes_and_scales_that_look_empty_arrive_too(device):
    def body(comm):
        ids, weights = torch.tensor([[2 - 2 * comm.rank, -1]], device=device), torch.ones(1, 2, device=device)
        for words in ((layout.EMPTY.value, 5), (5, layout.EMPTY.value)):
            values, scales = (
                torch.full((1, n), word, dtype=torch.int32, device=device)
                for n, word in zip((32, 1), words, strict=True)
            )
            rows = ep_comm.Quantized("fp8_block", values.view(torch.float8_e4m3fn), scales.view(torch.float32))
            batch = comm.prepare(rows, ids, weights, max_tokens=1)
            assert_exact(batch.activations.values[1:].view(torch.int32), values)
            assert_exact(batch.activations.scales[1:].view(torch.int32), scales)
            comm.finalize(batch.expert_output, batch)

    with virtual_ranks(small(), 2, "one_sided", device=device) as ranks:
        ranks.run(body)


def test_every_step_leaves_its_landings_empty(device):
    """Whatever size and format the one before it had, and with larger steps between them."""
    steps = [(16, 9, "nvfp4"), (1, 0, "none"), (17, 3, "none"), (2, 2, "fp8_token"), (0, 1, "nvfp4"), (16, 16, "none")]

    def body(comm):
        for seed, (*counts, format) in enumerate(steps):
            checked_round_trip(comm, counts, format, seed, max_tokens=max(counts))
            assert_landings_are_empty(comm)

    with virtual_ranks(small(), 2, "one_sided", device=device) as ranks:
        ranks.run(body)


@pytest.mark.parametrize("ranks", [9, pytest.param(64, marks=pytest.mark.slow)])
def test_many_ranks(ranks):
    counts = [16 - rank % 5 * 4 for rank in range(ranks)]
    with virtual_ranks(small(num_experts=2 * ranks, top_k=5), ranks, device="cpu") as each, launched_kernels() as names:
        each.run(lambda comm: checked_round_trip(comm, counts, "fp8_block", max_tokens=16))
    assert set(names) <= {"small_dispatch_kernel", "small_return_kernel", "farewell_kernel"}


@pytest.mark.parametrize("batch_layout", ["sorted", "masked"])
def test_an_arranged_round_trip_is_two_launches(device, batch_layout):
    def body(comm):
        batch = comm.prepare(*inputs(comm, 3), "fp8_block", max_tokens=3, layout=batch_layout)
        comm.finalize(batch.expert_output, batch)

    with virtual_ranks(small(), 2, "one_sided", device=device) as ranks:
        with launched_kernels() as names:
            ranks.run(body)
    assert sorted(names) == ["small_dispatch_and_arrange_kernel"] * 2 + ["small_return_kernel"] * 2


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


@pytest.mark.parametrize("max_tokens", [2, 17])
def test_a_dispatch_that_gives_up_leaves_no_row_unwritten(device, max_tokens):
    with virtual_ranks(small(timeout_s=0.2), 2, "one_sided", device=device) as ranks, poisoned_allocations():
        comm, arguments = ranks[0], inputs(ranks[0], 2)
        with ranks.on_rank(0):
            pending = comm.prepare_async(*arguments, layout="masked", max_tokens=max_tokens)
            with pytest.raises(ep_comm.FaultError, match="timed out"):
                pending.wait()
                comm.check()
        assert (pending.early.local_ids == -1).all() and not pending.early.counts.any()


def one_small_and_one_larger(comm):
    error = test_faults.assert_faults(
        comm, "disagree about max_tokens", arguments=inputs(comm, 1), max_tokens=16 + comm.rank
    )
    assert comm.rank or ("has 16" in str(error) and "has 17" in str(error))


def two_small_sizes(comm):
    test_faults.assert_faults(comm, "disagree about max_tokens", arguments=inputs(comm, 1), max_tokens=1 + comm.rank)


def test_ranks_that_choose_differently_name_max_tokens(device):
    run_cases([one_small_and_one_larger, two_small_sizes], 2, "one_sided", device)


def with_all_steps_small(body, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "MOST_SMALL_TOKENS", 17)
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
