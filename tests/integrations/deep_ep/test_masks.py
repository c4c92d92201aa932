"""`enable_shrink`: a fault gives NaN and shows in the mask, and the ranks go on after the mask calls."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.comm.link import Link
from ep_comm.integrations import deep_ep
from ep_comm.protocol.faults import Fault, Kind
from ep_comm.testing import run_ranks
from ep_kernels.comm.masks import show_mask_kernel
from ep_kernels.runtime.launch import compile_only, load
from tests.integrations.deep_ep.common import assert_near, here, layer_output

TIMEOUT_S = 3


def shrinkable(transport, timeout_s=TIMEOUT_S):
    os.environ.update(EP_COMM_DEEP_EP_TRANSPORT=transport, EP_COMM_TIMEOUT_S=str(timeout_s))
    return deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True, enable_shrink=True)


def tokens(picks):
    generator = torch.Generator().manual_seed(dist.get_rank())
    x, weights = torch.randn(2, 128, generator=generator).bfloat16(), torch.rand(2, 2, generator=generator)
    return x.to(here()), torch.tensor([picks, picks[::-1]]).to(here()), weights.to(here())


def forward(buffer, x, ids, weights, hooks=False, capacity=2):
    """Rank r has expert r, which multiplies by r + 1."""
    options = {"return_recv_hook": hooks}
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, capacity, buffer.group_size, use_fp8=False, **options
    )
    assert rows.shape == (1, capacity * buffer.group_size, 128) and bool(hook) == hooks
    if hooks:
        hook()
    y, _, hook = buffer.low_latency_combine(rows * (buffer.rank + 1), ids, weights, handle, **options)
    if hooks:
        hook()
    return y, counts


def assert_right(buffer, picks, **options):
    assert_near(forward(buffer, *tokens(picks), **options)[0], layer_output(*tokens(picks)))


def assert_void(buffer, picks, **options):
    """The second step finds the buffer dead."""
    for _ in range(2):
        y, counts = forward(buffer, *tokens(picks), **options)
        assert y.shape == (2, 128) and y.isnan().all()
    assert not counts.any()


def mask_of(buffer):
    buffer.low_latency_query_mask_buffer(out := torch.full((buffer.group_size,), 7, dtype=torch.int32, device=here()))
    return out.tolist()


def mask_on_the_device(buffer):
    """As when the query is enqueued behind a replay that has yet to fault."""
    with mock.patch.object(Link, "suspect", return_value=None), mock.patch.object(Link, "is_alive", True):
        return mask_of(buffer)


def stall_and_then_leave(transport, hooks):
    buffer, rank, meeting = shrinkable(transport), dist.get_rank(), dist.new_group(backend="gloo")
    assert mask_of(buffer) == [0, 0, 0]
    assert_right(buffer, [0, 2], hooks=hooks)
    assert mask_of(buffer) == [0, 0, 0]

    if rank != 0:
        assert_void(buffer, [0, 2], hooks=hooks)
        assert mask_of(buffer) == [1, 0, 0]
        assert "sided" not in transport or mask_on_the_device(buffer) == [1, 0, 0]
        with pytest.raises(ep_comm.FaultError, match="rank 0"):
            buffer.check()
    dist.barrier(meeting)
    if rank == 0:
        assert_void(buffer, [0, 2], hooks=hooks)
        assert any(mask_of(buffer))
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    assert any(mask_of(buffer)), "a replay would still give NaN"
    assert_right(buffer, [0, 2], hooks=hooks)
    assert mask_of(buffer) == [0, 0, 0]

    dist.barrier(meeting)
    if rank == 0:
        return buffer.destroy()
    assert_void(buffer, [1, 2], hooks=hooks)
    buffer.low_latency_clean_mask_buffer()
    buffer.low_latency_update_mask_buffer(0, True)
    assert mask_of(buffer)[rank], "a fault must differ from the mask that was set"
    buffer.recover()
    assert_right(buffer, [1, 2], hooks=hooks)
    assert mask_of(buffer) == [1, 0, 0]

    with pytest.raises(ep_comm.ArgumentError, match="can't be unmasked"):
        buffer.low_latency_update_mask_buffer(0, False)
    with pytest.raises(ep_comm.ArgumentError, match=r"needs all ranks, but \[0\] are masked"):
        forward(buffer, *tokens([1, 2]), capacity=4)

    assert_void(buffer, [0 if rank == 1 else 1, 2], hooks=hooks)
    assert mask_of(buffer) == [1, rank == 1, rank == 2]
    with pytest.raises(ep_comm.FaultError, match="picked expert 0"):
        buffer.check()
    buffer.low_latency_clean_mask_buffer()
    assert_right(buffer, [1, 2], hooks=hooks)
    assert mask_of(buffer) == [1, 0, 0]


@pytest.mark.parametrize(
    "transport, hooks",
    [
        pytest.param(name, hooks, marks=[] if (name, hooks) == ("one_sided", True) else pytest.mark.slow)
        for name in ep_comm.TRANSPORTS
        for hooks in (False, True)
    ],
)
def test_ranks_go_on_after_a_stall_and_without_a_rank(transport, hooks, device):
    run_ranks(stall_and_then_leave, 3, transport, hooks, device=device)


def one_rank():
    buffer = shrinkable("naive")
    x, ids, weights = tokens([0, -1])
    for message, call in {
        "from 0 to 0, not 1": lambda: buffer.low_latency_update_mask_buffer(1, True),
        "can't mask itself": lambda: buffer.low_latency_update_mask_buffer(0, True),
        r"int32 tensor of shape \[1\]": lambda: buffer.low_latency_query_mask_buffer(torch.zeros(1)),
    }.items():
        with pytest.raises(ep_comm.ArgumentError, match=message):
            call()

    def layouts():
        nvfp4 = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": torch.ones(1)}
        formats = {}, {"round_scale": True, "use_ue8m0": True}, nvfp4
        results = [buffer.low_latency_dispatch(x, ids, 2, 1, **format) for format in formats]
        return [(part.shape, part.stride(), part.dtype) for rows, *_ in results for part in rows], results[0][2]

    healthy, _ = layouts()
    (comm,) = buffer.channels.communicators()
    buffer.recover()
    comm.sleep()
    assert mask_of(buffer) == [0]
    comm.wake()
    # A collective's replay reads no header on the host.
    with mock.patch("ep_comm.transports.collective.headers.Headers.read", return_value=None):
        assert_void(buffer, [5, 0])
    assert mask_on_the_device(buffer) == [1]
    void, handle = layouts()
    assert void == healthy
    buffer.recover()
    assert mask_on_the_device(buffer) == [0]
    with pytest.raises(ep_comm.ArgumentError, match="the dispatch of this handle faulted"):
        buffer.low_latency_combine(x[None], ids, weights, handle)
    with mock.patch.object(comm.link.transport, "capturing", return_value=True):
        with pytest.raises(ep_comm.ArgumentError, match="graph of naive can't outlive a recovery"):
            forward(buffer, x, ids, weights)


def test_bad_calls_and_the_shapes_of_a_faulted_dispatch():
    run_ranks(one_rank, 1, device="cpu")


@pytest.mark.parametrize(
    "faults, suspect, shown",
    [
        ({}, -1, [0, 0, 0, 1, 0]),
        ({2: (Kind.TIMED_OUT, 4)}, -1, [0, 0, 0, 1, 1]),
        ({0: (Kind.CLOSED, 0), 1: (Kind.REFUSED, 2)}, -1, [1, 0, 1, 1, 0]),
        ({1: (Kind.TIMED_OUT, 3)}, -1, [0, 1, 0, 1, 0]),
        ({0: (Kind.BAD_ID, 4)}, -1, [0, 1, 0, 1, 0]),
        ({0: (Kind.TIMED_OUT, 4)}, 2, [0, 0, 1, 1, 0]),
    ],
)
def test_whom_the_kernel_shows(faults, suspect, shown, device):
    """This is rank 1, and rank 3 is masked."""
    words = [Fault(*faults[lane], 1, detail=-9).word if lane in faults else 0 for lane in range(3)]
    flags = torch.tensor([[word, -1] for word in words], device=device)
    masked = torch.tensor([0, 0, 0, 1, 0], dtype=torch.int32, device=device)
    out = torch.full((6,), 7, dtype=torch.int32, device=device)
    kernel = load(show_mask_kernel, flags.device, PADDED_RANKS=8, PADDED_FLAGS=4, ARE_FAULT_WORDS=True)
    kernel(1, out.data_ptr(), masked.data_ptr(), masked.data_ptr(), flags.data_ptr(), 2, 3, suspect, 1, 5)
    assert out.tolist() == [*shown, 7]


@pytest.mark.slow
@pytest.mark.parametrize("sm", [80, 90, 100])
def test_the_kernel_compiles(sm):
    with compile_only(sm) as compiled:
        for ranks, flags, are_words in ((1, 1, False), (2, 2, True), (1024, 4, True)):
            sizes = {"PADDED_RANKS": ranks, "PADDED_FLAGS": flags}
            load(show_mask_kernel, torch.device("cpu"), ARE_FAULT_WORDS=are_words, **sizes)
    assert len(compiled) == 3


def stalled_replay():
    buffer, rank, meeting = shrinkable("one_sided", 10), dist.get_rank(), dist.new_group(backend="gloo")
    arguments, side = tokens([0, 1]), torch.cuda.Stream()
    shown, beside = torch.zeros((2, 2), dtype=torch.int32, device=here())
    on_host = torch.full((2,), 7, dtype=torch.int32, pin_memory=True)
    assert_right(buffer, [0, 1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, _ = forward(buffer, *arguments)
    torch.cuda.synchronize()
    if rank == 0:
        graph.replay()
        buffer.low_latency_query_mask_buffer(shown)
        with torch.cuda.stream(side):
            buffer.low_latency_query_mask_buffer(beside)
            on_host.copy_(beside, non_blocking=True)
        side.synchronize()
        assert on_host.tolist() == [0, 0] and not torch.cuda.current_stream().query()
        assert shown.tolist() == [0, 1] and y.isnan().all()
    dist.barrier(meeting)
    buffer.low_latency_clean_mask_buffer()
    buffer.recover()
    graph.replay()
    assert mask_of(buffer) == [0, 0]
    assert_near(y, layer_output(*arguments))


@pytest.mark.gpu
def test_a_replays_fault_shows_and_the_graph_outlives_it():
    run_ranks(stalled_replay, 2)
