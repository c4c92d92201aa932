"""The collectives on which a communicator's layers move their weights between processes."""

import torch
import torch.distributed as dist

from ep_comm.data.errors import FaultError
from ep_comm.ranks.group import Group
from ep_comm.transports.collective.engine import CollectiveFailed, Engine


class Carrier:
    """It has a process group of its own, which is dropped after a failure.

    On the caller's, a timeout would close gloo's connections, leave messages in NCCL's, or end the process.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        callers = group.process_group
        is_on_host = callers is not None and callers.size() > 1 and "nccl" not in dist.get_backend_config(callers)
        self.wire = torch.device("cpu") if is_on_host else device
        """Where the messages must be."""
        self._engine: Engine | None = None

    @property
    def is_connected(self) -> bool:
        return self._engine is not None

    def connect(self, group: Group) -> None:
        """Collective, on ranks that have just met."""
        self.close(healthy=False)
        with torch.device("cpu"):
            self._engine = Engine(group, self.wire, group.setup_timeout.total_seconds())

    def pass_on(self, size: int, sent: tuple[int, torch.Tensor] | None, taken: tuple[int, torch.Tensor] | None) -> None:
        """Collective: each of `size` ranks may send bytes to one rank, and take bytes from one."""
        assert self._engine is not None
        nothing = 0, torch.empty(0, dtype=torch.uint8, device=self.wire)
        (target, source_bytes), (source, target_bytes) = sent or nothing, taken or nothing
        incoming, outgoing = [0] * size, [0] * size
        incoming[source], outgoing[target] = len(target_bytes), len(source_bytes)
        try:
            self._engine.all_to_all(target_bytes, source_bytes.to(self.wire), incoming, outgoing)()
            self._engine.wait_for_stream()
        except CollectiveFailed as error:
            raise FaultError(str(error)) from error

    def confirm(self, size: int) -> None:
        """Collective, after the last `pass_on`. NCCL ends a transfer that it aborts as if all had arrived."""
        assert self._engine is not None
        answers = torch.zeros(size, device=self.wire)
        try:
            self._engine.all_gather(answers, answers.new_ones(1))()
            self._engine.wait_for_stream()
        except CollectiveFailed as error:
            raise FaultError(str(error)) from error
        if answers.tolist() != [1] * size:
            raise FaultError("the transfer was aborted")

    def close(self, healthy: bool) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            if not healthy:
                engine.interrupt()
            engine.close(flush=healthy)
