"""DeepEP's V2 API."""

import gc
import itertools
import os
import weakref

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.integrations import deep_ep
from ep_comm.integrations.deep_ep._channels import check_buffers
from ep_comm.testing import run_ranks
from tests.integrations.deep_ep.common import (
    CAPACITY,
    EXPERTS,
    HIDDEN,
    LOCAL,
    RANKS,
    TOP_K,
    all_tokens,
    assert_near,
    here,
    in_form,
    layer_output,
    real,
    tokens_of,
    weighted_experts,
)
from tests.launches import launched_kernels

ALIGNMENT = 4


def new_buffer(transport="auto", **options):
    os.environ["EP_COMM_DEEP_EP_TRANSPORT"] = transport
    return deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=2 * CAPACITY, hidden=HIDDEN, **options)


def dispatch(buffer, x, ids, weights, **options):
    return buffer.dispatch(x, ids, weights, **{"num_experts": EXPERTS, "num_max_tokens_per_rank": CAPACITY} | options)


def aligned(count):
    return -(-count // ALIGNMENT) * ALIGNMENT


def expanded_experts(rows, weights, handle):
    """Weighted, and NaN in the rows that hold no pick."""
    rows, start = real(rows), 0
    results = torch.full_like(rows, torch.nan)
    for slot, end in enumerate(handle.psum_num_recv_tokens_per_expert.tolist()):
        results[start:end] = rows[start:end] * weights[start:end, None] * (dist.get_rank() * LOCAL + slot + 1)
        start = -(-end // handle.expert_alignment) * handle.expert_alignment
    return results.bfloat16()


def round_trip(buffer, expand, sync, form, counts):
    rank, in_columns = dist.get_rank(), sync == expand
    x, ids, weights = tokens_of(rank, counts[rank])
    everyones_x, everyones_ids, everyones_weights = all_tokens(counts)
    everyones_rows, mine = real(in_form(everyones_x, form)), everyones_ids // LOCAL == rank
    arriving, picked = mine.any(1), [everyones_ids == rank * LOCAL + slot for slot in range(LOCAL)]
    count, picks = int(arriving.sum()), [int(each.sum()) for each in picked]
    totals, given_ids = torch.ones(LOCAL, dtype=torch.int32, device=here()), ids.clone()
    options = {"do_expand": expand, "do_cpu_sync": sync, "use_tma_aligned_col_major_sf": in_columns}
    options |= {"expert_alignment": ALIGNMENT, "cumulative_local_expert_recv_stats": totals}
    rows, local_ids, got, handle, event = dispatch(buffer, in_form(x, form), given_ids, weights, **options)
    given_ids.fill_(0)

    assert event.event is None and torch.equal(handle.topk_idx, ids) and (totals - 1).tolist() == picks
    assert handle.num_recv_tokens_per_expert_list == (list(map(aligned, picks)) if sync else [])
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == picks
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [int(arriving[: counts[0]].sum()), count]
    numbers = [source * CAPACITY + token for source in range(RANKS) for token in range(counts[source])]
    assert handle.recv_src_metadata[:count, 0].tolist() == list(itertools.compress(numbers, arriving))
    if form != "bf16":
        assert rows[1].stride() == ((1, aligned(len(rows[1]))) if in_columns else (rows[1].shape[1], 1))
    ends = handle.psum_num_recv_tokens_per_expert
    assert ends.dtype == handle.psum_num_recv_tokens_per_scaleup_rank.dtype == torch.int32

    if expand:
        most = aligned(RANKS * CAPACITY * min(TOP_K, LOCAL) + (ALIGNMENT - 1) * LOCAL)
        assert local_ids is None and got.shape == (len(real(rows)),) == (sum(map(aligned, picks)) if sync else most,)
        assert ends.tolist() == [picks[0], aligned(picks[0]) + picks[1]]
        for end, size, hits in zip(ends.tolist(), picks, picked, strict=True):
            assert torch.equal(real(rows)[end - size : end], everyones_rows[hits.any(1)])
            assert torch.equal(got[end - size : end], everyones_weights[hits])
            assert handle.recv_src_metadata[:count, 2:][hits[arriving]].tolist() == list(range(end - size, end))
        partial = expanded_experts(rows, got, handle)
        # Callers may cut off the spare rows.
        partial, got = (partial, got) if sync else (partial[: ends[-1]], got[: ends[-1]])
    else:
        assert local_ids.dtype == torch.int64 and len(real(rows)) == (count if sync else RANKS * CAPACITY)
        assert ends.tolist() == list(itertools.accumulate(map(aligned, picks)))
        assert torch.equal(real(rows)[:count], everyones_rows[arriving])
        assert torch.equal(local_ids[:count], torch.where(mine, everyones_ids % LOCAL, -1)[arriving])
        assert torch.equal(got[:count], (everyones_weights * mine)[arriving])
        partial = weighted_experts(rows, local_ids, got)
        partial[count:], got = torch.nan, got.masked_fill(local_ids < 0, torch.nan)
        local_ids.add_(rank * LOCAL)  # as vLLM does

    events = {"previous_event": buffer.capture(), "async_with_compute_stream": True, "allocate_on_comm_stream": True}
    y, returned, event = buffer.combine(partial, handle, got, **events)
    event.current_stream_wait()
    assert_near(y, layer_output(real(in_form(x, form)), ids, weights))
    assert torch.equal(returned, weights * (ids >= 0))


def round_trips(transport, cases, options):
    buffer = new_buffer(transport, **options)
    with torch.inference_mode():
        for case in cases:
            round_trip(buffer, *case)
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


MODES = list(itertools.product((False, True), repeat=2))


def test_every_mode_has_deep_eps_shapes_and_counts(device):
    forms = [("bf16", [0, 0]), ("fp8", [8, 3]), ("packed", [0, 5])]
    run_ranks(round_trips, RANKS, "auto", [(*mode, *form) for mode in MODES for form in forms], {}, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["one_sided", "two_sided", "naive", "two_level"])
@pytest.mark.parametrize("many_roundings", [False, True])
def test_other_transports_give_the_same(device, transport, many_roundings):
    cases = [(*mode, "fp8", [4, 3]) for mode in MODES if mode[0] or many_roundings]
    run_ranks(round_trips, RANKS, transport, cases, {"allow_multiple_reduction": many_roundings}, device=device)


def test_peer_memory_gives_the_same():
    cases = [(expand, False, "fp8", [4, 3]) for expand in (False, True)]
    run_ranks(round_trips, RANKS, "one_sided", cases, {"allow_multiple_reduction": False}, device="cpu")


def traffic(buffer):
    stats = [comm.stats() for comm in buffer.channels.communicators()]
    return torch.tensor([(each.steps, sum(each.bytes_sent), sum(each.bytes_returned)) for each in stats]).sum(0)


def reused_handles():
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "meta")
    rank = dist.get_rank()
    x, ids, weights = tokens_of(rank, 5 + rank)
    for expand, sync in MODES:
        buffer, options = new_buffer(), {"do_expand": expand, "do_zero_padding": expand}
        copies = (ids >= 0).sum(1) if expand else sum((ids // LOCAL == each).any(1) for each in range(RANKS))
        first = {"do_cpu_sync": sync, "expert_alignment": ALIGNMENT}
        rows, local_ids, got, handle, _ = dispatch(buffer, x.requires_grad_(), ids, weights, **first, **options)
        wanted, kept, alive = x.detach().float() * copies[:, None], rows.clone(), weakref.ref(rows)
        assert not rows.requires_grad
        assert_near(buffer.combine(rows.requires_grad_(), handle)[0], wanted)
        del rows
        gc.collect(1)
        assert alive() is None, "trainers keep every layer's handle, which must not keep the rows"

        with torch.device("cpu"):
            forward = traffic(buffer)
        again, same_ids, no_weights, same, _ = buffer.dispatch(2 * x, handle=handle, **options)
        live = len(kept) if expand else int(handle.psum_num_recv_tokens_per_scaleup_rank[-1])
        assert same is handle and no_weights is None and torch.equal(again[:live], 2 * kept[:live])
        assert expand or torch.equal(same_ids, local_ids)
        assert_near(buffer.combine(again, handle)[0], 2 * wanted)
        with torch.device("cpu"):
            assert forward[0] == 1 and torch.equal(traffic(buffer), 2 * forward)

        # Another dispatch takes the place of one that was never combined, and a late combine sends only picks.
        for _ in range(3):
            assert torch.equal(buffer.dispatch(x, None, weights, handle=handle, **options)[2], got)
        dispatch(buffer, *tokens_of(rank, 3, seed=1), **first, **options)
        assert_near(buffer.combine(kept, handle, bias=(x, x))[0], wanted + 2 * x.detach().float())
        assert_near(new_buffer().combine(kept, handle)[0], wanted)
        buffer.destroy()


def test_a_handle_is_used_again_at_the_cost_of_its_first_use(device):
    run_ranks(reused_handles, RANKS, device=device)


def one_rounding():
    """Rank 0 serves the first two picks, whose sum has no bf16."""
    x = torch.ones(1, HIDDEN, dtype=torch.bfloat16, device=here())
    ids, weights = torch.tensor([[0, 1, 2]], device=here()), torch.tensor([[256.0, 1.0, -256.0]], device=here())
    for many_roundings, wanted in ((True, 0), (False, 1)):
        buffer = new_buffer(allow_multiple_reduction=many_roundings)
        rows, _, got, handle, _ = dispatch(buffer, x, ids, weights, do_expand=True)
        assert buffer.combine((rows * got[:, None]).bfloat16(), handle)[0][0, 0] == wanted


def test_without_multiple_reductions_a_token_is_rounded_once(device):
    run_ranks(one_rounding, RANKS, device=device)


def on_one_rank():
    group, (x, ids, weights) = dist.group.WORLD, tokens_of(0, 4)
    hints = [deep_ep.ElasticBuffer.get_buffer_size_hint(group, tokens, 7168, 8) for tokens in (128, 4096)]
    assert hints[0] < hints[1] and 1 < hints[1] / (2 * 4096 * 7168 * 2) < 1.1 and not hints[0] % 2**21
    assert deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=128, hidden=7168, num_topk=8).num_bytes == hints[0]

    os.environ["EP_COMM_TIMEOUT_S"] = "77"
    buffer, patient = new_buffer(), new_buffer(num_gpu_timeout_secs=100)
    rows, _, _, handle, _ = dispatch(buffer, x, ids, weights, num_sms=6)
    dispatch(patient, x, ids, weights, num_max_tokens_per_rank=3 * CAPACITY)
    configs = [each.channels.communicators()[0].config for each in (buffer, patient)]
    assert [(config.timeout_s, config.max_tokens_per_rank) for config in configs] == [(77, 16), (100, 64)]
    assert handle.num_sms == 6 and buffer.get_theoretical_num_sms(num_experts=EXPERTS, num_topk=TOP_K) > 0
    for message, call in {
        "num_cpu_bytes": lambda: new_buffer(num_cpu_bytes=2**21),
        "group must be": lambda: deep_ep.ElasticBuffer(None),
        "num_experts must be": lambda: buffer.dispatch(x, ids, weights),
        "topk_idx must be": lambda: buffer.dispatch(x, num_experts=EXPERTS),
        "topk_weights must be": lambda: dispatch(buffer, x, ids, weights[:, :1]),
        "expert_alignment must be": lambda: dispatch(buffer, x, ids, weights, expert_alignment=0),
        "needs do_expand": lambda: dispatch(buffer, x, ids, weights, do_zero_padding=True),
        "topk_idx, do_cpu_sync in a dispatch from": lambda: buffer.dispatch(x, ids, handle=handle, do_cpu_sync=True),
        "do_expand is True, but": lambda: buffer.dispatch(x, handle=handle, do_expand=True),
        r"x must be a tensor of shape \[4, hidden\]": lambda: buffer.dispatch(x[:2], handle=handle),
        r"x must be a tensor of shape \[3, hidden\]": lambda: buffer.combine(x, handle),
        "come from ElasticBuffer.dispatch": lambda: buffer.combine(rows, None),
    }.items():
        with pytest.raises(ep_comm.ArgumentError, match=message):
            call()
    assert torch.equal(buffer.combine(rows, handle)[0], x * (ids >= 0).any(1, keepdim=True))

    buffer = new_buffer("one_sided", allow_multiple_reduction=False)
    plain = ["small_dispatch_kernel", "arrange_kernel", "small_return_kernel"]
    for expand, launches in ((False, plain), (True, ["dispatch_and_arrange_kernel", "pick_return_kernel"])):
        with launched_kernels() as kernels:
            rows, _, _, handle, _ = dispatch(buffer, x, ids, weights, do_cpu_sync=False, do_expand=expand)
            buffer.combine(rows, handle)
        assert kernels == launches


def test_sizes_timeouts_refusals_and_launches():
    run_ranks(on_one_rank, 1, device="cpu")


def one_token_recorded(folder):
    """On peer memory, a step of one token has a protocol of its own."""
    rank = dist.get_rank()
    x, ids, weights = tokens_of(rank, 1)
    with ep_comm.record(folder):
        for (expand, sync), many_roundings in [*zip(MODES, itertools.repeat(True)), ((True, False), False)]:
            buffer = new_buffer("one_sided", allow_multiple_reduction=many_roundings)
            options = {"num_max_tokens_per_rank": 1, "do_expand": expand, "do_cpu_sync": sync}
            rows, local_ids, got, handle, _ = dispatch(buffer, x, ids, weights, **options)
            partial = expanded_experts(rows, got, handle) if expand else weighted_experts(rows, local_ids, got)
            assert_near(buffer.combine(partial, handle)[0], layer_output(x, ids, weights))
            buffer.barrier(with_cpu_sync=True)


@pytest.mark.slow
def test_steps_of_one_token_are_right_and_can_be_recorded(device, tmp_path):
    run_ranks(one_token_recorded, RANKS, tmp_path, device=device)
    diagnosis = diagnose(tmp_path)
    assert diagnosis.ok and diagnosis.checked_rows["summed"] == 5 * RANKS, diagnosis.text


def too_many_tokens():
    buffer = new_buffer()
    with pytest.raises(ep_comm.Error, match="this rank's 9 tokens"):
        dispatch(buffer, *tokens_of(dist.get_rank(), CAPACITY + dist.get_rank()))
    with pytest.raises(ep_comm.FaultError, match="9 tokens"):
        check_buffers()


def test_too_many_tokens_on_one_rank_raise_on_all():
    run_ranks(too_many_tokens, RANKS, device="cpu")


def in_a_graph(expand, many_roundings):
    buffer, rank = new_buffer(allow_multiple_reduction=many_roundings), dist.get_rank()
    inputs = tokens_of(rank, 6)

    def step():
        rows, local_ids, weights, handle, _ = dispatch(buffer, *inputs, do_cpu_sync=False, do_expand=expand)
        if expand:
            ends, numbers = handle.psum_num_recv_tokens_per_expert, torch.arange(len(rows), device=here())
            local_ids, weights = (numbers[:, None] >= ends).sum(1, keepdim=True), weights[:, None]
        y, _, event = buffer.combine(weighted_experts(rows, local_ids, weights), handle, async_with_compute_stream=True)
        event.current_stream_wait()
        return y

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    for old, new in zip(inputs, tokens_of(rank, 6, seed=1), strict=True):
        old.copy_(new)
    graph.replay()
    assert_near(y, layer_output(*inputs))
    assert torch.equal(step(), y)


@pytest.mark.gpu
@pytest.mark.parametrize("expand, many_roundings", [(False, True), (True, True), (True, False)])
def test_without_a_host_sync_it_replays_in_a_graph(expand, many_roundings):
    run_ranks(in_a_graph, RANKS, expand, many_roundings)
