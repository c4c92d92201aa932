"""Sorted, masked and exact batches, against a plain loop over the picks."""

import itertools

import pytest
import torch

import ep_comm
from ep_comm.testing import virtual_ranks
from ep_comm.transports.peer import two_sided
from tests.transports.common import (
    SMALL,
    assert_exact,
    assert_output,
    assert_scales,
    every_transport,
    inputs,
    poison,
    poisoned_allocations,
    row_major,
    scale_for,
    small,
)

KINDS = {
    "masked": {"layout": "masked"},
    "masked, zeroed": {"layout": "masked", "alignment": 1, "zero_dead_rows": True},
    "masked, aligned": {"layout": "masked", "alignment": 7, "zero_dead_rows": True},
    "sorted": {"layout": "sorted"},
    "aligned": {"layout": "sorted", "alignment": 4, "zero_dead_rows": True},
    "exact sorted": {"layout": "sorted", "alignment": 3, "exact": True},
    "exact rows": {"exact": True},
}


def picks_of(experts, sent):
    """For each slot, (rank, token, weight) of its rows in order."""
    return [
        [
            (rank, token, weights[token][ids[token] == expert].sum().item())
            for rank, (_, ids, weights) in enumerate(sent)
            for token in (ids == expert).any(1).nonzero().flatten().tolist()
        ]
        for expert in experts
    ]


def assert_rows(comm, activations, fields, rows, sent, format, zeroed, is_sorted=False):
    """`rows` has (slot, rank, token, weight) for a live row, and None for a dead one. Later rows are unspecified."""
    ids, weights, slots, source = (field[: len(rows)].cpu() for field in fields)
    assert slots.flatten().tolist() == [row[0] if row else -1 for row in rows]
    assert ids.flatten().tolist() == [comm.local_experts[row[0]] if row else -1 for row in rows]
    assert source.tolist() == [list(row[1:3]) if row else [-1, -1] for row in rows]
    assert weights.flatten().tolist() == [row[3] if row else 0 for row in rows]
    live = torch.tensor([bool(row) for row in rows], dtype=torch.bool)
    x = torch.zeros((len(activations.values), comm.config.padded_size), dtype=comm.config.dtype)
    for index, row in enumerate(rows):
        if row:
            x[index, : comm.config.hidden_size] = sent[row[1]][0][row[2]]
    wanted = ep_comm.quantize(x, row_major(format), scale_for(format))
    compared = live | zeroed
    values = activations.values.cpu().view(torch.uint8)[: len(rows)]
    assert_exact(values[compared], wanted.values.view(torch.uint8)[: len(rows)][compared])
    assert_exact(activations.dequantize().cpu()[: len(rows)][live], wanted.dequantize()[: len(rows)][live])
    if wanted.scales is not None and len(rows) == len(x) and (zeroed or is_sorted):
        scales = wanted.scales.view(torch.uint8) if wanted.scales.dtype.itemsize == 1 else wanted.scales
        assert_scales(activations.scales, scales * live[:, None], format)


def assert_layout(comm, batch, sent, format, options):
    picks = picks_of(comm.local_experts, sent)
    fields = (batch.topk_ids, batch.topk_weights, batch.local_ids, batch.source)
    zeroed, layout = options.get("zero_dead_rows", False), options.get("layout", "rows")
    assert batch.layout == layout and batch.slot_experts == tuple(comm.local_experts)
    assert batch.counts.dtype == torch.int32 and batch.counts.device == comm.device
    assert batch.host_counts == (batch.counts.tolist() if options.get("exact") else None)
    if layout == "rows":
        origins = sorted({pick[:2] for slot in picks for pick in slot})
        assert batch.source.tolist() == [list(origin) for origin in origins]
        assert batch.host_counts == [sum(int((ids == e).sum()) for _, ids, _ in sent) for e in comm.local_experts]
        return
    assert batch.counts.tolist() == list(map(len, picks))
    groups = [[(slot, *pick) for pick in own] for slot, own in enumerate(picks)]
    if layout == "masked":
        length = comm.size * options.get("max_tokens", comm.config.max_tokens_per_rank)
        length += -length % options.get("alignment", 128)
        assert batch.expert_output.shape == (len(picks), length, comm.config.output_size)
        for slot, rows in enumerate(groups):
            rows = rows + [None] * (length - len(rows)) * zeroed
            assert_rows(comm, batch.activations[slot], [field[slot] for field in fields], rows, sent, format, zeroed)
        return
    groups = [rows + [None] * (-len(rows) % options.get("alignment", 1)) for rows in groups]
    assert batch.offsets.tolist() == [0, *itertools.accumulate(map(len, groups))]
    rows = list(itertools.chain(*groups))
    assert len(rows) == len(batch.source) or not options.get("exact")
    assert len(batch.source) % options.get("alignment", 1) == 0
    assert_rows(
        comm, batch.activations, fields, rows + [None] * (len(batch.source) - len(rows)), sent, format, zeroed, True
    )


