"""The two ends of a return by pick. Every transport runs the same code there, and so gives the same bits."""

import torch

from ep_comm.protocol.step import Step
from ep_kernels.comm.layout import Rows
from ep_kernels.comm.pick_return import add_results_kernel, pack_results_kernel
from ep_kernels.comm.tiles import PickReturnJob, pick_return_job
from ep_kernels.runtime.launch import Bound, address, architecture, load


def home(step: Step, room: int, out: torch.Tensor, rows: torch.Tensor | None = None) -> tuple[int, ...]:
    """The fields of `Home`, for as many of the first tokens as `out` has."""
    ids, weights = step.picks_at_home or (None, None)
    return room, address(rows), address(step.route.places), address(ids), address(weights), out.data_ptr(), out.shape[0]


class PickEnds:
    """For a transport that moves the result rows with something other than `pick_return_kernel`."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self._rows, self._device, self._sm = rows, device, architecture(device)
        self._packers: dict[torch.dtype, tuple[Bound, PickReturnJob]] = {}
        tile = self._added = pick_return_job(rows, torch.float32, self._sm).added
        self._adder = load(add_results_kernel, device, num_warps=tile.warps, overlap=True, SHAPES=rows, TILE=tile)

    def packer(self, dtype: torch.dtype) -> tuple[Bound, PickReturnJob]:
        if dtype not in self._packers:
            job = pick_return_job(self._rows, dtype, self._sm)
            kernel = load(pack_results_kernel, self._device, num_warps=job.pushed.warps, SHAPES=self._rows, JOB=job)
            self._packers[dtype] = kernel, job
        return self._packers[dtype]

    def pack(self, step: Step, partial: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """A result row for each of the int32 `positions` in `partial`, and zeros for -1."""
        (kernel, job), count = self.packer(partial.dtype), positions.numel()
        packed = torch.zeros((count, self._rows.result_stride), dtype=torch.uint8, device=self._device)
        if count:
            partials = partial.data_ptr(), positions.data_ptr(), address(step.result_weights)
            kernel(job.pushed.count(count, self._rows.output), partials, packed.data_ptr(), count)
        return packed

    def add(
        self, step: Step, room: torch.Tensor, out: torch.Tensor, rows: torch.Tensor | None = None, fault: int = 0
    ) -> None:
        if programs := self._added.count(*out.shape):
            self._adder(programs, home(step, room.data_ptr(), out, rows), fault)
