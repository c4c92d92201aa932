"""Files that parse, but hold what no run could have written."""

import json
import shutil

import pytest
import safetensors
import torch

from ep_comm.diff.diagnosis import diagnose
from tests.diff.runs import Run
from tests.diff.test_files import rewrite


def edit(path, changes):
    """A function changes a tensor, and anything else replaces a key of the metadata."""
    with safetensors.safe_open(path, "pt") as file:
        info = json.loads(file.metadata()["info"])
        tensors = {name: how(file.get_tensor(name)).clone() for name, how in changes.items() if callable(how)}
    info |= {name: value for name, value in changes.items() if not callable(value)}
    rewrite(path, {"info": json.dumps(info)}, **tensors)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run = Run("nvfp4_swizzled", counts=(4, 3, 3), steps=1, layers=1, hidden=64, arrangement={"layout": "sorted"})
    return run.in_threads(tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize(
    ("files", "changes"),
    [
        ("rank*.*", {"row_count": 2**28}),
        ("rank1.[reo]*", {"row_count": 2**25}),
        ("rank1.received", {"row_count": 100}),
        ("rank1.input", {"topk_weights": torch.Tensor.int}),
        ("rank1.received", {"topk_weights": torch.Tensor.long}),
        ("rank1.received", {"global_scale": torch.Tensor.int}),
        ("rank1.received", {"starts": torch.Tensor.float}),
        ("rank1.received", {"source": torch.Tensor.bool}),
        ("rank1.received", {"rows": torch.zeros_like}),
        ("rank1.*", {"experts": [2, 2**40]}),
        ("rank1.input", {"placement": [[0], [2**40], [1]]}),
        ("rank1.input", {"topk_ids": lambda ids: ids + 2**30}),
        ("rank1.input", {"x": lambda x: x[:, :8]}),
        ("rank0.input", {"size": 2**16, "placement": None}),
        ("rank1.received", {"tp_rank": 2, "tp_size": 2}),
        ("rank1.*", {"combine_format": "nvfp4"}),
    ],
)
def test_it_is_named_as_damage_and_nothing_is_blamed(original, tmp_path, files, changes):
    folder = shutil.copytree(original, tmp_path / "run")
    shutil.copytree(folder / "step000000", folder / "step000001")
    paths = sorted(folder.glob(f"step000000/*.{files}.safetensors"))
    for path in paths:
        edit(path, changes)
    diagnosis = diagnose(folder)
    assert any(f"{path} is damaged" in text for path in paths for text in diagnosis.damage), diagnosis.text
    assert not diagnosis.ok and not diagnosis.findings, diagnosis.text
