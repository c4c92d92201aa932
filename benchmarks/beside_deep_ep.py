"""Our DeepEP API beside the real library, on one rank: the same calls are compared, and then timed.

    python -m benchmarks.beside_deep_ep [--peers DIR]

The rank holds 32 experts and gets 8 picks a token, as at EP 8. The exit status is 1 if a call differs or a job fails.
"""

import argparse
import functools
import importlib
import json
import os
import pickle
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.isolation import Lost, isolated
from benchmarks.peers import deep_ep_calls as calls
from benchmarks.peers.deep_ep_calls import Problem, Seen
from ep_comm.cli.bench.timing import EagerDriver, GraphDriver
from ep_comm.comm.connecting import resolve_device
from ep_kernels.runtime.launch import multiprocessors

OURS = "ep_comm.integrations.deep_ep"
_COMPARED_TOKENS = 2
# Quantizers may differ in the last bit of a few fp8 values, and sums in the order of their roundings.
_TOLERANCE = 0.01
_NO_NETWORK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_QP_DEPTH": "4096",
    "EP_DISABLE_GIN": "1",
}


def _error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))


def difference(ours: Seen | None, theirs: Seen | None) -> str | None:
    if ours is None or theirs is None:
        return "only one library got this far"
    for own, other in zip(ours.forms, theirs.forms, strict=False):
        if own != other:
            return f"we give {own}, and DeepEP {other}"
    if len(ours.forms) != len(theirs.forms):
        return f"we give {len(ours.forms)} tensors, and DeepEP {len(theirs.forms)}"
    for index, (own, other) in enumerate(zip(ours.exact, theirs.exact, strict=True)):
        if not torch.equal(own, other):
            return f"its exact part {index} differs"
    for own, other in zip(ours.rounded, theirs.rounded, strict=True):
        if not (error := _error(own, other)) <= _TOLERANCE:
            return f"its values differ by {error:.3g}"
    return None


def _microseconds(round_trip: Callable[[], torch.Tensor], problem: Problem, is_ordered: bool) -> float:
    device, rounds = problem.x.device, 20 if len(problem.x) < 2048 else 3
    on_gpu = device.type == "cuda"
    driver = GraphDriver({0: torch.cuda.Stream()}) if on_gpu else EagerDriver(lambda work: {0: work(0)}, device)
    round_trip()
    y = driver.once(lambda _: round_trip())[0]
    # DeepEP places rows by atomics, so results that were computed ahead may go to other tokens.
    if is_ordered and not (error := _error(y.float(), problem.expected())) <= _TOLERANCE:
        raise RuntimeError(f"the timed output is wrong by {error:.3g}")
    return statistics.median(driver.time(lambda _: round_trip(), rounds, 7 if on_gpu else 1))


def _results(library: ModuleType, api: str, options: argparse.Namespace) -> Iterator[tuple[Any, Seen | float]]:
    device, is_ours = resolve_device(None), library.__name__ == OURS
    compared = Problem.draw(_COMPARED_TOKENS, "eighth", options.hidden, device)
    yield from (calls.v1_calls if api == "v1" else calls.v2_calls)(library, compared)
    sm_counts = (multiprocessors(device), *[32] * (not is_ours))
    round_trips = functools.partial(calls.v2_round_trips, sm_counts=sm_counts)
    if api == "v1":
        round_trips = functools.partial(calls.v1_round_trips, capacity_multiple=options.capacity_multiple)
    for routing in options.routings:
        for tokens in options.tokens:
            problem = Problem.draw(tokens, routing, options.hidden, device)
            for name, round_trip in round_trips(library, problem):
                yield (name, routing, tokens), _microseconds(round_trip, problem, is_ours)


def _job(module: str, api: str, options: argparse.Namespace) -> Iterator[bytes]:
    """Plain pickles, since torch would send a tensor as a file that only this process can hand over."""
    os.environ.update(_NO_NETWORK | os.environ)
    sys.path[:0] = map(str, options.peers)
    device = resolve_device(None)
    backend = {"backend": "nccl", "device_id": device} if device.type == "cuda" else {"backend": "gloo"}
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, **backend)
    dist.barrier()
    yield from map(pickle.dumps, _results(importlib.import_module(module), api, options))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--peers", type=Path, action="append", default=[], metavar="DIR", help="where DeepEP is, unless installed")
    add("--peer-module", default="deep_ep", help=f"with {OURS}, ours stands in for DeepEP, which also runs on a CPU")
    add("--apis", nargs="+", choices=("v1", "v2"), default=["v1", "v2"])
    add("--tokens", nargs="*", type=int, default=[1, 16, 128, 2048], help="with none, calls are only compared")
    add("--routings", nargs="+", choices=("own", "eighth"), default=["own", "eighth"])
    add("--capacity-multiple", type=int, default=calls.CAPACITY_MULTIPLE, help="of the V1 buffers that are timed")
    add("--hidden", type=int, default=7168, help="a multiple of 512")
    add("--patience", type=float, default=180, help="seconds that a job may go without a result")
    add("--json", type=Path)
    options, pickles, failures = parser.parse_args(arguments), {"ours": [], "peer": []}, []
    for api in options.apis:
        for side, module in (("ours", OURS), ("peer", options.peer_module)):
            try:
                for result in isolated(functools.partial(_job, module, api, options), options.patience):
                    pickles[side].append(result)
            except Lost as error:
                failures.append(f"{module}, {api}: {error}")

    seen, times = {"ours": {}, "peer": {}}, {}
    for side, results in pickles.items():
        for key, value in map(pickle.loads, results):
            if isinstance(value, Seen):
                seen[side][key] = value
            else:
                row = times.setdefault(key, dict(zip(("case", "routing", "tokens"), key, strict=True)))
                row[side] = min(value, row.get(side, value))
    verdicts = {
        call: difference(seen["ours"].get(call), seen["peer"].get(call)) for call in seen["ours"] | seen["peer"]
    }
    failures += [f"{call}: {verdict}" for call, verdict in verdicts.items() if verdict]
    print(f"{[*verdicts.values()].count(None)} of {len(verdicts)} calls agree with {options.peer_module}\n")
    print(f"| case | routing | tokens | ours, µs | {options.peer_module}, µs | its time over ours |\n{'|---' * 6}|")
    for key, row in times.items():
        ours, theirs = row.get("ours", float("nan")), row.get("peer", float("nan"))
        print(f"| {' | '.join(map(str, key))} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |")
    if options.json:
        options.json.write_text(json.dumps({"calls": verdicts, "times": [*times.values()]}, indent=1))
    if failures:
        sys.exit("\n".join(f"FAILED {failure}" for failure in failures))


if __name__ == "__main__":
    main()
