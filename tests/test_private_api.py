"""Private torch and Triton API stays in one folder, and every name that we use of another library exists.

Much of that code runs only on a GPU or in a server, so without these tests a new release would first break there.
"""

import importlib
import re
import types
from pathlib import Path

import pytest

from tests.foreign_names import defined_names, dotted_names, exists, private_attributes

ROOT = Path(__file__).parents[1]
RUNTIME = ROOT / "kernels/ep_kernels/runtime"
SOURCES = {path: path.read_text() for package in ("ep_comm", "kernels") for path in (ROOT / package).rglob("*.py")}
PRIVATE = re.compile(r"(torch|triton)(\.\w+)*\._(?!_\w+__\b)\w+|triton\.(backends|compiler|runtime)\b")
# The NCCL backend's names differ between the releases of torch, and have a test of their own. CI has no SGLang.
CHECKED_ELSEWHERE = re.compile(r"torch_collectives|sglang")


def patch_scope():
    language, interpreter = map(importlib.import_module, ("triton.language", "triton.runtime.interpreter"))
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": language}))
    scope.restore()
    return scope


def experts_module():
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    return MixtralExperts(MixtralConfig(hidden_size=32, intermediate_size=8))


HOLDERS = {
    "_changes": patch_scope,
    "_apply_gate": experts_module,
    "_experts_implementation": lambda: experts_module().config,
    "_experts_implementation_internal": lambda: experts_module().config,
}
"""For each private attribute whose class the source doesn't tell, an object that must have it."""
OF_NO_SUCH_LIBRARY = {
    *("_exit", "_fields", "_replace", "_asdict"),  # Python's
    "_old_forward",  # accelerate's, and only if it is there
}


def private_names(source):
    return sorted({match[0] for name in dotted_names(source) if (match := PRIVATE.match(name))})


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch\ntorch._C._x(torch.__version__, torch.ones(1).T)", ["torch._C", "torch._C._x"]),
        ("import torch.distributed as dist\ndist.c10d._world", ["torch.distributed.c10d._world"]),
        ("def f():\n  from torch.distributed import _memory", ["torch.distributed._memory"]),
        ("from triton.runtime.jit import JITFunction\nimport triton.language as tl\ntl.load", ["triton.runtime"]),
        ("import torch\ndef f(x: torch.Tensor | None):\n  x._version", ["torch.Tensor._version"]),
        ("import torch\nself.x: torch.Tensor = y\nself.x._base", ["torch.Tensor._base"]),
        ("import torch\nwrap(torch, '_a', f), getattr(torch, '_b'), getattr(torch, '_c', 0)", ["torch._a", "torch._b"]),
    ],
)
def test_the_search_finds_each_spelling(source, names):
    assert private_names(source) == names


def test_only_the_runtime_uses_it():
    outside = {path: source for path, source in SOURCES.items() if not path.is_relative_to(RUNTIME)}
    assert 0 < len(outside) < len(SOURCES)
    assert {str(path): names for path, source in outside.items() if (names := private_names(source))} == {}


@pytest.mark.parametrize("name", ["torch._C._gone", "torch.gone.thing", "triton.compiler.CompiledKernel._gone"])
def test_a_missing_name_is_noticed(name):
    assert not exists(name)


@pytest.mark.parametrize(
    "library",
    [
        pytest.param("torch", marks=pytest.mark.cuda_build),
        "triton",
        "transformers",
        pytest.param("vllm", marks=pytest.mark.vllm),
    ],
)
def test_every_name_that_we_use_exists(library):
    used = {(name, path.name) for path, source in SOURCES.items() for name in dotted_names(source)}
    # What we add to their objects is named after us.
    used = {(name, file) for name, file in used if name.startswith(f"{library}.") and "ep_comm" not in name}
    assert used and sorted((name, file) for name, file in used if not exists(name)) == []


@pytest.mark.parametrize("name", HOLDERS)
def test_private_attributes_of_objects_exist(name):
    assert hasattr(HOLDERS[name](), name)


def test_no_private_attribute_goes_unchecked():
    """If this fails, annotate the object with its class, or else add the attribute to `HOLDERS`."""
    defined = {path: defined_names(source) for path, source in SOURCES.items()}
    everywhere = set().union(*defined.values())
    # The runtime imports nothing else of ours.
    in_the_runtime = set().union(*(names for path, names in defined.items() if path.is_relative_to(RUNTIME)))
    unknown = set()
    for path, source in SOURCES.items():
        if not CHECKED_ELSEWHERE.search(path.name):
            checked = {part for name in dotted_names(source) for part in name.split(".")}
            ours = in_the_runtime if path.is_relative_to(RUNTIME) else everywhere
            unknown |= private_attributes(source) - checked - ours
    assert unknown - OF_NO_SUCH_LIBRARY == HOLDERS.keys()
