"""What the commands share: how their ranks start, and how they report and exit.

A command wraps its work in `run_command`, and starts its ranks with `launch`, which hands each process a `World`.
"""

import contextlib
import ctypes
import dataclasses
import json
import math
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import torch
import torch.distributed as dist
import typer
from rich.console import Console
from typer.core import TyperCommand

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import connect, resolve_device
from ep_comm.data.config import Config, check_ranks
from ep_comm.data.errors import ArgumentError, Error, FaultError
from ep_comm.data.islands import Islands
from ep_comm.data.printable import printable, printable_lines
from ep_comm.ranks import machine
from ep_comm.ranks.group import Group
from ep_comm.ranks.launchers import detect_launcher, init, launched_rank
from ep_comm.testing import RankError, VirtualRanks, run_ranks, virtual_ranks
from ep_comm.transports import TRANSPORT_CLASSES

_Result = TypeVar("_Result")
EXIT_FAULT, EXIT_COULD_NOT_RUN = 1, 2
# Between steps, a rank may be compiling kernels or loading a model while the others wait for it.
_GATHER_TIMEOUT_S = 1800.0
_LONGEST_RUN_S = 7 * 24 * 3600.0

RanksOption = Annotated[
    int | None, typer.Option("--ranks", help="How many ranks to start. Under torchrun, mpirun or srun, leave it out.")
]
VirtualOption = Annotated[bool, typer.Option("--virtual", help="Make the ranks threads of one process, on one device.")]
DeviceOption = Annotated[
    str | None, typer.Option("--device", metavar="cpu|cuda", help="Where to run. By default, on GPUs if there are any.")
]
IslandsOption = Annotated[
    int, typer.Option("--islands", min=1, help="Split the ranks into this many islands, as if on as many hosts.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]


@dataclasses.dataclass(frozen=True)
class Connection:
    """The communicators that this process drives: its own, or those of all the virtual ranks."""

    world: "World"
    comms: Sequence[Communicator]

    def run(self, function: Callable[..., _Result], *args: Any) -> list[_Result]:
        """Call `function(comm, *args)` on every rank. Every process gets all the results, which must suit JSON."""
        if isinstance(self.comms, VirtualRanks):
            return self.comms.run(function, *args)
        return self.world.gather(function(self.comms[0], *args))


class World:
    """All the ranks of a command, as one process sees them. Its methods are collective."""

    def __init__(self, started_by: str, device: torch.device, islands: int, virtual_size: int | None = None) -> None:
        self.started_by, self.device, self.virtual = started_by, device, virtual_size is not None
        self._group = Group(0, 1, dist.HashStore(), 0) if self.virtual else Group.of(None, _GATHER_TIMEOUT_S)
        self.size = virtual_size or self._group.size
        self.process, self.processes = self._group.rank, self._group.size
        _check_islands(islands, self.size)
        self.islands = islands
        if islands > 1 and not self.virtual:
            own = Islands.of(islands, self.size).index_of[self.process]
            os.environ["EP_COMM_ISLAND"] = f"{os.environ.get('EP_COMM_ISLAND', 'part')} {own}"
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        hosts, devices, names = zip(
            *self.gather([machine.host_identity(), machine.device_identity(device), name]), strict=True
        )
        self.hosts, self.devices, self.device_name = len(set(hosts)), len(set(devices)), ", ".join(sorted(set(names)))

    @property
    def mode(self) -> str:
        """One of virtual, cpu, gpu_per_rank and shared_gpu."""
        if self.virtual or self.device.type == "cpu":
            return "virtual" if self.virtual else "cpu"
        return "gpu_per_rank" if self.devices == self.size else "shared_gpu"

    @property
    def description(self) -> str:
        ranks = counted(self.size, "virtual rank" if self.virtual else "rank")
        if self.virtual:
            where = "the CPU" if self.device.type == "cpu" else f"one GPU ({self.device_name})"
            return f"{ranks} in one process on {where}"
        where = {
            "cpu": " on the CPU",
            "gpu_per_rank": f", one GPU per rank ({self.device_name})",
            "shared_gpu": f" sharing {'one GPU' if self.devices == 1 else f'{self.devices} GPUs'} ({self.device_name})",
        }[self.mode]
        hosts = f" of {self.hosts} hosts" if self.hosts > 1 else ""
        return f"{ranks}{where}{hosts}, started by {self.started_by}"

    def engine(self, transport: str, ranks: int) -> str:
        """What moves the bytes of `transport` between `ranks` of these ranks."""
        on_gpu = self.device.type == "cuda"
        if TRANSPORT_CLASSES[transport].needs_peer_memory:
            return "compiled kernels" if on_gpu else "interpreted kernels"
        return "local copies" if ranks == 1 else "NCCL" if on_gpu and not self.virtual else "gloo"

    def facts(self) -> dict[str, Any]:
        """The part of a command's JSON that says where it ran."""
        names = ("description", "mode", "started_by", "hosts", "device_name")
        return {"ranks": self.size, "device": self.device.type} | {name: getattr(self, name) for name in names}

    def gather(self, value: Any) -> list[Any]:
        """The `value` of each process, which must suit JSON. Also serves as a barrier."""
        return self._group.exchange(value)

    def from_first(self, function: Callable[[], _Result]) -> _Result:
        """Call `function` in the first process only, and give all of them its picklable result or its error."""
        outcome: list[Any] = [None, None]
        if self.process == 0:
            try:
                outcome[0] = function()
            except Error as error:
                outcome[1] = error
        if self.processes > 1:
            self.gather(None)
            dist.broadcast_object_list(outcome, 0, device=torch.device("cpu"))
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    @contextlib.contextmanager
    def connect(self, config: Config, transport: str, group: dist.ProcessGroup | None = None) -> Iterator[Connection]:
        if self.virtual:
            with virtual_ranks(config, self.size, transport, device=self.device, islands=self.islands) as comms:
                yield Connection(self, comms)
        else:
            with connect(config, group, transport, device=self.device) as comm:
                yield Connection(self, [comm])

    def say(self, message: str) -> None:
        """Print progress on stderr, once for all ranks. Not collective."""
        if self.process == 0:
            print(printable(message), file=sys.stderr, flush=True)


def choices(flag: str, given: Sequence[str] | None, known: Sequence[str]) -> tuple[str, ...]:
    """The names of a flag that may be repeated, or hold a comma-separated list."""
    names = tuple(dict.fromkeys(name.strip() for value in given or () for name in value.split(",")))
    for name in names:
        if name not in known:
            raise ArgumentError(f"{flag} can't be {name!r}; the choices are {', '.join(known)}")
    return names


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _check_islands(islands: int, ranks: int) -> None:
    if islands > ranks:
        raise ArgumentError(f"--islands {islands} is more than the {counted(ranks, 'rank')}")


def launch(
    job: Callable[..., _Result],
    *args: Any,
    ranks: int | None,
    virtual: bool,
    device: str | None,
    default_ranks: int = 2,
    islands: int = 1,
    check: Callable[[int], object] | None = None,
) -> _Result:
    """Call `job(world, *args)` in each process, and return this process's result, or else the first rank's.

    With no launcher the processes are new, so the job, its arguments and its result must be picklable. `check`
    then gets their number before they start. Under a launcher they have started, and the job has to check.
    """
    if device not in (None, "cpu", "cuda"):
        raise ArgumentError(f"--device must be cpu or cuda, not {device!r}; choose GPUs with CUDA_VISIBLE_DEVICES")
    if launcher := detect_launcher():
        if virtual:
            raise ArgumentError(f"--virtual puts all ranks in one process, so it can't run under {launcher}")
        return _under_launcher(launcher, job, args, ranks, device, islands)
    count = default_ranks if ranks is None else ranks
    check_ranks(count)
    _check_islands(islands, count)
    if check is not None:
        check(count)
    if virtual:
        # With fewer hardware queues than streams, one rank's waiting kernel can block another's. CUDA reads this once.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        return job(World("ep-comm", resolve_device(device), islands, count), *args)
    with tempfile.TemporaryDirectory(prefix="ep-comm-") as folder:
        try:
            return run_ranks(
                _in_new_process, count, job, args, device, islands, folder, device=device, timeout_s=_LONGEST_RUN_S
            )[0]
        except RankError as failure:
            errors = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).iterdir())]
            # A FaultError is often just a peer's echo. With nothing else, the ranks' own account says more.
            causes = [error for error in errors if not isinstance(error, FaultError)]
            if causes or len(errors) == count:
                raise (causes or errors)[0] from None
            if failure.has_cause:
                raise
            raise FaultError(str(failure)) from None


