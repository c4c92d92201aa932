"""`ep-comm doctor`: what is installed, which GPUs there are, and which transports and backends really work."""

import functools
import importlib.metadata
import platform
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.cuda.nccl
from rich.console import Console
from rich.table import Table
from rich.text import Text

import ep_comm
from ep_comm.cli.doctor_model import MaxTokensOption, ModelOption, RevisionOption, TpOption, examine_model
from ep_comm.cli.launching import (
    DeviceOption,
    IslandsOption,
    JsonOption,
    RanksOption,
    Report,
    VirtualOption,
    World,
    launch,
    run_command,
)
from ep_comm.cli.verify.checks import row_errors, tolerance, worst
from ep_comm.cli.verify.layer import Layer, random_shape
from ep_comm.cli.verify.tokens import random_tokens
from ep_comm.comm.communicator import Communicator
from ep_comm.data.config import TRANSPORTS, Config
from ep_comm.data.errors import ArgumentError, Error, UnavailableError
from ep_comm.data.printable import printable
from ep_comm.diff.reference import reference_layer
from ep_comm.diff.report import spans
from ep_comm.experts import Experts, _availability
from ep_comm.layer.moe import MoE
from ep_kernels.runtime.versions import untested

Verdict = dict[str, str]

_PACKAGES = (
    "torch",
    "triton",
    "cuda-bindings",
    "numpy",
    "safetensors",
    "mpi4py",
    "transformers",
    "flashinfer-python",
    "vllm",
)
_USUAL_TOKENS = 256
_STYLES = {"broken": "red", "unavailable": "yellow", "untested": "yellow", "available": "green"}
"""The statuses, worst first."""


def doctor(
    ranks: RanksOption = None,
    virtual: VirtualOption = False,
    device: DeviceOption = None,
    islands: IslandsOption = 1,
    as_json: JsonOption = False,
    model: ModelOption = None,
    revision: RevisionOption = None,
    tp: TpOption = 1,
    max_tokens: MaxTokensOption = _USUAL_TOKENS,
) -> None:
    """Show versions, GPUs and peer access, and try each transport and each experts backend.

    With no launcher around it, it starts a rank on each GPU, and at least 2. Exits with 1 if something is broken.
    """

    def work() -> Report:
        if model is not None:
            if virtual or islands > 1:
                raise ArgumentError("--model starts no ranks; leave out --virtual and --islands")
            return examine_model(model, revision, 1 if ranks is None else ranks, tp, max_tokens)
        changed = {"--revision": revision is not None, "--tp": tp != 1, "--max-tokens": max_tokens != _USUAL_TOKENS}
        for flag, is_changed in changed.items():
            if is_changed:
                raise ArgumentError(f"{flag} needs --model")
        default = max(2 * islands, 0 if device == "cpu" else torch.cuda.device_count())
        found = launch(_examine, ranks=ranks, virtual=virtual, device=device, default_ranks=default, islands=islands)
        verdicts = [*found["transports"].values(), *found["backends"].values()]
        return Report(all(each["status"] != "broken" for each in verdicts), found, functools.partial(_show, found))

    run_command(work, as_json)


def _examine(world: World) -> dict[str, Any]:
    machines: list[dict[str, Any]] = []
    own = {"host": socket.gethostname(), "versions": _versions(), "untested_versions": untested()}
    for rank, facts in enumerate(world.gather(own | _gpus())):
        if same := [machine for machine in machines if facts.items() <= machine.items()]:
            same[0]["ranks"].append(rank)
        else:
            machines.append(facts | {"ranks": list(range(world.size)) if world.virtual else [rank]})
    config = Config(hidden_size=128, num_experts=world.size, top_k=1, max_tokens_per_rank=world.size, timeout_s=30)
    transports, backends = {}, {}
    for name in TRANSPORTS:
        world.say(f"trying transport {name}")
        transports[name] = _try_transport(world, config, name)
    for name in _availability(world.device):
        world.say(f"trying backend {name}")
        backends[name] = _worst_of(world.gather(_attempt(functools.partial(_try_backend, name, world.device))))
    try:
        with world.connect(config, "auto") as connection:
            comm = connection.comms[0]
            auto = {"transport": comm.transport, "reason": comm.transport_reason}
            islands: dict[str, Any] = {"islands": comm.islands, "islands_reason": comm.link.transport.islands.reason}
    except Error as error:
        auto = {"transport": "nothing", "reason": str(error)}
        islands = {"islands": None, "islands_reason": "no transport could connect"}
    verdicts = {"transports": transports, "auto": auto, "backends": backends}
    return {"world": world.facts(), "machines": machines} | islands | verdicts


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "ep-comm": ep_comm.__version__}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else None
    return versions | {"CUDA": torch.version.cuda, "NCCL": nccl}


def _gpus() -> dict[str, Any]:
    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    gpus = [
        {
            "name": gpu.name,
            "uuid": str(gpu.uuid),
            "architecture": f"sm_{gpu.major}{gpu.minor}",
            "multiprocessors": gpu.multi_processor_count,
            "memory_bytes": gpu.total_memory,
            "peers": [other for other in indices if other != index and torch.cuda.can_device_access_peer(index, other)],
        }
        for index, gpu in enumerate(map(torch.cuda.get_device_properties, indices))
    ]
    return {"gpus": gpus}


