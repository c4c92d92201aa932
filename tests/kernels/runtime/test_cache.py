"""The one kernel cache."""

import functools
import gc
import importlib
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import ep_comm
import ep_kernels
from ep_kernels.runtime import compiling
from ep_kernels.runtime.launch import compile_only, load, load_together
from ep_kernels.runtime.target import hold_back_kernel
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


def test_our_kernels_are_keyed_by_their_folders_constants_and_arguments(monkeypatch):
    def key(signature="i32", constant=1, hints=None):
        return compiling._source_class(False)(hold_back_kernel, {"x": signature}, {(0,): constant}, hints).hash()

    keys = [key(), key("i64"), key(constant=2), key(hints={(0,): [["tt.divisibility", 16]]})]
    assert key() == keys[0]
    monkeypatch.setitem(compiling._FOLDERS, "runtime", "edited")
    monkeypatch.setattr(compiling, "_source_digest", compiling._source_digest.__wrapped__)
    assert len({*keys, key()}) == 5


def test_only_kernels_that_are_not_on_disk_take_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cpu, in_threads = torch.device("cpu"), []

    def task(warps):
        load_together([functools.partial(load, hold_back_kernel, cpu, num_warps=warps)])
        in_threads.append(threading.current_thread() is not threading.main_thread())

    for all_warps in ([1], [1, 2]):
        with compile_only(90) as kernels:
            load_together([functools.partial(task, warps) for warps in all_warps])
        assert [kernel.metadata.num_warps for kernel in kernels] == all_warps
    assert in_threads == [True, False, True]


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
