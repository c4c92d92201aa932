import itertools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ep_comm import FORMATS, TRANSPORTS
from ep_comm.cli.verify.layer import random_shape
from ep_comm.cli.verify.tokens import deal, most_tokens_to_cover, random_tokens
from tests.cli.running import invoke, invoke_json, passed

QUICK = "verify --virtual --device cpu --transport all_to_all"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_every_transport_passes_across_processes():
    report = invoke_json("verify --device cpu --format nvfp4_swizzled")
    assert passed(report) == [(transport, "nvfp4_swizzled") for transport in TRANSPORTS]
    assert report["world"]["description"] == "2 ranks on the CPU, started by ep-comm"
    assert [case["engine"] for case in report["cases"]] == ["gloo"] * 2 + ["interpreted kernels"] * 2 + ["gloo"]
    assert (report["ok"], report["backend"], report["not_run"]) == (True, "torch", [])
    for case in report["cases"]:
        assert 0.05 < case["quantization_error"] < 0.3
        for rank in case["ranks"]:
            assert rank["rows_exact"] and rank["rows"] > 128
            assert 0 < rank["output_error"] < case["tolerance"] and 0 < rank["experts_error"] < case["tolerance"]


def test_the_table_has_every_format_and_rank_and_says_what_ran():
    result = invoke(QUICK, "--ranks 3")
    assert result.exit_code == 0, result.output
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith(" all_to_all")]
    assert [(row[1], row[2], row[-1]) for row in rows] == [(format, "exact", "ok") for format in FORMATS]
    count = len(FORMATS)
    for expected in (
        "3 virtual ranks in one process on the CPU",
        "rank 2",
        "experts:    torch",
        f"OK: {count} of {count}",
    ):
        assert expected in result.stdout
    assert f"[12/{count}] all_to_all nvfp4_swizzled: ok" in result.stderr


def test_steps_are_uneven_and_padded_with_an_empty_rank():
    pool = random_tokens(random_shape(4), 101, seed=0)
    tokens, (full, short, small) = deal(pool, most_tokens_to_cover(len(pool), 4), 4)
    assert len(set(full.counts)) == 4 and short.counts[0] == 0 and all(short.counts[1:])
    assert torch.equal(tokens.x[:101], pool.x) and torch.equal(tokens.topk_ids[:101], pool.topk_ids)
    assert set((tokens.topk_ids[short.rows(1)] < 0).sum(dim=1).tolist()) == {0, 1, 4}
    assert pool.topk_weights.isfinite().all()


@pytest.mark.parametrize(
    "flags",
    [
        "--ranks 1",
        "--ranks 3 --experts 2",
        "--ranks 10 --hidden 32 --intermediate 32 --tokens 1",
        "--dtype float16",
        "--dtype float32 --hidden 100 --top-k 10",
        "--weights nvfp4",
    ],
)
def test_other_layers_pass(flags):
    result = invoke(QUICK, "--format none,mxfp4_swizzled", flags)
    assert result.exit_code == 0 and "OK: 2 of 2" in result.stdout, result.output


@pytest.mark.parametrize(("ranks", "tp"), [(4, 2), (3, 3)])
def test_tensor_parallel_shards_that_cut_a_group_pass(ranks, tp):
    flags = f"--ranks {ranks} --tp {tp} --weights int4 --intermediate 192 --tokens 20"
    report = invoke_json("verify --device cpu --transport all_to_all --format mxfp8", flags)
    assert (report["world"]["ep"], report["world"]["tp"], report["ok"]) == (ranks // tp, tp, True)
    assert [rank["rank"] for rank in report["cases"][0]["ranks"]] == list(range(ranks))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--layout sorted,masked --format none,mxfp8_swizzled",
            [("sorted", 1, False, True), ("masked", 1, False, True)],
        ),
        (
            "--layout rows,sorted,masked --alignment 8 --exact --unweighted --format fp8_block_ue8m0_packed",
            [("rows", 1, True, True), ("sorted", 8, True, False), ("masked", 8, False, False)],
        ),
        ("--layout masked --format fp8_block_column_major --ranks 3 --experts 2", [("masked", 1, False, True)]),
    ],
)
def test_batch_layouts_pass(flags, expected):
    cases = invoke_json(QUICK, flags, "--tokens 13 --intermediate 32")["cases"]
    found = [(case["layout"], case["alignment"], case["exact"], case["weighted"]) for case in cases]
    assert list(dict.fromkeys(found)) == expected
    assert all(0 < case["ranks"][0]["experts_error"] < case["tolerance"] for case in cases)


def test_a_batch_layout_passes_under_tensor_parallelism():
    flags = "--ranks 2 --tp 2 --layout sorted --unweighted --format none --tokens 5"
    assert passed(invoke_json("verify --device cpu --transport all_to_all", flags)) == [("all_to_all", "none")]


