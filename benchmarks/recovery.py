"""How long `recover`, `sleep` and `wake` take on real processes, and what a GPU still holds while they sleep.

python -m benchmarks.recovery [--ranks 8] [--device cpu]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import ep_comm
from ep_comm.testing import run_ranks

CONFIG = ep_comm.Config(7168, 256, 8, max_tokens_per_rank=128)
_TURNS = 9


def measure(transport: str) -> dict[str, float]:
    """Rank 0 is dropped last, so it has no figure for that."""
    hosts = dist.new_group(backend="gloo")

    def milliseconds(call: Callable[[], object]) -> float:
        dist.barrier(hosts)
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    def in_use() -> int:
        dist.barrier(hosts)
        free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
        dist.barrier(hosts)
        return total - free

    # The first connection loads the kernels, which stay.
    ep_comm.connect(CONFIG, transport=transport).close()
    unconnected, comm = in_use(), ep_comm.connect(CONFIG, transport=transport)
    figures = {"recover with all, ms": statistics.median(milliseconds(comm.recover) for _ in range(_TURNS))}
    awake = in_use()
    figures["sleep, ms"] = milliseconds(comm.sleep)
    if awake != unconnected:
        figures["memory held asleep, %"] = 100 * (in_use() - unconnected) / (awake - unconnected)
    figures["wake, ms"] = milliseconds(comm.wake)
    figures["recover without one, ms"] = milliseconds(lambda: comm.rank and comm.recover(without=[0]))
    dist.barrier(hosts)
    comm.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    for transport in ep_comm.TRANSPORTS:
        ranks = run_ranks(measure, arguments.ranks, transport, device=arguments.device)
        print(transport, *(f"{name}: {max(own[name] for own in ranks):.1f}" for name in ranks[0]), sep="\n    ")


if __name__ == "__main__":
    main()
