"""Ranks of a TP group that disagree. The device's comparison also runs here on gloo, under the interpreter."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm import ArgumentError, Experts, FaultError, MismatchError, MoE
from ep_comm.checkpoints.sharding import shard
from ep_comm.layer import device_sums, tensor_parallel
from ep_comm.testing import run_ranks
from ep_kernels.runtime.launch import compile_only
from tests.layer.test_moe_ranks import groups


def identity_experts(ids, device, tp_rank=0, tp_size=1):
    """relu(1 * x)^2 is x where x is 0 or 1."""
    eye = torch.eye(128, dtype=torch.bfloat16).expand(4, -1, -1)
    whole = ep_comm.ExpertWeights.from_tensors(None, eye, eye, activation="relu2")
    return Experts(shard(whole.select(ids), tp_rank, tp_size).to(device))


def tokens(device):
    x = (torch.arange(5 * 128).view(5, 128) % 3 == 0).bfloat16()
    ids = torch.tensor([[0, 1], [2, 3], [3, -1], [-1, -1], [1, 2]])
    return [tensor.to(device) for tensor in (x, ids, torch.where(ids < 0, 0, 1 / (ids >= 0).sum(1, keepdim=True)))]


def new_layer(device, group=None):
    experts = identity_experts(range(4), device, dist.get_rank(), 2)
    return MoE(None, experts, tp_group=group or dist.new_group())


def assert_faults(layer, given, error, phrase):
    y = None
    with pytest.raises(error, match=phrase):
        y = layer(*given)
        layer.check()
    assert y is None or y.isnan().all()


def padding_may_differ(device):
    x, ids, weights = tokens(device)
    expected = x * (ids >= 0).any(1, keepdim=True)
    x[3], weights[2, 1] = dist.get_rank(), dist.get_rank()
    layer = new_layer(device)
    assert torch.equal(layer(x, ids.int() if dist.get_rank() else ids, weights), expected)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 128)
    layer.check()


def other_tokens(device):
    for changed, index in ((0, (4, 127)), (1, (0, 0)), (2, (1, 1))):
        given = tokens(device)
        given[changed][index] += dist.get_rank()
        assert_faults(new_layer(device), given, MismatchError, "same tokens")
    reversed_on_one = [tensor.flip(0) if dist.get_rank() else tensor for tensor in tokens(device)]
    assert_faults(new_layer(device), reversed_on_one, MismatchError, "same tokens")


def other_layers(device):
    group = dist.new_group()
    layers = [new_layer(device, group) for _ in range(2)]
    assert_faults(layers[dist.get_rank()], tokens(device), MismatchError, "different layers")


def placements_change(device):
    rank, given = dist.get_rank(), tokens(device)
    ep_group, _ = groups(2)

    def halves(comm, *tables, wrapped=False):
        comm.set_placement([tables[rank]])
        experts = identity_experts(comm.local_experts, device)
        return (lambda batch: experts(batch)) if wrapped else experts

    for wrapped, tables, phrase in [
        (False, ([0, 1], [1, 2, 3]), "count once"),
        (False, ([0, 1], [3]), r"experts \[2\]|expert 2 "),
        (True, ([0], [2, 3]), r"experts \[1\]|expert 1 "),
    ]:
        with ep_comm.connect(ep_comm.Config(128, 4, 2, 8), ep_group, "naive") as comm:
            layer = MoE(comm, halves(comm, [0, 1], [2, 3], wrapped=wrapped), tp_group=dist.new_group())
            expected = layer(*given)
            layer.experts = halves(comm, [3, 0], [1, 2], wrapped=wrapped)
            assert torch.equal(layer(*given), expected)
            layer.experts = halves(comm, [0, 1], [2, 3], wrapped=wrapped)
            layer(*given)
            layer.experts = halves(comm, *tables, wrapped=wrapped)
            assert_faults(layer, given, ArgumentError, phrase)


@contextlib.contextmanager
def mismatched_sum(device):
    """Gloo would end the process, so it sums nothing, and only notes that the group is aborted."""
    if device.type == "cuda" or not tensor_parallel._sums_on_device(None, device):
        yield lambda: True
        return
    aborted = threading.Event()
    with mock.patch.object(dist, "all_reduce"), mock.patch.object(dist.ProcessGroup, "abort", lambda _: aborted.set()):
        with mock.patch.object(device_sums, "_STUCK_LOOKS", 0):
            yield lambda: aborted.wait(60)


def other_counts(device):
    layer = new_layer(device)
    layer(*tokens(device))
    with mismatched_sum(device) as is_aborted:
        assert_faults(layer, [tensor[dist.get_rank() :] for tensor in tokens(device)], MismatchError, "shapes")
        assert is_aborted()


def one_rank_raises(device):
    layer, (x, ids, weights) = new_layer(device), tokens(device)
    layer(x, ids, weights)
    with mismatched_sum(device) as is_aborted:
        if dist.get_rank():
            assert_faults(layer, (x, ids, weights.double()), ArgumentError, "topk_weights must")
        else:
            assert_faults(layer, (x, ids, weights), FaultError, "rank 1 of tp_group failed")
            assert is_aborted()


def no_sync_and_replays(device):
    if device.type == "cpu":
        return
    layer, given = new_layer(device), tokens(device)
    expected = layer(*given)
    torch.cuda.set_sync_debug_mode("error")
    layer(*given)
    torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*given)
    graph.replay()
    layer.check()
    assert torch.equal(y, expected)
    given[0][0, 0] += dist.get_rank()
    graph.replay()
    with pytest.raises(MismatchError, match="same tokens"):
        layer.check()
    assert y.isnan().all()


def _each_case(device_type):
    device = torch.device("cpu") if device_type == "cpu" else torch.device("cuda", torch.cuda.current_device())
    cases = padding_may_differ, other_tokens, other_layers, placements_change, no_sync_and_replays
    for on_device in (False, True) if device_type == "cpu" else (True,):
        with mock.patch.object(tensor_parallel, "_sums_on_device", return_value=on_device):
            for case in (*cases, one_rank_raises, other_counts):
                case(device)
    return True


def test_ranks_that_disagree_all_fault(device):
    assert run_ranks(_each_case, 2, device.type, device=device, timeout_s=240) == [True] * 2


def test_the_comparison_compiles():
    group = mock.Mock(size=lambda: 3)
    with compile_only(90) as kernels:
        device_sums.DeviceSums(group, torch.device("cpu")).writer(2 * 2880, 6)
    assert [kernel.name for kernel in kernels] == ["judge_kernel", "spoil_kernel", "write_note_kernel"]
    assert "ld.global.v4" in kernels[-1].asm["ptx"]
