"""The benchmark beside DeepEP, with ours standing in for it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.beside_deep_ep import OURS, difference
from benchmarks.peers.deep_ep_calls import Seen


def test_a_difference_of_any_kind_is_named():
    ones = torch.ones(4)
    seen = Seen(["int32 [4]"], [ones], [ones])
    assert difference(seen, seen._replace(rounded=[ones * 1.001])) is None
    for other, words in (
        (None, "only one"),
        (seen._replace(forms=["int64 [4]"]), "DeepEP int64"),
        (seen._replace(forms=["int32 [4]", "None"]), "DeepEP 2"),
        (seen._replace(exact=[ones * 1.001]), "exact part 0"),
        (seen._replace(rounded=[ones * 1.1]), "differ by 0.09"),
        (seen._replace(rounded=[ones * torch.nan]), "differ by nan"),
    ):
        assert words in difference(seen, other)


@pytest.mark.slow
def test_it_compares_and_times_both_apis(tmp_path):
    flags = f"--peer-module {OURS} --hidden 512 --tokens 2 --routings own --json {tmp_path / 'out.json'}"
    command = [sys.executable, "-m", "benchmarks.beside_deep_ep", *flags.split()]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results["calls"]) == 30 and not any(results["calls"].values())
    assert len(results["times"]) == 4 and all(row["ours"] > 0 < row["peer"] for row in results["times"])
