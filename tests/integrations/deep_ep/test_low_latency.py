import gc
import os
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.integrations.deep_ep._channels import check_buffers
from ep_comm.testing import run_ranks
from tests.integrations.deep_ep.common import (
    CAPACITY,
    EXPERTS,
    HIDDEN,
    LOCAL,
    RANKS,
    all_tokens,
    assert_near,
    here,
    layer_output,
    masked_experts,
    new_buffer,
    real,
    tokens_of,
)
from tests.launches import launched_kernels

FORMS = {
    "bf16": {"use_fp8": False},
    "fp8": {},
    "rounded": {"round_scale": True},
    "packed": {"round_scale": True, "use_ue8m0": True},
}
ROOM = RANKS * CAPACITY


def as_sent(x, form):
    """The real values of DeepEP's quantization."""
    if form == "bf16":
        return x.float()
    blocks = x.float().cpu().unflatten(1, (HIDDEN // 128, 128))
    scales = blocks.abs().amax(2, keepdim=True) / 448
    scales = scales if form == "fp8" else scales.log2().ceil().exp2()
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1).to(x.device)


def round_trip(buffer, form, counts, with_hook):
    rank = dist.get_rank()
    x, ids, weights = tokens_of(rank, counts[rank])
    everyones_x, everyones_ids, _ = all_tokens(counts)
    totals = torch.ones(LOCAL, dtype=torch.int32, device=here())
    modes = {"return_recv_hook": with_hook, "async_finish": not with_hook}
    rows, got, handle, event, hook = buffer.low_latency_dispatch(
        x, ids, CAPACITY, EXPERTS, totals, **FORMS[form], **modes
    )
    hook() if with_hook else event.current_stream_wait()

    values, scales = rows if form != "bf16" else (rows, None)
    assert values.shape == (LOCAL, ROOM, HIDDEN) and values.is_contiguous() and got.dtype == torch.int32
    if form == "packed":
        assert scales.shape == (LOCAL, ROOM, 1) and scales.stride()[:2] == (ROOM, 1) and scales.dtype == torch.int32
    elif scales is not None:
        assert scales.shape == (LOCAL, ROOM, 4) and scales.stride() == (4 * ROOM, 1, ROOM)
    source_tokens, ranges, *sizes = handle
    assert sizes == [CAPACITY, HIDDEN, EXPERTS] and torch.equal(totals, got + 1)
    for slot, count in enumerate(got.tolist()):
        picked = (everyones_ids == rank * LOCAL + slot).any(1)
        torch.testing.assert_close(real(rows)[slot, :count], as_sent(everyones_x[picked], form), rtol=1e-6, atol=0)
        first, second = (part.nonzero()[:, 0].tolist() for part in picked.split(counts))
        assert source_tokens[slot, :count].tolist() == first + second
        assert ranges[slot].tolist() == [len(first), len(first) << 32 | len(second)]

    partial, alive = masked_experts(rows, got), weakref.ref(values)
    # SGLang frees what it received like this.
    for tensor in rows if form != "bf16" else (rows,):
        tensor.set_()
    out = torch.empty_like(x) if with_hook else None
    junk_at_padding = weights.masked_fill(ids < 0, torch.nan)
    y, event, hook = buffer.low_latency_combine(partial, ids, junk_at_padding, handle, out=out, **modes)
    hook() if with_hook else event.current_stream_wait()
    assert out is None or y is out
    assert_near(y, layer_output(as_sent(x, form), ids, weights))
    del rows, values, tensor, hook
    gc.collect(1)
    assert alive() is None, "vLLM keeps each layer's handle, which must not keep the rows"


def round_trips(transport, cases):
    os.environ["EP_COMM_DEEP_EP_TRANSPORT"] = transport
    buffer = new_buffer()
    with torch.inference_mode():
        for case in cases:
            round_trip(buffer, *case)
    buffer.destroy()


def test_every_form_arrives_by_expert_and_returns_weighted(device):
    cases = [(form, counts, hook) for form in FORMS for counts, hook in (([8, 3], True), ([0, 5], False))]
    run_ranks(round_trips, RANKS, "auto", cases, device=device)


def test_the_hook_on_peer_memory():
    run_ranks(round_trips, RANKS, "one_sided", [("fp8", [4, 3], True)], device="cpu")


def handles_out_of_turn():
    buffer, rank = new_buffer(), dist.get_rank()
    batches = [tokens_of(rank, 5 + seed, seed) for seed in range(3)]
    opened = [buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS, use_fp8=False) for x, ids, _ in batches]
    # The first lost its place to the third, and the third is combined twice.
    for index in (2, 0, 2, 1):
        (x, ids, weights), (rows, counts, handle, _, _) = batches[index], opened[index]
        y, _, _ = buffer.low_latency_combine(masked_experts(rows, counts), ids, weights, handle)
        assert_near(y, layer_output(x, ids, weights))

    buffer.get_next_low_latency_combine_buffer(handle).copy_(masked_experts(rows, counts))
    ids[0, 0] = -1
    y, _, _ = buffer.low_latency_combine(torch.zeros_like(rows), ids, weights, handle, zero_copy=True)
    assert_near(y, layer_output(x, ids, weights))

    x, ids, weights = batches[0]
    ids[0] = ids[0, 0].item()
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS, use_fp8=False)
    y, _, _ = buffer.low_latency_combine(masked_experts(rows, counts), ids, weights, handle)
    assert_near(y, layer_output(x, ids, weights))


