"""Experts that move, and weights that a trainer overwrites."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from benchmarks.random_experts import WEIGHT_FORMATS, random_weights
from ep_comm import ArgumentError, Experts, ExpertWeights, FaultError, MoE
from ep_comm.checkpoints.sharding import shard
from ep_comm.cli.bench.timing import Team
from ep_comm.comm.carrier import Carrier
from ep_comm.diff.reference import reference_layer
from ep_comm.layer.transfer import Transfer, plan_moves
from ep_comm.testing import run_ranks, virtual_ranks
from tests.checkpoints.writers import relative_error, routed_tokens
from tests.layer.test_moe_ranks import groups

BEFORE = [[0, 1, 2], [0, 3, 4]]
AFTER = [[2, 4, 3], [0, 1, 4]]
"""An expert changes slots on each rank, two change ranks, one gains a copy and one loses it."""


def config(dtype=torch.float32, **settings):
    return ep_comm.Config(128, 5, 2, 8, dtype, timeout_s=20, **settings)


def whole(format="float", dtype=torch.float32, **options):
    return random_weights(format, 5, dtype=dtype, bias=True, **options)


def build(comm, weights, table=BEFORE, backend="torch", **options):
    placed = comm.place(table)
    return MoE(comm, Experts(weights.select(placed.local_experts), backend), placement=placed, **options)


def tokens_of(comm):
    return routed_tokens(8 - comm.rank, 128, 5, seed=comm.rank, dtype=comm.config.dtype, device=comm.device)


def assert_right(layer, weights, tolerance=1e-6):
    x, ids, shares = tokens_of(layer.comm)
    seen = ep_comm.quantize(x, layer.format, layer.global_scale).dequantize()
    assert relative_error(layer(x, ids, shares), reference_layer(seen, ids, shares, weights)) < tolerance


def on_two_ranks(function, transport="all_to_all", settings=None):
    with virtual_ranks(settings or config(), 2, transport, device="cpu") as ranks:
        return ranks.run(function)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_moved_experts_have_the_bytes_of_a_fresh_load_at_the_old_addresses(backend, format):
    weights = whole(format, torch.bfloat16)

    def move(comm):
        layer = build(comm, weights, backend=backend)
        tensors = layer.experts.link.slot_tensors()
        layer.rebalance(AFTER)
        fresh = Experts(weights.select(AFTER[comm.rank]), backend)
        assert layer.placement.table == AFTER and layer.experts.expert_ids == fresh.expert_ids
        for moved, loaded in zip(tensors, fresh.link.slot_tensors(), strict=True):
            assert torch.equal(moved.view(torch.uint8), loaded.view(torch.uint8))

    on_two_ranks(move, settings=config(torch.bfloat16))


@pytest.mark.parametrize("transport", ep_comm.TRANSPORTS)
@pytest.mark.parametrize("layout, alignment", [("rows", 1), ("sorted", 4), ("masked", 1)])
@pytest.mark.diagonal
def test_the_layer_is_right_before_and_after(transport, layout, alignment):
    weights = whole("int4_zeros")

    def move(comm):
        layer = build(comm, weights, layout=layout, alignment=alignment)
        assert_right(layer, weights)
        layer.rebalance(AFTER)
        assert_right(layer, weights)

    on_two_ranks(move, transport)


def test_each_layer_plans_from_its_own_load_and_moves_alone():
    weights = whole(), whole(seed=1)

    def serve(comm):
        layers = [build(comm, own, tag=number) for number, own in enumerate(weights)]
        x, _, shares = tokens_of(comm)
        crowded = torch.tensor([[4, -1]]).expand(len(x), 2)
        layers[0](x, crowded, shares)
        assert layers[0].placement.load.tolist() == [0, 0, 0, 0, 15 * comm.rank] and not layers[1].placement.load.any()
        layers[0].rebalance(ep_comm.balance([0, 0, 0, 0, 15], 2, 3, layers[0].placement.table))
        layers[0].placement.load.zero_()
        layers[0](x, crowded, shares)
        assert layers[0].placement.load[4] in (7, 8) and layers[1].placement.table == BEFORE
        for layer, own in zip(layers, weights, strict=True):
            assert_right(layer, own)

    on_two_ranks(serve)


def test_an_impossible_table_is_refused_on_all_ranks_and_the_old_one_stays():
    weights = whole()

    def refuse(comm):
        layer = build(comm, weights)
        for tables, phrase in [
            (2 * [[[0, 1, 2], [0, 3, 1]]], r"no slot for experts \[4\]"),
            (2 * [[[0, 1, 2], [3, 4]]], "gives rank 1 2 experts, but it has 3 slots"),
            (2 * [[[0, 1, 1], [2, 3, 4]]], "twice"),
            (2 * [[[0, 1, 2, 3, 4]]], "lists 1 ranks"),
            ([AFTER, [[0, 1, 2], [3, 4, 5]]], "holds 5"),
            ([None, AFTER], "needs a table"),
            ([AFTER, BEFORE], "different tables"),
        ]:
            with pytest.raises(ArgumentError, match=phrase):
                layer.rebalance(tables[comm.rank])
        with pytest.raises(ArgumentError, match=r"experts \[4\], whose weights no rank holds"):
            build(comm, weights, [[0, 1, 2], [0, 1, 3]], allow_missing_experts=True).rebalance(BEFORE)
        with pytest.raises(ArgumentError, match="store their experts differently"):
            build(comm, weights, backend=["torch", "triton"][comm.rank]).rebalance(AFTER)
        with pytest.raises(ArgumentError, match="only move the weights of an ep_comm.Experts"):
            MoE(comm, lambda batch: batch.expert_output).rebalance("round_robin")
        batch = comm.prepare(*tokens_of(comm))
        with pytest.raises(ArgumentError, match="between steps"):
            layer.rebalance(AFTER)
        comm.finalize(batch.expert_output, batch)
        assert layer.placement.table == BEFORE
        assert_right(layer, weights)

    on_two_ranks(refuse)
    with pytest.raises(ArgumentError, match="needs a communicator"):
        MoE(None, Experts(weights)).rebalance([range(5)])
    with pytest.raises(ArgumentError, match="but comm is None"):
        MoE(None, Experts(weights), layout="masked")


def test_layers_that_share_a_placement_refuse_to_run_until_each_has_moved():
    weights = whole()
    with ep_comm.connect(config(), device="cpu") as comm:
        first, second = (MoE(comm, Experts(weights)) for _ in range(2))
        first.rebalance([[4, 3, 2, 1, 0]])
        with pytest.raises(ArgumentError, match=r"serves \[4, 3, 2, 1, 0\]"):
            second(*tokens_of(comm))
        second.rebalance(comm.placement)
        for layer in (first, second):
            assert_right(layer, weights)


def test_a_failure_keeps_the_old_placement_or_stops_the_layer(monkeypatch):
    weights, fetch = whole(), Transfer.run

    def lose_the_weights(transfer, moves, carriers):
        fetch(transfer, moves, carriers)
        if transfer._group.rank and any(move.expert == 1 for move in moves):
            raise RuntimeError("the link went down")

    def fail(comm):
        layer = build(comm, weights)
        with pytest.raises(FaultError, match="the link went down"):
            layer.rebalance(AFTER)
        assert layer.placement.table == BEFORE
        assert_right(layer, weights)
        if comm.rank:
            with mock.patch.object(layer.placement, "update", side_effect=KeyboardInterrupt):
                with pytest.raises(KeyboardInterrupt):
                    layer.rebalance([[0, 1, 2], [0, 4, 3]])
            with pytest.raises(ArgumentError, match="cut short"):
                MoE(None, layer.experts)
        else:
            layer.rebalance([[0, 1, 2], [0, 4, 3]])
        with pytest.raises(FaultError, match="cut short"):
            layer(*tokens_of(comm))

    monkeypatch.setattr(Transfer, "run", lose_the_weights)
    on_two_ranks(fail)


def test_weights_come_from_the_nearest_holder_that_has_sent_least():
    before = [[0, 1], [0, 2], [3, 4], [5, 6], [0, 7], [8, 9]]
    after = [[1, 0], [0, 2], [3, 0], [0, 6], [0, 7], [8, 0]]
    moves = plan_moves(before, after, [[0, 1, 2, 3], [4, 5]])
    assert [(move.source, move.target) for move in moves] == [(0, 0), (0, 0), (0, 2), (1, 3), (4, 5)]


def give_up_soon(poll):
    return lambda is_done, timeout_s, spin_s: poll(is_done, 0.5, spin_s)


def _between_processes(tp_size, backend, tolerance):
    ep_group, tp_group = groups(tp_size)
    with ep_comm.connect(config(torch.bfloat16 if backend == "triton" else torch.float32), ep_group, "naive") as comm:
        weights = whole("int4_zeros", comm.config.dtype, intermediate=128).to(comm.device)
        layer = build(comm, shard(weights, tp_group.rank(), tp_size), backend=backend, tp_group=tp_group)
        with pytest.raises(ArgumentError, match="holds 9"):
            layer.rebalance([[9], []] if dist.get_rank() == 0 else AFTER)
        assert layer.placement.table == BEFORE
        assert_right(layer, weights, tolerance)
        with mock.patch.object(Carrier, "pass_on", autospec=True, side_effect=Carrier.pass_on) as spy:
            layer.rebalance(AFTER)
            layer.rebalance(AFTER)
        assert_right(layer, weights, tolerance)
        one_expert = sum(tensor[0].nbytes for tensor in layer.experts.link.slot_tensors())
        received = sum(call.args[3][1].nbytes for call in spy.call_args_list if call.args[3]) / one_expert

        def never_send(carrier, *messages):
            if dist.get_rank() == 0:
                raise RuntimeError("no route")
            pass_on(carrier, *messages)

        pass_on, carrier = Carrier.pass_on, comm.link.carrier
        with mock.patch.object(Carrier, "pass_on", never_send), pytest.raises(FaultError, match="old placement stays"):
            with mock.patch.object(carrier._engine, "_poll", give_up_soon(carrier._engine._poll)):
                layer.rebalance(BEFORE)
        assert layer.placement.table == AFTER
        assert_right(layer, weights, tolerance)
        layer.rebalance(BEFORE)
        assert_right(layer, weights, tolerance)
    return received


def _aborted_in_silence():
    """An aborted collective of NCCL ends with no error, and delivers nothing."""
    with ep_comm.connect(config(), transport="naive") as comm:
        layer = build(comm, weights := whole())
        layer.rebalance(AFTER)
        with mock.patch.object(comm.link.carrier._engine, "_start", return_value=lambda: None):
            with pytest.raises(FaultError, match="old placement stays.*aborted"):
                layer.rebalance(BEFORE)
        assert layer.placement.table == AFTER
        assert_right(layer, weights)


def test_an_aborted_transfer_is_not_taken_for_weights():
    run_ranks(_aborted_in_silence, 2, device="cpu")


def test_only_the_experts_that_arrive_travel_between_processes_under_tp():
    assert run_ranks(_between_processes, 4, 2, "torch", 1e-6, device="cpu") == [2, 2, 1, 1]


@pytest.mark.gpu
def test_weights_travel_through_nccl():
    assert run_ranks(_between_processes, 2, 1, "triton", 2**-7, timeout_s=240) == [2, 1]


def trained(step, device):
    """What a trainer might push: fp8 weights, whose activations' scale changes too."""
    generator = torch.Generator().manual_seed(step)
    gate, up, down = (torch.randn(5, 128, 128, generator=generator).to(device, torch.float8_e4m3fn) for _ in range(3))
    multipliers = [torch.full((5,), 0.05 + 0.02 * step, device=device)] * 3
    options = {"dtype": torch.bfloat16, "format": "fp8_tensor", "global_scale": 20.0 * (1 + step)}
    return ExpertWeights.from_tensors(gate, up, down, multipliers=multipliers, **options)


