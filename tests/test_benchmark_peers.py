"""What can be checked of the benchmarks' peers and tables without a GPU."""

import ast
import functools
import importlib
import importlib.metadata
import inspect
import pkgutil
import struct
from pathlib import Path

import pytest
import torch

from benchmarks import check_peers, experts
from benchmarks.experts_problem import Model, make_cases, make_weights
from benchmarks.peers import vllm_overlay
from benchmarks.peers.humming import Humming, _one_tile
from benchmarks.peers.marlin import Marlin
from benchmarks.peers.triton_kernels_peer import TritonKernels, _expert_bits
from benchmarks.peers.vllm_triton import VllmTriton
from benchmarks.tables import markdown
from ep_comm import Experts

CPU = torch.device("cpu")
PEERS = Path(vllm_overlay.__file__).parent
MODEL = Model(128, 128, 4, 4, 2)


@pytest.mark.parametrize(("peer", "format"), [(Humming, "bf16"), (Humming, "int4_zeros"), (TritonKernels, "nvfp4")])
def test_other_formats_are_refused(peer, format):
    with pytest.raises(ValueError, match="peer takes"):
        peer(MODEL, make_weights(MODEL, format, CPU))


def test_expert_bits_leave_out_other_ranks():
    bits = _expert_bits(torch.tensor([[0, 31], [-1, 33], [-1, -1]], dtype=torch.int32), 40)
    assert bits.tolist() == [[1 + 2**31, 0], [0, 2], [0, 0]]


def test_each_peer_has_its_own_table():
    case = {
        "format": "mxfp4",
        "model": "small",
        "tokens": 16,
        "limit_us": 40.0,
        "routing": "uniform",
        "held_out": False,
    }
    times = {"ep_comm": 100.0, "marlin": 150.0, "humming": 80.0}
    text = markdown([case | {"contender": name, "us": us} for name, us in times.items()])
    _, ours, humming, marlin = text.split("## ")
    assert "100.0 (2.50×)" in ours and "**0.80×**" in humming and " 1.50× " in marlin


def test_a_layer_is_held_against_the_limit_of_all_ranks_experts():
    layer = {"suite": "layer", "implementation": "ep_comm", "model": "deepseek-v3", "format": "fp8_block"}
    layer |= {"tokens": 16, "ranks": 8, "virtual": True, "median_us": 3000.0}
    one_rank = {"model": "deepseek-v3-ep8", "format": "fp8_block", "tokens": 128, "limit_us": 300.0}
    assert "1.25×" in markdown([layer, one_rank | {"tokens": 16, "limit_us": 1.0}, one_rank])
    assert "1.25×" not in markdown([layer | {"virtual": False}, one_rank])


def test_tables_state_the_versions_and_what_failed():
    row = {"format": "mxfp4", "model": "small", "tokens": 16, "routing": "uniform", "held_out": False}
    row |= {"contender": "humming", "us": 80.0, "limit_us": 40.0, "of_limit": 0.5, "failed_variant": "no grouped"}
    rows = [row | {"versions": {"torch": "2.14", "vLLM": "0.36.0"}}, row | {"versions": {"torch": "2.14"}}]
    for text in (markdown(rows), experts.table(rows)):
        assert "Versions: torch 2.14, vLLM 0.36.0." in text and "no grouped" in text


def test_humming_gets_the_tile_that_its_table_would_pick():
    table = [[0, 16, {"rows": 8}], [16, 64, {"rows": 32}]]
    assert [_one_tile(table, picks) for picks in (16, 17)] == ['{"rows": 8}', '{"rows": 32}']


def test_only_kernels_without_machine_code_are_replaced():
    def fat_binary(*images):
        body = b"".join(struct.pack("<H2xIQ12xI", kind, 32, 8, sm) + bytes(8) for kind, sm in images)
        return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body

    ptx, cubin = 1, 2
    wanted = fat_binary((cubin, 80), (ptx, 80))
    library = b"code" + fat_binary((cubin, 90), (ptx, 80)) + wanted + fat_binary((cubin, 75)) + fat_binary((ptx, 100))
    assert [library[span] for span in vllm_overlay.only_as_ptx(library, 90)] == [wanted]


def test_the_overlay_replaces_no_real_vllm(tmp_path):
    (tmp_path / "vllm").mkdir()
    with pytest.raises(FileExistsError):
        vllm_overlay.build(tmp_path / "vllm", tmp_path, 90)


