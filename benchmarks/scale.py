"""What many ranks cost, without a network: bytes counted by the transports, memory, and the host's work.

python -m benchmarks.scale sizing    bytes for each link and memory for each rank, computed
python -m benchmarks.scale bytes     bytes between 8 islands of 8, counted on virtual CPU ranks
python -m benchmarks.scale ranks     one rank's work in connect and in a step, on virtual CPU ranks
"""

import argparse
import resource
import statistics
import time
from collections.abc import Iterator

import torch
from tabulate import tabulate

from benchmarks.harness import Row
from ep_comm import Communicator, Config
from ep_comm.data.config import plan_rows
from ep_comm.data.formats import encoding_of
from ep_comm.testing import virtual_ranks

HIDDEN, EXPERTS, TOP_K, GROUPS, TOP_GROUPS = 7168, 256, 8, 8, 4
ISLAND, FORMAT = 8, "fp8_block"


def group_limited(tokens: int, seed: int) -> torch.Tensor:
    """DeepSeek-V3's routing on random scores: the top 8 experts within the 4 best of 8 groups."""
    scores = torch.rand(tokens, GROUPS, EXPERTS // GROUPS, generator=torch.Generator().manual_seed(seed))
    best = scores.topk(2).values.sum(2).topk(TOP_GROUPS).indices
    allowed = torch.zeros(tokens, GROUPS).scatter_(1, best, 1)
    return (scores * allowed[:, :, None]).flatten(1).topk(TOP_K).indices


def _distinct(places: torch.Tensor) -> torch.Tensor:
    """For each token, how many different values other than -1 its picks have."""
    ordered = torch.nn.functional.pad(places.sort(1).values, (1, 0), value=-1)
    return (ordered[:, 1:] != ordered[:, :-1]).sum(1)


def sizing() -> Iterator[Row]:
    """Experts lie in order and evenly, and a token's own island is any."""
    ids, encoding = group_limited(2**16, seed=0), encoding_of(FORMAT)
    for ranks in (8, 16, 32, 64, 144, 320):
        islands, rows = ranks // ISLAND, plan_rows(Config(HIDDEN, EXPERTS, TOP_K, 1), ranks)
        owners, kib = ids * ranks // EXPERTS, (rows.wire_bytes(encoding) + rows.return_stride) / 2**10
        abroad = owners.where(owners // ISLAND != torch.arange(len(ids))[:, None] % islands, -1)
        row = {
            "ranks": ranks,
            "in islands, KiB": kib * float(_distinct(owners).float().mean()) * (ISLAND - 1) / ISLAND,
            "between, KiB": kib * float(_distinct(abroad.where(abroad < 0, abroad // ISLAND)).float().mean()),
            "all_to_all, KiB": kib * float(_distinct(abroad).float().mean()),
            "fixed step, KiB": kib * (islands - 1),
        }
        for tokens in (128, 8192):
            memory = Config(HIDDEN, EXPERTS, TOP_K, tokens).memory("two_level", ranks, islands=islands, format=FORMAT)
            row[f"{tokens:,} tokens, GiB"] = f"{memory.expected / 2**30:.2f} ({memory.worst / 2**30:.1f})"
        yield row


def counted_bytes(tokens: int = 32, ranks: int = 64) -> Iterator[Row]:
    def step(comm: Communicator) -> tuple[int, int, int]:
        ids, x = group_limited(tokens, comm.rank), torch.ones(tokens, HIDDEN, dtype=torch.bfloat16)
        batch = comm.prepare(x, ids, torch.ones(ids.shape), FORMAT, exact=True)
        picks = (batch.topk_ids >= 0).sum(1, keepdim=True)
        assert (comm.finalize(batch.expert_output.copy_(picks), batch) == TOP_K).all()
        stats, home, islands = comm.stats(), comm.rank // ISLAND, ids * ranks // EXPERTS // ISLAND
        abroad = [rank for rank in range(ranks) if rank // ISLAND != home]
        sent, returned = (sum(counts[rank] for rank in abroad) for counts in (stats.bytes_sent, stats.bytes_returned))
        return sent, returned, int(_distinct(islands.where(islands != home, -1)).sum())

    encoding = encoding_of(FORMAT)
    row_bytes = encoding.value_bytes(HIDDEN) + encoding.scale_bytes(HIDDEN) + 2 * HIDDEN
    for transport in ("two_level", "all_to_all"):
        config = Config(HIDDEN, EXPERTS, TOP_K, tokens, timeout_s=1200)
        with virtual_ranks(config, ranks, transport, device="cpu", islands=ranks // ISLAND) as team:
            sent, returned, least_rows = map(sum, zip(*team.run(step), strict=True))
        each = {"out, bytes a token": sent / ranks / tokens, "back": returned / ranks / tokens}
        yield {"transport": transport} | each | {"over one row an island": (sent + returned) / least_rows / row_bytes}


def work_by_ranks(counts: list[int], transport: str) -> Iterator[Row]:
    """In processor time, of which each virtual rank has an even share."""

    def step(comm: Communicator) -> float:
        ids, x = group_limited(2, comm.rank), torch.full((2, 128), comm.rank % 16, dtype=torch.bfloat16)
        start = time.thread_time()
        batch = comm.prepare(x, ids, torch.ones(ids.shape), max_tokens=2)
        y = comm.finalize(batch.activations.values * (batch.topk_ids >= 0).sum(1, keepdim=True), batch)
        comm.check()
        assert torch.equal(y, TOP_K * x)
        return time.thread_time() - start

    for ranks in counts:
        start, islands = time.process_time(), ranks // ISLAND if transport == "two_level" else 1
        config = Config(128, EXPERTS, TOP_K, 2, timeout_s=3000)
        with virtual_ranks(config, ranks, transport, device="cpu", islands=islands) as team:
            connecting = (time.process_time() - start) / ranks
            yield {"ranks": ranks, "connect, ms": 1e3 * connecting, "step, ms": 1e3 * statistics.median(team.run(step))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("sizing", "bytes", "ranks"))
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 128])
    parser.add_argument("--transport", default="two_level")
    options = parser.parse_args()
    # Gloo opens a socket for each pair of ranks, and here they are all in one process.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    torch.set_num_threads(1)
    tables = {"sizing": sizing(), "bytes": counted_bytes(), "ranks": work_by_ranks(options.ranks, options.transport)}
    print(tabulate(tables[options.table], "keys", "github", ".4g"))


if __name__ == "__main__":
    main()
