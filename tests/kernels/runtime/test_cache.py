"""The one kernel cache."""

import gc
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ep_comm
import ep_kernels
from ep_kernels.runtime import compiling
from ep_kernels.runtime.launch import compile_only, load
from tests.transports.common import SMALL, checked_round_trip

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def kernel(out: tl.int64, SETTINGS: tl.constexpr):
    tl.store(out.to(tl.pointer_type(tl.int32)), SETTINGS.number())
"""
HELPER = """
import dataclasses

@dataclasses.dataclass(frozen=True)
class Settings:
    def number(self):
        return {}
"""


def test_an_edited_helper_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cached_kernel.py").write_text(KERNEL)
    for number in (1234, 567890):
        (tmp_path / "cached_helper.py").write_text(HELPER.format(number))
        importlib.invalidate_caches()
        settings = importlib.import_module("cached_helper").Settings()
        with compile_only(90) as kernels:
            load(importlib.import_module("cached_kernel").kernel, torch.device("cpu"), SETTINGS=settings)
        assert str(number) in kernels[0].asm["ptx"]
        del sys.modules["cached_helper"]


def test_an_upgrade_changes_the_key_of_kernels_whose_own_text_stays(tmp_path):
    package = shutil.copytree(Path(ep_kernels.__file__).parent, tmp_path / "ep_kernels")
    with open(package / "numerics" / "sizes.py", "a") as file:
        file.write("# another release\n")
    probe = "from ep_kernels.runtime import compiling; print(*sorted(compiling._FOLDERS.values()))"
    upgraded = subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path, text=True).split()
    assert set(compiling._FOLDERS.values()) - set(upgraded) == {compiling._FOLDERS["numerics"]}
    assert compiling._FOLDERS["numerics"] in compiling._source_digest(ep_kernels.comm.combine.combine_kernel.fn)


@pytest.mark.gpu
def test_a_graph_and_later_steps_outlive_a_collection():
    x = torch.randn(4, 256, device="cuda")
    expected = ep_comm.quantize(x, "fp8_block").dequantize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        quantized = ep_comm.quantize(x, "fp8_block")
    for _ in range(2):
        with ep_comm.connect(SMALL, transport="one_sided") as comm:
            gc.collect()
            checked_round_trip(comm, [3])
    graph.replay()
    assert torch.equal(quantized.dequantize(), expected)