def test_the_check_covers_every_peer():
    checked = {label.split()[0] for label, _ in check_peers.commands("qwen3-235b-ep8", 128)}
    assert checked == {"layer"} | {name for name in experts.CONTENDERS if not name.startswith("ep_comm")}


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("exit('no kernel')", "exited with 1\n    no kernel"),
        ("import time; time.sleep(60)", "didn't end"),
        ("", "no result"),
    ],
)
def test_the_check_reports_a_peer_that_dies_or_hangs(program, said):
    rows, log = check_peers.run(["-c", program], [], 0.5 if "sleep" in program else 60)
    assert said in "\n".join(check_peers.describe("peer", rows, log))


@pytest.fixture
def peers_vllm():
    if importlib.metadata.version("vllm").startswith("0.35."):
        pytest.skip("the peers are written for vLLM 0.36")


def _imported(module, name):
    parent = importlib.import_module(module)
    return getattr(parent, name) if hasattr(parent, name) else pkgutil.resolve_name(f"{module}.{name}")


@pytest.mark.vllm
@pytest.mark.parametrize("name", sorted(path.name for path in PEERS.glob("*.py") if "from vllm" in path.read_text()))
def test_vllm_has_what_a_peer_imports_and_takes_its_arguments(peers_vllm, name):
    nodes = list(ast.walk(ast.parse((PEERS / name).read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"]
    known = {alias.asname or alias.name: _imported(node.module, alias.name) for node in imports for alias in node.names}

    def resolve(node):
        first, *rest = ast.unparse(node).split(".")
        is_ours = first in known and all(map(str.isidentifier, rest))
        return functools.reduce(getattr, rest, known[first]) if is_ours else None

    for node in nodes:
        if isinstance(node, ast.Attribute):
            resolve(node)
        elif isinstance(node, ast.Call) and (function := resolve(node.func)):
            plain = [argument for argument in node.args if not isinstance(argument, ast.Starred)]
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            is_whole = (len(plain), len(keywords)) == (len(node.args), len(node.keywords))
            signature = inspect.signature(function)
            (signature.bind if is_whole else signature.bind_partial)(*plain, **keywords)


@pytest.mark.vllm
@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_vllms_modular_experts_take_our_arguments(peers_vllm, format):
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe as humming

    weights = make_weights(MODEL, format, CPU)
    peer = VllmTriton(MODEL, weights)
    arguments = peer._arguments(make_cases(MODEL, weights, (4,))[4])
    for kind in (type(peer._experts), humming.HummingIndexedExperts, humming.HummingGroupedExperts):
        inspect.signature(kind.apply).bind(None, **arguments)


@pytest.mark.vllm
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_marlin_takes_our_weights(peers_vllm, monkeypatch, format):
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts import marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    def repack(b_q_weight, size_k, size_n, num_bits):
        return b_q_weight.new_zeros(size_k // 16, size_n * num_bits // 2)

    monkeypatch.setattr(torch.ops._C, "gptq_marlin_repack", repack, raising=False)
    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", repack)
    monkeypatch.setattr(marlin_utils, "num_compute_units", lambda _: 132)
    monkeypatch.setattr(marlin_moe, "fused_marlin_moe", inspect.signature(marlin_moe.fused_marlin_moe).bind)
    weights = make_weights(MODEL, format, CPU)
    for step in Marlin(MODEL, weights).steps(make_cases(MODEL, weights, (4,))[4]).values():
        step.run()


@pytest.mark.vllm
def test_the_overlay_knows_vllms_type_ids():
    from vllm.scalar_type import scalar_types

    ids = scalar_types.bfloat16.id, scalar_types.uint4b8.id, scalar_types.float4_e2m1f.id
    assert ids == (vllm_overlay.BFLOAT16, vllm_overlay.UINT4B8, vllm_overlay.FLOAT4_E2M1)


def test_our_layer_computes_one_ranks_share():
    model = Model(128, 128, experts=16, local_experts=4, top_k=4)
    weights = make_weights(model, "fp8_block", CPU)
    case = make_cases(model, weights, (3,))[3]
    steps = experts.OursLayer(model, weights).steps(case).values()
    expected = Experts(weights, "torch")(case.batch).float()
    assert (case.batch.local_ids < 0).any() and len(steps) == 2
    for step in steps:
        assert (step.run().float() - expected).norm() < 0.05 * expected.norm()
