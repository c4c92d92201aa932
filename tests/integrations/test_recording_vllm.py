"""EP_COMM_RECORD on vLLM's own MoE layers, with graphs, on the CPU. `recording_check` does it in a real server."""

import importlib.metadata
import importlib.util
import warnings

import pytest
import torch
import torch.distributed as dist

from ep_comm.diff.diagnosis import diagnose
from tests.integrations.recording_check import faults, judging
from tests.integrations.vllm_ranks import on_ranks
from tests.integrations.vllm_server.models import EXPERTS, LAYERS, Model

pytestmark = pytest.mark.vllm
MODEL, GRAPH_TOKENS = Model(512, fp8=False), 8
PREFILL, DECODE = (14, 9), (8, 5)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    MODEL.save(folder := tmp_path_factory.mktemp("recording") / "model")
    return folder


def ours():
    return importlib.import_module("tests.integrations.recording_harness")


def serve(worker, seed, decodes=2):
    """A request: an eager step, and then replays with padding."""
    batches = [PREFILL, *[DECODE] * decodes]
    if worker.replicas == 1:
        batches = [(sum(PREFILL),), *[DECODE[1:]] * decodes]
    outputs = [worker.step(list(counts), 10 * seed + step) for step, counts in enumerate(batches)]
    dist.barrier()
    return outputs


def start(worker, in_graphs=True):
    worker.load_model()
    worker.compile_or_warm_up_model(GRAPH_TOKENS if in_graphs else None)


SERVERS = {
    "all-gather fp8": {"dp": 2, "quantization": "fp8"},
    "all-gather bf16": {"dp": 2},
    "low latency fp8": {"dp": 2, "quantization": "fp8", "transport": "low_latency", "kind": "BatchedExperts"},
    "low latency bf16": {"dp": 2, "transport": "low_latency", "kind": "BatchedExperts"},
    "tensor parallel": {"dp": 1, "tp": 2, "expert_parallel": False},
    "expert parallel with no exchange": {"dp": 1, "tp": 2, "quantization": "fp8"},
    "all-gather of shards": {"dp": 2, "expert_parallel": False},
}


def server(folder, kind="Experts", **options):
    return ours().worker(folder, MODEL, kind=getattr(ours(), kind), **options)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", SERVERS)
@on_ranks(2)
def test_five_faults_in_vllms_own_code_are_found_and_named(harness, checkpoint, tmp_path, name):
    options, recording, lines = SERVERS[name], tmp_path / "run", harness.log_lines()
    planted = [fault for fault in faults.FAULTS if fault != faults.SCALES or "quantization" in options]
    with server(recording, **options) as worker, warnings.catch_warnings():
        warnings.filterwarnings("error", "ep_comm.record")
        faults.plant_in_vllm(faults.Planter(switch := tmp_path / f"fault{dist.get_rank()}"))
        start(worker)
        assert [line.partition(" (")[0] for line in lines()] == [f"ep_comm records this rank's {LAYERS} MoE layers"]
        assert not judging.steps_of(recording)
        dist.barrier()
        for seed, fault in enumerate(["none", *planted]):
            switch.write_text(fault)
            serve(worker, seed)
    for seed, fault in list(enumerate(["none", *planted]))[dist.get_rank() :: 2]:
        part = judging.part_of(recording, sorted(judging.steps_of(recording))[3 * seed : 3 * seed + 3], fault)
        if fault == "none":
            judging.judge_healthy(part, checkpoint)
        else:
            judging.judge_faulty(part, checkpoint, fault, EXPERTS // 2 * options.get("expert_parallel", True))


OTHERS = {
    "high throughput": {"transport": "high_throughput", "quantization": "fp8"},
    "V2": {"transport": "v2", "kind": "PaddedExperts"},
    "FlashInfer": {"transport": "flashinfer", "quantization": "mxfp8"},
    "monolithic, routed by vLLM": {"kind": "MonolithicExperts", "routes_outside": True, "quantization": "fp8"},
}
if importlib.util.find_spec("vllm") and not importlib.metadata.version("vllm").startswith("0.35"):
    OTHERS["V2 expanded"] = {"transport": "v2_expand", "kind": "PaddedExperts", "quantization": "fp8"}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", OTHERS)
@on_ranks(2)
def test_other_transports_are_recorded_in_full(harness, checkpoint, tmp_path, name):
    with server(tmp_path / "run", dp=2, **OTHERS[name]) as worker:
        start(worker, in_graphs=False)
        serve(worker, 0, decodes=0)
    judging.judge_healthy(tmp_path / "run", checkpoint)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["Experts", "MonolithicExperts"])
@on_ranks(2)
def test_unswizzled_mxfp8_scales_are_named(harness, checkpoint, tmp_path, kind):
    """vLLM's all-gather once swizzled only NVFP4's scales after the exchange."""
    recording, utils = tmp_path / "run", ours().utils
    with server(recording, kind, dp=2, quantization="mxfp8") as worker:
        start(worker)
        right = serve(worker, 0, decodes=1)
        utils._SWIZZLED_SCALE_DTYPES = ("nvfp4",)
        wrong = serve(worker, 0, decodes=0)
    assert not torch.allclose(right[0][0], wrong[0][0], rtol=0.5, atol=0.1)
    steps = sorted(judging.steps_of(recording))
    assert diagnose(judging.part_of(recording, steps[:2], f"before{dist.get_rank()}"), model=checkpoint).ok
    first = (diagnosis := diagnose(recording)).first
    assert (first.step, first.layer, first.stage, first.cause) == (2, 0, "received", "scales_row_major"), diagnosis.text
    assert first.tag == "model.layers.0.mlp.experts" and "mxfp8_swizzled" in first.explanation


LIMITS = {
    "monolithic": (
        {"dp": 2, "kind": "MonolithicExperts"},
        "routes by itself",
        {"sent", "received", "computed", "summed"},
    ),
    "deferred sum": ({"dp": 1, "tp": 2, "defers_its_sum": True}, "fuses them", {"sent", "received", "against fp32"}),
    "passthrough": ({"dp": 2, "transport": "passthrough"}, "only inputs and outputs", {"sent"}),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", LIMITS)
@on_ranks(2)
def test_what_cannot_be_recorded_is_said_at_the_start_and_in_the_report(harness, checkpoint, tmp_path, name):
    options, words, checks = LIMITS[name]
    with server(tmp_path / "run", **options) as worker:
        with pytest.warns(RuntimeWarning, match=words):
            start(worker, in_graphs=name != "deferred sum")
        serve(worker, 0)
    diagnosis = diagnose(tmp_path / "run", model=checkpoint)
    assert diagnosis.ok and words in diagnosis.text and set(diagnosis.checked_rows) == checks, diagnosis.text


@on_ranks(2)
def record_a_request(harness, folder, name):
    with server(folder, **SERVERS[name]) as worker:
        start(worker)
        for step, counts in enumerate([PREFILL, DECODE]):
            worker.step(list(counts) if worker.replicas == 2 else [sum(counts)], step)


@pytest.mark.slow
def test_servers_of_other_shapes_compare_as_equal(tmp_path):
    for name in SERVERS:
        record_a_request(folder=tmp_path / name, name=name)
        diagnosis = diagnose(tmp_path / next(iter(SERVERS)), tmp_path / name)
        assert diagnosis.ok and diagnosis.checked_rows["compared"] >= LAYERS * sum(PREFILL + DECODE), diagnosis.text
