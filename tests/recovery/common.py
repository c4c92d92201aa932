"""Steps whose right result doesn't depend on who serves a pick."""

import pytest
import torch

import ep_comm
from tests.transports.common import assert_exact, inputs, small, toy_experts

EXPERTS = 4


def with_copies(ranks, **changes):
    """Each rank lacks one expert, so with four ranks any two may be lost."""
    table = [[expert for expert in range(EXPERTS) if expert != rank] for rank in range(ranks)]
    return small(**{"dtype": torch.float32, "placement": table} | changes)


def right_output(x, ids, weights):
    return x * ((ids + 1) * weights).sum(1, keepdim=True)


def results(batch):
    rows = batch.activations.values
    if batch.counts is None:
        return toy_experts(batch)
    return (rows * (batch.topk_ids + 1) * batch.topk_weights).nan_to_num()


def step(comm, tokens=3, seed=0, **options):
    arguments = inputs(comm, tokens, seed)
    batch = comm.prepare(*arguments, **options)
    y = comm.finalize(results(batch), batch)
    comm.check()
    assert_exact(y, right_output(*arguments))


def two_steps_in_flight(comm, seed, **options):
    both = [inputs(comm, 1 + (seed + comm.rank + lane) % 2, 2 * seed + lane) for lane in range(2)]
    arriving = [comm.prepare_async(*arguments, **options) for arguments in both]
    returning = [comm.finalize_async(results(batch := each.wait()), batch) for each in arriving]
    outputs = [each.wait() for each in returning]
    comm.check()
    for y, arguments in zip(outputs, both, strict=True):
        assert_exact(y, right_output(*arguments))


def fault_of(call, *args, match=None, **options):
    with pytest.raises(ep_comm.FaultError, match=match) as raised:
        call(*args, **options)
    return raised.value


def go_on(comm, fault):
    """The loop of docs/recovery.md."""
    lost = {fault.rank}
    for _ in range(10):
        try:
            return comm.recover(without=lost)
        except ep_comm.FaultError as another:
            if another.rank == comm.rank:
                raise
            lost.add(another.rank)
    raise AssertionError("the ranks never agreed")
