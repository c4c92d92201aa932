"""Is the input finite, and did each row arrive as it was sent, in the format that the experts expect?"""

import functools
from collections.abc import Iterator

import torch

from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import describe
from ep_comm.diff import causes, layouts, measure
from ep_comm.diff.assignment import NOBODY
from ep_comm.diff.matching import Due, Tokens
from ep_comm.diff.recording import Call, Rank
from ep_comm.diff.report import Cause, Verdict
from ep_kernels.numerics.quantize import quantize_torch

# Other quantizers round their scales differently, and may send router weights in bf16.
_FOREIGN_MARGIN, _FOREIGN_WEIGHT_ERROR = 2.5, 2**-7
# The weights of a repeated pick are added, in any order.
_SUM_ERROR = 2**-20


def check_input(rank: Rank) -> Verdict:
    routed = (rank.input["topk_ids"] >= 0).any(dim=1)
    weights = rank.input["topk_weights"].masked_fill(rank.input["topk_ids"] < 0, 0)
    rows = torch.cat((rank.input["x"].float(), weights), dim=1)[routed]
    finite = rows.nan_to_num(0, 0, 0)
    errors = measure.row_errors(rows, finite)

    def explain() -> Cause | None:
        culprit = "hidden states" if not rank.input["x"][routed].isfinite().all() else "router weights"
        return causes.nan_began(rows[errors > 0], f"before this layer: it is already in the {culprit}")

    # The router weights follow the channels, and are shown only if they are at fault.
    shown, tolerance = (slice(-weights.shape[1]), 0.0) if weights[routed].isfinite().all() else (slice(None), None)
    parts = routed.nonzero()[:, 0], rows[:, shown], finite[:, shown], errors, errors > 0
    return Verdict("input", rank.rank, *parts, "are not finite", explain, tolerance=tolerance)


def check_received(tokens: Tokens, rank: Rank) -> Verdict:
    if not rank.is_decodable:
        return _wrong_types(rank)
    arrival = _Arrival(tokens, rank)
    verdict = arrival.check_routing() or arrival.check_values()
    return verdict if verdict.bad.any() else arrival.check_global_scale() or verdict


def _wrong_types(rank: Rank) -> Verdict:
    rows, parts = rank.received["rows"], ("values", "scales", "global_scale")
    got = ", ".join(f"{name} {describe(rank.received.get(name))}" for name in parts)
    cause = Cause("wrong_format", f"The experts expect {rank.info.expects}, but got {rank.info.format} ({got}).")
    ones = torch.ones(len(rows), 1)
    symptom = "are in a format that the experts don't expect"
    return Verdict("received", rank.rank, rows, 0 * ones, ones, ones[:, 0], ones[:, 0] > 0, symptom, lambda: cause)


