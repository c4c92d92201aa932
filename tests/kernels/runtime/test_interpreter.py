import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]

SCRIPT = """
import sys
sys.path[:0] = [{root!r}, {root!r} + "/kernels"]
import torch, torch._dynamo
import triton.language as tl
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.runtime.launch import compile_only
from ep_kernels.numerics.quantize import quantize_torch, quantize_triton

x, encoding, before = torch.randn(3, 64), Encoding("e4m3", 32, "e8m0"), dict(vars(tl))
assert torch.equal(quantize_triton(x, None, encoding)[1], quantize_torch(x, None, encoding)[1])
assert all(vars(tl)[name] is value for name, value in before.items())
with compile_only(90) as kernels:
    quantize_triton(x, None, encoding)
assert "cvt.rn.satfinite.e4m3x2.f32" in kernels[0].asm["ptx"]
"""


def test_interpreting_works_after_dynamo_and_leaves_the_compiler_intact(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    result = subprocess.run([sys.executable, "-c", SCRIPT.format(root=str(ROOT))], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
