"""How long eager calls keep the host busy, on one rank.

    python -m benchmarks.host_time

It uses only documented names, so a copy of this file times any release.
"""

import statistics
import time
from collections.abc import Callable

import torch

import ep_comm

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 2048, 768, 128, 8
_CALLS_AT_ONCE = 20
"""Few enough that no launch waits for room in the device's queue."""


def host_us(call: Callable[[], object]) -> float:
    samples = []
    for _ in range(51):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS_AT_ONCE):
            call()
        samples.append((time.perf_counter() - start) / _CALLS_AT_ONCE)
    return 1e6 * statistics.median(samples[1:])


def calls(comm: ep_comm.Communicator, layer: ep_comm.MoE, count: int) -> dict[str, Callable[[], object]]:
    x = torch.randn(count, HIDDEN, dtype=torch.bfloat16, device=comm.device)
    weights, ids = torch.rand(count, EXPERTS, device=comm.device).topk(TOP_K)

    def round_trip(format: str, layout: str) -> None:
        batch = comm.prepare(x, ids, weights, format, max_tokens=count, layout=layout)
        comm.finalize(batch.expert_output, batch)

    return {
        "MoE": lambda: layer(x, ids, weights, count),
        "round trip in rows, bf16": lambda: round_trip("none", "rows"),
        "round trip, sorted fp8": lambda: round_trip("fp8_block", "sorted"),
    }


@torch.inference_mode()
def main() -> None:
    gate, up, down = torch.randn(3, EXPERTS, INTERMEDIATE, HIDDEN, dtype=torch.bfloat16, device="cuda") / 64
    experts = ep_comm.Experts(ep_comm.ExpertWeights.from_tensors(gate, up, down.mT.contiguous()))
    print(f"ep_comm {ep_comm.__version__} on {torch.cuda.get_device_name()}")
    for transport in ("one_sided", "two_sided"):
        with ep_comm.connect(ep_comm.Config(HIDDEN, EXPERTS, TOP_K, 2048), transport=transport) as comm:
            layer = ep_comm.MoE(comm, experts)
            for count in (1, 16, 2048):
                for name, call in calls(comm, layer, count).items():
                    print(f"{transport:10} {count:5} tokens  {name:25} {host_us(call):6.1f} µs")


if __name__ == "__main__":
    main()