def toy_results(batch, weighted):
    """Expert e returns (e + 1) x, and every row that is dead or unspecified holds NaN."""
    live = (batch.topk_ids >= 0).any(-1, keepdim=True)
    if batch.layout == "masked":
        live = (torch.arange(live.shape[1], device=live.device) < batch.counts[:, None])[:, :, None]
    gain = ((batch.topk_ids + 1) * (batch.topk_weights if weighted else 1)).sum(-1, keepdim=True)
    return torch.where(live, batch.activations.dequantize() * gain, torch.nan)


def checked_step(comm, counts, format, options, seed=0, route=None, halves=False, weighted=True):
    sent = [[part.cpu() for part in inputs(comm, count, seed, rank)] for rank, count in enumerate(counts)]
    for _, ids, _ in sent if route is not None else ():
        ids[:] = route
    mine = [part.to(comm.device) for part in sent[comm.rank]]
    arguments = (*mine, format, scale_for(format))
    batch = comm.prepare_async(*arguments, **options).wait() if halves else comm.prepare(*arguments, **options)
    assert_layout(comm, batch, sent, format, options)
    weighted = weighted or batch.layout == "rows"
    partial = toy_results(batch, weighted)[..., : comm.config.output_size]
    if halves:
        y = comm.finalize_async(partial, batch, weighted=weighted).wait()
    else:
        y = comm.finalize(partial, batch, weighted=weighted)
    comm.check()
    assert_output(comm, y, *mine, format)


@every_transport
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["fp8_block_column_major"])
def test_each_layout_on_each_transport(device, transport, kind, format):
    turn = list(KINDS).index(kind) + ep_comm.TRANSPORTS.index(transport)
    with virtual_ranks(SMALL, 2, transport, device=device) as ranks, poisoned_allocations():
        ranks.run(checked_step, [5, 3], format, KINDS[kind], turn, None, turn % 2 == 0, turn % 4 < 2)