def test_a_trainer_pushes_weights_between_rollouts():
    def rollouts(comm):
        layer = build(comm, trained(0, "cpu"))
        for step, table in enumerate((AFTER, BEFORE), 1):
            layer.rebalance(table)
            layer.experts.update(trained(step, "cpu").select(layer.placement.local_experts))
            assert layer.global_scale == 20 * (1 + step)
            assert torch.equal(layer(*tokens_of(comm)), build(comm, trained(step, "cpu"), table)(*tokens_of(comm)))

    on_two_ranks(rollouts, settings=config(torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4_zeros", "nvfp4", "trained"])
def test_a_graph_captured_before_follows_moved_and_updated_weights(format):
    device = torch.device("cuda", 0)
    old, new = (
        trained(step, device) if format == "trained" else whole(format, torch.bfloat16, device=device, seed=step)
        for step in range(2)
    )
    with virtual_ranks(config(torch.bfloat16), 2, device=device) as ranks:
        driver, tokens = Team(2, device, virtual=True).graph_driver(), [tokens_of(comm) for comm in ranks]
        layers = ranks.run(build, old, BEFORE, "triton")
        graphs, outputs = driver._capture(lambda rank: layers[rank](*tokens[rank]))

        def assert_replays_like_a_fresh_load_of(weights):
            driver._replay(graphs)
            driver.synchronize()
            fresh = ranks.run(build, weights, AFTER, "triton")
            expected = driver.once(lambda rank: fresh[rank](*tokens[rank]))
            for rank, output in outputs.items():
                layers[rank].check()
                assert torch.equal(output, expected[rank])
                assert relative_error(output, reference_layer(*tokens[rank], weights)) < 2**-3

        ranks.run(lambda comm: layers[comm.rank].rebalance(AFTER))
        assert_replays_like_a_fresh_load_of(old)
        ranks.run(lambda comm: layers[comm.rank].experts.update(new.select(AFTER[comm.rank])))
        assert_replays_like_a_fresh_load_of(new)

        sharing = [
            MoE(comm, Experts(new.select(own.experts.expert_ids)), placement=own.placement)
            for comm, own in zip(ranks, layers, strict=True)
        ]
        with pytest.raises(ArgumentError, match="its captured graph would be wrong"):
            ranks.run(lambda comm: sharing[comm.rank].rebalance(BEFORE))
