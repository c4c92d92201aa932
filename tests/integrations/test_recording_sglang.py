"""EP_COMM_RECORD on SGLang's own MoE layers, with graphs, on the CPU. `recording_check` does it in a real server."""

import importlib
import logging.handlers
import warnings

import pytest
import torch.distributed as dist

from ep_comm.testing import run_ranks
from tests.integrations.recording_check import faults, judging
from tests.integrations.vllm_server.models import EXPERTS, LAYERS, Model

pytestmark = pytest.mark.sglang
MODEL, GRAPH_TOKENS = Model(512, fp8=False), 8
_WITH_NO_SCALES = [fault for fault in faults.FAULTS if fault != faults.SCALES]
SERVERS = {
    "tensor parallel": ({}, _WITH_NO_SCALES),
    "expert parallel": ({"ep_size": 2}, _WITH_NO_SCALES),
    "DeepEP": ({"ep_size": 2, "moe_a2a_backend": "deepep"}, faults.FAULTS),
    "DeepEP V2": ({"ep_size": 2, "moe_a2a_backend": "deepep_v2", "moe_runner_backend": "deep_gemm"}, [faults.EXPERT]),
}


def serve(folder, name):
    harness, (arguments, planted) = importlib.import_module("tests.integrations.sglang_harness"), SERVERS[name]
    log, lines = logging.getLogger("ep_comm.recording"), logging.handlers.BufferingHandler(100)
    log.addHandler(lines)
    log.setLevel(logging.INFO)
    with harness.server(folder / "run", **arguments), warnings.catch_warnings():
        warnings.filterwarnings("error", "ep_comm.record")
        faults.plant_in_sglang(faults.Planter(switch := folder / f"fault{dist.get_rank()}"))
        scheduler = harness.Scheduler(MODEL, None if "V2" in name else GRAPH_TOKENS)
        scheduler.run_event_loop()
        [line] = [record.getMessage() for record in lines.buffer]
        assert line.startswith(f"ep_comm records this rank's {LAYERS} MoE layers")
        assert not judging.steps_of(folder / "run")
        dist.barrier()
        for seed, fault in enumerate(["none", *planted]):
            switch.write_text(fault)
            for step, tokens in enumerate((14, GRAPH_TOKENS, GRAPH_TOKENS)):
                scheduler.step(tokens, 10 * seed + step, is_prefill=not step)


@pytest.mark.parametrize("name", SERVERS)
def test_faults_in_sglangs_own_code_are_found_and_named(tmp_path, name):
    MODEL.save(tmp_path / "model")
    run_ranks(serve, 2, tmp_path, name, device="cpu", timeout_s=400)
    steps, (arguments, planted) = sorted(judging.steps_of(tmp_path / "run")), SERVERS[name]
    judging.judge_healthy(judging.part_of(tmp_path / "run", steps[:3], "none"), tmp_path / "model")
    for number, fault in enumerate(planted, 1):
        part = judging.part_of(tmp_path / "run", steps[3 * number : 3 * number + 3], fault)
        judging.judge_faulty(part, tmp_path / "model", fault, EXPERTS // 2 * ("ep_size" in arguments))
