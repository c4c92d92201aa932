"""The time and memory that `load_experts` takes for one rank's share, as the checkpoint around it grows.

    MALLOC_MMAP_THRESHOLD_=65536 python benchmarks/loading.py

It writes up to 1 GB of temporary files, and needs Linux. Times are CPU time with the files in the page cache.
"""

import json
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from tabulate import tabulate

import ep_comm

# Experts in the checkpoint, their hidden and intermediate sizes, and the shares to load.
CASES = [(8, 1024, 256, [8]), (512, 1024, 256, [8, 64, 512]), (512, 32, 32, [512]), (4096, 32, 32, [4096])]
EXPERTS_A_FILE = 64


def tensors_of(kind: str, outputs: int, inputs: int) -> dict[str, torch.Tensor]:
    if kind == "bf16":
        return {"weight": torch.ones(outputs, inputs, dtype=torch.bfloat16)}
    return {
        "weight": torch.ones(outputs, inputs // 2, dtype=torch.uint8),
        "weight_scale": torch.full((outputs, inputs // 16), 0x38, dtype=torch.uint8).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.5),
        "input_scale": torch.tensor(0.5),
    }


def write(folder: Path, kind: str, experts: int, hidden: int, inner: int) -> None:
    shapes, index = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}, {}
    for first in range(0, experts, EXPERTS_A_FILE):
        tensors = {
            f"model.layers.0.mlp.experts.{expert}.{role}_proj.{suffix}": tensor
            for expert in range(first, min(experts, first + EXPERTS_A_FILE))
            for role, shape in shapes.items()
            for suffix, tensor in tensors_of(kind, *shape).items()
        }
        save_file(tensors, folder / f"{first}.safetensors")
        index |= dict.fromkeys(tensors, f"{first}.safetensors")
    config: dict = {"hidden_size": hidden, "moe_intermediate_size": inner, "num_experts": experts, "hidden_act": "silu"}
    if kind == "nvfp4":
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: Path, small: Path, share: int) -> list[float]:
    """The share's bytes, the first load's peak growth, its time, and the time of another."""
    ep_comm.load_experts(small, device="cpu")  # pages in the code that runs
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, seconds, growth = resident("VmRSS"), [], 0
    for _ in range(2):
        start = time.process_time()
        weights = ep_comm.load_experts(folder, 0, range(share), device="cpu")
        seconds.append(time.process_time() - start)
        growth = growth or resident("VmHWM") - before
        size = sum(t.nbytes for p in (weights.gate, weights.up, weights.down) for t in p.tensors().values())
        del weights
    return [size / 1e6, growth / 1e6, *(1e3 * second for second in seconds)]


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for kind in ("bf16", "nvfp4"):
        for experts, hidden, inner, shares in CASES:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as small:
                write(Path(folder), kind, experts, hidden, inner)
                write(Path(small), kind, 1, hidden, inner)
                for share in shares:
                    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, (1,)) as fresh:
                        figures = fresh.apply(measure, (Path(folder), Path(small), share))
                    rows.append([kind, f"{hidden} × {inner}", f"{share} of {experts}", *figures])
    headers = ["weights", "expert", "share", "its size, MB", "peak growth, MB", "first load, ms", "again, ms"]
    print(tabulate(rows, headers, "github", floatfmt=["", "", "", ".1f", ".1f", ".0f", ".0f"]))


if __name__ == "__main__":
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        raise SystemExit("set MALLOC_MMAP_THRESHOLD_=65536, or a load may hide in memory that was freed before it")
    main()
