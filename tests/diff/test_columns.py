"""The report says which columns of the bad rows are wrong."""

import shutil

import pytest
import torch

from ep_comm.diff.diagnosis import diagnose
from tests.diff.runs import Run, model
from tests.diff.test_damage import edit


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Run(counts=(6, 6), steps=1, layers=1).in_threads(tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize(
    ("stage", "name", "value"),
    [("input", "x", torch.nan), ("received", "values", 0), ("experts", "partial", 9), ("output", "y", torch.inf)],
)
def test_the_wrong_columns_are_named(original, tmp_path, stage, name, value):
    folder, columns = shutil.copytree(original, tmp_path / "run"), [3, *range(64, 384)]
    edit(next(folder.glob(f"*/*rank1.{stage}*")), {name: lambda rows: rows.index_fill(1, torch.tensor(columns), value)})
    diagnosis = diagnose(folder, model=model())
    assert diagnosis.first.stage == stage and diagnosis.to_json()["first"]["columns"] == columns[:256]
    assert "Columns: 3, 64-383 (321 of 384)" in diagnosis.text


def test_a_fault_of_routing_names_none(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "run")
    edit(next(folder.glob("*/*rank1.received*")), {"topk_weights": torch.square})
    diagnosis = diagnose(folder)
    assert diagnosis.first.cause == "router_weights_twice" and "Columns" not in diagnosis.text
