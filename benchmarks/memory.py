"""The peak memory of an exact prefill step on 8 virtual ranks, beside the rows that arrive and return.

python -m benchmarks.memory
"""

import argparse

import torch
from tabulate import tabulate

from benchmarks.harness import Row
from ep_comm import Communicator, Config
from ep_comm.cli.bench.round_trip import make_tokens
from ep_comm.cli.bench.timing import Team
from ep_comm.comm.connecting import resolve_device
from ep_comm.data.formats import encoding_of
from ep_comm.testing import virtual_ranks

RANKS, FORMAT = 8, "fp8_block_column_major"


def measure(config: Config, layout: str) -> Row:
    """Counts all that torch allocates but the caller's tokens and output. The rings are not torch's."""
    tokens = make_tokens(config, Team(RANKS, resolve_device(None), virtual=True), config.max_tokens_per_rank, FORMAT)
    outputs = [torch.empty_like(own.x) for own in tokens.values()]

    def step(comm: Communicator) -> int:
        batch = comm.prepare(*tokens[comm.rank], layout=layout, exact=True)
        comm.finalize(batch.expert_output.zero_(), batch, outputs[comm.rank])
        comm.check()
        return len(batch.source)

    before = torch.cuda.memory_allocated()
    with virtual_ranks(config, RANKS, "two_sided") as ranks:
        torch.cuda.reset_peak_memory_stats()
        rows = sum(ranks.run(step))
        peak = torch.cuda.max_memory_allocated() - before
    encoding, width = encoding_of(FORMAT), config.hidden_size
    needed = rows * (encoding.value_bytes(width) + encoding.scale_bytes(width) + width * config.dtype.itemsize)
    sizes = {"peak, MiB a rank": peak / RANKS / 2**20, "rows in and out, MiB a rank": needed / RANKS / 2**20}
    return {"layout": layout} | sizes | {"ratio": peak / needed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    config = Config(7168, 256, 8, parser.parse_args().tokens)
    print(torch.cuda.get_device_name())
    print(tabulate([measure(config, layout) for layout in ("rows", "sorted")], "keys", "github", ".4g"))


if __name__ == "__main__":
    main()
