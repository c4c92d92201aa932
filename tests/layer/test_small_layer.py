"""Among several ranks, an eager small step is one launch. Each rank decides that for itself."""

import contextlib
import dataclasses
import random
from unittest import mock

import pytest
import torch

import ep_comm
from benchmarks.random_experts import GPT_OSS, random_weights
from ep_comm import Experts, MoE
from ep_comm.data.activation import Activation
from ep_comm.testing import run_ranks, virtual_ranks
from ep_kernels.comm.layout import EMPTY, SPARE_ZEROS
from tests.launches import launched_kernels
from tests.layer.test_decode import EXPERTS, HIDDEN, TOP_K, assert_within_rounding, tokens
from tests.layer.test_lone_rank import Reader
from tests.transports.common import poison
from tests.transports.test_small_steps import assert_landings_are_empty

CONFIG = ep_comm.Config(HIDDEN, EXPERTS, TOP_K, 20)
WHOLE = "small_layer_kernel"


def layers_on(ranks, weights, format=None):
    layers = [MoE(comm, Experts(weights.select(comm.local_experts), "triton"), format) for comm in ranks]
    if weights.device.type == "cuda":
        ranks.run(lambda comm: comm.warm_up([layers[comm.rank].format]))
    return layers


@contextlib.contextmanager
def in_three_launches(*comms):
    for comm in comms:
        comm.link.observers = [Reader()]
    yield
    for comm in comms:
        comm.link.observers = []


def run(ranks, layers, given, max_tokens):
    """The outputs, and how many ranks took one launch."""
    with launched_kernels() as names:
        outputs = ranks.run(lambda comm: layers[comm.rank](*given[comm.rank], max_tokens))
    for comm in ranks:
        lane, layout = comm.link.transport.lanes[0], comm.link.transport.layout
        assert not lane.private[layout.spare_zeros :][: 4 * SPARE_ZEROS].any()
    return outputs, names.count(WHOLE)


@pytest.mark.diagonal
@pytest.mark.parametrize("counts", [(1, 1), (3, 0, 7), (16, 2)])
@pytest.mark.parametrize(
    ("weights", "format", "dtype", "options"),
    [
        ("float", None, torch.bfloat16, {}),
        ("fp8_block", "fp8_block_column_major", torch.bfloat16, {}),
        ("fp8_tensor", None, torch.float16, {}),
        ("mxfp4", "none", torch.bfloat16, {"activation": GPT_OSS, "bias": True}),
        ("int4_zeros", None, torch.float16, {"activation": Activation(router_weight_on_input=True)}),
    ],
)
def test_it_matches_fp32_and_has_the_bits_of_three_launches(device, weights, format, dtype, options, counts):
    weights = random_weights(weights, 12, HIDDEN, 128, dtype=dtype, device=device, **options)
    # Half of the experts get no pick.
    placement = [range(rank, 12, len(counts)) for rank in range(len(counts))]
    config = dataclasses.replace(CONFIG, num_experts=12, dtype=dtype, placement=placement)
    with virtual_ranks(config, len(counts), device=device) as ranks:
        layers, given = layers_on(ranks, weights, format), [tokens(comm, counts[comm.rank]) for comm in ranks]
        ranks.run(poison)
        outputs, wholes = run(ranks, layers, given, max(counts))
        ranks.run(assert_landings_are_empty)
        with in_three_launches(*ranks):
            expected, none = run(ranks, layers, given, max(counts))
        assert (wholes, none) == (len(counts), 0) and all(map(torch.equal, outputs, expected))
        assert_within_rounding(outputs[0], layers[0], weights, *given[0])


def test_ranks_may_choose_differently_and_keep_the_same_counters():
    weights = random_weights("float", EXPERTS, HIDDEN, 64)

    def steps(observed_ranks):
        with virtual_ranks(CONFIG, 2, device="cpu") as ranks:
            layers, results = layers_on(ranks, weights), []
            for count, observed in zip((2, 17, 0), observed_ranks, strict=True):
                given = [tokens(comm, count) for comm in ranks]
                given[0][0].view(torch.int32)[:, 5] = EMPTY.value
                with in_three_launches(*(ranks[rank] for rank in observed)):
                    results.append(run(ranks, layers, given, max(count, 1)))
            counters = [(dataclasses.replace(comm.stats(), wait_s=[]), comm.expert_load.tolist()) for comm in ranks]
        outputs, wholes = zip(*results, strict=True)
        return [y.view(torch.int16).tolist() for step in outputs for y in step], counters, wholes

    (*ours, wholes), (*theirs, _) = steps([[1], [], []]), steps([[0, 1]] * 3)
    assert ours == theirs and wholes == (1, 0, 2)


def bad_id(layer, x, ids, shares):
    return layer(x, ids.fill_(EXPERTS), shares, 2)


def other_max_tokens(layer, x, ids, shares):
    return layer(x, ids, shares, 3)


def larger_step(layer, x, ids, shares):
    return layer(x, ids, shares, 17)


def absent(layer, x, ids, shares):
    pass


def no_return(layer, x, ids, shares):
    layer.comm.prepare(x, ids, shares, max_tokens=2, tag="layer")


def quantized(layer, x, ids, shares):
    return layer(ep_comm.quantize(x, "fp8_block"), ids, shares, 2)


