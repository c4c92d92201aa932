"""Bad settings and arguments, and the sizes that `Config` promises."""

import pytest
import torch

import ep_comm
from ep_comm.testing import virtual_ranks
from tests.transports.common import SMALL, checked_round_trip, every_transport, inputs, peer_transports, small


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 0}, "hidden_size is 0"),
        ({"hidden_size": 2**15 + 1}, "between 1 and 32768"),
        ({"num_experts": 5000}, "between 1 and 4096"),
        ({"top_k": 65}, "between 1 and 64"),
        ({"top_k": 2.0}, "top_k must be an integer"),
        ({"max_tokens_per_rank": 2**20}, "max_tokens_per_rank is 1048576"),
        ({"padded_size": 64}, "smaller than hidden_size"),
        ({"dtype": torch.float64}, "dtype must be"),
        ({"timeout_s": float("nan")}, "timeout_s"),
        ({"combine_format": "nvfp4"}, "combine_format"),
        ({"placement": [[0], [1, 1]]}, "expert 1 twice on rank 1"),
        ({"placement": [[0], [4]]}, r"placement\[1\] holds 4"),
        ({"placement": [0, 1]}, r"placement\[0\] must be a list"),
        ({"placement": "random"}, "round_robin"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(ep_comm.ArgumentError, match=message):
        small(**changes)


def test_bad_connections():
    with pytest.raises(ValueError, match="unknown transport 'deep'"):
        ep_comm.connect(SMALL, transport="deep")
    with pytest.raises(ValueError, match="lists 2 ranks, but the group has 1"):
        ep_comm.connect(small(placement=[[0], [1]]))
    with pytest.raises(ValueError, match="between 1 and 512"), virtual_ranks(SMALL, 513):
        pass


@every_transport
def test_too_little_memory_is_refused_with_the_size(device, transport):
    config = ep_comm.Config(32768, 8, 2, 2**19, torch.float32, max_in_flight=8)
    with pytest.raises(ep_comm.UnavailableError, match=f"{config.memory(transport, 1).worst:,} bytes"):
        ep_comm.connect(config, transport=transport, device=device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x": a["x"].float()}, "x must be torch.bfloat16"),
        (lambda a: {"x": a["x"][None]}, r"x must have shape \[tokens, 128\]"),
        (lambda a: {"x": a["x"].tolist()}, "not a list"),
        (lambda a: {"x": a["x"].requires_grad_(), "format": "mxfp8"}, "requires grad"),
        (lambda a: {"x": a["x"].to("meta")}, "x is on meta"),
        (lambda a: {"topk_ids": a["topk_ids"][:2]}, r"topk_ids must be .*\[3, 2\]"),
        (lambda a: {"topk_ids": a["topk_weights"]}, "topk_ids must be torch.int32"),
        (lambda a: {"topk_weights": a["topk_ids"]}, "topk_weights must be torch.float32"),
        (lambda a: {"format": "fp4"}, "unknown format 'fp4'"),
        (lambda a: {"format": "nvfp4"}, "needs a global_scale"),
        (lambda a: {"global_scale": 2.0}, "takes no global_scale"),
        (lambda a: {"format": "nvfp4", "global_scale": 10**400}, "positive and finite"),
        (lambda a: {"zero_dead_rows": torch.ones(2)}, "zero_dead_rows must be a bool"),
        (lambda a: {"extras": torch.ones(3).numpy()}, "extras must map names"),
        (lambda a: {"max_tokens": 2}, "max_tokens is 2"),
        (lambda a: {"max_tokens": 18}, "max_tokens is 18"),
        (lambda a: {"tag": 1.5}, "tag must be"),
        (lambda a: {"extras": {"lora": torch.zeros(3)}}, "extra_bytes is 0"),
        (lambda a: {"extras": {"lora": torch.zeros(2)}}, "must have 3 rows"),
    ],
)
def test_a_lone_rank_survives_its_bad_arguments(change, message):
    with ep_comm.connect(SMALL, device="cpu") as comm:
        arguments = dict(zip(("x", "topk_ids", "topk_weights"), inputs(comm, 3), strict=True))
        with pytest.raises(ep_comm.ArgumentError, match=message):
            comm.prepare(**(arguments | change(arguments)))
        checked_round_trip(comm, [3])
    with pytest.raises(ep_comm.Error, match="closed"):
        comm.check()


def test_an_output_that_cannot_be_written_is_refused():
    with torch.inference_mode():
        frozen = torch.empty(3, 128, dtype=torch.bfloat16)
    with ep_comm.connect(SMALL, device="cpu") as comm:
        batch = comm.prepare(*inputs(comm, 3))
        for out, message in ((frozen, "inference_mode"), (frozen.clone()[:1].expand(3, -1), "expanded")):
            with pytest.raises(ep_comm.ArgumentError, match=message):
                comm.finalize(batch.expert_output, batch, out=out)


@pytest.mark.parametrize("transport", ep_comm.TRANSPORTS)
def test_an_output_in_an_open_batch_is_refused_on_every_transport(transport):
    with ep_comm.connect(small(max_in_flight=2), transport=transport, device="cpu") as comm:
        x, ids, weights = inputs(comm, 4)
        batch, other = (comm.prepare(x, ids.abs(), weights, max_tokens=4) for _ in range(2))
        for rows in (batch.expert_output, batch.activations.values, other.expert_output, other.activations.values):
            with pytest.raises(ep_comm.ArgumentError, match="out lies in a batch's memory"):
                comm.finalize(batch.expert_output, batch, out=rows[:4])


@pytest.mark.parametrize("tokens", [1, 8192, 2**19])
@pytest.mark.parametrize("in_flight", [1, 2, 8])
@pytest.mark.parametrize(("hidden", "dtype"), [(1024, torch.float16), (7168, torch.bfloat16), (16384, torch.float32)])
def test_two_sided_maps_at_most_32_mib(tokens, in_flight, hidden, dtype):
    config = ep_comm.Config(hidden, 256, 8, tokens, dtype, max_in_flight=in_flight)
    assert 0 < config.memory("two_sided", 8).peer <= 32 * 2**20


@peer_transports
def test_the_memory_told_is_the_memory_taken(device, transport):
    config = small(max_in_flight=2)
    with virtual_ranks(config, 2, transport, device=device) as ranks:
        taken, told = ranks[0].link.transport, config.memory(transport, 2)
        shared = sum(lane.shared.nbytes for lane in taken.lanes)
        assert shared <= told.peer and (device.type == "cpu" or shared == told.peer)
        assert sum(lane.private.nbytes for lane in taken.lanes) == told.local