@pytest.mark.parametrize("format", ep_comm.FORMATS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.diagonal
def test_each_format(device, format, kind):
    """Rows end in a partial block and a partial word of scales, and three ranks hold 2, 1 and 1 experts."""
    config = small(hidden_size=168, top_k=3)
    with virtual_ranks(config, 3, "all_to_all", device=device) as ranks, poisoned_allocations():
        ranks.run(checked_step, [5, 0, 3], format, KINDS[kind] | {"max_tokens": 5}, 1, None, False, False)


def all_to_one_then_none(comm, options):
    poison(comm)
    checked_step(comm, [8, 8], "mxfp8_swizzled", options, route=1, weighted=False)
    checked_step(comm, [3, 0], "mxfp8_swizzled", options, seed=1, route=torch.tensor([2, -1]), weighted=False)
    checked_step(comm, [0, 0], "mxfp8_swizzled", options | {"max_tokens": 0})


@every_transport
@pytest.mark.parametrize("kind", ["masked", "aligned", "exact rows"])
@pytest.mark.diagonal
def test_nothing_stale_is_counted_or_summed(device, transport, kind):
    with virtual_ranks(SMALL, 2, transport, device=device) as ranks, poisoned_allocations():
        ranks.run(all_to_one_then_none, KINDS[kind])


@pytest.mark.parametrize("kind", ["masked, zeroed", "aligned"])
def test_many_slots_many_rows_and_a_rank_with_none(device, kind):
    """More slots than are counted at once, more rows than a short batch, and more scales than one tile."""
    config = ep_comm.Config(16, 70, 5, 1030, placement=[list(range(69, -1, -1)), []])
    most = 1030 if kind == "aligned" else 20
    with virtual_ranks(config, 2, "naive", device=device) as ranks:
        ranks.run(checked_step, [most, 9], "fp8_token", KINDS[kind] | {"max_tokens": most})
    with virtual_ranks(small(hidden_size=4160), 1, "naive", device=device) as ranks:
        ranks.run(checked_step, [2], "nvfp4_swizzled", KINDS[kind] | {"max_tokens": 2})


@every_transport
def test_sums_return_quantized(device, transport):
    with virtual_ranks(small(combine_format="mxfp8"), 2, transport, device=device) as ranks:
        ranks.run(checked_step, [3, 2], "none", KINDS["sorted"], 0, None, False, False)


def carry_extras(comm, options):
    x, ids, weights = inputs(comm, 4)
    labels = torch.arange(4, device=comm.device)[:, None].repeat(1, 2) + 100 * comm.rank + 1
    batch = comm.prepare(x, ids, weights, extras={"labels": labels}, **options)
    rank, token = batch.source.long().split(1, dim=-1)
    assert_exact(batch.extras["labels"], torch.where(rank >= 0, 100 * rank + token + 1, 0).expand_as(batch.source))
    comm.finalize(batch.expert_output, batch)


@pytest.mark.parametrize("kind", ["masked, zeroed", "aligned", "exact rows"])
@pytest.mark.parametrize("transport", ["naive", "one_sided"])
@pytest.mark.diagonal
def test_extras_follow_their_rows(device, transport, kind):
    with virtual_ranks(small(extra_bytes=20), 2, transport, device=device) as ranks, poisoned_allocations():
        ranks.run(carry_extras, KINDS[kind])


def send_quantized(comm, format):
    x, ids, weights = inputs(comm, 3)
    options = {"layout": "sorted"} if "packed" in format else {}
    batch = comm.prepare(ep_comm.quantize(x, format, scale_for(format)), ids, weights, **options)
    assert batch.activations.format == format
    assert_output(comm, comm.finalize(toy_results(batch, True), batch), x, ids, weights, format)


@every_transport
@pytest.mark.parametrize("format", ["fp8_block_ue8m0_packed", "nvfp4_swizzled", "fp8_tensor", "int8_token", "none"])
@pytest.mark.diagonal
def test_tokens_that_are_quantized_already(device, transport, format):
    with virtual_ranks(SMALL, 2, transport, device=device) as ranks:
        ranks.run(send_quantized, format)


def test_two_sided_returns_a_long_batch_in_windows(device, monkeypatch):
    monkeypatch.setattr(two_sided, "WINDOW_BYTES", 1024)

    def in_place(comm):
        x, ids, weights = inputs(comm, 7 - 4 * comm.rank)
        batch = comm.prepare(x, ids, weights)
        partial = toy_results(batch, True).to(x.dtype)
        assert_output(comm, comm.finalize(partial, batch, out=partial[8:][: len(x)]), x, ids, weights)
        checked_step(comm, [2, 8], "none", KINDS["exact sorted"], halves=True)

    with virtual_ranks(SMALL, 2, "two_sided", device=device) as ranks:
        ranks.run(in_place)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "grouped"}, "unknown layout 'grouped'"),
        ({"layout": "sorted", "alignment": 0}, "alignment must be"),
        ({"layout": "rows", "alignment": 8}, "alignment is for layout='sorted'"),
        ({"layout": "masked", "exact": True}, "exact=True is for"),
        ({"exact": "yes"}, "exact must be a bool"),
        ({"placement": [[0, 1, 2, 3]]}, "must come from comm.place"),
    ],
)
def test_bad_options_are_named(options, message):
    with ep_comm.connect(SMALL, transport="naive", device="cpu") as comm:
        x, ids, weights = inputs(comm, 3)
        with pytest.raises(ep_comm.ArgumentError, match=message):
            comm.prepare(x, ids, weights, **options)
        with pytest.raises(ep_comm.ArgumentError, match="quantized as 'mxfp8', which can't arrive as 'fp8_block'"):
            comm.prepare(ep_comm.quantize(x, "mxfp8"), ids, weights, "fp8_block")
        batch = comm.prepare(x, ids, weights)
        with pytest.raises(ep_comm.ArgumentError, match="weighted=False needs one pick a row"):
            comm.finalize(batch.expert_output, batch, weighted=False)
        assert_output(comm, comm.finalize(toy_results(batch, True), batch), x, ids, weights)