def test_late_and_repeated_combines_zero_copy_and_repeated_picks(device):
    run_ranks(handles_out_of_turn, RANKS, device=device)


def overlapped(buffer, batches, layers=2):
    """vLLM's --enable-dbo: each thread sends, leaves its hook to the other, and yields."""
    turns, hooks, outputs = [threading.Semaphore(1), threading.Semaphore(0)], [], [[], []]
    stream = torch.cuda.current_stream() if torch.cuda.is_available() else None

    def run_hook():
        if hooks:
            hooks.pop()()

    def give_way(index, hook):
        hooks.append(hook)
        turns[1 - index].release()
        assert turns[index].acquire(timeout=100)

    @torch.inference_mode()
    def micro_batch(index):
        if stream is not None:
            torch.cuda.set_stream(stream)
        x, ids, weights = batches[index]
        turns[index].acquire()
        for _ in range(layers):
            run_hook()
            rows, counts, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, CAPACITY, EXPERTS, use_fp8=False, return_recv_hook=True
            )
            give_way(index, hook)
            partial = masked_experts(rows, counts)
            run_hook()
            y, _, hook = buffer.low_latency_combine(partial, ids, weights, handle, return_recv_hook=True)
            give_way(index, hook)
            outputs[index].append(y)
        run_hook()
        turns[1 - index].release()

    threads = [threading.Thread(target=micro_batch, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(ys) for ys in outputs] == [layers, layers]
    return outputs


def check_overlapped(outputs, batches):
    for ys, batch in zip(outputs, batches, strict=True):
        for y in ys:
            assert_near(y, layer_output(*batch))


def two_threads():
    buffer, rank = new_buffer(), dist.get_rank()
    batches = [tokens_of(rank, 4 + rank + seed, seed) for seed in range(2)]
    check_overlapped(overlapped(buffer, batches), batches)
    if not torch.cuda.is_available():
        return
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = overlapped(buffer, batches)
    for step in range(1, 4):
        for seed, batch in enumerate(batches):
            for old, new in zip(batch, tokens_of(rank, len(batch[0]), 2 * step + seed), strict=True):
                old.copy_(new)
        # One rank may replay while another runs eagerly.
        if step == 2 and rank == 0:
            check_overlapped(overlapped(buffer, batches), batches)
        else:
            graph.replay()
            check_overlapped(outputs, batches)


def test_two_threads_take_turns_eagerly_and_in_a_graph(device):
    run_ranks(two_threads, RANKS, device=device)


def overlapped_and_out_of_turn(transport):
    round_trips(transport, [("fp8", [4, 3], True), ("bf16", [0, 2], True)])
    two_threads()
    handles_out_of_turn()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["naive", "two_level", "two_sided"])
def test_hooks_and_late_combines_on_the_other_transports(transport):
    run_ranks(overlapped_and_out_of_turn, RANKS, transport, device="cpu")


def too_many_tokens():
    buffer, rank = new_buffer(), dist.get_rank()
    x, ids, _ = tokens_of(rank, CAPACITY + rank)
    with pytest.raises(ep_comm.Error, match="9 tokens, over the capacity"):
        buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS)
    with pytest.raises(ep_comm.FaultError, match="9 tokens"):
        check_buffers()


def test_too_many_tokens_on_one_rank_raise_on_all():
    run_ranks(too_many_tokens, RANKS, device="cpu")