def _verdict(status: str, reason: str) -> Verdict:
    return {"status": status, "reason": printable(reason)}


def _attempt(probe: Callable[[], Verdict]) -> Verdict:
    """A probe may fail in any way at all, and that is its finding."""
    try:
        return probe()
    except UnavailableError as error:
        return _verdict("unavailable", str(error).split(" is unavailable: ", 1)[-1])
    except Exception as error:
        return _verdict("broken", f"{type(error).__name__}: {error}".partition("\n")[0])


def _worst_of(verdicts: list[Verdict]) -> Verdict:
    rank, found = min(enumerate(verdicts), key=lambda entry: list(_STYLES).index(entry[1]["status"]))
    alike = all(verdict["status"] == found["status"] for verdict in verdicts)
    return found if alike else _verdict(found["status"], f"on rank {rank}: {found['reason']}")


def _try_transport(world: World, config: Config, name: str) -> Verdict:
    def probe() -> Verdict:
        with world.connect(config, name) as connection:
            for comm in connection.comms:
                comm.warm_up()
            world.gather(None)
            return _worst_of(connection.run(lambda comm: _attempt(lambda: _round_trip(comm, world))))

    return _attempt(probe)


def _round_trip(comm: Communicator, world: World) -> Verdict:
    """Token t goes to rank t, which adds t to it."""
    targets = torch.arange(comm.size)[:, None]
    x = ((torch.arange(comm.config.hidden_size) + targets + comm.rank) % 128).to(comm.config.dtype)
    batch = comm.prepare(x.to(comm.device), targets.to(comm.device), torch.ones(comm.size, 1).to(comm.device))
    output = comm.finalize(batch.activations.values + comm.rank, batch)
    comm.check()
    if not torch.equal(output.cpu(), x + targets):
        return _verdict("broken", "a round trip came back wrong; ep-comm verify says more")
    engine = world.engine(comm.transport, comm.size)
    return _verdict("available", f"every rank reached every rank and back ({engine})")


def _try_backend(name: str, device: torch.device) -> Verdict:
    if reason := _availability(device)[name]:
        return _verdict("unavailable", reason)
    layer = Layer(random_shape(1), None, 0, "none", seed=0)
    weights, tokens = layer.load(range(layer.shape.num_experts)), random_tokens(layer.shape, 8, seed=0)
    experts = Experts(weights.to(device), name)
    if name == "flashinfer":
        advice = "ep-comm verify --backend flashinfer runs it"
        return _verdict("untested", f"it imports, but its first call may compile for a long time; {advice}")
    placed = tokens.to(device)
    output = MoE(None, experts)(placed.x, placed.topk_ids, placed.topk_weights).cpu()
    error = worst(row_errors(output, reference_layer(tokens.x, tokens.topk_ids, tokens.topk_weights, weights)))
    if error > tolerance(weights.dtype, "none"):
        return _verdict("broken", f"a small layer is off by {error:.1e}; ep-comm verify --backend {name} says more")
    interpreted = " (interpreted kernels)" if name == "triton" and device.type == "cpu" else ""
    return _verdict("available", f"a small bfloat16 layer is within {error:.1e} of fp32{interpreted}")


def _show(found: dict[str, Any], console: Console) -> None:
    say = functools.partial(console.print, soft_wrap=True)
    say(found["world"]["description"])
    for machine in found["machines"]:
        versions = machine["versions"]
        say(f"\nRanks {machine['ranks']}, on {printable(machine['host'])}")
        say("  versions: " + ", ".join(f"{name} {version}" for name, version in versions.items() if version))
        if missing := [name for name, version in versions.items() if not version]:
            say(f"  absent:   {', '.join(missing)}")
        for sentence in machine["untested_versions"]:
            say(f"  untested: {sentence}", style="yellow")
        if not machine["untested_versions"]:
            say("  tested:   ep_comm supports these releases of torch and triton")
        if not machine["gpus"]:
            say(f"  GPUs:     {'none is visible' if versions['CUDA'] else 'none, as this PyTorch has no CUDA'}")
        for index, gpu in enumerate(machine["gpus"]):
            peers = ", ".join(f"GPU {peer}" for peer in gpu["peers"]) or "no other GPU"
            size = f"{gpu['multiprocessors']} SMs, {gpu['memory_bytes'] / 2**30:.0f} GiB"
            say(f"  GPU {index}:    {gpu['name']}, {gpu['architecture']}, {size}; peer access to {peers}")
    if any(machine["versions"] != found["machines"][0]["versions"] for machine in found["machines"]):
        say("\nThe ranks' versions differ.", style="yellow")
    say("\nIslands, whose ranks can map each other's memory")
    for number, members in enumerate(found["islands"] or ()):
        say(f"  island {number}: rank{'s' * (len(members) > 1)} {spans(members)}")
    if len(found["islands"] or ()) != 1:
        say(f"  {printable(found['islands_reason'])}")
    for title, verdicts in (("Transports", found["transports"]), ("Experts backends", found["backends"])):
        table = Table(box=None, show_header=False)
        for name, verdict in verdicts.items():
            table.add_row(f" {name}", Text(verdict["status"], _STYLES[verdict["status"]]), verdict["reason"])
        say(f"\n{title}")
        console.print(table)
        if verdicts is found["transports"]:
            say(f"  auto picks {found['auto']['transport']}: {printable(found['auto']['reason'])}")
