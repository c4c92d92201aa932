"""Time prepare + finalize beside FlashInfer's all-to-all, in CUDA graphs, on outputs that were checked first.

    python -m benchmarks.round_trip --peers DIR --json round_trip.json [--suites all]

DIR holds FlashInfer 0.7.8's nvlink_one_sided_alltoall.so and nvlink_two_sided_alltoall.so. They need apache-tvm-ffi,
installed or as a wheel in DIR. A peer that is missing, wrong or stuck is skipped by name.
"""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks import harness, limits, tables
from benchmarks.harness import OURS, PEER, Job, Row
from benchmarks.isolation import compile_transport
from benchmarks.peers import flashinfer_all_to_all
from ep_comm import FORMATS, Config
from ep_comm.cli.arrangement import Arrangement
from ep_comm.cli.bench.round_trip import Exchange, OurExchange, RoundTrip, Timing, make_tokens, rounds_for
from ep_comm.cli.bench.timing import Driver, GraphDriver, Team
from ep_comm.data.config import plan_rows
from ep_comm.data.formats import encoding_of

PEERS = {"one_sided": flashinfer_all_to_all.OneSided, "two_sided": flashinfer_all_to_all.TwoSided}
DEEPSEEK, GPT_OSS, GRANITE = (7168, 256, 8), (2880, 32, 4), (1024, 32, 8)
GRANITE_ROUTING = Path(__file__).with_name("granite_routing.npy")
_REPEATS = 7


@dataclasses.dataclass(frozen=True)
class Setting:
    transport: str
    shape: tuple[int, int, int] = DEEPSEEK
    """The hidden size, the experts, and top-k."""
    formats: tuple[str, ...] = ("none",)
    tokens: tuple[int, ...] = (1, 16, 128, 2048)
    ranks: int = 8
    routing: str = "uniform"
    capacity: int = 2048
    has_peer: bool = True
    on_host: bool = False
    """Time the calls themselves, not the device."""
    arrangement: Arrangement = Arrangement()
    by_pick: bool = False

    @property
    def config(self) -> Config:
        return Config(*self.shape, max(self.capacity, *self.tokens), timeout_s=5, batch_invariant=self.by_pick)


def _both(**fields: object) -> list[Setting]:
    return [Setting(transport, **fields) for transport in PEERS]


def _arranged(layout: str, alignment: int = 1, **fields: object) -> Setting:
    """As DeepGEMM reads it, and with the router weights left to `finalize`."""
    arrangement = Arrangement(layout, alignment, weighted=False)
    return Setting("one_sided", formats=("fp8_block_column_major",), has_peer=False, arrangement=arrangement, **fields)


_LONG = (2560, 5120, 10240, 20480)
SUITES = {
    "main": [Setting("one_sided", formats=("none", "mxfp8_swizzled", "nvfp4_swizzled")), Setting("two_sided")],
    "layouts": [
        _arranged("masked", tokens=(1, 16, 128)),
        _arranged("sorted", 128, tokens=(2048,)),
        *(_arranged("masked", tokens=(1,), capacity=capacity) for capacity in (16, 1024)),
    ],
    "by_pick": [
        _arranged("masked", tokens=(1, 16, 128), by_pick=True),
        _arranged("sorted", 128, tokens=(2048,), by_pick=True),
    ],
    "gpt_oss": _both(shape=GPT_OSS),
    "granite": _both(shape=GRANITE, routing="granite", tokens=(1, 16, 128, 512)),
    "one_rank": _both(routing="one_rank"),
    "four_ranks": _both(ranks=4),
    "two_ranks": _both(ranks=2),
    "capacity": [*_both(tokens=(1,), capacity=16, has_peer=False), *_both(tokens=(1,), capacity=8192, has_peer=False)],
    "linearity": [
        Setting("one_sided", tokens=_LONG, has_peer=False),
        # At hidden 7168, the batches of 8 virtual ranks would take 75 GB.
        Setting("two_sided", GPT_OSS, tokens=_LONG, has_peer=False),
    ],
    "host": [
        Setting("one_sided", formats=("none", "nvfp4_swizzled"), tokens=(16,), has_peer=False, on_host=True),
        Setting("two_sided", tokens=(16,), has_peer=False, on_host=True),
    ],
}