def combine_with_other_ids(transport, by_pick):
    os.environ["EP_COMM_DEEP_EP_TRANSPORT"] = transport
    if transport == "auto" and not by_pick:
        os.environ["EP_COMM_ISLAND"] = str(dist.get_rank() // 2)
    buffer, x = new_buffer(), torch.ones(2, 128, dtype=torch.bfloat16, device=here())
    weights, experts = torch.tensor([[8.0, 2.0, 0.5]] * 2, device=here()), LOCAL * dist.get_world_size()

    def outputs(change, spoiled=None):
        ids = torch.tensor([[0, 1, 3], [2, 2, 0]], device=here())
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, 2, experts, use_fp8=False)
        results = masked_experts(rows, counts)
        if spoiled is not None and spoiled // LOCAL == dist.get_rank():
            results[spoiled % LOCAL] = torch.nan
        y, _, _ = buffer.low_latency_combine(results, change(ids), weights, handle)
        return str(y[:, 0].tolist())

    assert outputs(lambda ids: ids) == "[14.0, 30.5]"
    assert outputs(lambda ids: ids.flip(1).int()) == "[36.5, 15.5]"
    with torch.inference_mode():
        assert outputs(lambda ids: ids.copy_(ids.flip(1))) == "[36.5, 15.5]"
    assert outputs(lambda ids: ids.new_tensor([[3, -1, 1], [-1, 2, -1]]), spoiled=0) == "[33.0, 6.0]"
    assert outputs(lambda ids: ids.new_tensor([[0, 2, 3], [2, 2, 0]])) == "[nan, 30.5]"
    (comm,) = buffer.channels.communicators()
    assert comm.config.batch_invariant == by_pick and comm.stats().steps == (5 if by_pick else 10)
    buffer.destroy()


@pytest.mark.parametrize(
    "transport, by_pick, ranks",
    [("auto", True, 2), ("naive", False, 2), pytest.param("auto", False, 4, marks=pytest.mark.slow)],
)
def test_a_combine_may_reorder_and_drop_picks(device, transport, by_pick, ranks):
    run_ranks(combine_with_other_ids, ranks, transport, by_pick, device=device)


def nvfp4():
    buffer, rank, counts = new_buffer(), dist.get_rank(), [8, 3]
    x, ids, weights = tokens_of(rank, counts[rank])
    everyones_x, everyones_ids, _ = all_tokens(counts)
    options = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": torch.full((LOCAL,), 600.0, device=here())}
    (values, scales), got, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS, **options)
    assert values.shape == (ROOM, HIDDEN // 2, LOCAL) and values.permute(2, 0, 1).is_contiguous()
    assert scales.shape == (32, 4, 1, 4, HIDDEN // 64, LOCAL) and scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    assert (values.dtype, scales.dtype) == (torch.uint8, torch.float8_e4m3fn)
    results = x.new_empty((LOCAL, ROOM, HIDDEN))
    for slot, count in enumerate(got.tolist()):
        picked = everyones_x[(everyones_ids == rank * LOCAL + slot).any(1)]
        wanted = ep_comm.quantize(picked, "nvfp4", 600.0)
        assert torch.equal(values[:count, :, slot], wanted.values)
        assert torch.equal(scales[:count, 0, 0, :, :, slot].mT.flatten(1).float(), wanted.scales.float())
        results[slot, :count] = picked * (rank * LOCAL + slot + 1)
    assert_near(buffer.low_latency_combine(results, ids, weights, handle)[0], layer_output(x, ids, weights))


def test_nvfp4_arrives_as_flashinfers_grouped_gemm_reads_it(device):
    run_ranks(nvfp4, RANKS, device=device)


def on_one_rank(folder):
    os.environ["EP_COMM_DEEP_EP_TRANSPORT"] = "one_sided"
    buffer, (x, ids, weights) = new_buffer(), tokens_of(0, 4)
    x, weights = x.requires_grad_(), weights.requires_grad_()

    def step(capacity):
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, capacity, EXPERTS, use_fp8=False)
        y = buffer.low_latency_combine(rows.requires_grad_(), ids, weights, handle)[0]
        assert not y.requires_grad

    step(4)
    with mock.patch.dict(sys.modules, deep_gemm=mock.Mock()):
        with pytest.raises(ep_comm.ArgumentError, match="would have 4 rows.* a multiple of 128"):
            step(4)
        step(128)
    with launched_kernels() as kernels:
        step(4)
    assert kernels == ["dispatch_and_arrange_kernel", "pick_return_kernel"], kernels
    with ep_comm.record(folder):
        step(4)


def test_a_round_trip_is_two_launches_and_records_its_weights(tmp_path):
    run_ranks(on_one_rank, 1, tmp_path, device="cpu")
    diagnosis = diagnose(tmp_path)
    assert diagnosis.ok and diagnosis.checked_rows["summed"] == 3, diagnosis.text
