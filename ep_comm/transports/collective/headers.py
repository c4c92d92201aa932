"""Step headers for the collective transports: exchanged before any payload, and compared on the host."""

import functools
import struct

import torch

from ep_comm.data.quantized import LARGEST_GLOBAL_SCALE, SMALLEST_GLOBAL_SCALE
from ep_comm.protocol.faults import Fault, Kind, StepFailed
from ep_comm.protocol.step import Step
from ep_comm.transports.base import Site
from ep_comm.transports.collective.engine import Engine, Work
from ep_comm.transports.collective.gaps import WithGaps
from ep_kernels.comm.layout import HEADER_FIELDS, STALE_TABLE

# A message is the header, these words, and the transport's counts of the rows that the sender has for the receiver.
TOKENS = HEADER_FIELDS.index("tokens")
FAULT, ISLAND_FAULT, BAD_ID, FIXED, WAITED, _SEAL, ROW_COUNTS = range(len(HEADER_FIELDS), len(HEADER_FIELDS) + 7)
_STEP, _SCALE, _PLACEMENT = map(HEADER_FIELDS.index, ("step", "global_scale", "placement"))


def _bits(value: float) -> int:
    return struct.unpack("<i", struct.pack("<f", value))[0]


def _is_sealed(message: list[int]) -> bool:
    return (sum(message) + 1) % 2**64 == 0


