"""Expert-parallel transformers models against the unmodified ones. The ranks' code is in transformers_ranks.py."""

import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from ep_comm.testing import run_ranks

BODIES = "tests.integrations.transformers_ranks"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _call(name, *args):
    return getattr(importlib.import_module(BODIES), name)(*args)


def _preload():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    multiprocessing.set_forkserver_preload(["ep_comm.testing", BODIES, "tests.preload"])
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="module")
def on_ranks():
    """CPU ranks, forked from a server of their own so that transformers is imported only once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _preload) as launcher:
        yield lambda ranks, *job: launcher.submit(run_ranks, _call, ranks, *job, device="cpu").result()


@pytest.mark.parametrize(
    "model_type", ["granitemoe", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "nemotron_h", "llama4_text"]
)
def test_ranks_generate_what_the_unmodified_model_does(on_ranks, model_type):
    (first, first_load), (second, second_load) = on_ranks(2, "generate_unevenly", model_type, {})
    assert first and second and first + second == list(range(len(first + second)))
    assert first_load > 0 and second_load > 0


def test_expert_and_tensor_parallelism_together(on_ranks):
    results = on_ranks(4, "generate_unevenly", "gpt_oss", {"tp_size": 2, "placement": "round_robin"})
    loads = [load for _, load in results]
    assert loads[0] == loads[1] > 0 and loads[2] == loads[3] > 0


@pytest.mark.parametrize("tp_size", [1, 2])
def test_rebalance_evens_each_layers_load(on_ranks, tp_size):
    """Each layer sends every token to two experts of one rank."""
    even = 32 * tp_size
    before, after = zip(*on_ranks(2 * tp_size, "rebalance_between_passes", tp_size), strict=True)
    assert all(max(layer) >= 1.5 * even for layer in zip(*before, strict=True))
    assert after == ([even] * 3,) * 2 * tp_size


def test_a_rank_with_no_experts(on_ranks):
    assert on_ranks(2, "generate_unevenly", "gpt_oss", {"placement": [[], [3, 1, 0, 2]]})[0] == ([], 0)


def test_ranks_with_few_prompts_or_none_keep_serving(on_ranks):
    on_ranks(3, "generate_different_numbers_of_times")


def test_forward_calls_need_not_match(on_ranks):
    on_ranks(2, "call_forward_unevenly")


@pytest.mark.parametrize("transport", ["naive", "one_sided", "two_sided"])
def test_other_transports(on_ranks, transport):
    assert max(on_ranks(2, "distance_with", {"transport": transport})) < 1e-5


@pytest.mark.parametrize("settings", [{"format": "mxfp8"}, {"format": "fp8_tensor", "global_scale": [8.0, 16.0, 32.0]}])
def test_the_format_reaches_the_wire(on_ranks, settings):
    assert all(1e-3 < distance < 0.2 for distance in on_ranks(2, "distance_with", settings))


@pytest.mark.parametrize("model_type", ["granitemoe", "llama4_text", "gpt_oss"])
def test_experts_come_straight_from_a_checkpoint(on_ranks, model_type, tmp_path):
    on_ranks(2, "generate_from_checkpoint", model_type, tmp_path)


def test_every_experts_implementation_of_transformers_is_taken_over(on_ranks):
    [distances] = on_ranks(1, "distances_by_implementation")
    assert {None, "grouped_mm"} < distances.keys() and max(distances.values()) < 1e-5


def test_an_implementation_that_the_program_registered_is_probed(on_ranks):
    on_ranks(1, "refuse_a_registered_implementation")


def test_fp8_experts_modules_are_replaced(on_ranks, tmp_path):
    assert on_ranks(1, "replace_fp8_experts", tmp_path)[0] < 1e-5


def test_a_compiled_block_still_runs(on_ranks):
    assert on_ranks(1, "distance_when_compiled")[0] < 1e-5


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_quantized_experts_at_tp_4(on_ranks, scheme, tmp_path):
    on_ranks(1, "write_quantized", tmp_path, scheme)
    on_ranks(4, "generate_from_quantized", tmp_path / "quantized")


@pytest.mark.parametrize("how", ["between passes", "mid-pass"])
def test_an_exception_on_one_rank_reaches_the_other(on_ranks, how):
    message, rank = on_ranks(2, "fail_on_one_rank", how)[0]
    assert rank == 1 and "ZeroDivisionError" in message, message


def test_a_rank_that_stops_serving_is_a_timeout(on_ranks):
    message, _ = on_ranks(2, "fail_on_one_rank", "stall")[0]
    assert "serve()" in message, message


def test_bad_input_is_refused(on_ranks, tmp_path):
    on_ranks(1, "refuse_bad_input", tmp_path)


def test_other_arithmetic_and_adapters_are_refused_on_every_rank(on_ranks, tmp_path):
    on_ranks(2, "refuse_other_arithmetic", tmp_path)


@pytest.mark.slow
@pytest.mark.peft
def test_lora_on_the_experts_is_refused_until_it_is_merged(on_ranks):
    on_ranks(1, "with_peft")


@pytest.mark.slow
@pytest.mark.peft
def test_lora_on_the_experts_is_refused_after_they_were_taken_over(on_ranks, tmp_path):
    on_ranks(1, "with_a_late_lora", tmp_path)


def test_a_write_to_the_experts_placeholders_is_refused(on_ranks):
    on_ranks(1, "change_the_placeholders")


def test_a_checkpoint_with_an_unknown_key_needs_its_arithmetic_stated(on_ranks, tmp_path):
    on_ranks(1, "state_the_arithmetic", tmp_path)


@pytest.mark.parametrize("model_type, settings", [("gpt_oss", {"tp_size": 2}), ("llama4_text", {})])
def test_load_state_dict_reaches_the_experts(on_ranks, model_type, settings):
    on_ranks(2, "reload_weights", model_type, settings)


@pytest.mark.gpu
def test_a_captured_graph_follows_load_state_dict():
    _call("reload_weights_under_a_graph")


def test_dense_layers_in_fp8_come_from_their_own_files(on_ranks, tmp_path):
    on_ranks(1, "generate_from_fp8", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["one_sided", "all_to_all"])
def test_on_the_gpu(transport):
    assert max(run_ranks(_call, 2, "generate_on_the_gpu", transport, device="cuda", timeout_s=240)) < 0.02


@pytest.mark.slow
def test_granite_generates_what_the_unmodified_model_does(on_ranks):
    questions = ["The capital of France is", "Everybody knows that the largest planet of our solar system is called"]
    answers = on_ranks(2, "answer_with_granite", GRANITE, questions)
    assert "Paris" in answers[0] and "Jupiter" in answers[1], answers


@pytest.mark.slow
def test_the_example_generates_text():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    example = Path(__file__).parents[2] / "examples" / "generate.py"
    done = subprocess.run(
        [*launch, "--nproc-per-node=2", example, "--max-new-tokens=10"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Paris" in done.stdout and "[rank 1]" in done.stdout, done.stdout + done.stderr