class _Arrival:
    """The live rows of one rank whose senders are known, beside their tokens."""

    def __init__(self, tokens: Tokens, rank: Rank) -> None:
        self.tokens, self.rank, self.call, self.encoding = tokens, rank, tokens.call, rank.encoding
        self.known = tokens.of_rows[rank.rank] != NOBODY
        self.token, self.rows = tokens.of_rows[rank.rank][self.known], rank.received["rows"][self.known]
        self.values, self.scales = self._known(rank.received["values"]), rank.scales()
        self.scales = None if self.scales is None else self._known(self.scales)
        self.x = measure.fit_width(tokens.x[self.token], rank.width).float()
        self.noise = measure.noise(rank.info.expects, rank.dtype)
        self.is_exact = rank.info.own_quantizer or self.encoding.is_plain
        self.tolerance = 0.0 if self.is_exact else _FOREIGN_MARGIN * self.noise

    def _known(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.view(torch.uint8)[self.known].view(rows.dtype) if rows.element_size() == 1 else rows[self.known]

    def _sent(self, global_scale: torch.Tensor | None) -> torch.Tensor:
        return layouts.decode(
            *self.tokens.encoded_for(self.rank, self.token, global_scale), global_scale, self.encoding
        )

    def _errors(self, actual: torch.Tensor, sent: torch.Tensor) -> torch.Tensor:
        errors = measure.row_errors(actual, sent)
        return errors if self.is_exact else torch.minimum(errors, measure.row_errors(actual, self.x))

    def _fits(self, values: torch.Tensor, scales: torch.Tensor | None, scale: torch.Tensor | None) -> torch.Tensor:
        """bool by row: read like this, it is what was sent."""
        return self._errors(layouts.decode(values, scales, scale, self.encoding), self._sent(scale)) <= self.tolerance

    def check_routing(self) -> Verdict | None:
        """A verdict if a row is absent or repeated, or has no token or the wrong picks."""
        rank, received, due = self.rank, self.rank.received, self.tokens.due_at(self.rank)
        is_due = due.of_rows != NOBODY
        which = due.of_rows[is_due]
        copies = torch.bincount(which, minlength=len(due.token))
        bad = ~is_due & (self.known | self.call.has_all("input"))
        expected, repeats = torch.zeros_like(received["topk_weights"]), torch.zeros_like(due.of_rows)
        repeats[is_due] = copies[which]
        if expected.shape[1] == due.ids.shape[1]:
            expected[is_due] = due.weights[which]
            slack = _SUM_ERROR * rank.has_one_pick if rank.info.own_quantizer else _FOREIGN_WEIGHT_ERROR
            wrong_weights = (measure.row_errors(received["topk_weights"], expected) > slack)[is_due]
            wrong_ids = (received["topk_ids"][is_due] != due.ids[which]).any(dim=1)
            bad[is_due] = wrong_weights | wrong_ids | (repeats[is_due] > 1)
        if bad.any():
            symptom, actual = "are repeated, were sent by no rank, or have the wrong picks", received["topk_weights"]
            parts = received["rows"], actual, expected, bad.double(), bad, symptom
            explain = functools.partial(self._explain_routing, bad, repeats == 2, expected)
            return Verdict("received", rank.rank, *parts, explain, received["topk_ids"])
        return self._check_absent(due, copies == 0) or self._check_slots()

    def _check_absent(self, due: Due, absent: torch.Tensor) -> Verdict | None:
        if not absent.any():
            return None
        rank, owners, cause = self.rank.rank, self.tokens.owner[due.token], None
        senders = owners[absent].unique().tolist()
        if len(senders) == 1 and torch.equal(absent, owners == senders[0]):
            cause = causes.share(senders[0], 0, f"none of its tokens reached rank {rank}")
        elif absent.all():
            cause = causes.share(rank, 0, "no token reached it")
        x = self.tokens.x[due.token].float()
        parts = torch.arange(len(x)), x.masked_fill(absent[:, None], 0), x, absent.double(), absent
        symptom = "that were due, counted in order of rank and token, never arrived"
        return Verdict("received", rank, *parts, symptom, lambda: cause, due.ids)

    def _check_slots(self) -> Verdict | None:
        """A grouped GEMM takes a row's expert from where the row lies, and never reads its id."""
        if not self.rank.has_one_pick or not len(self.rank.received["rows"]):
            return None
        rows, ids, starts, counts = (self.rank.received[name] for name in ("rows", "topk_ids", "starts", "counts"))
        slots = (ids == torch.tensor(self.rank.info.experts)).int().argmax(dim=1)
        bad = (rows < starts[slots]) | (rows >= starts[slots] + counts[slots])
        if not bad.any():
            return None
        cause = Cause(
            "rows_in_wrong_slot", "The batch's counts or offsets give these rows to another slot, or to none."
        )
        ones = torch.ones(len(rows), 1)
        parts = rows, ones * ~bad[:, None], ones, bad.double(), bad
        return Verdict("received", self.rank.rank, *parts, "lie outside their expert's slot", lambda: cause, ids)

    def _explain_routing(self, bad: torch.Tensor, repeated: torch.Tensor, expected: torch.Tensor) -> Cause | None:
        rank, received, tokens = self.rank, self.rank.received, self.tokens
        senders = tokens.owner[tokens.of_rows[rank.rank][repeated]].unique().tolist()
        if len(senders) == 1 and repeated.sum() == bad.sum():
            return causes.share(senders[0], 2, f"its tokens reached rank {rank.rank} twice")
        if self.known.all():
            squared = measure.row_errors(received["topk_weights"], expected**2) <= _FOREIGN_WEIGHT_ERROR
            if squared.all() and not repeated.any():
                return causes.weights_twice("they arrive squared")
            theirs = tokens.ids.masked_fill(tokens.served[rank.rank] | ~rank.holds(tokens.ids), -2)[self.token]
            if (received["topk_ids"][:, :, None] == theirs[:, None]).flatten(1).any(dim=1)[bad].all():
                return Cause("served_by_two_copies", "These picks also went to another copy of their expert.")
        return self._stale(layouts.decode(received["values"], None, None, self.encoding)[bad])

    def check_values(self) -> Verdict:
        actual, sent = self.rank.decoded[self.known], self._sent(self.rank.global_scale)
        errors = self._errors(actual, sent)
        bad = errors > self.tolerance
        symptom = f"differ from what was sent, when read as {self.rank.info.expects}"
        if not bad.any() and encoding_of(self.rank.info.format).scale_layout != self.encoding.scale_layout:
            bad, symptom = ~bad, f"are labelled {self.rank.info.format}, and read right only by luck"
        parts, picks = (self.rows, actual, sent, errors, bad, symptom), self.rank.received["topk_ids"][self.known]
        return Verdict(
            "received",
            self.rank.rank,
            *parts,
            lambda: self._explain_values(actual, bad),
            picks,
            tolerance=self.tolerance,
        )

    def check_global_scale(self) -> Verdict | None:
        """A verdict if the rows arrived as sent, but the global scale destroyed most of them."""
        if (scale := self.rank.global_scale) is None:
            return None
        actual = self.rank.decoded[self.known]
        errors = measure.row_errors(actual, self.x)
        bad = errors > _FOREIGN_MARGIN * self.noise
        inverse_fits = measure.row_errors(self._sent(1 / scale), self.x) <= _FOREIGN_MARGIN * self.noise
        if bad.double().mean() > 0.5 and inverse_fits[bad].all():
            text = f"{scale.item():.6g} loses the values, and {1 / scale.item():.6g} keeps them"
            cause: Cause | None = Cause("global_scale_inverted", f"The global scale is inverted: {text}.")
        elif len(bad) >= 4 and (errors > measure.LOOSEST).all():
            cause = None
        else:
            return None
        symptom = f"were destroyed by quantizing with the global scale {scale.item():.6g}"
        return Verdict("received", self.rank.rank, self.rows, actual, self.x, errors, bad, symptom, lambda: cause)

    def _explain_values(self, actual: torch.Tensor, bad: torch.Tensor) -> Cause | None:
        if cause := next(self._systematic_causes(bad), None):
            return cause
        unscaled = layouts.decode(self.values, None, None, self.encoding)
        current = self.tokens.encoded_for(self.rank, self.token, self.rank.global_scale)[0]
        # Right values under wrong scales would also be found in an earlier step that had the same input.
        changed = measure.row_errors(unscaled, layouts.decode(current, None, None, self.encoding)) > self.tolerance
        cause = self._stale(unscaled[bad & changed]) if changed[bad].double().mean() > 0.5 else None
        return cause or causes.nan_began(actual[bad], "in prepare: the input is finite, but what arrived is not")

    def _fitting_layouts(self) -> Iterator[Cause]:
        rank, buffer = self.rank, self.rank.scale_buffer
        if buffer is None:
            return
        sent_scales = self.tokens.encoded_for(rank, self.token, rank.global_scale)[1]
        for cause, where in rank.places(self.rows).mistakes(rank.info.expects):
            # Some mistakes lose scales. Enough must be left to bear witness.
            if (where < buffer.numel()).double().mean() >= 1 / 8:
                if self._fits(self.values, layouts.gather(buffer, where, sent_scales), rank.global_scale).all():
                    yield cause

    def _systematic_causes(self, bad: torch.Tensor) -> Iterator[Cause]:
        """Those that explain every row, the good ones included."""
        rank, encoding, scale = self.rank, self.encoding, self.rank.global_scale
        if fitting := list(dict.fromkeys(self._fitting_layouts())):
            # With 16 scale columns, for one, swizzling twice restores row-major order.
            yield Cause(fitting[0].name, " Or, which looks the same here: ".join(cause.text for cause in fitting))
        if encoding.packing == 2 and self._fits(layouts.swap_nibbles(self.values), self.scales, scale).all():
            yield Cause("nibbles_swapped", "The nibbles are swapped: the even element must be the low one of its byte.")
        if scale is None:
            return
        owners, theirs = self.tokens.owner[self.token], {}
        for sender in owners[bad].unique().tolist():
            used = self.call.ranks[sender].input.get("global_scale", self.call.ranks[sender].global_scale)
            if (
                used is not None
                and used != scale
                and self._fits(self.values, self.scales, used)[owners == sender].all()
            ):
                theirs[sender] = used.item()
        inverted = self._fits(self.values, self.scales, 1 / scale)
        if inverted[torch.isin(owners, owners[bad])].all():
            text = f"the rows were quantized with {1 / scale.item():.6g}, but the experts take it as {scale.item():.6g}"
            yield Cause("global_scale_inverted", f"The global scale is inverted: {text}.")
        if len(theirs) == len(owners[bad].unique()):
            text = ", ".join(f"rank {sender} quantized with {used:.6g}" for sender, used in list(theirs.items())[:4])
            text += f", but rank {rank.rank} reads the rows with {scale.item():.6g}"
            yield Cause("global_scale_differs", f"The global scale differs between ranks: {text}.")

    def _stale(self, unscaled: torch.Tensor) -> Cause | None:
        def found_in(earlier: Call) -> torch.Tensor | None:
            before = earlier.ranks.get(self.rank.rank)
            if before is None or not before.is_decodable or before.encoding.element != self.encoding.element:
                return None
            found = measure.found_among(unscaled, self._unscaled(before.received["values"]), 0)
            # A row that was dead then is not in the recording, but its token is.
            for sender in earlier.ranks.values():
                if sender.input and not found.all():
                    x = measure.fit_width(sender.input["x"], self.rank.width)
                    sent = quantize_torch(x, before.global_scale, before.encoding.row_major)[0]
                    found |= measure.found_among(unscaled, self._unscaled(sent), self.tolerance / 2)
            return found

        return causes.stale(self.call, len(unscaled), "the tokens", found_in, self.rank.info.layout == "masked")

    def _unscaled(self, values: torch.Tensor) -> torch.Tensor:
        return layouts.decode(values, None, None, self.encoding)
