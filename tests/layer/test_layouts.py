"""`Experts` between `prepare` and `finalize`, in sorted and masked batches."""

import copy
import dataclasses
import pickle

import pytest
import torch

import ep_comm
from benchmarks.random_experts import random_weights
from ep_comm import ArgumentError, Experts, MoE
from ep_comm.data.weights import Activation
from ep_comm.diff.reference import reference_layer
from ep_comm.testing import virtual_ranks
from tests.checkpoints.writers import relative_error

CONFIG = ep_comm.Config(128, 4, 3, 5, torch.float16)


def tokens(comm):
    """Experts are named once, twice and three times."""
    on = {"generator": torch.Generator().manual_seed(comm.rank)}
    ids = torch.tensor([[0, 0, 3], [2, 1, 2], [3, 3, 3], [1, -1, 1], [0, 1, 2]])
    given = torch.randn(5, 128, **on).half(), ids, torch.rand(5, 3, **on) + 0.5
    return [tensor.to(comm.device) for tensor in given]


@pytest.mark.parametrize("layout, alignment", [("sorted", 4), ("masked", None)])
@pytest.mark.parametrize("backend, transport", [("torch", "all_to_all"), ("triton", "one_sided")])
@pytest.mark.diagonal
def test_each_repeated_pick_weighs_its_own_input(backend, transport, layout, alignment, device):
    on_input = Activation(router_weight_on_input=True)
    weights = random_weights("float", 4, 128, 64, dtype=torch.float16, device=device, bias=True, activation=on_input)
    with virtual_ranks(CONFIG, 2, transport, device=device) as ranks:
        layers = [
            MoE(comm, Experts(weights.select(comm.local_experts), backend), layout=layout, alignment=alignment)
            for comm in ranks
        ]
        outputs = ranks.run(lambda comm: layers[comm.rank](*tokens(comm)))
        for comm, y in zip(ranks, outputs, strict=True):
            assert relative_error(y, reference_layer(*tokens(comm), weights)) < 2**-9


@pytest.mark.parametrize("layout", ["sorted", "masked"])
def test_router_weights_that_experts_have_applied_are_not_applied_again(layout):
    weights = random_weights("float", 4, 128, 64, dtype=torch.float16)
    experts = Experts(weights)
    with ep_comm.connect(CONFIG, device="cpu") as comm:
        expected = reference_layer(*tokens(comm), weights)
        with_other_weights = [
            lambda batch, change=change: experts(dataclasses.replace(batch, topk_weights=change(batch.topk_weights)))
            for change in (torch.clone, lambda own: own.double().float())
        ]
        for run in (experts, lambda batch: experts(dataclasses.replace(batch)).float(), *with_other_weights):
            batch = comm.prepare(*tokens(comm), layout=layout)
            partial = run(batch)
            for finalize in (comm.finalize, comm.finalize_async):
                with pytest.raises(ArgumentError, match="would apply them again"):
                    finalize(partial, batch, weighted=False)
            assert relative_error(comm.finalize(partial, batch), expected) < 2**-9

        batch = comm.prepare(*tokens(comm), layout=layout)
        partial = experts(dataclasses.replace(batch, topk_weights=torch.ones_like(batch.topk_weights)))
        assert relative_error(comm.finalize(partial, batch, weighted=False), expected) < 2**-9


def whole_tiles(batch):
    """Like DeepGEMM's masked GEMM: slot s returns s + 1, in tiles of 128 rows that heed no slot's end."""
    slots, rows, width = batch.expert_output.shape
    for slot in reversed(range(slots)):
        batch.expert_output.view(-1, width)[slot * rows :][: -(-int(batch.counts[slot]) // 128) * 128] = slot + 1
    return batch.expert_output


def test_a_masked_batch_has_room_for_whole_tiles_by_default():
    with ep_comm.connect(CONFIG, device="cpu") as comm:
        x, ids, weights = tokens(comm)
        expected = ((ids + 1) * weights).sum(1, keepdim=True).expand_as(x)
        batch = comm.prepare(x, ids, weights, layout="masked")
        assert relative_error(comm.finalize(whole_tiles(batch), batch, weighted=False), expected) < 2**-9
        layer = MoE(comm, lambda batch: whole_tiles(batch) * batch.topk_weights, layout="masked")
        assert relative_error(layer(x, ids, weights), expected) < 2**-9


@pytest.mark.parametrize("layout", ["rows", "sorted"])
def test_a_batch_can_be_copied_and_saved(layout):
    experts = Experts(random_weights("float", 4, 128, 64, dtype=torch.float16), "torch")
    with ep_comm.connect(CONFIG, device="cpu") as comm:
        batch = comm.prepare(*tokens(comm), layout=layout, exact=True)
        expected = experts(batch)
        for other in (copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
            other.expert_output.zero_()
            assert torch.equal(experts(other), expected)
        comm.finalize(expected, batch)
