"""Time prepare + finalize beside FlashInfer's all-to-all, in CUDA graphs, on outputs that were checked first.

    python -m benchmarks.round_trip --peers DIR --json round_trip.json

DIR holds FlashInfer 0.7.8's nvlink_one_sided_alltoall.so and nvlink_two_sided_alltoall.so. They need apache-tvm-ffi,
installed or as a wheel in DIR. A peer that is missing, wrong or stuck is skipped by name.
"""

import argparse
import dataclasses
import functools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.peers import flashinfer_all_to_all
from ep_comm import Config
from ep_comm._connect import resolve_device
from ep_comm.testing._timing import Team
from ep_comm.testing._timing_round_trip import OurExchange, RoundTrip, make_tokens, rounds_for

OURS, PEER = "ep_comm", "flashinfer"
PEERS = {"one_sided": flashinfer_all_to_all.OneSided, "two_sided": flashinfer_all_to_all.TwoSided}
FORMATS = {"one_sided": ("none", "mxfp8_swizzled", "nvfp4_swizzled"), "two_sided": ("none",)}


@dataclasses.dataclass(frozen=True)
class Job:
    implementation: str
    transport: str
    formats: tuple[str, ...]
    tokens: tuple[int, ...]
    ranks: int
    config: Config


def run_job(job: Job, repeats: int) -> Iterator[Row]:
    team = Team(job.ranks, resolve_device(None), virtual=True)

    def measure(exchanges, driver, most_rounds) -> Iterator[Row]:
        for format in job.formats:
            for count in job.tokens:
                trip = RoundTrip(job.config, team, driver, exchanges, make_tokens(job.config, team, count, format))
                timing = trip.measure(min(most_rounds, rounds_for(count)), repeats)
                del trip
                yield {"format": format, "tokens": count} | dataclasses.asdict(timing)
                torch.cuda.empty_cache()

    if job.implementation == PEER:
        peer = PEERS[job.transport]
        yield from measure(peer.connect(job.config, team), team.graph_driver(), peer.most_rounds)
        return
    with team.connect(job.config, job.transport) as (comms, driver):
        for comm in comms.values():
            comm.warm_up(job.formats)
        exchanges = {rank: OurExchange(comm) for rank, comm in comms.items()}
        yield from measure(exchanges, driver, 100 if team.device.type == "cuda" else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, action="append", default=[])
    parser.add_argument("--json", type=Path)
    parser.add_argument("--only", choices=(OURS, PEER))
    parser.add_argument("--transports", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--formats", nargs="+")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 2048])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--patience", type=float, default=20, help="seconds that a job may go without a result")
    options = parser.parse_args()
    harness.set_up(options.peers)
    config = Config(7168, 256, 8, max(options.tokens), timeout_s=5)
    jobs = [
        Job(name, transport, tuple(options.formats or FORMATS[transport]), tuple(options.tokens), options.ranks, config)
        for name in ([options.only] if options.only else (OURS, PEER))
        for transport in options.transports
    ]
    start, results = time.monotonic(), harness.Results(options.json)
    harness.compile_ahead(
        functools.partial(harness.compile_transport, job.config, job.ranks, job.transport, format)
        for job in jobs
        if job.implementation == OURS
        for format in job.formats
    )
    for job in jobs:
        for row in harness.isolated(functools.partial(run_job, job, options.repeats), options.patience):
            results.add({"implementation": job.implementation, "transport": job.transport} | row)
            outcome = row.get("skipped") or row.get("failed")
            if not outcome:
                spread = f"{row['fastest_us']:.1f} to {row['slowest_us']:.1f}"
                outcome = f"{row['format']:15} {row['tokens']:5} tokens {row['median_us']:9.1f} us ({spread})"
            print(f"[{time.monotonic() - start:3.0f} s] {job.implementation:10} {job.transport} {outcome}", flush=True)
    sys.exit(any("failed" in row and row["implementation"] == OURS for row in results.rows))


if __name__ == "__main__":
    main()
