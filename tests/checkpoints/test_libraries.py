"""Files that the quantizers themselves wrote, against their own dequantizers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ep_comm import load_experts


def check_folder(folder):
    real = load_file(folder / "real.tensors")
    for layer, ids, tp_size in ((0, [0, 1, 2, 3], 1), (0, [2, 1], 3), (1, [3, 0, 2, 1], 8)):
        shards = [load_experts(folder, layer, ids, rank, tp_size, device="cpu").dequantize() for rank in range(tp_size)]
        for index, (module, dim) in enumerate((("gate_proj", 1), ("up_proj", 1), ("down_proj", 2))):
            theirs = torch.stack([real[f"model.layers.{layer}.mlp.experts.{e}.{module}"] for e in ids])
            ours = torch.cat([shard[index] for shard in shards], dim)
            torch.testing.assert_close(ours, theirs, rtol=2**-22, atol=0, msg=lambda text: f"{folder}: {text}")


@pytest.mark.slow
@pytest.mark.quantizers
@pytest.mark.parametrize("library, count", [("auto_round", 3), ("gptqmodel", 2), ("modelopt", 6)])
def test_reads_what_the_library_wrote(library, count, tmp_path):
    command = [sys.executable, "-m", "tests.checkpoints.by_library", library, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    folders = [file.parent for file in tmp_path.rglob("real.tensors")]
    assert len(folders) == count
    for folder in folders:
        check_folder(folder)