def failed_load(layer, x, ids, shares):
    with mock.patch.object(layer._current_runner().launches, "by_lane", side_effect=OSError("the disk is full")):
        with pytest.raises(OSError):
            layer(x, ids, shares, 2)


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (bad_id, f"expert id {EXPERTS}"),
        (other_max_tokens, "disagree about max_tokens"),
        (larger_step, "disagree about max_tokens"),
        (absent, "timed out: rank 1 "),
        (no_return, "timed out: rank 1 "),
        (quantized, "takes x as floats"),
        (failed_load, "the disk is full"),
    ],
)
def test_a_peers_mistake_is_a_fault_and_recovery_follows(device, mistake, message):
    weights = random_weights("float", EXPERTS, HIDDEN, 128, device=device)
    config = dataclasses.replace(CONFIG, timeout_s=1.5 if "timed out" in message else 20)
    with virtual_ranks(config, 2, device=device) as ranks:
        layers, outputs = layers_on(ranks, weights), {}
        for layer in layers:
            layer.tag = "layer"
            layer.warm_up()
        given = [tokens(comm, 2) for comm in ranks]
        spoilt = tokens(ranks[1], 2)

        def step(rank):
            with ranks.on_rank(rank), contextlib.suppress(ep_comm.Error):
                outputs[rank] = mistake(layers[1], *spoilt) if rank else layers[0](*given[0], 2)

        with launched_kernels() as names:
            if device.type == "cuda":
                step(1), step(0)
            else:
                ranks.run(lambda comm: step(comm.rank))
        with ranks.on_rank(0), pytest.raises(ep_comm.FaultError, match=message):
            ranks[0].check()
        assert mistake in (quantized, failed_load) or WHOLE in names
        assert 0 not in outputs or outputs[0].isnan().all()
        ranks.run(lambda comm: comm.recover())
        ys, wholes = run(ranks, layers, given, 2)
        assert wholes == 2
        assert_within_rounding(ys[0], layers[0], weights, *given[0])


def test_survivors_go_on_in_one_launch(device):
    weights = random_weights("float", EXPERTS, HIDDEN, 128, device=device)
    config = dataclasses.replace(CONFIG, placement=[range(3), [2, 3], range(3, 6)])
    with virtual_ranks(config, 3, device=device) as ranks:
        layers, given = layers_on(ranks, weights), [tokens(comm, 2) for comm in ranks]
        ranks.run(lambda comm: comm.close() if comm.rank == 1 else comm.recover(without=[1]))
        with launched_kernels() as names:
            y, _, _ = ranks.run(lambda comm: comm.rank == 1 or layers[comm.rank](*given[comm.rank], 2))
        assert names.count(WHOLE) == 2
        assert_within_rounding(y, layers[0], weights, *given[0])


def steps_in_a_process(format):
    with ep_comm.connect(CONFIG, transport="one_sided") as comm:
        weights = random_weights(format, EXPERTS, HIDDEN, 128, device=comm.device)
        layer = MoE(comm, Experts(weights.select(comm.local_experts)))
        for count in (1, 8, 3):
            given = tokens(comm, count - comm.rank)
            with launched_kernels() as names:
                y = layer(*given, count)
            with launched_kernels() as captured, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = layer(*given, count)
            graph.replay()
            assert torch.equal(y, replayed) and names == [WHOLE] and len(captured) == 3
        assert_within_rounding(y, layer, weights, *given)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_block", "int4"])
def test_one_launch_between_processes_and_three_in_their_graphs(format):
    run_ranks(steps_in_a_process, 2, format, device="cuda", timeout_s=400)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "count", "hidden"),
    [("fp8_block", 8, 2048), ("int4", 2, 2048), ("float", 16, 2048), ("fp8_block", 4, 256)],
)
def test_soak_of_one_launch_among_other_steps(format, count, hidden, replays=400):
    """Ranks dawdle and choose at random, so each meets peers that are ahead and behind, in one launch and in three.

    Four ranks' headers, like a row of 256 bytes, are 64 words. So two of a program's warps repeat the others' loads.
    """
    device, chance = torch.device("cuda", 0), random.Random(0)
    weights, config = random_weights(format, 64, hidden, 512, device=device), ep_comm.Config(hidden, 64, 8, 24)
    with virtual_ranks(config, count, device=device) as ranks:
        layers, steps = layers_on(ranks, weights), []
        for most in chance.choices((1, 1, 2, 5, 16, 24), k=25):
            picks = [torch.rand(chance.choice((0, most, most)), 64, device=device).topk(8) for _ in ranks]
            given = [(torch.randn(len(ids), hidden, device=device).bfloat16(), ids, shares) for shares, ids in picks]
            if format != "fp8_block" and chance.random() < 0.2:
                given[0][0].view(torch.int32)[:1, 5] = EMPTY.value
            with in_three_launches(*ranks):
                steps.append((given, most, run(ranks, layers, given, most)[0]))
        graphs, wrong = [torch.cuda.CUDAGraph() for _ in ranks], torch.zeros(count, dtype=torch.int64, device=device)
        torch.cuda.synchronize()
        for comm, layer, graph in zip(ranks, layers, graphs, strict=True):
            # Only graphs are fast enough to race.
            layer._current_runner()._is_faster_apart = lambda _: False
            with ranks.on_rank(comm.rank), launched_kernels() as names:
                graph.capture_begin(capture_error_mode="relaxed")
                outputs = []
                for given, most, _ in steps:
                    if chance.random() < 0.3:
                        torch.cuda._sleep(chance.randrange(60_000))
                    with in_three_launches(*[comm] * (chance.random() < 0.2)):
                        outputs.append(layer(*given[comm.rank], most))
                expected = torch.cat([step[2][comm.rank] for step in steps])
                wrong[comm.rank] += (torch.cat(outputs).view(torch.int16) != expected.view(torch.int16)).sum()
                graph.capture_end()
            assert names.count(WHOLE) > 5
        for _ in range(replays):
            for rank, graph in enumerate(graphs):
                with ranks.on_rank(rank):
                    graph.replay()
        ranks.run(lambda comm: comm.check())
        assert not wrong.any()