def _under_launcher(
    launcher: str,
    job: Callable[..., _Result],
    args: tuple[Any, ...],
    ranks: int | None,
    device: str | None,
    islands: int,
) -> _Result:
    init(device=device)
    if mpi := sys.modules.get("mpi4py.MPI"):
        # Left to the exit, this would make a rank that failed wait for all the others, and mpirun wouldn't stop them.
        mpi.Finalize()
    if ranks not in (None, dist.get_world_size()):
        raise ArgumentError(f"--ranks is {ranks}, but {launcher} started {dist.get_world_size()}; leave --ranks out")
    return job(World(launcher, resolve_device(device), islands), *args)


def _in_new_process(
    job: Callable[..., _Result], args: tuple[Any, ...], device: str | None, islands: int, folder: str
) -> _Result:
    try:
        return job(World("ep-comm", resolve_device(device), islands), *args)
    except Error as error:
        Path(folder, f"{dist.get_rank():04}").write_bytes(pickle.dumps(error))
        raise


@dataclasses.dataclass(frozen=True)
class Report:
    ok: bool
    data: dict[str, Any]
    """What --json prints, after "ok"."""
    show: Callable[[Console], None]
    """Prints the same for people."""


class Command(TyperCommand):
    """Under --json, a flag that doesn't parse gets its JSON object too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str):
                error.message = printable(message)  # type: ignore[attr-defined]
            if as_json and launched_rank() == 0 and not isinstance(error, typer.Exit):
                _print_error(ArgumentError(error.format_message()) if hasattr(error, "format_message") else error)
            raise


def run_command(work: Callable[[], Report], as_json: bool) -> None:
    """Do a command's work, print its report once, and exit: 0 if all is well, 1 on a fault, 2 if it couldn't run."""
    prints = launched_rank() == 0
    try:
        with _stdout_to_stderr():
            report = work()
        if prints and as_json:
            _print_json({"ok": report.ok} | report.data)
        elif prints:
            # A log file has no width, and rich would fold tables at 80 columns.
            width = None if sys.stdout.isatty() else 160
            report.show(Console(markup=False, emoji=False, highlight=False, width=width))
            sys.stdout.flush()
    except Exception as error:
        # Left to Python, a crash would exit with 1, which says that the command found a fault.
        if not isinstance(error, Error):
            print(printable_lines(traceback.format_exc()), end="", file=sys.stderr)
        message = str(error) if isinstance(error, Error) else printable(str(error))
        # Every rank speaks, since only one of them may know the cause.
        print(f"error{'' if prints else f' on rank {launched_rank()}'}: {message}", file=sys.stderr, flush=True)
        if as_json and prints:
            _print_error(error)
        _leave_together(patience_s=3.0)
        raise typer.Exit(EXIT_FAULT if isinstance(error, FaultError) else EXIT_COULD_NOT_RUN) from None
    if _leave_together(patience_s=60.0) and report.ok:
        with _stdout_to_stderr():
            dist.destroy_process_group()
    raise typer.Exit(0 if report.ok else EXIT_FAULT)


def _leave_together(patience_s: float) -> bool:
    """A launcher stops all ranks when one fails, so none may exit before the first has printed. True if all came."""
    if not (detect_launcher() and dist.is_initialized()):
        return False
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    try:
        store.set(f"ep_comm/left/{dist.get_rank()}", "")
        # The first rank may host the store, so it waits for all, and the others for it alone.
        awaited = range(dist.get_world_size()) if dist.get_rank() == 0 else [0]
        deadline = time.monotonic() + patience_s
        while not store.check([f"ep_comm/left/{rank}" for rank in awaited]):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """NCCL, gloo and compilers write to file descriptor 1 directly."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _print_error(error: Exception) -> None:
    _print_json({"ok": False, "error": {"type": type(error).__name__, "message": str(error)}})


def _print_json(data: dict[str, Any]) -> None:
    print(json.dumps(_finite(data), indent=2, allow_nan=False), flush=True)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
