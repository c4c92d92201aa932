"""Private torch and Triton API stays in one folder, which is then all that a new release of either can break."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PRIVATE = re.compile(r"(torch|triton)(\.\w+)*\._(?!_\w+__\b)\w+|triton\.(backends|compiler|runtime)\b")


def private_names(source):
    tree, imported, used = ast.parse(source), {}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                used.add(name := ".".join(filter(None, [getattr(node, "module", None), alias.name])))
                imported[alias.asname or alias.name] = name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            used.add(f"{imported.get(first, first)}.{rest}")
    return sorted({match[0] for name in used if (match := PRIVATE.match(name))})


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch\ntorch._C._x(torch.__version__, torch.ones(1).T)", ["torch._C", "torch._C._x"]),
        ("import torch.distributed as dist\ndist.c10d._world", ["torch.distributed.c10d._world"]),
        ("def f():\n  from torch.distributed import _memory", ["torch.distributed._memory"]),
        ("from triton.runtime.jit import JITFunction\nimport triton.language as tl\ntl.load", ["triton.runtime"]),
    ],
)
def test_the_search_finds_each_spelling(source, names):
    assert private_names(source) == names


def test_only_the_runtime_uses_it():
    paths = [path for package in ("ep_comm", "kernels") for path in (ROOT / package).rglob("*.py")]
    outside = [path for path in paths if not path.is_relative_to(ROOT / "kernels/ep_kernels/runtime")]
    assert 0 < len(outside) < len(paths)
    assert {str(path): names for path in outside if (names := private_names(path.read_text()))} == {}
