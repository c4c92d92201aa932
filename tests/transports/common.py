"""Inputs, toy experts and expected results that every rank can work out alone."""

import contextlib
import dataclasses
import re

import pytest
import torch

import ep_comm
from ep_comm.data.formats import encoding_of
from ep_comm.testing import run_ranks

PEER_TRANSPORTS = ("one_sided", "two_sided")
every_transport = pytest.mark.parametrize("transport", ep_comm.TRANSPORTS)
peer_transports = pytest.mark.parametrize("transport", PEER_TRANSPORTS)

# A ring of a few rows, so that even small batches need credits. One Config for most tests keeps compiles few.
# At its capacity, a one-sided step is just too large to be small.
SMALL = ep_comm.Config(128, 4, 2, max_tokens_per_rank=17, timeout_s=120, ring_bytes=8192)


def small(**changes):
    if "hidden_size" in changes:
        changes = {"padded_size": None, "output_size": None} | changes
    return dataclasses.replace(SMALL, **changes)


def scale_for(format):
    return 4.0 if encoding_of(format).has_global_scale else None


def row_major(format):
    return re.sub("_(swizzled|column_major|packed)$", "", format)


def laid_out(scales, format):
    """Row-major scales (fp32, or bytes) as `format` holds them. The layouts are written out here a second time."""
    rows, columns = scales.shape
    r, c, words = torch.arange(rows)[:, None], torch.arange(columns), -(-columns // 4)
    if format.endswith("_swizzled"):
        flat = torch.zeros(-(-rows // 128) * words * 512, dtype=scales.dtype)
        flat[((r // 128) * words + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4] = scales
        return flat
    if format.endswith("_packed"):
        exponents = torch.where(scales > 0, scales.log2() + 127, 0).long()
        return torch.zeros(rows, words, dtype=torch.int64).index_add_(1, c // 4, exponents << (8 * (c % 4))).int()
    return scales


def assert_scales(actual, expected, format):
    if format.endswith(("_column_major", "_packed")):
        assert actual.stride() == (1, -(-len(expected) // 4) * 4)
    assert_exact(actual.view(torch.uint8) if actual.dtype.itemsize == 1 else actual, laid_out(expected, format))


def inputs(comm, count, seed=0, rank=None):
    """Small integers and weights in eighths, so that toy experts give sums that fp32 holds exactly."""
    config = comm.config
    generator = torch.Generator().manual_seed(1000 * seed + (comm.rank if rank is None else rank))
    x = torch.randint(-7, 8, (count, config.hidden_size), generator=generator)
    x = (
        x
        << torch.randint(0, 4, (count, -(-config.hidden_size // 16)), generator=generator).repeat_interleave(16, 1)[
            :, : config.hidden_size
        ]
    )
    ids = torch.randint(-1, config.num_experts, (count, config.top_k), generator=generator)
    weights = torch.randint(1, 8, (count, config.top_k), generator=generator) / 8
    return x.to(comm.device, config.dtype), ids.to(comm.device, torch.int32), weights.to(comm.device)


def toy_experts(batch):
    """Expert e returns (e + 1) x."""
    return batch.activations.dequantize() * ((batch.topk_ids + 1) * batch.topk_weights).sum(1, keepdim=True)


def expected_output(comm, x, ids, weights, format="none", scale=None):
    """Each rank's share is rounded for the wire, then they are added in rank order, on two_level island by island.

    In a return by pick, each pick's result is rounded, and they are added in the router's order.
    """
    config = comm.config
    x = torch.nn.functional.pad(x.cpu(), (0, config.padded_size - config.hidden_size))
    rows = ep_comm.quantize(x, format, scale or scale_for(format)).dequantize()[:, : config.output_size]
    ids, weights, total = ids.cpu().long(), weights.cpu().float(), torch.zeros(rows.shape)

    def on_wire(sums, combine_format):
        if combine_format == "none":
            return sums.to(config.dtype).float()
        return ep_comm.quantize(sums, combine_format).dequantize()

    def share(rank, combine_format):
        served = torch.isin(ids, torch.tensor(comm.placement[rank], dtype=torch.int64))
        sums = rows * torch.where(served, (ids + 1) * weights, 0).sum(1, keepdim=True)
        return torch.where(served.any(1, keepdim=True), on_wire(sums, combine_format), 0)

    if config.batch_invariant:
        served = torch.tensor([expert for experts in comm.placement for expert in experts])
        for pick, expert in enumerate(ids.T[:, :, None]):
            named = ids == expert
            counts = torch.isin(expert, served) & ~named[:, :pick].any(1, keepdim=True)
            result = rows * (expert + 1) * torch.where(named, weights, 0).sum(1, keepdim=True)
            total += torch.where(counts, on_wire(result, config.combine_format), 0)
    elif comm.transport == "two_level" and len(comm.islands) > 1:
        for island in comm.islands:
            total += on_wire(sum(share(rank, "none") for rank in island).to(config.dtype), config.combine_format)
    else:
        for rank in range(comm.size):
            total += share(rank, config.combine_format)
    return total.to(config.dtype)


def assert_exact(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_output(comm, y, *args, **options):
    expected = expected_output(comm, *args, **options)
    if comm.transport == "naive" and comm.size > 2:
        # The collective chooses the order of the fp32 additions, which may move the last bit of the result.
        torch.testing.assert_close(y.cpu(), expected, rtol=torch.finfo(y.dtype).eps, atol=1e-4, equal_nan=True)
    else:
        assert_exact(y, expected)


def round_trip(comm, x, ids, weights, format="none", **options):
    batch = comm.prepare(x, ids, weights, format, scale_for(format), **options)
    y = comm.finalize(toy_experts(batch)[:, : comm.config.output_size], batch)
    comm.check()
    return y


def checked_round_trip(comm, counts, format="none", seed=0, **options):
    arguments = inputs(comm, counts[comm.rank], seed)
    y = round_trip(comm, *arguments, format, **options)
    assert_output(comm, y, *arguments, format)
    return y


def assert_batch(comm, batch, counts, format, seed=0):
    """Every row, against what its sender must have sent."""
    config, activations = comm.config, batch.activations
    assert activations.format == format and len(batch.source) <= comm.size * config.max_tokens_per_rank
    tensors = (activations.values, batch.topk_ids, batch.topk_weights, batch.local_ids, batch.source)
    assert all(tensor.is_contiguous() for tensor in (*tensors, batch.expert_output))
    values, topk_ids, topk_weights, local_ids, source = (tensor.cpu() for tensor in tensors)

    sent = [[part.cpu() for part in inputs(comm, count, seed, rank)] for rank, count in enumerate(counts)]
    x, ids, weights = (torch.cat(parts) for parts in zip(*sent, strict=True))
    origins = [[rank, token] for rank, count in enumerate(counts) for token in range(count)]
    slots = torch.full((config.num_experts + 1,), -1, dtype=torch.int32)
    slots[comm.local_experts] = torch.arange(len(comm.local_experts), dtype=torch.int32)
    served, live = slots[ids] >= 0, (topk_ids >= 0).any(1)
    assert sorted(source[live].tolist()) == [origins[index] for index in served.any(1).nonzero().flatten()]

    order = [origins.index(origin) for origin in source[live].tolist()]
    assert_exact(topk_ids[live], torch.where(served, ids, -1)[order])
    assert_exact(local_ids[live], slots[ids][order])
    assert_exact(topk_weights[live], torch.where(served, weights, 0)[order])
    assert (source[~live] == -1).all() and (local_ids[~live] == -1).all() and not topk_weights[~live].any()

    x = torch.nn.functional.pad(x[order], (0, config.padded_size - config.hidden_size))
    wanted = ep_comm.quantize(x, row_major(format), scale_for(format))
    assert_exact(values.view(torch.uint8)[live], wanted.values.view(torch.uint8))
    if wanted.scales is None:
        assert activations.scales is None
        return
    raw = torch.uint8 if wanted.scales.dtype.itemsize == 1 else torch.float32
    columns = wanted.scales.shape[1]
    scales = torch.zeros((len(live), columns), dtype=raw)
    scales[live] = wanted.scales.view(raw)
    assert activations.scales.dtype == (torch.int32 if format.endswith("_packed") else wanted.scales.dtype)
    assert_scales(activations.scales, scales, format)


def meet(comm):
    """A host barrier, after which no rank has work in flight."""
    comm.check()
    comm.link.group.exchange(None)


def poison(comm):
    """Fill every data buffer with 0xFF, which reads as NaN in each float type."""
    meet(comm)
    if comm.transport in (*PEER_TRANSPORTS, "two_level"):
        peers = comm.link.transport._relay.transport if comm.transport == "two_level" else comm.link.transport
        layout = peers.layout
        for lane in peers.lanes:
            lane.shared[layout.side :] = 0xFF
            lane.private[layout.counts :] = 0xFF
    meet(comm)


@contextlib.contextmanager
def poisoned_allocations():
    """torch.empty returns NaN or all ones."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _connect_and_run(body, config, transport, args):
    with ep_comm.connect(config, transport=transport) as comm:
        assert comm.transport == transport
        return body(comm, *args)


def on_ranks(body, ranks, transport, device, *args, config=SMALL):
    """`body(comm, *args)` in real processes."""
    return run_ranks(_connect_and_run, ranks, body, config, transport, args, device=device, timeout_s=400)


def _run_cases(cases, config, transport):
    for case in cases:
        _connect_and_run(case, config, transport, ())


def run_cases(cases, ranks, transport, device, config=SMALL):
    """Each case on a fresh communicator, but in the same processes: starting CUDA takes seconds."""
    run_ranks(_run_cases, ranks, cases, config, transport, device=device, timeout_s=400)