def _routing(setting: Setting, count: int) -> torch.Tensor | None:
    """[ranks, count, top_k], or None for uniform routing."""
    _, experts, top_k = setting.shape
    if setting.routing == "granite":
        return torch.from_numpy(np.load(GRANITE_ROUTING))[:, -count:]
    if setting.routing == "one_rank":
        generator = torch.Generator().manual_seed(count)
        return torch.rand(setting.ranks, count, experts // setting.ranks, generator=generator).topk(top_k).indices
    return None


def _bytes(setting: Setting, format: str, count: int, timing: Timing) -> Row:
    """Counted from the routing and from our row layout, for all ranks. Headers and flags are left out."""
    config, ranks = setting.config, setting.ranks
    rows, encoding = plan_rows(config, ranks), encoding_of(format)
    plain = config.hidden_size * config.dtype.itemsize
    payload = encoding.value_bytes(config.hidden_size) + encoding.scale_bytes(config.hidden_size)
    padded = rows.value_stride(encoding) + rows.side_bytes(encoding) - rows.side_scales + rows.return_stride
    # Each token is read and written once; each row sent is written once, and its sum is read once.
    moved = timing.rows_sent
    if setting.arrangement.layout != "rows":
        # That row is also read, and written once for each pick. The picks' results are read, and their sum written.
        moved += timing.rows_sent + ranks * count * config.top_k
    # With even routing, as in the suite that returns by pick.
    results = (ranks - 1) * count * config.top_k * rows.result_stride - timing.remote_rows_sent * rows.return_stride
    return {
        "least_memory_bytes": 2 * ranks * count * plain + moved * (payload + plain),
        "least_wire_bytes": timing.remote_rows_sent * (payload + plain),
        # Every rank gets every token's picks.
        "wire_bytes": timing.remote_rows_sent * padded
        + ranks * (ranks - 1) * count * rows.side_scales
        + results * setting.by_pick,
    }


def _host_us(driver: GraphDriver, trip: RoundTrip) -> float:
    """The median time that one rank's eager prepare and finalize keep the host busy. Their kernels must be loaded."""
    for stream in driver.streams.values():
        with torch.cuda.stream(stream):
            # Fills the allocator's pools, since asking CUDA for memory may wait for a kernel that is waiting for us.
            [torch.empty(size, dtype=torch.uint8, device=stream.device) for size in (2**19, 2**26)]
    driver.synchronize()
    samples = []
    for _, (rank, stream) in itertools.product(range(100), driver.streams.items()):
        with torch.cuda.stream(stream):
            start = time.perf_counter()
            trip.run(rank)
            samples.append(time.perf_counter() - start)
    driver.synchronize()
    return 1e6 * statistics.median(samples)


def _measure(
    setting: Setting, team: Team, driver: Driver, exchanges: Mapping[int, Exchange], most_rounds: int = 100
) -> Iterator[Row]:
    config = setting.config
    for format, count in itertools.product(setting.formats, setting.tokens):
        tokens = make_tokens(config, team, count, format, _routing(setting, count))
        trip = RoundTrip(config, team, driver, exchanges, tokens)
        timing = trip.measure(min(most_rounds, rounds_for(count)), _REPEATS)
        row = {"format": format, "tokens": count} | dataclasses.asdict(timing) | _bytes(setting, format, count, timing)
        if setting.on_host:
            row["host_us"] = _host_us(driver, trip)
            for exchange in exchanges.values():
                exchange.check()
        yield row
        del trip, tokens
        torch.cuda.empty_cache()


def time_ours(setting: Setting, team: Team) -> Iterator[Row]:
    with team.connect(setting.config, setting.transport) as (comms, driver):
        for comm in comms.values():
            comm.warm_up(setting.formats, **setting.arrangement.for_warm_up)
        exchanges = {rank: OurExchange(comm, setting.arrangement) for rank, comm in comms.items()}
        yield from _measure(setting, team, driver, exchanges)


def time_peer(setting: Setting, team: Team) -> Iterator[Row]:
    peer = PEERS[setting.transport]
    yield from _measure(setting, team, team.graph_driver(), peer.connect(setting.config, team), peer.most_rounds)


def jobs(
    suites: Sequence[str] = tuple(SUITES), transports: Sequence[str] = tuple(PEERS), **changes: object
) -> list[Job]:
    """`changes` replace fields of every setting."""
    made = [Job({"suite": "limits", "implementation": OURS}, changes.get("ranks", 8), limits.measure)]
    compiled = set()
    for suite in suites:
        for original in SUITES[suite]:
            setting = dataclasses.replace(original, **changes)
            if setting.transport not in transports:
                continue
            config = setting.config
            label = {"suite": suite, "transport": setting.transport, "shape": setting.shape}
            label |= {"capacity": config.max_tokens_per_rank, "layout": (layout := setting.arrangement.layout)}
            kernels = {(config, setting.ranks, setting.transport, format) for format in setting.formats}
            kernels = {(*kernel, layout) for kernel in kernels} - compiled
            compiled |= kernels
            tasks = tuple(
                functools.partial(compile_transport, *arguments, layout=layout) for *arguments, layout in kernels
            )
            ours, peer = (functools.partial(function, setting) for function in (time_ours, time_peer))
            made.append(Job(label | {"implementation": OURS}, setting.ranks, ours, tasks))
            if setting.has_peer:
                borrowed = functools.partial(flashinfer_all_to_all.compile_borrowed, config)
                tasks = tuple(functools.partial(borrowed, format) for format in setting.formats)
                theirs, versions = label | {"implementation": PEER}, flashinfer_all_to_all.VERSIONS
                made.append(Job(theirs, setting.ranks, peer, tasks, patience_s=25, versions=versions))
    return made


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=[*SUITES, "all"], default=["main"])
    parser.add_argument("--transports", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, metavar="FORMAT", help="instead of each suite's own")
    parser.add_argument("--tokens", nargs="+", type=int, help="instead of each suite's own")
    parser.add_argument("--ranks", type=int, help="instead of each suite's own")
    options = parser.parse_args()
    changes = {name: tuple(values) for name in ("formats", "tokens") if (values := getattr(options, name))}
    if options.ranks:
        changes["ranks"] = options.ranks
    suites = list(SUITES) if "all" in options.suites else options.suites
    rows = harness.run(jobs(suites, options.transports, **changes), options)
    harness.finish(rows, tables.markdown(rows))


if __name__ == "__main__":
    main()