class Headers:
    def __init__(self, site: Site, counts: int) -> None:
        self._device, self._first_step, self._rank, self._size = site.device, site.first_step, site.rank, site.size
        self._step = torch.tensor([site.first_step - 1], device=self._device)
        self._shape = (self._size, ROW_COUNTS + counts)
        self._islands, self._copies = site.islands, self._size if counts else 1
        # The first messages that showed a fault, then a word that says whether there are any, and its direction.
        self._evidence = torch.zeros(self._shape[0] * self._shape[1] + 1, dtype=torch.int64, device=self._device)
        self._record = torch.zeros(self._evidence.shape, dtype=torch.int64, pin_memory=self._device.type == "cuda")
        self._recorded = self._record.numpy().data

    def start(self, site: Site, engine: Engine, everyone: Engine | WithGaps) -> None:
        self._engine, self._everyone, self._first_step = engine, everyone, site.first_step
        self._lost = torch.tensor(site.lost, device=self._device) if site.lost else None
        self._step.fill_(site.first_step - 1)
        self._evidence.zero_()
        self._record.zero_()

    def _constants(self, is_fixed: bool, *values: int) -> torch.Tensor:
        # A copy from the host would wait for the stream, and a graph wouldn't hold it.
        if is_fixed:
            return torch.cat([self._step.new_full((1,), value) for value in values])
        return torch.tensor(values, device=self._device)

    def build(
        self, step: Step, scale: torch.Tensor | None, bad_id: torch.Tensor, counts: torch.Tensor, is_fixed: bool
    ) -> torch.Tensor:
        """A message for each rank, or one for all if there are no `counts`. `bad_id` is one element, -1 for none."""
        fields = (
            0,
            step.format_field,
            _bits(1.0),
            step.plan.max_tokens,
            step.tag_code,
            step.extras.code if step.extras else 0,
            0,
            step.plan.token_count,
        )
        message = self._constants(is_fixed, *fields, 0, 0, -1, is_fixed, 0, 0)
        message[_STEP : _STEP + 1] = self._step.add_(1)
        message[_PLACEMENT : _PLACEMENT + 1] = step.table.fingerprint
        message[BAD_ID : BAD_ID + 1] = bad_id
        if scale is not None:
            message[_SCALE : _SCALE + 1] = scale.view(torch.int32)
        return torch.cat((message.expand(self._copies, -1), counts[: self._copies]), dim=1)

    def step_number(self, header: torch.Tensor) -> torch.Tensor:
        return header[0, _STEP : _STEP + 1]

    def steps(self) -> int:
        return int(self._step) - self._first_step + 1

    def abort_message(self, fault: Fault) -> torch.Tensor:
        words = [0] * self._shape[1]
        words[FAULT] = fault.word
        return torch.tensor([words] * self._copies, device=self._device)

    def gather(self, message: torch.Tensor) -> tuple[torch.Tensor, Work]:
        """An aborted collective delivers anything, so each message is *sealed*: its words add up to -1."""
        message[:, _SEAL] += ~message.sum(dim=1)
        messages = message.new_zeros(self._shape)
        everyone = self._everyone
        work = (
            everyone.all_to_all(messages, message, [], [])
            if self._copies > 1
            else everyone.all_gather(messages, message)
        )
        return messages, work if self._lost is None else functools.partial(self._speak_for, self._lost, messages, work)

    def _speak_for(self, lost: torch.Tensor, messages: torch.Tensor, work: Work) -> None:
        """A lost rank agrees with this one, and has no tokens."""
        work()
        message = messages[self._rank].clone()
        message[TOKENS:WAITED].zero_()
        message[BAD_ID : BAD_ID + 1].fill_(-1)
        message[_SEAL:].zero_()
        message[_SEAL : _SEAL + 1] += ~message.sum()
        messages.index_copy_(0, lost, message.expand(len(lost), -1))

    def lateness(self, messages: torch.Tensor) -> torch.Tensor:
        """By how many nanoseconds each rank came later than this one, in the lane's previous step."""
        is_sound = (messages.sum(dim=1) == -1) & (messages[:, FAULT] == 0)
        return (messages[self._rank, WAITED] - messages[:, WAITED]).clamp(min=0) * (is_sound & is_sound[self._rank])

    def read(self, messages: torch.Tensor, returning: bool = False) -> list[list[int]]:
        """The one sync of a step. Raises if any rank objects or disagrees."""
        self._engine.wait_for_stream()
        rows = messages.tolist()
        if fault := self._first_fault(rows, returning):
            raise StepFailed(fault)
        return rows

    def watch(self, messages: torch.Tensor, returning: bool) -> torch.Tensor:
        """Check on the device, where the host can't wait. Returns whether this or an earlier step has failed."""
        scales = messages[:, _SCALE]
        wrong = (messages[:, :TOKENS] != messages[self._rank, :TOKENS]).any(dim=1)
        wrong |= (messages[:, FAULT : ISLAND_FAULT + 1] != 0).any(dim=1) | (messages[:, BAD_ID] != -1)
        wrong |= (messages.sum(dim=1) != -1) | (messages[:, _PLACEMENT] == STALE_TABLE.value)
        wrong |= (scales < _bits(SMALLEST_GLOBAL_SCALE)) | (scales > _bits(LARGEST_GLOBAL_SCALE))
        evidence = torch.cat((messages.view(-1), wrong.any().view(1) * (1 + returning)))
        torch.where(self._evidence[-1] != 0, self._evidence, evidence, out=self._evidence)
        # Two copies, so that the host never sees the verdict before its evidence.
        self._record[:-1].copy_(self._evidence[:-1], non_blocking=True)
        self._record[-1:].copy_(self._evidence[-1:], non_blocking=True)
        return self._evidence[-1] != 0

    def verdict(self) -> torch.Tensor:
        return self._evidence[-1:]

    def recorded_fault(self) -> Fault | None:
        verdict = self._recorded[-1]
        return self._first_fault(self._record[:-1].view(self._shape).tolist(), verdict == 2) if verdict else None

    def _first_fault(self, messages: list[list[int]], returning: bool) -> Fault | None:
        rank, ours = self._rank, messages[self._rank]
        step = ours[_STEP] if _is_sealed(ours) else 0
        for sender, theirs in enumerate(messages):
            if not _is_sealed(theirs):
                return Fault(Kind.COLLECTIVE_FAILED, None, rank, returning, step=step, cause="it was aborted")
            if theirs[FAULT]:
                return Fault.decode(theirs[FAULT], step)
            if theirs[_PLACEMENT] == STALE_TABLE.value:
                return Fault(Kind.STALE, sender, sender, step=step)
            if theirs[BAD_ID] != -1:
                return Fault(Kind.BAD_ID, sender, sender, step=step, theirs=theirs[BAD_ID])
            if not _bits(SMALLEST_GLOBAL_SCALE) <= theirs[_SCALE] <= _bits(LARGEST_GLOBAL_SCALE):
                return Fault(Kind.BAD_SCALE, sender, sender, detail=theirs[_SCALE], step=step)
        for field in range(TOKENS):
            for sender, theirs in enumerate(messages):
                if theirs[field] != ours[field]:
                    return Fault(Kind.MISMATCH, sender, rank, returning, field, step, theirs[field], ours[field])
        for sender, theirs in enumerate(messages):
            if theirs[ISLAND_FAULT]:
                island = self._islands.members[self._islands.index_of[sender]]
                return Fault.decode(theirs[ISLAND_FAULT], step).renumbered(island)
        return None