def test_experts_that_quantize_between_their_gemms_get_a_wider_limit_and_say_so():
    flags = "--backend triton --weights fp8_block --format none,fp8_block --hidden 128 --intermediate 128 --experts 2"
    report = invoke_json(QUICK, flags, "--tokens 8 --ranks 1")
    plain, fp8 = report["cases"]
    assert (report["backend"], report["kernels"]) == ("triton", "interpreted")
    assert (plain["intermediate_format"], fp8["intermediate_format"]) == ("none", "fp8_block")
    assert plain["tolerance"] < fp8["ranks"][0]["output_error"] < fp8["tolerance"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format mxfp6", "--format can't be 'mxfp6'; the choices are none, "),
        ("--transport pigeon", "--transport can't be 'pigeon'"),
        ("--weights int3", "unknown weight format 'int3'"),
        ("--backend marlin", "unknown backend 'marlin'"),
        ("--backend cutlass", "backend 'cutlass' can't run on cpu"),
        ("--dtype int8", "--dtype can't be 'int8'"),
        ("--device tpu", "--device must be cpu or cuda"),
        ("--ranks 0", "between 1 and 512"),
        ("--ranks 3 --tp 2", "--tp 2 must divide the number of ranks, which is 3"),
        ("--tp 2", "leave out --virtual"),
        ("--hidden 33 --format nvfp4", "the width must be even"),
        ("--hidden 1000000", "hidden_size is 1000000"),
        ("--top-k 5 --experts 4", "--top-k 5 is more than the 4 experts"),
        ("--layout jagged", "--layout can't be 'jagged'"),
        ("--layout masked --exact", "--exact needs --layout rows or sorted"),
        ("--unweighted", "--unweighted needs --layout sorted or masked"),
        ("--layout sorted --alignment 0", "alignment must be an integer from 1"),
        ("--ranks 2 --islands 3", "--islands 3 is more than the 2 ranks"),
        ("--timeout 0", "timeout_s must be above 0"),
        ("--layer 3", "need --model"),
        ("--model /no/such/folder", "neither a folder nor a hub id"),
        ("--model /no/such/folder --hidden 64", "--model sets the sizes"),
        ("--inputs /no/such/file", "/no/such/file can't be read"),
        ("--save-inputs /no/such/folder/file", "can't write /no/such/folder/file"),
    ],
)
def test_bad_arguments_get_one_line_and_exit_code_2(flags, message):
    result = invoke(QUICK, flags, "--json")
    assert result.exit_code == 2
    assert message in json.loads(result.stdout)["error"]["message"]
    assert message in result.stderr.splitlines()[-1]


def test_an_error_inside_the_ranks_has_no_traceback():
    result = invoke("verify --device cpu --hidden 33 --format nvfp4")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: format 'nvfp4' packs") and "Traceback" not in result.stderr


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A small Mixtral with a tokenizer, and the network that was saved."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("mixtral")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=16, num_hidden_layers=3, num_local_experts=5, **sizes)
    network = transformers.MixtralForCausalLM(config).eval()
    network.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("?abcdefg")}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder, network


def test_a_models_own_activations_are_used_and_can_be_carried_to_a_folder_of_experts(model, tmp_path):
    (folder, network), text, inputs = model, tmp_path / "text", tmp_path / "inputs.safetensors"
    text.write_text("a b c d e f g g f e d")
    flags = QUICK, "--format mxfp8_swizzled --layer 1"
    whole = invoke_json(*flags, "--model", folder, "--text", text, "--save-inputs", inputs)

    seen = []
    hook = network.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    network(torch.tensor([[1, 2, 3, 4, 5, 6, 7, 7, 6, 5, 4]]))
    hook.remove()
    saved = load_file(inputs)
    torch.testing.assert_close([saved["x"], saved["topk_ids"], saved["topk_weights"]], seen)

    slim = tmp_path / "slim"
    slim.mkdir()
    (slim / "config.json").write_bytes((folder / "config.json").read_bytes())
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name and ".experts." in name}
    save_file(kept, slim / "model.safetensors")
    assert invoke_json(*flags, "--model", slim, "--inputs", inputs)["cases"] == whole["cases"]
    assert "--inputs" in invoke_json(*flags, "--model", slim, exit_code=2)["error"]["message"]
    refusal = invoke_json(QUICK, "--model", slim, "--inputs", inputs, exit_code=2)["error"]["message"]
    assert "the layers with experts are [1]" in refusal


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"topk_weights": None}, "has no tensor topk_weights"),
        ({"x": torch.ones(3, 32)}, "has hidden size 32 and top-2 routing, but the layer has 64"),
        ({"x": torch.full((3, 64), torch.nan)}, "holds a NaN"),
        ({"topk_ids": torch.zeros(2, 2, dtype=torch.int32)}, "topk_ids must be [3, top_k]"),
        ({"topk_ids": torch.full((3, 2), 5)}, "topk_ids holds 5, but the layer has 5 experts"),
        ({"topk_ids": torch.full((3, 2), -1)}, "all padding"),
    ],
)
def test_bad_inputs_are_refused(model, tmp_path, change, message):
    tensors = {"x": torch.ones(3, 64), "topk_ids": torch.tensor([[0, 1]] * 3), "topk_weights": torch.ones(3, 2)}
    save_file({name: tensor for name, tensor in (tensors | change).items() if tensor is not None}, tmp_path / "inputs")
    report = invoke_json(QUICK, "--model", model[0], "--inputs", tmp_path / "inputs", exit_code=2)
    assert message in report["error"]["message"]


@pytest.mark.slow
def test_the_whole_matrix_passes_with_no_arguments():
    assert passed(invoke_json("verify")) == list(itertools.product(TRANSPORTS, FORMATS))


@pytest.mark.slow
def test_a_granite_layer_passes_on_real_text():
    formats = ["none", "mxfp8_swizzled", "nvfp4_swizzled"]
    report = invoke_json(f"verify --model {GRANITE} --layer 12 --ranks 4 --format {','.join(formats)}")
    assert passed(report) == list(itertools.product(TRANSPORTS, formats))
